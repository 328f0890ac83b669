"""A task as tensors, and the lines that it generates from random bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from colorscout.config.color_task import TaskSpec, require_color_task
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.ops import build_answer_table, compute_rounding_prob, encode_color
from colorscout.tasks.color.tokens import Lines
from colorscout.tasks.streams import to_integers, to_uniform

UNIFORM_SOURCE = -1


# a, b, the uniform color, the kind of noise, the other op, and three roundings.
RANDOM_VALUES_PER_PAIR = 8


class Grammar(NamedTuple):
    """A task as tensors on one device. Here an op's index is among the task's ops."""

    answers: Tensor  # (216, 216, ops, 3) unrounded levels
    uniform_noise: Tensor  # () κ
    replacement: Tensor  # () ρ, which training may schedule
    op_weights: Tensor  # (ops,) the prior, unnormalised, which training may schedule

    @classmethod
    def from_task(
        cls, task: TaskSpec, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float64
    ) -> Grammar:
        """Return the tensors of `task` on `device`."""
        answers = build_answer_table(require_color_task(task)).to(device, dtype)
        settings = task.uniform_noise, task.replacement, task.prior_weights
        return cls(answers, *map(answers.new_tensor, settings))

    @property
    def op_count(self) -> int:
        return self.answers.shape[2]

    def generate_lines(
        self,
        bits: Tensor,  # (n, lanes(task))
        op: Tensor | None = None,  # (n,); drawn by the weights if not given
        operands: Lines | None = None,  # whose a and b are kept
    ) -> tuple[Lines, Tensor]:
        """Convert random `bits` to lines, and the (n, k + 1) sources of their answers."""
        if op is None:
            edges = self.op_weights.cumsum(0)
            op = (to_uniform(bits[:, :1]) >= edges[:-1] / edges[-1]).sum(1)
        op = op[:, None]
        bits = bits[:, 1:].unflatten(1, (-1, RANDOM_VALUES_PER_PAIR))  # (n, k + 1, 8)
        a, b, uniform_color = (to_integers(bits[..., lane], COLOR_COUNT) for lane in range(3))
        if operands is not None:
            a, b = operands.a, operands.b

        is_example = torch.arange(bits.shape[1], device=bits.device) < bits.shape[1] - 1
        noise = to_uniform(bits[..., 3])
        is_uniform = is_example & (noise < self.uniform_noise)
        is_replaced = is_example & (noise < self.uniform_noise + self.replacement)
        other_op = (op + 1 + to_integers(bits[..., 4], self.op_count - 1)) % self.op_count
        source = torch.where(is_replaced, other_op, op)

        levels = self.answers[a, b, source]
        rounds_up = to_uniform(bits[..., 5:]) >= compute_rounding_prob(levels, levels.floor())
        y = torch.where(is_uniform, uniform_color, encode_color(levels.floor() + rounds_up))
        return Lines(a, b, y), torch.where(is_uniform, UNIFORM_SOURCE, source)


def count_random_values(task: TaskSpec) -> int:
    """Return how many random values one context of `task` needs."""
    return 1 + RANDOM_VALUES_PER_PAIR * (task.examples + 1)
