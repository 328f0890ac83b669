"""The pydantic field types that hold components."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from colorscout.components.component import Component, Kind
from colorscout.config.base import ParseContext
from colorscout.errors import UserError


def _create_validator(kind: Kind) -> PlainValidator:
    return PlainValidator(
        lambda raw_value, info: Component.parse(
            raw_value, kind, ParseContext.from_info(info).code_directory
        )
    )


SERIALIZER = PlainSerializer(Component.to_data)
Loss = Annotated[Component, _create_validator("loss"), SERIALIZER]
Op = Annotated[Component, _create_validator("op"), SERIALIZER]
EditComponent = Annotated[Component, _create_validator("edit"), SERIALIZER]
HookComponent = Annotated[Component, _create_validator("hook"), SERIALIZER]
Transform = Annotated[Component, _create_validator("transform"), SERIALIZER]


def is_name(text: str) -> bool:
    """Return whether `text` can be a column heading, and a part of a dotted key."""
    return re.fullmatch(r"\w[\w-]{0,99}", text) is not None


def parse_hooks(tables: Any, directory: Path | None) -> dict[str, Component | None]:
    """Return each hook of a `hooks` setting by name, with None for one that is set to false."""
    if not isinstance(tables, dict):
        raise UserError('hooks should be a table, as in hooks.NAME = { use = "…", at = "…" }')
    hooks: dict[str, Component | None] = {}
    for name, table in tables.items():
        try:
            hooks[name] = None if table is False or table is None else _parse_hook(table, directory)
            if not is_name(name):
                raise UserError(
                    "the name should be letters, digits, - and _; `at` names the submodule"
                )
        except UserError as error:
            raise UserError(f"hooks.{name}: {error}") from None
    return hooks


def _parse_hook(table: Any, directory: Path | None) -> Component:
    hook = Component.parse(table, "hook", directory)
    at = hook.settings.get("at")
    globs = at if isinstance(at, list) else [at]
    if not (globs and all(isinstance(glob, str) for glob in globs)):
        raise UserError(
            "a hook needs `at`, the submodules that it acts at, as in "
            f'at = "blocks.*.hook_resid_post"; it is {at!r}'
        )
    return hook
