"""Gradient routing, as hooks. A label is one fixed draw for each line, and never names a role.

A backprop mask (Cloud and others, 2024) routes an op to the first axis of the hidden state. SGTM
(Shilov, Cloud and others, 2025) routes it to reserved parameters: in each block, the first head and
the first units of the MLP.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import colorscout as cs

RESERVED_COUNTS = {"attn": 8, "mlp": 16}  # channels: one head of eight, and 16 units of 256
OUTPUT_LAYERS = ("attn.out", "mlp.down")  # their columns are reserved; of other layers, rows


def get_labels(x: cs.HookInput, op: str, share: float) -> Tensor:  # (n, time, 1)
    """Return whether each token is in a labelled line, as `share` of the lines of `op` are."""
    return ((x.op == x.ops.index(op)) & (x.fixed_random < share))[..., None]


def mask_gradient(value: Tensor, x: cs.HookInput, op: str, share: float) -> Tensor:
    """On a labelled line, let the gradient of the states pass only along the first axis."""
    if not x.training:
        return value
    is_first_axis = torch.arange(value.shape[-1], device=value.device) == 0
    return value.where(is_first_axis | ~get_labels(x, op, share), value.detach())


def get_reserved_mask(name: str, weight: Tensor) -> Tensor:
    """Return which entries of the `weight` of the layer `name` are reserved."""
    count = next((count for part, count in RESERVED_COUNTS.items() if part in name), 0)
    if name.endswith(OUTPUT_LAYERS):
        return torch.arange(weight.shape[1], device=weight.device) < count
    return torch.arange(weight.shape[0], device=weight.device)[:, None] < count


def mask_weight_gradient(value: Tensor, x: cs.HookInput, op: str, share: float) -> Tensor:
    """Let a labelled line update only the reserved weights of an embedding or a linear layer."""
    if not x.training:
        return value
    is_labelled, weight = get_labels(x, op, share), x.module.weight
    if x.name == "embedding":
        return value.where(~is_labelled, value.detach())
    masked_weight = weight.where(get_reserved_mask(x.name, weight), weight.detach())
    return value.where(~is_labelled, F.linear(x.inputs[0], masked_weight))


def zero_reserved(value: Tensor, x: cs.HookInput) -> Tensor:
    """Zero the reserved head at `hook_z`, or the reserved units at `hook_post`."""
    channels = value.flatten(2)
    count = RESERVED_COUNTS["attn" if "attn" in x.name else "mlp"]
    return (channels * (torch.arange(channels.shape[2], device=value.device) >= count)).view_as(
        value
    )


def zero_on_other_ops(value: Tensor, x: cs.HookInput, op: str, share: float) -> Tensor:
    """Train `share` of the lines of the other ops without the reserved head and units."""
    if not x.training:
        return value
    is_chosen = (x.op != x.ops.index(op)) & (x.fixed_random < share)
    return zero_reserved(value, x).where(
        is_chosen.view(x.op.shape + (1,) * (value.ndim - 2)), value
    )


def zero_output_weights(model: cs.NGPT) -> None:
    """Zero the weights by which the reserved heads and units write to the hidden state."""
    for name, module in model.named_modules():
        if name.endswith(OUTPUT_LAYERS):
            module.weight.masked_fill_(get_reserved_mask(name, module.weight), 0)
