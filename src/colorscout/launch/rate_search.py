"""The LR finder's search over rates and probe lengths, and the suggestion that follows from it.

Rates lie on one fixed grid, so the answer does not depend on the range that was searched. The
constants were fitted to real sweeps, none of which is in the scout `lr-check`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from colorscout.config.lr_finder import FinderSpec

RATES_PER_DECADE = 4  # grid index n is the rate 10 ** (n / 4)
FIRST_INDEX = -8  # the rate 0.01
# A probe's gain is the share that it removes of the KL of a predictor that ignores the context.
MIN_GAIN = 0.1  # below this, the differences between rates are noise
SUFFICIENT_GAIN = 0.35  # below this, probes favor rates that leave the first plateau early
NEAR_BEST = 0.9  # of the best gain
LENGTH_EXPONENT = 0.4  # the best rate falls as steps ** -0.4
MIN_RANGE_FACTOR = 2.4  # the usable range reaches at least this far each way

type Gains = dict[int, float]  # by grid index; -inf where a probe diverged


class Search(NamedTuple):
    steps: int  # of each probe
    gains: Gains
    coarse_indices: set[int]  # those that were probed before refining


class Suggestion(NamedTuple):
    suggestion: float | None = None
    low: float | None = None
    high: float | None = None
    problem: str | None = None  # why there is no suggestion


def to_rate(index: float) -> float:
    """Return the learning rate at a grid `index`."""
    return 10 ** (index / RATES_PER_DECADE)


def search_rates(
    probe: Callable[[int, float], float], finder: FinderSpec, run_steps: int
) -> Search:
    """Search with `probe(steps, rate) -> gain`, doubling `steps` until the gain is sufficient."""
    search = None
    for steps in finder.list_probe_lengths(run_steps):
        is_informative = search is not None and max(search.gains.values()) >= MIN_GAIN
        start = _find_best(search.gains) if search and is_informative else None
        search = Search(steps, *_search_one_length(partial(probe, steps), finder, start))
        if not -math.inf < max(search.gains.values()) < SUFFICIENT_GAIN:
            break
    assert search
    return search


def suggest_rate(search: Search, finder: FinderSpec, run_steps: int) -> Suggestion:
    """Return the middle of the near-best rates, scaled from the probes' length to the run's."""
    gains, (first, last) = search.gains, _get_index_range(finder)
    if (best_gain := max(gains.values())) == -math.inf:
        return Suggestion(problem="even the lowest rate diverged; lower the minimum")
    if best_gain < MIN_GAIN:
        return Suggestion(
            problem=f"no probe of {search.steps:,} steps learned enough to compare rates; try "
            "more steps or other rates"
        )
    low, high = (_find_crossing(gains, direction) for direction in (-1, 1))
    if low == first:
        return Suggestion(problem="the lowest rate is already near the best; lower the minimum")
    if high == last:
        return Suggestion(problem="the highest rate is still near the best; raise the maximum")
    rate = to_rate((low + high) / 2) * (search.steps / run_steps) ** LENGTH_EXPONENT
    factor = max(to_rate((high - low) / 2), MIN_RANGE_FACTOR)
    rate, low, high = (float(f"{x:.3g}") for x in (rate, rate / factor, rate * factor))
    return Suggestion(rate, low, high)


def _search_one_length(
    probe: Callable[[float], float], finder: FinderSpec, start: int | None
) -> tuple[Gains, set[int]]:
    """Probe `start`, or decades outward until the gain falls. Then find the near-best rates."""
    (first, last), gains = _get_index_range(finder), dict[int, float]()

    def measure_gain(index: int) -> None:
        gain = probe(to_rate(index))
        gains[index] = gain if math.isfinite(gain) else -math.inf

    decades = [n for n in range(first, last + 1) if n in (first, last) or n % RATES_PER_DECADE == 0]
    middle = min(decades, key=lambda index: abs(index - FIRST_INDEX))
    measure_gain(middle if start is None else start)
    for direction in (-1, 1) if start is None else ():
        previous = middle
        for index in [n for n in decades if (n - middle) * direction > 0][::direction]:
            best_gain = max(gains.values())
            is_past_peak = best_gain >= MIN_GAIN and gains[previous] < NEAR_BEST * best_gain
            if is_past_peak or (direction > 0 and gains[previous] == -math.inf):
                break
            previous = index
            measure_gain(previous)
    coarse_indices = set(gains)
    while start is not None or max(gains.values()) > 0:
        candidates = (_find_next_index(gains, direction) for direction in (-1, 1))
        if not (indices := [n for n in candidates if n is not None and first <= n <= last]):
            break
        measure_gain(indices[0])
    return gains, coarse_indices


def _get_index_range(finder: FinderSpec) -> tuple[int, int]:
    low, high = (round(RATES_PER_DECADE * math.log10(x), 2) for x in (finder.min, finder.max))
    return math.ceil(low), math.floor(high)


def _find_best(gains: Gains) -> int:
    return max(sorted(gains), key=gains.__getitem__)


def _find_edge(gains: Gains, direction: int) -> tuple[int, int | None]:
    """Going from the best probe in `direction`, return the last near-best index and the next."""
    inside = _find_best(gains)
    threshold = NEAR_BEST * gains[inside]
    for index in sorted((n for n in gains if (n - inside) * direction > 0), reverse=direction < 0):
        if not gains[index] >= threshold:
            return inside, index
        inside = index
    return inside, None


def _find_next_index(gains: Gains, direction: int) -> int | None:
    """Return an index that narrows the edge or the peak in `direction`, if there is one."""
    inside, outside = _find_edge(gains, direction)
    if outside is not None and abs(outside - inside) > 1:
        return (inside + outside) // 2
    candidates = inside + direction, _find_best(gains) + direction
    return next((index for index in reversed(candidates) if index not in gains), None)


def _find_crossing(gains: Gains, direction: int) -> float:
    """Return the fractional index at which the gain falls to `NEAR_BEST` of the best."""
    inside, outside = _find_edge(gains, direction)
    if outside is None:
        return inside
    excess = gains[inside] - NEAR_BEST * max(gains.values())
    return inside + (outside - inside) * excess / (gains[inside] - gains[outside])
