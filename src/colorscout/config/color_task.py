"""The color task's settings: its ops, the examples in a context, and their noise."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationInfo, field_serializer, model_validator

from colorscout.components.component import Component
from colorscout.config.base import Integer, ParseContext, Real, Spec, UnitInterval
from colorscout.config.fields import Op, is_name
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.errors import UserError, format_suggestion
from colorscout.plain_data import to_plain_data

OPS = (
    "mix",
    "screen",
    "multiply",
    "lighten",
    "darken",
    "difference",
    "exclusion",
    "hsvmix",
    "hue-hsv",
    "sat-hsv",
    "value-hsv",
)
DEFAULT_CONTEXT_COUNT = 2000
PAIR_TOKENS = 6  # `a ? b = y ,`
ROLES = {"a": 0, "b": 2, "equals": 3, "answer": 4}  # each role's position in its pair
CROP_LENGTH = 96  # tokens in a row that is cropped from a stream of lines
# The run settings that only this task has, each with the value that turns it off.
COLOR_SETTINGS: dict[str, Any] = {
    "data": "fresh",
    "corpus_lines": 300_000,
    "rows": "lines",
    "train_examples": None,
    "noise_ramp": None,
    "op_weights": None,
    "bare_until": None,
    "shuffle_colors": False,
}
MAX_OPS = 64
MAX_CONTEXTS = 1_000_000
MAX_PAIRS = 20_000_000  # examples and queries, over all the contexts of one set

type Prior = tuple[tuple[str, Annotated[Real, Field(gt=0, le=1e12)]], ...]


def check_size(contexts: int, examples: int) -> None:
    """Raise if a set of `contexts` contexts of `examples` examples is empty or too large."""
    if not 1 <= contexts <= MAX_CONTEXTS or contexts * (examples + 1) > MAX_PAIRS:
        raise UserError(
            f"{contexts:,} contexts of {examples} examples is out of range: a set holds from 1 to "
            f"{MAX_CONTEXTS:,} contexts, and at most {MAX_PAIRS:,} examples and queries"
        )


class TaskSpec(Spec):
    """The color task. The defaults are the center condition."""

    probe_targets: ClassVar[tuple[str, ...]] = ("op", "posterior")  # the first is the default

    examples: Integer = Field(default=3, ge=0, le=256)
    """k, the number of examples in a context."""
    replacement: UnitInterval = 0.3
    """ρ, the probability that another op answers an example."""
    uniform_noise: UnitInterval = 0.02
    """κ, the probability that a random color does."""
    ops: tuple[str, ...] = Field(default=OPS, min_length=1, max_length=MAX_OPS)
    """Names of built-in ops, or ops of your own."""
    own_ops: tuple[Op, ...] = ()  # those that were given in `ops` as components
    prior: Prior | None = None
    """Each op's weight as the true one, as a list, or a table such as `{ screen = 18 }` in which
    other ops have weight 1. It turns `op_weights` off.
    """

    # A constructor that gets `use` returns the spec of that task instead.
    def __new__(cls, **settings: Any) -> Any:
        if "use" in settings:
            return SequenceTaskSpec.parse(settings, Path())
        return super().__new__(cls)

    @model_validator(mode="before")
    @classmethod
    def _parse_ops(cls, raw_value: Any, info: ValidationInfo) -> Any:
        """Parse `ops` and `prior`. The built-in ops come first, in their standard order."""
        if not isinstance(raw_value, dict):
            return raw_value
        directory = ParseContext.from_info(info).code_directory
        ops = parse_ops(raw_value.get("ops", OPS), directory)
        if not isinstance(ops, list):
            return raw_value
        stored_ops = [Component.parse(op, "op", directory) for op in raw_value.get("own_ops", ())]
        built_in_ops, custom_ops = [], []
        for op in ops:
            if isinstance(op, str):
                name = op.strip().lower()
                matches = [candidate for candidate in stored_ops if candidate.name.lower() == name]
                if matches:
                    custom_ops += matches
                elif name in OPS:
                    built_in_ops.append(name)
                else:
                    raise ValueError(f"unknown op {name!r}; {format_suggestion(name, OPS)}")
            else:
                custom_ops.append(op)
                if (name := op.name).lower() in (*OPS, "all") or not is_name(name):
                    raise ValueError(f'an op cannot be called {name!r}; give it name = "another"')
        names = [*sorted(built_in_ops, key=OPS.index), *(op.name for op in custom_ops)]
        for name in names:
            if sum(other.lower() == name.lower() for other in names) > 1:
                raise ValueError(f"the op {name!r} is listed twice")
        prior = _parse_prior(raw_value.get("prior"), ops, names)
        return raw_value | {"ops": names, "own_ops": custom_ops, "prior": prior}

    @field_serializer("prior")
    def _serialize_prior(self, prior: Prior | None) -> dict[str, float] | None:
        return None if prior is None else dict(prior)

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        self.check_replacement(self.replacement)
        return self

    def check_replacement(self, rate: float) -> None:
        """Raise if `rate` is not a possible value of `replacement` for this task."""
        if rate + self.uniform_noise > 1 + 1e-12:
            raise ValueError(
                f"replacement {rate} and uniform_noise {self.uniform_noise} add up to more than 1"
            )
        if rate > 0 and len(self.ops) == 1:
            raise ValueError(
                f"replacement={rate} requires at least 2 ops, not 1; set replacement to 0"
            )

    def check_context_count(self, count: int) -> None:
        """Raise if a set of `count` contexts would be too large."""
        check_size(count, self.examples)

    def to_data(self) -> dict[str, Any]:
        """Return the form in which a store records it."""
        return self.model_dump(mode="json")

    @property
    def group_count(self) -> int:
        """What `evaluation.contexts` is multiplied by: a held-out set has that many for each op."""
        return len(self.ops)

    @property
    def components(self) -> list[Component]:
        """The user's ops."""
        return list(self.own_ops)

    @property
    def all_ops(self) -> tuple[str, ...]:
        """The full list, which op indices refer to: the eleven, then the task's own."""
        return (*OPS, *(op.name for op in self.own_ops))

    @property
    def op_indices(self) -> list[int]:
        """Each op's index in the full list."""
        return [self.all_ops.index(op) for op in self.ops]

    @property
    def prior_weights(self) -> list[float]:
        """The unnormalised prior of each of `ops`."""
        weights = dict(self.prior or ())
        return [weights.get(op, 1.0) for op in self.ops]

    @property
    def normalized_prior(self) -> list[float] | None:
        """The probability of each of `ops`, or None if the prior is uniform."""
        weights = self.prior_weights
        if len(set(weights)) == 1:
            return None
        return [float(f"{weight / sum(weights):.12g}") for weight in weights]

    def apply_changes(
        self, changes: dict[str, Any], context: ParseContext | None = None
    ) -> TaskSpec:
        """Return a copy with `changes`. Ops that remain keep their weights in the prior."""
        task = TaskSpec.parse(dict(self) | {"prior": None} | changes, "task", context)
        if "prior" in changes or self.prior is None:
            return task
        prior = tuple((op, weight) for op, weight in self.prior if op in task.ops)
        return task.model_copy(update={"prior": prior or None})

    def get_effective_settings(self) -> dict[str, Any]:
        """Return its part of a run's id."""
        custom_ids = [op.identity for op in self.own_ops] or None
        prior = {"prior": self.normalized_prior} if self.normalized_prior else {}
        return self.model_dump(mode="json", exclude={"prior"}) | {"own_ops": custom_ids} | prior

    def __str__(self) -> str:
        ops = "" if self.ops == OPS else f", with the ops {', '.join(self.ops)}"
        if prior := self.normalized_prior:
            ops += ", with the prior " + " : ".join(f"{probability:.4g}" for probability in prior)
        return f"k = {self.examples}, ρ = {self.replacement}, κ = {self.uniform_noise}{ops}"


