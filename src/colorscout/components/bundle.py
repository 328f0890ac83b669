"""The files that components read, packed for another machine, and unpacked there in a mirror."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from colorscout.components.inputs import Inputs, InputScope, describe_input, find_strings
from colorscout.components.paths import is_library_path, relocate_path, use_mirror
from colorscout.components.source import find_string_constants, read_module_text
from colorscout.errors import UserError

MAX_BUNDLE_BYTES = 200_000_000


@dataclass
class Bundle:
    """All paths are absolute, as on the machine that packed them."""

    working_directory: Path = field(default_factory=Path.cwd)
    python_path: list[Path] = field(default_factory=lambda: _list_local_python_path())
    files: dict[Path, bytes] = field(default_factory=dict)
    directories: set[Path] = field(default_factory=set)

    def add_inputs(self, scope: InputScope, inputs: Inputs) -> None:
        """Add what the components were seen to read, and the files that their options name."""
        self.directories.update(scope.directories)
        options = {text for c in scope.components for text in find_strings(c.options)}
        constants = {text for c in scope.components for text in getattr(c.code, "strings", ())}
        for path in scope.find_source_paths(inputs):
            self._add_path(path)
            constants |= find_string_constants(read_module_text(path))
        for key, value in inputs.items():
            kind, location = scope.parse_key(key)
            path = Path(os.path.normpath(Path(location).absolute()))
            if kind == "unknown":
                raise UserError(f"its result could never be reused, as {location}")
            if kind in ("env", "run") and value:
                raise UserError(f"it reads {describe_input(kind, location)}, which a job lacks")
            if kind == "output":
                self.directories.add(path.parent)
            elif kind in ("file", "native") or (
                kind == "named" and path.name in {Path(t).name for t in options}
            ):
                self._check_relative(path, options | constants)
                self._add_path(path)
            elif kind in ("exists", "listing") and value:
                self._add_placeholders([path, *(path.iterdir() if kind == "listing" else ())])

    @contextmanager
    def unpack(self, root: Path) -> Iterator[None]:
        """Write the files under `root`, and make components and relative paths find them there."""
        with use_mirror(root):
            for directory in (self.working_directory, *self.directories):
                relocate_path(directory).mkdir(parents=True, exist_ok=True)
            for path, data in self.files.items():
                relocate_path(path).parent.mkdir(parents=True, exist_ok=True)
                relocate_path(path).write_bytes(data)
            original_path = list(sys.path)
            sys.path += [str(relocate_path(directory)) for directory in self.python_path]
            try:
                with chdir(relocate_path(self.working_directory)):
                    yield
            finally:
                sys.path[:] = original_path

    def _add_path(self, path: Path) -> None:
        if not path.is_file():
            return
        if path.stat().st_size + sum(map(len, self.files.values())) > MAX_BUNDLE_BYTES:
            raise UserError(f"{path} takes its files past the limit of {MAX_BUNDLE_BYTES:,} bytes")
        self.files[path] = path.read_bytes()

    def _add_placeholders(self, paths: list[Path]) -> None:
        """Add paths whose names were seen, but not their contents."""
        for path in paths:
            if path.is_dir():
                self.directories.add(path)
            else:
                self.files.setdefault(path, b"")

    def _check_relative(self, path: Path, strings: set[str]) -> None:
        for text in strings:
            is_absolute = text.startswith(("/", "~")) and len(text) > 1
            if is_absolute and path.is_relative_to(os.path.expanduser(text)):  # noqa: PTH111
                raise UserError(
                    f"it names {text}, which a job lacks; give a path that is relative to the "
                    "working directory or to __file__"
                )


def _list_local_python_path() -> list[Path]:
    paths = (Path(entry).absolute() for entry in sys.path)
    return [path for path in paths if not is_library_path(str(path))]
