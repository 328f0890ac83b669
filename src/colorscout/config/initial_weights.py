"""The file that a run's `init` names. It is read once, and travels with the spec."""

import hashlib
import struct
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors

from colorscout.config.model import ModelSpec
from colorscout.errors import UserError

MAX_FILE_BYTES = 2 * 10**9  # the largest model that a run may have, in float32
CONTENT_KEY = "@content"
EMBEDDING_KEY, READOUT_KEY, HEADS_KEY = "embedding.weight", "readout.weight", "blocks.0.attn.heads"


@dataclass(frozen=True)
class InitialWeights:
    """A store records `name` and `digest` only."""

    name: str
    digest: str  # of the tensors, without the file's metadata
    data: bytes | None = field(default=None, compare=False, repr=False)
    # If the tensors are those of the built-in model: its width, depth and heads.
    shape: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    has_equal_tables: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def parse(cls, raw_value: Any, directory: Path | None) -> InitialWeights:
        """Parse a path, which is relative to `directory`, or the record in a store."""
        if isinstance(raw_value, InitialWeights):
            return raw_value
        if isinstance(raw_value, dict) and raw_value.keys() == {"file", CONTENT_KEY}:
            return cls(str(raw_value["file"]), str(raw_value[CONTENT_KEY]))
        if directory is None or not isinstance(raw_value, str | Path):
            raise UserError(f"init should be the path of a .safetensors file, not {raw_value!r}")
        if not (path := directory / Path(raw_value).expanduser()).is_file():
            raise UserError(f"init: there is no file {path}")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(
                f"init: {path} has {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}"
            )
        return _parse_file(path.name, path.read_bytes())

    def to_data(self) -> dict[str, str]:
        """Return the form in which a store records it."""
        return {"file": self.name, CONTENT_KEY: self.digest}

    def check_model(self, model: ModelSpec) -> None:
        """Raise if the built-in `model` would compute something else with these weights."""
        for key, value in self.shape.items():
            if getattr(model, key) != value:
                raise UserError(f"model.{key} is {getattr(model, key)}, but {value} in {self.name}")
        if self.shape and model.tied_readout and not self.has_equal_tables:
            raise UserError(
                f"model.tied_readout is set, but the readout and the embedding of {self.name} "
                "differ"
            )


@lru_cache(maxsize=4)  # so that the runs of a sweep share one copy
def _parse_file(name: str, data: bytes) -> InitialWeights:
    try:
        tensors = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise UserError(f"init: {name} is not a safetensors file ({error})") from None
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor['dtype']} {tensor['shape']}".encode() + tensor["data"])
    shape, has_equal_tables = {}, False
    if {EMBEDDING_KEY, READOUT_KEY} <= tensors.keys() and tensors.get(HEADS_KEY, {}).get(
        "dtype"
    ) == "F64":
        shape = {
            "width": tensors[EMBEDDING_KEY]["shape"][-1],
            "depth": sum(key.endswith(".attn.heads") for key in tensors),
            "heads": int(struct.unpack("<d", tensors[HEADS_KEY]["data"])[0]),
        }
        has_equal_tables = tensors[EMBEDDING_KEY] == tensors[READOUT_KEY]
    return InitialWeights(name, digest.hexdigest()[:16], data, shape, has_equal_tables)
