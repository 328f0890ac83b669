"""What it took to reach a run's weights, including a branch's trunk up to the branch."""

import math
from typing import NamedTuple

from colorscout.config.run import RunSpec
from colorscout.store.run import EvalPoint, StoredRun
from colorscout.store.store import Store


class Cost(NamedTuple):
    lines: int  # a cropped row counts for as many lines as its tokens would fill
    seconds: float  # NaN if a trunk has been deleted
    dollars: float | None  # None if no part ran on Modal


def compute_cost(run: StoredRun, step: int | None = None) -> Cost:
    """Return the cost of `run` up to `step`, or by default of the whole finished run."""
    return _compute_cost(Store(run.directory.parents[1]), run, run.read_spec(), step)


def read_cumulative_curve(run: StoredRun) -> list[EvalPoint]:
    """Return the run's curve, with `seconds` counted from the start of its trunk."""
    if not (curve := run.curve()) or not run.read_spec().start:
        return curve
    trunk_seconds = compute_cost(run, run.read_spec().first_step).seconds
    return [point | {"seconds": point["seconds"] + trunk_seconds} for point in curve]


def read_curve_from_trunk(run: StoredRun) -> list[EvalPoint]:
    """Return `read_cumulative_curve`. A branch's starts with its trunk's point at the branch."""
    curve = read_cumulative_curve(run)
    if not (curve and (start := (spec := run.read_spec()).start)) or curve[0]["step"] <= start.at:
        return curve
    if (spec.task, spec.hooks, start.transform) != (start.run.task, start.run.hooks, None):
        return curve  # the trunk's scores are of another task or another model
    trunk_curve = read_cumulative_curve(Store(run.directory.parents[1]).resolve_run(start.run))
    return [point for point in trunk_curve if point["step"] <= start.at][-1:] + curve


def _compute_cost(store: Store, run: StoredRun, spec: RunSpec, step: int | None) -> Cost:
    last_step, trunk = spec.steps if step is None else step, Cost(0, 0.0, None)
    if spec.start:
        trunk_step = min(last_step, spec.start.at)
        trunk = _compute_cost(store, store.resolve_run(spec.start.run), spec.start.run, trunk_step)
    if last_step <= spec.first_step:
        return trunk
    lines = round((last_step - spec.first_step) * spec.batch * spec.lines_per_row)
    result = None if run.needs_training else run.read_result()
    seconds = result["seconds"] if result and step is None else _interpolate_seconds(run, last_step)
    dollars = trunk.dollars
    if result and "dollars" in result:
        dollars = (dollars or 0) + result["dollars"] * seconds / result["seconds"]
    return Cost(trunk.lines + lines, trunk.seconds + seconds, dollars)


def _interpolate_seconds(run: StoredRun, step: int) -> float:
    """Return the run's own wall time at `step`, from the nearest evaluation step."""
    if not (curve := run.curve()):
        return math.nan
    point = next((point for point in curve if point["step"] >= step), curve[-1])
    return max(0.0, point["seconds"] - (point["step"] - step) * point["step_seconds"])
