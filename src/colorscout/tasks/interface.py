"""What training, scoring and evaluation require of a task.

The color task implements these classes directly. Every other task is a `SequenceTask`, which
`tasks.sequence.task` adapts to them.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from colorscout.config.recipe import Recipe
from colorscout.config.task import AnyTaskSpec
from colorscout.errors import UserError
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.model.line_data import ForwardInput
from colorscout.scoring.types import EvaluationResult, Scores
from colorscout.tasks.streams import Stream, hash_tokens

type Edit = Callable[[int, Tensor, Any], Tensor]  # (layer, h, contexts) -> h
type CurveScorer = Callable[[Tensor], dict[str, float]]  # answers -> columns of a curve
# (answers, their rows among the contexts) -> each measure, with one value for each context
type ChunkScorer = Callable[[Tensor, slice], dict[str, Tensor]]


@dataclass(frozen=True)
class ContextSet(ABC):
    """Inputs to score a model on. Each tensor field has one row for each context."""

    # Set for an edit: the rows that this chunk has among all the contexts that are being scored.
    indices: Tensor | None = field(default=None, kw_only=True, compare=False)

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Tensor) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: v[rows] for k, v in values.items() if isinstance(v, Tensor)})

    def iter_chunks(self, token_count: int = 24_576) -> Iterator[slice]:
        """Yield slices of consecutive contexts, each with about `token_count` tokens."""
        size = max(1, token_count // self.length)
        return (slice(start, start + size) for start in range(0, len(self), size))

    @property
    def prompt_length(self) -> int:
        """The number of tokens of a context that a model is given."""
        return self[:1].to_prompts().shape[1]

    def get_role_mask(self, role: str, position: Tensor) -> Tensor:
        """Return whether each `position` of a prompt has `role`."""
        raise UserError(f"role={role!r} is defined only for the color task")

    @property
    @abstractmethod
    def length(self) -> int:
        """The number of tokens in a context."""

    @property
    @abstractmethod
    def vocabulary(self) -> int:
        """The number of tokens that a model of this task must have."""

    @property
    @abstractmethod
    def answer_positions(self) -> slice:
        """The positions of a prompt whose logits `to_answers` takes."""

    @property
    @abstractmethod
    def answer_shape(self) -> tuple[int, ...]:
        """The shape of a predictor's answers to all of the contexts."""

    @abstractmethod
    def to_prompts(self) -> Tensor:
        """Return the (n, time) tokens that a model is given."""

    @abstractmethod
    def create_forward_input(self, tokens: Tensor) -> ForwardInput:
        """Return what hooks may know of the contexts, while a model is given their `tokens`."""

    @abstractmethod
    def to_answers(self, logits: Tensor) -> Tensor:
        """Convert (n, answer positions, vocabulary) logits to float64 probabilities on the CPU."""


class Batch(NamedTuple):
    tokens: Tensor  # (batch, time)
    targets: Tensor  # (batch, positions) token ids, or (batch, positions, classes) probabilities
    loss_mask: Tensor  # (batch, positions): whether each position counts toward the loss
    metadata: Any = None  # a named tuple of (batch, time, …) tensors, for losses and hooks

    def split_rows(self, part_count: int) -> list[Batch]:
        """Return `part_count` batches of consecutive rows."""
        chunks = (tensor.chunk(part_count) for tensor in (*self[:3], *(self.metadata or ())))
        return [
            Batch(tokens, targets, loss_mask, self.metadata and type(self.metadata)(*columns))
            for tokens, targets, loss_mask, *columns in zip(*chunks, strict=True)
        ]


