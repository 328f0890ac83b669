"""Activation patching and head ablation, for any task."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from colorscout.errors import UserError
from colorscout.model.hooks import LAYER_NAMES, Hook, HookInput, Names, find_modules, get_layer
from colorscout.model.interface import get_device
from colorscout.model.kernels.tuned import is_unmodified_ngpt
from colorscout.scoring.activations import get_activations
from colorscout.scoring.predictors import (
    CHUNK_TOKEN_COUNT,
    add_row_indices,
    enable_inference,
    predict,
    run_model,
)
from colorscout.scoring.progress import track_progress
from colorscout.tasks.interface import ContextSet, Task

HEAD_NAMES = "blocks.*.attn.hook_z"

type Ablation = Literal["zero", "mean"]


class Intervention:
    """Scores a model on `contexts` while one activation is replaced."""

    def __init__(self, task: Task[Any], model: nn.Module, contexts: ContextSet) -> None:
        self.model, self.contexts = model, add_row_indices(contexts)
        self.score_answers = task.create_chunk_scorer(contexts)
        self.clean_answers = predict(model, contexts)
        self.clean_scores = _compute_means(self.score_answers(self.clean_answers, slice(None)))
        self._layer_name: str | None = None

    def compute_answers(self, name: str, index: tuple[Any, ...], values: Tensor) -> Tensor:
        """Return the answers when the activation `name` has the (n, …) `values` at `index`.

        The built-in model continues from stored states, so the layers below are not recomputed.
        """

        def replace_values(value: Tensor, rows: Any) -> Tensor:
            patched = value.clone()
            patched[index] = values[rows].to(value)
            return patched

        def apply_hook(value: Tensor, x: HookInput) -> Tensor:
            return replace_values(value, x.indices)

        def fill_answers(rows: slice) -> None:
            start = None
            if states is not None:
                h = states[rows].to(get_device(self.model))
                start = layer, replace_values(h, rows) if is_layer else h
            logits = run_model(self.model, self.contexts[rows], None, start=start)[0]
            answers[rows] = self.contexts.to_answers(logits)

        is_layer = any(map(partial(fnmatchcase, name), LAYER_NAMES))
        layer, states = get_layer(name) - (not is_layer), None
        if is_unmodified_ngpt(self.model) and layer >= 0:
            states = self._get_states(layer)
        hooks = [Hook(name, apply_hook, is_built_in=True)] * (states is None or not is_layer)
        answers = torch.empty_like(self.clean_answers)
        with enable_inference(self.model, hooks=hooks) as map_chunks:
            map_chunks(fill_answers, self.contexts.iter_chunks(CHUNK_TOKEN_COUNT))
        return answers

    def summarize_answers(self, answers: Tensor) -> dict[str, float]:
        """Return the mean of each measure, and its change from that of the unchanged model."""
        scores = _compute_means(self.score_answers(answers, slice(None)))
        return scores | {f"{k}_change": v - self.clean_scores[k] for k, v in scores.items()}

    def _get_states(self, layer: int) -> Tensor:
        name = f"blocks.{layer - 1}.hook_resid_post" if layer else "hook_embed"
        if name != self._layer_name:
            self._layer_name, self._states = name, get_activations(self.model, self.contexts, name)
        return self._states[name]


def compute_patching_table(
    task: Task[Any], model: nn.Module, contexts: ContextSet, source: ContextSet, at: Names
) -> pd.DataFrame:
    """Return the table of `patch_activations`."""
    if (len(source), source.length) != (len(contexts), contexts.length):
        raise UserError(
            f"source has {len(source):,} contexts of {source.length} tokens; it should pair with "
            f"the {len(contexts):,} of {contexts.length} tokens in contexts"
        )
    names, length = list(find_modules(model, at)), task.prompt_length
    intervention, source_answers = Intervention(task, model, contexts), predict(model, source)

    def compute_distance(answers: Tensor) -> Tensor:  # twice the mean total variation
        return task.compute_position_mean((answers - source_answers).abs().sum(-1)).mean()

    clean_distance, rows = compute_distance(intervention.clean_answers), []
    for name, position in track_progress([(n, p) for n in names for p in range(length)], "patches"):
        if position == 0:
            clean, saved = (get_activations(model, side, name)[name] for side in (contexts, source))
        index = _get_position_index(name, saved, position, length)
        answers = intervention.clean_answers
        if not torch.equal(clean[index], saved[index]):
            answers = intervention.compute_answers(name, index, saved[index])
        effect = float(1 - compute_distance(answers) / clean_distance)
        row = {"name": name, "layer": get_layer(name), "position": position, "effect": effect}
        rows.append(row | intervention.summarize_answers(answers))
    return pd.DataFrame(rows)


def compute_ablation_table(
    task: Task[Any], model: nn.Module, contexts: ContextSet, replacement: Ablation, at: Names
) -> pd.DataFrame:
    """Return the table of `ablate_heads`."""
    if replacement not in ("zero", "mean"):
        raise UserError(f'replacement should be "zero" or "mean", not {replacement!r}')
    heads, rows = list(_iter_heads(model, contexts, at)), []
    intervention = Intervention(task, model, contexts)
    for name, head in track_progress(heads, "heads"):
        if head == 0 and replacement == "mean":
            means = get_activations(model, contexts, name)[name].mean(0, keepdim=True)
        values = means[:, :, head] if replacement == "mean" else torch.zeros(1, 1, 1)
        index = slice(None), slice(None), head
        answers = intervention.compute_answers(name, index, values.expand(len(contexts), -1, -1))
        row = {"name": name, "layer": get_layer(name), "head": head}
        rows.append(row | intervention.summarize_answers(answers))
    return pd.DataFrame(rows)


def _iter_heads(model: nn.Module, contexts: ContextSet, at: Names) -> Iterator[tuple[str, int]]:
    for name, value in get_activations(model, contexts[:1], at).items():
        if value.ndim != 4 or name.endswith("hook_pattern"):
            raise UserError(f"{name} gives {tuple(value.shape)}, not (n, time, heads, head width)")
        yield from ((name, head) for head in range(value.shape[2]))


def _get_position_index(name: str, value: Tensor, position: int, length: int) -> tuple[Any, ...]:
    """Return the index of one `position` of `value`; of an attention pattern, of one query."""
    dim = 2 if name.endswith("hook_pattern") else 1
    if value.ndim <= dim or value.shape[dim] != length:
        raise UserError(f"{name} gives {tuple(value.shape)}, which lacks the {length} positions")
    return *[slice(None)] * dim, position


def _compute_means(scores: dict[str, Tensor]) -> dict[str, float]:
    return {measure: float(values.mean()) for measure, values in scores.items()}
