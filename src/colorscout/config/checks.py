"""Checks of settings that are each valid, but inconsistent with each other."""

from colorscout.config.base import ParseContext
from colorscout.config.color_checks import check_color_settings
from colorscout.config.color_task import TaskSpec
from colorscout.config.dopesheet_csv import LABEL_COLUMNS, RATE_COLUMNS
from colorscout.config.fields import is_name
from colorscout.config.model import DEFAULT_VOCABULARY, ModelSpec
from colorscout.config.recipe import Recipe
from colorscout.config.schedule import get_scheduled_arguments
from colorscout.errors import UserError

MAX_PARAMETERS, MAX_STEP_BYTES = 500_000_000, 20 * 10**9
MAX_PLAUSIBLE_LR = 0.25
CURVE_COLUMNS = (
    "train_loss",
    "task_loss",
    "validation_loss",
    "step_seconds",
    "seconds",
    "curve_contexts",
)
RESERVED_COLUMNS = {
    *LABEL_COLUMNS,
    *RATE_COLUMNS,
    *CURVE_COLUMNS,
    "optimizer",
    "eem",
    "kl",
    "ceiling",
    "proctor_penalty",
}
RESERVED_COLUMNS |= {
    "label",
    "id",
    "arm",
    "round",
    "seed",
    "task",
}  # the columns beside a curve's, in tables


# A setting that is enabled, the key and the value that it requires, and the reason.
REQUIREMENTS = (
    ("bare_until", "rows", "lines", "crops start anywhere in a line"),
    ("bare_until", "loss", "answers", "it omits the other tokens"),
    ("proctor", "rows", "lines", "crops are padded, and Proctor v1 has no mask"),
    ("proctor", "targets", "sampled", "its penalty needs one target token at each position"),
    ("proctor", "loss", "all", "its penalty is a mean over a whole sequence"),
    ("shuffle_colors", "targets", "sampled", "shuffled lines have no Bayes predictive"),
    ("shuffle_colors", "data", "fresh", "the corpus is not shuffled"),
    ("train_examples", "data", "fresh", "the corpus has the task's k"),
)


def check_settings(spec: Recipe, context: ParseContext) -> None:
    """Raise a `UserError` for the first combination of settings that is inconsistent."""
    if spec.embedding_offset and not isinstance(spec.model, ModelSpec):
        raise UserError("embedding_offset requires the built-in model; set it to false")
    _check_component_names(spec)
    _check_schedule(spec)
    spec.task.check_context_count(spec.evaluation.contexts * spec.task.group_count)
    if isinstance(spec.task, TaskSpec):
        check_color_settings(spec)
    _check_requirements(spec)
    if not context.stored:
        _check_lr_scale(spec)


def check_memory(
    spec: Recipe, length: int | None = None, vocabulary: int = DEFAULT_VOCABULARY
) -> None:
    """Raise if the model, or a step on rows of `length` tokens, is too large to start."""
    model, length = spec.shape, length or spec.row_tokens
    if model.block_parameters > MAX_PARAMETERS:
        raise UserError(
            f"{model.block_parameters:,} parameters is past the limit of {MAX_PARAMETERS:,}; "
            "lower model.width or model.depth"
        )
    # Roughly, the floats that a token saves for the backward pass, and its logits and targets.
    float_count = model.depth * (24 * model.width + 2 * model.heads * length) + 6 * vocabulary
    if (size := 4 * spec.batch * length * float_count) > MAX_STEP_BYTES:
        raise UserError(
            f"a step would need about {size / 1e9:,.0f} GB, past the limit of "
            f"{MAX_STEP_BYTES / 1e9:.0f} GB; lower batch={spec.batch}, the task's {length:,} "
            "tokens a row, or the model's size"
        )


def _check_component_names(spec: Recipe) -> None:
    names, task_columns = [name.lower() for name in spec.losses], {"loss", "bayes_loss"}
    if isinstance(spec.task, TaskSpec):
        task_columns = {
            f"{m}_{op.lower()}" for m in ("eem", "kl", "ceiling") for op in spec.task.ops
        }
    hook_names = [name.lower() for name in spec.hooks]
    for name in hook_names:
        if [*names, *hook_names, "optimizer", "proctor"].count(name) > 1:
            raise UserError(f"hooks.{name}: a schedule could not tell it from another of that name")
    for name in names:
        if name in RESERVED_COLUMNS or name in task_columns or names.count(name) > 1:
            raise UserError(f"losses.{name}: the name collides with another column of the curve")
        if not is_name(name):
            raise UserError(f"losses.{name}: the name should be letters, digits, - and _")


def _check_schedule(spec: Recipe) -> None:
    columns = spec.schedule.scale_to_steps(spec.steps, spec.warmup)
    arguments = get_scheduled_arguments(spec)
    usable = dict.fromkeys([*RATE_COLUMNS, *map(str.lower, spec.losses)])
    if not isinstance(spec.task, TaskSpec):
        del usable["replacement"]
    if unused := [name for name in columns if name not in usable and name not in arguments]:
        raise UserError(
            f"the schedule has {'columns' if unused[1:] else 'a column'} "
            f"{', '.join(map(repr, unused))}, but this run uses only {', '.join(usable)}. A column "
            "drives the loss of its name, and NAME.argument that argument of a loss or a hook"
        )
    for key in arguments.values():
        owner, _, argument = key.partition(".")
        if owner in spec.hooks:
            if argument == "at" or not (spec.hooks[owner].digest or argument == "dose"):
                raise UserError(f"a sheet cannot drive {key}, which is not a number")
            continue
        component = spec.optimizer_component if owner == "optimizer" else spec.all_losses[owner]
        if argument in ("weight", "lr"):
            heading = owner if argument == "weight" else "lr"
            raise UserError(f"the schedule's column {key} should be headed {heading}")
        if not component.digest:
            raise UserError(f"a sheet cannot drive {key}, as {component.use} is built in")
    if "lr" not in columns:
        raise UserError("the schedule has no lr column")


def _check_requirements(spec: Recipe) -> None:
    enabled = dict(spec) | {"proctor": any(not loss.digest for loss in spec.all_losses.values())}
    if enabled["proctor"] and len(spec.train_examples or ()) > 1:
        raise UserError("proctor needs lines of one length, so it cannot mix several k")
    unmet = [
        f'{name} needs {key} = "{value}", as {reason}'
        for name, key, value, reason in REQUIREMENTS
        if enabled[name] and getattr(spec, key) != value
    ]
    if unmet:
        raise UserError("; ".join(unmet))


def _check_lr_scale(spec: Recipe) -> None:
    peak = max(value for _, value in spec.schedule.columns["lr"].keys)
    if 0 < peak <= MAX_PLAUSIBLE_LR and spec.lr != 1:
        raise UserError(
            f"the schedule's lr peaks at {peak:g}, which is ambiguous. If it holds learning rates, "
            f"set lr = 1. If it holds multiples of lr = {spec.lr:g}, for a peak rate of "
            f"{peak * spec.lr:.3g}, scale it to peak at 1 and set lr to that rate"
        )
