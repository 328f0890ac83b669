"""A `torch.optim.Optimizer` in a step: its calling convention, its modes and its saved state."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from colorscout.components.errors import ComponentError
from colorscout.config.run import RunSpec
from colorscout.model.encoding import (
    UnsupportedStateError,
    decode_state,
    encode_state,
    select_prefix,
)
from colorscout.model.ngpt import ParamGroup, normalize_weights
from colorscout.training.updates import Gradients

REQUIRED_ATTRIBUTES = ("step", "param_groups", "state_dict", "load_state_dict")


class TorchOptimizer:
    """Each parameter group keeps the multiple of the run's `lr` that it was constructed with."""

    def __init__(
        self, optimizer: Any, names: dict[Tensor, str], groups: list[ParamGroup], spec: RunSpec
    ) -> None:
        self.optimizer, self.component = optimizer, spec.optimizer_component
        if not all(hasattr(optimizer, attribute) for attribute in REQUIRED_ATTRIBUTES):
            problem = f"gave a {type(optimizer).__name__}, not a torch.optim.Optimizer"
            raise ComponentError.create(self.component, problem)
        self._names, self._model_groups, self._call = names, groups, spec.behavior.optimizer_call
        self._lr_multipliers = [
            float(g.get("lr") or spec.lr) / spec.lr for g in optimizer.param_groups
        ]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._is_closure_required = closure is not None and closure.default is closure.empty
        self.needs_backward = self._is_closure_required or self._call != "step"
        self.has_eval_mode = all(callable(getattr(optimizer, m, None)) for m in ("train", "eval"))
        if self.has_eval_mode:
            optimizer.train()
        # A branch has settings of its own, so only what stepping has changed is saved.
        self._initial_groups = [dict(group) for group in optimizer.param_groups]
        self.unsaved_reason: str | None = None
        self._is_unused, self._initial_state = True, self.get_state()

    def run_step(self, backward: Callable[..., Tensor], rates: dict[str, Tensor]) -> Tensor:
        """Take one step, and return the losses of the first call to `backward`."""
        columns = []

        def run_closure() -> Tensor:
            with torch.enable_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using backward.. with create_graph")
                columns.append(backward(create_graph=self._call == "second_order"))
            return columns[-1][0]

        if not self._is_closure_required:
            run_closure()
        takes_closure = self._is_closure_required or self._call == "gradients_and_closure"
        self._apply_update(rates, *[run_closure] * takes_closure)
        if not columns:
            raise ComponentError.create(self.component, "did not call its closure")
        return columns[0]

    def apply_gradients(self, parts: Sequence[Gradients], rates: dict[str, Tensor]) -> None:
        """Take one step, with the sum of `parts` as gradient."""
        for weight, gradient in parts[0].items():
            weight.grad = sum((part[weight] for part in parts[1:]), gradient).contiguous()
        self._apply_update(rates)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Give the parameters their evaluation values, and afterwards their exact training ones."""
        training_values = [weight.detach().clone() for weight in self._names]
        self.optimizer.eval()
        try:
            yield
        finally:
            self.optimizer.train()
            with torch.no_grad():
                torch._foreach_copy_(list(self._names), training_values)

    def get_state(self) -> dict[str, Tensor]:
        """Return its `state_dict`, by parameter name; or nothing, if that cannot be saved."""
        try:
            return encode_state(self._index_by_name(self.optimizer.state_dict()))
        except UnsupportedStateError as error:
            self.unsaved_reason = f"{self.component.describe()} cannot be saved, as {error}"
            return {}

    def load_state(self, state: dict[str, Tensor], step: int) -> None:
        """Load a result of `get_state`."""
        saved = self._index_by_position(decode_state(state), self.optimizer.state_dict())
        self.optimizer.load_state_dict(saved)
        self._is_unused = False

    def reset_state(self) -> None:
        """Return to the state before the first update."""
        if not self._is_unused:
            self.load_state(self._initial_state, 0)

    def _apply_update(self, rates: dict[str, Tensor], *closure: Callable[[], Tensor]) -> None:
        scheduled = {key: float(rate) for key, rate in select_prefix("optimizer.", rates).items()}
        groups = self.optimizer.param_groups
        self._lr_multipliers += [1.0] * (len(groups) - len(self._lr_multipliers))
        for group, multiplier in zip(groups, self._lr_multipliers, strict=True):
            if unknown := scheduled.keys() - group.keys():
                problem = f"has no {unknown.pop()!r} for a sheet to drive"
                raise ComponentError.create(self.component, problem)
            group.update(scheduled, lr=multiplier * float(rates["lr"]))
        self._is_unused = False
        self.optimizer.step(*closure)
        normalize_weights(
            [
                g._replace(params=[w for w in g.params if w.requires_grad])
                for g in self._model_groups
            ]
        )

    def _list_parameters(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _is_standard_layout(self, state: Any) -> bool:
        """Return whether `state` is as `Optimizer.state_dict` makes it, for these parameters."""
        if not (isinstance(state, dict) and {"state", "param_groups"} <= state.keys()):
            return False
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        return [len(group.get("params", ())) for group in state["param_groups"]] == sizes

    def _index_by_name(self, state: Any) -> Any:
        """A wrapper, such as Lookahead, may nest the standard layout in one of its own."""
        if not self._is_standard_layout(state):
            if not isinstance(state, dict):
                return state
            return {key: self._index_by_name(value) for key, value in state.items()}
        names = {
            index: self._names.get(w, index) for index, w in enumerate(self._list_parameters())
        }
        initial_groups = [*self._initial_groups, *[{}] * len(state["param_groups"])]
        return state | {
            "state": {names.get(key, key): value for key, value in state["state"].items()},
            "param_groups": [
                {
                    k: v
                    for k, v in group.items()
                    if k != "params" and _has_changed(v, initial.get(k))
                }
                for group, initial in zip(state["param_groups"], initial_groups, strict=False)
            ],
        }

    def _index_by_position(self, saved: Any, current: Any) -> Any:
        """Invert `_index_by_name`. State of a parameter that this optimizer lacks is dropped."""
        if not (isinstance(saved, dict) and isinstance(current, dict)):
            return saved
        if not self._is_standard_layout(current):
            return {key: self._index_by_position(v, current.get(key)) for key, v in saved.items()}
        parameters = self._list_parameters()
        # Format 2 numbered the trainable parameters.
        indices: dict[Any, int] = dict(
            enumerate(i for i, w in enumerate(parameters) if w.requires_grad)
        )
        indices |= {self._names.get(w, index): index for index, w in enumerate(parameters)}
        dropped = {name for name in saved["state"] if name in self._names.values()} - indices.keys()
        groups = zip(
            self._initial_groups, saved["param_groups"], current["param_groups"], strict=True
        )
        return saved | {
            "state": {indices.get(k, k): v for k, v in saved["state"].items() if k not in dropped},
            "param_groups": [
                initial | changed | {"params": group["params"]}
                for initial, changed, group in groups
            ],
        }


def _has_changed(value: Any, initial_value: Any) -> bool:
    if isinstance(value, Tensor) or isinstance(initial_value, Tensor):
        return True
    return value is not initial_value and value != initial_value
