"""Hidden Markov models. Mess3 and RRXOR are from Shai et al., arXiv 2405.15943."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, validate_call

from colorscout.config.base import Real, UnitInterval
from colorscout.config.dopesheet import Floats
from colorscout.errors import UserError
from colorscout.tasks.sequence.base import SequenceTask
from colorscout.tasks.sequence.sampling import Length, sample_categorical

ROW_SUM_TOLERANCE = 1e-6


class HiddenMarkovModel(SequenceTask):
    """`T[o][i][j]` is the probability of emitting o and moving to state j, from state i.

    A sequence starts from the stationary distribution.
    """

    @validate_call
    def __init__(self, T: list[list[list[UnitInterval]]], length: Length = 10) -> None:
        sizes = {len(matrix) for matrix in T} | {len(row) for matrix in T for row in matrix}
        if len(T) < 2 or len(sizes) != 1 or not T[0]:
            raise UserError(
                "T should have the shape (symbols, states, states), with 2 symbols or more"
            )
        totals = np.sum(T, axis=(0, 2))
        if abs(totals - 1)[state := abs(totals - 1).argmax()] > ROW_SUM_TOLERANCE:
            raise UserError(f"T[o][{state}][j] sums to {totals[state]:.7g} over o and j, not to 1")
        self.transitions = np.array(T) / totals[:, None]
        self.vocabulary_size, self.length = len(T), length
        self.stationary = _compute_stationary(self.transitions.sum(0))

    def sample_sequences(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        state_count = len(self.stationary)
        cumulative = self.transitions.transpose(1, 0, 2).reshape(state_count, -1).cumsum(-1)
        state, tokens = sample_categorical(self.stationary.cumsum(), rng.random(count)), []
        for uniform in rng.random((self.length, count)):
            token, state = np.divmod(sample_categorical(cumulative[state], uniform), state_count)
            tokens.append(token)
        return np.stack(tokens, axis=1)

    def compute_predictive(self, tokens: NDArray[Any]) -> Floats:
        emissions = self.transitions.sum(2).T  # (states, symbols)
        beliefs = itertools.islice(self._iter_beliefs(tokens), tokens.shape[1])
        return np.stack([belief @ emissions for belief in beliefs], axis=1)

    def compute_beliefs(self, tokens: NDArray[Any]) -> Floats:
        return np.stack(list(self._iter_beliefs(tokens))[1:], axis=1)

    def _iter_beliefs(self, tokens: NDArray[Any]) -> Iterator[Floats]:
        """Yield the (count, states) belief before the first token, and after each one."""
        belief = np.tile(self.stationary, (len(tokens), 1))
        yield belief
        for token in tokens.T:
            belief = belief.copy()
            for symbol in np.unique(token):
                belief[token == symbol] @= self.transitions[symbol]
            with np.errstate(invalid="ignore"):  # an impossible sequence gets NaN
                belief /= belief.sum(1, keepdims=True)
            yield belief


class Mess3(HiddenMarkovModel):
    """Three states and symbols.

    `x` is each move's probability; `alpha`, that of the state's symbol.
    """

    @validate_call
    def __init__(
        self,
        x: Annotated[Real, Field(gt=0, le=0.5)] = 0.05,
        alpha: UnitInterval = 0.85,
        length: Length = 10,
    ) -> None:
        moves = np.where(np.eye(3), 1 - 2 * x, x)  # (i, j)
        emissions = np.where(np.eye(3), alpha, (1 - alpha) / 2)  # (o, j)
        super().__init__((moves * emissions[:, None]).tolist(), length)


class RandomRandomXor(HiddenMarkovModel):
    """Two fair bits and then their XOR, repeated, from a uniform phase."""

    @validate_call
    def __init__(self, length: Length = 10) -> None:
        # State 0 starts a triple, 1 + b follows a first bit b, and 3 + b will emit the XOR b.
        transitions = np.zeros((2, 5, 5))
        for bit in 0, 1:
            transitions[bit, 0, 1 + bit] = 0.5
            transitions[bit, 1, 3 + bit] = transitions[bit, 2, 4 - bit] = 0.5
            transitions[bit, 3 + bit, 0] = 1
        super().__init__(transitions.tolist(), length)


def _compute_stationary(moves: Floats) -> Floats:
    """Return the distribution that the (states, states) matrix `moves` leaves unchanged."""
    state_count = len(moves)
    equations = np.vstack([moves.T - np.eye(state_count), np.ones(state_count)])
    solution, _, rank, _ = np.linalg.lstsq(equations, np.eye(state_count + 1)[-1], rcond=1e-12)
    if rank < state_count:
        raise UserError("T has several stationary distributions, as some states never reach others")
    solution = np.where(solution > 1e-14, solution, 0)
    return solution / solution.sum()
