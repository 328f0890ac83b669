"""A component: a loss, a model, a hook or other code, named by `use`, with its options.

Parsing never executes code. It reads code only for settings that come with a `directory`, which
settings from a store never have. Without code, a component cannot be loaded.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from colorscout.components.source import LibraryCode, SourceCode, read_file_code, read_module_code
from colorscout.errors import UserError, format_suggestion
from colorscout.files import compute_digest
from colorscout.plain_data import to_plain_data
lazy from colorscout.components.snapshot import ObjectCode, get_library_reference

type Kind = Literal["loss", "model", "optimizer", "op", "edit", "hook", "transform", "task"]
type Code = SourceCode | LibraryCode | ObjectCode

BUILT_IN: dict[Kind, dict[str, str]] = {
    "loss": {"proctor": "scoring.proctor:compute_penalty"},
    "model": {"ngpt": "model.ngpt:NGPT"},
    "optimizer": {
        "adam": "training.optimizers:create_adam",
        "muon": "training.optimizers:create_muon",
        "mixed-muon": "training.optimizers:create_mixed_muon",
    },
    "op": {},  # the eleven are named in config.color_task, and defined in tasks.color.ops
    "edit": {"project_out": "scoring.edits:project_out"},
    "hook": {"project_out": "scoring.edits:ProjectOutHook"},
    "transform": {},
    "task": {
        "urn": "tasks.sequence.dirichlet:Urn",
        "markov": "tasks.sequence.dirichlet:MarkovChain",
        "hmm": "tasks.sequence.hmm:HiddenMarkovModel",
        "mess3": "tasks.sequence.hmm:Mess3",
        "rrxor": "tasks.sequence.hmm:RandomRandomXor",
    },
}
# What colorscout passes to each kind, and the keys of its table that are not arguments.
PROVIDED_KEYWORDS = {"model": ("vocabulary", "seeds", "logit_scale"), "optimizer": ("lr",)}
RESERVED_KEYS = {"loss": ("weight",), "op": ("name",), "hook": ("at",)}
DIGEST_KEY = "@code"  # under which a store records the digest of a component's code

_trusted_code: dict[str, Code] = {}


@dataclass(frozen=True)
class Component:
    kind: Kind
    use: str
    settings: dict[str, Any] = field(default_factory=dict, hash=False)  # every other key
    digest: str | None = None  # of its code, unless it is built in
    code: Code | None = field(default=None, compare=False, repr=False)  # never stored
    answers: Callable[[], Any] | None = field(default=None, compare=False, repr=False)  # of an op

    @classmethod
    def parse(cls, raw_value: Any, kind: Kind, directory: Path | None) -> Component:
        """Parse a `use` value or a table. Paths are relative to `directory`, if there is one."""
        if isinstance(raw_value, Component):
            return raw_value
        settings = to_plain_data(raw_value) if isinstance(raw_value, dict) else {"use": raw_value}
        use, digest = settings.pop("use", None), settings.pop(DIGEST_KEY, None)
        for key, value in settings.items():
            if not _is_json_value(value):
                raise UserError(f"{key} is {value!r}; it should be numbers, text or lists of them")
        if callable(use) or (kind == "task" and hasattr(use, "sample_sequences")):
            reference = get_library_reference(use)
            built_in = {f"colorscout.{path}": name for name, path in BUILT_IN[kind].items()}
            if not reference:
                snapshot = ObjectCode(use)
                return cls(kind, snapshot.name, settings, snapshot.digest, snapshot)
            # An object, unlike text, cannot have come from a store.
            use, directory = built_in.get(reference, reference), directory or Path()
        if not isinstance(use, str):
            raise UserError(f'a {kind} needs `use`, as in use = "file.py:name"; it is {use!r}')
        if digest is None and use.lower() in BUILT_IN[kind]:
            return cls(kind, use.lower(), settings)._check_options()
        if digest or directory is None:
            return cls(kind, use, settings, str(digest))

        location, _, name = use.rpartition(":")
        if not (location and name):
            hint = f"; {format_suggestion(use, BUILT_IN[kind])}" if BUILT_IN[kind] else ""
            raise UserError(f"{use!r} is neither a built-in {kind} nor file.py:name{hint}")
        if location.endswith(".py"):
            code: Code = read_file_code(directory / Path(location).expanduser(), name)
            location = Path(location).name
        elif all(part.isidentifier() for part in location.split(".")):
            code = read_module_code(location, name, directory)
        else:
            raise UserError(f"{location!r} is neither a .py file nor the name of a module")
        return cls(kind, f"{location}:{name}", settings, code.digest, code)._check_options()

    @property
    def name(self) -> str:
        op_name = self.settings.get("name") if self.kind == "op" else None
        return str(op_name or self.use.rpartition(":")[2])

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments."""
        reserved = RESERVED_KEYS.get(self.kind, ())
        return {key: value for key, value in self.settings.items() if key not in reserved}

    @property
    def identity(self) -> str:
        """Its part of a run's id, which ignores its path and whether 1 is written 1.0."""
        if self.digest is None and not self.settings:
            return self.use
        return compute_digest([self.digest or self.use, _round_floats(self.settings)])

    def to_data(self) -> Any:
        """Return the form in which a store records it."""
        if self.digest is None and not self.settings and self.kind != "task":
            return self.use
        digest = {DIGEST_KEY: self.digest} if self.digest else {}
        return {"use": self.use, **self.settings, **digest}

    def with_answers(self, answers: Callable[[], Any]) -> Self:
        """Return a copy of an op whose table of answers comes from `answers`."""
        return replace(self, answers=answers)

    def trust(self) -> None:
        """Let stored evaluations with the same digest use this code, in this process."""
        if self.code:
            _trusted_code[self.code.digest] = self.code

    def get_code(self) -> Code | None:
        """Return its own code, or the trusted code with its digest."""
        if self.digest is None:
            module_name, _, name = BUILT_IN[self.kind][self.use].partition(":")
            return LibraryCode(f"colorscout.{module_name}", name)
        return self.code or _trusted_code.get(self.digest)

    def describe(self) -> str:
        """Return its kind, name and location, for a message."""
        return f"the {self.kind} {self.name}" + (f" ({self.code.location})" if self.code else "")

    def check_arguments(self, function: Any) -> None:
        """Raise if `function`, which is this component's loaded code, lacks one of its options."""
        try:
            parameters = inspect.signature(function).parameters
        except TypeError, ValueError:  # a native function, or an instance
            return
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        provided = PROVIDED_KEYWORDS.get(self.kind, ())
        for key in self.options:
            if key not in parameters:
                hint = format_suggestion(key, [name for name in parameters if name not in provided])
                raise UserError(f"{self.describe()} has no argument {key!r}; {hint}")

    def _check_options(self) -> Self:
        for key in self.options.keys() & PROVIDED_KEYWORDS.get(self.kind, ()):
            raise UserError(
                f"{key} is passed to the {self.kind} by the run; remove it from its table"
            )
        return self


def filter_custom(components: Iterable[Component | None]) -> list[Component]:
    """Return the components that are not built in."""
    return [component for component in components if component and component.digest]


def _is_json_value(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_json_value, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return abs(value) < float("inf")
    return value is None or isinstance(value, int | str)


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_round_floats, value))
    if isinstance(value, float):
        rounded = float(f"{value:.12g}")
        return int(rounded) if rounded.is_integer() else rounded
    return value
