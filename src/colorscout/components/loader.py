"""Loading a fresh copy of a run's components.

A copy's modules are in a package of their own, so two copies share no module-level state, two
files called `helper.py` never mix, and the caller's own modules are never touched.
"""

import builtins
import importlib
import importlib.abc
import importlib.util
import itertools
import linecache
import pkgutil
import sys
import weakref
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from colorscout.components.component import Component
from colorscout.components.errors import wrap_component_errors
from colorscout.components.inputs import read_pinned_source
from colorscout.components.paths import PRIVATE_PREFIX, find_local_module
from colorscout.components.recorder import active_recorders
from colorscout.components.snapshot import IMPORT_KEY, unpickle_objects
from colorscout.components.source import LibraryCode, SourceCode
from colorscout.errors import UserError

_package_numbers = itertools.count()


class ComponentLoader:
    """One copy. Components that one loader loads share their modules, as in one program."""

    def __init__(self) -> None:
        self._importers: dict[Path, _Importer] = {}
        self._objects: dict[bytes, list[Any]] = {}
        self._finalizer = weakref.finalize(self, _close_importers, self._importers)

    @property
    def import_count(self) -> int:
        """How many import statements have asked for a local module."""
        return sum(importer.import_count for importer in self._importers.values())

    def load_code(self, component: Component) -> Any:
        """Execute the component's code, check its options, and return its function or class."""
        if not (code := component.get_code()):
            raise UserError(
                f"this needs the {component.kind} {component.use}, and reading a store never runs "
                "code. If you trust that code, run the scout's file, or name a run as "
                "scout.toml/LABEL"
            )
        with wrap_component_errors(component):
            if isinstance(code, LibraryCode):
                loaded = pkgutil.resolve_name(code.location)
            elif isinstance(code, SourceCode):
                module = self._get_importer(code.directory).import_entry(code)
                loaded = reduce(getattr, code.name.split("."), module)
            else:
                if code.payload not in self._objects:
                    create_module = self._get_importer(Path.cwd()).create_empty_module
                    self._objects[code.payload] = unpickle_objects(code.payload, create_module)
                loaded = self._objects[code.payload][code.index]
        component.check_arguments(loaded)
        return loaded

    def attach_to(self, owner: object) -> None:
        """Keep the copy's modules importable for as long as `owner` exists, not this loader."""
        self._finalizer.detach()
        weakref.finalize(owner, _close_importers, self._importers)

    def _get_importer(self, directory: Path) -> _Importer:
        if directory not in self._importers:
            self._importers[directory] = _Importer(directory)
        return self._importers[directory]


class _Importer(importlib.abc.Loader):
    """Imports the local modules that are visible from `directory` into one private package."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.package = directory, f"{PRIVATE_PREFIX}{next(_package_numbers)}"
        self.import_count = 0
        self._entries: dict[str, SourceCode] = {}
        self._is_local: dict[str, bool] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            __getattr__=importlib.__getattribute__, import_module=self._import_module
        )
        _finder.importers[self.package] = self
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)

    def import_entry(self, code: SourceCode) -> ModuleType:
        self._entries[code.module_name] = code
        return importlib.import_module(f"{self.package}.{code.module_name}")

    def create_empty_module(self) -> ModuleType:
        """Return a module for the globals of unpickled functions, which torch.compile looks up."""
        module = ModuleType(f"{self.package}.globals_{next(_package_numbers)}")
        vars(module)["__copy_builtins__"] = self._builtins
        importlib.import_module(self.package)
        sys.modules[module.__name__] = module
        return module

    def find_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec of the local module `name`, or of the private package if it is empty."""
        if not name:
            return ModuleSpec(self.package, None, is_package=True)
        entry = self._entries.get(name)
        if not (path := entry.path if entry else find_local_module(name, self.directory)):
            return None
        spec = ModuleSpec(f"{self.package}.{name}", self, origin=str(path))
        spec.submodule_search_locations = [str(path.parent)] if path.stem == "__init__" else None
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name, filename = module.__name__.partition(".")[2], str(module.__file__)
        if entry := self._entries.get(name):
            text = entry.text
        else:
            text = read_pinned_source(Path(filename))
            self._record_module(name, Path(filename))
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
        vars(module)["__builtins__"] = self._builtins
        exec(compile(text, filename, "exec"), vars(module))

    def _record_module(self, name: str, path: Path) -> None:
        for recorder in active_recorders:
            added = (
                Path(entry).absolute() for entry in sys.path if entry not in recorder.python_path
            )
            if path.parent != self.directory and any(map(path.is_relative_to, added)):
                recorder.record("source", str(path))  # only running the code finds it by name
            else:
                recorder.record("module", str(self.directory / name))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """The copy's `__import__`."""
        globals = globals or {}
        if level:
            name = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
            name = name.removeprefix(f"{self.package}.")
        top_name = name.partition(".")[0]
        if (key := IMPORT_KEY.format(name if fromlist else top_name)) in globals:
            self.import_count += 1
            return globals[key]
        if not self._check_local(top_name):
            module = __import__(name, fromlist=fromlist)
            return self._importlib if module is importlib else module
        self.import_count += 1
        module = __import__(f"{self.package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top_name}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        """The copy's `importlib.import_module`."""
        return self._import(importlib.util.resolve_name(name, package), fromlist=["__name__"])

    def _check_local(self, top_name: str) -> bool:
        if top_name not in self._is_local:
            is_local = bool(find_local_module(top_name, self.directory))
            if not is_local and top_name not in sys.modules:
                return False  # a later change to sys.path may find it
            self._is_local[top_name] = is_local
        return self._is_local[top_name]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.importers: dict[str, _Importer] = {}

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, name = fullname.partition(".")
        return self.importers[package].find_spec(name) if package in self.importers else None


_finder = _Finder()


def _close_importers(importers: dict[Path, _Importer]) -> None:
    packages = {importer.package for importer in importers.values()}
    for package in packages:
        del _finder.importers[package]
    for name in list(sys.modules) if packages else ():
        if name.partition(".")[0] in packages:
            sys.modules.pop(name, None)
