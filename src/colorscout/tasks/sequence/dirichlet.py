"""Urns and Markov chains whose probabilities come from a flat Dirichlet, or from a finite pool.

The urn is that of Wurgaft et al. ("rational-icl"). The chains follow Edelman et al. ("Evolution of
Statistical Induction Heads") and Park et al. ("markov-mixtures"), except that the first token is
uniform, not stationary, which makes the count formula exact.
"""

import math
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, validate_call

from colorscout.config.base import Integer
from colorscout.config.dopesheet import Floats
from colorscout.errors import UserError
from colorscout.tasks.sequence.base import SequenceTask
from colorscout.tasks.sequence.sampling import Length, sample_categorical

MAX_POOL_VALUES = 20_000_000
CHUNK_POSTERIOR_VALUES = 2**16  # sequences × positions × pool at once, to stay in the CPU's cache

PoolSize = Annotated[Integer, Field(ge=1, le=2**20)] | Literal[False] | None
PoolSeed = Annotated[Integer, Field(ge=0, lt=2**32)]


class DirichletMixture(SequenceTask):
    """Each sequence has a table of distributions, and its previous token selects the row."""

    def __init__(self, shape: tuple[int, int], length: int, pool: int | None, seed: int) -> None:
        self.row_count, self.vocabulary_size = shape
        self.length, self.pool_size, self.pool_seed = length, pool or 0, seed
        if self.pool_size * math.prod(shape) > MAX_POOL_VALUES:
            raise UserError(f"pool={pool} needs more than {MAX_POOL_VALUES:,} probabilities")

    @cached_property
    def pool_tables(self) -> Floats:  # (pool, rows, vocabulary); a larger pool extends a smaller
        return self._sample_prior(self.pool_size, np.random.default_rng(self.pool_seed))

    def sample_tables(self, count: int, rng: np.random.Generator) -> Floats:
        """Return the (count, rows, vocabulary) tables of `count` sequences."""
        if self.pool_size:
            return self.pool_tables[rng.integers(self.pool_size, size=count)]
        return self._sample_prior(count, rng)

    def predict_from_rows(self, tokens: NDArray[Any], rows: NDArray[Any]) -> Floats:
        """Return the predictive of `tokens`, each drawn from the table's row given in `rows`."""
        predictive = np.empty((*tokens.shape, self.vocabulary_size))
        if not self.pool_size:
            counts = np.ones((len(tokens), self.row_count, self.vocabulary_size))
            sequences = np.arange(len(tokens))
            for position in range(tokens.shape[1]):
                predictive[:, position] = counts[sequences, rows[:, position]]
                counts[sequences, rows[:, position], tokens[:, position]] += 1
        else:
            size = max(1, CHUNK_POSTERIOR_VALUES // (self.pool_size * self.length))
            for chunk in (slice(start, start + size) for start in range(0, len(tokens), size)):
                self._fill_pool_predictive(predictive[chunk], tokens[chunk], rows[chunk])
        predictive /= predictive.sum(-1, keepdims=True)
        return predictive

    def _fill_pool_predictive(
        self, output: Floats, tokens: NDArray[Any], rows: NDArray[Any]
    ) -> None:
        """Write the mean of the pool's rows, weighted by the unnormalised posterior."""
        size = max(1, CHUNK_POSTERIOR_VALUES // self.pool_size)
        totals = np.zeros((len(tokens), 1, self.pool_size))  # log-likelihoods, up to each position
        for span in (slice(start, start + size) for start in range(0, tokens.shape[1], size)):
            terms = self._log_likelihoods[rows[:, span], tokens[:, span]]
            totals = np.concatenate([totals[:, -1:], terms], axis=1).cumsum(1)
            weights = totals[:, :-1] - totals[:, :-1].max(-1, keepdims=True)
            np.exp(weights, out=weights)
            for index in np.unique(rows[:, span]):
                mask = rows[:, span] == index
                output[:, span][mask] = weights[mask] @ self.pool_tables[:, index]

    @cached_property
    def _log_likelihoods(self) -> Floats:  # (rows, vocabulary, pool)
        return np.log(np.moveaxis(self.pool_tables, 0, -1), order="C")

    def _sample_prior(self, count: int, rng: np.random.Generator) -> Floats:
        return rng.dirichlet(np.ones(self.vocabulary_size), (count, self.row_count))


class Urn(DirichletMixture):
    """Independent tokens from one distribution. Bayes gives (n_j + 1) / (t + symbols)."""

    @validate_call
    def __init__(
        self,
        symbols: Annotated[Integer, Field(ge=2, le=4096)] = 8,
        length: Length = 128,
        pool: PoolSize = False,
        pool_seed: PoolSeed = 0,
    ) -> None:
        super().__init__((1, symbols), length, pool, pool_seed)

    def sample_sequences(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        cumulative = self.sample_tables(count, rng).cumsum(-1)
        return sample_categorical(cumulative, rng.random((count, self.length)))

    def compute_predictive(self, tokens: NDArray[Any]) -> Floats:
        return self.predict_from_rows(tokens, np.zeros_like(tokens))


class MarkovChain(DirichletMixture):
    """A uniform first token, then a random chain. Bayes gives (n_ij + 1) / (n_i + states)."""

    @validate_call
    def __init__(
        self,
        states: Annotated[Integer, Field(ge=2, le=256)] = 3,
        length: Length = 100,
        pool: PoolSize = False,
        pool_seed: PoolSeed = 0,
    ) -> None:
        super().__init__((states, states), length, pool, pool_seed)

    def sample_sequences(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        cumulative, sequences = self.sample_tables(count, rng).cumsum(-1), np.arange(count)
        tokens = [rng.integers(self.vocabulary_size, size=count)]
        for uniform in rng.random((self.length - 1, count)):
            tokens.append(sample_categorical(cumulative[sequences, tokens[-1]], uniform))
        return np.stack(tokens, axis=1)

    def compute_predictive(self, tokens: NDArray[Any]) -> Floats:
        first = np.full((len(tokens), 1, self.vocabulary_size), 1 / self.vocabulary_size)
        return np.concatenate(
            [first, self.predict_from_rows(tokens[:, 1:], tokens[:, :-1])], axis=1
        )
