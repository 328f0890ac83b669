"""Estimating the remaining steps, wall time and cost of each run of a scout."""

import heapq
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout
from colorscout.config.scout_loader import as_scout
from colorscout.errors import UserError
from colorscout.evaluation.screening import compute_stops, count_promoted
from colorscout.launch.gpus import RELATIVE_SPEEDS, Placement, get_gpu_family
from colorscout.launch.scheduler import build_requests, list_screened_runs
from colorscout.store.run import Result
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store

DEFAULT_PLACEMENT = Placement()
# Guesses, for want of a measurement. The published study took 20 to 30 ms a step of four blocks
# on an L4, bound by the time to launch its kernels.
GPU_SECONDS_PER_BLOCK = 0.025 / 4
GPU_SPEEDUP = 50  # of an L4 over two CPU cores, for a step so large that arithmetic binds it
GPU_OVERHEAD_SECONDS = 180  # starting a container, compiling and scoring

type Basis = Literal["measured", "guessed"]


class TimeEstimate(NamedTuple):
    seconds: float
    basis: Basis


class ModalEstimate(TypedDict):
    modal_seconds: float
    modal_dollars: float
    modal_estimate: Basis | None


class PlanRow(ModalEstimate):
    label: str
    id: str
    round: int
    wave: int  # how many trunks and donors it descends from; on Modal, it waits for each
    state: str
    steps: int
    steps_left: int  # for a run that is being screened, the expected number
    seconds: float
    estimate: Basis | None


class Throughput:
    """The speeds of a store's finished runs, by kind of step and by device."""

    def __init__(self, store: Store) -> None:
        self._step_seconds: dict[tuple[Any, ...], list[float]] = defaultdict(list)
        self._overheads: dict[str | None, list[float]] = defaultdict(list)
        for run in store.iter_runs():
            with suppress(UserError):  # a corrupt run may be unrelated to the plan
                if run.state == "done":
                    self._add_run(run.read_spec(), run.read_result())

    def _add_run(self, spec: RunSpec, result: Result) -> None:
        last, step_seconds = result["sittings"][-1], result["step_seconds"]
        gpu, steps = get_gpu_family(last["processor"]), spec.trained_step_count
        self._step_seconds[gpu, spec.timing_key].append(step_seconds)
        self._overheads[gpu].append(max(0, result["seconds"] - steps * step_seconds))
        if "modal_call" not in last:
            self._step_seconds["here", spec.timing_key].append(step_seconds)

    def estimate_local(self, spec: RunSpec, steps: int) -> TimeEstimate:
        """Return the time of `steps` steps on this machine, without any setup."""
        return self._estimate_steps("here", spec, steps, spec.estimated_total_step_seconds)

    def estimate_modal(
        self, spec: RunSpec, steps: int, placement: Placement, jobs: float = 1
    ) -> ModalEstimate:
        """Return the time and cost of `steps` steps in `jobs` whole jobs, as Modal bills them."""
        gpu = get_gpu_family(placement.gpus[0])
        default_seconds = max(
            GPU_SECONDS_PER_BLOCK * spec.shape.depth, spec.estimated_step_seconds / GPU_SPEEDUP
        )
        default_seconds /= RELATIVE_SPEEDS[gpu or "L4"]
        seconds, basis = self._estimate_steps(gpu, spec, steps, default_seconds)
        seconds += jobs * statistics.median(self._overheads[gpu] or [GPU_OVERHEAD_SECONDS])
        return {
            "modal_seconds": seconds,
            "modal_dollars": seconds * placement.price,
            "modal_estimate": basis,
        }

    def _estimate_steps(
        self, location: str | None, spec: RunSpec, steps: int, default_seconds: float
    ) -> TimeEstimate:
        if measured := self._step_seconds[location, spec.timing_key]:
            return TimeEstimate(steps * statistics.median(measured), "measured")
        return TimeEstimate(steps * default_seconds, "guessed")


