"""Code that a component names as `file.py:name` or `module:name`. Nothing here executes it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from colorscout.components.paths import find_local_module, relocate_path
from colorscout.errors import UserError
from colorscout.files import compute_digest, read_text

DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class LibraryCode:
    """An attribute of an installed module."""

    module_name: str
    name: str

    @property
    def digest(self) -> str:
        return compute_digest([self.name, self.module_name, {}])

    @property
    def location(self) -> str:
        return f"{self.module_name}:{self.name}"


@dataclass(frozen=True)
class SourceCode:
    """An attribute of a user's file. `text` is what runs, even if the file is edited later."""

    module_name: str
    name: str
    text: str
    original_path: Path
    original_directory: Path  # searched first for the modules that the file imports

    @property
    def path(self) -> Path:
        return relocate_path(self.original_path)

    @property
    def directory(self) -> Path:
        return relocate_path(self.original_directory)

    @cached_property
    def digest(self) -> str:
        """The hash of this file alone. The modules that it imports are inputs of a run."""
        return compute_digest([self.name, normalize_source(self.text), {}])

    @property
    def location(self) -> str:
        """Its path, and the line of the last top-level definition of `name` if there is one."""
        tree = parse_source(self.text)
        statements = tree.body if tree else []
        lines = [node.lineno for node in statements if getattr(node, "name", None) == self.name]
        return f"{self.path}, line {lines[-1]}" if lines else str(self.path)

    @cached_property
    def strings(self) -> frozenset[str]:
        """The string constants of the top-level code, and of each definition that it reaches."""
        return find_string_constants(self.text, self.name.partition(".")[0])


def read_file_code(path: Path, name: str) -> SourceCode:
    """Read the code of `path:name`. A file with relative imports is read as part of its package."""
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    text, directory, parts = read_text(path), path.absolute().parent, [path.stem.replace(".", "_")]
    if any(getattr(node, "level", 0) for node in find_imports(text)):
        while (directory / "__init__.py").exists():
            directory, parts = directory.parent, [directory.name, *parts]
    return SourceCode(".".join(parts), name, text, path.absolute(), directory)


def read_module_code(module_name: str, name: str, directory: Path) -> SourceCode | LibraryCode:
    """Read the code of `module_name:name`, searching `directory` before `sys.path`."""
    if not (path := find_local_module(module_name, directory.absolute())):
        return LibraryCode(module_name, name)
    return SourceCode(module_name, name, read_module_text(path), path, directory.absolute())


def read_module_text(path: Path) -> str:
    """Return a module's source. That of a namespace package, which has no file, is empty."""
    return read_text(path) if path.exists() else ""


@lru_cache(maxsize=256)
def parse_source(text: str) -> ast.Module | None:
    """Return the syntax tree of `text`, or None. A syntax error is reported when the code runs."""
    try:
        return ast.parse(text)
    except SyntaxError:
        return None


@lru_cache(maxsize=256)
def normalize_source(text: str) -> str:
    """Return `text` without its comments, docstrings and formatting."""
    if not parse_source(text):
        return text
    for node in ast.walk(tree := ast.parse(text)):
        has_body = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if has_body and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.unparse(tree)


def find_imports(text: str) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yield every import statement of `text`, at any depth."""
    tree = parse_source(text)
    nodes = ast.walk(tree) if tree else ()
    return (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))


def find_string_constants(text: str, entry_name: str | None = None) -> frozenset[str]:
    """Return the string constants of a module's top-level code and definitions.

    With `entry_name`, only definitions that it or the top-level code refers to are searched.
    """
    tree = parse_source(text)
    statements = [node for node in (tree.body if tree else ()) if not _is_main_block(node)]
    definitions = {node.name: node for node in statements if isinstance(node, DEFINITIONS)}
    pending: list[ast.AST] = [node for node in statements if not isinstance(node, DEFINITIONS)]
    pending += map(ast.Name, [entry_name] if entry_name else definitions)
    strings = set()
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Name) and node.id in definitions:
                pending.append(definitions.pop(node.id))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.add(node.value)
    return frozenset(strings)


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
