"""Recording the inputs that components read while they run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from colorscout.components.component import Component
from colorscout.components.inputs import (
    PATHLESS_KINDS,
    Inputs,
    InputScope,
    describe_input,
    hash_input,
)
from colorscout.errors import UserError

CONTENT_KINDS = ("module", "source", "file")

active_recorders: list[InputRecorder] = []  # outermost first


class InputRecorder:
    """Collects `inputs`, each with its value at the first read.

    `expected` holds the inputs that were recorded for the same run before.
    """

    def __init__(self, components: Sequence[Component], expected: Inputs | None = None) -> None:
        self.scope, self.expected = InputScope(components), expected or {}
        self.inputs: Inputs = {}
        self.working_directory, self.python_path = Path.cwd(), list(sys.path)
        self._outputs: set[str] = set()  # absolute paths
        self._changed: list[str] = []
        self.shared_objects: dict[object, Any] = {}  # see `call_once_per_recorder`

    def record(self, kind: str, location: str) -> None:
        """Add an input, unless it is already recorded or the component wrote it."""
        if kind not in PATHLESS_KINDS:
            absolute = os.path.normpath(Path(location).absolute())
            if absolute in self._outputs:
                return
            location = (
                os.path.normpath(location) if Path.cwd() == self.working_directory else absolute
            )
            if kind == "output":
                self._add_output(absolute)
        if kind == "native" and self.scope.to_key("output", location) in self.expected:
            return
        if (key := self.scope.to_key(kind, location)) not in self.inputs:
            self.inputs[key] = value = hash_input(kind, location)
            if self.expected.get(key, value) != value:
                change = f"{describe_input(kind, location)} has changed since the run started"
                if kind in (*CONTENT_KINDS, "native"):
                    self._changed.append(change)
                else:
                    self.record("unknown", change)

    def record_named_files(self) -> None:
        """Add the files that strings name, in case native code reads them without an event."""
        for path in self.scope.find_named_files():
            self.record("named", path)

    def mark_modified_files_as_outputs(self) -> None:
        """Reclassify the files that native code has written, which raises no event."""
        for key, value in list(self.inputs.items()):
            kind, location = self.scope.parse_key(key)
            if kind in ("named", "native") and hash_input(kind, location) != value:
                self.record("output", location)
        for path in self.scope.find_named_files():
            if self.scope.to_key("named", path) not in self.inputs:
                self.record("output", path)

    def check_unchanged(self) -> None:
        """Raise if the components have read other contents than `expected`."""
        if self._changed:
            raise UserError(f"{self._changed[0]}; run the scout again to train with it as it is")

    def _add_output(self, absolute_path: str) -> None:
        """Forget the path as an input, unless its earlier contents were read."""
        self._outputs.add(absolute_path)
        for key, value in list(self.inputs.items()):
            kind, location = self.scope.parse_key(key)
            is_same = os.path.normpath(self.working_directory / location) == absolute_path
            if is_same and not (kind in CONTENT_KINDS and value):
                del self.inputs[key]


def record_input(kind: str, location: str) -> None:
    """Add an input to every active recorder."""
    for recorder in list(active_recorders):
        recorder.record(kind, location)
