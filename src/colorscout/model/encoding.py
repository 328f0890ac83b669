"""Nested Python data as a flat dictionary of tensors, which safetensors can hold without pickle."""

import json
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colorscout.errors import UserError

SEQUENCE_TYPES = {"list": list, "tuple": tuple, "set": set}


class UnsupportedStateError(UserError):
    """A `state_dict` holds a value that only pickle could save."""


def encode_state(root: Any) -> dict[str, Tensor]:
    """Return the tensors of `root` by number, and under "json", the structure around them."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any) -> Any:
        match value:
            case Tensor():
                tensors[name := str(len(tensors))] = value.detach()
                return {"tensor": name}
            case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
                return {"numpy": encode_value(torch.from_numpy(np.array(value)))}
            case dict():
                return {
                    "dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]
                }
            case deque():
                return {"deque": list(map(encode_value, value)), "maxlen": value.maxlen}
            case list() | tuple() | set():
                type_name = next(k for k, kind in SEQUENCE_TYPES.items() if isinstance(value, kind))
                return {type_name: list(map(encode_value, value))}
            case None | int() | float() | str():
                return value
        raise UnsupportedStateError(
            f"a state_dict holds a {type(value).__name__}; only tensors, arrays, numbers, strings "
            "and containers of them can be saved"
        )

    text = bytearray(json.dumps(encode_value(root)).encode())
    return tensors | {"json": torch.frombuffer(text, dtype=torch.uint8)}


def decode_state(tensors: dict[str, Tensor]) -> Any:
    """Invert `encode_state`. The result shares no memory with `tensors`."""

    def decode_value(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name].clone()
            case {"numpy": tensor}:
                return decode_value(tensor).numpy()[()]
            case {"dict": items}:
                return {decode_value(key): decode_value(item) for key, item in items}
            case {"deque": items, "maxlen": maxlen}:
                return deque(map(decode_value, items), maxlen)
            case dict():
                ((type_name, items),) = value.items()
                return SEQUENCE_TYPES[type_name](map(decode_value, items))
        return value

    return decode_value(json.loads(tensors["json"].numpy().tobytes()))


def add_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with `prefix` before each name."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without it."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
