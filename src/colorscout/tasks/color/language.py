"""Scores of a model as a language model of whole lines, which is what Proctor affects."""

import math

import torch
from torch import Tensor, nn

from colorscout.config.color_task import PAIR_TOKENS, TaskSpec
from colorscout.model.hooks import call_with_lines
from colorscout.model.interface import get_device, run_forward
from colorscout.scoring.predictors import add_row_indices, enable_inference
from colorscout.scoring.proctor import compute_concentration
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.color.targets import compute_exact_targets, compute_token_probs
from colorscout.tasks.color.tokens import Lines, tokenize_lines
from colorscout.tasks.streams import Stream, create_stream_keys, generate_bits, to_uniform

SCORED_PAIR_COUNT, CHUNK_TOKEN_COUNT = 8800, 3072
GENERATED_LINE_COUNT, MAX_GENERATED_PAIRS = 440, 8


def language_scores(model: nn.Module, task: TaskSpec, lines: Lines) -> dict[str, float]:
    """Return the `penalty` and `bits` a token on the first `lines`, and two rates of loops.

    Each has the true grammar's value beside it, as in `grammar_bits`.
    """
    with enable_inference(model), torch.no_grad():
        return _compute_language_scores(model, task, add_row_indices(lines))


def _compute_language_scores(model: nn.Module, task: TaskSpec, lines: Lines) -> dict[str, float]:
    device, grammar, pairs = get_device(model), Grammar.from_task(task), task.examples + 1
    scored_lines, parts = lines[: SCORED_PAIR_COUNT // pairs], []
    for rows in scored_lines.iter_chunks(CHUNK_TOKEN_COUNT):
        tokens = tokenize_lines(scored_lines[rows])
        logits = _compute_logits(model, tokens[:, :-1].to(device), scored_lines[rows])
        log_probs = logits.cpu().double().log_softmax(-1)
        true_log_probs = (
            compute_token_probs(tokens, compute_exact_targets(grammar, scored_lines[rows]))[:, 1:]
            .double()
            .log()
        )
        parts.append(
            torch.cat(
                [
                    _compute_penalty_and_bits(side, tokens[:, 1:])
                    for side in (log_probs, true_log_probs)
                ],
                1,
            )
        )
    names = ("penalty", "bits", "grammar_penalty", "grammar_bits")
    scores = dict(zip(names, torch.cat(parts).mean(0).tolist(), strict=True))

    pairs = min(pairs, MAX_GENERATED_PAIRS)
    source_lines = lines[:GENERATED_LINE_COUNT]
    prefixes = tokenize_lines(source_lines)[:, :PAIR_TOKENS].to(device)
    for method in ("greedy", "sampled"):
        generated = generate_tokens(
            model, prefixes, PAIR_TOKENS * (pairs - 1) + 3, method == "greedy", source_lines
        )
        scores[f"{method}_loops"] = float(has_repeated_operands(generated).double().mean())
    return scores | {"grammar_loops": 1 - math.prod(1 - n / COLOR_COUNT**2 for n in range(pairs))}


def generate_tokens(
    model: nn.Module, tokens: Tensor, length: int, greedy: bool, lines: Lines | None = None
) -> Tensor:
    """Extend `tokens` to `length`, greedily or by sampling, with no grammar constraint.

    The model's hooks are told of `lines`, from which `tokens` were taken.
    """
    keys, rows = create_stream_keys(Stream.GENERATION, 0, 1), torch.arange(len(tokens))
    for position in range(tokens.shape[1], length):
        logits = _compute_logits(model, tokens, lines)[:, -1]
        if greedy:
            next_token = logits.argmax(-1)
        else:
            uniform_samples = to_uniform(generate_bits(keys, position, rows)).to(tokens.device)
            next_token = (uniform_samples >= logits.double().softmax(-1).cumsum(-1)[:, :-1]).sum(-1)
        tokens = torch.cat([tokens, next_token[:, None]], dim=1)
    return tokens


def has_repeated_operands(tokens: Tensor) -> Tensor:  # (n,)
    """Return whether two pairs of each line have the same tokens at the operands' positions."""
    a, b = tokens[:, 0::PAIR_TOKENS], tokens[:, 2::PAIR_TOKENS]
    same = (a[:, :, None] == a[:, None]) & (b[:, :, None] == b[:, None])
    return same.triu(1).flatten(1).any(1)


def _compute_logits(model: nn.Module, tokens: Tensor, lines: Lines | None) -> Tensor:
    forward_input = None if lines is None else lines.create_forward_input(tokens)
    return call_with_lines(forward_input, run_forward, model, tokens)[0]


def _compute_penalty_and_bits(log_probs: Tensor, targets: Tensor) -> Tensor:  # (n, 2)
    bits = -log_probs.gather(2, targets[..., None]).mean((1, 2)) / math.log(2)
    return torch.stack([compute_concentration(log_probs.exp(), targets), bits], dim=1)
