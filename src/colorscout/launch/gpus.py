"""Modal's GPUs and their prices. Nothing here imports Modal."""

import re

from pydantic import Field, field_validator

from colorscout.config.base import Integer, Spec
from colorscout.errors import format_suggestion

# Dollars a second, at the list prices of July 2026.
GPUS = {
    "T4": 0.000164,
    "L4": 0.000222,
    "A10": 0.000306,
    "A10G": 0.000306,
    "L40S": 0.000542,
    "A100": 0.000583,
    "A100-40GB": 0.000583,
    "A100-80GB": 0.000694,
    "RTX-PRO-6000": 0.000842,
    "H100": 0.001097,
    "H200": 0.001261,
    "B200": 0.001736,
    "B300": 0.001972,
}
# Guessed speeds of each family beside an L4. Those of the L40S and the A100 are ratios that the
# z0u/sca2 project measured for this model in JAX. The others are cautious: a faster GPU than the
# L40S is bound by its kernel launches.
RELATIVE_SPEEDS = {"T4": 0.5, "L4": 1.0, "A10": 1.3, "A100": 2.0, "L40S": 3.5}
RELATIVE_SPEEDS |= dict.fromkeys(["RTX-PRO-6000", "H100", "H200", "B200", "B300"], 4.0)
CORES, MEMORY_GIB = 2, 4  # of a job's container
MAX_TIMEOUT = 86_400  # seconds; Modal's own limit
CONTAINER_PRICE = CORES * 0.0000131 + MEMORY_GIB * 0.00000222


class Placement(Spec):
    """Where jobs run on Modal."""

    gpus: tuple[str, ...] = Field(default=("L4",), min_length=1)  # in order of preference
    jobs: Integer = Field(default=10, ge=1, le=1000)  # at once; a Starter account's limit
    timeout: Integer | None = Field(default=None, ge=10, le=MAX_TIMEOUT)  # None fits the runs

    @field_validator("gpus")
    @classmethod
    def _check_gpu_names(cls, gpus: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(gpu.strip().upper() for gpu in gpus))
        for name in names:
            if name not in GPUS:
                raise ValueError(f"unknown GPU {name!r}; {format_suggestion(name, GPUS)}")
        return names

    @property
    def price(self) -> float:
        """The dollars a second of a job on the most expensive of `gpus`."""
        return max(map(get_price, self.gpus))

    def get_billed_gpu(self, processor: str) -> str:
        """Return which of `gpus` the device `processor` is. Modal may give an H200 for an H100."""
        families = [get_gpu_family(processor), *["H100"] * (get_gpu_family(processor) == "H200")]
        matches = (
            [gpu for gpu in self.gpus if get_gpu_family(gpu) == family] for family in families
        )
        options = next(filter(None, matches), self.gpus)
        return (max if "80GB" in processor or options is self.gpus else min)(options, key=get_price)


def get_gpu_family(processor: str) -> str | None:
    """Return `A100`, both for Modal's `A100-80GB` and for the driver's `NVIDIA A100-SXM4-80GB`."""
    name = "-".join(processor.replace("A10G", "A10").split())
    return next((gpu for gpu in GPUS if re.search(rf"\b{gpu}\b", name)), None)


def get_price(gpu: str) -> float:
    """Return the dollars a second of a container with `gpu`."""
    return GPUS[gpu] + CONTAINER_PRICE
