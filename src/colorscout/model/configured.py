"""A module whose `state_dict` also holds the plain numbers that decide its outputs."""

from typing import Any, ClassVar

import torch
from torch import nn


class ConfiguredModule(nn.Module):
    """Saves each of `saved_attributes` as a scalar tensor.

    Buffers would be rounded by `model.half()`, and would be tensors to the compiler. Extra state
    is left free for subclasses.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.saved_attributes:
            destination[prefix + name] = torch.tensor(getattr(self, name), dtype=torch.float64)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for name in self.saved_attributes:
            if (value := state_dict.pop(prefix + name, None)) is None:
                missing_keys.append(prefix + name)
            else:
                setattr(self, name, type(getattr(self, name))(value.item()))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def list_attribute_keys(model: nn.Module) -> set[str]:
    """Return the keys of `model.state_dict()` that hold such numbers."""
    return {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ConfiguredModule)
        for name in module.saved_attributes
    }
