"""A run's directory on the Volume, as manifests of files with their hashes.

A Volume has no locks, the last writer wins, and a half-written file can become visible. So each
start of a job is an *attempt* with its own directory, no file is written twice, and a manifest is
written only after its files are committed. Resuming and fetching both restore a manifest.

Under `<run id>/<attempt>/` are the run's files as `<hash>-<name>`, `log.txt`, and
`manifest-<n>.json`, the latest of which is the attempt's state.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TypedDict

from colorscout.errors import UserError
from colorscout.files import open_atomic, to_json
from colorscout.store.documents import FORMAT, parse_document

VOLUME = "colorscout"
LOG = "log.txt"


class AttemptMetadata(TypedDict, total=False):
    """The state of one attempt, as its manifest records it."""

    ticket: str
    call: str
    finished: bool  # the run has a result, good or diverged
    paused: bool  # it has reached the requested step
    step: int
    seconds: float  # that the attempt has lasted
    eem: float | None
    kl: float | None
    gpu: str
    error: str | None
    files: dict[str, dict[str, Any]]  # the size and the hash of each, by name
    directory: str


class VolumeReader(Protocol):
    """The Volume, from inside a container or from outside. Paths are relative to its root."""

    def list_paths(self, directory: str) -> list[str]: ...
    def read_file(self, path: str) -> bytes: ...


class ChecksumError(UserError):
    """A file's bytes are not those that its manifest lists."""


class MountedVolume:
    """The Volume, as it is mounted at `root` in a container."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_paths(self, directory: str) -> list[str]:
        """Return the files of every attempt under a run's `directory`."""
        return [
            path.relative_to(self.root).as_posix() for path in self.root.glob(f"{directory}/*/*")
        ]

    def read_file(self, path: str) -> bytes:
        """Return the contents of the file at `path`."""
        return (self.root / path).read_bytes()


class AttemptWriter:
    """Writes one attempt's directory. `metadata` goes into each of its manifests."""

    def __init__(
        self, directory: Path, metadata: AttemptMetadata, commit: Callable[[], None]
    ) -> None:
        self.directory, self.metadata, self.commit, self.save_count = directory, metadata, commit, 0
        directory.mkdir(parents=True)

    def write_log(self, text: str) -> None:
        """Print `text`, and append it to the attempt's log."""
        print(text, flush=True)
        with (self.directory / LOG).open("a", encoding="utf-8") as file:
            print(text, file=file)

    def save_files(self, run_directory: Path, metadata: AttemptMetadata) -> None:
        """Copy and commit the files of `run_directory`, then a manifest with `metadata` added."""
        files = {}
        for path in sorted(run_directory.glob("[!.]*")):
            data = path.read_bytes()
            files[path.name] = _describe_file(data)
            copy = self.directory / _get_stored_name(path.name, files[path.name])
            if not copy.exists():
                copy.write_bytes(data)
        self.commit()

        self.metadata |= metadata
        self.save_count += 1
        manifest = self.directory / f"manifest-{self.save_count:06}.json"
        manifest.write_text(to_json({"format": FORMAT, **self.metadata, "files": files}))
        self.commit()

        # These go with the next commit, so that a reader always finds a whole manifest.
        current_names = {
            LOG,
            manifest.name,
            *(_get_stored_name(name, entry) for name, entry in files.items()),
        }
        for path in self.directory.iterdir():
            if path.name not in current_names:
                path.unlink()


def list_attempts(files: VolumeReader, run_id: str) -> list[AttemptMetadata]:
    """Return the latest complete manifest of each of a run's attempts, oldest first."""
    latest: dict[str, AttemptMetadata] = {}
    for path in sorted(map(PurePosixPath, files.list_paths(run_id)), reverse=True):
        if path.match("manifest-*.json") and path.parent.name not in latest:
            try:
                text = files.read_file(str(path))
                json.loads(text)
            except FileNotFoundError, ValueError:
                continue  # it is being written, or has just been replaced
            latest[path.parent.name] = parse_document(text, Path(path))[1] | {
                "directory": str(path.parent)
            }
    return list(reversed(latest.values()))


def sort_by_progress(attempts: list[AttemptMetadata]) -> list[AttemptMetadata]:
    """Return `attempts` with finished ones first, and then by descending step."""
    return sorted(
        attempts,
        key=lambda attempt: (attempt["finished"], attempt["step"], attempt.get("paused", False)),
        reverse=True,
    )


def restore_attempt(files: VolumeReader, manifest: AttemptMetadata, directory: Path) -> None:
    """Verify a manifest's files, then move them into `directory`, with the result last."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as incoming:
        for name, entry in manifest["files"].items():
            path = f"{manifest['directory']}/{_get_stored_name(name, entry)}"
            data = files.read_file(path)
            if _describe_file(data) != entry:
                raise ChecksumError(f"{path} on the Volume does not match its checksum")
            with open_atomic(Path(incoming) / Path(name).name) as file:
                file.write(data)
        for checked in sorted(Path(incoming).iterdir(), key=lambda p: p.name == "result.json"):
            checked.replace(directory / checked.name)


def _describe_file(data: bytes) -> dict[str, Any]:
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _get_stored_name(name: str, entry: dict[str, Any]) -> str:
    return f"{entry['sha256'][:12]}-{name}"
