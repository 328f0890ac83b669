"""Carrying out one `RunRequest`: training, recomputing unsaved checkpoints, and scoring."""

import time

from colorscout.config.run import RunSpec
from colorscout.config.trust import trust_spec
from colorscout.evaluation.evaluate import evaluate_run, save_evaluation
from colorscout.launch.attempts import BillingInfo
from colorscout.launch.events import Event, EventCallback
from colorscout.launch.scheduler import RunRequest
from colorscout.launch.training_attempt import TrainingAttempt
from colorscout.store.run import StoredRun
from colorscout.store.store import Store
from colorscout.tasks.api import load_task
from colorscout.training.loop import create_backend
lazy from colorscout.components.isolation import isolate_components
lazy from colorscout.launch.initial_state import load_or_init_checkpoint, recompute_checkpoints
lazy from colorscout.model.runtime import Runtime
lazy from colorscout.tasks.color.ops import get_custom_op_table


def execute_request(
    request: RunRequest,
    store: Store,
    runtime: Runtime,
    report: EventCallback,
    billing: BillingInfo | None = None,
) -> None:
    """Do whatever the store lacks of `request`. The caller holds the run's lock."""
    spec, run = request.spec, store.resolve_run(request.spec)

    def notify(message: str) -> None:
        report(Event(spec.id, "notice", message=message))

    trust_spec(spec)
    if request.needs_steps(run):
        start_time = time.monotonic()
        checkpoint, run_runtime = load_or_init_checkpoint(spec, store, runtime, notify)
        run.add_inputs(spec, {})
        with (
            run_runtime.apply_torch_settings(),
            isolate_components(spec.components, spec.binding) as recorder,
        ):
            _write_run_files(spec, run)
            report(Event(spec.id, "started", checkpoint.state.step))
            backend = create_backend(spec, run_runtime)
            for message in backend.fallbacks:
                notify(message)
            TrainingAttempt(
                request, run, backend, checkpoint, recorder, report, billing, start_time
            ).train_run()
    weights, states = request.list_missing_weights(run), request.list_missing_states(run)
    if weights or states:
        recompute_checkpoints(spec, store, runtime, notify, weights, states)
    for evaluation, draw in request.list_missing_scores(run):
        save_evaluation(run, evaluation, draw, evaluate_run(run, evaluation, draw))


def _write_run_files(spec: RunSpec, run: StoredRun) -> None:
    run.write_spec(spec, load_task(spec.task).vocabulary)
    for component in spec.components:
        run.write_source_snapshot(
            component, get_custom_op_table(component) if component.kind == "op" else None
        )
