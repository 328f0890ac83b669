"""Scoring a stored model. Like `loading` and `inspection`, and unlike the rest, it needs torch."""

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from colorscout.components.component import filter_custom
from colorscout.components.errors import wrap_component_errors
from colorscout.components.isolation import isolate_components
from colorscout.components.loader import ComponentLoader
from colorscout.config.evaluation import Draw, ResolvedEvaluation
from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.evaluation.loading import load_model
from colorscout.model.hook_components import load_hooks
from colorscout.model.hooks import use_hooks
from colorscout.scoring.edits import load_edit
from colorscout.scoring.predictors import predict
from colorscout.scoring.types import EvaluationResult
from colorscout.store.run import StoredRun
from colorscout.tasks.api import held_out, load_task


def evaluate_model(
    spec: RunSpec,
    model: nn.Module,
    contexts: Any,
    evaluation: ResolvedEvaluation | None = None,
    table_names: Container[str] | None = None,
) -> EvaluationResult:
    """Score the model of `spec` on `contexts`, with the edit and the hooks of `evaluation`.

    `table_names` selects analysis tables; None is all.
    """
    evaluation = evaluation or spec.default_evaluation
    with use_evaluation_hooks(spec, model, evaluation):
        answers = predict(model, contexts, load_edit(evaluation.edit))
    if answers.isnan().any():
        raise UserError(f"the {'edited ' * evaluation.changes_model}model's answers hold NaN")
    task = load_task(contexts.task)
    result = task.evaluate_answers(contexts, answers, table_names)
    if not evaluation.changes_model:
        result.scores.update(task.compute_model_scores(model, contexts, spec))
    return result


@contextmanager
def use_evaluation_hooks(
    spec: RunSpec, model: nn.Module, evaluation: ResolvedEvaluation
) -> Iterator[None]:
    """Attach the hooks of `evaluation` for a block, and report errors in the user's code."""
    loader = ComponentLoader()
    hooks = load_hooks({name: hook for name, hook in evaluation.hooks.items() if hook}, loader)
    with (
        wrap_component_errors(*evaluation.components, *spec.components),
        use_hooks(model, list(hooks.values())),
    ):
        yield


def load_evaluated_model(run: StoredRun, evaluation: ResolvedEvaluation) -> nn.Module:
    """Return the run's model at the step of `evaluation`, without the hooks that it replaces."""
    run_hooks = run.read_spec().hooks if run.has_spec else {}
    replaced = dict.fromkeys(evaluation.hooks.keys() & run_hooks.keys(), False)
    return load_model(run, step=evaluation.step, hooks=replaced)


def draw_evaluation_contexts(evaluation: ResolvedEvaluation, draw: Draw) -> Any:
    """Return the held-out contexts of `evaluation`."""
    return held_out(evaluation.task, evaluation.contexts, draw)


def evaluate_run(run: StoredRun, evaluation: ResolvedEvaluation, draw: Draw) -> EvaluationResult:
    """Load the run's weights, and score them under `evaluation`."""
    with observe_evaluation(run, evaluation, draw) as (model, contexts):
        return evaluate_model(run.get_runnable_spec(), model, contexts, evaluation)


def save_evaluation(
    run: StoredRun, evaluation: ResolvedEvaluation, draw: Draw, result: EvaluationResult
) -> None:
    """Write `result` to the run's directory."""
    tables = {name: table.to_dict("list") for name, table in result.tables.items()}
    run.write_cached_document("analysis", evaluation, draw, {"tables": tables})
    # The scores of the default evaluation are in the run's result.
    is_default = evaluation.key == run.read_spec().default_evaluation.key
    if draw == "test" or not is_default or run.state == "done":
        run.write_context_scores(evaluation, draw, result.context_scores)
    if not is_default:
        run.write_cached_document("scores", evaluation, draw, result.scores)
    for component in filter_custom([evaluation.edit, *evaluation.hooks.values()]):
        run.write_source_snapshot(component)


@contextmanager
def observe_evaluation(
    run: StoredRun, evaluation: ResolvedEvaluation, draw: Draw
) -> Iterator[tuple[nn.Module, Any]]:
    """Yield the model and the contexts, and afterwards record what the evaluation's code read."""
    spec, model = run.get_runnable_spec(), load_evaluated_model(run, evaluation)
    with (
        isolate_components(spec.components, spec.binding),
        isolate_components(run.list_evaluation_components(evaluation)) as recorder,
    ):
        recorder.record_named_files()
        if run.list_evaluation_components(evaluation):
            load_task(evaluation.task).check_definition()
        yield model, draw_evaluation_contexts(evaluation, draw)
        recorder.mark_modified_files_as_outputs()
    with suppress(OSError):  # a read-only store can still be evaluated
        run.write_evaluation_inputs(evaluation, draw, recorder.inputs)
