"""Trying a scout's evaluations on untrained models, so that an error shows before any long work."""

from collections.abc import Iterable
from typing import NamedTuple

from colorscout.components.inputs import Inputs, InputScope
from colorscout.components.isolation import isolate_components
from colorscout.config.evaluation import ResolvedEvaluation
from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.evaluation.evaluate import evaluate_model
from colorscout.evaluation.loading import build_hooked_model
from colorscout.launch.scheduler import RunRequest
from colorscout.model.runtime import Runtime
from colorscout.tasks.api import held_out, load_task


class EvaluationCheck(NamedTuple):
    error: str | None
    scope: InputScope
    inputs: Inputs  # of the evaluation's components


def check_evaluations(requests: Iterable[RunRequest]) -> dict[tuple[str, str], EvaluationCheck]:
    """Return a check by run id and condition key, for each evaluation that may fail."""
    checks, by_setup = {}, dict[tuple[str, str], EvaluationCheck]()
    for request in requests:
        for evaluation in request.list_custom_conditions():
            key = request.spec.copy_without_seeds().compute_hash(lr=None), evaluation.key
            if key not in by_setup:
                by_setup[key] = _check_evaluation(request.spec, evaluation)
            checks[request.spec.id, evaluation.key] = by_setup[key]
    return checks


def _check_evaluation(spec: RunSpec, evaluation: ResolvedEvaluation) -> EvaluationCheck:
    scope = InputScope(evaluation.components)
    try:
        with Runtime().apply_torch_settings(), isolate_components(spec.components, spec.binding):
            kept_hooks = {k: hook for k, hook in spec.hooks.items() if k not in evaluation.hooks}
            model = build_hooked_model(spec.copy_unvalidated(hooks=kept_hooks), spec.steps)
            with isolate_components(evaluation.components) as recorder:
                recorder.record_named_files()
                load_task(evaluation.task).check_definition()
                contexts = held_out(evaluation.task, 1)
                evaluate_model(
                    spec.copy_unvalidated(loss="answers"), model, contexts, evaluation, ()
                )
    except UserError as error:
        return EvaluationCheck(str(error), scope, {})
    return EvaluationCheck(None, scope, recorder.inputs)
