"""Loading a loss or a hook, which may be a function or a class."""

from collections.abc import Callable, Mapping
from typing import Any

from colorscout.components.component import Component
from colorscout.components.errors import wrap_component_errors
from colorscout.components.isolation import derive_seed, seed_generators
from colorscout.components.loader import ComponentLoader


def load_callable(
    name: str,
    component: Component,
    scheduled: Mapping[str, Any],
    loader: ComponentLoader,
    seed: int,
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return what to call, and its keyword arguments.

    A class is constructed with the options, and its instance gets only the `scheduled` arguments.
    """
    with seed_generators(derive_seed(seed, "import")):
        function = loader.load_code(component)
    if not isinstance(function, type):
        return function, {**component.options, **scheduled}
    with wrap_component_errors(component), seed_generators(derive_seed(seed, name)):
        return function(**component.options), dict(scheduled)
