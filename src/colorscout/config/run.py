"""A run: its recipe, the run that it starts from if any, and the id that follows from them."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from colorscout.components.binding import Behavior, Binding
from colorscout.components.component import Component, filter_custom
from colorscout.components.inputs import hash_inputs
from colorscout.config import checks, schedule
from colorscout.config.base import Integer, ParseContext, Spec, resolve_step
from colorscout.config.dopesheet import Floats
from colorscout.config.evaluation import EvaluationSpec
from colorscout.config.fields import Transform
from colorscout.config.initial_weights import CONTENT_KEY, InitialWeights
from colorscout.config.model import ModelSpec, Seeds
from colorscout.config.recipe import SEED_KEYS, Recipe
from colorscout.config.task import has_same_vocabulary
from colorscout.errors import UserError
from colorscout.files import compute_digest
from colorscout.plain_data import to_plain_data

NUMERICS_VERSION = 1  # part of every run id: raise it when the maths of training changes
MAX_ANCESTORS = 20


def _parse_binding(raw_value: Any, info: ValidationInfo) -> Binding | None:
    if isinstance(raw_value, str) and ParseContext.from_info(info).stored and raw_value.isalnum():
        return Binding(raw_value)
    if raw_value is not None and not isinstance(raw_value, Binding):
        raise ValueError("it is not a setting")
    return None  # a spec that is constructed from another's fields is a new run


BindingField = Annotated[
    Binding | None,
    PlainValidator(_parse_binding),
    PlainSerializer(lambda binding: binding and binding.run_id),
]


InitField = Annotated[
    InitialWeights | None,
    PlainValidator(lambda value: value),  # `_read_initial_weights` has parsed it
    PlainSerializer(lambda weights: weights and weights.to_data()),
]


class Start(Spec):
    """The trunk of a branch, and the step at which the branch starts."""

    run: RunSpec
    at: Integer  # given as a step or a fraction; by default the trunk's end
    transform: Transform | None = None  # f(model), which changes the trunk's weights in place

    @model_validator(mode="before")
    @classmethod
    def _resolve_step(cls, raw_value: Any, info: ValidationInfo) -> Any:
        raw_value = (
            {"run": raw_value} if isinstance(raw_value, RunSpec) else to_plain_data(raw_value)
        )
        if not isinstance(raw_value, dict) or "run" not in raw_value:
            return raw_value
        trunk = RunSpec.model_validate(raw_value["run"], context=info.context)
        return raw_value | {"run": trunk, "at": resolve_step(raw_value.get("at", 1.0), trunk.steps)}


class RunSpec(Recipe):
    """All the settings of one run, including the run that it starts from, if any."""

    start: Start | None = None
    """The `run` to branch from, the step `at`, and any `transform` of its weights."""
    donor: RunSpec | None = None
    """The run whose embedding this one starts from."""
    donor_untrained: StrictBool = False
    """Take the donor's initial embedding, not its final one."""
    init: InitField = None
    """A model file to start from."""
    # Set by `store.binding` for a run with components. It is not a setting.
    binding: BindingField = Field(default=None, repr=False)

    @field_validator("donor", "start", mode="before")
    @classmethod
    def _convert_false_parent(cls, value: Any) -> Any:
        return None if value is False else value

    @model_validator(mode="before")
    @classmethod
    def _read_initial_weights(cls, raw_value: Any, info: ValidationInfo) -> Any:
        """The file gives the shape of the built-in model, unless the settings do."""
        if not isinstance(raw_value, dict) or "init" not in raw_value:
            return raw_value
        if raw_value["init"] is None or raw_value["init"] is False:
            return raw_value | {"init": None}
        init = InitialWeights.parse(raw_value["init"], ParseContext.from_info(info).code_directory)
        model = raw_value.get("model", {})
        if isinstance(model, dict) and "use" not in model:
            model = init.shape | model
        return raw_value | {"init": init, "model": model}

    @model_validator(mode="after")
    def _check_settings(self, info: ValidationInfo) -> Self:
        checks.check_settings(self, ParseContext.from_info(info))
        _check_donor(self)
        _check_start(self)
        _check_init(self)
        if not ParseContext.from_info(info).stored:
            _check_branch_initialization(self)
        return self

    @property
    def components(self) -> list[Component]:
        """The components that are not built in."""
        return super().components + filter_custom([self.start.transform if self.start else None])

    @property
    def first_step(self) -> int:
        return self.start.at if self.start else 0

    @property
    def trained_step_count(self) -> int:
        """The number of steps that it trains itself, without a trunk's."""
        return self.steps - self.first_step

    @property
    def initial_seeds(self) -> Seeds:
        """A branch is constructed as its trunk was, since a checkpoint may not hold everything."""
        return self.start.run.initial_seeds if self.start else self.seeds

    @property
    def behavior(self) -> Behavior:
        return self.binding.behavior if self.binding else Behavior()

    @property
    def restart_reason(self) -> str | None:
        """Why the run can have no checkpoints, if so."""
        return self.binding.restart_reason if self.binding else None

    @property
    def parent(self) -> tuple[RunSpec, int] | None:
        """The run that must have been trained, and how far, before this one can start."""
        if self.start:
            return self.start.run, self.start.at
        if self.donor and self.donor_untrained:
            return self.donor.parent
        return (self.donor, self.donor.steps) if self.donor else None

    def iter_ancestors(self) -> Iterator[RunSpec]:
        """Yield its trunk or donor, then that run's, and so on."""
        if parent := self.parent:
            yield parent[0]
            yield from parent[0].iter_ancestors()

    def copy_unvalidated(self, **changes: Any) -> RunSpec:
        """Return a copy with `changes`, which are not validated."""
        return RunSpec.model_construct(**dict(self) | changes)

    def copy_without_seeds(self) -> RunSpec:
        """Return a copy with default seeds, which is equal for all the runs of one arm."""
        start = self.start and self.start.model_copy(
            update={"run": self.start.run.copy_without_seeds()}
        )
        donor = self.donor and self.donor.copy_without_seeds()
        return self.copy_unvalidated(
            **dict.fromkeys(SEED_KEYS)
            | {"seed": 0, "donor": donor, "start": start, "binding": None}
        )

    def build_schedule_tables(self) -> dict[str, Floats]:
        """Return the value at every step of each scheduled quantity, by name."""
        return schedule.build_schedule_tables(self)

    def get_effective_settings(self) -> dict[str, Any]:
        """Return the settings that decide training, with explicit seeds, and None if unused."""
        settings = self.model_dump(
            mode="json", exclude={"recipe", "seed", "donor", "start", "evaluation", "binding"}
        )
        settings |= {f"{part}_seed": seed for part, seed in self.seeds._asdict().items()}
        settings |= {
            "donor": self.donor and self.donor.id,
            "start": self.start and {"run": self.start.run.id, "at": self.start.at},
            "train_examples": sorted(self.train_examples or ()),
        }
        if self.start and self.start.transform:
            settings["start"]["transform"] = self.start.transform.to_data()
        is_fully_initialized = self.init and isinstance(self.model, ModelSpec)
        unused = {
            "corpus_lines": self.data != "corpus",
            "muon_ratio": self.optimizer_component.use not in ("muon", "mixed-muon"),
            "embedding_seed": self.donor
            or self.start
            or self.init
            or isinstance(self.model, Component),
            "body_seed": self.start or is_fully_initialized,
            "embedding_offset": self.init,
            "logit_scale": is_fully_initialized,
            "init": self.start,
            "losses": not self.losses,
            "hooks": not self.hooks,
            "train_examples": not self.train_examples
            or self.examples == (self.color_task.examples,),
        }
        return {key: None if unused.get(key) else value for key, value in settings.items()}

    @property
    def id(self) -> str:
        """A hash of the effective settings; once bound, of its components' inputs too."""
        return self.binding.run_id if self.binding else self.compute_hash()

    @property
    def rateless(self) -> str:
        """A hash of its settings apart from `lr` and `warmup`, for the LR finder's results."""
        inputs = self.binding and self.binding.inputs and hash_inputs(self.binding.inputs)
        return self.compute_hash(lr=None, warmup=None, inputs=inputs or None)

    def compute_hash(self, **replaced: Any) -> str:
        """Return a hash of the effective settings, with `replaced` substituted."""

        def drop_disabled(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return {
                k: drop_disabled(v) for k, v in value.items() if v is not None and v is not False
            }

        settings = self.get_effective_settings()
        if self.start and self.start.transform:
            settings["start"]["transform"] = self.start.transform.identity
        settings |= {
            "evaluation": EvaluationSpec().model_dump(),  # a constant, which published ids hold
            "task": self.task.get_effective_settings(),
            "optimizer": self.optimizer_component.identity,
            "losses": {name: loss.identity for name, loss in self.losses.items()} or None,
            "hooks": {name: hook.identity for name, hook in self.hooks.items()} or None,
            "init": settings["init"] and settings["init"][CONTENT_KEY],
            **replaced,
        }
        if isinstance(self.model, Component):
            settings["model"] = self.model.identity
        # Seeds that agree are written as one.
        seed = self.seeds.data
        distinct = {k: v for k, v in settings.items() if k not in SEED_KEYS or v != seed}
        return compute_digest(
            {"numerics": NUMERICS_VERSION, **drop_disabled(distinct), "seed": seed}
        )


def _check_donor(spec: RunSpec) -> None:
    depth, ancestor = 0, spec
    while parent := ancestor.donor or (ancestor.start and ancestor.start.run):
        depth, ancestor = depth + 1, parent
    if depth > MAX_ANCESTORS:
        raise UserError(f"a chain of donors and trunks holds at most {MAX_ANCESTORS}")
    if not (donor := spec.donor):
        if spec.donor_untrained:
            raise UserError("donor_untrained is set, but there is no donor")
        return
    if spec.embedding_seed is not None or spec.start:
        other = "start" if spec.start else "embedding_seed"
        raise UserError(f"donor and {other} both decide the first embedding; keep one")
    if not (isinstance(spec.model, ModelSpec) and isinstance(donor.model, ModelSpec)):
        raise UserError("donor requires the built-in model in both runs")
    if not has_same_vocabulary(spec.task, donor.task):
        raise UserError(f"the donor's task, {donor.task}, has another vocabulary than {spec.task}")
    if donor.start and spec.donor_untrained:
        raise UserError("a branch has no untrained embedding; name its trunk as the donor")
    if donor.model.width != spec.model.width:
        raise UserError(
            f"the donor's rows have width {donor.model.width}, "
            f"and this model needs {spec.model.width}"
        )


def _check_init(spec: RunSpec) -> None:
    if not spec.init:
        return
    if spec.donor or (spec.start and spec.start.run.init != spec.init):
        other = "donor" if spec.donor else "start"
        raise UserError(f"init and {other} both decide the first weights; keep one")
    if isinstance(spec.model, ModelSpec):
        spec.init.check_model(spec.model)
        for key in ("body_seed", "embedding_seed"):
            if getattr(spec, key) is not None:
                raise UserError(f"{key} has no effect, as init gives the first weights; remove it")


def _check_start(spec: RunSpec) -> None:
    if not spec.start:
        return
    trunk, at = spec.start.run, spec.start.at
    if not trunk.first_step <= at <= trunk.steps:
        raise UserError(
            f"start.at is step {at:,}, but its trunk goes from {trunk.first_step:,} to "
            f"{trunk.steps:,}"
        )
    if spec.steps <= at:
        raise UserError(
            f"it starts at step {at:,} and ends at {spec.steps:,}, so there is nothing to train; "
            "steps counts from the start of the trunk, so raise it, or lower start.at"
        )
    matches = {
        "model": _get_architecture(spec) == _get_architecture(trunk),
        "vocabulary": has_same_vocabulary(spec.task, trunk.task),
        "logit_scale": spec.logit_scale == trunk.logit_scale,
        "optimizer": spec.optimizer_component.use == trunk.optimizer_component.use,
    }
    if differing := [key for key, is_same in matches.items() if not is_same]:
        raise UserError(
            "a branch takes its trunk's weights and optimizer state, so it needs the trunk's "
            + " and ".join(differing)
        )


def _check_branch_initialization(spec: RunSpec) -> None:
    """Refuse settings of the first weights that differ from the trunk's, as they do nothing."""
    if not spec.start:
        return
    trunk = spec.start.run
    trunk_values = {
        "body_seed": trunk.initial_seeds.body,
        "embedding_seed": trunk.initial_seeds.embedding,
        "embedding_offset": trunk.embedding_offset,
    }
    for key, trunk_value in trunk_values.items():
        if (value := getattr(spec, key)) not in (None, trunk_value):
            raise UserError(
                f"{key}={value} has no effect in a branch, which starts from its trunk's weights; "
                "set it in the trunk"
            )


def _get_architecture(spec: RunSpec) -> object:
    """Return what must be equal for weights to be loadable. A user's model is tried later."""
    model = spec.model
    return model.model_dump(exclude={"newline_mask"}) if isinstance(model, ModelSpec) else model.use
