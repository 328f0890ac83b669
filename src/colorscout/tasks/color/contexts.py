"""Contexts: k noisy examples of a hidden op and one clean query, and how they are drawn."""

from dataclasses import dataclass

import torch
from torch import Tensor

from colorscout.config.color_task import (
    TaskSpec,
)
from colorscout.errors import UserError
from colorscout.model.line_data import ForwardInput
from colorscout.tasks.color.bayes import compute_token_posterior
from colorscout.tasks.color.grammar import UNIFORM_SOURCE, Grammar, count_random_values
from colorscout.tasks.color.tokens import LineMetadata, Lines
from colorscout.tasks.streams import (
    Stream,
    create_stream_keys,
    generate_bits,
    to_integers,
)


@dataclass(frozen=True)
class Contexts(Lines):
    """Lines with their hidden ops. Op indices are those of the task's full list."""

    op: Tensor  # (n,) the true op
    source: Tensor  # (n, k) the op that answered each example, or UNIFORM_SOURCE
    task: TaskSpec

    def create_forward_input(self, tokens: Tensor) -> ForwardInput:
        metadata = ContextMetadata(self, tokens)
        return ForwardInput(tokens, self.task.all_ops, metadata, indices=self.indices)


class ContextMetadata(LineMetadata):
    """What a hook may know of contexts. Each attribute is computed only if it is read."""

    lines: Contexts

    @property
    def op(self) -> Tensor:
        return self.expand_rows(self.lines.op[:, None])

    @property
    def posterior(self) -> Tensor:
        task = self.lines.task
        beliefs = compute_token_posterior(Grammar.from_task(task), self.lines)
        full = torch.zeros(*self.tokens.shape, len(task.all_ops))
        full[..., list(task.op_indices)] = beliefs[:, : self.tokens.shape[1]].float()
        return full.to(self.tokens.device)


def draw_color_contexts(task: TaskSpec, count: int, seed: int, stream: Stream) -> Contexts:
    """Return `count` contexts, whose true ops alternate in proportion to the prior."""
    task.check_context_count(count)
    grammar = Grammar.from_task(task)
    keys = create_stream_keys(stream, seed, count_random_values(task))
    op = _allocate_ops(task, count)
    parts = []
    for rows in torch.arange(count).split(1 + 2**17 // len(keys)):
        lines, source = grammar.generate_lines(generate_bits(keys, 0, rows), op[rows])
        parts.append((lines.a, lines.b, lines.y, source[:, :-1]))
    a, b, y, source = map(torch.cat, zip(*parts, strict=True))
    full_index = torch.tensor([*task.op_indices, UNIFORM_SOURCE])
    return Contexts(a, b, y, full_index[op], full_index[source], task)


def draw_counterfactual_lines(contexts: Contexts, seed: int) -> Contexts:
    """Return contexts with the same operands, whose answers follow another op of the task."""
    task, grammar = contexts.task, Grammar.from_task(contexts.task)
    if grammar.op_count < 2:
        raise UserError("a counterfactual needs another op, and the task has only one")
    keys = create_stream_keys(Stream.COUNTERFACTUALS, seed, count_random_values(task))
    bits = generate_bits(keys, 0, torch.arange(len(contexts)))
    full_index = torch.tensor([*task.op_indices, UNIFORM_SOURCE])
    offset = 1 + to_integers(bits[:, 0], grammar.op_count - 1)
    op = (torch.searchsorted(full_index[:-1], contexts.op) + offset) % grammar.op_count
    lines, source = grammar.generate_lines(bits, op, contexts)
    return Contexts(lines.a, lines.b, lines.y, full_index[op], full_index[source[:, :-1]], task)


def _allocate_ops(task: TaskSpec, count: int) -> Tensor:  # (count,)
    """Return each context's op, in an order in which every prefix follows the prior."""
    if not (prior := task.normalized_prior):
        return torch.arange(count) % len(task.ops)
    # An op's n-th context is due at (n + 1/2) / its probability, as in Sainte-Laguë's method.
    due_times = [
        (torch.arange(int(probability * (count + len(prior))) + 1).double() + 0.5) / probability
        for probability in prior
    ]
    ops = torch.arange(len(prior)).repeat_interleave(torch.tensor(list(map(len, due_times))))
    return ops[torch.cat(due_times).argsort(stable=True)[:count]]
