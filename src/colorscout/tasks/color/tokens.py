"""Lines as tokens and as text: `a ? b = y ,` for each example, then `a ? b = y ⏎`."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from colorscout.config.color_task import OPS, PAIR_TOKENS, TaskSpec, parse_role, require_color_task
from colorscout.config.model import DEFAULT_VOCABULARY
from colorscout.errors import UserError
from colorscout.model.line_data import ForwardInput
from colorscout.tasks.color.colors import COLOR_COUNT, COLOR_NAMES, parse_color
from colorscout.tasks.interface import ContentMetadata, ContextSet

TOKEN_NAMES = (*COLOR_NAMES, "?", "=", ",", "⏎", "<pad>")
HIDDEN_OP, EQUALS, COMMA, NEWLINE, PAD = range(COLOR_COUNT, len(TOKEN_NAMES))
VOCABULARY = DEFAULT_VOCABULARY  # padded

AT_EQUALS = slice(3, None, PAIR_TOKENS)  # the positions of a line whose next token is an answer
BARE_PAIR = (0, 2, 3, 4)  # the positions of a, b, `=` and y
AT_BARE_EQUALS = slice(2, None, len(BARE_PAIR))


@dataclass(frozen=True)
class Lines(ContextSet):
    """The visible part of contexts: color indices, (n, k + 1) each, with the query last."""

    a: Tensor
    b: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.a)

    @property
    def length(self) -> int:
        return PAIR_TOKENS * self.a.shape[1]

    @property
    def vocabulary(self) -> int:
        return VOCABULARY

    @property
    def answer_positions(self) -> slice:
        return slice(-1, None)

    @property
    def answer_shape(self) -> tuple[int, ...]:
        return len(self), COLOR_COUNT

    def to_prompts(self) -> Tensor:  # (n, 6k + 4): each line up to its query's `=`
        return tokenize_lines(self)[:, :-2]

    def create_forward_input(self, tokens: Tensor) -> ForwardInput:
        return ForwardInput(tokens, OPS, LineMetadata(self, tokens), indices=self.indices)

    def to_answers(self, logits: Tensor) -> Tensor:
        return logits[:, 0].double().softmax(-1)[:, :COLOR_COUNT].cpu()

    def get_role_mask(self, role: str, position: Tensor) -> Tensor:
        return has_role(role, position, self.a.shape[1] - 1)


class LineMetadata(ContentMetadata):
    """What a hook may know of lines that have neither a task nor a true op."""

    def __init__(self, lines: Lines, tokens: Tensor) -> None:
        super().__init__(lines.to_prompts(), tokens)
        self.lines = lines

    @property
    def op(self) -> Tensor:
        raise UserError("x.op needs contexts with their true ops, and these are only lines")

    @property
    def posterior(self) -> Tensor:
        raise UserError("x.posterior needs contexts with their task, and these are only lines")

    def get_role_mask(self, role: str) -> Tensor:
        """Return whether each token has `role`."""
        position = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return self.lines.get_role_mask(role, position.expand_as(self.tokens))


def has_role(role: str, position: Tensor, examples: Tensor | int) -> Tensor:
    """Return whether each `position` of a line with this many examples has `role`; −1 has none."""
    offset, prefix = parse_role(role)
    mask = position % PAIR_TOKENS == offset
    return mask & ((position // PAIR_TOKENS == examples) == (prefix == "query")) if prefix else mask


def positions(task: TaskSpec, role: str) -> list[int]:
    """Return the positions of `role` in a prompt of `task`, which ends at the query's `=`."""
    all_positions = torch.arange(PAIR_TOKENS * require_color_task(task).examples + 4)
    return all_positions[has_role(role, all_positions, task.examples)].tolist()


def list_bare_positions(length: int) -> Tensor:
    """Return the positions in a line of `length` tokens that are neither `?` nor `,`."""
    return torch.tensor(
        [position for position in range(length) if position % PAIR_TOKENS in BARE_PAIR]
    )


def tokenize_lines(lines: Lines) -> Tensor:  # (n, 6k + 6)
    """Return the tokens of whole lines, including the query's answer."""
    a, b, y = lines.a, lines.b, lines.y
    is_query = torch.arange(a.shape[1], device=a.device) == a.shape[1] - 1
    end = torch.where(is_query, NEWLINE, COMMA).expand_as(a)
    pair = [a, torch.full_like(a, HIDDEN_OP), b, torch.full_like(a, EQUALS), y, end]
    return torch.stack(pair, dim=-1).flatten(1)


def parse_line(text: str) -> Lines:
    """Return one context from its `text`. An omitted answer to the query reads as c000."""
    pairs = text.strip().removesuffix("⏎").split(",")
    colors = []
    for number, pair in enumerate(pairs, start=1):
        is_query = number == len(pairs)
        normalized = " ".join(re.findall(r"[?=]|[^\s?=]+", pair))
        match = re.fullmatch(r"([^ ?=]+) \? ([^ ?=]+)(?: =(?: ([^ ?=]+))?)?", normalized)
        if not match or not (match[3] or is_query):
            part, form = ("the query", "") if is_query else (f"example {number}", " cf9c")
            raise UserError(
                f"{part} is {pair.strip()!r}; it should read like 'cf60 ? c39c ={form}'"
            )
        colors.append([parse_color(name or COLOR_NAMES[0]) for name in match.groups()])
    return Lines(*torch.tensor([colors]).unbind(-1))
