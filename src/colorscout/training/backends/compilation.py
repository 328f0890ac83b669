"""Compiling a trainer. Each loss is compiled apart, so a new one does not recompile the model.

Compiling calls the code, so a component whose state a checkpoint cannot restore is never called
here. Whatever fails to compile is left eager, where a real error shows with its own traceback.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from colorscout.components.errors import wrap_component_errors
from colorscout.components.isolation import seed_generators
from colorscout.config.model import ModelSpec
from colorscout.model.compiler import (
    CPP_WRAPPER_OPTIONS,
    compile_static,
    format_compile_error,
    patch_compiler_config,
)
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.tasks.interface import Batch
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.backends.split_gradients import run_partial_forward
from colorscout.training.losses import AuxiliaryLoss, LossInput, compute_task_loss
from colorscout.training.objective import Outputs
from colorscout.training.trainer import Trainer

NEEDS_PYTHON = "its Python code changes state, draws random numbers or imports at every step"
# By default the compiler inlines the random hash into each use, which builds slowly.
DRAW_OPTIONS = {"realize_opcount_threshold": 8}


class CompiledBackend(EagerBackend):
    """Compiles when constructed, since a missing compiler shows only at the first call."""

    def __init__(self, trainer: Trainer, part_count: int = 1) -> None:
        super().__init__(trainer)
        self.part_count = part_count  # of a batch's rows; the model is compiled for one part
        trainer.batches.prepare_step(0)
        with (
            wrap_component_errors(*trainer.spec.components),
            seed_generators(0),
            patch_compiler_config(),
        ):
            self.prepare_steps()
        # Without its state, a user's optimizer, which has not stepped, is left untouched.
        trainer.load_state_dict(trainer.initial_state._replace(optimizer=None))

    def prepare_steps(self) -> None:
        """Compile the batches, the model and the losses, and note whatever stays eager."""
        trainer = self.trainer
        try:
            batch = self.compile_task()
        except Exception as error:
            cause = format_compile_error(error)
            self.fallbacks.append(
                f"training eagerly, which is slower, since compiling failed: {cause}"
            )
            trainer.draw_function = trainer.batches.draw_batch
            trainer.objective.task_loss_function = compute_task_loss
            self.runtime, self.part_count = replace(self.runtime, compiled=False), 1
            return
        for index, loss in enumerate(trainer.objective.auxiliary_losses):
            if f"losses.{loss.name}" in trainer.spec.behavior.eager_components:
                self.fallbacks.append(f"the loss {loss.name} runs eagerly, as {NEEDS_PYTHON}")
                continue
            try:
                trainer.objective.loss_functions[index] = self._compile_loss(loss, batch)
            except Exception as error:
                cause = format_compile_error(error)
                self.fallbacks.append(
                    f"the loss {loss.name} runs eagerly, as compiling it failed: {cause}"
                )

    def compile_task(self) -> Batch:
        """Compile the batches and the task's loss, and return the first batch."""
        trainer = self.trainer
        trainer.draw_function = compile_static(trainer.draw_function, **DRAW_OPTIONS)
        batch = trainer.draw_batch()
        self._compile_model(batch)
        return batch

    def _compile_model(self, batch: Batch) -> None:
        objective, behavior = self.trainer.objective, self.trainer.spec.behavior
        for name in behavior.eager_components:
            if not name.startswith("losses."):
                subject = "the model" if name == "model" else name
                raise RuntimeError(f"{subject} cannot be compiled, as {NEEDS_PYTHON}")
        if behavior.optimizer_call == "second_order":
            raise RuntimeError("the optimizer needs second derivatives")
        is_shared = isinstance(objective.spec.model, ModelSpec) and not objective.hooks
        function = compute_task_loss if is_shared else _copy_function(compute_task_loss)
        options = CPP_WRAPPER_OPTIONS if self.runtime.device == "cpu" else {}
        objective.task_loss_function = compile_static(function, **options)
        for selection in self.trainer.batches.selections.values():
            self._run_backward(self._run_forward(batch, selection)[0])

    def _compile_loss(self, loss: AuxiliaryLoss, batch: Batch) -> Callable[[LossInput], Tensor]:
        method = AuxiliaryLoss.__call__
        function = partial(
            compile_static(_copy_function(method) if loss.component.digest else method), loss
        )
        outputs = self._run_forward(batch, self.trainer.batches.selections[False])[1:]
        if self.part_count > 1:
            outputs = tuple(torch.cat([output] * self.part_count) for output in outputs)
        self._run_backward(function(self.trainer.objective.create_loss_input(batch, outputs)))
        return function

    def _run_forward(self, batch: Batch, selection: PositionSelection) -> Outputs:
        rows = batch.split_rows(self.part_count)[0]
        return run_partial_forward(
            self.trainer.objective, selection, self.runtime, rows.loss_mask.sum(), rows
        )

    def _run_backward(self, loss: Tensor) -> None:
        """Compile the backward pass, which happens at its first call."""
        parameters = [w for w in self.trainer.objective.modules.parameters() if w.requires_grad]
        if loss.requires_grad and parameters:
            torch.autograd.grad(loss, parameters, allow_unused=True)


def _copy_function(function: Any) -> Any:
    """Return `function` with a new code object, which is the key of torch.compile's cache.

    Each run traces its own copy of a user's code, and a shared cache would fill up with them.
    """
    code = function.__code__.replace()
    return FunctionType(code, function.__globals__, closure=function.__closure__)
