"""Where a predictor's mass goes when it leaves the support, on confident contexts."""

from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from colorscout.tasks.color.analysis.measurement import (
    Measurement,
    ScoredChunk,
    ScoredContexts,
    compute_group_means,
)
from colorscout.tasks.color.colors import COLOR_COUNT, LEVEL_COUNT
from colorscout.tasks.color.ops import compute_rounding_prob, decode_color
from colorscout.tasks.color.thresholds import DISTANCES

MIN_SUPPORT_PROB = 0.02  # the least that the Bayes predictive gives to a color of the support
MAX_SUPPORT_SIZE = 8  # of a confident context: the true op's roundings


@Measurement
def leak_by_op(scored: ScoredContexts) -> pd.DataFrame:
    """Return the mass off the support: on `other_ops`' answers, and on colors `no_op` gives.

    `even_spread` is what other ops' answers would get if that mass were spread evenly.
    """

    def split_mass(chunk: ScoredChunk) -> dict[str, Tensor]:
        is_off_support = chunk.bayes < MIN_SUPPORT_PROB
        others = is_off_support & _compute_op_support(scored, chunk).any(1)
        mass = (chunk.predicted * is_off_support).sum(-1)
        return {
            "off_support": mass,
            "other_ops": (chunk.predicted * others).sum(-1),
            "no_op": (chunk.predicted * (is_off_support & ~others)).sum(-1),
            "even_spread": mass * others.sum(-1) / is_off_support.sum(-1),
        }

    columns = ["off_support", "other_ops", "no_op", "even_spread"]
    return compute_group_means(scored.add_columns(scored.confident, split_mass), "op", columns)


@Measurement
def leak_by_distance(scored: ScoredContexts) -> pd.DataFrame:
    """Return the mean `mass` of an off-support color, by its grid distance to the support.

    `pairs` counts the (context, color) pairs of a bin: anywhere, or inside the operand box.
    """
    levels = decode_color(torch.arange(COLOR_COUNT))
    squared = (levels[:, None] - levels).square().sum(-1)
    bin_of = torch.bucketize(squared, torch.tensor(list(DISTANCES.values()))).to(torch.uint8)
    index = pd.MultiIndex.from_product(
        [["anywhere", "operand box"], ["other ops", "no op"], list(DISTANCES)],
        names=["region", "kind", "distance"],
    )
    pairs, mass = torch.zeros(2, 2, len(index) // 2, dtype=torch.float64)
    for chunk in scored.iter_chunks(scored.confident):
        probs, top_colors = chunk.bayes.topk(MAX_SUPPORT_SIZE)
        support = top_colors.where(probs >= MIN_SUPPORT_PROB, top_colors[:, :1])
        cell = bin_of[support].amin(1) + len(DISTANCES) * ~_compute_op_support(scored, chunk).any(1)
        a, b = (levels[operand[:, -1:]] for operand in (chunk.contexts.a, chunk.contexts.b))
        in_box = ((levels >= a.minimum(b)) & (levels <= a.maximum(b))).all(-1)
        is_off_support = chunk.bayes < MIN_SUPPORT_PROB
        for region, mask in enumerate([is_off_support, is_off_support & in_box]):
            pairs[region] += cell[mask].bincount(minlength=pairs.shape[1])
            mass[region] += cell[mask].bincount(chunk.predicted[mask], minlength=pairs.shape[1])
    columns = {"pairs": pairs.long(), "mass": mass / pairs}
    table = pd.DataFrame({name: x.flatten().numpy() for name, x in columns.items()}, index)
    return table[table["pairs"] > 0].reset_index()


@Measurement
def op_confusion(scored: ScoredContexts) -> pd.DataFrame:
    """Return the mass on the colors that the op `onto` can give and the true `op` cannot.

    Where the two are the same op, it is the mass on that op's colors. Rows are not normalised.
    """

    def compute_masses(chunk: ScoredChunk) -> Tensor:
        gives = _compute_op_support(scored, chunk)
        is_true = chunk.contexts.op[:, None] == torch.tensor(scored.contexts.task.op_indices)
        mask = gives & (is_true[..., None] | ~gives[is_true][:, None])
        return (chunk.predicted[:, None] * mask).sum(-1)

    return _group_by_op_pair(scored, compute_masses, "mass")


@Measurement
def op_overlap(scored: ScoredContexts) -> pd.DataFrame:
    """Return the Bayes predictive's mass on all the colors that the op `onto` can give."""
    return _group_by_op_pair(
        scored,
        lambda chunk: (chunk.bayes[:, None] * _compute_op_support(scored, chunk)).sum(-1),
        "overlap",
    )


def _compute_op_support(scored: ScoredContexts, chunk: ScoredChunk) -> Tensor:  # (n, ops, 216)
    """Return whether each op of the task can answer the query with each color."""
    answers = scored.grammar.answers[chunk.contexts.a[:, -1], chunk.contexts.b[:, -1]]
    is_possible = compute_rounding_prob(answers[..., None], torch.arange(LEVEL_COUNT)) > 0
    red, green, blue = is_possible.unbind(-2)  # (n, ops, 6) each
    green_blue = (green[..., None] & blue[..., None, :]).flatten(-2)
    return (red[..., None] & green_blue[..., None, :]).flatten(-2)


def _group_by_op_pair(
    scored: ScoredContexts, compute_values: Callable[[ScoredChunk], Tensor], name: str
) -> pd.DataFrame:
    """Return a row for each true `op` and op `onto`, with the mean of the (n, ops) values."""
    ops = list(scored.contexts.task.ops)
    rows = scored.add_columns(
        scored.confident, lambda chunk: dict(zip(ops, compute_values(chunk).T, strict=True))
    )
    means = compute_group_means(rows, "op", ops)
    return pd.DataFrame(
        {
            "op": means["op"].array.repeat(len(ops)),
            "onto": pd.array(ops * len(means), dtype="str"),
            "contexts": means["contexts"].array.repeat(len(ops)),
            name: means[ops].to_numpy().ravel(),
        }
    )
