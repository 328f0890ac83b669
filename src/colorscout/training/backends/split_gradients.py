"""The gradients of the built-in model, with the rows of a batch split among threads."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from colorscout.model.kernels.tuned import PositionSelection
from colorscout.model.runtime import Runtime
from colorscout.tasks.interface import Batch
from colorscout.training.backends.thread_pool import ThreadPool
from colorscout.training.objective import Objective, Outputs
from colorscout.training.updates import Gradients


def compute_split_gradients(
    objective: Objective,
    batch: Batch,
    selection: PositionSelection,
    runtime: Runtime,
    pool: ThreadPool,
) -> tuple[Tensor, list[Gradients]]:
    """Return the losses, and what each thread's rows add to the built-in model's gradients.

    Other losses are computed between the forward and the backward pass, on the whole batch.
    """
    parts = batch.split_rows(pool.size)
    forward = partial(run_partial_forward, objective, selection, runtime, batch.loss_mask.sum())
    if not objective.auxiliary_losses:
        results = pool.map_items(
            lambda part: run_partial_backward(objective, forward(part), []), parts
        )
        losses = torch.stack([loss for loss, _ in results]).sum(0, keepdim=True)
        return losses, [gradients for _, gradients in results]

    outputs = pool.map_items(forward, parts)
    values, output_gradients = compute_auxiliary_gradients(objective, batch, outputs)
    pairs = list(zip(outputs, output_gradients, strict=True))
    results = pool.map_items(lambda pair: run_partial_backward(objective, *pair), pairs)
    loss = torch.stack([loss for loss, _ in results]).sum()
    return objective.stack_losses(loss, values), [gradients for _, gradients in results]


def run_partial_forward(
    objective: Objective,
    selection: PositionSelection,
    runtime: Runtime,
    position_count: Tensor,
    rows: Batch,
) -> Outputs:
    """Return the outputs for `rows`. The first is their part of the mean over `position_count`."""
    with runtime.enable_autocast():
        loss, *outputs = objective.forward(rows, selection)
    return loss * (rows.loss_mask.sum() / position_count), *outputs


def run_partial_backward(
    objective: Objective, outputs: Outputs, output_gradients: Sequence[Tensor | None]
) -> tuple[Tensor, Gradients]:
    """Return the rows' loss and gradients, given those of the other losses in `outputs[1:]`."""
    pairs = zip(outputs[1:], output_gradients, strict=False)
    used = [(y, g.to(y.dtype)) for y, g in pairs if g is not None and y.requires_grad]
    roots, root_gradients = zip((outputs[0], torch.ones_like(outputs[0])), *used, strict=True)
    parameters = objective.model_parameters
    gradients = torch.autograd.grad(roots, parameters, root_gradients)
    return outputs[0].detach(), dict(zip(parameters, gradients, strict=True))


def compute_auxiliary_gradients(
    objective: Objective, batch: Batch, outputs: list[Outputs]
) -> tuple[list[Tensor], list[list[Tensor | None]]]:
    """Return each loss; and by thread, the gradient of their weighted sum in its outputs."""
    with torch.no_grad():
        by_output = zip(*(thread_outputs[1:] for thread_outputs in outputs), strict=True)
        joined = [torch.cat(parts).float() for parts in by_output]
    values = objective.compute_auxiliary_losses(
        batch, [tensor.requires_grad_() for tensor in joined]
    )
    weighted = [
        loss.weight * value for loss, value in zip(objective.auxiliary_losses, values, strict=True)
    ]
    total = torch.stack(weighted).sum()
    gradients = torch.autograd.grad(total, joined, allow_unused=True) if total.requires_grad else ()
    thread_count = len(outputs)
    by_thread: list[list[Tensor | None]] = [
        [
            None if gradient is None else gradient.chunk(thread_count)[index]
            for gradient in gradients
        ]
        for index in range(thread_count)
    ]
    return [value.detach() for value in values], by_thread
