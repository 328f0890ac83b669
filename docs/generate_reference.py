"""Write `reference.md` from the code's docstrings, defaults and help texts. `make docs` runs it."""

import ast
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import colorscout as cs
from colorscout.cli import main
from colorscout.config.recipe import Recipe
from colorscout.config.scout import ReportOptions, flatten_settings
from colorscout.formatting import format_setting

PATH = Path(__file__).with_name("reference.md")
SETTING_CLASSES = [
    ("", Recipe),
    ("", cs.RunSpec),
    ("task.", cs.TaskSpec),
    ("model.", cs.ModelSpec),
    ("evaluation.", cs.EvaluationSpec),
]


def read_attribute_docstrings(cls: type) -> dict[str, str]:
    """Return the string that follows each annotated attribute of `cls`, on one line."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    return {
        ast.unparse(node.target): " ".join(ast.literal_eval(following.value).split())
        for node, following in itertools.pairwise(ast.iter_child_nodes(definition))
        if isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def list_settings() -> Iterator[str]:
    """Yield a line for each setting of a run, with its defaults."""
    specs = {"": cs.RunSpec(), "reference: ": cs.RunSpec(recipe="reference")}
    specs["other tasks: "] = cs.RunSpec(task="urn")
    defaults = {
        name: spec.model_dump() | flatten_settings(spec, {}) for name, spec in specs.items()
    }
    for prefix, cls in SETTING_CLASSES:
        for name, description in read_attribute_docstrings(cls).items():
            key, texts = prefix + name, dict[str, str]()
            for preset, values in defaults.items():
                value = values.get(key, defaults[""].get(key))
                if value is None and key in ("corpus_lines", "muon_ratio"):  # which may be unused
                    value = getattr(specs[preset], key)
                if not isinstance(value, dict) and key not in ("recipe", "task.ops"):
                    text = (
                        str(list(value))
                        if isinstance(value, list | tuple)
                        else format_setting(value)
                    )
                    texts.setdefault(text, preset)
            default = "; ".join(preset + text for text, preset in texts.items())
            yield f"- `{key}`{f' ({default})' * bool(default)}: {description}"


def list_commands() -> Iterator[str]:
    """Yield a line for each command, and then one for each distinct option."""
    commands_by_option = defaultdict(list)
    for name, command in main.commands.items():
        context = click.Context(command)
        arguments = [
            p.make_metavar(context) for p in command.params if isinstance(p, click.Argument)
        ]
        yield f"- `{' '.join([name, *arguments])}`: {command.get_short_help_str(200)}"
        for option in command.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(context)):
                commands_by_option[record].append(name)
    yield "\n### Options\n\nThe commands that take each are in parentheses.\n"
    for (usage, text), names in sorted(commands_by_option.items()):
        usage = usage.removesuffix(" RANGE").removesuffix(" TEXT")
        yield f"- `{usage}` ({_format_commands(names)}): {' '.join(text.split())}".removesuffix(
            ": "
        )


def _format_commands(names: list[str]) -> str:
    others = [name for name in main.commands if name not in names]
    return f"all but {', '.join(others)}" if len(others) < len(names) else ", ".join(names)


def list_public_names() -> Iterator[str]:
    """Yield a line for each function and class, with its parameters and its summary."""
    for name in cs.__all__:
        value: Any = getattr(cs, name)
        if callable(value):
            parameters = (
                ""
                if inspect.isclass(value)
                else f"({', '.join(inspect.signature(value).parameters)})"
            )
            yield f"- `{name}{parameters}`: {inspect.cleandoc(value.__doc__).splitlines()[0]}"


def render_reference() -> str:
    """Return the text of the page."""
    report_keys = (
        f"- `{k}`: {text}" for k, text in read_attribute_docstrings(ReportOptions).items()
    )
    blocks = [
        "# Reference",
        "`make docs` generates this page from the code.",
        "## Settings",
        "Defaults are in parentheses, and `false` means off.",
        "\n".join(list_settings()),
        "## Keys of `[report]`",
        "\n".join(report_keys),
        "## Commands",
        "\n".join(list_commands()),
        "## Python API",
        "Each name is an attribute of `colorscout`, and `help` gives its full description.",
        "\n".join(list_public_names()),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PATH.write_text(render_reference())
