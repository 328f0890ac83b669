"""Batches of a sequence task, which are sampled on the host and copied into fixed tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from colorscout.config.recipe import Recipe
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.tasks.interface import Batch, Batches
from colorscout.tasks.sequence.instance import TaskInstance
from colorscout.tasks.streams import Stream, hash_tokens


class SequenceMetadata(NamedTuple):
    random: Tensor  # (batch, time): one uniform number for each sequence
    fixed_random: Tensor


class SequenceBatches(Batches):
    def __init__(
        self, task: TaskInstance, spec: Recipe, device: torch.device, is_validation: bool
    ) -> None:
        self.task, self.device, self.selections = task, device, {False: PositionSelection()}
        stream = Stream.VALIDATION_LOSS if is_validation else Stream.TRAINING
        self._key = int(stream), 0 if is_validation else spec.seeds.data
        shape = spec.batch, task.length
        tokens = torch.full(shape, task.vocabulary_size, device=device)  # the start token stays
        targets = torch.zeros_like(tokens)
        if spec.targets != "sampled":
            targets = torch.zeros(*shape, task.vocabulary_size, device=device)
        loss_mask = torch.tensor(task.scored_mask | (spec.loss == "all"), device=device)
        metadata = None
        if spec.needs_line_data:
            metadata = SequenceMetadata(*(torch.zeros(shape, device=device) for _ in range(2)))
        self._batch = Batch(tokens, targets, loss_mask.repeat(spec.batch, 1), metadata)

    def prepare_step(self, step: int) -> None:
        batch, key = self._batch, (*self._key, step)
        tokens = self.task.sample_sequences(len(batch.tokens), key)
        targets = self.task.compute_predictive(tokens) if batch.targets.ndim == 3 else tokens
        batch.tokens[:, 1:] = torch.from_numpy(tokens[:, :-1])
        batch.targets.copy_(torch.from_numpy(targets))
        if batch.metadata:
            rng = np.random.default_rng((*key, int(Stream.LINE_NUMBERS)))
            batch.metadata.random.copy_(torch.from_numpy(rng.random((len(tokens), 1), np.float32)))
            batch.metadata.fixed_random.copy_(hash_tokens(torch.from_numpy(tokens).long()))

    def draw_batch(self, step: Tensor, **scheduled: Tensor) -> Batch:
        return self._batch
