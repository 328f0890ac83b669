"""Tensors on disk, with a checksum: a run's weights, and the states that it can resume from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from colorscout.files import to_json, write_bytes
from colorscout.model.encoding import add_prefix, select_prefix
from colorscout.model.weights import Weights, compute_checksum
from colorscout.store import migration
from colorscout.store.documents import FORMAT, create_corruption_error, parse_document
from colorscout.training.trainer import State

STATE_PARTS = State._fields[1:]


def write_weights(path: Path, weights: Weights) -> None:
    """Write `weights` to a safetensors file, atomically."""
    write_tensors(path, weights, {})


def read_weights(path: Path) -> Weights:
    """Return the weights at `path`, with their current names."""
    version, tensors, _ = read_tensors(path)
    return migration.rename_weights(tensors) if version < 3 else tensors


def write_state(
    path: Path,
    state: State,
    losses: Tensor | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write `state`, the `losses` since the last evaluation step and `metadata` as one file."""
    tensors = {"step": torch.tensor(state.step)} | ({} if losses is None else {"losses": losses})
    for name in STATE_PARTS:
        tensors |= add_prefix(f"{name}/", getattr(state, name) or {})
    write_tensors(path, tensors, metadata or {})


def read_state(path: Path) -> tuple[State, Tensor | None, Any]:
    """Return the state, the losses and the metadata that `write_state` wrote."""
    version, tensors, metadata = read_tensors(path)
    if version == 1:
        tensors = {migration.migrate_tensor_name(name): tensor for name, tensor in tensors.items()}
    if version < 3:
        tensors = migration.rename_weights(tensors)
    weights, *other_parts = (select_prefix(f"{name}/", tensors) for name in STATE_PARTS)
    state = State(int(tensors["step"]), weights, *(part or None for part in other_parts))
    return state, tensors.get("losses"), metadata


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write `tensors` atomically, with `metadata`, the format version and their checksum."""
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    text = to_json({"format": FORMAT, **metadata, "sha256": compute_checksum(tensors)})
    write_bytes(path, safetensors.torch.save(tensors, {"colorscout": text}))


def read_tensors(path: Path) -> tuple[int, dict[str, Tensor], Any]:
    """Return the format version, the tensors and the metadata that `write_tensors` wrote."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("colorscout", "")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise create_corruption_error(path, error) from None
    version, metadata = parse_document(text, path)
    if metadata.pop("sha256", None) != compute_checksum(tensors):
        raise create_corruption_error(path, "its tensors do not match their checksum")
    return version, tensors, metadata
