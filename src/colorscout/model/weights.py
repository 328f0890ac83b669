"""A model's `state_dict` as flat tensors, for a checkpoint or a file of weights."""

import hashlib
import re

import torch
from torch import Tensor, nn

from colorscout.components.snapshot import get_tensor_bytes
from colorscout.errors import UserError
from colorscout.model.configured import list_attribute_keys
from colorscout.model.encoding import add_prefix, decode_state, encode_state, select_prefix
from colorscout.model.ngpt import NGPT

type Weights = dict[str, Tensor]  # by their keys in `state_dict`

OBJECTS_PREFIX = "objects/"  # of the entries that are not tensors, such as extra state


def get_weights(model: nn.Module) -> Weights:
    """Return the model's `state_dict`. Its tensors share memory with the model."""
    state = model.state_dict()
    objects = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
    tensors = {key: value for key, value in state.items() if key not in objects}
    return tensors | (add_prefix(OBJECTS_PREFIX, encode_state(objects)) if objects else {})


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Load `weights` in place. A tied tensor may be given once, and a saved attribute omitted."""
    state = model.state_dict(keep_vars=True)
    loaded = {key: value for key, value in weights.items() if not key.startswith(OBJECTS_PREFIX)}
    if objects := select_prefix(OBJECTS_PREFIX, weights):
        loaded |= decode_state(objects)
    by_identity = {id(state[key]): loaded[key] for key in state.keys() & loaded.keys()}
    optional_keys = list_attribute_keys(model)
    for key, value in state.items():
        if key not in loaded and (id(value) in by_identity or key in optional_keys):
            loaded[key] = by_identity.get(id(value), value)
        elif key in loaded and key.endswith("_extra_state") and torch.is_tensor(loaded[key]):
            loaded[key] = loaded[key].clone()  # `set_extra_state` may keep it, and change it
    for key in state.keys() | loaded.keys():
        shapes = [_describe_shape(side, key) for side in (state, loaded)]
        if shapes[0] != shapes[1] and ("absent" in shapes or not key.endswith("_extra_state")):
            raise UserError(f"{key} is {shapes[0]} in the model, but {shapes[1]} in its weights")
    state.update(loaded)  # keeps the version metadata that `load_state_dict` reads
    model.load_state_dict(state)


def compute_checksum(tensors: Weights) -> str:
    """Return the SHA-256 of the names and the values of `tensors`."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + get_tensor_bytes(tensors[name]))
    return digest.hexdigest()


def compute_fingerprints(model: nn.Module) -> dict[str, str]:
    """Return hashes of a model's blocks and of its embedding, to show which runs started alike."""
    attribute_keys = list_attribute_keys(model)
    weights = {key: value for key, value in get_weights(model).items() if key not in attribute_keys}
    if type(model) is not NGPT:
        return {"body": compute_checksum(weights)}
    # Stored results hold hashes that cover these short names.
    weights = {re.sub(r"\.(attn|mlp|weight)\b", "", key): value for key, value in weights.items()}
    body = {key: value for key, value in weights.items() if key.startswith("blocks.")}
    embedding = {"embedding": weights["embedding"]}
    return {"body": compute_checksum(body), "embedding": compute_checksum(embedding)}


def _describe_shape(state: Weights, key: str) -> object:
    return tuple(getattr(state[key], "shape", ())) if key in state else "absent"
