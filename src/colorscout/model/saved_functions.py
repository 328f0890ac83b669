"""Compiled functions that are saved whole, so that a later process traces nothing.

Only colorscout's own code is compiled this way, since a file is found by the package's source.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
lazy from torch._inductor import config as inductor_config
lazy from torch._inductor.runtime.cache_dir_utils import cache_dir

from colorscout.files import compute_digest, create_lock
from colorscout.model.compiler import COMPILER_OPTIONS, compile_static, patch_compiler_config

TRACED_PACKAGES = ("config", "model", "tasks", "training")


class SavedFunction:
    """`function`, compiled for fixed shapes. `key` identifies those shapes.

    torch's guards still check every call. One that fails them is compiled as usual.
    """

    def __init__(self, function: Callable[..., Any], key: str, **options: Any) -> None:
        self._compiled: Any = compile_static(function, **options)
        self._saved: Any = None
        self._globals, self._options = function.__globals__, COMPILER_OPTIONS | options
        environment = [torch.__version__, torch.backends.cpu.get_cpu_capability(), _hash_source()]
        digest = compute_digest([function.__qualname__, key, *environment])
        self.path = Path(cache_dir(), "colorscout", f"{digest}.pt")

    def load_or_compile(self, *arguments: Any) -> None:
        """Load the function for `arguments`; or compile it, or wait for the process that does."""
        with create_lock(self.path.with_suffix(".lock")), self._patch_config():
            with suppress(Exception), self.path.open("rb") as file:  # it may be missing or corrupt
                self._saved = torch.compiler.load_compiled_function(file, f_globals=self._globals)
            if not (self._saved and self._saved.guard_check(*arguments)):
                self._saved = self._compiled.aot_compile((arguments, {}))
                with suppress(Exception):  # saving is optional
                    self._saved.save_compiled_function(str(self.path))
        self._saved.disable_guard_check()  # `__call__` does it

    def __call__(self, *arguments: Any) -> Any:
        if self._saved.guard_check(*arguments):
            return self._saved(*arguments)
        with self._patch_config():
            return self._compiled(*arguments)

    @contextmanager
    def _patch_config(self) -> Iterator[None]:
        """Loading needs the compiler's options too, or it builds the C++ again without them."""
        with (
            patch_compiler_config(),
            inductor_config.patch(self._options),
            torch._dynamo.config.patch(trace_autograd_ops=True),
        ):
            yield


@cache
def _hash_source() -> str:
    root = Path(__file__).parents[1]
    paths = sorted(path for name in TRACED_PACKAGES for path in (root / name).rglob("*.py"))
    return compute_digest([path.read_text(encoding="utf-8") for path in paths])
