"""Edits: functions f(layer, h, contexts) -> h, which change hidden states as a model runs.

`h` is (n, time, width), for the n `contexts` that come with it, whose `indices` are their rows
among all the contexts. Layer 0 is the embedding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from colorscout.components.component import Component
from colorscout.components.isolation import seed_generators
from colorscout.components.loader import ComponentLoader
from colorscout.config.color_task import parse_role
from colorscout.errors import UserError
from colorscout.model.hooks import Hook, HookInput
from colorscout.model.ngpt import normalize_vectors
from colorscout.plain_data import to_plain_data
from colorscout.tasks.interface import ContextSet, Edit

RANK_TOLERANCE = 1e-4  # of the largest singular value; above float32's rounding errors

type HookMapping = Mapping[Any, Callable[..., Tensor]]  # by name or glob


def project_out(
    direction: int | ArrayLike,
    dose: float = 1.0,
    layers: int | Sequence[int] | None = None,
    role: str | None = None,
) -> ProjectOut:
    """Return the edit h ← h − dose·(h·d)·d, rescaled to the norm of h.

    `direction` gives d, as an axis or a vector; the rows of a matrix give a subspace. By default it
    acts at all `layers` and positions; `role` is as in `LossInput.where`. It can also be a hook.
    """
    direction, dose, layers = to_plain_data(direction), to_plain_data(dose), to_plain_data(layers)
    if not isinstance(dose, int | float):
        raise UserError(f"dose should be a number, not {dose!r}")
    layer_list = [layers] if isinstance(layers, int) else layers
    if layer_list is not None and not all(isinstance(n, int) and n >= 0 for n in layer_list):
        raise UserError(f"layers should be numbers from 0, the embedding, not {layers!r}")
    if role is not None:
        parse_role(role)
    if not isinstance(direction, int):
        direction = _compute_basis(direction)
    return ProjectOut(direction, dose, None if layer_list is None else tuple(layer_list), role)


def _compute_basis(direction: Any) -> Tensor:  # (rank, width)
    """Return orthonormal rows that span the vector `direction`, or the rows of that matrix."""
    try:
        rows = torch.tensor(direction, dtype=torch.float64)
    except TypeError, ValueError:
        rows = torch.zeros(())
    if rows.ndim not in (1, 2) or not 0 < rows.norm() < torch.inf:
        raise UserError(
            "direction should be an axis, one vector that is not zero, or a matrix whose rows span "
            "a subspace"
        )
    if rows.ndim == 1:
        return (rows / rows.norm())[None]
    _, singular_values, basis = torch.linalg.svd(F.normalize(rows, eps=1e-300), full_matrices=False)
    return basis[singular_values > RANK_TOLERANCE * singular_values[0]]


@dataclass(frozen=True)
class ProjectOut:
    direction: int | Tensor  # an axis, or orthonormal rows
    dose: float
    layers: tuple[int, ...] | None
    role: str | None

    def __call__(self, layer: int, h: Tensor, contexts: ContextSet) -> Tensor:
        if self.layers is not None and layer not in self.layers:
            return h
        if self.role is None:
            return self.project_states(h, self.dose)
        mask = contexts.get_role_mask(self.role, torch.arange(h.shape[1], device=h.device))
        return self.project_states(h, self.dose).where(mask[:, None], h)

    def project_states(self, h: Tensor, dose: float | Tensor) -> Tensor:
        """Return `h` with the fraction `dose` of the subspace removed, and its norm restored."""
        basis = self._get_basis(h.shape[-1], h.device).to(h)
        coordinates = dose * (h @ basis.T)
        removed = coordinates * basis if len(basis) == 1 else coordinates @ basis
        return normalize_vectors(h - removed) * torch.linalg.vector_norm(h, dim=-1, keepdim=True)

    def check_layers(self, model_layers: Sequence[int]) -> None:
        """Raise if one of `layers` is not among those at which the model called the edit."""
        if missing := sorted({*(self.layers or ())} - {*model_layers}):
            raise UserError(f"there is no layer {missing[-1]}; the last is {max(model_layers)}")

    def _get_basis(self, width: int, device: torch.device) -> Tensor:
        if isinstance(self.direction, int):
            if not 0 <= self.direction < width:
                raise UserError(f"there is no axis {self.direction} in states of width {width}")
            return (torch.arange(width, device=device) == self.direction)[None]
        if (length := self.direction.shape[1]) != width:
            raise UserError(f"the direction has {length} numbers, not {width}")
        return self.direction


class ProjectOutHook:
    """`project_out` as a hook, whose `at` takes the place of `layers`."""

    def __init__(self, direction: Any, dose: float = 1.0, role: str | None = None) -> None:
        self.edit = project_out(direction, dose, role=role)

    def __call__(self, value: Tensor, x: HookInput, dose: Tensor | None = None) -> Tensor:
        edited = self.edit.project_states(value, self.edit.dose if dose is None else dose)
        if self.edit.role is None:
            return edited
        mask = x.where(self.edit.role)
        if value.shape[:2] != mask.shape or x.name.endswith("hook_pattern"):
            raise UserError(f"role={self.edit.role!r} needs (n, time, …) values, unlike {x.name}'s")
        return edited.where(mask.view(mask.shape + (1,) * (value.ndim - 2)), value)


def parse_hook_mapping(hooks: HookMapping | None) -> list[Hook]:
    """Return the hooks of a `hooks` argument, which maps names or globs to functions."""
    hooks = {} if hooks is None else hooks
    if not isinstance(hooks, Mapping):
        raise UserError(f"hooks should be a dict from names to functions, not {hooks!r}")
    parsed = []
    for at, function in hooks.items():
        if not callable(function):
            raise UserError(
                f"hooks[{at!r}] should be a function f(value, x), not {type(function).__name__}"
            )
        if isinstance(function, ProjectOut):
            if function.layers is not None:
                raise UserError(f"as a hook, project_out acts at {at!r}; remove its `layers`")
            function = ProjectOutHook(function.direction, function.dose, function.role)
        parsed.append(Hook(at, function, is_built_in=isinstance(function, ProjectOutHook)))
    return parsed


def load_edit(component: Component | None) -> Edit | None:
    """Return the edit that `component` names, with its options bound, or None."""
    if not component:
        return None
    with seed_generators(0):
        loader = ComponentLoader()
        function = loader.load_code(component)
    if component.digest is None:
        return function(**component.options)
    edit = partial(function, **component.options)
    loader.attach_to(edit)
    return edit
