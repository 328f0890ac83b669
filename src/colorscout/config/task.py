"""The `task` setting, which is the color task or a sequence task."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from colorscout.config.base import ParseContext
from colorscout.config.color_task import TaskSpec
from colorscout.config.sequence_task import SequenceTaskSpec

type AnyTaskSpec = TaskSpec | SequenceTaskSpec


def is_color_task(raw_value: Any) -> bool:
    """Return whether a `task` setting has no `use`, or has `use = "color"`."""
    use = raw_value.get("use", "color") if isinstance(raw_value, dict) else raw_value
    return isinstance(use, TaskSpec) or (isinstance(use, str) and use.lower() == "color")


def parse_task(raw_value: Any, context: ParseContext) -> AnyTaskSpec:
    """Return the spec of a `task` setting, which is a table, a `use` value or a spec."""
    if isinstance(raw_value, TaskSpec | SequenceTaskSpec):
        return raw_value
    if not is_color_task(raw_value):
        return SequenceTaskSpec.parse(raw_value, context.code_directory)
    items = raw_value.items() if isinstance(raw_value, dict) else ()
    return TaskSpec.model_validate({k: v for k, v in items if k != "use"}, context=context)


TaskField = Annotated[
    AnyTaskSpec,
    PlainValidator(lambda raw_value, info: parse_task(raw_value, ParseContext.from_info(info))),
    PlainSerializer(lambda task: task.to_data()),
]


def has_same_vocabulary(first: AnyTaskSpec, second: AnyTaskSpec) -> bool:
    """Return False if two tasks are known to have different tokens, without running user code."""
    if isinstance(first, TaskSpec) or isinstance(second, TaskSpec):
        return type(first) is type(second)
    return not (first.shape and second.shape) or first.shape[1] == second.shape[1]
