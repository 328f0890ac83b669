"""The settings of a run, and the presets that fill them in."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from colorscout.components.component import Component, filter_custom
from colorscout.config.base import Integer, ParseContext, Real, Spec, UnitInterval
from colorscout.config.color_task import (
    COLOR_SETTINGS,
    CROP_LENGTH,
    PAIR_TOKENS,
    TaskSpec,
    require_color_task,
)
from colorscout.config.dopesheet import Dopesheet
from colorscout.config.dopesheet_csv import load_dopesheet
from colorscout.config.evaluation import EvaluationSpec, ResolvedEvaluation
from colorscout.config.fields import HookComponent, Loss, parse_hooks
from colorscout.config.model import ModelSpec, Seeds
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.config.task import TaskField, is_color_task
from colorscout.plain_data import to_plain_data
lazy from colorscout.components.snapshot import ObjectCode, link_snapshots

MAX_STEPS = 5_000_000
DOPESHEET_KEYS = ("schedule", "op_weights")  # the settings that name a dopesheet
SEED_KEYS = ("seed", "body_seed", "embedding_seed", "data_seed")
FULL_LINE_INTERVAL = 12  # steps, while the rest are bare

Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Examples = Annotated[Integer, Field(ge=0, le=256)]

# The defaults are the fast recipe; a preset lists where it differs from them.
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "reference": {
        "steps": 105_600,
        "lr": 0.00316,
        "schedule": "cosine",
        "batch": 64,
        "data": "corpus",
        "rows": "crops",
        "loss": "all",
        "targets": "sampled",
        "optimizer": "adam",
        "logit_scale": 1.0,
        "noise_ramp": False,
        "op_weights": False,
        "bare_until": False,
    },
}


# These replace the defaults of the fast recipe, for any task but the color task.
SEQUENCE_DEFAULTS = {"steps": 1000, "lr": 0.003, "batch": 32, "logit_scale": 4.0}


def _parse_model(raw_value: Any, info: ValidationInfo) -> ModelSpec | Component:
    if isinstance(raw_value, ModelSpec | Component):
        return raw_value
    if isinstance(raw_value, dict) and "use" not in raw_value:
        return ModelSpec.model_validate(raw_value)
    component = Component.parse(raw_value, "model", ParseContext.from_info(info).code_directory)
    return component if component.digest else ModelSpec.model_validate(component.settings)


def _parse_optimizer(raw_value: Any, info: ValidationInfo) -> str | Component:
    component = Component.parse(raw_value, "optimizer", ParseContext.from_info(info).code_directory)
    return component if component.digest or component.settings else component.use


Optimizer = Annotated[
    str | Component,  # a built-in one with no options is just its name
    PlainValidator(_parse_optimizer),
    PlainSerializer(lambda o: o if isinstance(o, str) else o.to_data()),
]
Model = Annotated[
    ModelSpec | Component,
    PlainValidator(_parse_model),
    PlainSerializer(lambda m: m.to_data() if isinstance(m, Component) else m.model_dump()),
]


class Recipe(Spec):
    """`recipe` names a preset, which fills in whichever settings are not given."""

    recipe: Literal["fast", "reference"] = "fast"
    """A preset of the other settings: `fast` by default, or the study's `reference`."""
    task: TaskField = TaskSpec()
    """The color task's table, or with `use`, another task."""
    model: Model = ModelSpec()
    """The built-in model's table, or with `use`, a model of your own."""
    evaluation: EvaluationSpec = EvaluationSpec()

    seed: Seed = 0
    """Decides the initial weights and the batches."""
    body_seed: Seed | None = None
    """The seed of the blocks, in place of `seed`."""
    embedding_seed: Seed | None = None
    """The seed of the embedding, in place of `seed`."""
    data_seed: Seed | None = None
    """The seed of the batches, in place of `seed`."""

    steps: Integer = Field(default=5200, ge=1, le=MAX_STEPS)
    """The number of updates."""
    lr: Real = Field(default=0.009, gt=0)
    """The peak learning rate."""
    schedule: Dopesheet = Field(default_factory=lambda: load_dopesheet("linear"))
    """A shipped dopesheet, or a path relative to the scout."""
    warmup: Annotated[Integer, Field(ge=0)] | None = None
    """Moves the schedule's first peak to this step."""

    batch: Integer = Field(default=128, ge=1, le=65_536)
    """Rows a step."""
    data: Literal["fresh", "corpus"] = "fresh"
    """`fresh` lines at every step, or one fixed `corpus` that all seeds share."""
    corpus_lines: Integer = Field(default=300_000, ge=1000, le=10**9)
    """The size of the corpus. Its last tenth gives the validation loss."""
    rows: Literal["lines", "crops"] = "lines"
    """`lines`, one a row; or `crops` of 96 tokens from a stream of lines. One crop in ten starts
    with 1 to 31 tokens of padding.
    """
    train_examples: tuple[Examples, ...] | None = None
    """One k to train on, or a list that share each batch, in place of the task's."""
    loss: Literal["answers", "all"] = "answers"
    """Cross-entropy on the `answers`, or on `all` tokens."""
    targets: Literal["predictive", "exact", "sampled"] = "predictive"
    """`sampled` labels; their `exact` distribution given the line so far; or `predictive`, which is
    `exact` without the noise in each example's answer.
    """
    losses: dict[str, Loss] = Field(default_factory=dict, max_length=50)
    """Auxiliary losses, by name."""
    hooks: dict[str, HookComponent] = Field(default_factory=dict, max_length=50)
    """Hooks that are part of the model, by name."""
    optimizer: Optimizer = "mixed-muon"
    """`adam`, with β = (0.9, 0.95) and no decay or clipping; `muon`, on the block matrices;
    `mixed-muon`, whose momentum is one of 0.85 plus twice one of 0.995; or your own.
    """
    muon_ratio: Real = Field(default=3.6, gt=0)
    """Muon's rate, as a multiple of `lr`."""
    logit_scale: Real = Field(default=12.0, gt=0, le=100)
    """The initial value of the learned scale of the logits."""
    embedding_offset: Annotated[Real, Field(gt=0, le=100)] | None = None
    """The length of one random vector that is added to every initial embedding, so that heads can
    attend by position from the first step.
    """
    noise_ramp: tuple[UnitInterval, UnitInterval] | None = (0.3, 0.55)
    """Replacement noise rises from 0 to the task's between these fractions of the run."""
    op_weights: Dopesheet | None = Field(default_factory=lambda: load_dopesheet("hue-heavy"))
    """A dopesheet of how often training draws each op."""
    bare_until: Annotated[Real, Field(gt=0, lt=1)] | None = 0.92
    """Until this fraction of the run, eleven steps in twelve omit each `?` and `,`, and cost a
    quarter less. It is off with crops, `loss = 'all'`, or a hook, model or loss of your own, and
    then for the whole sweep.
    """
    shuffle_colors: StrictBool = False
    """Permute each line's colors at random. Needs fresh data and sampled targets."""
    proctor: Annotated[Real, Field(gt=0)] | None = None
    """The weight of Proctor's penalty."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, raw_value: Any, info: ValidationInfo) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        context, explicit = ParseContext.from_info(info), to_plain_data(raw_value)
        settings = PRESETS.get(str(explicit.get("recipe")), {}) | explicit
        for key in DOPESHEET_KEYS:
            if isinstance(settings.get(key), str | Path):
                settings[key] = load_dopesheet(settings[key], context.directory)
        # A loss of weight 0 counts, so that a sweep from 0 differs in nothing but the weight.
        losses = settings.get("losses")
        has_losses = isinstance(losses, dict) and any(
            table and name != "proctor" for name, table in losses.items()
        )
        _normalize_losses(settings, context)
        _normalize_hooks(settings, context)
        schedule = settings.get("schedule")
        columns = schedule.columns if isinstance(schedule, Dopesheet) else {}
        if "proctor" in columns:
            settings.setdefault("proctor", 1)
        model = settings.get("model", {})
        if not isinstance(model, ModelSpec) and (not isinstance(model, dict) or "use" in model):
            model = settings["model"] = _parse_model(model, info)
        task = settings.get("task", {})
        if not is_color_task(task):
            return _apply_sequence_defaults(settings, explicit)

        if "replacement" in columns:
            settings.setdefault("noise_ramp", False)  # a sheet's column outranks the preset
        needs_whole_lines = has_losses or settings.get("hooks") or isinstance(model, Component)
        if needs_whole_lines or settings.get("rows") == "crops" or settings.get("loss") == "all":
            settings.setdefault("bare_until", False)
        if task.get("prior") if isinstance(task, dict) else getattr(task, "prior", None):
            settings.setdefault("op_weights", False)  # the preset's sheet would replace the prior
        return settings

    @model_validator(mode="after")
    def _link_snapshots(self) -> Self:
        codes = [
            component.code for component in self.components if component.kind not in ("op", "task")
        ]
        if codes:
            link_snapshots([code for code in codes if isinstance(code, ObjectCode)])
        return self

    @field_validator(
        "warmup", "embedding_offset", "noise_ramp", "op_weights", "bare_until", mode="before"
    )
    @classmethod
    def _convert_false_to_none(cls, value: Any) -> Any:
        return None if value is False else value  # TOML has no null

    @field_validator("train_examples", mode="before")
    @classmethod
    def _convert_to_list(cls, value: Any) -> Any:
        if value is None or value is False:
            return None
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("proctor", mode="before")
    @classmethod
    def _parse_proctor_weight(cls, value: Any) -> Any:
        return 1 if value is True else None if value == 0 else value

    @property
    def seeds(self) -> Seeds:
        """Each of the three seeds, which defaults to `seed`."""
        explicit_seeds = self.body_seed, self.embedding_seed, self.data_seed
        return Seeds(*(self.seed if seed is None else seed for seed in explicit_seeds))

    @property
    def initial_seeds(self) -> Seeds:
        """The seeds that the model and the other components are constructed with."""
        return self.seeds

    @property
    def color_task(self) -> TaskSpec:
        """`task`, for code that supports only the color task."""
        return require_color_task(self.task)

    @property
    def examples(self) -> tuple[int, ...]:
        """Each k that training draws, for the color task."""
        return tuple(sorted(self.train_examples or [self.color_task.examples]))

    @property
    def all_losses(self) -> dict[str, Component]:
        """Every loss besides the task's, in the order that they are added up."""
        proctor = Component("loss", "proctor", {"weight": self.proctor})
        return dict(sorted((self.losses | ({"proctor": proctor} if self.proctor else {})).items()))

    @property
    def optimizer_component(self) -> Component:
        """`optimizer`, as a component."""
        optimizer = self.optimizer
        return Component("optimizer", optimizer) if isinstance(optimizer, str) else optimizer

    @property
    def components(self) -> list[Component]:
        """The components that are not built in."""
        model = self.model if isinstance(self.model, Component) else None
        losses, hooks = self.losses.values(), self.hooks.values()
        return filter_custom(
            [model, self.optimizer_component, *losses, *self.task.components, *hooks]
        )

    @property
    def model_components(self) -> list[Component]:
        """The components that decide what the trained model computes."""
        return [component for component in self.components if component.kind in ("model", "hook")]

    @property
    def needs_line_data(self) -> bool:
        """Whether its batches need what a loss or a hook may know of each line."""
        return bool(self.losses or self.hooks)

    @property
    def default_evaluation(self) -> ResolvedEvaluation:
        """What the run is scored on, unless another evaluation is requested."""
        return ResolvedEvaluation(task=self.task, contexts=self.evaluation.contexts)

    def is_bare(self, step: int) -> bool:
        """Return whether `step` trains on bare lines. Every twelfth step has whole lines."""
        return step < self.steps * (self.bare_until or 0) and step % FULL_LINE_INTERVAL > 0

    @property
    def row_tokens(self) -> int:
        """About how many tokens a row of a batch has."""
        if isinstance(self.task, SequenceTaskSpec):
            return self.task.estimated_length
        return CROP_LENGTH if self.rows == "crops" else PAIR_TOKENS * (max(self.examples) + 1)

    @property
    def lines_per_row(self) -> float:
        """How many lines the tokens of a row would fill, on average."""
        if self.rows == "lines":
            return 1
        return sum(CROP_LENGTH / (PAIR_TOKENS * (k + 1)) for k in self.examples) / len(
            self.examples
        )

    @property
    def shape(self) -> ModelSpec:
        """For estimates. A user's model is taken to be about as large as the default one."""
        return self.model if isinstance(self.model, ModelSpec) else ModelSpec()

    @property
    def timing_key(self) -> tuple[Any, ...]:
        """The settings that decide how long a step takes."""
        shape = str(self.model), self.batch, self.row_tokens, self.bare_until
        additions = *self.all_losses, *self.hooks
        return *shape, self.loss, self.targets, self.optimizer_component.use, *additions

    @property
    def estimated_step_seconds(self) -> float:
        """An estimate of a compiled step on two CPU cores: overhead plus arithmetic."""
        cost = 1e-10 if self.rows == "crops" else 5e-11  # long rows spend more on attention
        return 0.003 + cost * self.batch * self.row_tokens * self.shape.block_parameters

    @property
    def estimated_total_step_seconds(self) -> float:
        """That estimate plus a sequence task's attention, of which compiling saves little."""
        pair_count = self.batch * self.row_tokens**2 * self.shape.depth
        attention_seconds = 0 if isinstance(self.task, TaskSpec) else 5e-8 * pair_count
        return self.estimated_step_seconds + attention_seconds


