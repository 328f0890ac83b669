"""The nGPT's forward pass, arranged for speed.

It reads the weights, and calls no submodule but the hook points that have a hook.
"""

from typing import Any, NamedTuple, TypeGuard

import torch.nn.functional as F
from torch import Tensor, nn

from colorscout.config.model import NEWLINE_TOKEN
from colorscout.model.kernels.attention import KeyStart, Layout, compute_attention
from colorscout.model.kernels.gelu import apply_gelu
from colorscout.model.ngpt import (
    MLP,
    NGPT,
    Attention,
    Block,
    HookPoint,
    LayerEdit,
    Linear,
    Scale,
    normalize_vectors,
)

ALL_POSITIONS = slice(None)
BLOCK_MODULE_TYPES = [
    Block,
    *(Attention, Linear, Linear, Linear, Linear, Scale, HookPoint, HookPoint, HookPoint),
    *(MLP, Linear, Linear, HookPoint, HookPoint),
]


class PositionSelection(NamedTuple):
    """Which tokens of a row the model is given, and at which of them logits are computed."""

    at: slice = ALL_POSITIONS  # among the given tokens, those whose logits are computed
    position_ids: Tensor | None = None  # of the tokens that are given, if not all
    key_start: KeyStart | None = None  # saves time, if it is known how long lines can be


def has_ngpt_modules(model: nn.Module) -> TypeGuard[NGPT]:
    """Return whether `model` is an `NGPT` with no patched method or replaced module."""
    if type(model) is not NGPT:
        return False
    expected_types = [
        NGPT,
        nn.Embedding,
        HookPoint,
        nn.ModuleList,
        *BLOCK_MODULE_TYPES * len(model.blocks),
        Linear,
        Scale,
    ]
    modules = list(model.modules())
    return list(map(type, modules)) == expected_types and all(
        "forward" not in vars(m) for m in modules
    )


def is_unmodified_ngpt(model: nn.Module) -> TypeGuard[NGPT]:
    """Return whether `run_tuned_forward` computes `model`, with each hook that it has."""
    registry: Any = nn.modules.module
    return (
        has_ngpt_modules(model)
        and not (registry._global_forward_hooks or registry._global_forward_pre_hooks)
        and not any(
            (type(m) is not HookPoint and (m._forward_hooks or m._forward_pre_hooks))
            or (type(m) is Attention and m.hook_pattern.is_hooked)
            for m in model.modules()
        )
    )


def _has_hooks(block: Any) -> bool:
    """Return whether any of the hook points that `_run_block` calls has a hook."""
    points = block.attn.hook_z, block.hook_resid_mid, block.mlp.hook_post, block.hook_resid_post
    return any(point.is_hooked for point in points)


def _run_block(block: Block, h: Tensor, layout: Layout, at: slice) -> Tensor:
    """Return the block's output states, at the positions `at` only."""
    mlp = block.mlp
    h = block.apply_residual_update(h[:, at], _run_attention(block.attn, h, layout, at))
    h = _apply_hooks(block.hook_resid_mid, h)
    units = apply_gelu(F.linear(h, mlp.up.weight * (mlp.s_u * mlp.mlp_scale)))
    output = F.linear(_apply_hooks(mlp.hook_post, units), mlp.down.weight)
    return _apply_hooks(block.hook_resid_post, block.apply_residual_update(h, output))


def run_tuned_forward(
    model: NGPT,
    tokens: Tensor,  # (batch, time)
    selection: PositionSelection,
    hidden: bool = False,
    edit: LayerEdit | None = None,
    pointwise: bool = False,  # the edit treats every position alike, and each alone
    start: tuple[int, Tensor] | None = None,  # a layer and its states, to continue from
) -> tuple[Tensor, list[Tensor]]:
    """Return the logits at `selection.at`; and with `hidden`, the states at every position.

    The last block runs only at `selection.at`, unless the caller, the edit or a hook needs more.
    """
    if selection.position_ids is not None:
        tokens = tokens[:, selection.position_ids]
    layout = _build_layout(model, tokens, selection)
    needs_all_positions = (
        hidden
        or (edit is not None and not pointwise)
        or _has_hooks(model.blocks[-1])
        or (start is not None and start[0] == len(model.blocks))
    )
    edit = edit or (lambda layer, h: h)
    if start is None:
        embedded = F.embedding(tokens, model.embedding.weight)
        start = 0, edit(0, _apply_hooks(model.hook_embed, embedded))
    states = [start[1]]
    blocks: list[Any] = list(model.blocks)
    for layer, block in enumerate(blocks[start[0] :], start=start[0] + 1):
        at = ALL_POSITIONS if needs_all_positions or layer < len(blocks) else selection.at
        states.append(edit(layer, _run_block(block, states[-1], layout, at)))
    readout = model.readout.weight
    logits = F.linear(states[-1][:, selection.at] if needs_all_positions else states[-1], readout)
    return logits.to(readout.dtype) * model.s_z(), states if hidden else []


def _build_layout(model: NGPT, tokens: Tensor, selection: PositionSelection) -> Layout:
    """Return the rotary tables and the attention mask of `tokens` for `model`."""
    first_block: Any = model.blocks[0]
    heads, newline = first_block.attn.heads, NEWLINE_TOKEN if model.newline_mask else None
    return Layout.from_tokens(
        tokens, selection.position_ids, selection.key_start, heads, newline, model.embedding.weight
    )


def _run_attention(attn: Attention, h: Tensor, layout: Layout, at: slice) -> Tensor:
    def move_heads_last(weight: Tensor) -> Tensor:  # reorders its rows
        return weight.unflatten(0, (attn.heads, -1)).transpose(0, 1).flatten(0, 1)

    def project_heads(layer: Linear, x: Tensor) -> Tensor:  # (batch, time, head width, heads)
        heads = F.linear(x, move_heads_last(layer.weight)).unflatten(2, (-1, attn.heads))
        return layout.pack_rows(heads.to(h.dtype))

    q = (
        normalize_vectors(
            layout.apply_rotary_embedding(project_heads(attn.query, h[:, at]), at), dim=2
        )
        * attn.s_qk()
    )
    k = normalize_vectors(layout.apply_rotary_embedding(project_heads(attn.key, h)), dim=2)
    mixed = compute_attention(q, k, project_heads(attn.value, h), layout, at)
    z = layout.unpack_rows(mixed)
    if attn.hook_z.is_hooked:
        z = attn.hook_z(z.mT.contiguous()).mT
    return z.flatten(2) @ move_heads_last(attn.out.weight.T)


def _apply_hooks(point: HookPoint, value: Tensor) -> Tensor:
    return point(value) if point.is_hooked else value
