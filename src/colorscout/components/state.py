"""Describing all the state that can be reached from a loaded component, to compare two copies."""

import functools
import hashlib
import itertools
import operator
import random
from collections import deque
from collections.abc import Iterable
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from colorscout.components.paths import PRIVATE_PREFIX
from colorscout.components.snapshot import hash_tensor

MAX_OBJECTS = 500_000
FOLLOWED_DUNDERS = ("__wrapped__", "__init__", "__call__")
PRIMITIVES = (type(None), bool, int, complex, str, bytes, np.generic, itertools.count)


class StateDescription(NamedTuple):
    """Each value is keyed by an expression that reaches it, such as `optimizer.step_count`."""

    python_values: dict[str, str]
    tensor_hashes: dict[str, str]
    tensors_with_gradients: dict[str, torch.Tensor]

    def find_differences(self, other: StateDescription, include_tensors: bool = True) -> set[str]:
        """Return the paths of this description that `other` lacks, or has another value for."""
        first, second = (
            side.python_values | (side.tensor_hashes if include_tensors else {})
            for side in (self, other)
        )
        return {path for path, value in first.items() if value != second.get(path)}


def describe_state(root: Any, name: str) -> StateDescription:
    """Describe `root`, its attributes and items, and the variables that the user's code uses."""
    description = StateDescription({}, {}, {})
    queue, visited = deque([(name, root)]), dict[int, Any]()
    while queue and len(visited) < MAX_OBJECTS:
        path, value = queue.popleft()
        if isinstance(value, float):  # a state_dict may hold it as a float32 tensor
            description.python_values[path] = repr(torch.tensor(value, dtype=torch.float32).item())
        elif isinstance(value, PRIMITIVES):
            description.python_values[path] = repr(value)
        elif isinstance(value, torch.Tensor):
            description.tensor_hashes[path] = hash_tensor(value)
            if value.is_leaf and value.grad is not None:
                description.tensors_with_gradients[path] = value
        elif isinstance(value, np.ndarray):
            description.python_values[path] = hashlib.sha256(value.tobytes()).hexdigest()
        elif id(value) not in visited:
            visited[id(value)] = value  # the reference keeps the id from being reused
            queue.extend(_list_children(path, value))
    return description


def _list_children(path: str, value: Any) -> Iterable[tuple[str, Any]]:
    attributes: dict[str, Any] = {}
    items: Iterable[tuple[Any, Any]] = ()
    match value:
        case FunctionType():
            return _list_variables(path, value)
        case ModuleType():
            attributes = vars(value) if value.__name__.startswith(PRIVATE_PREFIX) else {}
        case type():
            attributes = {**vars(value), "bases": value.__bases__} if _is_user_class(value) else {}
        case MethodType():
            attributes = {"self": value.__self__, "function": value.__func__}
        case functools.partial():
            attributes = {"func": value.func, "args": value.args, "keywords": value.keywords}
        case GeneratorType():
            attributes = dict(value.gi_frame.f_locals) if value.gi_frame else {}
        case random.Random():
            attributes = {"state": repr(value.getstate())}
        case np.random.Generator() | np.random.RandomState():
            attributes = {"state": repr(value.__getstate__() or value.bit_generator.state)}  # type: ignore[union-attr]
        case torch.Generator():
            attributes = {"state": hash_tensor(value.get_state())}
        case dict():
            items = (
                (key if isinstance(key, str) else index, item)
                for index, (key, item) in enumerate(value.items())
            )
        case list() | tuple() | deque():
            items = enumerate(value)
        case set() | frozenset():
            attributes = {"size": len(value)}
        case torch.nn.Module():
            attributes = {**vars(value), "class": type(value)}
            for registry in "_parameters", "_buffers", "_modules":
                attributes |= attributes.pop(registry)  # for paths such as `model.head.weight`
        case _ if hasattr(type(value), "__length_hint__"):  # an iterator
            attributes = {"remaining": operator.length_hint(value)}
        case _:
            slots = getattr(type(value), "__slots__", ())
            attributes = {key: getattr(value, key, None) for key in slots}
            attributes |= {**getattr(value, "__dict__", {}), "class": type(value)}
    names = [key for key in attributes if key in FOLLOWED_DUNDERS or not key.startswith("__")]
    return [
        *((f"{path}[{key!r}]", item) for key, item in items),
        *((f"{path}.{name}", attributes[name]) for name in names),
    ]


def _is_user_class(value: type) -> bool:
    """A copy of an object's class keeps its `__module__`, so its methods are examined too."""
    is_in_user_module = value.__module__.startswith((PRIVATE_PREFIX, "__main__"))
    return is_in_user_module or any(map(_is_user_function, vars(value).values()))


def _is_user_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith(
        PRIVATE_PREFIX
    )


def _list_variables(path: str, function: FunctionType) -> Iterable[tuple[str, Any]]:
    """Yield a function's closure and attributes, and for the user's own, its globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f"{path}.{name}", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if _is_user_function(function):
        yield f"{path}.defaults", (function.__defaults__, function.__kwdefaults__, vars(function))
        for name in _find_names(function.__code__):
            if name in function.__globals__ and not name.startswith("__"):
                yield f"{path}.{name}", function.__globals__[name]


def _find_names(code: CodeType) -> list[str]:
    nested = (
        _find_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)
    )
    return [*code.co_names, *itertools.chain.from_iterable(nested)]
