"""Conversion of NumPy and torch values in settings to plain Python data."""

from typing import Any

import numpy as np


def to_plain_data(value: Any) -> Any:
    """Return `value` with arrays, tuples and ranges as lists, and scalars as Python numbers."""
    if isinstance(value, dict):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, np.floating):
        return float(str(value))  # so that a float32's 0.001 stays 0.001
    if type(value) in (list, tuple, range) or (isinstance(value, np.ndarray) and value.ndim):
        return [to_plain_data(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)
