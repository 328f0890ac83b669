"""Checks of combinations of the settings that only the color task has."""

import numpy as np

from colorscout.config.model import ModelSpec
from colorscout.config.recipe import Recipe
from colorscout.config.schedule import compute_op_weights
from colorscout.errors import UserError, format_suggestion


def check_color_settings(spec: Recipe) -> None:
    """Raise a `UserError` for the first combination of these settings that is inconsistent."""
    if column := spec.schedule.columns.get("replacement"):
        spec.color_task.check_replacement(max(value for _, value in column.keys))
    _check_op_weights(spec)
    _check_data(spec)
    if spec.bare_until and (spec.needs_line_data or not isinstance(spec.model, ModelSpec)):
        raise UserError(
            f"bare_until={spec.bare_until} is incompatible with a custom loss, hook or model, "
            "which needs whole lines; set bare_until = false"
        )


def _check_op_weights(spec: Recipe) -> None:
    if spec.op_weights:
        columns = spec.op_weights.scale_to_steps(spec.steps)
        ops = [op.lower() for op in spec.color_task.all_ops]
        for name, column in columns.items():
            if name not in ops:
                raise UserError(f"op_weights has a column {name!r}; {format_suggestion(name, ops)}")
            if min(value for _, value in column.keys) < 0:
                raise UserError(f"op_weights gives {name} a negative weight")
        keys = np.array([step for column in columns.values() for step, _ in column.keys])
        if not compute_op_weights(spec, keys).any(axis=1).all():
            raise UserError("op_weights gives every op of the task a weight of 0 at once")


def _check_data(spec: Recipe) -> None:
    has_replacement_column = "replacement" in spec.schedule.columns
    if spec.noise_ramp and spec.noise_ramp[0] >= spec.noise_ramp[1]:
        raise UserError(
            f"noise_ramp={list(spec.noise_ramp)} must start before it ends, as [0.35, 0.7] does"
        )
    if spec.noise_ramp and has_replacement_column:
        raise UserError(
            "noise_ramp and the schedule's replacement column both set the noise; keep one"
        )
    conflicts = {
        "noise_ramp = false": spec.noise_ramp,
        "op_weights = false": spec.op_weights,
        "a schedule with no replacement column": has_replacement_column,
    }
    if spec.data == "corpus" and any(conflicts.values()):
        fixes = " and ".join(fix for fix, is_set in conflicts.items() if is_set)
        raise UserError(f"a fixed corpus cannot change during a run, so it needs {fixes}")
    if spec.rows == "lines" and not spec.shape.newline_mask:
        raise UserError(
            'with one line a row there is no other line to attend to; set rows = "crops" '
            "to train without the newline mask"
        )
    if len(spec.examples) > spec.batch:
        raise UserError(
            f"train_examples lists {len(spec.examples)} values of k, more than batch={spec.batch}"
        )
