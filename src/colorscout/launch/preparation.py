"""What precedes training, here or on Modal: dry runs, and the errors that they find."""

from contextlib import suppress

from colorscout.components.inputs import InputScope
from colorscout.components.loader import ComponentLoader
from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout
from colorscout.config.scout_loader import as_scout
from colorscout.errors import UserError
from colorscout.launch.events import Event
from colorscout.launch.scheduler import RunErrors, RunRequest
from colorscout.store.binding import DryRunResult
from colorscout.store.store import ScoutLike, Store
lazy from colorscout.launch.dry_run import perform_dry_run
lazy from colorscout.launch.evaluation_checks import EvaluationCheck, check_evaluations


def prepare_scout(scout: ScoutLike, store: Store) -> Scout:
    """Return the chosen runs and their ancestors, bound by dry runs, and trust their code.

    A scout that has been prepared is returned as it is.
    """
    results: dict[object, DryRunResult] = {}

    def perform_shared_dry_run(spec: RunSpec, is_format_2: bool) -> DryRunResult:
        """Runs that differ only in their seeds or their peak rate share one."""
        directories = InputScope(spec.components).directories
        key = spec.copy_without_seeds().compute_hash(lr=None), is_format_2, *directories
        if key not in results:
            results[key] = perform_dry_run(spec, is_format_2)
        return results[key]

    selected = as_scout(scout).add_ancestors()
    selected.check_runnable()
    bound = store.bind_scout(selected, perform_shared_dry_run)
    bound.trust()
    return bound


def list_dry_run_notices(scout: Scout) -> list[Event]:
    """Return each notice once for each arm."""
    events = {
        (run.arm, notice): Event(run.spec.id, "notice", message=notice)
        for run in reversed(scout.runs)
        for notice in reversed(run.spec.binding.notices if run.spec.binding else ())
    }
    return list(reversed(events.values()))


def find_errors(
    requests: list[RunRequest],
) -> tuple[RunErrors, dict[tuple[str, str], EvaluationCheck]]:
    """Return why runs cannot be trained or evaluated, and the checks of the evaluations."""
    errors: RunErrors = {
        (request.spec.id, None): refusal
        for request in requests
        if (refusal := request.find_refusal())
    }
    for request in requests:  # a built-in optimizer with options gets no dry run
        if (optimizer := request.spec.optimizer_component).options and not optimizer.digest:
            try:
                ComponentLoader().load_code(optimizer)
            except UserError as error:
                errors[request.spec.id, None] = str(error)
    accepted = [
        request
        for request in requests
        if (request.spec.id, None) not in errors and request.list_custom_conditions()
    ]
    checks = check_evaluations(accepted) if accepted else {}
    for key, check in checks.items():
        if check.error:
            errors[key] = check.error
    return errors, checks


def mark_refused_runs(errors: RunErrors, store: Store) -> None:
    """Record the runs that cannot be trained, so that screening continues without them."""
    for run_id, condition_key in errors:
        if condition_key is None:
            with suppress(OSError):
                store.get_run(run_id).set_error(True)


def remove_refused_requests(requests: list[RunRequest], errors: RunErrors) -> list[RunRequest]:
    """Return `requests` without the runs and the evaluations that have `errors`."""
    return [
        request._replace(
            scores=tuple(s for s in request.scores if (request.spec.id, s[0].key) not in errors)
        )
        for request in requests
        if (request.spec.id, None) not in errors
    ]
