"""The backend for a GPU: each step is one CUDA graph, if its replay agrees with the step."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from colorscout.components.isolation import seed_generators
from colorscout.model.compiler import format_compile_error
from colorscout.model.weights import Weights
from colorscout.training.backends.compilation import CompiledBackend
from colorscout.training.optimizers import StackedOptimizer

WARMUP_STEPS = 3
TOLERANCE = 0.1  # of how far the weights moved; sums on a GPU have no fixed order


class CaptureError(RuntimeError):
    """The step cannot be a CUDA graph."""


class CudaGraphBackend(CompiledBackend):
    """Captures each shape of step, whether or not it could be compiled."""

    def prepare_steps(self) -> None:
        super().prepare_steps()
        trainer, optimizer = self.trainer, self.trainer.optimizer
        try:
            if not isinstance(optimizer, StackedOptimizer):
                raise CaptureError("only the built-in optimizers can be captured")
            if names := trainer.spec.behavior.eager_components:
                raise CaptureError(f"the Python code of {', '.join(names)} must run at every step")
            if trainer.spec.components:
                optimizer.count_skipped_steps()
            if self.runtime.compiled:
                self._compile_optimizer(optimizer)
            self._replays = {
                is_bare: capture_verified_graph(
                    partial(trainer.run_step, selection),
                    partial(trainer.load_state_dict, trainer.initial_state, force=True),
                    lambda: trainer.state_dict().weights,
                )
                for is_bare, selection in trainer.batches.selections.items()
            }
        except RuntimeError as error:
            cause = format_compile_error(error)
            self.fallbacks.append(f"the step is not one CUDA graph, which is slower: {cause}")
            return
        self.is_captured, generator_state = True, torch.cuda.get_rng_state()
        self.run_device_step(is_bare=False)
        self.needs_seeding = not torch.equal(torch.cuda.get_rng_state(), generator_state)

    def run_device_step(self, is_bare: bool) -> None:
        return self._replays[is_bare]() if self.is_captured else super().run_device_step(is_bare)

    def _compile_optimizer(self, optimizer: StackedOptimizer) -> None:
        optimizer.compile_updates()
        try:
            self.run_device_step(is_bare=False)
        except Exception as error:
            optimizer.compile_updates(False)
            cause = format_compile_error(error)
            self.fallbacks.append(f"the optimizer runs eagerly, as compiling it failed: {cause}")


def capture_verified_graph(
    run_step: Callable[[], None],
    reset_state: Callable[[], None],
    copy_weights: Callable[[], Weights],
) -> Callable[[], None]:
    """Return a function that replays `run_step`. Raise unless both move the weights alike."""
    replay = record_graph(run_step)

    def run_steps(step: Callable[[], None], count: int) -> Weights:
        reset_state()
        with seed_generators(0):  # both sides get the same dropout masks
            for _ in range(count):
                step()
        return copy_weights()

    start, expected = run_steps(run_step, 0), run_steps(run_step, WARMUP_STEPS)
    error = compute_relative_error(start, expected, run_steps(replay, WARMUP_STEPS))
    reset_state()
    if not error <= TOLERANCE:
        raise CaptureError(
            f"its replay differs from the step: relative error {error:.3g} > {TOLERANCE}"
        )
    return replay


def record_graph(run: Callable[[], None]) -> Callable[[], None]:
    """Warm up `run`, capture it, and return the graph's `replay`."""
    gc.collect()  # an earlier graph must give up cuBLAS's scratch memory before this one takes it
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_STEPS - 1):
                run()
            with _refuse_synchronization():
                run()
    finally:
        current.wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        run()
    current.wait_stream(stream)
    return graph.replay


@contextmanager
def _refuse_synchronization() -> Iterator[None]:
    """Fail before the capture would, as a failed capture can leave CUDA's generator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def compute_relative_error(start: Weights, expected: Weights, actual: Weights) -> float:
    """Return the distance from `expected` to `actual`, over that from `start` to `expected`."""

    def compute_distance(one: Weights, other: Weights) -> float:
        return sum(float((one[n].double() - other[n].double()).square().sum()) for n in one) ** 0.5

    return compute_distance(expected, actual) / max(compute_distance(start, expected), 1e-12)
