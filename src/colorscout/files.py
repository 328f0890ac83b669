"""Finding, reading and safely writing files."""

import csv
import hashlib
import io
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

lazy from filelock import BaseFileLock, FileLock

from colorscout.errors import UserError, format_suggestion

MAX_TEXT_BYTES = 10_000_000


def get_bundled_path(name: str) -> Path:
    """Return the path of `name`: in the package in a wheel, or at the root of a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).exists() else package.parents[1] / name


@cache
def list_bundled_files(directory: str) -> dict[str, Path]:
    """Return the bundled files of `directory`, "experiments" or "dopesheets", by stem."""
    paths = glob_non_hidden(get_bundled_path(directory), "*")
    return {path.stem: path for path in paths if path.suffix in (".toml", ".csv")}


def locate_file(name: str | Path, directory: str, relative_to: Path = Path()) -> Path:
    """Return the bundled file called `name` in `directory`, or else `name` as a path."""
    bundled_files = list_bundled_files(directory)
    if name in bundled_files:
        return bundled_files[str(name)]
    path = relative_to / Path(name).expanduser()
    if not path.is_file():
        hint = format_suggestion(path.stem, bundled_files)
        raise UserError(
            f"{str(path)!r} is neither a file nor one of the shipped {directory}; {hint}"
        )
    return path


def glob_non_hidden(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted matches of `pattern`, without hidden files such as `._x.json`."""
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def read_text(path: Path) -> str:
    """Return the text of a user's UTF-8 file. Raise if it exceeds `MAX_TEXT_BYTES`."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it again as UTF-8") from None


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, so no write is partial."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(data)


def is_nonempty_file(path: Path) -> bool:
    """Return whether `path` exists and has any contents."""
    return path.exists() and path.stat().st_size > 0


def create_lock(path: Path) -> BaseFileLock:
    """Return an operating-system lock at `path`, which is released if its owner is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path)


def to_csv(headings: Iterable[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return `rows` as CSV. Text that a spreadsheet would run as a formula gets a quote mark."""

    def format_cell(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.8g}"
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(format_cell, row) for row in (headings, *rows)
    )
    return text.getvalue()


def to_json(document: Any, indent: int | None = 1) -> str:
    """Return `document` as strict JSON, with null for NaN and infinity."""

    def replace_non_finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replace_non_finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [replace_non_finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(replace_non_finite(document), indent=indent, allow_nan=False)


def compute_digest(document: Any) -> str:
    """Return a 16-digit hexadecimal hash of the JSON-compatible `document`."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
