"""The interpreter hooks that see what components read, and pass it to the active recorders.

An audit hook sees Python's own file, process and network calls. `sys.monitoring` sees what raises
no audit event: a path that is passed to native code, and a read of `os.environ`. An event counts
only if a component's code is on the stack.
"""

import builtins
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import source_from_cache
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from colorscout.components.paths import PRIVATE_PREFIX, is_library_path
from colorscout.components.recorder import InputRecorder, active_recorders, record_input

MONITORING_TOOL_ID = 4  # Python reserves 0, 1, 2 and 5
FILE_NAME = re.compile(r"^[^\n]{1,255}\.[A-Za-z]\w{1,11}$")  # of a file that may not exist yet
SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/etc/")
# What these modules read or run is not the component's data.
IGNORED_CALLERS = (
    *("colorscout.components.", "colorscout.store.", "torch._dynamo", "torch._inductor"),
    *("linecache", "inspect", "tempfile", "platform", "ctypes.util"),
)
HTTP_CLIENTS = ("requests", "httpx", "urllib3")
PATH_EVENTS = {
    "os.listdir": "listing",
    "os.scandir": "listing",
    "os.mkdir": "output",
    "sqlite3.connect": "file",
}
UNIDENTIFIABLE_EVENTS = {
    "subprocess.Popen": "its code starts a subprocess, whose inputs cannot be observed",
    "os.system": "its code starts a subprocess, whose inputs cannot be observed",
    "socket.connect": "its code uses the network, whose data cannot be checked",
}

_ENVIRON_GETITEM = type(os.environ).__getitem__.__code__


@contextmanager
def observe_inputs(recorder: InputRecorder) -> Iterator[None]:
    """Pass what components read to `recorder`, as well as to any enclosing one."""
    _install_hooks()
    active_recorders.append(recorder)
    _set_monitoring(True)
    try:
        yield
    finally:
        active_recorders.remove(recorder)
        _set_monitoring(bool(active_recorders))


def is_called_by_component() -> bool:
    """Return whether a component's code, rather than a recorder, called the caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _get_module_name(frame).startswith((PRIVATE_PREFIX, __package__)):
        frame = frame.f_back
    return frame is not None and _get_module_name(frame).startswith(PRIVATE_PREFIX)


@cache
def _install_hooks() -> None:
    monitoring = sys.monitoring
    sys.addaudithook(_handle_audit_event)
    monitoring.use_tool_id(MONITORING_TOOL_ID, "colorscout")
    monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.CALL, _handle_call)
    monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.PY_START, _handle_getenv)


def _set_monitoring(is_enabled: bool) -> None:
    monitoring, events = sys.monitoring, sys.monitoring.events
    monitoring.set_events(MONITORING_TOOL_ID, events.CALL * is_enabled)
    monitoring.set_local_events(MONITORING_TOOL_ID, _ENVIRON_GETITEM, events.PY_START * is_enabled)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not active_recorders:
        return
    if event == "open" and _find_called_package():
        is_overwritten = arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        _record_path("output" if is_overwritten else "file", arguments[0])
    elif event in PATH_EVENTS and _is_direct(_find_called_package()):
        _record_path(PATH_EVENTS[event], "." if arguments[0] is None else arguments[0])
    elif event in UNIDENTIFIABLE_EVENTS:
        package = _find_called_package()
        if _is_direct(package) or package in HTTP_CLIENTS:
            record_input("unknown", UNIDENTIFIABLE_EVENTS[event])


def _handle_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
    """Record a path that is passed to native code. Any other call site is never seen again."""
    if function is os.stat:
        if _is_direct(_find_called_package()):
            _record_path("exists", first_argument)
        return None
    # Unlike isinstance, these checks do not evaluate a lazy import or a proxy.
    is_path = issubclass(type(first_argument), str | bytes | os.PathLike)
    if type(function) in (FunctionType, MethodType) or not (is_path and _is_native(function)):
        return sys.monitoring.DISABLE
    if _find_called_package():
        path = os.fsdecode(first_argument)
        is_torch = str(getattr(function, "__module__", "")).startswith("torch")  # its log keys
        if getattr(function, "__name__", None) == "PyTorchFileWriter":  # torch.save
            _record_path("output", path)
        elif os.path.isfile(path) or (FILE_NAME.search(path) and not is_torch):  # noqa: PTH113
            _record_path("native", path)
    return None


def _handle_getenv(code: CodeType, offset: int) -> None:
    if _is_direct(_find_called_package()):
        record_input("env", str(sys._getframe(1).f_locals["key"]))


def _is_native(function: Any) -> bool:
    """Return whether `function` is extension code, other than Python's, which raises events."""
    is_class = isinstance(function, type)
    method = function.__init__ if is_class else type(function).__call__
    implementations = function, method, getattr(function, "__wrapped__", None)
    if any(type(candidate) in (FunctionType, MethodType) for candidate in implementations):
        return False
    package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
    if is_class and package == "builtins":  # as a class that is written in Rust may claim
        return not hasattr(builtins, function.__name__)
    return package not in sys.stdlib_module_names


def _find_called_package() -> str | None:
    """Return the package through which a component caused the current event, if one did.

    It is "builtins" if the component's own frame caused it.
    """
    package, frame = "builtins", sys._getframe(1).f_back  # past the hook
    while frame:
        name = _get_module_name(frame)
        if name.startswith(PRIVATE_PREFIX):
            return package
        is_local = not is_library_path(frame.f_globals.get("__file__"))
        if name.startswith(IGNORED_CALLERS) or (
            frame.f_code.co_name == "<module>" and not is_local
        ):
            return None
        package, frame = package if is_local else name.partition(".")[0], frame.f_back
    return None


def _is_direct(package: str | None) -> bool:
    """Return whether the component called the standard library itself, other than to import."""
    return package in sys.stdlib_module_names and "importlib" not in str(package)


def _get_module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _record_path(kind: str, raw_path: Any) -> None:
    if not isinstance(raw_path, str | bytes | os.PathLike):
        return  # a file descriptor
    path = os.fsdecode(raw_path)
    if path.endswith(".pyc") and "__pycache__" in path:
        path = source_from_cache(path)
    if (
        path
        and "\0" not in path
        and not (path.startswith(SYSTEM_DIRECTORIES) or is_library_path(path))
    ):
        record_input(kind, path)
