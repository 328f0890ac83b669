"""The settings of the LR finder."""

import math
from typing import Self

from pydantic import Field, model_validator

from colorscout.config.base import Integer, Real, Spec

MAX_DOUBLINGS = 3
REFINING_PROBES = 6  # for each length, typically


class FinderSpec(Spec):
    """The range of peak rates to search, and the length of the first probes."""

    min: Real = Field(default=1e-5, ge=1e-12)
    max: Real = Field(default=1.0, le=1e12)
    steps: Integer = Field(default=150, ge=4, le=100_000)  # of the first probes

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.max < 9.999 * self.min:
            raise ValueError(f"max ({self.max:g}) should be at least ten times min ({self.min:g})")
        return self

    def list_probe_lengths(self, run_steps: int) -> list[int]:
        """Return the lengths that probes may have, shortest first. None exceeds the run's."""
        lengths = [self.steps * 2**doublings for doublings in range(MAX_DOUBLINGS + 1)]
        return [steps for steps in lengths if steps <= run_steps] or [run_steps]

    def estimate_total_steps(self, run_steps: int) -> int:
        """Return about the most steps that a search takes, which is with every length."""
        first, *others = self.list_probe_lengths(run_steps)
        decade_count = 1 + math.ceil(math.log10(self.max / self.min))
        return first * decade_count + REFINING_PROBES * (first + sum(others))
