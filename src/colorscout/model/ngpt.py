"""A simplified nGPT: hidden states and weight vectors all live on the unit sphere.

- No biases, no dropout, and a readout that starts as a copy of the embedding, or is tied to it.
- Each sublayer moves the state 1/depth of the way to its own output.
- Attention compares unit queries and keys, with rotary positions.
- Learned scalars restore the scale that unit vectors lack: s_qk, s_u and s_z.

This is the model to read, hook and subclass. `kernels/` computes the same thing, faster. Each
`hook_…` submodule names an activation, as TransformerLens does.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colorscout.config.model import DEFAULT_VOCABULARY, NEWLINE_TOKEN, Seeds
from colorscout.model.configured import ConfiguredModule

ROTARY_BASE = 10_000
MIN_WEIGHT_NORM = 1e-18

type LayerEdit = Callable[[int, Tensor], Tensor]  # (layer, h) -> h; layer 0 is the embedding


class ParamGroup(NamedTuple):
    """Parameters that an optimizer treats alike."""

    params: list[Tensor]
    muon: bool = False  # they are hidden matrices, which Muon may take from Adam
    sphere_dim: int | None = None  # along which each is normalised after an update


def normalize_vectors(x: Tensor, dim: int = -1) -> Tensor:
    """Return `x` scaled to unit length along `dim`."""
    return x * torch.rsqrt((x * x).sum(dim, keepdim=True) + 1e-24)


def normalize_in_place(weight: Tensor, dim: int) -> Tensor:
    """Scale `weight` to unit length along `dim`, and return it. A zero vector stays zero."""
    norm = (weight * weight).sum(dim, keepdim=True).sqrt().clamp(min=MIN_WEIGHT_NORM)
    return weight.div_(norm.where(norm < torch.inf, torch.nan))  # overflow must not give zeros


def apply_rotary_embedding(x: Tensor) -> Tensor:  # (batch, heads, time, head width)
    """Rotate each pair of channels by an angle that is proportional to its position."""
    time, width = x.shape[-2:]
    position, pair = (torch.arange(n, device=x.device, dtype=x.dtype) for n in (time, width // 2))
    angle = position[:, None] * ROTARY_BASE ** (-2 * pair / width)
    cos, sin, (low, high) = angle.cos(), angle.sin(), x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, low * sin + high * cos], -1)


def sample_weights(rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    """Return initial weights. Their scale does not matter, since they are then normalised."""
    return torch.from_numpy(rng.uniform(-1, 1, (rows, columns))).float()


def add_shared_offset(rows: Tensor, length: float, rng: np.random.Generator) -> Tensor:
    """Return unit `rows` plus one shared vector, which lets a new head attend by position."""
    return normalize_vectors(rows) + length * normalize_vectors(
        sample_weights(1, rows.shape[1], rng)
    )


class HookPoint(nn.Identity):
    """Gives an activation a name, at which a forward hook can read or replace it."""

    @property
    def is_hooked(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks)


class Linear(nn.Linear):
    """A linear layer without a bias, initialised with the (outputs, inputs) `weight`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False)
        self.weight = nn.Parameter(weight)

    def reset_parameters(self) -> None:
        """Do nothing, so that construction draws no random number from torch's generator."""
        pass


class Scale(ConfiguredModule):
    """A learned scalar, stored near width^−0.5 so that Adam moves it √width times faster."""

    saved_attributes = ("factor",)

    def __init__(self, start: float, width: int) -> None:
        super().__init__()
        self.stored = nn.Parameter(torch.tensor(width**-0.5, dtype=torch.float32))
        self.factor = start * width**0.5

    def forward(self) -> Tensor:
        """Return the scalar."""
        return self.stored * self.factor


