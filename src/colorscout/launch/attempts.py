"""The record of each start or resume of a run, and the runtime that lets it continue exactly."""

import platform
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import torch

from colorscout.errors import UserError
from colorscout.model.devices import get_device_name
from colorscout.model.runtime import Runtime
from colorscout.store.run import Attempt, StoredRun
from colorscout.store.tensors import read_state
from colorscout.training.backends.eager import EagerBackend
from colorscout.version import __version__

type Notify = Callable[[str], None]


def read_attempts(run: StoredRun) -> list[Attempt]:
    """Return the records of the run's attempts, from its checkpoint or its result."""
    return (read_state(run.checkpoint_path)[2] if run.needs_training else run.read_result())[
        "sittings"
    ]


def restore_runtime(last: Attempt, requested: Runtime, notify: Notify) -> Runtime:
    """Return the runtime of the attempt `last` if this machine has it, or else `requested`.

    Only the same runtime continues a run bit for bit.
    """
    previous = replace(requested, precision=last["precision"], threads=last["threads"])
    if requested.device == "cpu":  # on a GPU no run repeats its bits, and eager would mean no graph
        previous = replace(previous, compiled=last["compiled"])
    try:
        Runtime.from_options(**asdict(previous))
        is_possible = last["device"] == requested.device
    except UserError:
        is_possible = False
    if not is_possible:
        notify(
            f"resuming a {last['precision']} run of {last['processor']} on other hardware, "
            "so its last digits will differ from an unbroken run's"
        )
        return requested
    if previous != requested:
        notify(
            f"resuming with its previous runtime: {previous.precision}, {previous.threads} "
            f"thread(s), {'compiled' if previous.compiled else 'eager'}"
        )
    return previous


class BillingInfo(NamedTuple):
    """The Modal call that a run is in, and its price."""

    call: str
    gpu: str  # as requested
    price: float  # in dollars a second


def create_attempt(
    backend: EagerBackend, setup_seconds: float, billing: BillingInfo | None
) -> Attempt:
    """Return the record of an attempt that is about to take its first step with `backend`."""
    runtime = backend.runtime
    attempt: Attempt = {
        "first_step": backend.trainer.step_count,
        "setup_seconds": setup_seconds,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": runtime.device,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "compiled": runtime.compiled,
        "processor": get_device_name(runtime.device),
        "versions": {
            "colorscout": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }
    if runtime.device == "cuda":
        attempt["cuda_graph"] = backend.is_captured
    if billing:
        attempt["modal_call"], attempt["modal_gpu"] = billing.call, billing.gpu
    return attempt