class Batches(ABC):
    """A run's batches. Each has the same shape, and depends only on the seed and the step."""

    device: torch.device
    selections: dict[bool, PositionSelection]  # by `Recipe.is_bare`
    scheduled_names: tuple[str, ...] = ()  # the schedule's tables that `draw_batch` takes

    def prepare_step(self, step: int) -> None:  # noqa: B027
        """Do the host's part of drawing a batch, which cannot be compiled or captured."""

    @abstractmethod
    def draw_batch(self, step: Tensor, **scheduled: Tensor) -> Batch:
        """Return the batch of `step`, using only the device. The next step may overwrite it."""

    def get_batch(self, step: int) -> Batch:
        """Return a copy of the batch of `step`, with the task's unscheduled settings."""
        self.prepare_step(step)
        return copy.deepcopy(self.draw_batch(torch.tensor(step, device=self.device)))


class Task[C: ContextSet](ABC):
    """A task at run time. Where `answers` may be None, None means the Bayes predictive."""

    spec: AnyTaskSpec
    vocabulary: int  # of a model
    class_count: int  # how many of a model's logits the softmax covers
    prompt_length: int
    op_names: tuple[str, ...] = ()  # for `LossInput.ops`

    @abstractmethod
    def check_definition(self) -> None:
        """Run the user's code for this task, if any, and raise a `UserError` if it is wrong."""

    @abstractmethod
    def draw_contexts(self, count: int, seed: int, stream: Stream) -> C:
        """Return `count` contexts. A longer draw starts with a shorter one."""

    @abstractmethod
    def create_batches(self, spec: Recipe, device: torch.device, is_validation: bool) -> Batches:
        """Return a run's training batches, or those of its validation loss."""

    @abstractmethod
    def compute_predictive(self, contexts: C) -> Tensor:
        """Return the Bayes predictive, in the shape of a model's answers."""

    @abstractmethod
    def score_contexts(self, contexts: C, answers: ArrayLike | None) -> pd.DataFrame:
        """Return one row of scores for each context."""

    @abstractmethod
    def evaluate_answers(
        self, contexts: C, answers: ArrayLike | None, table_names: Container[str] | None = ()
    ) -> EvaluationResult:
        """Return the scores, and the analysis tables in `table_names`; with None, all tables."""

    @abstractmethod
    def create_curve_scorer(self, contexts: C) -> CurveScorer:
        """Return a function that scores answers to `contexts` at each evaluation step."""

    @abstractmethod
    def create_chunk_scorer(self, contexts: C) -> ChunkScorer:
        """Return a function that scores many sets of answers, with Bayes computed only once."""

    def compute_position_mean(self, values: Tensor) -> Tensor:
        """Return one value for each context, given one for each distribution of its answers."""
        return values

    @abstractmethod
    def draw_counterfactuals(self, contexts: C, seed: int) -> C:
        """Return one context for each of `contexts`, with another value of the hidden variable."""

    @abstractmethod
    def draw_probe_contexts(self, size: int | None) -> C:
        """Return the contexts that a probe is fitted to. `size` is as `per_op` of `held_out`."""

    @abstractmethod
    def fit_probe(self, target: str, features: Any, fitted: C, scored: C) -> pd.DataFrame:
        """Return the `ProbeTable` for one of `spec.probe_targets`, given the `Features`."""

    @abstractmethod
    def to_arrays(self, contexts: C) -> dict[str, Any]:
        """Return the arrays of an `.npz` file of `contexts`."""

    def compute_model_scores(self, model: nn.Module, contexts: C, spec: Recipe) -> Scores:
        """Return any further scores, which need the model and not only its answers."""
        return {}


class ContentMetadata:
    """The random numbers of scored contexts, which are computed only if a hook reads them.

    `content` has the tokens that decide them, and `tokens` gives their shape and device.
    """

    def __init__(self, content: Tensor, tokens: Tensor) -> None:
        self.content, self.tokens = content, tokens

    @property
    def random(self) -> Tensor:
        return self.expand_rows(hash_tokens(self.content, Stream.LINE_NUMBERS))

    @property
    def fixed_random(self) -> Tensor:
        return self.expand_rows(hash_tokens(self.content))

    def expand_rows(self, values: Tensor) -> Tensor:
        """Return (n, 1) `values` as a new (n, time) tensor, on the device of the tokens."""
        return values.to(self.tokens.device).repeat(1, self.tokens.shape[1])
