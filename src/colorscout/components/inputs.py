"""The inputs of components: what their code reads from outside of itself, with a hash of each.

An input's key is `KIND:LOCATION`. An absolute path is written relative to the directory of one of
the components, as `<0>/data.npy`, so that a project can move. Checking an input executes no code.

| kind    | location                           | value                                       |
|---------|------------------------------------|---------------------------------------------|
| module  | search directory / module name     | hash of the source that the name resolves to |
| source  | a module found by editing sys.path | hash of its source                          |
| file    | a file that was read               | hash of its bytes                           |
| native  | a path passed to extension code    | hash of its bytes                           |
| named   | a file that a string names         | hash of its bytes                           |
| exists  | a path that was tested             | "file", "directory" or None                 |
| listing | a directory that was listed        | hash of the names in it                     |
| env     | an environment variable            | hash of its value                           |
| run     | store / reference to a stored run  | that run's id                               |
| output  | a path that the code writes        | None; always current                        |
| unknown | what cannot be identified          | None; never current                         |
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any

from colorscout.components.component import Component
from colorscout.components.paths import find_local_module
from colorscout.components.source import normalize_source, read_module_text
from colorscout.errors import UserError
from colorscout.files import compute_digest

type Inputs = dict[str, str | None]

PATHLESS_KINDS = ("env", "unknown")
TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # the coarsest among common file systems

# Modules' sources by path, as they were when a command started. They outrank the files.
pinned_sources: ContextVar[dict[str, str] | None] = ContextVar("pinned_sources", default=None)


class InputScope:
    """Converts between the keys and the locations of the inputs of some components."""

    def __init__(self, components: Sequence[Component]) -> None:
        self.components = components
        codes = [component.get_code() for component in components]
        self.directories = [getattr(code, "directory", Path()).absolute() for code in codes]

    def to_key(self, kind: str, location: str) -> str:
        """Return the key of the input of this `kind` at `location`."""
        if kind not in PATHLESS_KINDS and Path(location).is_absolute():
            candidates = (
                f"<{index}>/{Path(os.path.relpath(location, directory)).as_posix()}"
                for index, directory in enumerate(self.directories)
            )
            location = min(candidates, key=len)
        return f"{kind}:{location}"

    def parse_key(self, key: str) -> tuple[str, str]:
        """Return the kind and the location of `key`."""
        kind, _, location = key.partition(":")
        if (match := re.match(r"<(\d+)>/", location)) and int(match[1]) < len(self.directories):
            location = os.path.normpath(self.directories[int(match[1])] / location[match.end() :])
        return kind, location

    def find_named_files(self) -> Iterator[str]:
        """Yield each existing file that an option or a string constant names."""
        for component, directory in zip(self.components, self.directories, strict=True):
            constants = getattr(component.get_code(), "strings", ())
            for text in sorted({*find_strings(component.options), *constants}):
                name = os.path.expanduser(text)  # noqa: PTH111
                paths = [os.path.normpath(directory / name), os.path.normpath(name)]
                # Unlike Path.is_file, this accepts any string.
                existing = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113
                yield from existing[:1] if Path.cwd() == directory else existing

    def find_changed_input(self, inputs: Inputs) -> str | None:
        """Return a description of the first input that no longer matches, or None if all do."""
        for key, expected in inputs.items():
            kind, location = self.parse_key(key)
            if kind == "unknown":
                return location
            if kind != "output" and hash_input(kind, location) != expected:
                return f"{describe_input(kind, location)} has changed"
        recorded = {_to_absolute(self.parse_key(key)[1]) for key in inputs}
        for path in self.find_named_files():
            if _to_absolute(path) not in recorded:
                return f"the file {path} is new"
        return None

    def find_source_paths(self, inputs: Inputs) -> Iterator[Path]:
        """Yield the file of each local module among `inputs`."""
        for kind, location in map(self.parse_key, inputs):
            if kind == "source":
                yield Path(location)
            elif kind == "module" and (path := _resolve_module(location)):
                yield path


def hash_input(kind: str, location: str) -> str | None:
    """Return the current value of an input, or None if it is missing or unreadable."""
    try:
        return HASH_FUNCTIONS[kind](location) if kind in HASH_FUNCTIONS else None
    except OSError, UserError:
        return None


def hash_inputs(inputs: Inputs) -> str | None:
    """Return the part of a run's id that stands for `inputs`, or None if nothing is read."""
    read_inputs = {key: value for key, value in inputs.items() if not key.startswith("output:")}
    return compute_digest(read_inputs) if read_inputs else None


def describe_input(kind: str, location: str) -> str:
    """Return the name of an input, for a message."""
    if kind in ("module", "run"):
        return f"the {kind} {Path(location).name}"
    return f"the environment variable {location}" if kind == "env" else location


def read_pinned_source(path: Path) -> str:
    """Return a module's source as it was pinned, or else as it is on disk."""
    pinned = (pinned_sources.get() or {}).get(str(path))
    return read_module_text(path) if pinned is None else pinned


def find_strings(value: Any) -> Iterator[str]:
    """Yield the strings in nested lists and tables."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_strings(item)


def _to_absolute(location: str) -> str:
    return os.path.normpath(Path(location).absolute())


def _resolve_module(location: str) -> Path | None:
    return find_local_module(Path(location).name, Path(location).parent)


def _hash_source(location: str | Path) -> str:
    return compute_digest(normalize_source(read_pinned_source(Path(location))))


def _hash_module(location: str) -> str | None:
    path = _resolve_module(location)
    return _hash_source(path) if path else None


def _hash_file(location: str) -> str | None:
    if not (path := Path(location).absolute()).is_file():
        return None
    status = path.stat()
    # A file that has just changed can change again without a new timestamp.
    is_settled = time.time_ns() - status.st_ctime_ns > TIMESTAMP_RESOLUTION_NS
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return (_hash_file_version if is_settled else _hash_file_version.__wrapped__)(path, version)


@lru_cache(maxsize=4096)
def _hash_file_version(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_path_type(location: str) -> str | None:
    return "directory" if Path(location).is_dir() else "file" if Path(location).exists() else None


def _hash_listing(location: str) -> str:
    return compute_digest(
        sorted({path.name for path in Path(location).iterdir()} - {"__pycache__"})
    )


# The store adds the kind "run".
HASH_FUNCTIONS: dict[str, Callable[[str], str | None]] = {
    "module": _hash_module,
    "source": _hash_source,
    "file": _hash_file,
    "native": _hash_file,
    "named": _hash_file,
    "exists": _get_path_type,
    "listing": _hash_listing,
    "env": lambda name: compute_digest(os.environ[name]) if name in os.environ else None,
}
