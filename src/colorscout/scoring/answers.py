"""Answers: a predictor's probabilities for each context, which sum to at most 1."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from colorscout.errors import UserError
from colorscout.files import is_nonempty_file, open_atomic


def save_answers(answers: ArrayLike, path: str | Path) -> None:
    """Write `answers` to an `.npy` file. An existing file is replaced only if it holds answers."""
    path = Path(path)
    array = _as_array(answers)
    check_replaceable(path, array.shape)
    with open_atomic(path) as file:
        np.save(file, array)


def check_replaceable(path: Path, shape: tuple[int, ...]) -> None:
    """Raise if `path` holds anything but answers of `shape`, for any number of contexts."""
    if is_nonempty_file(path):
        try:
            existing = load_answers(path)
            validate_answers(existing, (*existing.shape[:1], *shape[1:]))
        except UserError:
            raise UserError(
                f"{path} exists, and is not a file of answers to this task; name another"
            ) from None


def load_answers(path: str | Path) -> np.ndarray:
    """Memory-map an `.npy` file, so that a wrong shape is rejected before it is read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not an .npy file of numbers ({error})") from None


def validate_answers(answers: ArrayLike, shape: tuple[int, ...]) -> Tensor:
    """Return `answers` in float64. Raise unless they have `shape` and hold probabilities."""
    array = _as_array(answers)
    if array.shape != shape:
        raise UserError(f"the answers have shape {array.shape}; these contexts need {shape}")
    if array.dtype.kind not in "fiub":
        raise UserError(f"the answers are of type {array.dtype}; they should be floats")
    array = np.require(array, np.float64, ["C", "W"])
    totals = array.sum(axis=-1)
    is_over = totals > 1 + 1e-5
    is_over[is_over] = totals[is_over] > 1 + _get_rounding_tolerance(
        torch.from_numpy(array[is_over])
    )
    for problem, mask in {
        "holds NaN": np.isnan(totals),
        "holds a negative value": (array < 0).any(axis=-1),
        "sums to more than 1": is_over,
    }.items():
        if (rows := mask.any(axis=tuple(range(1, mask.ndim)))).any():
            raise UserError(
                f"row {rows.argmax()} of the answers {problem} ({rows.sum():,} of {len(rows):,} "
                "rows do); each row should be probabilities"
            )
    return torch.from_numpy(array)


def compute_kl(expected: Tensor, predicted: Tensor) -> Tensor:  # (..., classes) -> (...)
    """Return KL(expected ‖ predicted) in nats; infinite where a possible class is ruled out."""
    return (torch.xlogy(expected, expected) - torch.xlogy(expected, predicted)).sum(-1)


def _as_array(answers: ArrayLike) -> np.ndarray:
    if isinstance(answers, list | tuple) and answers and isinstance(answers[0], Tensor):
        answers = torch.stack(list(answers))
    if isinstance(answers, Tensor):
        answers = answers.detach().cpu()
        answers = answers.float() if answers.dtype == torch.bfloat16 else answers
    return np.asarray(answers)


def _get_rounding_tolerance(rows: Tensor) -> float:
    """Return how far past 1 `rows` may sum, given the coarsest dtype that holds them exactly."""
    dtypes = (dtype for dtype in (torch.bfloat16, torch.float16) if (rows.to(dtype) == rows).all())
    return next((torch.finfo(dtype).eps for dtype in dtypes), 0)