class Attention(ConfiguredModule):
    saved_attributes = ("heads",)

    def __init__(self, width: int, heads: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (
            Linear(sample_weights(width, width, rng)) for _ in range(4)
        )
        self.s_qk = Scale((width / heads) ** 0.5, width)
        self.hook_pattern = HookPoint()  # (batch, heads, query time, key time)
        self.hook_z = HookPoint()  # (batch, time, heads, head width)

    def forward(self, h: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the (batch, time, width) output of attention over the states `h`."""
        q, k, v = (
            project(h).to(h.dtype).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        q = normalize_vectors(apply_rotary_embedding(q)) * self.s_qk()
        k = normalize_vectors(apply_rotary_embedding(k))
        if self.hook_pattern.is_hooked:
            scores = (q @ k.mT).masked_fill(~attention_mask[:, None], -torch.inf)
            z = self.hook_pattern(scores.softmax(-1)) @ v
        else:  # the same, without storing the pattern
            z = F.scaled_dot_product_attention(q, k, v, attention_mask[:, None], scale=1.0)
        return self.out(self.hook_z(z.transpose(1, 2)).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.up = Linear(sample_weights(4 * width, width, rng))
        self.down = Linear(sample_weights(width, 4 * width, rng))
        self.s_u, self.mlp_scale = nn.Parameter(torch.ones((), dtype=torch.float32)), width**0.5
        self.hook_post = HookPoint()  # (batch, time, 4 × width)

    def forward(self, h: Tensor) -> Tensor:
        """Return the (batch, time, width) output for the states `h`."""
        return self.down(self.hook_post(F.gelu(self.up(h) * self.s_u * self.mlp_scale)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, alpha: float, rng: np.random.Generator) -> None:
        super().__init__()
        self.attn, self.hook_resid_mid = Attention(width, heads, rng), HookPoint()
        self.mlp, self.hook_resid_post = MLP(width, rng), HookPoint()
        self.residual_alpha = alpha

    def forward(self, h: Tensor, attention_mask: Tensor) -> Tensor:  # (batch, time, width)
        """Return the states `h` after attention and the MLP."""
        h = self.hook_resid_mid(self.apply_residual_update(h, self.attn(h, attention_mask)))
        return self.hook_resid_post(self.apply_residual_update(h, self.mlp(h)))

    def apply_residual_update(self, h: Tensor, output: Tensor) -> Tensor:
        """Move `h` the fraction `residual_alpha` of the way to `output`, on the unit sphere."""
        return normalize_vectors(h.lerp(normalize_vectors(output.to(h.dtype)), self.residual_alpha))


class NGPT(ConfiguredModule):
    """The built-in model: a transformer whose states and weight vectors have unit length."""

    saved_attributes = ("newline_mask",)

    def __init__(
        self,
        vocabulary: int = DEFAULT_VOCABULARY,
        width: int = 64,
        depth: int = 4,
        heads: int = 8,
        newline_mask: bool = True,
        tied_readout: bool = False,
        logit_scale: float = 12.0,
        seeds: Seeds | None = None,  # by default, drawn from torch's generator
        embedding_offset: float | None = None,
    ) -> None:
        super().__init__()
        seeds = seeds or Seeds(*torch.randint(2**32, (3,)).tolist())
        embedding_rng = np.random.default_rng(seeds.embedding).spawn(2)[0]
        body_rng = np.random.default_rng(seeds.body).spawn(2)[1]
        rows = sample_weights(vocabulary, width, embedding_rng)
        self.newline_mask = newline_mask
        embedding_rows = (
            add_shared_offset(rows, embedding_offset, embedding_rng) if embedding_offset else rows
        )
        self.embedding = nn.Embedding.from_pretrained(embedding_rows, freeze=False)
        self.hook_embed = HookPoint()
        self.blocks = nn.ModuleList(Block(width, heads, 1 / depth, body_rng) for _ in range(depth))
        self.readout = Linear(rows.clone())
        if tied_readout:
            self.readout.weight = self.embedding.weight
        self.s_z = Scale(logit_scale, width)
        normalize_weights(NGPT.param_groups(self))

    def forward(
        self, tokens: Tensor, hidden: bool = False, edit: LayerEdit | None = None
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """Map (batch, time) tokens to (batch, time, vocabulary) logits.

        With `hidden`, also return the (batch, time, width) states: the embedding, then each block's
        output. `edit(layer, h)` replaces each of those states.
        """
        edit, attention_mask = edit or (lambda layer, h: h), self.build_attention_mask(tokens)
        states = [edit(0, self.hook_embed(self.embedding(tokens)))]
        for layer, block in enumerate(self.blocks, start=1):
            states.append(edit(layer, block(states[-1], attention_mask)))
        logits = self.readout(states[-1]).to(states[0].dtype) * self.s_z()
        return (logits, states) if hidden else logits

    def build_attention_mask(self, tokens: Tensor) -> Tensor:  # (batch, query time, key time)
        """Return which keys each query sees: the past, or with `newline_mask`, its line's past."""
        is_newline = ((tokens == NEWLINE_TOKEN) & self.newline_mask).long()
        line = is_newline.cumsum(1) - is_newline
        return (line[:, :, None] == line[:, None]).tril()

    def param_groups(self) -> list[ParamGroup]:
        """Return groups in which each vector that reads or writes the hidden state has norm 1."""
        blocks = [block for block in self.blocks if isinstance(block, Block)]
        input_layers = [
            m for b in blocks for m in (b.attn.query, b.attn.key, b.attn.value, b.mlp.up)
        ]
        output_layers = [m for b in blocks for m in (b.attn.out, b.mlp.down)]
        tables = list(dict.fromkeys([self.embedding.weight, self.readout.weight]))
        return [
            ParamGroup([layer.weight for layer in input_layers], muon=True, sphere_dim=-1),
            ParamGroup([layer.weight for layer in output_layers], muon=True, sphere_dim=-2),
            ParamGroup(tables, sphere_dim=-1),
        ]


@torch.no_grad()
def normalize_weights(groups: list[ParamGroup]) -> None:
    """Scale the weights of each group that has a `sphere_dim` to unit length along it."""
    for group in groups:
        for weight in group.params if group.sphere_dim is not None else ():
            normalize_in_place(weight, group.sphere_dim)  # type: ignore[arg-type]
