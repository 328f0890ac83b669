"""Where and how a model computes. None of this is part of a run's id."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.utils.deterministic

from colorscout.components.isolation import (
    get_matmul_precision,
    process_lock,
    set_matmul_precision,
    thread_state,
)
from colorscout.config.hardware import Hardware
from colorscout.errors import UserError
from colorscout.model.devices import (
    configure_malloc,
    find_cuda_problem,
    get_cpu_count,
    get_device_name,
    has_bf16,
)

MAX_DEFAULT_THREADS = 8  # these models do not scale past this
FULL_PRECISION = ("highest", "ieee", "ieee")  # as `get_matmul_precision` gives it


@dataclass(frozen=True)
class Runtime:
    """A device, a precision, a thread count, and whether to compile."""

    device: str = "cpu"
    precision: str = "float32"  # of matrix products: float32 or bf16
    threads: int = 1
    compiled: bool = False  # on CUDA, a compiled step is also replayed as one graph

    @classmethod
    def from_options(
        cls,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        compiled: bool = True,
    ) -> Runtime:
        """Return a runtime with each `auto` resolved. Raise if this machine cannot provide it."""
        requested = Hardware.from_options(device=device, precision=precision, threads=threads)
        device, precision = requested.device, requested.precision
        if device == "auto":
            device = "cpu" if find_cuda_problem() else "cuda"
            if device == "cpu" and torch.cuda.is_available():
                warnings.warn(f"using the CPU, as {find_cuda_problem()}", stacklevel=2)
        if device == "cuda" and (problem := find_cuda_problem()):
            raise UserError(f"{problem}; use the device cpu")
        if precision == "auto":
            precision = "bf16" if has_bf16(device) else "float32"
        if precision == "bf16" and not has_bf16(device):
            raise UserError(
                f"{get_device_name(device)} has no bf16 instructions that this build of torch can "
                "use, and emulating them is many times slower; use the precision float32"
            )
        return cls(
            device,
            precision,
            requested.threads or min(get_cpu_count(), MAX_DEFAULT_THREADS),
            compiled,
        )

    def divide_threads(self, jobs: int) -> Runtime:
        """Return a copy with its share of the CPUs, for one of `jobs` parallel workers."""
        return replace(self, threads=max(1, min(self.threads, get_cpu_count() // jobs)))

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def enable_autocast(self) -> AbstractContextManager[object]:
        """Return a context in which matrix products have this runtime's precision."""
        if self.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device, self.dtype, cache_enabled=False)  # as graphs require

    @contextmanager
    def apply_torch_settings(self, training: bool = True) -> Iterator[None]:
        """Set torch's global options to known values, and restore the caller's afterwards."""
        if getattr(thread_state, "is_pool_thread", False):
            yield  # its pool's owner has done so
            return
        configure_malloc()
        with process_lock, ExitStack() as exit_stack:

            def set_option(
                get_value: Callable[[], Any], set_value: Callable[[Any], object], value: Any
            ) -> None:
                previous = get_value()
                # It is read again at the end, since a component may change it.
                exit_stack.callback(lambda: get_value() == previous or set_value(previous))
                if previous != value:
                    set_value(value)

            def set_attribute(owner: Any, name: str, value: Any) -> None:
                set_option(lambda: getattr(owner, name), lambda x: setattr(owner, name, x), value)

            set_option(torch.get_num_threads, torch.set_num_threads, self.threads)
            set_option(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
            # Otherwise the embedding's gradient is summed with atomic adds, in an order that the
            # threads decide. A forward pass has no need of this.
            if training:
                mode = 2 if self.device == "cpu" else 0
                set_option(torch.get_deterministic_debug_mode, self._set_deterministic_mode, mode)
            set_attribute(torch.utils.deterministic, "fill_uninitialized_memory", False)
            # bf16 products need oneDNN. In float32 it only supplies a GELU of half the speed.
            set_attribute(torch.backends.mkldnn, "enabled", self.precision == "bf16")
            set_option(get_matmul_precision, set_matmul_precision, FULL_PRECISION)
            for operation in "conv", "rnn":
                set_attribute(getattr(torch.backends.mkldnn, operation), "fp32_precision", "ieee")
            if torch.get_default_device().type != "cpu":
                exit_stack.enter_context(torch.device("cpu"))
            exit_stack.enter_context(torch.inference_mode(False))
            exit_stack.enter_context(torch.enable_grad())
            for device in {"cpu", self.device} & {"cpu", "cuda"}:
                exit_stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def _set_deterministic_mode(self, mode: int) -> None:
        """torch's public setter also configures the compiler, which takes a second to import."""
        if self.compiled:
            torch.set_deterministic_debug_mode(mode)
        else:
            torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def init_worker_thread() -> None:
    """Set up a pool's thread, which uses the settings that the pool's owner has applied."""
    thread_state.is_pool_thread = True
    torch.set_num_threads(1)