def plan(
    scout: ScoutLike, store: str | Path = DEFAULT_STORE, placement: Placement = DEFAULT_PLACEMENT
) -> list[PlanRow]:
    """Return each run's state, its remaining `seconds` here, and its time and cost on Modal.

    An estimate is `measured` if the store has finished runs that took the same step on that kind of
    device, and otherwise `guessed` from the step's size.
    """
    stored = Store(store)
    scout = stored.bind_scout(as_scout(scout).add_ancestors())
    scout.check_runnable()
    throughput = Throughput(stored)
    requests = build_requests(scout, stored)
    stages = _estimate_screening_stages(scout, stored)
    rows = list[PlanRow]()
    for scout_run in scout.runs:
        spec, run = scout_run.spec, stored.resolve_run(scout_run.spec)
        state, steps, jobs = str(run.state), 0.0, 0.0
        if run.needs_training:
            reached = max(run.step, spec.first_step)
            for end, probability in stages.get(run.id, [(spec.steps, 1.0)]):
                steps = steps + probability * max(0, end - reached)
                jobs = jobs + probability * (end > reached)
                reached = max(reached, end)
            state = state if stages.get(run.id) != [] else "stopped"
        modal: ModalEstimate = {"modal_seconds": 0.0, "modal_dollars": 0.0, "modal_estimate": None}
        request = requests.get(spec.id)
        recomputed_steps = request.count_recomputed_steps(run) if request else 0
        if jobs:  # a local checkpoint is not sent
            modal_steps = round(steps) if run.id in stages else spec.trained_step_count
            modal = throughput.estimate_modal(spec, modal_steps, placement, jobs)
        elif request and recomputed_steps and (request.required_states or request.required_weights):
            modal = throughput.estimate_modal(spec, recomputed_steps, placement)
        steps += recomputed_steps
        seconds, basis = throughput.estimate_local(spec, round(steps))
        rows.append(
            {
                "label": scout_run.label,
                "id": run.id,
                "round": scout_run.round,
                "wave": len(list(spec.iter_ancestors())),
                "state": state,
                "steps": spec.steps,
                "steps_left": round(steps),
                "seconds": seconds,
                "estimate": basis if steps or jobs else None,
                **modal,
            }
        )
    return rows


def _estimate_screening_stages(scout: Scout, store: Store) -> dict[str, list[tuple[int, float]]]:
    """Return each undecided screened run's next stops, with the probability of training to each."""
    screened = {candidate.run.id: candidate for candidate in list_screened_runs(scout, store)}
    if not screened:
        return {}
    stops, stages = compute_stops(screened.values()), dict[str, list[tuple[int, float]]]()
    sizes = Counter(screened[id_].screen for id_, stop in stops.items() if not stop.is_final)
    lengths = {
        store.resolve_run(scout_run.spec).id: scout_run.spec.steps for scout_run in scout.runs
    }
    for id_, stop in stops.items():
        screened_run, stages[id_] = screened[id_], []
        remaining_count = size = sizes[screened_run.screen]
        for end in () if stop.is_final else (*screened_run.points, lengths[id_]):
            if end >= stop.step:
                stages[id_].append((end, remaining_count / size))
                remaining_count = count_promoted(remaining_count, screened_run.screen.keep)
    return stages


def estimate_wall_seconds(rows: Sequence[PlanRow], jobs: int) -> float:
    """Return Modal's wall time for `rows`, with `jobs` at once, and each wave after the last."""
    total = 0.0
    for wave in sorted({row["wave"] for row in rows}):
        total += schedule_jobs([row["modal_seconds"] for row in rows if row["wave"] == wave], jobs)
    return total


def schedule_jobs(durations: Iterable[float], jobs: int) -> float:
    """Return when the last job ends, if each in turn takes the first free one of `jobs` slots."""
    end_times = [0.0] * jobs
    for seconds in durations:
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)
