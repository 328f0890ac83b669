"""What a report shows of the inside of a stored model. Each result is plain data, to be cached."""

from collections.abc import Callable
from typing import Any

from torch import nn

from colorscout.config.evaluation import Draw, ResolvedEvaluation
from colorscout.errors import UserError
from colorscout.evaluation.evaluate import observe_evaluation, use_evaluation_hooks
from colorscout.evaluation.loading import load_model
from colorscout.scoring.activations import get_activations
from colorscout.scoring.edits import load_edit
from colorscout.scoring.predictors import add_row_indices, predict
from colorscout.scoring.probes import FeatureReader
from colorscout.store.run import StoredRun
from colorscout.tasks.api import load_task
from colorscout.tasks.color.removal import removal
from colorscout.tasks.interface import Edit
from colorscout.tasks.interpretability import ablate_heads, patch_activations, probe
from colorscout.tasks.sequence.probe import SCORED_TOKEN_COUNT, probe_beliefs
from colorscout.tasks.sequence.task import SequenceTaskAdapter

PROBED_PER_OP = 500
SAMPLED_TOKEN_COUNT = 24_000  # for attention and head ablations; 1,090 contexts at k = 3
PATCHED_TOKEN_COUNT = 500_000  # over all the positions of one layer
MAX_ATTENTION_POSITIONS = 48

type Document = dict[str, Any]
type Inspection = Callable[..., Document]  # (model, contexts, edit, *arguments)


def inspect_run(
    run: StoredRun, evaluation: ResolvedEvaluation, draw: Draw, kind: str, *arguments: str
) -> Document:
    """Return the result of `INSPECTIONS[kind]` for the model of `run`, under `evaluation`."""
    if kind == "removal" and evaluation.changes_model:
        return _measure_evaluation_removal(run, evaluation, draw, *arguments)
    if evaluation.edit and kind in ("patching", "heads"):
        raise UserError(f"{kind} cannot be combined with an edit; write the edit as a hook")
    with (
        observe_evaluation(run, evaluation, draw) as (model, contexts),
        use_evaluation_hooks(run.get_runnable_spec(), model, evaluation),
    ):
        return INSPECTIONS[kind](model, contexts, load_edit(evaluation.edit), *arguments)


def _measure_evaluation_removal(
    run: StoredRun, evaluation: ResolvedEvaluation, draw: Draw, op: str
) -> Document:
    """Return how well the edit and the hooks of `evaluation` remove `op`."""
    with (
        observe_evaluation(run, evaluation, draw) as (model, contexts),
        use_evaluation_hooks(run.get_runnable_spec(), model, evaluation),
    ):
        answers = predict(model, contexts, load_edit(evaluation.edit))
    return removal(load_model(run, step=evaluation.step), contexts, op, answers=answers)


def _fit_probe(
    model: nn.Module, contexts: Any, edit: Edit | None, target: str | None = None
) -> Document:
    """Return the `rows` of `probe`; for a sequence task, also some `beliefs`, and `predicted`."""
    if target or not isinstance(task := load_task(contexts.task), SequenceTaskAdapter):
        scored = contexts[: PROBED_PER_OP * contexts.task.group_count]
        return {"rows": probe(model, scored, edit, target=target).to_dict("records")}
    fitted = task.draw_probe_contexts(None)
    scored = add_row_indices(contexts[: 1 + SCORED_TOKEN_COUNT // contexts.length])
    features = FeatureReader(model, edit).read_features(fitted, scored)
    return probe_beliefs(task.instance, features, fitted, scored).to_data()


def _average_attention(model: nn.Module, contexts: Any, edit: Edit | None) -> Document:
    """Return each block's mean (heads, query, key) pattern, over the first positions."""
    length = contexts.prompt_length
    sample = contexts[: 1 + min(SAMPLED_TOKEN_COUNT // length, 10**6 // length**2)]
    patterns = get_activations(model, sample, "blocks.*.attn.hook_pattern", edit=edit)
    shown = slice(MAX_ATTENTION_POSITIONS)
    means = [pattern[..., shown, shown].mean(0).double() for pattern in patterns.values()]
    return {"contexts": len(sample), "patterns": [x.round(decimals=4).tolist() for x in means]}


def _patch_states(model: nn.Module, contexts: Any, edit: None) -> Document:
    length = contexts.prompt_length
    sample = contexts[: max(8, min(1000, PATCHED_TOKEN_COUNT // length**2))]
    return {"contexts": len(sample), "rows": patch_activations(model, sample).to_dict("records")}


def _ablate_each_head(model: nn.Module, contexts: Any, edit: None) -> Document:
    sample = contexts[: 1 + SAMPLED_TOKEN_COUNT // contexts.prompt_length]
    return {"contexts": len(sample), "rows": ablate_heads(model, sample).to_dict("records")}


INSPECTIONS: dict[str, Inspection] = {
    "probe": _fit_probe,
    "attention": _average_attention,
    "patching": _patch_states,
    "heads": _ablate_each_head,
    "removal": lambda model, contexts, edit, op: removal(model, contexts, op),
}
