"""Rotary positions and masked attention, on tensors laid out (batch, time, head width, heads).

A head is only eight numbers wide, and a sum along it wastes a processor's vectors. With the heads
last, each operation works on all of them at once, and one context's numbers stay in the cache. A
compiled step on a CPU also packs two contexts in one row, as if one had twice the heads, which
fills a vector of 16 numbers.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.model.ngpt import ROTARY_BASE

# A compiled step attends in a few tiles: more would skip more keys, but each adds to the backward
# pass and to the time spent compiling.
TILE_COUNT, MIN_TILE_SIZE = 5, 12
MAX_TILED_LENGTH = 48  # without compiling, longer rows are faster in torch's own kernel

# For each position, the first key that it might see. It never decreases.
type KeyStart = tuple[int, ...]
type Span = tuple[int, int]  # the start and end of the keys that one position might see


def is_compiling_for_cpu(x: Tensor) -> bool:
    """Return whether the compiler is tracing, and `x` is on the CPU."""
    return x.device.type == "cpu" and torch.compiler.is_compiling()


class Layout(NamedTuple):
    """The rotary tables and the attention mask, which every layer shares."""

    cos: Tensor  # (time, 2, head width / 2, heads)
    sin: Tensor  # the same, negated for the first half of a head
    bias: Tensor  # (batch or 1, query time, key time, heads or 1): 0 if a key is visible, else −inf
    pack_factor: int  # contexts in each row
    spans: list[Span]

    @classmethod
    def from_tokens(
        cls,
        tokens: Tensor,
        position_ids: Tensor | None,
        key_start: KeyStart | None,
        heads: int,
        newline: int | None,
        like: Tensor,
    ) -> Layout:
        """Return the layout of `tokens`.

        `newline` ends a line's attention; `like` is (…, width).
        """
        head_width = like.shape[-1] // heads
        pack_factor = 2 if is_compiling_for_cpu(like) and len(tokens) % 2 == 0 else 1
        time = (
            torch.arange(tokens.shape[1], device=like.device)
            if position_ids is None
            else position_ids
        )
        time = time.to(like.dtype)
        pair = torch.arange(0, head_width, 2, device=like.device, dtype=like.dtype)
        angle = (time[:, None] * ROTARY_BASE ** (-pair / head_width))[..., None].expand(
            -1, -1, heads * pack_factor
        )
        cos, sin = angle.cos(), angle.sin()
        # As one tensor, or the compiler would work out each cosine again wherever it is used.
        cos, sin = torch.stack([cos, cos, -sin, sin], 1).chunk(2, 1)
        is_visible = (time[:, None] >= time)[None, :, :, None]
        if newline is not None:
            is_newline = (tokens == newline).to(like.dtype)
            line = (is_newline.cumsum(1) - is_newline)[..., None]
            line = _pack_rows(line.expand(-1, -1, heads), pack_factor) if pack_factor > 1 else line
            is_visible = is_visible & (line[:, :, None] == line[:, None])
        bias = torch.where(is_visible, 0, -torch.inf).to(like.dtype)
        spans = [(key_start[query] if key_start else 0, query + 1) for query in range(len(time))]
        return cls(cos, sin, bias, pack_factor, spans)

    def pack_rows(self, x: Tensor) -> Tensor:
        """Move `pack_factor` contexts into each row, along the heads dimension."""
        return _pack_rows(x, self.pack_factor)

    def unpack_rows(self, x: Tensor) -> Tensor:
        """Invert `pack_rows`."""
        return torch.cat(x.chunk(self.pack_factor, -1)) if self.pack_factor > 1 else x

    def apply_rotary_embedding(self, x: Tensor, at: slice = slice(None)) -> Tensor:
        """Apply rotary positions to `x`, which holds only the positions `at`."""
        halves = x.unflatten(2, (2, -1))
        return (halves * self.cos[at]).addcmul(halves.flip(2), self.sin[at]).flatten(2, 3)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, at: slice) -> Tensor:
    """Return softmax(q·k + bias) v, where `q` holds only the positions `at`."""
    bias, spans = layout.bias[:, at], layout.spans[at]
    if is_compiling_for_cpu(q):
        return _compute_tiled_attention(
            q, k, v, bias, spans, max(MIN_TILE_SIZE, math.ceil(len(spans) / TILE_COUNT))
        )
    if q.device.type == "cpu" and not torch.is_grad_enabled() and k.shape[1] <= MAX_TILED_LENGTH:
        # Eager operations need longer vectors, so the batch joins the heads at the end.
        q, k, v, bias = (x.movedim(0, 2).contiguous()[None] for x in (q, k, v, bias))
        return _compute_tiled_attention(q, k, v, bias, spans, 2)[0].movedim(2, 0)
    q, k, v = (x.mT.contiguous().transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, bias.movedim(3, 1), scale=1.0)
    return mixed.permute(0, 2, 3, 1)


def _compute_tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, spans: list[Span], size: int
) -> Tensor:
    """Attend `size` queries at a time, skipping the keys that none of them can see."""
    tiles = []
    for start in range(0, len(spans), size):
        queries = slice(start, start + size)
        keys = slice(spans[start][0], spans[queries][-1][1])
        logits = (q[:, queries, None] * k[:, None, keys]).sum(3)
        weights = (logits + bias[:, queries, keys]).softmax(2)  # (batch, query, key, heads)
        tiles.append((weights[:, :, :, None] * v[:, None, keys]).sum(2))
    return torch.cat(tiles, dim=1)


def _pack_rows(x: Tensor, pack_factor: int) -> Tensor:
    return torch.cat(x.chunk(pack_factor), -1) if pack_factor > 1 else x
