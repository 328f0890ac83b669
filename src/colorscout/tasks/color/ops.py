"""The ops, the table of their unrounded answers, and the rounding that follows.

An op takes two (…, 3) arrays of RGB in [0, 1] to a third. A user's own is written as these are.
"""

import colorsys
import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from colorscout.components.cache import call_cached
from colorscout.components.component import Component
from colorscout.components.errors import ComponentError, wrap_component_errors
from colorscout.components.isolation import seed_generators
from colorscout.components.loader import ComponentLoader
from colorscout.config.color_task import TaskSpec
from colorscout.config.dopesheet import Floats
from colorscout.tasks.color.colors import COLOR_COUNT, LEVEL_COUNT

ROUNDING_TOLERANCE = 1e-9

type AnswerSource = Callable[[], Floats]


def interpolate_hsv(a: Floats, b: Floats) -> Floats:
    """Return the mean of `a` and `b` in HSV, with hues weighted by chroma: the op hsvmix."""
    (ha, sa, va), (hb, sb, vb) = _to_hsv(a), _to_hsv(b)
    hues = sa * va * np.exp(2j * np.pi * ha) + sb * vb * np.exp(2j * np.pi * hb)
    hue = np.where(abs(hues) > ROUNDING_TOLERANCE, np.angle(hues) / (2 * np.pi), ha)
    return _to_rgb(hue, (sa + sb) / 2, (va + vb) / 2)


def copy_hsv_channel(a: Floats, b: Floats, channel: int) -> Floats:
    """Return `a` with the hue, saturation or value of `b`, by `channel`."""
    hsv = _to_hsv(a)
    hsv[channel] = _to_hsv(b)[channel]
    return _to_rgb(*hsv)


OP_FUNCTIONS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "mix": lambda a, b: (a + b) / 2,
    "screen": lambda a, b: a + b - a * b,
    "multiply": lambda a, b: a * b,
    "lighten": np.maximum,
    "darken": np.minimum,
    "difference": lambda a, b: abs(a - b),
    "exclusion": lambda a, b: a + b - 2 * a * b,
    "hsvmix": interpolate_hsv,
    "hue-hsv": functools.partial(copy_hsv_channel, channel=0),
    "sat-hsv": functools.partial(copy_hsv_channel, channel=1),
    "value-hsv": functools.partial(copy_hsv_channel, channel=2),
}


def build_answer_table(task: TaskSpec) -> Tensor:  # (216 a, 216 b, ops of the task, 3), float64
    """Return each op's answer to every pair of operands, in levels, before rounding."""
    sources = {op.name: _get_answer_source(op) for op in task.own_ops}
    return torch.from_numpy(_stack_answers(tuple(sources.get(name, name) for name in task.ops)))


def get_custom_op_table(op: Component) -> Floats:  # (216, 216, 3)
    """Return a user's op's answers; from its stored table if it has one, running no code."""
    return _get_answer_source(op)()


def _get_answer_source(op: Component) -> AnswerSource:
    """Return a function that gives the op's table. It is the same object while the table is."""
    return op.answers or call_cached(op, _compute_answers)


def _compute_answers(op: Component) -> AnswerSource:
    loader = ComponentLoader()
    with seed_generators(0), wrap_component_errors(op):
        rgb = np.asarray(loader.load_code(op)(*_list_operands(), **op.options), np.float64)
    if rgb.shape != (COLOR_COUNT, COLOR_COUNT, 3):
        problem = f"gave the shape {rgb.shape} for operands of {(COLOR_COUNT, COLOR_COUNT, 3)}"
        raise ComponentError.create(op, problem)
    invalid = np.argwhere(~((rgb >= -ROUNDING_TOLERANCE) & (rgb <= 1 + ROUNDING_TOLERANCE)))
    if len(invalid):
        a, b, answer = (x[*invalid[0, :2]].round(3).tolist() for x in (*_list_operands(), rgb))
        problem = f"gave {answer} for {a} and {b}; answers should lie in [0, 1]"
        raise ComponentError.create(op, problem)
    return _to_levels(rgb.clip(0, 1)).copy


@functools.lru_cache(maxsize=2)
def _stack_answers(ops: tuple[str | AnswerSource, ...]) -> Floats:
    tables = [
        _to_levels(OP_FUNCTIONS[op](*_list_operands())) if isinstance(op, str) else op()
        for op in ops
    ]
    return np.stack(tables, axis=2)


def _list_operands() -> tuple[Floats, Floats]:
    rgb = np.array(list(itertools.product(range(LEVEL_COUNT), repeat=3))) / (LEVEL_COUNT - 1)
    a = np.repeat(rgb[:, None], COLOR_COUNT, axis=1)
    return a, a.swapaxes(0, 1).copy()


def _to_levels(rgb: Floats) -> Floats:
    levels = (LEVEL_COUNT - 1) * rgb
    return np.where(abs(levels - levels.round()) <= ROUNDING_TOLERANCE, levels.round(), levels)


def _to_hsv(rgb: Floats) -> Floats:  # (..., 3) colors of the grid -> (3, ...)
    grid = itertools.product(np.arange(LEVEL_COUNT) / (LEVEL_COUNT - 1), repeat=3)
    index = (rgb * (LEVEL_COUNT - 1)).round().astype(int) @ (LEVEL_COUNT**2, LEVEL_COUNT, 1)
    return np.array([colorsys.rgb_to_hsv(*color) for color in grid]).T[:, index]


def _to_rgb(h: Floats, s: Floats, v: Floats) -> Floats:
    sector = (6 * h[..., None] + (5, 3, 1)) % 6
    return v[..., None] * (1 - s[..., None] * np.minimum(sector, 4 - sector).clip(0, 1))


def compute_rounding_prob(level: Tensor, integer_level: Tensor) -> Tensor:
    """Return the probability that `level` rounds to `integer_level`: 0.8 for 3.8 and 4."""
    return (1 - (level - integer_level).abs()).clamp(min=0)


def decode_color(color: Tensor) -> Tensor:  # (...) -> (..., 3)
    """Return the red, green and blue levels of each color index."""
    return torch.stack(
        [color // LEVEL_COUNT**2, color // LEVEL_COUNT % LEVEL_COUNT, color % LEVEL_COUNT], dim=-1
    )


def encode_color(levels: Tensor) -> Tensor:  # (..., 3) -> (...)
    """Return the color index of each triple of levels."""
    red, green, blue = levels.long().unbind(-1)
    return (red * LEVEL_COUNT + green) * LEVEL_COUNT + blue


def compute_answer_prob(
    answers: Tensor,  # (..., ops, 3) unrounded levels
    color: Tensor,  # (...)
) -> Tensor:  # (..., ops)
    """Return the probability that each op's answer rounds to `color`."""
    return compute_rounding_prob(answers, decode_color(color)[..., None, :]).prod(-1)


def compute_answer_mixture(
    answers: Tensor,  # (..., ops, 3) unrounded levels
    weights: Tensor,  # (..., ops)
) -> Tensor:  # (..., 216)
    """Return the sum of the ops' distributions over colors, weighted by `weights`."""
    integer_levels = torch.arange(LEVEL_COUNT, device=answers.device)
    level_probs = compute_rounding_prob(answers[..., None], integer_levels)
    red, green, blue = level_probs.unbind(-2)  # (..., ops, 6) each
    green_blue = (green[..., :, None] * blue[..., None, :]).flatten(-2)
    return ((weights[..., None] * red).mT @ green_blue).flatten(-2)