def _normalize_losses(settings: dict[str, Any], context: ParseContext) -> None:
    """Parse `settings["losses"]` in place. Drop each loss of weight 0, and its columns."""
    tables = settings.get("losses")
    if not isinstance(tables, dict):
        return
    losses, disabled_names = {}, set()
    for name, table in tables.items():
        try:
            loss = (
                None
                if table is False or table is None
                else Component.parse(table, "loss", context.code_directory)
            )
        except ValueError as error:
            raise ValueError(f"losses.{name}: {error}") from None
        weight = loss.settings.get("weight", 1) if loss else 0
        if isinstance(weight, bool) or not isinstance(weight, int | float):
            raise ValueError(f"losses.{name}.weight should be a number, not {weight!r}")
        if not loss or weight == 0:
            disabled_names.add(name.lower())
        elif (name, loss.use, loss.digest) == ("proctor", "proctor", None):
            settings["proctor"] = weight
        else:
            losses[name] = replace(loss, settings=loss.settings | {"weight": weight})
    settings["losses"] = losses
    _drop_schedule_columns(settings, disabled_names)


def _normalize_hooks(settings: dict[str, Any], context: ParseContext) -> None:
    """Parse `settings["hooks"]` in place. Drop each hook that is false, and its columns."""
    hooks = parse_hooks(settings.get("hooks") or {}, context.code_directory)
    settings["hooks"] = {name: hook for name, hook in hooks.items() if hook}
    _drop_schedule_columns(settings, {name.lower() for name, hook in hooks.items() if not hook})


def _drop_schedule_columns(settings: dict[str, Any], disabled_names: set[str]) -> None:
    if disabled_names and isinstance(schedule := settings.get("schedule"), Dopesheet):
        columns = {
            key: col
            for key, col in schedule.columns.items()
            if key.partition(".")[0] not in disabled_names
        }
        settings["schedule"] = schedule.model_copy(update={"columns": columns})


def _apply_sequence_defaults(settings: dict[str, Any], explicit: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` for a sequence task. Raise if `explicit` enables a color task's setting."""
    model = settings.get("model", {})
    enabled = [
        k
        for k, off in COLOR_SETTINGS.items()
        if (value := explicit.get(k)) is not False and value not in (off, None)
    ]
    if not isinstance(model, Component):
        model = model.model_dump(exclude_unset=True) if isinstance(model, ModelSpec) else model
        enabled += ["model.newline_mask"] * bool(model.get("newline_mask"))
        settings = {"embedding_offset": 1.0} | settings | {"model": model | {"newline_mask": False}}
    if enabled:
        raise ValueError(f"only the color task has {', '.join(enabled)}, and task.use is another")
    return SEQUENCE_DEFAULTS | settings | COLOR_SETTINGS
