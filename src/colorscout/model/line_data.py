"""What a loss or a hook may know of the lines that a model is given."""

from typing import Any, NamedTuple

from torch import Tensor

from colorscout.errors import UserError


class ForwardInput(NamedTuple):
    """The lines of one forward pass."""

    tokens: Tensor  # (n, time)
    ops: tuple[str, ...]  # empty, except for the color task
    metadata: Any  # has the attributes of `LineData`, and `get_role_mask`
    training: bool = False
    indices: Tensor | None = None  # in scoring, the rows among all the contexts


class LineData:
    """The attributes that `LossInput` and `HookInput` share. Shapes are (n, time), unless noted.

    Only the color task has `op`, `posterior` and `where`.
    """

    def _get_lines(self) -> ForwardInput:
        raise NotImplementedError

    @property
    def tokens(self) -> Tensor:
        return self._get_lines().tokens

    @property
    def ops(self) -> tuple[str, ...]:
        """The full list of ops, which `op` and `posterior` refer to."""
        return self._get_lines().ops

    @property
    def op(self) -> Tensor:
        """The true op of each token's line; −1 for padding."""
        return self._get_color_metadata("op").op

    @property
    def posterior(self) -> Tensor:
        """(n, time, ops): the posterior, given the line up to and including each token."""
        return self._get_color_metadata("posterior").posterior

    @property
    def random(self) -> Tensor:
        """One uniform number for each line. In training, only the seed and the step decide it."""
        return self._get_lines().metadata.random

    @property
    def fixed_random(self) -> Tensor:
        """One uniform number for each line, which only the line's content decides."""
        return self._get_lines().metadata.fixed_random

    def where(self, role: str) -> Tensor:
        """Return the mask of `a`, `b`, `equals` or `answer`; `query.` or `example.` narrows it."""
        return self._get_color_metadata("where").get_role_mask(role)

    def _get_color_metadata(self, name: str) -> Any:
        if not self.ops:
            raise UserError(f"x.{name} is defined only for the color task")
        return self._get_lines().metadata


def select_rows(lines: ForwardInput, rows: Tensor) -> ForwardInput:
    """Return the `rows` of a training batch's `lines`."""
    metadata = lines.metadata and type(lines.metadata)(*(x[rows] for x in lines.metadata))
    return lines._replace(tokens=lines.tokens[rows], metadata=metadata)


def clone_lines(lines: ForwardInput) -> ForwardInput:
    """Return a copy of a training batch's `lines`, which a user's code may modify in place."""
    metadata = type(lines.metadata)(*(tensor.clone() for tensor in lines.metadata))
    return ForwardInput(lines.tokens.clone(), lines.ops, metadata, lines.training)
