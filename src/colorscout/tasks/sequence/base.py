"""The base class of a user's task. It needs only NumPy."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray


class SequenceTask(ABC):
    """A distribution over sequences of `length` tokens, with its exact Bayes predictive.

    The other keys of a scout's `task` table are passed to `__init__`.
    """

    vocabulary_size: int  # tokens are the integers from 0 to vocabulary_size − 1
    length: int
    # The positions that are scored and trained on: indices, a slice or a mask. None is all.
    scored_positions: Any = None

    @abstractmethod
    def sample_sequences(self, count: int, rng: np.random.Generator) -> NDArray[Any]:
        """Return (count, length) tokens: independent sequences, drawn with `rng` alone."""

    @abstractmethod
    def compute_predictive(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """Return (count, length, vocabulary_size): token t's distribution given those before it."""

    def compute_beliefs(self, tokens: NDArray[Any]) -> NDArray[Any] | None:
        """Return (count, length, states): the posterior after token t. Only the probe needs it."""
        return None
