"""The use of `torch.compile`: when it is worth its time, and with which options."""

import copyreg
import logging
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from colorscout.config.recipe import Recipe

MIN_SECONDS_TO_COMPILE = 30  # of compiled steps, which is also about what compiling them saves
COMPILER_OPTIONS: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.vec_isa_ok": True,  # trust the processor's flags, and build no test program
}
# A wrapper in C++ releases the GIL, so that several threads run in parallel. It only allocates
# buffers and calls kernels, so it is built apart from them, and without optimisation.
CPP_WRAPPER_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,
    "cpp_wrapper_build_separate": True,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp_cache_precompile_headers": False,  # that takes longer than it saves for two shapes
}


# The compiler's cache keys are pickles. Left alone, a memory format is pickled as an attribute of
# whichever module has imported torch, so a command, a worker and a notebook would not share keys.
copyreg.pickle(torch.memory_format, lambda kind: (pkgutil.resolve_name, (str(kind),)))


def compile_static[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compile `function` for fixed shapes. Make its first call in `patch_compiler_config`."""
    options = COMPILER_OPTIONS | options
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)  # type: ignore[return-value]


@contextmanager
def patch_compiler_config() -> Iterator[None]:
    """Apply the compiler options that this project's steps need."""
    # This warns of a missing CUDA runtime wherever nvcc is installed, even for a CPU's kernels.
    extension_logger = logging.getLogger("torch.utils.cpp_extension")
    with (
        # Each new shape in a process is a "recompile", and a scout may have many.
        torch._dynamo.config.patch(recompile_limit=256),
        # Or our GELU keeps the whole step out of the cache of traced gradients.
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
    ):
        previous, extension_logger.disabled = extension_logger.disabled, True
        try:
            yield
        finally:
            extension_logger.disabled = previous


@contextmanager
def disable_dynamo_lru_cache() -> Iterator[None]:
    """Stop torch from reordering its list of compiled shapes.

    A reordering can hide a shape from a thread that is searching the list, which then recompiles
    it.
    """
    frames: Any = torch._C._dynamo.eval_frame
    previous = frames._set_lru_cache(False)
    try:
        yield
    finally:
        frames._set_lru_cache(previous)


def format_compile_error(error: Exception) -> str:
    """Return the message of `error` on one line, without torch's debugging notes."""
    text = (
        str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].partition("Developer debug context")[0]
    )
    message = " ".join(text.split())
    return message if len(message) < 1200 else f"{message[:400]} … {message[-800:]}"


def should_compile(step_counts: Iterable[tuple[Recipe, int]]) -> bool:
    """Return whether compiling would save time, for these (spec, step count) pairs."""
    return (
        sum(steps * spec.estimated_step_seconds for spec, steps in step_counts)
        > MIN_SECONDS_TO_COMPILE
    )
