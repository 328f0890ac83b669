"""The public functions that look inside a model. Each works for every task."""

from typing import Any

import pandas as pd
import torch
from torch import nn

from colorscout.errors import UserError
from colorscout.model.hooks import LAYER_NAMES, Names
from colorscout.scoring.edits import HookMapping, parse_hook_mapping
from colorscout.scoring.patching import (
    HEAD_NAMES,
    Ablation,
    compute_ablation_table,
    compute_patching_table,
)
from colorscout.scoring.predictors import add_row_indices
from colorscout.scoring.probes import FeatureReader, parse_targets, probe_positions
from colorscout.tasks.api import check_seed, load_task
from colorscout.tasks.interface import Edit

MIN_ARRAY_TARGET_COUNT = 4


def draw_counterfactuals(contexts: Any, seed: int = 0) -> Any:
    """Return a partner for each of `contexts`, to patch activations from.

    For the color task it has the same operands, and answers drawn from another op. For any other
    task it is an independent sequence.
    """
    return load_task(contexts.task).draw_counterfactuals(contexts, check_seed(seed))


def patch_activations(
    model: nn.Module, contexts: Any, source: Any = None, at: Names = LAYER_NAMES
) -> pd.DataFrame:
    """Run `model` on `contexts`, with one position of one activation at a time taken from `source`.

    `source` pairs with `contexts` row by row; by default it is `draw_counterfactuals(contexts)`.
    There is a row for each `name` that `at` matches, with its `layer`, and each `position`.
    `effect` is the share of the total variation to the model's answers on `source` that the patch
    closes. The other columns score the patched answers on `contexts`.
    """
    source = draw_counterfactuals(contexts) if source is None else source
    return compute_patching_table(load_task(contexts.task), model, contexts, source, at)


def ablate_heads(
    model: nn.Module, contexts: Any, replacement: Ablation = "zero", at: Names = HEAD_NAMES
) -> pd.DataFrame:
    """Score `model` on `contexts` without one head at a time; return a row by `layer` and `head`.

    `replacement` is "zero", or "mean" for the head's mean output on `contexts` at each position.
    """
    return compute_ablation_table(load_task(contexts.task), model, contexts, replacement, at)


def probe(
    model: nn.Module,
    contexts: Any,
    edit: Edit | None = None,
    per_op: int | None = None,
    *,
    target: Any = None,
    at: Names | None = None,
    hooks: HookMapping | None = None,
) -> pd.DataFrame:
    """Fit linear probes to each layer's states, or to the activations `at`, and score them.

    `target` is "op" (the default) or "posterior" for the color task, and "belief" for any other.
    Such a probe is fitted to other contexts, `per_op` of each op, and scored on `contexts`. An
    array with a row for each context is fitted on one half of them, and scored on the other. The
    table's `directions` has the fitted weights.
    """
    task, contexts = load_task(contexts.task), add_row_indices(contexts)
    reader = FeatureReader(model, edit, parse_hook_mapping(hooks), at)
    target = task.spec.probe_targets[0] if target is None else target
    if isinstance(target, str):
        if target.lower() not in task.spec.probe_targets:
            choices = " or ".join(map(repr, task.spec.probe_targets))
            raise UserError(f"target={target!r} should be an array, or for this task, {choices}")
        fitted = task.draw_probe_contexts(per_op)
        return task.fit_probe(
            target.lower(), reader.read_features(fitted, contexts), fitted, contexts
        )

    targets = parse_targets(target, len(contexts), task.prompt_length)
    if per_op is not None or len(contexts) < MIN_ARRAY_TARGET_COUNT:
        raise UserError(
            "an array target is fitted on half of `contexts`, so it takes no per_op, and needs "
            f"{MIN_ARRAY_TARGET_COUNT} contexts or more"
        )
    order = torch.randperm(len(contexts), generator=torch.Generator().manual_seed(0))
    first, second = order.chunk(2)
    features = reader.read_features(contexts[first], contexts[second])
    return probe_positions(features, targets[first], targets[second])
