"""The built-in model's loss and gradients as one compiled function, for a run with nothing added.

One graph needs no autograd engine, holds the GIL for less time, and can be saved whole.
"""

from typing import Any

import torch
from torch import Tensor, nn

from colorscout.model.compiler import CPP_WRAPPER_OPTIONS
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.model.saved_functions import SavedFunction
from colorscout.tasks.interface import Batch
from colorscout.training.backends.thread_pool import ThreadPool
from colorscout.training.losses import ForwardOptions, compute_task_loss
from colorscout.training.trainer import Trainer
from colorscout.training.updates import Gradients


class FusedGradients:
    """Compiles nothing until `load_or_compile`. A batch is split into `part_count` parts."""

    def __init__(self, trainer: Trainer, part_count: int) -> None:
        self._objective, self._selections = trainer.objective, trainer.batches.selections
        self._runtime, self._part_count = trainer.runtime, part_count
        spec, batch = trainer.spec, trainer.batches.get_batch(0)
        shapes = [(tensor.shape, tensor.dtype) for tensor in batch[:3]]
        key = spec.model, spec.logit_scale, shapes, part_count, self._objective.options[:3]
        self.functions = {
            is_bare: SavedFunction(
                compute_gradients, repr((key, selection, self._runtime)), **CPP_WRAPPER_OPTIONS
            )
            for is_bare, selection in self._selections.items()
        }

    def load_or_compile(self, batch: Batch) -> None:
        """Load or compile each shape. Whole lines are last, as another process may be on them."""
        rows, position_count = batch.split_rows(self._part_count)[0], batch.loss_mask.sum()
        for is_bare, function in reversed(self.functions.items()):
            function.load_or_compile(*self._list_arguments(is_bare, position_count, rows))

    def compute_parts(
        self, is_bare: bool, batch: Batch, pool: ThreadPool
    ) -> tuple[Tensor, list[Gradients]]:
        """Return the loss as a column, and what each thread's rows add to the gradients."""
        position_count, parameters = batch.loss_mask.sum(), self._objective.model_parameters
        results = pool.map_items(
            lambda rows: self.functions[is_bare](
                *self._list_arguments(is_bare, position_count, rows)
            ),
            batch.split_rows(pool.size),
        )
        losses = torch.stack([loss for loss, _ in results]).sum(0, keepdim=True)
        return losses, [dict(zip(parameters, gradients, strict=True)) for _, gradients in results]

    def _list_arguments(self, is_bare: bool, position_count: Tensor, rows: Batch) -> list[Any]:
        objective, selection = self._objective, self._selections[is_bare]
        model, parameters = objective.model, objective.model_parameters
        rows = Batch(*(tensor.contiguous() for tensor in rows[:3]))  # one layout, however drawn
        return [
            model,
            parameters,
            rows,
            selection,
            objective.options,
            position_count,
            self._runtime.dtype,
        ]


def compute_gradients(
    model: nn.Module,
    parameters: list[Tensor],
    rows: Batch,
    selection: PositionSelection,
    options: ForwardOptions,
    position_count: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the part of `rows` in the mean loss over `position_count`, and its gradients."""
    with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
        loss = compute_task_loss(model, rows, selection, options)[0]
    loss = loss * (rows.loss_mask.sum() / position_count)
    return loss.detach(), torch.autograd.grad(loss, parameters)
