"""Hooks: functions f(value, x, **options) -> value, which read or replace a submodule's output.

Each is registered as a forward hook of torch's. The lines of the current forward pass reach it
through a thread-local variable, so that a model's `forward` needs no further argument.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from colorscout.errors import UserError, format_suggestion
from colorscout.model.line_data import ForwardInput, LineData
from colorscout.model.ngpt import HookPoint

LAYER_NAMES = ("hook_embed", "blocks.*.hook_resid_post")  # the states that an edit gets

type HookFunction = Callable[..., Tensor]
type Names = str | Sequence[str]  # of submodules, or globs


class _ThreadState(threading.local):
    lines: ForwardInput | None = None


@dataclass(eq=False)
class _TracedState:
    lines: ForwardInput | None = None


_thread_state, _traced_state = _ThreadState(), _TracedState()


def _get_state() -> _ThreadState | _TracedState:
    """A compiled function keeps its lines in its graph, and its guards must hold on any thread."""
    return _traced_state if torch.compiler.is_dynamo_compiling() else _thread_state


@dataclass(frozen=True)
class HookInput(LineData):
    """The second argument of a hook. It also has the attributes of `LineData`."""

    name: str  # of the hooked submodule
    module: nn.Module
    inputs: tuple[Any, ...]  # the positional arguments of that module
    _lines: ForwardInput | None

    @property
    def training(self) -> bool:
        """Whether this is a training step. If the model was called directly, the module's mode."""
        return self.module.training if self._lines is None else self._lines.training

    @property
    def indices(self) -> Tensor | None:
        """The rows of `contexts` that this chunk holds; None in training and in a probe's fit."""
        return self._get_lines().indices

    def _get_lines(self) -> ForwardInput:
        if self._lines is None:
            raise UserError(
                f"the hook at {self.name} reads the lines, which a direct call of the model does "
                "not give it; use cs.predict, cs.states or cs.get_activations"
            )
        return self._lines


class HookSource(NamedTuple):
    """The settings that a hook was loaded from."""

    name: str
    table: dict[str, Any]
    scheduled: dict[str, Tensor]  # by argument


class Hook(NamedTuple):
    """A function, with its keyword arguments and the submodules that it acts at."""

    at: Names
    function: HookFunction
    options: Mapping[str, Any] = {}
    is_built_in: bool = False  # so it is thread-safe, and does not modify `value` in place
    source: HookSource | None = None


@dataclass(eq=False)
class _ForwardHook:
    """Adapts a `Hook` to torch's signature. Of a tuple of outputs, the hook gets the first."""

    name: str
    hook: Hook
    called_names: set[str] | None = field(default=None, repr=False)

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        hook, lines = self.hook, _get_state().lines
        value = output[0] if type(output) is tuple else output
        if not isinstance(value, Tensor):
            raise UserError(
                f"{self.name} gives a {type(value).__name__}; only a tensor can be hooked"
            )
        if self.called_names is not None:
            self.called_names.add(self.name)
        x = HookInput(self.name, module, inputs, lines)
        result = hook.function(value if hook.is_built_in else value.clone(), x, **hook.options)
        if not isinstance(result, Tensor) or result.shape != value.shape:
            raise UserError(_describe_bad_result(self.name, result, value, lines))
        result = result.to(value)
        return (result, *output[1:]) if type(output) is tuple else result


def call_with_lines[T](
    lines: ForwardInput | None, function: Callable[..., T], *arguments: Any
) -> T:
    """Return `function(*arguments)`, during which each hook on this thread gets `lines`."""
    state = _get_state()
    previous_lines, state.lines = state.lines, lines
    try:
        return function(*arguments)
    finally:
        state.lines = previous_lines


def find_modules(model: nn.Module, at: Names) -> dict[str, nn.Module]:
    """Return the submodules that match any name or glob of `at`, in the model's order.

    A `*` stays within one part of a dotted name, unless nothing matches that way.
    """
    modules = {name: m for name, m in model.named_modules(remove_duplicate=False) if name}
    globs = [at] if isinstance(at, str) else at
    if not (isinstance(globs, Sequence) and globs and all(isinstance(g, str) for g in globs)):
        raise UserError(f"{at!r} should be the name of a submodule, a glob, or a list of them")
    matched_names = set[str]()
    for glob in globs:
        matches = [name for name in modules if fnmatchcase(name, glob)]
        if not matches:
            hint = format_suggestion(glob, modules)
            raise UserError(f"no submodule of {type(model).__name__} matches {glob!r}; {hint}")
        matched_names.update([n for n in matches if n.count(".") == glob.count(".")] or matches)
    first_names = {
        module: name for name, module in reversed(modules.items()) if name in matched_names
    }
    return {name: module for name, module in modules.items() if first_names.get(module) == name}


def get_layer(name: str) -> int:
    """Return the layer that the submodule `name` writes to: N + 1 within block N, and else 0."""
    match = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
    return int(match[1]) + 1 if match else 0


def attach_hooks(
    model: nn.Module, hooks: Iterable[Hook], called_names: set[str] | None = None
) -> list[RemovableHandle]:
    """Register `hooks` after those that `model` has. Each call adds a name to `called_names`."""
    targets = [(hook, find_modules(model, hook.at)) for hook in hooks]
    return [
        module.register_forward_hook(_ForwardHook(name, hook, called_names))
        for hook, modules in targets
        for name, module in modules.items()
    ]


@contextmanager
def use_hooks(model: nn.Module, hooks: Sequence[Hook]) -> Iterator[None]:
    """Attach `hooks` for a block that runs `model`. Raise if one of them is never called."""
    called_names = set[str]()
    handles = attach_hooks(model, hooks, called_names)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
    for hook in hooks:
        names = find_modules(model, hook.at)
        if not called_names.intersection(names):
            raise UserError(
                f"{type(model).__name__}.forward never calls {next(iter(names))}, so a hook there "
                "has no effect; name a submodule that it calls"
            )


def has_custom_hooks(model: nn.Module) -> bool:
    """Return whether a user's code is registered at any hook point of `model`."""
    points = (module for module in model.modules() if isinstance(module, HookPoint))
    return any(
        not (isinstance(function, _ForwardHook) and function.hook.is_built_in)
        for point in points
        for function in (*point._forward_hooks.values(), *point._forward_pre_hooks.values())
    )


def list_attached_hooks(model: nn.Module) -> list[HookSource]:
    """Return the source of each hook that settings gave to `model`, once for each submodule."""
    functions = (f for module in model.modules() for f in module._forward_hooks.values())
    return [f.hook.source for f in functions if isinstance(f, _ForwardHook) and f.hook.source]


def describe_chunk(indices: Tensor | None) -> str:
    """Return which contexts an edit or a hook was called on, for an error message."""
    if indices is None:
        return "these are the contexts that the probe is fitted to, which have no `indices`"
    return (
        f"it is called on chunks, and this one holds the contexts {int(indices[0])} to "
        f"{int(indices[-1])}, which `indices` lists"
    )


def _describe_bad_result(name: str, result: Any, value: Tensor, lines: ForwardInput | None) -> str:
    actual = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
    message = f"the hook at {name} gave {actual}; it should return a tensor of {tuple(value.shape)}"
    if isinstance(result, Tensor) and lines is not None and lines.indices is not None:
        return f"{message}; {describe_chunk(lines.indices)}"
    return message
