"""Slow, obvious versions of the grammar, of Bayes and of the model, to test the real ones by."""

import cmath
import colorsys
import itertools
import math

import torch
import torch.nn.functional as F


def to_unit_rgb(color):
    return [color // 36 / 5, color // 6 % 6 / 5, color % 6 / 5]


def compute_unrounded(op, a, b):
    a, b = to_unit_rgb(a), to_unit_rgb(b)
    per_channel = {
        "mix": lambda x, y: (x + y) / 2,
        "screen": lambda x, y: 1 - (1 - x) * (1 - y),
        "multiply": lambda x, y: x * y,
        "lighten": max,
        "darken": min,
        "difference": lambda x, y: abs(x - y),
        "exclusion": lambda x, y: x * (1 - y) + y * (1 - x),
    }
    if op in per_channel:
        return [5 * per_channel[op](x, y) for x, y in zip(a, b, strict=True)]
    (ha, sa, va), (hb, sb, vb) = colorsys.rgb_to_hsv(*a), colorsys.rgb_to_hsv(*b)
    z = cmath.rect(sa * va, math.tau * ha) + cmath.rect(sb * vb, math.tau * hb)
    hue = cmath.phase(z) / math.tau % 1 if abs(z) > 1e-9 else ha
    hsv = {
        "hsvmix": (hue, (sa + sb) / 2, (va + vb) / 2),
        "hue-hsv": (hb, sa, va),
        "sat-hsv": (ha, sb, va),
        "value-hsv": (ha, sa, vb),
    }
    return [5 * channel for channel in colorsys.hsv_to_rgb(*hsv[op])]


def compute_answers(op, a, b):
    """The chance of each color, as a list of 216."""
    channels = []
    for level in compute_unrounded(op, a, b):
        low = math.floor(level)
        whole = abs(level - round(level)) <= 1e-9
        channels.append(
            [(round(level), 1)] if whole else [(low, low + 1 - level), (low + 1, level - low)]
        )
    probs = [0.0] * 216
    for (r, pr), (g, pg), (b, pb) in itertools.product(*channels):
        probs[36 * r + 6 * g + b] = pr * pg * pb
    return probs


def compute_example_probs(task, op, a, b):
    """The distribution of a noisy example's answer, by listing who might answer it."""
    probs = torch.full((216,), task.uniform_noise / 216, dtype=torch.float64)
    for source in task.ops:
        if source == op:
            weight = 1 - task.replacement - task.uniform_noise
        else:
            weight = task.replacement / (len(task.ops) - 1)
        probs += weight * torch.tensor(compute_answers(source, a, b), dtype=torch.float64)
    return probs


def compute_posterior(task, examples):
    joint = [
        math.prod(float(compute_example_probs(task, op, a, b)[y]) for a, b, y in examples)
        for op in task.ops
    ]
    return [chance / sum(joint) for chance in joint]


def compute_logits(weights, spec, logit_scale, tokens, newline):
    """One row through the model, a head at a time, from its state dict."""
    width, head_width, length = spec.width, spec.width // spec.heads, len(tokens)

    def normalize_rows(x):
        return x / x.norm(dim=-1, keepdim=True)

    def apply_rotary(x):
        half = head_width // 2
        frequency = 10_000 ** (-torch.arange(half, dtype=torch.float64) / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(
            1j * torch.arange(length)[:, None] * frequency
        )
        return torch.cat([turned.real, turned.imag], dim=1)

    hidden = torch.tensor(
        [
            [
                key > query or (spec.newline_mask and newline in tokens[key:query])
                for key in range(length)
            ]
            for query in range(length)
        ]
    )
    h = weights["embedding.weight"][tokens]
    for layer in range(spec.depth):
        w = {name.removeprefix(f"blocks.{layer}."): value for name, value in weights.items()}
        s_qk = w["attn.s_qk.stored"] * width**0.5 * head_width**0.5
        heads = []
        for rows in torch.arange(width).split(head_width):
            q, k, v = (h @ w[f"attn.{name}.weight"][rows].T for name in ("query", "key", "value"))
            scores = s_qk * normalize_rows(apply_rotary(q)) @ normalize_rows(apply_rotary(k)).T
            heads.append(scores.masked_fill(hidden, -math.inf).softmax(-1) @ v)
        h = normalize_rows(
            h + (normalize_rows(torch.cat(heads, dim=1) @ w["attn.out.weight"].T) - h) / spec.depth
        )
        mlp = F.gelu(h @ w["mlp.up.weight"].T * w["mlp.s_u"] * width**0.5) @ w["mlp.down.weight"].T
        h = normalize_rows(h + (normalize_rows(mlp) - h) / spec.depth)
    return h @ weights["readout.weight"].T * weights["s_z.stored"] * width**0.5 * logit_scale
