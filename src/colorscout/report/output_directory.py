"""A report's directory. It may also hold a user's files, so a manifest lists the generated ones."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from colorscout.errors import UserError
from colorscout.files import create_lock, write_bytes
from colorscout.store.documents import read_document, write_document

PAGE_FILENAME, MANIFEST_FILENAME = "index.html", ".colorscout.json"
SIGNATURE = '<meta name="generator" content="colorscout">'


class ReportDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_writable(self, names: Collection[str]) -> None:
        """Raise if one of `names` exists, and is not a generated file in its original state."""
        with self._lock_output_files(names):
            pass

    def replace_files(self, files: dict[str, bytes]) -> None:
        """Write `files`, and delete the rest of the previous report.

        An image that is not in `files` stays for as long as its CSV file is unchanged.
        """
        with self._lock_output_files(files) as tracked:
            new = {name: _hash_bytes(data) for name, data in files.items()}
            for name, digest in tracked.items():
                data = f"{Path(name).stem}.csv"
                if not name.endswith((".csv", ".html")) and tracked.get(data) == new.get(data, ""):
                    new.setdefault(name, digest)
            # Update the manifest first, so that an interrupted write leaves no untracked file.
            self._write_manifest(
                {name: {tracked.get(name), new.get(name)} for name in tracked | new}
            )
            for name in tracked.keys() - new.keys():
                (self.path / name).unlink()
            for name, content in files.items():
                if tracked.get(name) != new[name]:
                    write_bytes(self.path / name, content)
            self._write_manifest({name: {digest} for name, digest in new.items()})

    def _hash_tracked_files(self) -> dict[str, str]:
        """Return the hash of each generated file that has not been edited."""
        paths = {p.name: p for p in self.path.glob("*") if p.is_file() and not p.is_symlink()}
        if MANIFEST_FILENAME in paths:
            manifest = read_document(paths[MANIFEST_FILENAME])["files"]
            hashes = {
                name: _hash_bytes(paths[name].read_bytes()) for name in manifest if name in paths
            }
            return {name: digest for name, digest in hashes.items() if digest in manifest[name]}
        # With no manifest, as when hidden files were not copied, the page's links list its files.
        page = paths[PAGE_FILENAME].read_text(errors="replace") if PAGE_FILENAME in paths else ""
        linked = re.findall(r'<a href="([\w-]+)\.csv">', page)
        names = [
            PAGE_FILENAME,
            *(f"{name}.{suffix}" for name in linked for suffix in ("csv", "png")),
        ]
        return {
            n: _hash_bytes(paths[n].read_bytes()) for n in names if n in paths and SIGNATURE in page
        }

    def _write_manifest(self, files: dict[str, set[str | None]]) -> None:
        hashes = {name: sorted(filter(None, digests)) for name, digests in sorted(files.items())}
        write_document(self.path / MANIFEST_FILENAME, {"files": hashes})

    @contextmanager
    def _lock_output_files(self, names: Collection[str]) -> Iterator[dict[str, str]]:
        """Lock before checking `names`, or another command's output looks untracked."""
        with create_lock(self.path / ".colorscout.lock"):
            tracked = self._hash_tracked_files()
            conflicts = [
                name
                for name in names
                if name not in tracked and (self.path / name).exists(follow_symlinks=False)
            ]
            if conflicts:
                raise UserError(
                    f"{self.path} has {', '.join(conflicts)}, which colorscout did not write, or "
                    f"which {'have' if conflicts[1:] else 'has'} been edited since; nothing was "
                    "written, so move that, or choose another directory"
                )
            yield tracked


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
