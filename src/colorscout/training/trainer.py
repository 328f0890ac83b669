"""One plain training step: schedule, batch, forward, backward and update.

Everything that changes between steps is a tensor that is updated in place, and nothing is read
back to the host. So a backend can run `Trainer.run_step` eagerly, compiled, or as one CUDA graph.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from colorscout.components.errors import wrap_component_errors
from colorscout.config.run import RunSpec
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.model.line_data import ForwardInput
from colorscout.model.runtime import Runtime
from colorscout.model.weights import Weights, get_weights, load_weights
from colorscout.tasks.api import load_task
from colorscout.tasks.interface import Batch
from colorscout.training.objective import Objective
from colorscout.training.optimizers import create_optimizer
from colorscout.training.torch_optimizer import TorchOptimizer

type UpdateFunction = Callable[[Batch, PositionSelection], Tensor]  # returns a column of losses


class State(NamedTuple):
    """Everything that the next steps depend on, on the CPU."""

    step: int
    weights: Weights
    optimizer: dict[str, Tensor] | None = None  # None before the first update
    extra: dict[str, Tensor] | None = None  # see `Objective.get_extra_state`
    averaged_weights: Weights | None = None  # what `optimizer.eval()` gives, if it has that method

    @property
    def scored_weights(self) -> Weights:
        """The weights that are scored, and stored as the run's."""
        return self.averaged_weights or self.weights


class Trainer:
    """A run's model, data, schedule and optimizer, on the device of `runtime`."""

    def __init__(self, spec: RunSpec, runtime: Runtime) -> None:
        device = self.device = torch.device(runtime.device)
        self.spec, self.runtime, self.task = spec, runtime, load_task(spec.task)
        self.batches = self.task.create_batches(spec, device, is_validation=False)
        self.draw_function = self.batches.draw_batch  # a backend may compile it
        self._prefetched: dict[int, Batch] = {}  # by step
        tables = spec.build_schedule_tables().items()
        self.schedule = {name: torch.from_numpy(table).float().to(device) for name, table in tables}
        self.rates = {name: table[0].clone() for name, table in self.schedule.items()}  # current
        self.objective = Objective(spec, self.task, self.batches, self.rates)
        self.model = self.objective.model
        self.optimizer = create_optimizer(self.objective, spec, runtime.dtype)
        # By step: the objective; and with auxiliary losses, the task's loss and each of them.
        row_count = 2 + len(spec.all_losses) if spec.all_losses else 1
        self.losses = torch.zeros(row_count, spec.steps, device=device)
        self.step_count = 0  # the backend advances it
        self.step_tensor = torch.zeros((), dtype=torch.int64, device=device)
        self.initial_state = self.state_dict()

    def run_step(self, selection: PositionSelection, update: UpdateFunction | None = None) -> None:
        """Train on the prepared batch. `update` replaces `update_parameters`."""
        index = self.update_rates()
        losses = (update or self.update_parameters)(self.draw_batch(), selection)
        self.losses.index_copy_(1, index, losses[:, None])
        self.step_tensor += 1

    def update_rates(self) -> Tensor:
        """Set `rates` to the schedule's values at the current step, and return its (1,) index."""
        index = self.step_tensor.view(1).clamp(max=self.spec.steps - 1)  # warm-up may pass the end
        for name, rate in self.rates.items():
            rate.copy_(self.schedule[name].index_select(0, index)[0])
        return index

    def draw_batch(self, is_eager: bool = False) -> Batch:
        """Return the batch of the current step."""
        if not is_eager and self.step_count in self._prefetched:
            return self._prefetched[self.step_count]
        scheduled = {name: self.rates[name] for name in self.batches.scheduled_names}
        function = self.batches.draw_batch if is_eager else self.draw_function
        return function(self.step_tensor, **scheduled)

    def prefetch_batch(self) -> None:
        """Draw the next step's batch now, once the current one is no longer needed."""
        if (step := self.step_count + 1) < self.spec.steps:
            batch = self.draw_function(torch.tensor(step), **self.get_scheduled_values(step))
            self._prefetched = {step: batch}

    def get_scheduled_values(self, step: int) -> dict[str, Tensor]:
        """Return the values that the schedule gives to the batch of `step`."""
        return {name: self.schedule[name][step].clone() for name in self.batches.scheduled_names}

    def get_sample_lines(self) -> ForwardInput:
        """Return the lines of the first batch, for a check of the model."""
        batch = self.batches.get_batch(0)
        return ForwardInput(batch.tokens, self.task.op_names, batch.metadata)

    def update_parameters(self, batch: Batch, selection: PositionSelection) -> Tensor:
        """Take one optimizer step on `batch`, and return a column of `losses`."""
        compute_gradients = partial(self.compute_gradients, batch, selection)
        if isinstance(self.optimizer, TorchOptimizer):
            return self.optimizer.run_step(compute_gradients, self.rates)
        losses = compute_gradients()
        parameters: Iterable[Tensor] = self.objective.modules.parameters()
        gradients = {weight: weight.grad for weight in parameters if weight.grad is not None}
        self.optimizer.apply_gradients([gradients], self.rates["lr"], self.step_tensor)
        return losses

    def compute_gradients(
        self, batch: Batch, selection: PositionSelection, create_graph: bool = False
    ) -> Tensor:
        """Set each parameter's `grad` for `batch`, and return a column of `losses`."""
        objective = self.objective
        objective.modules.zero_grad()
        # Only this attention kernel can be differentiated twice.
        attention_kernel = sdpa_kernel(SDPBackend.MATH) if create_graph else nullcontext()
        with self.runtime.enable_autocast(), attention_kernel:
            task_loss, *outputs = objective.forward(batch, selection)
        values = objective.compute_auxiliary_losses(batch, outputs)
        if (total := objective.add_weighted_losses(task_loss, values)).requires_grad:
            total.backward(create_graph=create_graph)
        with torch.no_grad():
            return objective.stack_losses(task_loss, values)

    def state_dict(self) -> State:
        """Return a copy of the current state."""
        with wrap_component_errors(*self.spec.components):
            averaged_weights = None
            if isinstance(self.optimizer, TorchOptimizer) and self.optimizer.has_eval_mode:
                with self.optimizer.use_eval_mode():
                    averaged_weights = _copy_to_cpu(get_weights(self.model))
            weights = _copy_to_cpu(get_weights(self.model))
            optimizer = _copy_to_cpu(self.optimizer.get_state())
            extra = _copy_to_cpu(self.objective.get_extra_state())
        # The backend clears this at each step.
        self.current_state: State | None = State(
            self.step_count, weights, optimizer, extra, averaged_weights
        )
        return self.current_state

    def load_state_dict(self, state: State, force: bool = False) -> None:
        """Continue from `state`. Without `force`, loading the current state does nothing."""
        if state is self.current_state and not force:
            return
        with wrap_component_errors(*self.spec.components):
            load_weights(self.model, state.weights)
            self.objective.load_extra_state((self.initial_state.extra or {}) | (state.extra or {}))
            if state.optimizer:
                self.optimizer.load_state(state.optimizer, state.step)
            else:
                self.optimizer.reset_state()
        self.step_tensor.fill_(state.step)
        self._prefetched = {}  # the schedule may have changed
        self.step_count, self.current_state = state.step, state


def _copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("meta" if tensor.is_meta else "cpu", copy=True)
        for name, tensor in tensors.items()
    }
