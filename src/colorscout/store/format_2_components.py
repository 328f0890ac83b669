"""Finding the runs with components that store format 2 holds.

Their ids cover every local module that a component's import statements name, at any depth, and
nothing else that the code reads.
"""

import ast
import importlib.util
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from colorscout.components.component import Component
from colorscout.components.paths import find_local_module
from colorscout.components.source import (
    SourceCode,
    find_imports,
    normalize_source,
    read_module_text,
)
from colorscout.config.color_task import TaskSpec
from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.files import compute_digest

MAX_MODULES = 500  # format 2 refused more


def compute_format_2_id(spec: RunSpec) -> str:
    """Return the id that `spec` had in format 2, which knew only the color task."""

    def convert_component(value: Any) -> Any:
        if not isinstance(value, Component) or not isinstance(code := value.code, SourceCode):
            return value
        texts = {name: normalize_source(text) for name, (_, text) in _gather_modules(code).items()}
        entry_text = texts.pop(code.module_name)
        helper_texts = {name: text for name, text in texts.items() if text}
        return replace(value, digest=compute_digest([code.name, entry_text, helper_texts]))

    task = spec.task
    if isinstance(task, TaskSpec):
        task = task.model_copy(update={"own_ops": tuple(map(convert_component, task.own_ops))})
    return spec.copy_unvalidated(
        model=convert_component(spec.model),
        optimizer=convert_component(spec.optimizer),
        losses={name: convert_component(loss) for name, loss in spec.losses.items()},
        task=task,
    ).compute_hash()


def list_format_2_modules(spec: RunSpec) -> set[Path]:
    """Return the source files that the format 2 id of `spec` covers."""
    codes = [c.code for c in spec.components if isinstance(c.code, SourceCode)]
    return {path for code in codes for path, _ in _gather_modules(code).values()}


def _gather_modules(code: SourceCode) -> dict[str, tuple[Path, str]]:
    """Return the path and the text of each module, by its name."""
    modules: dict[str, tuple[Path, str]] = {}
    pending = [code.module_name]
    while pending and len(modules) <= MAX_MODULES:
        name = pending.pop()
        is_entry = name == code.module_name
        path = code.path if is_entry else find_local_module(name, code.directory)
        if name in modules or not path:
            continue
        modules[name] = path, code.text
        if not is_entry:
            with suppress(UserError):  # a file that format 2 could not read either
                modules[name] = path, read_module_text(path)
        parent = name.rpartition(".")[0]
        pending += [parent] if parent else []
        for node in find_imports(modules[name][1]):
            if isinstance(node, ast.Import):
                pending += [alias.name for alias in node.names]
                continue
            with suppress(ImportError):
                package = name if path.name == "__init__.py" else parent
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                pending += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return modules
