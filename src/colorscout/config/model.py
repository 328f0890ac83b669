"""The shape of the built-in model, and the seeds of its initial weights."""

from typing import NamedTuple, Self

from pydantic import Field, StrictBool, model_validator

from colorscout.config.base import Integer, Spec

# The defaults of a model are those for the color task.
DEFAULT_VOCABULARY = 256
NEWLINE_TOKEN = 219  # ends attention under `newline_mask`


class ModelSpec(Spec):
    """The shape of the built-in model."""

    width: Integer = Field(default=64, ge=2, le=2048)
    """A multiple of twice the heads."""
    depth: Integer = Field(default=4, ge=1, le=64)
    """The number of blocks."""
    heads: Integer = Field(default=8, ge=1)
    """Attention heads in each block."""
    newline_mask: StrictBool = True
    """No position attends to an earlier line."""
    tied_readout: StrictBool = False
    """The readout is the embedding itself."""

    @model_validator(mode="after")
    def _check_head_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width {self.width} must be a multiple of {2 * self.heads}: "
                f"rotary positions need an even width in each of the {self.heads} heads"
            )
        return self

    @property
    def block_parameters(self) -> int:
        """The number of weights in all the blocks."""
        return 12 * self.width**2 * self.depth


class Seeds(NamedTuple):
    body: int
    embedding: int
    data: int
