"""A new instance of a `SequenceTask`, whose attributes and results are validated."""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colorscout.components.component import Component
from colorscout.components.errors import ComponentError, wrap_component_errors
from colorscout.components.loader import ComponentLoader
from colorscout.config.dopesheet import Floats
from colorscout.tasks.sequence.base import SequenceTask
lazy from colorscout.components.isolation import seed_generators

NORMALIZATION_TOLERANCE = 1e-5  # allows for float32
CHUNK_VALUE_COUNT = 2**21  # of the predictive, in one call to the task


class TaskInstance:
    """The global random generators get a fixed seed whenever a user's code runs."""

    def __init__(self, component: Component) -> None:
        self.component, self._loader = component, ComponentLoader()
        with self._call_task(seed=0):
            task = self._loader.load_code(component)
            task = task if isinstance(task, SequenceTask) else task(**component.options)
            if not isinstance(task, SequenceTask):
                raise self.create_error(f"gave a {type(task).__name__}, not a cs.SequenceTask")
            self._task = task
            self.length = self._read_size("length", minimum=1)
            self.vocabulary_size = self._read_size("vocabulary_size", minimum=2)
            self.scored_mask = self._read_scored_mask()

    def sample_sequences(self, count: int, key: Sequence[int]) -> NDArray[np.int64]:
        """Return (count, length) tokens, which `key` determines."""
        seed_sequence = np.random.SeedSequence(key)
        with self._call_task(seed=int(seed_sequence.generate_state(1)[0])):
            tokens = np.asarray(
                self._task.sample_sequences(count, np.random.default_rng(seed_sequence))
            )
        if problem := self.find_token_problem(tokens, count):
            raise self.create_error(f"sampled tokens that {problem}")
        return tokens.astype(np.int64)

    def find_token_problem(self, tokens: NDArray[Any], count: int) -> str | None:
        """Return why `tokens` are not `count` sequences of this task, or None."""
        if tokens.shape != (count, self.length):
            return f"have the shape {tokens.shape}, not (count, length) = {count, self.length}"
        if tokens.dtype.kind not in "iub":
            return f"are of type {tokens.dtype}, not integers"
        invalid = tokens[(tokens < 0) | (tokens >= self.vocabulary_size)]
        if len(invalid):
            return f"include {invalid[0]}, though vocabulary_size is {self.vocabulary_size}"
        return None

    def compute_predictive(self, tokens: NDArray[np.int64], is_checked: bool = True) -> Floats:
        """Return the (count, length, vocabulary_size) predictive.

        `is_checked` requires sums of 1.
        """
        predictive = np.empty((*tokens.shape, self.vocabulary_size))
        size = max(1, CHUNK_VALUE_COUNT // (self.length * self.vocabulary_size))
        for rows in (slice(start, start + size) for start in range(0, len(tokens), size)):
            with self._call_task(seed=0):
                part = np.asarray(self._task.compute_predictive(tokens[rows].copy()), np.float64)
            if part.shape != (expected := predictive[rows].shape):
                raise self.create_error(
                    f"gave a predictive of shape {part.shape}, not (count, length, "
                    f"vocabulary_size) = {expected}"
                )
            predictive[rows] = self._normalize_rows(part) if is_checked else part
        return predictive

    def compute_beliefs(self, tokens: NDArray[np.int64]) -> Floats:
        """Return the (count, length, states) beliefs. Raise if the task has none."""
        with self._call_task(seed=0):
            beliefs = self._task.compute_beliefs(tokens.copy())
        if beliefs is None:
            raise self.create_error("has no compute_beliefs method, which a probe needs")
        beliefs = np.array(beliefs, np.float64)
        if beliefs.ndim != 3 or beliefs.shape[:2] != tokens.shape or not np.isfinite(beliefs).all():
            raise self.create_error(
                f"gave beliefs of shape {beliefs.shape}; they should be finite, and (count, "
                f"length, states) for tokens of shape {tokens.shape}"
            )
        return beliefs

    def create_error(self, problem: str) -> ComponentError:
        """Return an error whose message is the task's name and location, followed by `problem`."""
        return ComponentError.create(self.component, problem)

    @contextmanager
    def _call_task(self, seed: int) -> Iterator[None]:
        seeding = seed_generators(seed) if self.component.digest else nullcontext()
        with wrap_component_errors(self.component), seeding:
            yield

    def _normalize_rows(self, predictive: Floats) -> Floats:
        totals, lowest = predictive @ np.ones(self.vocabulary_size), predictive.min()
        errors = np.nan_to_num(abs(totals - 1), nan=np.inf)
        if errors.max() > NORMALIZATION_TOLERANCE:
            row, position = np.unravel_index(errors.argmax(), errors.shape)
            raise self.create_error(
                f"has a predictive that is not normalised: at position {position} it sums to "
                f"{totals[row, position]:.6g}, an error of {errors.max():.2g}"
            )
        if lowest < -1e-12:
            position = np.unravel_index(predictive.argmin(), predictive.shape)[1]
            raise self.create_error(
                f"has a negative probability, {lowest:.3g}, at position {position}"
            )
        return predictive.clip(min=0) / totals[..., None]

    def _read_size(self, name: str, minimum: int) -> int:
        value = getattr(self._task, name, None)
        if not isinstance(value, numbers.Integral) or int(value) < minimum:
            raise self.create_error(f"has {name} = {value!r}; it should be an integer ≥ {minimum}")
        return int(value)

    def _read_scored_mask(self) -> NDArray[np.bool_]:
        positions = self._task.scored_positions
        mask = np.full(self.length, positions is None)
        with suppress(IndexError):
            mask[list(positions) if isinstance(positions, tuple | set) else positions] = True
        if not mask.any():
            raise self.create_error(
                f"has scored_positions = {positions!r}; it should select positions from 0 to "
                f"{self.length - 1}"
            )
        return mask
