"""Optimizers. Each is made as `use(parameters, lr=…, **options)`: a built-in one, or torch's.

The built-in ones update weights of one shape as one stacked tensor, and read their rate from a
tensor, so that a CUDA graph can hold them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from colorscout.components.errors import wrap_component_errors
from colorscout.components.isolation import derive_seed, seed_generators
from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.model.compiler import compile_static
from colorscout.model.interface import get_param_groups
from colorscout.model.ngpt import ParamGroup, normalize_in_place
from colorscout.training.objective import Objective
from colorscout.training.torch_optimizer import TorchOptimizer
from colorscout.training.updates import Adam, Gradients, MixedMuon, Muon, UpdateRule

BETAS = (0.9, 0.95)

type RuleFactory = Callable[[Tensor, ParamGroup], UpdateRule]


class Parameters(list[Tensor]):
    """All the parameters of a model and its losses, with what the built-in optimizers need."""

    def __init__(self, objective: Objective, muon_ratio: float, dtype: torch.dtype) -> None:
        self.names, self.muon_ratio, self.dtype = objective.get_parameter_names(), muon_ratio, dtype
        super().__init__(self.names)
        loss_parameters = self[len(objective.model_parameters) :]
        self.groups = [
            *get_param_groups(objective.model, objective.task.vocabulary),
            ParamGroup(loss_parameters),
        ]


def create_adam(
    parameters: Parameters, lr: float, betas: Sequence[float] = BETAS
) -> StackedOptimizer:
    """Return Adam for all `parameters`. The schedule supplies the rate, so `lr` is unused."""
    return StackedOptimizer(parameters, betas)


def create_muon(
    parameters: Parameters, lr: float, betas: Sequence[float] = BETAS, momentum: float = 0.95
) -> StackedOptimizer:
    """Return Muon for the hidden matrices, and Adam with `betas` for the rest."""
    return StackedOptimizer(
        parameters, betas, lambda template, _: Muon(template, parameters.dtype, momentum)
    )


def create_mixed_muon(
    parameters: Parameters,
    lr: float,
    betas: Sequence[float] = BETAS,
    quick: float = 0.85,
    slow: float = 0.995,
    slow_weight: float = 2,
) -> StackedOptimizer:
    """Return `MixedMuon` for the hidden matrices, and Adam with `betas` for the rest."""

    def create_rule(template: Tensor, group: ParamGroup) -> UpdateRule:
        return MixedMuon(
            template, parameters.dtype, group.sphere_dim or -1, quick, slow, slow_weight
        )

    return StackedOptimizer(parameters, betas, create_rule)


def create_optimizer(
    objective: Objective, spec: RunSpec, dtype: torch.dtype
) -> StackedOptimizer | TorchOptimizer:
    """Return the optimizer of `spec`, for all the parameters of `objective`."""
    component, seed = spec.optimizer_component, spec.initial_seeds.body
    parameters = Parameters(objective, spec.muon_ratio, dtype)
    with seed_generators(derive_seed(seed, "import")):
        create = objective.loader.load_code(component)
    with wrap_component_errors(component), seed_generators(derive_seed(seed, "optimizer")):
        optimizer = create(parameters, lr=spec.lr, **component.options)
        if isinstance(optimizer, StackedOptimizer):
            return optimizer
        return TorchOptimizer(optimizer, parameters.names, parameters.groups, spec)


def apply_update(
    weights: Tensor,
    gradient: Tensor,
    rule: UpdateRule,
    lr: Tensor,
    ratio: float,
    dim: int | None,
    step: Tensor,
) -> None:
    """Move `weights` by `rule` at the rate `lr × ratio`, then normalise them along `dim`."""
    weights.addcmul_(rule.compute_update(gradient, step), lr, value=-ratio)
    if dim:
        normalize_in_place(weights, dim)


class WeightStack:
    """Weights of one shape and group, which are updated as one tensor."""

    def __init__(
        self, weights: list[Tensor], dim: int | None, rule: UpdateRule, ratio: float
    ) -> None:
        self.weights, self.rule, self.ratio, self.move = weights, rule, ratio, apply_update
        self.dim = dim if dim is None or dim < 0 else dim - weights[0].ndim
        self.cost = len(weights) * weights[0].numel() * (1 if isinstance(rule, Adam) else 4)
        # Adam's bias correction counts only the updates that a weight took part in.
        self.skipped_steps = weights[0].new_zeros(len(weights), dtype=torch.int64)
        self.has_skipped = self.is_always_counting = False

    def update_weights(self, parts: Sequence[Gradients], lr: Tensor, step: Tensor) -> None:
        """Apply update number `step`, with the sum of `parts` as gradient."""
        if any(weight not in parts[0] or parts[0][weight].is_sparse for weight in self.weights):
            return self._update_some(parts[0], lr, step)
        gradient, *other_gradients = (
            torch.stack([part[w] for w in self.weights]) for part in parts
        )
        torch._foreach_copy_(
            self.weights, self._compute_weights(sum(other_gradients, gradient), lr, step)
        )

    def _update_some(self, gradients: Gradients, lr: Tensor, step: Tensor) -> None:
        """As in torch's optimizers, a weight with no gradient keeps its value and its state."""
        absent = [index for index, weight in enumerate(self.weights) if weight not in gradients]
        if len(absent) < len(self.weights):
            rows = [tensor[index] for tensor in self.rule.state.values() for index in absent]
            saved_rows = [row.clone() for row in rows]
            dense = [gradients.get(w, torch.zeros_like(w)).to_dense() for w in self.weights]
            updated = self._compute_weights(torch.stack(dense), lr, step)
            for weight, new_value in zip(self.weights, updated, strict=True):
                if weight in gradients:
                    weight.copy_(new_value)
            for row, saved_row in zip(rows, saved_rows, strict=True):
                row.copy_(saved_row)
        for index in absent:
            self.skipped_steps[index] += 1
            self.has_skipped = True

    def _compute_weights(self, gradient: Tensor, lr: Tensor, step: Tensor) -> tuple[Tensor, ...]:
        weights = torch.stack(self.weights)
        if self.has_skipped:
            step = step - self.skipped_steps.view(-1, *[1] * (weights.ndim - 1))
        self.move(weights, gradient, self.rule, lr, self.ratio, self.dim, step)
        return weights.unbind()


