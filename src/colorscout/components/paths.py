"""Locating a user's modules, and telling them from installed libraries."""

import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

# Every copy of a user's code runs in modules whose names start with this.
PRIVATE_PREFIX = "_colorscout_copy_"

_mirror_root: ContextVar[Path | None] = ContextVar("mirror_root", default=None)


@lru_cache(maxsize=16384)
def is_library_path(path: str | None) -> bool:
    """Return whether `path` belongs to Python, colorscout or an installed package."""
    return not path or any(map(Path(path).resolve().is_relative_to, _get_library_directories()))


def is_local_module(module: ModuleType) -> bool:
    """Return whether `module` is the user's script, notebook or source file."""
    attributes = vars(module)
    if attributes.get("__name__") == "__main__":
        return True
    location = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    # torch.ops and torch.classes have a relative `__file__` that names no file.
    return location is not None and Path(location).exists() and not is_library_path(location)


def find_local_module(name: str, directory: Path) -> Path | None:
    """Return the source file of the module `name`, or None if it is a library or is missing.

    Searches `directory` and then `sys.path`, and imports nothing. For a namespace package, the
    result is the path that its `__init__.py` would have.
    """
    top_name, *inner_names = name.split(".")
    stem: Path | None = directory / top_name
    candidates = directory / f"{top_name}.py", directory / top_name / "__init__.py"
    if not any(path.is_file() for path in candidates):
        stem = _find_on_python_path(top_name, default=directory / top_name)
    if stem is None:
        return None
    stem = stem.joinpath(*inner_names)
    package_file, module_file = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
    if module_file.is_file() and not package_file.is_file():
        return module_file
    return package_file if stem.is_dir() else None


def relocate_path(path: Path) -> Path:
    """Return where the absolute `path` is in this process: itself, or its copy in a mirror."""
    root = _mirror_root.get()
    return root / path.relative_to(path.anchor) if root else path


@contextmanager
def use_mirror(root: Path) -> Iterator[None]:
    """Resolve components' paths under `root`, which holds a copy of another machine's files."""
    token = _mirror_root.set(root)
    try:
        yield
    finally:
        _mirror_root.reset(token)


def _find_on_python_path(name: str, default: Path) -> Path | None:
    """Return the path of a top-level local module without `.py`, or None for a library."""
    if name in sys.builtin_module_names or name == "__main__":
        return None
    spec = PathFinder.find_spec(name)
    if spec is None:
        with suppress(ValueError):  # an imported module that has no spec
            spec = importlib.util.find_spec(name)  # an editable install has its own finder
    if spec is None:
        return default
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations
    location = next(iter(locations or ()), None)
    if is_library_path(location):
        return None
    return Path(str(location).removesuffix("__init__.py").removesuffix(".py")).absolute()


@cache
def _get_library_directories() -> list[Path]:
    stdlib, package = sysconfig.get_path("stdlib"), Path(__file__).parents[1]
    directories = [stdlib, *site.getsitepackages(), site.getusersitepackages(), package]
    return [Path(str(directory)).resolve() for directory in directories]
