"""Batches. A batch has a fixed shape, and is a pure function of the step.

Even the fixed corpus is never stored: its line number i is drawn anew whenever a batch needs it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.config.color_task import CROP_LENGTH, PAIR_TOKENS
from colorscout.config.recipe import Recipe
from colorscout.model.kernels.attention import KeyStart
from colorscout.model.kernels.tuned import ALL_POSITIONS, PositionSelection
from colorscout.tasks.color.bayes import compute_token_posterior
from colorscout.tasks.color.grammar import Grammar, count_random_values
from colorscout.tasks.color.targets import (
    compute_exact_targets,
    compute_predictive_targets,
    compute_token_probs,
    pad_to_vocabulary,
)
from colorscout.tasks.color.tokens import (
    AT_BARE_EQUALS,
    AT_EQUALS,
    EQUALS,
    PAD,
    Lines,
    has_role,
    list_bare_positions,
    tokenize_lines,
)
from colorscout.tasks.interface import Batch, Batches
from colorscout.tasks.streams import (
    Stream,
    create_stream_keys,
    generate_bits,
    hash_tokens,
    to_integers,
    to_uniform,
)

PADDING_PERIOD = 10
MAX_PADDING = 31
TRAIN_FRACTION = 0.9  # of a corpus; the rest gives the validation loss
TARGET_FUNCTIONS = {"exact": compute_exact_targets, "predictive": compute_predictive_targets}


class TokenMetadata(NamedTuple):
    """What a loss or a hook may know of each token. Each is (batch, time, …)."""

    op: Tensor
    posterior: Tensor
    random: Tensor
    fixed_random: Tensor
    position: Tensor  # in its line; −1 for padding
    examples: Tensor  # its line's k

    def get_role_mask(self, role: str) -> Tensor:
        """Return whether each token has `role`."""
        return has_role(role, self.position, self.examples)


class ColorBatches(Batches):
    """Draws each batch on the device. With `is_validation`, its lines are never trained on."""

    scheduled_names = ("replacement", "op_weights")

    def __init__(self, spec: Recipe, device: torch.device, is_validation: bool = False) -> None:
        self.device = device
        row_groups = torch.arange(spec.batch, device=device).tensor_split(len(spec.examples))
        self.samplers = [
            LineSampler(spec, examples, rows, is_validation)
            for examples, rows in zip(spec.examples, row_groups, strict=True)
        ]
        length, is_cropped = self.samplers[-1].line_length, spec.rows == "crops"
        at = AT_EQUALS if spec.loss == "answers" and not is_cropped else ALL_POSITIONS
        key_start = _compute_key_start(length) if is_cropped and spec.shape.newline_mask else None
        self.selections = {False: PositionSelection(at, key_start=key_start)}
        if spec.bare_until:
            position_ids = list_bare_positions(length - 2).to(device)
            self.selections[True] = PositionSelection(AT_BARE_EQUALS, position_ids)

    def draw_batch(self, step: Tensor, **scheduled: Tensor) -> Batch:
        parts = [sampler.draw_rows(step, scheduled) for sampler in self.samplers]
        if len(parts) == 1:
            return parts[0]
        tokens = _pad_and_concatenate([part.tokens for part in parts], PAD)
        targets = _pad_and_concatenate([part.targets for part in parts], 0)
        loss_mask = _pad_and_concatenate([part.loss_mask for part in parts], False)
        if parts[0].metadata is None:
            return Batch(tokens, targets, loss_mask)
        columns = zip(*(part.metadata for part in parts), strict=True)
        metadata = TokenMetadata(*(_pad_and_concatenate(list(column), 0) for column in columns))
        return Batch(tokens, targets, loss_mask, _mask_padding(metadata, tokens))


class LineSampler:
    """Draws those rows of each batch whose lines have `examples` examples."""

    def __init__(self, spec: Recipe, examples: int, rows: Tensor, is_validation: bool) -> None:
        device, task = rows.device, spec.color_task.model_copy(update={"examples": examples})
        self.from_corpus, self.cropped = spec.data == "corpus", spec.rows == "crops"
        self.answers_only, self.targets = spec.loss == "answers", spec.targets
        self.grammar, self.examples = Grammar.from_task(task, device, torch.float32), examples
        self.op_indices = torch.tensor(task.op_indices, device=device)
        self.all_ops = len(task.all_ops) if spec.needs_line_data else None

        self.line_length = PAIR_TOKENS * (examples + 1)
        max_lines_per_row = (
            1 + math.ceil(CROP_LENGTH / (PAIR_TOKENS * (spec.examples[0] + 1)))
            if self.cropped
            else 1
        )
        lines_per_row = 1 + math.ceil(CROP_LENGTH / self.line_length) if self.cropped else 1
        self.slots = rows[:, None] * max_lines_per_row + torch.arange(lines_per_row, device=device)
        split = int(TRAIN_FRACTION * spec.corpus_lines)
        self.first_line, self.end_line = (split, spec.corpus_lines) if is_validation else (0, split)
        self.starts = self.end_line - self.first_line - (lines_per_row - 1)

        seed = 0 if is_validation else spec.seeds.data
        fresh_stream = Stream.VALIDATION_LOSS if is_validation else Stream.TRAINING
        source = (Stream.CORPUS, 0) if self.from_corpus else (fresh_stream, seed)
        self.line_keys = create_stream_keys(*source, count_random_values(task)).to(device)
        self.row_keys = create_stream_keys(Stream.CROPS, seed, 4).to(device)
        self.shuffled = spec.shuffle_colors
        self.color_keys = create_stream_keys(Stream.SHUFFLING, seed, self.line_length // 2).to(
            device
        )
        self.number_keys = create_stream_keys(Stream.LINE_NUMBERS, seed, 1).to(device)

    def draw_rows(self, step: Tensor, changes: dict[str, Tensor]) -> Batch:
        """Return its rows of the batch of `step`, with the schedule's `changes` to the grammar."""
        grammar = self.grammar._replace(**changes)
        row_bits = generate_bits(self.row_keys, step, self.slots[:, :1])
        start, offset, is_padded, padding = row_bits.unbind(-1)
        if self.from_corpus:
            line_numbers = self.first_line + to_integers(start, self.starts) + self.slots[0]
            bits = generate_bits(self.line_keys, 0, line_numbers)
        else:
            bits = generate_bits(self.line_keys, step, self.slots)
        lines, source = grammar.generate_lines(bits.flatten(0, 1))
        if self.shuffled:
            order = generate_bits(self.color_keys, step, self.slots.flatten()).argsort(stable=True)
            lines = Lines(*torch.cat([lines.a, lines.b, lines.y], 1).gather(1, order).chunk(3, 1))

        tokens, compute_targets = tokenize_lines(lines), TARGET_FUNCTIONS.get(self.targets)
        metadata = (
            self._compute_metadata(step, grammar, lines, source[:, -1], tokens)
            if self.all_ops
            else []
        )
        if self.answers_only and not self.cropped:
            answers = (
                pad_to_vocabulary(compute_targets(grammar, lines)) if compute_targets else lines.y
            )
            sliced_metadata = TokenMetadata(*(x[:, :-2] for x in metadata)) if metadata else None
            return Batch(
                tokens[:, :-2], answers, torch.ones_like(lines.y, dtype=torch.bool), sliced_metadata
            )

        targets = (
            compute_token_probs(tokens, compute_targets(grammar, lines))
            if compute_targets
            else tokens
        )
        if self.cropped:
            time = torch.arange(CROP_LENGTH + 1, device=tokens.device)
            first_line = (
                torch.arange(len(self.slots), device=tokens.device)[:, None] * self.slots.shape[1]
            )
            window = first_line * self.line_length + to_integers(offset, self.line_length) + time
            tokens, targets, *metadata = (
                x.flatten(0, 1)[window] for x in (tokens, targets, *metadata)
            )
            prefix = time <= to_integers(padding, MAX_PADDING)
            tokens = torch.where(
                prefix & (to_integers(is_padded, PADDING_PERIOD) == 0), PAD, tokens
            )
        loss_mask = tokens[:, :-1] == EQUALS if self.answers_only else tokens[:, 1:] != PAD
        sliced_metadata = (
            _mask_padding(TokenMetadata(*(x[:, :-1] for x in metadata)), tokens[:, :-1])
            if metadata
            else None
        )
        return Batch(tokens[:, :-1], targets[:, 1:], loss_mask, sliced_metadata)

    def _compute_metadata(
        self, step: Tensor, grammar: Grammar, lines: Lines, op: Tensor, tokens: Tensor
    ) -> list[Tensor]:
        beliefs = compute_token_posterior(grammar, lines)
        is_op = self.op_indices[:, None] == torch.arange(self.all_ops or 0, device=op.device)
        number = to_uniform(generate_bits(self.number_keys, step, self.slots.flatten()))
        position = torch.arange(self.line_length, device=op.device)
        return [
            self.op_indices[op][:, None].expand_as(tokens),
            (beliefs[..., None] * is_op).sum(2),
            number.expand_as(tokens),
            hash_tokens(tokens[:, :-2]).expand_as(tokens),
            position.expand_as(tokens),
            torch.full_like(tokens, self.examples),
        ]

    def iter_corpus(self) -> Iterator[tuple[Lines, Tensor]]:
        """Yield the corpus's lines in chunks, with the sources of their answers."""
        size = 1 + 2**17 // len(self.line_keys)
        for start in range(self.first_line, self.end_line, size):
            numbers = torch.arange(start, min(start + size, self.end_line))
            yield self.grammar.generate_lines(generate_bits(self.line_keys, 0, numbers))


def _compute_key_start(line_length: int) -> KeyStart:
    """Return each position's first visible key: within a line, unless padding hides its start."""
    return tuple(
        0 if time < MAX_PADDING + line_length else time + 1 - line_length
        for time in range(CROP_LENGTH)
    )


def _pad_and_concatenate(parts: list[Tensor], padding: float) -> Tensor:
    """Concatenate the rows of `parts`, each padded to the length of the last."""
    length = parts[-1].shape[1]
    return torch.cat(
        [F.pad(x, (0, 0) * (x.ndim - 2) + (0, length - x.shape[1]), value=padding) for x in parts]
    )


def _mask_padding(metadata: TokenMetadata, tokens: Tensor) -> TokenMetadata:
    """Give padding tokens no role, no op, and random numbers of 1."""
    is_real = tokens != PAD
    return TokenMetadata(
        metadata.op.where(is_real, -1),
        metadata.posterior,
        metadata.random.where(is_real, 1),
        metadata.fixed_random.where(is_real, 1),
        metadata.position.where(is_real, -1),
        metadata.examples,
    )
