"""Training as a function from one state to a later one, and the metrics that are logged."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from colorscout.components.errors import wrap_component_errors
from colorscout.config.run import RunSpec
from colorscout.model.compiler import disable_dynamo_lru_cache
from colorscout.model.runtime import Runtime
from colorscout.model.weights import load_weights
from colorscout.training.backends.cpu_threads import CpuThreadsBackend
from colorscout.training.backends.cuda_graph import CudaGraphBackend
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.objective import Objective
from colorscout.training.trainer import State, Trainer

DIVERGED_LOSS = 1000  # nats; far above the loss of a uniform prediction
VALIDATION_BATCHES = 2


class DivergenceError(Exception):
    """A loss became too large or not finite at `step`."""

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(f"diverged at step {step}: {cause}")
        self.step = step


def create_backend(spec: RunSpec, runtime: Runtime) -> EagerBackend:
    """Return the backend that `runtime` selects, around a new trainer of `spec`."""
    trainer = Trainer(spec, runtime)
    if not runtime.compiled:
        return EagerBackend(trainer)
    return CudaGraphBackend(trainer) if runtime.device == "cuda" else CpuThreadsBackend(trainer)


def train_until(
    backend: EagerBackend,
    state: State,
    until: int,
    on_step: Callable[[int], None] = lambda step: None,
) -> tuple[State, Tensor]:
    """Train from `state` to step `until`. Return the new state, and those columns of `losses`.

    The host reads from the device only at the end.
    """
    trainer = backend.trainer
    trainer.load_state_dict(state)
    with disable_dynamo_lru_cache() if backend.runtime.compiled else nullcontext():
        while trainer.step_count < until:
            backend.step()
            on_step(trainer.step_count)
    losses = trainer.losses[:, state.step : until].to("cpu", copy=True)
    task_losses = losses[:2][-1]
    diverged_steps = (~(task_losses < DIVERGED_LOSS) | ~losses[0].isfinite()).nonzero()
    if len(diverged_steps):
        index = int(diverged_steps[0])
        for name, value in zip(trainer.spec.all_losses, losses[2:, index], strict=True):
            if task_losses[index] < DIVERGED_LOSS and not value.isfinite():
                raise DivergenceError(state.step + index, f"the loss {name} is {value:.3g}")
        raise DivergenceError(state.step + index, f"the loss is {task_losses[index]:.3g}")
    return trainer.state_dict(), losses


class MetricsLogger:
    """Computes the losses and the rates that are logged at each evaluation step."""

    def __init__(self, trainer: Trainer) -> None:
        spec, task = trainer.spec, trainer.task
        batches = task.create_batches(spec, trainer.device, is_validation=True)
        self.trainer = trainer
        self._validation_batches = list(map(batches.get_batch, range(VALIDATION_BATCHES)))
        # Components are evaluated in a second copy, so that evaluation cannot change training.
        self._objective = trainer.objective
        if spec.components:
            self._objective = Objective(spec, task, trainer.batches, trainer.rates)

    def load_model(self, state: State) -> nn.Module:
        """Return the model to score at `state`, which is the trainer's current one."""
        if (objective := self._objective) is not self.trainer.objective:
            with wrap_component_errors(*self.trainer.spec.components):
                load_weights(objective.model, state.scored_weights)
                objective.load_extra_state(state.extra or {})
                objective.modules.eval()
        return objective.model

    def compute_next_losses(self) -> Tensor:
        """Return the losses on the next step's batch, as one column. Call `load_model` first."""
        trainer = self.trainer
        trainer.update_rates()
        trainer.batches.prepare_step(trainer.step_count)
        batch, selection = trainer.draw_batch(is_eager=True), trainer.batches.selections[False]
        return self._objective.evaluate_batch(batch, selection)[:, None]

    def compute_metrics(self, step: int, losses: Tensor) -> dict[str, float]:
        """Return the rates, the means of `losses` and the validation loss.

        Call `load_model` first.
        """
        trainer, spec, batches = self.trainer, self.trainer.spec, self._validation_batches
        selection = trainer.batches.selections[False]
        total = sum(
            self._objective.evaluate_batch(batch, selection)[0] * batch.loss_mask.sum()
            for batch in batches
        )
        validation_loss = float(total / sum(batch.loss_mask.sum() for batch in batches))
        if not validation_loss < (torch.inf if spec.all_losses else DIVERGED_LOSS):
            raise DivergenceError(max(0, step - 1), f"the validation loss is {validation_loss:.3g}")
        names = ["train_loss", "task_loss", *spec.all_losses]
        means = {name: float(row.mean()) for name, row in zip(names, losses, strict=False)}
        rates = {name: float(rate) for name, rate in trainer.rates.items() if rate.ndim == 0}
        if spec.proctor:  # the setting of that name is a weight, and so is its column
            means["proctor_penalty"] = means.pop("proctor")
            rates["proctor"] = rates.pop("proctor.weight")
        return {"step": step, **rates, **means, "validation_loss": validation_loss}
