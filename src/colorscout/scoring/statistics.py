"""Statistics of differences: over clustered rows, over flipped outcomes, and over seeds."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from scipy import stats

from colorscout.config.dopesheet import Floats
from colorscout.scoring.types import Estimate

RESAMPLE_COUNT, RESAMPLES_PER_CHUNK = 20_000, 1000
CACHED_VALUE_COUNT = 2**15  # drawn at once, to stay in the CPU's cache
TAILS = (0.025, 0.975)
MIN_RELIABLE_CLUSTERS = 30
TIE_TOLERANCE = 1e-12
POWER, MAX_SEEDS = 0.8, 1000


def create_estimate(
    difference: float, low: float = math.nan, high: float = math.nan, note: str | None = None
) -> Estimate:
    """Return an `Estimate` of Python floats."""
    return {"difference": float(difference), "low": float(low), "high": float(high), "note": note}


def run_cluster_bootstrap(
    differences: Floats,  # (rows, measures)
    clusters: NDArray[np.int64],  # (rows,) any numbers
    groups: NDArray[np.bool_],  # (rows, groups): which rows each mean is over
    resample_count: int = RESAMPLE_COUNT,
) -> list[list[Estimate]]:  # [group][measure]
    """Return each mean, with a 95% percentile interval from resampling whole clusters."""
    names, cluster = np.unique(clusters, return_inverse=True)
    with np.errstate(invalid="ignore"):
        means = [differences[rows].sum(0) / np.float64(rows.sum()) for rows in groups.T]
        # Centered, so that float32 is precise enough; and a column of ones counts the rows.
        residuals = [
            np.column_stack(
                [np.nan_to_num(differences[rows] - mean, posinf=0, neginf=0), rows[rows]]
            )
            for rows, mean in zip(groups.T, means, strict=True)
        ]
    totals = np.array(
        [
            [np.bincount(cluster[rows], column, len(names)) for column in group_residuals.T]
            for rows, group_residuals in zip(groups.T, residuals, strict=True)
        ]
    )  # (groups, measures + 1, clusters)
    sums = resample_sums(totals, resample_count)

    def compute_interval(group: int, measure: int) -> Estimate:
        mean, count = means[group][measure], np.count_nonzero(totals[group, -1])
        if count < 2:
            return create_estimate(mean, note="an interval needs two clusters or more")
        if not np.isfinite(mean):
            return create_estimate(mean, note="a KL is infinite")
        if np.abs(residuals[group][:, measure]).max() < TIE_TOLERANCE:
            return create_estimate(mean, mean, mean, "every context differs by the same amount")
        resampled = sums[group, :, sums[group, -1] > 0]  # (non-empty draws, measures + 1)
        low, high = mean + np.quantile(resampled[:, measure] / resampled[:, -1], TAILS)
        warning = f"with only {count} clusters, the interval is rough"
        return create_estimate(mean, low, high, warning if count < MIN_RELIABLE_CLUSTERS else None)

    return [
        [compute_interval(g, m) for m in range(differences.shape[1])]
        for g in range(groups.shape[1])
    ]


def resample_sums(totals: Floats, resample_count: int) -> Floats:  # (..., clusters) -> (..., draws)
    """Return sums of `totals` over clusters drawn with replacement, from a fixed seed."""
    *shape, count = totals.shape
    rng, sums = np.random.Generator(np.random.SFC64(0)), np.zeros((*shape, resample_count))
    table = totals.reshape(math.prod(shape), count).astype(np.float32)
    multiplicities = np.empty((RESAMPLES_PER_CHUNK, count), np.float32)
    for start in range(0, resample_count if count else 0, RESAMPLES_PER_CHUNK):
        block = multiplicities[: resample_count - start]
        for rows in np.array_split(block, min(len(block), 1 + block.size // CACHED_VALUE_COUNT)):
            draws = rng.integers(count, size=rows.shape)
            draws += count * np.arange(len(rows))[:, None]  # so that each row has its own bins
            rows[:] = np.bincount(draws.ravel(), minlength=rows.size).reshape(rows.shape)
        sums[..., start : start + len(block)] = (table @ block.T).reshape(*shape, -1)
    return sums


def compute_mcnemar_p(only_first: int, only_second: int) -> float:
    """Return the exact two-sided p-value, given the two counts of discordant pairs."""
    discordant_count = only_first + only_second
    return float(stats.binomtest(only_first, discordant_count).pvalue) if discordant_count else 1.0


def estimate_paired_difference(differences: Sequence[float] | Floats) -> Estimate:
    """Return the mean of `differences`, with a 95% t interval."""
    mean = float(np.mean(differences))
    return _handle_degenerate_samples(mean, [differences]) or create_estimate(
        mean, *stats.ttest_1samp(differences, 0).confidence_interval()
    )


def estimate_welch_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the mean of `second` minus that of `first`, with Welch's 95% interval."""
    mean = float(np.mean(second) - np.mean(first))
    return _handle_degenerate_samples(mean, [first, second]) or create_estimate(
        mean, *stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    )


def count_seeds_needed(difference: float, deviation: float) -> int | None:
    """Return the seeds an arm needs for a t test to detect `difference` with power `POWER`.

    `deviation` is that of one seed's difference. The result is None above `MAX_SEEDS`.
    """
    seeds = np.arange(2, MAX_SEEDS + 1)
    quantile_sum = stats.t.ppf(TAILS[1], seeds - 1) + stats.t.ppf(POWER, seeds - 1)
    sufficient = seeds[quantile_sum * deviation <= abs(difference) * np.sqrt(seeds)]
    return int(sufficient[0]) if len(sufficient) and abs(difference) > TIE_TOLERANCE else None


def _handle_degenerate_samples(
    difference: float, samples: Sequence[Sequence[float] | Floats]
) -> Estimate | None:
    if min(map(len, samples)) < 2:
        return create_estimate(difference, note="one seed gives no interval")
    if not math.isfinite(difference):
        return create_estimate(difference, note="a KL is infinite")
    if max(map(np.ptp, samples)) < TIE_TOLERANCE:
        return create_estimate(
            difference, difference, difference, "every seed differs by the same amount"
        )
    return None


def get_verdict(estimate: Estimate) -> str:
    """Return whether the second side is higher, lower or not distinguishable."""
    if math.isnan(estimate["low"]):
        return "no interval"
    if estimate["low"] > 0:
        return "higher"
    return "lower" if estimate["high"] < 0 else "not distinguishable"
