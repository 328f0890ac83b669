"""The quantities that change during a run, as one table by step for each."""

import numpy as np

from colorscout.config.color_task import TaskSpec
from colorscout.config.dopesheet import Floats
from colorscout.config.recipe import Recipe


def build_schedule_tables(spec: Recipe) -> dict[str, Floats]:
    """Return a table by step for `lr`, each `LOSS.weight`, and each scheduled argument.

    For the color task, there are also `replacement` and `op_weights`.
    """
    columns = spec.schedule.values(spec.steps, spec.warmup)
    steps, ones = np.arange(spec.steps, dtype=np.float64), np.ones(spec.steps)
    tables = {"lr": spec.lr * columns["lr"]}
    if isinstance(spec.task, TaskSpec):
        ramp = np.interp(steps / spec.steps, spec.noise_ramp, (0, 1)) if spec.noise_ramp else ones
        tables["replacement"] = columns.get("replacement", spec.task.replacement * ramp)
        tables["op_weights"] = compute_op_weights(spec, steps)
    for name, loss in spec.all_losses.items():
        tables[f"{name}.weight"] = loss.settings["weight"] * columns.get(name.lower(), ones)
    return tables | {key: columns[name] for name, key in get_scheduled_arguments(spec).items()}


def get_scheduled_arguments(spec: Recipe) -> dict[str, str]:
    """Return the `COMPONENT.argument` that each lower-case column heading schedules."""
    components = spec.all_losses | spec.hooks | {"optimizer": spec.optimizer_component}
    arguments = {}
    for column in spec.schedule.columns:
        owner, dot, argument = column.partition(".")
        for name, component in components.items():
            if dot and name.lower() == owner:
                spellings = {key.lower(): key for key in component.options}
                arguments[column] = f"{name}.{spellings.get(argument, argument)}"
    return arguments


def compute_op_weights(spec: Recipe, steps: Floats) -> Floats:  # (steps, ops of the task)
    """Return the weight of each of the task's ops at each of `steps`."""
    if not spec.op_weights:
        return np.tile(spec.color_task.prior_weights, (len(steps), 1))
    columns = spec.op_weights.scale_to_steps(spec.steps)
    weights = np.ones((len(steps), len(spec.color_task.ops)))
    for index, op in enumerate(map(str.lower, spec.color_task.ops)):
        if op in columns:
            weights[:, index] = columns[op].interpolate_values(steps)
    return weights
