"""Dopesheets: columns of keyframes, stretched to the length of a run."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from colorscout.config.base import Real, Spec
from colorscout.errors import UserError

MAX_VALUES = 20_000_000

type Floats = NDArray[np.float64]

# The fraction of a segment's change at time u in [0, 1], given whether it rises.
TIMINGS: dict[str, Callable[[Floats, NDArray[np.bool_]], Floats]] = {
    "minjerk": lambda u, rises: u**3 * (10 - 15 * u + 6 * u**2),
    "linear": lambda u, rises: u,
    "lincos": lambda u, rises: np.where(rises, u, (1 - np.cos(np.pi * u)) / 2),
    "step": lambda u, rises: np.floor(u),
}


class Column(Spec):
    """One scheduled quantity: its keyframes, and how to interpolate between them."""

    keys: tuple[tuple[Real, Real], ...]  # (step, value), in order of step
    space: Literal["linear", "log"] = "linear"
    timing: str = "minjerk"

    def interpolate_values(self, steps: Floats) -> Floats:
        """Return the value at each of `steps`; constant before the first key and after the last."""
        times, values = np.array(self.keys).T
        following = np.searchsorted(times, steps, side="right")
        before, after = (following - 1).clip(min=0), following.clip(max=len(times) - 1)
        span = times[after] - times[before]
        u = np.divide(steps - times[before], span, out=np.zeros(len(steps)), where=span > 0)
        start, end = values[before], values[after]
        progress = TIMINGS[self.timing](u, end > start)
        if self.space == "log":
            return start * (end / start) ** progress
        return start + (end - start) * progress

    def replace_steps(self, times: list[float]) -> Column:
        """Return a copy whose keys are at the steps `times`."""
        keys = tuple((time, value) for time, (_, value) in zip(times, self.keys, strict=True))
        return self.model_copy(update={"keys": keys})

    def apply_warmup(self, warmup: int) -> Column:
        """Return a copy with its first peak at step `warmup`. Later keys do not move."""
        times, values = map(list, zip(*self.keys, strict=True))
        first_decrease = next(
            (i for i in range(1, len(values)) if values[i] < values[i - 1]), len(values)
        )
        peak = values.index(max(values[:first_decrease]))
        if peak == 0:
            if warmup == 0:
                return self
            raise UserError("warmup is set, but the sheet's lr starts at its peak")
        later_steps = times[peak + 1 :]
        if later_steps and warmup > later_steps[0]:
            raise UserError(
                f"warmup {warmup} passes the sheet's next key, at step {later_steps[0]:g}"
            )
        return self.replace_steps(
            [time * warmup / times[peak] for time in times[: peak + 1]] + later_steps
        )


class Dopesheet(Spec):
    """A schedule of `length` steps, with one column for each scheduled quantity."""

    length: int
    columns: dict[str, Column]

    def scale_to_steps(self, steps: int, warmup: int | None = None) -> dict[str, Column]:
        """Return the columns, with their keys scaled to a run of `steps` steps."""
        columns = {
            name: column.replace_steps(
                [step * steps / max(self.length, 1) for step, _ in column.keys]
            )
            for name, column in self.columns.items()
        }
        if warmup is not None:
            if warmup > steps:
                raise UserError(f"warmup {warmup} is longer than the run's {steps} steps")
            if "lr" not in columns:
                raise UserError("warmup is set, but the sheet has no lr column")
            columns["lr"] = columns["lr"].apply_warmup(warmup)
        return columns

    def values(self, steps: int, warmup: int | None = None) -> dict[str, Floats]:
        """Return each column's value at every step from 0 to `steps` − 1."""
        if steps * len(self.columns) > MAX_VALUES:
            raise UserError(
                f"{len(self.columns)} columns of {steps:,} steps is past the limit of "
                f"{MAX_VALUES:,} values"
            )
        all_steps = np.arange(steps, dtype=np.float64)
        return {
            name: column.interpolate_values(all_steps)
            for name, column in self.scale_to_steps(steps, warmup).items()
        }
