"""The requested device, precision and parallelism. They are validated even if nothing trains."""

from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, ValidationInfo, field_validator

from colorscout.config.base import Integer, Spec
from colorscout.errors import format_suggestion

CHOICES = {"device": ("auto", "cpu", "cuda"), "precision": ("auto", "float32", "bf16")}


class Hardware(Spec):
    device: str = "auto"
    precision: str = "auto"
    threads: Annotated[Integer, Field(ge=1, le=1024)] | None = None
    jobs: Annotated[Integer, Field(ge=1, le=256)] | None = None
    compiled: StrictBool | None = None

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Return the validated `options`, or raise a `UserError`."""
        return cls.parse(options, "")

    @field_validator(*CHOICES, mode="before")
    @classmethod
    def _check_choice(cls, raw_value: Any, info: ValidationInfo) -> str:
        if (name := str(raw_value).lower()) not in (choices := CHOICES[str(info.field_name)]):
            raise ValueError(
                f"unknown {info.field_name} {raw_value!r}; {format_suggestion(name, choices)}"
            )
        return name

    @property
    def explicit(self) -> dict[str, Any]:
        """The choices that affect rounding, except those that were left to their defaults."""
        return self.model_dump(exclude={"jobs"}, exclude_defaults=True)
