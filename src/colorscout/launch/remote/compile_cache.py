"""Compiled steps on the Volume, so that only the first jobs of a kind wait for the compiler.

compiled/<kind of step>/<writer>/<hash of the file>
"""

import hashlib
import uuid
from pathlib import Path

import torch

from colorscout.config.run import RunSpec
from colorscout.files import compute_digest, write_bytes
from colorscout.version import __version__

# By hash. When torch loads what it saved, only the last batch of each kind of artifact survives,
# and a graph that an earlier job compiled is in no later batch. So every save is kept.
_container_artifacts: dict[str, bytes] = {}


class CompileCache:
    """torch checks each graph against its own key, so loading an unrelated one only costs time."""

    def __init__(self, root: Path, spec: RunSpec, processor: str) -> None:
        kind = [__version__, str(torch.__version__), processor, str(spec.task), spec.timing_key]
        self.directory, self.is_saved = root / "compiled" / compute_digest(kind)[:16], False

    def load_artifacts(self) -> bool:
        """Load the files of the first writer whose files are intact.

        Return whether there was one.
        """
        for directory in sorted(self.directory.glob("*")):
            files = {path.name: path.read_bytes() for path in directory.glob("[!.]*")}
            if files and all(
                hashlib.sha256(data).hexdigest() == name for name, data in files.items()
            ):
                loaded = [torch.compiler.load_cache_artifacts(data) for data in files.values()]
                self.is_saved = None not in loaded
                _container_artifacts.update(files)
                break
        return self.is_saved

    def save_artifacts(self) -> None:
        """Save all that this container has compiled. The job's next commit includes it."""
        if not self.is_saved:
            if saved := torch.compiler.save_cache_artifacts():
                _container_artifacts[hashlib.sha256(saved[0]).hexdigest()] = saved[0]
            directory = self.directory / uuid.uuid4().hex
            for name, data in _container_artifacts.items():
                write_bytes(directory / name, data)
        self.is_saved = True