class StackedOptimizer:
    """Adam, or Adam with a kind of Muon on the groups that ask for it."""

    def __init__(
        self,
        parameters: Parameters,
        betas: Sequence[float],
        create_muon_rule: RuleFactory | None = None,
    ) -> None:
        if not (isinstance(betas, Sequence) and len(betas) == 2 and all(0 <= b < 1 for b in betas)):
            raise UserError(f"the optimizer's betas are {betas!r}; they should be like {[*BETAS]}")
        self.stacks = []
        for group in parameters.groups:
            weights_by_shape = defaultdict(list)
            for weight in group.params:
                weights_by_shape[weight.shape, weight.dtype, weight.requires_grad].append(weight)
            for weights in weights_by_shape.values():
                template = torch.stack(weights).detach()
                rule = (
                    create_muon_rule(template, group)
                    if create_muon_rule and group.muon
                    else Adam(template, *betas)
                )
                ratio = 1.0 if isinstance(rule, Adam) else parameters.muon_ratio
                self.stacks.append(WeightStack(weights, group.sphere_dim, rule, ratio))
        self._names = parameters.names
        # Muon was asked for, but the model has no matrix for it.
        self.is_muon_idle = bool(create_muon_rule) and all(
            isinstance(s.rule, Adam) for s in self.stacks
        )

    @torch.no_grad()
    def apply_gradients(
        self,
        parts: Sequence[Gradients],
        lr: Tensor,
        step: Tensor,
        stacks: list[WeightStack] | None = None,
    ) -> None:
        """Apply update number `step` to `stacks`, or all, with the sum of `parts` as gradient."""
        for stack in self.stacks if stacks is None else stacks:
            stack.update_weights(parts, lr, step)

    def compile_updates(self, is_enabled: bool = True) -> None:
        """Compile the update rules, or undo that. On a GPU, this fuses their small kernels."""
        for stack in self.stacks:
            stack.move = compile_static(apply_update) if is_enabled else apply_update

    def count_skipped_steps(self) -> None:
        """Always read the counts, as a CUDA graph must, since a later `load_state` may set them."""
        for stack in self.stacks:
            stack.has_skipped = stack.is_always_counting = True

    def get_state(self) -> dict[str, Tensor]:
        """Return the state by parameter name, so that it does not depend on the stacking."""
        state: dict[str, Tensor] = {}
        for stack in self.stacks:
            for index, weight in enumerate(stack.weights):
                tensors = {key: tensor[index] for key, tensor in stack.rule.state.items()}
                if stack.has_skipped and stack.skipped_steps[index]:
                    is_untrained = not any(tensor.any() for tensor in tensors.values())
                    tensors = {} if is_untrained else tensors  # a frozen layer takes no space
                    tensors["skipped"] = stack.skipped_steps[index]
                state |= {f"{key}.{self._names[weight]}": tensor for key, tensor in tensors.items()}
        return state

    def load_state(self, state: dict[str, Tensor], step: int) -> None:
        """Load `state`.

        A weight that it lacks restarts, as if it had skipped all `step` updates.
        """
        for stack in self.stacks:
            skipped_steps = []
            for index, weight in enumerate(stack.weights):
                name = self._names[weight]
                is_saved = all(f"{key}.{name}" in state for key in stack.rule.state)
                for key, tensor in stack.rule.state.items():
                    tensor[index] = state[f"{key}.{name}"] if is_saved else 0
                skipped_steps.append(int(state.get(f"skipped.{name}", 0 if is_saved else step)))
            stack.skipped_steps.copy_(torch.tensor(skipped_steps))
            stack.has_skipped = any(skipped_steps) or stack.is_always_counting

    def reset_state(self) -> None:
        """Return to the state before the first update."""
        self.load_state({}, 0)
