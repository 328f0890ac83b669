import ast
import graphlib
import tomllib
from pathlib import Path
from sys import stdlib_module_names

import pytest

import colorscout

SOURCE = Path(colorscout.__file__).parent
LAYERS = [
    "version", "errors", "files", "formatting", "plain_data", "components", "config", "model",
    "scoring.types", "tasks.streams", "tasks.interface", "scoring", "tasks", "training", "store",
    "evaluation", "launch", "report", "__init__", "cli", "__main__",
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def iter_imports(path):
    """Every import, be it lazy, inside a function or only for types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


GRAPH = {name: set(iter_imports(path)) & MODULES.keys() for name, path in MODULES.items()}


def get_layer(module):
    name = module.partition(".")[2] or "__init__"
    return name if name in LAYERS else name.partition(".")[0]


def test_layer_imports_only_those_before_it():
    uses = {(get_layer(user), get_layer(used)) for user in GRAPH for used in GRAPH[user]}
    assert {("cli", "launch"), ("tasks", "scoring")} < uses
    assert [pair for pair in uses if LAYERS.index(pair[0]) < LAYERS.index(pair[1])] == []
    assert not uses & {("training", "scoring"), ("store", "launch")}


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter(GRAPH).prepare()
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(GRAPH | {"colorscout.errors": {"colorscout.files"}}).prepare()


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((SOURCE.parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = project["dependencies"] + extras["kaleido"] + extras["wandb"]
    used = {name.partition(".")[0] for path in MODULES.values() for name in iter_imports(path)}
    assert used - stdlib_module_names - {"colorscout"} == {item.split(">")[0] for item in declared}


def test_every_export_resolves():
    assert all(getattr(colorscout, name) is not None for name in colorscout.__all__)
