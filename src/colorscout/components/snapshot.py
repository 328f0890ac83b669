"""Code that a component gives as a Python object, such as a notebook's function or class.

The object is pickled by value, with everything that it refers to, and only unpickled copies ever
run. Its digest is the hash of the same pickle, so it covers all that a copy contains. No store
holds the pickle.
"""

import dis
import functools
import hashlib
import inspect
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
lazy import torch

from colorscout.components.paths import is_local_module
from colorscout.errors import UserError

type ModuleFactory = Callable[[], ModuleType]

IMPORT_KEY = "<import {}>"  # a copy's global that holds a module which its functions import
# Attributes that say where code was written, or that Python adds as caches.
CODE_LOCATION = {"co_filename", "co_firstlineno", "co_linetable", "co_lnotab"}
CLASS_METADATA = {"__firstlineno__", "__doc__", "__slotnames__", "__annotations_cache__"}

_MODULE_FACTORY = object()  # pickled as a persistent id
_CACHED_FUNCTION = type(functools.cache(len))
_registry_lock = threading.RLock()


class ObjectCode:
    """A snapshot of one object, as it was when its spec was created."""

    directory = Path()  # its imports and file names are relative to the working directory

    def __init__(self, value: Any) -> None:
        self.name = get_object_name(value)
        try:
            self.digest, self.strings = _hash_object(value)
            self.payload, self.index = _pickle_objects([value]), 0
        except (TypeError, ValueError, pickle.PicklingError, RecursionError) as error:
            raise UserError(f"{self.name} uses a value that cannot be copied: {error}") from None
        self.text, self.location = "", self.name
        with suppress(OSError, TypeError):
            self.text = inspect.getsource(value)
        function = vars(value).get("__init__") if isinstance(value, type) else value
        if code := getattr(function, "__code__", None):
            self.location = f"{code.co_filename}, line {code.co_firstlineno}"
        self.pending_value = value  # until `link_snapshots`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pending_value": None}


def link_snapshots(snapshots: Sequence[ObjectCode]) -> None:
    """Pickle one run's new snapshots together, so that their copies share what they shared."""
    pending = [snapshot for snapshot in snapshots if snapshot.pending_value is not None]
    if len(pending) > 1:
        payload = _pickle_objects([snapshot.pending_value for snapshot in pending])
        for index, snapshot in enumerate(pending):
            snapshot.payload, snapshot.index = payload, index
    for snapshot in pending:
        snapshot.pending_value = None


def unpickle_objects(payload: bytes, create_module: ModuleFactory) -> list[Any]:
    """Return new copies of the objects in `payload`, with globals from `create_module`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: Any) -> ModuleFactory:
            return create_module

        def find_class(self, module_name: str, name: str) -> Any:
            if (module := sys.modules.get(module_name)) and is_local_module(module):
                raise UserError(
                    f"{module_name}.{name} can be pickled only by name, so it cannot be copied; "
                    'put the component in a file, and name it as "file.py:name"'
                )
            return super().find_class(module_name, name)

    return Unpickler(io.BytesIO(payload)).load()


def get_object_name(value: Any) -> str:
    """Return the name of a function, a class, a partial or an instance's class."""
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


def get_library_reference(value: Any) -> str | None:
    """Return `module:name` if `value` is a function or class of an installed library."""
    if not (inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)):
        return None
    module, name = sys.modules.get(value.__module__ or ""), get_object_name(value)
    if not module or is_local_module(module) or getattr(module, name, None) is not value:
        return None
    return f"{module.__name__}:{name}"


class _Globals:
    """Stands in a pickle for one dictionary of globals, which each copy creates anew."""

    def __init__(self, package: str | None) -> None:
        self.package = package

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_module, (_MODULE_FACTORY, self.package)


