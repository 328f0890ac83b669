"""One copy of a run's model and losses, and the objective that they compute on a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from colorscout.components.errors import wrap_component_errors
from colorscout.components.isolation import derive_seed, seed_generators
from colorscout.components.loader import ComponentLoader
from colorscout.config.recipe import Recipe
from colorscout.model.encoding import add_prefix, decode_state, encode_state, select_prefix
from colorscout.model.hook_components import load_hooks
from colorscout.model.hooks import attach_hooks
from colorscout.model.interface import (
    accepts_argument,
    build_model,
    has_lazy_parameters,
    use_eval_mode,
)
from colorscout.model.kernels.tuned import PositionSelection, is_unmodified_ngpt
from colorscout.model.line_data import ForwardInput
from colorscout.model.weights import get_weights, load_weights
from colorscout.tasks.interface import Batch, Batches, Task
from colorscout.training.losses import AuxiliaryLoss, ForwardOptions, LossInput, compute_task_loss

type Outputs = tuple[Tensor, ...]  # the task's loss; with other losses, the logits and the states

FLAGS_PREFIX = "flags/"


class Objective:
    """One copy of a run's model, hooks and losses. `rates` holds what the schedule drives."""

    def __init__(
        self, spec: Recipe, task: Task[Any], batches: Batches, rates: dict[str, Tensor]
    ) -> None:
        self.spec, self.task, self.loader = spec, task, ComponentLoader()
        self.model = build_model(spec, task.vocabulary, task.prompt_length, self.loader)
        seed = spec.initial_seeds.body
        self.auxiliary_losses = [
            AuxiliaryLoss(name, loss, rates, self.loader, seed)
            for name, loss in spec.all_losses.items()
        ]
        self.hooks = load_hooks(spec.hooks, self.loader, rates, seed)
        attach_hooks(self.model, self.hooks.values())
        self.loss_modules = {
            loss.name: loss.module for loss in self.auxiliary_losses if loss.module is not None
        }
        self.modules = nn.ModuleList([self.model, *self.loss_modules.values()]).to(batches.device)
        self.model_parameters = list(self.model.parameters())
        self.options = ForwardOptions(
            is_unmodified_ngpt(self.model),
            task.vocabulary,
            task.class_count,
            returns_logits=bool(self.auxiliary_losses),
            returns_states=bool(spec.losses) and accepts_argument(self.model, "hidden"),
            has_hooks=bool(self.hooks),
            op_names=task.op_names,
        )
        # A backend may replace these with compiled functions.
        self.task_loss_function: Callable[..., Outputs] = compute_task_loss
        self.loss_functions: list[Callable[[LossInput], Tensor]] = list(self.auxiliary_losses)
        if has_lazy_parameters(self.modules):
            with use_eval_mode(self.modules):
                self.evaluate_batch(
                    batches.get_batch(0), batches.selections[False], derive_seed(seed, "lazy")
                )
        self._initial_flags = self._get_flags()

    def get_parameter_names(self) -> dict[Tensor, str]:
        """Return every parameter, frozen or not, with its name."""
        return {weight: name for name, weight in self._list_named("parameters")}

    def forward(self, batch: Batch, selection: PositionSelection) -> Outputs:
        """Return the task's loss; with auxiliary losses, also the logits and the states."""
        return self.task_loss_function(self.model, batch, selection, self.options)

    def compute_auxiliary_losses(self, batch: Batch, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return each loss before its weight, given the logits and then the states."""
        if not self.auxiliary_losses:
            return []
        loss_input = self.create_loss_input(batch, outputs)
        return [function(loss_input) for function in self.loss_functions]

    def add_weighted_losses(self, loss: Tensor, values: Sequence[Tensor]) -> Tensor:
        """Return `loss` plus each of `values` times its weight."""
        return sum(
            (
                auxiliary.weight * value
                for auxiliary, value in zip(self.auxiliary_losses, values, strict=True)
            ),
            loss,
        )

    def stack_losses(self, task_loss: Tensor, values: Sequence[Tensor]) -> Tensor:
        """Return the objective; with auxiliary losses, also the task's loss and their `values`."""
        total = self.add_weighted_losses(task_loss, values)
        return torch.stack([total, task_loss, *values] if values else [total])

    @torch.no_grad()
    def evaluate_batch(self, batch: Batch, selection: PositionSelection, seed: int = 0) -> Tensor:
        """Return what `stack_losses` does for `batch`, eagerly and in float32."""
        options = self.options._replace(is_training=False)
        with wrap_component_errors(*self.spec.components), seed_generators(seed):
            task_loss, *outputs = compute_task_loss(self.model, batch, selection, options)
            values = [
                loss(self.create_loss_input(batch, outputs)) for loss in self.auxiliary_losses
            ]
            return self.stack_losses(task_loss, values)

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return what a checkpoint needs besides the model's weights and the optimizer's state."""
        flags = {k: v for k, v in self._get_flags().items() if v != self._initial_flags.get(k)}
        state = add_prefix(FLAGS_PREFIX, encode_state(flags)) if flags else {}
        for name, module in self.loss_modules.items():
            state |= add_prefix(f"losses.{name}/", get_weights(module))
        return state

    def load_extra_state(self, state: dict[str, Tensor]) -> None:
        """A loss that `state` lacks, such as one that a branch adds, is left as it is."""
        for name, module in self.loss_modules.items():
            if weights := select_prefix(f"losses.{name}/", state):
                with wrap_component_errors(self.spec.all_losses[name]):
                    load_weights(module, weights)
        changed = select_prefix(FLAGS_PREFIX, state)
        flags = self._initial_flags | (decode_state(changed) if changed else {})
        for name, module in self._list_named("modules"):
            module.training = flags.get(f"{name}.training", module.training)
        for name, weight in self._list_named("parameters"):
            weight.requires_grad = flags.get(f"{name}.requires_grad", weight.requires_grad)

    def _get_flags(self) -> dict[str, bool]:
        """Return the modes and `requires_grad` flags, which no `state_dict` holds."""
        modes = {f"{name}.training": m.training for name, m in self._list_named("modules")}
        parameters = self._list_named("parameters")
        return modes | {f"{name}.requires_grad": w.requires_grad for name, w in parameters}

    def _list_named(self, kind: str) -> list[tuple[str, Any]]:
        """Return the named "modules" or "parameters" of the model and the losses, each once."""
        owners = {"": self.model} | {f"losses.{k}": v for k, v in self.loss_modules.items()}
        named: dict[int, tuple[str, Any]] = {}
        for prefix, owner in owners.items():
            for name, item in getattr(owner, f"named_{kind}")(prefix=prefix):
                named.setdefault(id(item), (name, item))
        return list(named.values())

    def create_loss_input(self, batch: Batch, outputs: Sequence[Tensor]) -> LossInput:
        """Return the argument of the auxiliary losses, given the logits and then the states."""
        logits, *states = (output.float() for output in outputs)
        tokens, targets, loss_mask, metadata = batch
        lines = ForwardInput(tokens, self.task.op_names, metadata)
        return LossInput(logits, targets, loss_mask, states, lines)
