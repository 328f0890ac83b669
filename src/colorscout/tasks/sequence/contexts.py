"""Sequences to score a model on, and their `.npz` files."""

import json
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.config.sequence_task import SequenceTaskSpec, check_answer_size
from colorscout.config.task import AnyTaskSpec
from colorscout.errors import UserError
from colorscout.model.kernels.tuned import ALL_POSITIONS
from colorscout.model.line_data import ForwardInput
from colorscout.tasks.interface import ContentMetadata, ContextSet
from colorscout.tasks.sequence.instance import TaskInstance


@dataclass(frozen=True)
class Sequences(ContextSet):
    """A prompt is a start token, whose id is `vocabulary_size`, and all but the last token."""

    tokens: Tensor  # (n, length)
    task: SequenceTaskSpec
    vocabulary_size: int

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def vocabulary(self) -> int:
        return self.vocabulary_size + 1

    @property
    def answer_positions(self) -> slice:
        return ALL_POSITIONS

    @property
    def answer_shape(self) -> tuple[int, ...]:
        return *self.tokens.shape, self.vocabulary_size

    def to_prompts(self) -> Tensor:
        return F.pad(self.tokens[:, :-1], (1, 0), value=self.vocabulary_size)

    def create_forward_input(self, tokens: Tensor) -> ForwardInput:
        metadata = ContentMetadata(self.tokens, tokens)
        return ForwardInput(tokens, (), metadata, indices=self.indices)

    def to_answers(self, logits: Tensor) -> Tensor:
        return logits[..., : self.vocabulary_size].double().softmax(-1).cpu()


def check_sequence_arrays(arrays: dict[str, np.ndarray]) -> None:
    """Raise unless the names of a file's arrays are those of a file of sequences."""
    if "tokens" not in arrays or arrays.keys() - {"tokens", "task"}:
        raise UserError(f"it has the arrays {', '.join(arrays)}, and this task needs only 'tokens'")


def parse_sequence_arrays(arrays: dict[str, np.ndarray], task: AnyTaskSpec | None) -> Sequences:
    """Return the sequences of a file. Its own task outranks `task`, but never gives any code."""
    check_sequence_arrays(arrays)
    if "task" in arrays:
        task = _parse_stored_task(str(arrays["task"]), task)
    if not isinstance(task, SequenceTaskSpec):
        raise UserError("it holds 'tokens', so name the sequence task that they are drawn from")
    instance, tokens = TaskInstance(task.component), np.atleast_1d(arrays["tokens"])
    if problem := instance.find_token_problem(tokens, len(tokens)):
        raise UserError(f"its tokens {problem}")
    check_answer_size(len(tokens), instance.length, instance.vocabulary_size)
    tokens = tokens.astype(np.int64)
    predictive = instance.compute_predictive(tokens, is_checked=False)
    impossible = np.argwhere(~(np.take_along_axis(predictive, tokens[..., None], -1) > 0))
    if len(impossible):
        row, position, _ = impossible[0]
        raise UserError(f"the token at position {position} of row {row} is impossible in {task}")
    return Sequences(torch.from_numpy(tokens), task, instance.vocabulary_size)


def _parse_stored_task(text: str, named_task: AnyTaskSpec | None) -> SequenceTaskSpec:
    try:
        stored = SequenceTaskSpec.parse(json.loads(text), None)
    except json.JSONDecodeError as error:
        raise UserError(f"its array 'task' is not JSON ({error})") from None
    if not (digest := stored.component.digest):
        return stored
    if not isinstance(named_task, SequenceTaskSpec) or named_task.component.digest != digest:
        raise UserError(
            f"it was drawn from {stored}, and reading a file never runs code; name that task, with "
            "its code as it then was"
        )
    return SequenceTaskSpec(replace(named_task.component, settings=stored.component.settings))
