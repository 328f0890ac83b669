"""What a model is scored on. None of this is part of a run's id."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, StrictBool, ValidationInfo, field_validator, model_validator

from colorscout.components.component import Component, filter_custom
from colorscout.config.base import Integer, ParseContext, Spec, resolve_step
from colorscout.config.color_task import DEFAULT_CONTEXT_COUNT, parse_ops
from colorscout.config.fields import EditComponent, HookComponent, parse_hooks
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.config.task import AnyTaskSpec, TaskField, has_same_vocabulary
from colorscout.errors import UserError, format_suggestion
from colorscout.files import compute_digest

type Draw = Literal["test", "validation"]

DRAWS: tuple[Draw, ...] = ("test", "validation")
MAX_CONTEXT_COUNT = 50_000


def parse_draw(name: str) -> Draw:
    """Return the draw called `name`, in any letter case."""
    for draw in DRAWS:
        if draw == str(name).lower():
            return draw
    raise UserError(f"there is no draw {name!r}; {format_suggestion(str(name), DRAWS)}")


class EvaluationSpec(Spec):
    """A run's `evaluation` table."""

    contexts: Integer = Field(default=DEFAULT_CONTEXT_COUNT, ge=1, le=MAX_CONTEXT_COUNT)
    """Contexts in each held-out draw; for the color task, per op."""
    curve_contexts: Integer = Field(default=200, ge=1, le=MAX_CONTEXT_COUNT)
    """How many of those the curves use."""
    records: Integer = Field(default=50, ge=1, le=10_000)
    """The number of evaluation steps, each with a checkpoint."""
    snapshots: StrictBool = False
    """Keep the weights of step 0 and of every evaluation step."""

    @property
    def curve_context_count(self) -> int:
        """The number of contexts at each evaluation step; for the color task, per op."""
        return min(self.curve_contexts, self.contexts)

    def list_steps(self, steps: int, after: int = 0) -> list[int]:
        """Return the evaluation steps of a run of `steps` that come `after` a step."""
        count = min(self.records, steps)
        return [step for n in range(1, count + 1) if (step := steps * n // count) > after]


class ResolvedEvaluation(Spec):
    """Everything that decides a model's scores on a draw."""

    task: TaskField
    contexts: Integer  # for the color task, per op
    edit: EditComponent | None = None
    # Each acts after the run's hooks, and replaces that of the same name. None only removes it.
    hooks: dict[str, HookComponent | None] = Field(default_factory=dict)
    step: Integer | None = None  # of a snapshot; None is the final weights

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        self.task.check_context_count(self.contexts * self.task.group_count)
        return self

    @property
    def components(self) -> list[Component]:
        """The components that are not built in."""
        return filter_custom([self.edit, *self.task.components, *self.hooks.values()])

    @property
    def changes_model(self) -> bool:
        return bool(self.edit or self.hooks)

    @property
    def key(self) -> str:
        """A hash of its settings, which names its files in a run's directory."""
        task, edit = self.task.get_effective_settings(), self.edit and self.edit.identity
        hooks = sorted((name, hook and hook.identity) for name, hook in self.hooks.items())
        return compute_digest([task, self.contexts, edit, self.step, *hooks])[:12]


class EvaluationOverrides(Spec):
    """One of a scout's `[evaluations]`: how it differs from each run's default evaluation."""

    task: dict[str, Any] = Field(default_factory=dict)  # with `use`, it replaces the run's task
    contexts: Integer | None = Field(default=None, ge=1, le=MAX_CONTEXT_COUNT)
    edit: EditComponent | None = None
    hooks: dict[str, HookComponent | None] = Field(default_factory=dict, max_length=50)
    step: Any = None  # a step, or a fraction of the run

    @field_validator("hooks", mode="before")
    @classmethod
    def _parse_hooks(cls, tables: Any, info: ValidationInfo) -> Any:
        return parse_hooks(tables, ParseContext.from_info(info).code_directory)

    @field_validator("task", mode="before")
    @classmethod
    def _parse_task(cls, task: Any, info: ValidationInfo) -> Any:
        return parse_task_overrides(task, ParseContext.from_info(info).code_directory)

    @property
    def components(self) -> list[Component]:
        """The components that are not built in."""
        ops = self.task.get("ops")
        ops = ops if isinstance(ops, list) else []
        candidates = self.edit, self.task.get("use"), *ops, *self.hooks.values()
        return filter_custom(item for item in candidates if isinstance(item, Component))

    def to_data(self) -> dict[str, Any]:
        """Return the settings that it sets, as plain data."""
        task = dict(self.task)
        ops = task.get("ops")
        if isinstance(ops, list):
            task["ops"] = [op.to_data() if isinstance(op, Component) else op for op in ops]
        if "use" in task:
            task = task.pop("use").to_data() | task
        edit = self.edit and self.edit.to_data()
        data = {"task": task or None, "contexts": self.contexts, "edit": edit, "step": self.step}
        data["hooks"] = {
            name: h.to_data() if h else False for name, h in self.hooks.items()
        } or None
        return {key: value for key, value in data.items() if value is not None}

    def resolve_settings(self, task: AnyTaskSpec, contexts: int, steps: int) -> ResolvedEvaluation:
        """Apply it to a run of `steps` steps on `task`, with a default of `contexts`."""
        step = steps if self.step is None else resolve_step(self.step, steps)
        if step > steps:
            raise UserError(f"step {step:,} is past the run's end, at {steps:,}")
        changes, new_task = dict(self.task), task
        if component := changes.pop("use", None):
            new_task = SequenceTaskSpec.parse(component, None)
        new_task = new_task.apply_changes(changes) if changes else new_task
        if not has_same_vocabulary(task, new_task):
            raise UserError(f"{new_task} has another vocabulary than the run's task, {task}")
        settings = {
            "task": new_task,
            "contexts": self.contexts or contexts,
            "edit": self.edit,
            "hooks": self.hooks,
            "step": None if step == steps else step,
        }
        return ResolvedEvaluation.parse(settings, "")


def parse_task_overrides(raw_value: Any, directory: Path | None) -> Any:
    """Return an evaluation's `task` table, with `ops`, or `use` and its options, as components."""
    if not isinstance(raw_value, dict):
        raw_value = {"use": raw_value}
    if "use" in raw_value and not isinstance(raw_value["use"], Component):
        return {"use": SequenceTaskSpec.parse(raw_value, directory).component}
    if "ops" in raw_value:
        return raw_value | {"ops": parse_ops(raw_value["ops"], directory)}
    return raw_value
