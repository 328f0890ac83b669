"""Loading the hooks that an arm or an evaluation names."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from colorscout.components.callables import load_callable
from colorscout.components.component import Component
from colorscout.components.errors import ComponentError
from colorscout.components.loader import ComponentLoader
from colorscout.config.run import RunSpec
from colorscout.config.schedule import build_schedule_tables
from colorscout.model.encoding import select_prefix
from colorscout.model.hooks import Hook, HookSource

type Rates = dict[str, Tensor]  # each scheduled value, by `NAME.argument`


def load_hooks(
    components: Mapping[str, Component],
    loader: ComponentLoader,
    rates: Rates | None = None,
    seed: int = 0,
) -> dict[str, Hook]:
    """Return the hooks that `components` name, in the order of their names."""
    hooks = {}
    for name, component in sorted(components.items()):
        scheduled = select_prefix(f"{name}.", rates or {})
        function, options = load_callable(name, component, scheduled, loader, seed)
        if isinstance(function, nn.Module) and any(w.requires_grad for w in function.parameters()):
            problem = (
                "has trainable parameters, which a hook cannot store; add them to a subclass of "
                "the model, or freeze them"
            )
            raise ComponentError.create(component, problem)
        source = HookSource(name, component.to_data(), scheduled)
        hooks[name] = Hook(
            component.settings["at"], function, options, not component.digest, source
        )
    return hooks


def get_hook_rates(spec: RunSpec, step: int) -> Rates:
    """Return the hooks' scheduled arguments in the last update before `step`, or in the first."""
    update_index = max(step - 1, spec.first_step)
    tables = build_schedule_tables(spec) if spec.hooks else {}
    return {
        key: torch.tensor(table[update_index], dtype=torch.float32)
        for key, table in tables.items()
        if key.partition(".")[0] in spec.hooks
    }
