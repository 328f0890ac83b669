"""The base class of every spec: frozen, strictly typed, and with clear validation errors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from colorscout.errors import UserError, format_suggestion
from colorscout.plain_data import to_plain_data

# Rounded to twelve digits, so that 3 * 1e-4 and 3e-4 give the same run id.
Real = Annotated[
    float,
    Field(strict=True, allow_inf_nan=False),
    AfterValidator(lambda value: float(f"{value:.12g}") + 0.0),
]
UnitInterval = Annotated[Real, Field(ge=0, le=1)]
Integer = Annotated[  # accepts 1e3, but not true
    int,
    Field(strict=True),
    BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x),
]

type Settings = dict[str, Any]  # flat, with dotted keys such as "model.width"


class ParseContext(NamedTuple):
    """Where settings come from. The default context gives them no access to code."""

    code_directory: Path | None = None  # set only for settings that the user wrote
    stored: bool = False  # read from a store, and so exempt from checks that were added later

    @classmethod
    def from_info(cls, info: ValidationInfo) -> ParseContext:
        """Return the context given to `Spec.parse`, or the user's if a constructor was called."""
        return info.context or USER_CONTEXT

    @property
    def directory(self) -> Path:
        """The directory that paths in the settings are relative to."""
        return self.code_directory or Path()


USER_CONTEXT = ParseContext(Path())


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, settings: Any, location: str, context: ParseContext | None = None) -> Self:
        """Return the validated `settings`, or raise a `UserError` that starts with `location`."""
        try:
            return cls.model_validate(settings, context=context or ParseContext())
        except ValidationError as error:
            raise UserError(format_validation_error(error, location)) from None

    @classmethod
    def list_setting_names(cls) -> list[str]:
        """Return every key, with dotted keys for nested tables."""
        names = [name for name, field in cls.model_fields.items() if field.repr]
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Spec):
                names += [f"{name}.{inner}" for inner in field.default.list_setting_names()]
        return names

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and cls.model_config["extra"] == "forbid":
            for key in settings:
                if key not in cls.model_fields:
                    names = cls.list_setting_names()
                    dotted_key = next((name for name in names if name.endswith(f".{key}")), key)
                    raise ValueError(f"unknown key {key!r}; {format_suggestion(dotted_key, names)}")
        return to_plain_data(settings)


def flatten_table(table: Mapping[str, Any]) -> Settings:
    """Return a nested `table` with dotted keys, such as "model.width"."""
    flat: Settings = {}
    for key, value in table.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{inner}": item for inner, item in flatten_table(value).items()}
        else:
            flat[key] = value
    return flat


def resolve_step(value: float, steps: int) -> int:
    """Return `value` as a step. An integer is one; a float up to 1.0 is a fraction of `steps`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e15:
        raise UserError(f"{value!r} should be a step, as 500 is, or a fraction, as 0.5 is")
    if isinstance(value, float) and value <= 1:
        return round(value * steps)
    if value != int(value):
        raise UserError(f"{value} is neither a whole step nor a fraction up to 1")
    return int(value)


def format_validation_error(error: ValidationError, location: str = "") -> str:
    """Return the first problem in `error` as `location: key: message`."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        message = f"{problem['msg'].lower()}, not {problem['input']!r}"
    return ": ".join(filter(None, [location, ".".join(map(str, problem["loc"])), message]))
