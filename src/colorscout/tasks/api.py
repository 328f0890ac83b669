"""The public functions that work for every task. Each delegates to the task's implementation."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor, nn

from colorscout.config.base import USER_CONTEXT
from colorscout.config.color_task import DEFAULT_CONTEXT_COUNT, TaskSpec
from colorscout.config.evaluation import parse_draw
from colorscout.config.recipe import Recipe
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.config.task import AnyTaskSpec, parse_task
from colorscout.errors import UserError
from colorscout.files import is_nonempty_file, open_atomic
from colorscout.model.interface import build_model
from colorscout.scoring.paired import compare_paired_scores
from colorscout.scoring.types import Comparison, ContextScores, Scores
from colorscout.tasks.color.audit import audit_color_scores
from colorscout.tasks.color.npz import check_color_arrays, parse_color_arrays
from colorscout.tasks.color.task import ColorTask
from colorscout.tasks.color.tokens import Lines
from colorscout.tasks.interface import ContextSet, Task
from colorscout.tasks.sequence.contexts import check_sequence_arrays, parse_sequence_arrays
from colorscout.tasks.sequence.task import SequenceTaskAdapter
from colorscout.tasks.streams import Stream

BOUND_NAMES = ("contexts", "ceiling", "floor", "told_op", "pass_line", "bayes_loss")
MAX_FILE_BYTES = 10**9  # of a file of contexts, uncompressed


def load_task(spec: Any) -> Task[Any]:
    """Return the implementation of a task, given its spec or any value of the `task` setting."""
    spec = parse_task(spec, USER_CONTEXT)
    return ColorTask(spec) if isinstance(spec, TaskSpec) else SequenceTaskAdapter(spec)


def draw_contexts(task: Any, count: int, seed: int = 0, stream: Stream = Stream.SAMPLE) -> Any:
    """Return `count` new contexts of `task`. A longer draw starts with a shorter one."""
    if count != int(count):
        raise UserError(f"count={count} should be one of the whole numbers from 1")
    return load_task(task).draw_contexts(int(count), check_seed(seed), stream)


def check_seed(seed: float) -> int:
    """Return `seed` as an integer. Raise if a random stream cannot take it."""
    if seed != int(seed) or not 0 <= seed < 2**32:
        raise UserError(f"seed={seed} should be one of the whole numbers from 0 to 2³² − 1")
    return int(seed)


def held_out(task: Any, per_op: int = DEFAULT_CONTEXT_COUNT, draw: str = "test") -> Any:
    """Return the `test` or `validation` contexts, from a random stream that no run trains on.

    There are `per_op` contexts for each op of the color task, or `per_op` sequences of any other.
    """
    spec = parse_task(task, USER_CONTEXT)
    return draw_contexts(spec, per_op * spec.group_count, stream=Stream[parse_draw(draw).upper()])


def prompts(lines: ContextSet) -> Tensor:
    """Return the (n, time) tokens that a model is given for the contexts `lines`."""
    return lines.to_prompts()


def predictive(task: Any, lines: ContextSet) -> Tensor:
    """Return the Bayes predictive of `task` for the contexts `lines`, in the shape of `predict`."""
    implementation = load_task(task)
    if isinstance(implementation, ColorTask) != isinstance(lines, Lines):
        raise UserError(f"{type(lines).__name__} are not contexts of the task {task}")
    return implementation.compute_predictive(lines)


def score(contexts: Any, answers: ArrayLike | None = None) -> Scores:
    """Return the mean of each measure, with its standard error. Without `answers`, score Bayes.

    The color task also gives them `by_op` and `by_band`, and any other task `by_position`.
    """
    return load_task(contexts.task).evaluate_answers(contexts, answers).scores


def score_each(contexts: Any, answers: ArrayLike | None = None) -> pd.DataFrame:
    """Return one row of scores for each context. Without `answers`, score Bayes."""
    return load_task(contexts.task).score_contexts(contexts, answers)


def ceiling(contexts: Any) -> Scores:
    """Return the entries of `score` that depend on the contexts alone."""

    def select_bounds(scores: Scores) -> Scores:
        return {
            key: select_bounds(value) if isinstance(value, dict) else value
            for key, value in scores.items()
            if isinstance(value, dict) or key.removesuffix("_se") in BOUND_NAMES
        }

    return select_bounds(score(contexts))


def compare_answers(contexts: Any, first: ArrayLike, second: ArrayLike) -> Comparison:
    """Compare two sets of answers context by context. Each difference is second minus first."""
    task = load_task(contexts.task)
    scores = [task.evaluate_answers(contexts, side).context_scores for side in (first, second)]
    return compare_context_scores(contexts.task, lambda: contexts, *scores)


def compare_context_scores(
    task: AnyTaskSpec, get_contexts: Callable[[], Any], first: ContextScores, second: ContextScores
) -> Comparison:
    """Compare two predictors' scores. A sequence task needs neither its contexts nor its code."""
    if isinstance(task, TaskSpec):
        return audit_color_scores(get_contexts(), first, second)
    return compare_paired_scores(first, second, ("kl", "loss"), np.arange(len(first["kl"])), {})


def save_contexts(contexts: Any, path: str | Path) -> None:
    """Write `contexts` to an `.npz` file.

    An existing file is replaced only if it holds contexts.
    """
    path = Path(path)
    if is_nonempty_file(path):
        try:
            arrays = _read_arrays(path)
            (check_sequence_arrays if "tokens" in arrays else check_color_arrays)(arrays)
        except UserError:
            raise UserError(f"{path} exists, and is not a file of contexts; name another") from None
    with open_atomic(path) as file:
        np.savez(file, **load_task(contexts.task).to_arrays(contexts))


def load_contexts(path: str | Path, task: Any = None) -> Any:
    """Read and validate an `.npz` file of contexts.

    A file of `tokens` needs `task`, unless it names a built-in task itself.
    """
    try:
        arrays, spec = _read_arrays(Path(path)), task and parse_task(task, USER_CONTEXT)
        if "tokens" in arrays or isinstance(spec, SequenceTaskSpec):
            return parse_sequence_arrays(arrays, spec)
        return parse_color_arrays(arrays)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def build_run_model(spec: Recipe) -> nn.Module:
    """Return the initial model of a run, with the vocabulary of its task."""
    task = load_task(spec.task)
    return build_model(spec, task.vocabulary, task.prompt_length)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_FILE_BYTES:
            with np.load(path, allow_pickle=False) as file:
                return dict(file)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"not an .npz file of plain arrays ({error})") from None
    raise UserError(f"it unpacks to {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}")