def parse_ops(raw_ops: Any, directory: Path | None) -> Any:
    """Return a list of names and components for any form of `task.ops`; or else `raw_ops`."""
    ops = to_plain_data(raw_ops)
    if isinstance(ops, str):
        ops = ops.replace(",", " ").split()
    if not isinstance(ops, list | set | frozenset):
        return raw_ops

    def parse_op(op: Any) -> str | Component:
        if isinstance(op, dict) and op.keys() == {"use"} and op["use"] in OPS:
            op = op["use"]
        return op if isinstance(op, str) and ":" not in op else Component.parse(op, "op", directory)

    return list(map(parse_op, ops))


def _parse_prior(raw_prior: Any, listed_ops: list[str | Component], names: list[str]) -> Any:
    """Return (op, weight) pairs for a table, or for a list in the order of `listed_ops`."""
    prior = to_plain_data(raw_prior)
    if prior is None or prior is False:
        return None
    if isinstance(prior, list) and not all(isinstance(item, list) for item in prior):
        if len(prior) != len(listed_ops):
            raise ValueError(f"prior has {len(prior)} weights, and the task has {len(names)} ops")
        listed_names = (op if isinstance(op, str) else op.name for op in listed_ops)
        prior = dict(zip(listed_names, prior, strict=True))
    if not isinstance(prior, list | dict):
        raise ValueError(
            f"prior is {prior!r}; it should be a table, as in {{ mix = 3 }}, or a list"
        )
    weights = {str(op).strip().lower(): weight for op, weight in dict(prior).items()}
    if unknown := sorted(weights.keys() - {name.lower() for name in names}):
        raise ValueError(
            f"prior names {unknown[0]!r}, which the task lacks; "
            f"{format_suggestion(unknown[0], names)}"
        )
    return [(name, weights[name.lower()]) for name in names if name.lower() in weights]


def parse_role(role: str) -> tuple[int, str]:
    """Return a role's position in its pair, and its prefix: "query", "example" or ""."""
    choices = [prefix + name for prefix in ("", "query.", "example.") for name in ROLES]
    if role not in choices:
        raise UserError(f"there is no role {role!r}; {format_suggestion(role, choices)}")
    prefix, _, name = role.rpartition(".")
    return ROLES[name], prefix


def require_color_task(task: object) -> TaskSpec:
    """Return `task` if it is the color task, and otherwise raise."""
    if not isinstance(task, TaskSpec):
        raise UserError(f"this is defined only for the color task, not for {task}")
    return task