class _CopyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles all of the user's code by value, so that a copy shares nothing with the original."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._globals: dict[int, _Globals] = {}

    def persistent_id(self, value: Any) -> Any:
        return 0 if value is _MODULE_FACTORY else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which errors need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and is_local_module(value):
            state = {key: item for key, item in vars(value).items() if not key.startswith("__")}
            return _return_argument, (self._get_globals(vars(value)),), state, None, None, _set_vars
        if not isinstance(value, type | FunctionType | _CACHED_FUNCTION):
            return NotImplemented
        with _pickle_by_value(value.__module__) as is_local:
            if isinstance(value, _CACHED_FUNCTION):
                cache = value.__wrapped__, value.cache_parameters()
                return (_cache_function, cache) if is_local else NotImplemented
            reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced  # by reference
        constructor, arguments, state, *rest = reduced
        if isinstance(value, type):
            # cloudpickle's tracking id would make a copy overwrite the original class.
            attributes = {key: item for key, item in state[0].items() if key not in CLASS_METADATA}
            return constructor, (*arguments[:-2], None, None), (attributes, state[1]), *rest
        state[1]["__globals__"] |= _find_local_imports(value.__code__)
        state[1]["_cloudpickle_submodules"].sort(key=lambda module: module.__name__)
        if "globals" in value.__code__.co_names and is_local:
            raise ValueError(f"{value.__qualname__} calls globals(); name each variable instead")
        arguments = value.__code__, self._get_globals(value.__globals__), arguments[-1]
        return _create_function, arguments, state, *rest

    def _get_globals(self, original: dict[str, Any]) -> _Globals:
        return self._globals.setdefault(id(original), _Globals(original.get("__package__") or None))


class _HashPickler(_CopyPickler):
    """Writes the same pickle, without memory addresses, line numbers or the order of sets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.strings: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # or else the pickle would show which strings are interned
            self.strings.add(value)
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return [type(value).__name__, sorted(_hash_object(item)[0] for item in value)]
        return super().persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            names = (name for name in dir(value) if name.startswith("co_"))
            fields = (getattr(value, name) for name in names if name not in CODE_LOCATION)
            return list, ([field for field in fields if not callable(field)],)
        if "torch" in sys.modules and isinstance(value, torch.Tensor):
            layout = type(value), str(value.dtype), tuple(value.shape), value.requires_grad
            return list, ([*layout, hash_tensor(value)],)
        return super().reducer_override(value)


def hash_tensor(tensor: Any) -> str:
    """Return a hash of a tensor's values, or "" if it has none yet."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return ""
    return hashlib.sha256(get_tensor_bytes(tensor)).hexdigest()


def get_tensor_bytes(tensor: Any) -> bytes:
    """Return a tensor's values in row-major order, for any dtype, layout and device."""
    values = tensor.detach().cpu().to_dense().flatten()
    values = values.clone(memory_format=torch.contiguous_format)  # even one element has a stride
    return values.view(torch.uint8).numpy().tobytes()


def _pickle_objects(values: list[Any]) -> bytes:
    file = io.BytesIO()
    _CopyPickler(file).dump(values)
    return file.getvalue()


def _hash_object(value: Any) -> tuple[str, frozenset[str]]:
    """Return the digest of `value`, and the strings in it that look like file names."""
    file = io.BytesIO()
    pickler = _HashPickler(file)
    pickler.dump(value)
    strings = frozenset(text for text in pickler.strings if "." in text or "/" in text)
    return hashlib.sha256(file.getbuffer()).hexdigest()[:16], strings


@contextmanager
def _pickle_by_value(module_name: str | None) -> Iterator[bool]:
    """Register the module with cloudpickle if it is local, and yield whether it is."""
    module = sys.modules.get(module_name or "")
    is_local = module is None or is_local_module(module)
    with _registry_lock:
        is_new = (
            module and is_local and module_name not in cloudpickle.list_registry_pickle_by_value()
        )
        if is_new:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield is_local
        finally:
            if is_new:
                cloudpickle.unregister_pickle_by_value(module)


def _find_local_imports(code: CodeType) -> dict[str, ModuleType]:
    """Return the local modules that `code` imports when called, if they are already in memory."""
    modules: dict[str, ModuleType] = {}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            modules |= _find_local_imports(constant)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            for name in instruction.argval, instruction.argval.partition(".")[0]:
                if (module := sys.modules.get(name)) and is_local_module(module):
                    modules[IMPORT_KEY.format(name)] = module
    return modules


# Unpickling calls the following.


def _create_module(create_module: ModuleFactory, package: str | None) -> ModuleType:
    module = create_module()
    module.__package__ = package
    return module


def _create_function(code: CodeType, module: Any, closure: Any) -> FunctionType:
    # cloudpickle resets `__builtins__` after each function, and a function reads it only here.
    module.__builtins__ = module.__copy_builtins__
    return FunctionType(code, vars(module), closure=closure)


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _return_argument(value: Any) -> Any:
    return value


def _set_vars(module: ModuleType, state: dict[str, Any]) -> None:
    vars(module).update(state)
