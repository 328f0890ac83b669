"""Caching a result of a component for as long as the component's inputs are unchanged."""

from collections.abc import Callable
from typing import Any, cast

from colorscout.components.component import Component
from colorscout.components.inputs import Inputs, InputScope
from colorscout.components.isolation import isolate_components
from colorscout.components.recorder import active_recorders, record_input

MAX_ENTRIES = 128

_entries: dict[object, tuple[Any, Inputs]] = {}


def call_cached[Result](component: Component, compute: Callable[[Component], Result]) -> Result:
    """Return `compute(component)`. Active recorders get its inputs, whether it ran or not."""
    scope = InputScope([component])
    key = compute, component.identity, *scope.directories
    entry = _entries.get(key)
    if entry is None or scope.find_changed_input(entry[1]):
        with isolate_components([component]) as recorder:
            result = compute(component)
            recorder.record_named_files()
        if len(_entries) >= MAX_ENTRIES:
            _entries.clear()
        entry = _entries[key] = result, recorder.inputs
    for input_key in entry[1]:
        record_input(*scope.parse_key(input_key))
    return entry[0]


def call_once_per_recorder[Result](
    component: Component, create: Callable[[Component], Result]
) -> Result:
    """Return `create(component)`, which is shared until the innermost recorder ends, if any.

    Unlike a result of `call_cached`, it may read more inputs later, as that recorder sees them.
    """
    objects = active_recorders[-1].shared_objects if active_recorders else {}
    key = create, component.identity, *InputScope([component]).directories
    if key not in objects:
        objects[key] = create(component)
    return cast(Result, objects[key])
