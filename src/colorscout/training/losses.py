"""What training minimises: the task's cross-entropy, plus any other losses times their weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colorscout.components.callables import load_callable
from colorscout.components.component import Component
from colorscout.components.errors import ComponentError
from colorscout.components.loader import ComponentLoader
from colorscout.errors import UserError
from colorscout.model.encoding import select_prefix
from colorscout.model.hooks import call_with_lines
from colorscout.model.interface import run_forward
from colorscout.model.kernels.tuned import PositionSelection, run_tuned_forward
from colorscout.model.line_data import ForwardInput, LineData, clone_lines
from colorscout.tasks.interface import Batch


@dataclass(frozen=True)
class LossInput(LineData):
    """The argument of a loss: the whole batch. It also has the attributes of `LineData`."""

    logits: Tensor  # (batch, positions, classes), at the positions that have a target
    targets: Tensor  # (batch, positions) token ids, or probabilities in the shape of the logits
    loss_mask: Tensor  # (batch, positions)
    _states: list[Tensor]
    _lines: ForwardInput

    @property
    def states(self) -> list[Tensor]:
        """(batch, time, width) each: the embedding, then each block's output."""
        if not self._states:
            raise UserError("x.states needs a model whose forward takes `hidden`, as NGPT's does")
        return self._states

    def _get_lines(self) -> ForwardInput:
        return self._lines

    def _clone_tensors(self) -> LossInput:
        """Return a copy that one loss may modify in place. A compiled loss copies nothing."""
        logits, targets, loss_mask = (
            x.clone() for x in (self.logits, self.targets, self.loss_mask)
        )
        states = [state.clone() for state in self._states]
        return LossInput(logits, targets, loss_mask, states, clone_lines(self._lines))


class ForwardOptions(NamedTuple):
    is_tuned: bool  # the model is an unmodified nGPT, so the tuned kernels apply
    vocabulary: int
    class_count: int  # how many logits the softmax covers
    returns_logits: bool = False
    returns_states: bool = False
    has_hooks: bool = False
    op_names: tuple[str, ...] = ()
    is_training: bool = True


def compute_task_loss(
    model: Any, batch: Batch, selection: PositionSelection, options: ForwardOptions
) -> tuple[Tensor, ...]:
    """Return the mean cross-entropy under `batch.loss_mask`, then any logits and states."""
    arguments = model, batch.tokens, selection, options
    if options.has_hooks:
        lines = ForwardInput(batch.tokens, options.op_names, batch.metadata, options.is_training)
        logits, states = call_with_lines(clone_lines(lines), _run_model, *arguments)
    else:
        logits, states = _run_model(*arguments)
    if options.class_count < options.vocabulary:
        logits = logits[..., : options.class_count].contiguous()
    losses = compute_cross_entropy(logits.log_softmax(-1), batch.targets)
    loss = (losses * batch.loss_mask).sum() / batch.loss_mask.sum()
    return (loss, logits, *states) if options.returns_logits else (loss,)


def _run_model(
    model: Any, tokens: Tensor, selection: PositionSelection, options: ForwardOptions
) -> tuple[Tensor, list[Tensor]]:
    if options.is_tuned:
        return run_tuned_forward(model, tokens, selection, options.returns_states)
    logits, states = run_forward(model, tokens, options.returns_states, None, options.vocabulary)
    return logits[:, selection.at].float(), states


def compute_cross_entropy(log_probs: Tensor, targets: Tensor) -> Tensor:  # (batch, positions)
    """Return the cross-entropy at each position, for token ids or for distributions."""
    if targets.is_floating_point():
        return -(targets * log_probs).sum(-1)
    return F.nll_loss(log_probs.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


class AuxiliaryLoss:
    """One loss of a run, with the tensors that hold its weight and its scheduled arguments."""

    def __init__(
        self,
        name: str,
        component: Component,
        rates: dict[str, Tensor],
        loader: ComponentLoader,
        seed: int,
    ) -> None:
        scheduled = select_prefix(f"{name}.", rates)
        self.name, self.component, self.weight = name, component, scheduled.pop("weight")
        self.function, self.options = load_callable(name, component, scheduled, loader, seed)
        self.module = self.function if isinstance(self.function, nn.Module) else None

    def __call__(self, x: LossInput) -> Tensor:
        value = self.function(x._clone_tensors() if self.component.digest else x, **self.options)
        if isinstance(value, int | float):
            value = x.logits.new_full((), value)
        if not isinstance(value, Tensor) or value.numel() != 1:
            result = f"the shape {tuple(value.shape)}" if torch.is_tensor(value) else repr(value)
            problem = f"gave {result}; it should give one number, as a tensor"
            raise ComponentError.create(self.component, problem)
        return value.float().reshape(())
