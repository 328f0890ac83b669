"""Timing each part against its plain baseline: the same work, eager and in float32.

The two sides alternate, so that a noisy machine slows both alike, and the ratio is the median over
the rounds. Compilation is not timed.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from colorscout.config.run import RunSpec
from colorscout.errors import UserError, format_suggestion
from colorscout.launch.bench_gpu import build_gpu_row, measure_error_against_cpu
from colorscout.model.compiler import disable_dynamo_lru_cache
from colorscout.model.devices import get_device_name
from colorscout.model.hooks import HookInput
from colorscout.model.interface import build_model
from colorscout.model.kernels import tuned
from colorscout.model.runtime import Runtime
from colorscout.scoring.predictors import predict
from colorscout.tasks.api import held_out, prompts
from colorscout.training.loop import create_backend
from colorscout.training.losses import LossInput

type Workload = Callable[[], object]

SECONDS_PER_ROUND = 0.5


def _create_recipe_steps(spec: RunSpec, runtime: Runtime) -> tuple[Workload, Workload]:
    plain = create_backend(spec, replace(runtime, precision="float32", compiled=False))
    return plain.step, _create_tuned_step(spec, runtime)


def _create_tuned_step(spec: RunSpec, runtime: Runtime) -> Workload:
    if (backend := create_backend(spec, runtime)).fallbacks:
        raise UserError(f"there is no tuned step to time: {backend.fallbacks[0]}")
    return backend.step


def compute_axis_penalty(x: LossInput) -> torch.Tensor:
    """Return the mean square of the states' first axis: an example of a user's loss."""
    return torch.stack([state[..., 0].square().mean() for state in x.states]).mean()


def _create_loss_steps(runtime: Runtime) -> tuple[Workload, Workload]:
    """Return the tuned fast step, and the same with a loss, which needs whole lines."""
    return _create_tuned_step(RunSpec(), runtime), _create_tuned_step(
        RunSpec.parse({"losses": {"axis": compute_axis_penalty}}, ""), runtime
    )


def scale_labelled_lines(value: torch.Tensor, x: HookInput) -> torch.Tensor:
    """Return `value`, halved on half of the lines: an example of a user's hook."""
    return value.where(x.fixed_random[..., None] < 0.5, value / 2)


def _create_hook_steps(runtime: Runtime) -> tuple[Workload, Workload]:
    """Return the tuned fast step on whole lines, which a hook needs, without one and with it."""
    hook = {"use": scale_labelled_lines, "at": "blocks.*.hook_resid_post"}
    specs = RunSpec(bare_until=None), RunSpec.parse({"hooks": {"scale": hook}}, "")
    return _create_tuned_step(specs[0], runtime), _create_tuned_step(specs[1], runtime)


def _create_proctor_steps(runtime: Runtime) -> tuple[Workload, Workload]:
    """Return a tuned step on every token, without Proctor's penalty and with it."""
    plain, proctor = (RunSpec(loss="all", targets="sampled", proctor=on) for on in (None, 1))
    return _create_tuned_step(plain, runtime), _create_tuned_step(proctor, runtime)


def _create_predictors(runtime: Runtime) -> tuple[Workload, Workload]:
    """Return two ways to answer the test draw. The baseline runs every position."""
    spec = RunSpec()
    model: Any = build_model(spec).to(runtime.device)
    contexts = held_out(spec.task)

    @torch.inference_mode()
    def predict_plainly() -> object:
        batches = prompts(contexts).to(runtime.device).split(512)
        return [
            tuned.run_tuned_forward(model, b, tuned.PositionSelection())[0][:, -1]
            .double()
            .softmax(-1)
            .cpu()
            for b in batches
        ]

    return predict_plainly, partial(predict, model, contexts)


RECIPES = {"reference-step": RunSpec(recipe="reference"), "fast-step": RunSpec()}
PARTS: dict[str, Callable[[Runtime], Sequence[Any]]] = {
    **{name: partial(_create_recipe_steps, spec) for name, spec in RECIPES.items()},
    "proctor-step": _create_proctor_steps,
    "loss-step": _create_loss_steps,
    "hook-step": _create_hook_steps,
    "predict": _create_predictors,
}


def run_benchmark(
    runtime: Runtime, globs: Sequence[str], rounds: int, on_stage: Callable[[str], None]
) -> dict[str, Any]:
    """Return the timings of the parts that match `globs`, over `rounds` rounds."""
    names = [name for name in PARTS if any(fnmatchcase(name, glob) for glob in globs or ["*"])]
    if not names:
        raise UserError(f"no part matches {globs[0]!r}; {format_suggestion(globs[0], PARTS)}")
    rows = []
    with runtime.apply_torch_settings(), disable_dynamo_lru_cache():
        for name in names:
            error = None
            if runtime.device == "cuda" and name in RECIPES:
                on_stage(f"checking {name} against the CPU")
                error = measure_error_against_cpu(RECIPES[name], runtime)
            on_stage(f"timing {name}")
            plain, tuned_workload = PARTS[name](runtime)
            row = {"part": name, **_compare_timings(plain, tuned_workload, runtime, rounds)}
            rows.append(row)
            if error is not None:
                row |= build_gpu_row(
                    plain, tuned_workload, RECIPES[name].steps, error, row["tuned_ms"] / 1000
                )
    return {"processor": get_device_name(runtime.device), **asdict(runtime), "parts": rows}


def _compare_timings(
    plain: Workload, tuned_workload: Workload, runtime: Runtime, rounds: int
) -> dict[str, Any]:
    timings = [
        [_time_workload(workload, runtime) for workload in (plain, tuned_workload)]
        for _ in range(rounds)
    ]
    ratios = [first / second for first, second in timings]
    plain_ms, tuned_ms = (1000 * statistics.median(side) for side in zip(*timings, strict=True))
    return {
        "plain_ms": plain_ms,
        "tuned_ms": tuned_ms,
        "ratio": statistics.median(ratios),
        "ratio_low": min(ratios),
        "ratio_high": max(ratios),
    }


def _time_workload(workload: Workload, runtime: Runtime) -> float:
    """Return the mean seconds of a call, over one round."""
    call_count, start_time = 0, time.perf_counter()
    while time.perf_counter() - start_time < SECONDS_PER_ROUND:
        workload()
        call_count += 1
    if runtime.device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count
