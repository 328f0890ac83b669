"""Testing a task's predictive against its sampler: it must be causal and calibrated.

The calibration test sorts every (sequence, position, token) into cells, by features of the tokens
before that position. A cell has an observed count O of sampled tokens and a total predicted
probability E. If the predictive is right, exp(λO − (e^λ − 1)E) has a mean of at most 1 for any λ,
however the positions of a sequence depend on each other. So Markov's inequality, with a union
bound over every cell and λ, limits the false alarm rate to `FALSE_ALARM_RATE`.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colorscout.components.component import Component
from colorscout.components.errors import ComponentError
from colorscout.config.dopesheet import Floats
from colorscout.config.sequence_task import check_answer_size
from colorscout.tasks.sequence.instance import TaskInstance
lazy from colorscout.tasks.streams import Stream

FALSE_ALARM_RATE = 1e-7
LAMBDAS = np.outer([-1, 1], 2.0 ** np.arange(-9, 4)).ravel()
SAMPLE_VALUE_COUNT = 2**22  # sequences × length × vocabulary_size, within the next bounds
MIN_SEQUENCES, MAX_SEQUENCES = 128, 2**16
MAX_CUTS, ROWS_PER_CUT = 256, 16
CAUSALITY_TOLERANCE = 1e-5
LOG_ODDS_EDGES = np.arange(-12, 12, 0.5) + 0.01  # offset, so that 0.5 is not on an edge
FREQUENCY_EDGES = np.array([-0.3, -0.1, -0.03, 0.03, 0.1, 0.3])
HASHED_CELL_COUNT = 65_521  # a prime
LAGS = (1, 2, 3, 4, 6, 8)
STREAM = int(Stream.ORACLE_CHECK)


def check_oracle(component: Component) -> None:
    """Raise a `ComponentError` unless the task's predictive is that of its sampler."""
    # Separate instances, so that the predictive cannot use what the sampler has just drawn.
    sampler, oracle = TaskInstance(component), TaskInstance(component)
    value_count = oracle.length * oracle.vocabulary_size
    count = int(np.clip(SAMPLE_VALUE_COUNT // value_count, MIN_SEQUENCES, MAX_SEQUENCES))
    check_answer_size(count, oracle.length, oracle.vocabulary_size)
    tokens = sampler.sample_sequences(count, (STREAM, 0))
    if not all(
        np.array_equal(tokens, t.sample_sequences(count, (STREAM, 0))) for t in (sampler, oracle)
    ):
        raise oracle.create_error(
            "is not deterministic: the same `rng` gave other sequences. Draw only with `rng`, and "
            "seed any generator that __init__ uses"
        )
    predictive = oracle.compute_predictive(tokens)
    _check_causality(oracle, tokens, predictive)
    probabilities = np.take_along_axis(predictive, tokens[..., None], -1)[..., 0]
    if (probabilities == 0).any():
        position = int((probabilities == 0).any(0).argmax())
        raise oracle.create_error(
            f"has a predictive that is not calibrated: at position {position} it gives probability "
            f"0 to the sampled token in {(probabilities[:, position] == 0).mean():.2%} of sequences"
        )
    is_repeated = np.array_equal(tokens, sampler.sample_sequences(count, (STREAM, 1)))
    if is_repeated and np.log(probabilities).sum() < math.log(FALSE_ALARM_RATE):
        raise oracle.create_error("ignores `rng`, so its held-out sequences would be trained on")
    _check_calibration(oracle, tokens, predictive)


def _check_causality(oracle: TaskInstance, tokens: NDArray[np.int64], predictive: Floats) -> None:
    """Replace the tokens from each cut on with another sequence's, and compare the predictives."""
    rng, positions = np.random.default_rng(0), np.arange(oracle.length)
    for cut in np.linspace(0, oracle.length - 1, min(oracle.length, MAX_CUTS)).round().astype(int):
        rows, donors = rng.integers(len(tokens), size=(2, ROWS_PER_CUT))
        spliced = np.where(positions < cut, tokens[rows], tokens[donors])
        # The splice may be an impossible sequence, for which any error or NaN is allowed.
        with suppress(ComponentError), np.errstate(all="ignore"):
            changes = oracle.compute_predictive(spliced, is_checked=False) - predictive[rows]
            errors = np.nan_to_num(abs(changes[:, : cut + 1]), posinf=0).max(axis=(0, 2))
            if errors.max() > CAUSALITY_TOLERANCE:
                break
    else:
        return
    raise oracle.create_error(
        f"has a predictive that is not causal: changing the tokens from position {cut} on moves "
        f"it at position {errors.argmax()} by {errors.max():.2g}. The predictive at position t "
        "must depend only on the tokens before t"
    )


def _check_calibration(oracle: TaskInstance, tokens: NDArray[np.int64], predictive: Floats) -> None:
    is_sampled = tokens[..., None] == np.arange(oracle.vocabulary_size)
    sampled_indices, max_evidence, cell_total = np.flatnonzero(is_sampled), 0.0, 0
    for cells, cell_count in _iter_partitions(tokens, is_sampled, predictive):
        cells = np.ascontiguousarray(np.broadcast_to(cells, predictive.shape))
        cell_total += cell_count
        observed = np.bincount(cells.take(sampled_indices), minlength=cell_count)
        expected = np.bincount(cells.ravel(), predictive.ravel(), cell_count)
        evidence = (observed[:, None] * LAMBDAS - expected[:, None] * np.expm1(LAMBDAS)).max(1)
        if evidence.max() > max_evidence:
            max_evidence, worst_cell_mask = evidence.max(), cells == evidence.argmax()
    if max_evidence > math.log(cell_total * len(LAMBDAS) / FALSE_ALARM_RATE):
        sizes, observed, expected = (
            (worst_cell_mask * values).sum(axis=(0, 2)) for values in (1, is_sampled, predictive)
        )
        position = int((abs(observed - expected) / np.sqrt(1 + observed + expected)).argmax())
        frequency, probability = (x[position] / sizes[position] for x in (observed, expected))
        raise oracle.create_error(
            f"has a predictive that is not calibrated: at position {position}, in "
            f"{sizes[position]:,} similar cases, it predicts {probability:.3g} and the sampled "
            f"frequency is {frequency:.3g}, an error of {abs(frequency - probability):.2g}"
        )


def _iter_partitions(
    tokens: NDArray[np.int64], is_sampled: NDArray[np.bool_], predictive: Floats
) -> Iterator[tuple[NDArray[Any], int]]:
    """Yield cell indices that broadcast to the predictive's shape, and the number of cells.

    No index depends on the token at its own position, or on a later one.
    """
    _, length, vocabulary_size = predictive.shape
    position, symbol = np.arange(length)[:, None], np.arange(vocabulary_size)
    bins = np.digitize(predictive, 1 / (1 + np.exp(-LOG_ODDS_EDGES)))
    bin_count = len(LOG_ODDS_EDGES) + 1
    yield symbol, vocabulary_size
    yield bins, bin_count
    yield position * vocabulary_size + symbol, length * vocabulary_size
    yield position * bin_count + bins, length * bin_count

    # Whether the token has been more frequent so far than is predicted.
    frequencies = (is_sampled.cumsum(1) - is_sampled + predictive) / (position + 1)
    excess = np.digitize(frequencies - predictive, FREQUENCY_EDGES)
    yield excess, len(FREQUENCY_EDGES) + 1
    yield position * (len(FREQUENCY_EDGES) + 1) + excess, length * (len(FREQUENCY_EDGES) + 1)

    # Whether it repeats an earlier token, and the n-gram that it would end.
    ngram = symbol
    for lag in LAGS:
        earlier = np.pad(tokens, ((0, 0), (lag, 0)), constant_values=-1)[:, :length, None]
        yield (earlier == symbol).astype(int), 2
        if lag <= 4:
            ngram = (ngram * 1009 + earlier + 1) % HASHED_CELL_COUNT
            yield ngram, HASHED_CELL_COUNT
