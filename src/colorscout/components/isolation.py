"""Keeping a component's effects on the process from reaching the caller, or the next run."""

import os
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from colorscout.components.binding import Binding
from colorscout.components.component import Component
from colorscout.components.errors import ComponentError
from colorscout.components.inputs import pinned_sources
from colorscout.components.observer import observe_inputs
from colorscout.components.paths import PRIVATE_PREFIX, is_library_path, is_local_module
from colorscout.components.recorder import InputRecorder
from colorscout.files import compute_digest

# Modules whose functions and classes decide what the built-in model and training compute.
PROTECTED_MODULES = ("colorscout.model.", "colorscout.training.", "torch.nn.functional")

# Generators, torch's flags and the import system belong to the whole process.
process_lock = threading.RLock()
thread_state = threading.local()  # `is_pool_thread`: the pool's owner holds `process_lock`


@dataclass
class GeneratorUse:
    """Whether Python's or NumPy's global generator was used, known once the block has ended."""

    is_host_generator_used: bool = False


def lock_process_state() -> AbstractContextManager[object]:
    """Return the lock on process-wide state, which a pool's thread already holds."""
    return nullcontext() if getattr(thread_state, "is_pool_thread", False) else process_lock


def derive_seed(seed: int, purpose: str) -> int:
    """Return a 32-bit seed that is independent of `seed`, and of that for any other purpose."""
    return int(compute_digest([seed, purpose])[:8], 16)


@contextmanager
def seed_generators(seed: int) -> Iterator[GeneratorUse]:
    """Seed `random`, NumPy and torch, and restore the caller's generators afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with lock_process_state(), torch.random.fork_rng(devices):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        seeded_state, use = _get_host_generator_state(), GeneratorUse()
        try:
            yield use
        finally:
            use.is_host_generator_used = _get_host_generator_state() != seeded_state
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def isolate_components(
    components: Sequence[Component], binding: Binding | None = None
) -> Iterator[InputRecorder]:
    """Record what `components` read, and undo what they change in the process.

    With a `binding`, they import its pinned sources, and must read the inputs that it lists.
    With no components, this does nothing.
    """
    recorder = InputRecorder(components, binding.inputs if binding else None)
    if not components:
        yield recorder
        return
    with (
        lock_process_state(),
        _restore_interpreter(),
        _restore_torch_settings(),
        _protect_libraries(),
    ):
        token = pinned_sources.set(
            (pinned_sources.get() or {}) | (binding.sources if binding else {})
        )
        try:
            with observe_inputs(recorder):
                yield recorder
        finally:
            pinned_sources.reset(token)
    recorder.check_unchanged()


def get_matmul_precision() -> tuple[str, str, str]:
    """Return torch's older setting for float32 products, and its CUDA and oneDNN settings."""
    try:
        legacy = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch raises it if only the newer settings were changed
        legacy = "highest"
    backends: Any = torch.backends
    return legacy, backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision


def set_matmul_precision(precision: tuple[str, str, str]) -> None:
    """Apply a value that `get_matmul_precision` returned."""
    backends: Any = torch.backends
    torch.set_float32_matmul_precision(precision[0])
    backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision = precision[1:]


@contextmanager
def _restore_torch_settings() -> Iterator[None]:
    accessors: list[tuple[Any, Any]] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (get_matmul_precision, set_matmul_precision),
    ]
    values = [get_value() for get_value, _ in accessors]
    registries = [
        registry
        for name, registry in vars(torch.nn.modules.module).items()
        if name.startswith("_global_") and isinstance(registry, dict)
    ]
    global_hooks = list(map(dict, registries))
    try:
        yield
    finally:
        for (get_value, set_value), value in zip(accessors, values, strict=True):
            if get_value() != value:
                set_value(value)
        for registry, hooks in zip(registries, global_hooks, strict=True):
            registry.clear()
            registry.update(hooks)


def _get_host_generator_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


@contextmanager
def _restore_interpreter() -> Iterator[None]:
    python_path, environment, directory = list(sys.path), dict(os.environ), Path.cwd()
    module_names, dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # cached bytecode misses an edit within the same second
    try:
        yield
    finally:
        for name in set(sys.modules) - module_names:
            module = sys.modules.get(name)
            if (
                not name.startswith(PRIVATE_PREFIX)
                and type(module) is type(sys)
                and is_local_module(module)
            ):
                del sys.modules[name]
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        # A library that was first imported here may rely on what it added.
        added = [path for path in sys.path if path not in python_path and is_library_path(path)]
        sys.path[:], sys.dont_write_bytecode = python_path + added, dont_write_bytecode
        os.chdir(directory)


@contextmanager
def _protect_libraries() -> Iterator[None]:
    """Undo and refuse a monkeypatch. A stored model would be loaded without it."""
    modules = [
        module for name, module in list(sys.modules.items()) if name.startswith(PROTECTED_MODULES)
    ]
    classes = [
        value
        for module in (*modules, torch.nn)
        for value in vars(module).values()
        if type(value) is type
        and issubclass(value, torch.nn.Module)
        and value is not torch.nn.Module
    ]
    originals: list[tuple[Any, str, Any]] = [
        (owner, key, value)
        for owner in dict.fromkeys([*modules, *classes])
        for key, value in vars(owner).items()
        if isinstance(value, int | float)
        or (callable(value) and not key.startswith("_"))
        or key == "__init__"
    ]
    try:
        yield
    finally:
        patched = [entry for entry in originals if vars(entry[0]).get(entry[1]) is not entry[2]]
        for owner, key, value in patched:
            setattr(owner, key, value)
    if patched:
        owner, key, _ = patched[0]
        raise ComponentError(
            f"a component replaces {owner.__name__}.{key}, which would change other runs, and "
            "would be missing when the model is loaded; subclass cs.NGPT, and give it as `model`"
        )
