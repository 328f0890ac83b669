"""What `bench` adds on a GPU: a check of the graphed step, its kernels, and a run's price."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypedDict

import torch
from torch.profiler import ProfilerActivity, profile

from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.launch.gpus import get_gpu_family, get_price
from colorscout.model.devices import get_device_name
from colorscout.model.runtime import Runtime
from colorscout.training.loop import create_backend, train_until

CHECKED_STEPS = 24
TOLERANCE = 0.1  # of how far the loss falls


class GpuRow(TypedDict):
    error: float
    plain_kernels: int
    tuned_kernels: int
    steps: int
    run_seconds: float
    run_dollars: float | None  # at Modal's price, if it has this GPU


def measure_error_against_cpu(spec: RunSpec, runtime: Runtime) -> float:
    """Return the largest error in a short run's losses, relative to how far the loss falls.

    The reference is the eager float32 step on the CPU. Raises above `TOLERANCE`.
    """
    short, losses = spec.copy_unvalidated(steps=CHECKED_STEPS), []
    for tested_runtime in (
        replace(runtime, device="cpu", precision="float32", compiled=False),
        runtime,
    ):
        backend = create_backend(short, tested_runtime)
        losses.append(train_until(backend, backend.trainer.initial_state, short.steps)[1][0])
    expected, actual = losses
    error = float((actual - expected).abs().max() / (expected[0] - expected.min()))
    if not error <= TOLERANCE:
        raise UserError(
            f"this GPU's losses differ from the CPU's by {error:.0%} of their fall, so do not "
            "trust it to train; try --precision float32"
        )
    return error


def build_gpu_row(
    plain: Callable[[], object],
    tuned: Callable[[], object],
    steps: int,
    error: float,
    step_seconds: float,
) -> GpuRow:
    """Return the kernel counts of two steps, and the time and price of a run of `steps`."""
    gpu, seconds = get_gpu_family(get_device_name("cuda")), steps * step_seconds
    return {
        "error": error,
        "plain_kernels": _count_kernels(plain),
        "tuned_kernels": _count_kernels(tuned),
        "steps": steps,
        "run_seconds": seconds,
        "run_dollars": seconds * get_price(gpu) if gpu else None,
    }


def _count_kernels(step: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profiler.events())
