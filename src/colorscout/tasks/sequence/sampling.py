"""Sampling from categorical distributions and Markov chains, for the built-in tasks."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from colorscout.config.base import Integer
from colorscout.config.dopesheet import Floats

Length = Annotated[Integer, Field(ge=1, le=16_384)]


def sample_categorical(cumulative: Floats, uniform: Floats) -> NDArray[np.int64]:
    """Return an index for each `uniform` (...), given `cumulative` probabilities (..., n)."""
    return (uniform[..., None] >= cumulative[..., :-1]).sum(-1)
