"""The color task's contexts as the arrays of an `.npz` file, for exchange with other code."""

from typing import Any

import numpy as np
import torch

from colorscout.components.component import Component
from colorscout.config.color_task import OPS, TaskSpec, check_size
from colorscout.errors import UserError, format_suggestion
from colorscout.files import compute_digest
from colorscout.tasks.color.colors import COLOR_COUNT, COLOR_NAMES, LEVEL_COUNT
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import UNIFORM_SOURCE
from colorscout.tasks.color.ops import build_answer_table, compute_answer_prob, get_custom_op_table

ARRAYS = ("a", "b", "y", "op", "source")
TASK_ARRAYS = ("replacement", "uniform_noise", "ops", "prior", "own_op_names", "own_op_answers")


def to_color_arrays(contexts: Contexts) -> dict[str, Any]:
    """Return the arrays of an `.npz` file of `contexts`, including their task's settings."""
    task = contexts.task
    arrays: dict[str, Any] = {name: getattr(contexts, name).numpy() for name in ARRAYS}
    arrays |= {"replacement": task.replacement, "uniform_noise": task.uniform_noise}
    if task.normalized_prior:
        arrays["prior"] = task.prior_weights
    if task.own_ops:
        arrays["own_op_names"] = [op.name for op in task.own_ops]
        arrays["own_op_answers"] = [get_custom_op_table(op) for op in task.own_ops]
    return arrays | {"ops": task.op_indices}


def check_color_arrays(arrays: dict[str, np.ndarray]) -> None:
    """Raise unless the names of a file's arrays are those of the color task's contexts."""
    if missing := [name for name in ARRAYS if name not in arrays]:
        raise UserError(f"the array {missing[0]!r} is missing; contexts need {', '.join(ARRAYS)}")
    if unknown := [name for name in arrays if name not in (*ARRAYS, *TASK_ARRAYS)]:
        hint = format_suggestion(unknown[0], TASK_ARRAYS[:4])
        raise UserError(f"the array {unknown[0]!r} is unknown, and may be a misnamed one; {hint}")


def parse_color_arrays(arrays: dict[str, np.ndarray]) -> Contexts:
    """Return a file's validated contexts. Omitted task settings take their defaults."""
    check_color_arrays(arrays)
    if arrays["a"].ndim != 2 or arrays["a"].shape[1] == 0:
        raise UserError(f"'a' has shape {arrays['a'].shape}; it should be (n, k + 1)")
    count, pairs = arrays["a"].shape
    check_size(count, pairs - 1)
    task = _parse_task(arrays, examples=pairs - 1)

    colors = ((count, pairs), range(COLOR_COUNT), f"a color index from 0 to {COLOR_COUNT - 1}")
    op_description = f"one of the task's ops, {task.op_indices}"
    for name, (shape, allowed, meaning) in {
        "a": colors,
        "b": colors,
        "y": colors,
        "op": ((count,), task.op_indices, op_description),
        "source": (
            (count, pairs - 1),
            [*task.op_indices, UNIFORM_SOURCE],
            f"-1 or {op_description}",
        ),
    }.items():
        array = arrays[name]
        if array.shape != shape:
            raise UserError(f"{name!r} has shape {array.shape}; to match 'a' it should be {shape}")
        if array.size and array.dtype.kind not in "iu":
            raise UserError(f"{name!r} is of type {array.dtype}; it should hold integers")
        invalid = array[~np.isin(array, allowed)]
        if len(invalid):
            raise UserError(f"{name!r} holds {invalid[0]}, which is not {meaning}")
    tensors = {name: torch.from_numpy(arrays[name].astype(np.int64)) for name in ARRAYS}
    contexts = Contexts(**tensors, task=task)
    _check_answers(contexts)
    return contexts


def _check_answers(contexts: Contexts) -> None:
    """Raise if an answer has probability 0 under the op that the file says gave it."""
    task, table = contexts.task, build_answer_table(contexts.task)
    for rows in contexts.iter_chunks(2**19):
        part = contexts[rows]
        stated_ops = torch.cat([part.source, part.op[:, None]], dim=1)
        op_index = torch.searchsorted(torch.tensor(task.op_indices), stated_ops)
        probs = compute_answer_prob(table[part.a, part.b, op_index][:, :, None], part.y)[..., 0]
        invalid = ((probs == 0) & (stated_ops != UNIFORM_SOURCE)).nonzero()
        if len(invalid):
            row, pair = invalid[0].tolist()
            a, b, y = (COLOR_NAMES[colors[row, pair]] for colors in (part.a, part.b, part.y))
            raise UserError(
                f"context {rows.start + row} says that {task.all_ops[stated_ops[row, pair]]} "
                f"answers {a} ? {b} with {y}, which it cannot; are a and b swapped, or the ops or "
                "the colors numbered in another way?"
            )


def _parse_task(arrays: dict[str, np.ndarray], examples: int) -> TaskSpec:
    settings: dict[str, Any] = {"examples": examples}
    for name in ("replacement", "uniform_noise", "prior"):
        if name in arrays:
            settings[name] = arrays[name].squeeze().tolist()
    custom_names = arrays.get("own_op_names", np.empty(0)).ravel().tolist()
    tables = arrays.get("own_op_answers", np.empty((0, COLOR_COUNT, COLOR_COUNT, 3)))
    has_table_shape = (
        tables.shape == (len(custom_names), COLOR_COUNT, COLOR_COUNT, 3)
        and tables.dtype == np.float64
    )
    if not (has_table_shape and ((tables >= 0) & (tables <= LEVEL_COUNT - 1)).all()):
        raise UserError("'own_op_answers' should hold (216, 216, 3) levels for each of its ops")
    settings["own_ops"] = [
        Component("op", str(name), digest=compute_digest(table.tolist()), answers=table.copy)
        for name, table in zip(custom_names, tables, strict=True)
    ]
    if "ops" in arrays:
        names = dict(enumerate((*OPS, *custom_names)))
        settings["ops"] = [names.get(op, str(op)) for op in arrays["ops"].ravel().tolist()]
    return TaskSpec.parse(settings, "its task")
