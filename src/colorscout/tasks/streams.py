"""Counter-based random numbers: a draw is a pure function of (stream, seed, step, row).

With no generator state, a resumed run equals an unbroken one, every device draws the same
numbers, and a CUDA graph gets new ones just by advancing a step tensor.
"""

from enum import IntEnum

import torch
from torch import Tensor


class Stream(IntEnum):
    """What the numbers are for. The values are part of every published result."""

    TRAINING = 1
    CORPUS = 2
    CROPS = 3
    VALIDATION = 4
    TEST = 5
    VALIDATION_LOSS = 6
    SAMPLE = 7
    SHUFFLING = 8
    GENERATION = 9
    LINE_NUMBERS = 10  # the `random` of a loss
    PROBE = 11
    ORACLE_CHECK = 12
    LINE_CONTENT = 13  # the `fixed_random` of a loss or a hook
    COUNTERFACTUALS = 14


def create_stream_keys(
    stream: Stream, seed: int, lanes: int, device: torch.device | None = None
) -> Tensor:  # (lanes,)
    """Return one key for each of the `lanes` random values that a row needs.

    A hash has only 32 bits, so some rows collide in one lane. Each lane has an independent key, so
    they do not collide in the others.
    """
    lane_numbers = torch.arange(1, lanes + 1, device=device)
    return _hash_bits(_hash_bits(_hash_bits(lane_numbers) ^ int(stream)) ^ seed)


def generate_bits(
    keys: Tensor,  # (lanes,)
    step: Tensor | int,
    rows: Tensor,  # (...) numbers below 2**32
) -> Tensor:  # (..., lanes) uniform on [0, 2**32)
    """Return the random bits of `rows` at `step`, for each of `keys`."""
    return _hash_bits(_hash_bits(keys ^ step) ^ rows[..., None])


def hash_tokens(tokens: Tensor, stream: Stream = Stream.LINE_CONTENT) -> Tensor:
    """Return (n, 1) uniform numbers. Each depends only on its row of the (n, time) `tokens`."""
    keys = create_stream_keys(stream, 0, tokens.shape[1], tokens.device)
    return to_uniform(_hash_bits(_hash_bits(keys ^ tokens).sum(1, keepdim=True) & 0xFFFFFFFF))


def to_integers(bits: Tensor, bound: int) -> Tensor:
    """Convert random `bits` to uniform integers from 0 to `bound` − 1."""
    return (bits * bound) >> 32


def to_uniform(bits: Tensor) -> Tensor:
    """Convert random `bits` to uniform floats on [0, 1), with float32's 24 bits."""
    return (bits >> 8).float() / 2**24


def _hash_bits(x: Tensor) -> Tensor:
    """Apply a 32-bit xorshift-multiply hash. Factors below 2**31 keep int64 from overflowing."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)
