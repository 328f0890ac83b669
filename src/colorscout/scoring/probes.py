"""Linear probes: fitting them to activations, and scoring them on other contexts."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colorscout.errors import UserError
from colorscout.model.hooks import Hook, Names
from colorscout.model.runtime import Runtime
from colorscout.scoring.activations import read_activations
from colorscout.scoring.predictors import compute_states
from colorscout.tasks.interface import ContextSet, Edit

ITERATIONS, RIDGE = 40, 1e-3  # of a logistic regression
MIN_VARIANCE_RATIO = (
    1e-10  # of the largest variance; a linear regression drops directions with less
)
MAX_CLASS_COUNT = 1000
POSITIONS_PER_FIT = 24  # so that the memory of a fit does not grow with the line

type Features = dict[
    Hashable, tuple[Tensor, Tensor]
]  # by layer: fitted and scored (n, time, width)


class ProbeTable(pd.DataFrame):
    """A probe's scores. `directions[layer, position]` has its (outputs, width) weights.

    A probe that covers all positions at once has `directions[layer]`.
    """

    _internal_names = [*pd.DataFrame._internal_names, "directions"]  # type: ignore[attr-defined]  # noqa: RUF012
    _internal_names_set = set(_internal_names)  # noqa: RUF012
    directions: dict[Any, Tensor]


class FeatureReader(NamedTuple):
    """Reads the activations that a probe is fitted to: by default, each layer's states."""

    model: nn.Module
    edit: Edit | None = None
    hooks: Sequence[Hook] = ()
    at: Names | None = None

    def read_features(self, fitted: ContextSet, scored: ContextSet) -> Features:
        """Return both sets' activations, by layer or by name. Raise if any is not finite."""
        first, second = self._read_activations(fitted), self._read_activations(scored)
        for key in first:
            if not all(x.isfinite() for side in (first, second) for x in side[key].aminmax()):
                raise UserError(
                    f"the states of layer {key} hold NaN or infinity, so no probe fits them"
                )
        return {key: (first[key], second[key]) for key in first}

    def _read_activations(self, contexts: ContextSet) -> dict[Hashable, Tensor]:
        if self.at is None:
            return dict(enumerate(compute_states(self.model, contexts, self.edit, self.hooks)))
        activations = read_activations(self.model, contexts, self.at, self.edit, self.hooks)
        length = contexts.prompt_length
        for name, value in activations.items():
            if name.endswith("hook_pattern"):
                activations[name] = value = value.transpose(1, 2)
            if value.ndim < 3 or value.shape[1] != length:
                raise UserError(f"{name} gives {tuple(value.shape)}, not (n, {length}, …)")
        return {name: value.flatten(2) for name, value in activations.items()}


def probe_positions(features: Features, fitted_targets: Tensor, targets: Tensor) -> ProbeTable:
    """Fit a probe at each layer and position, and return its scores.

    Targets are (n, time) class indices, which give an `accuracy`; or (n, time, outputs) floats,
    which give `r2` and `mse`.
    """
    fitted_targets, targets = fitted_targets.transpose(0, 1), targets.transpose(0, 1)
    rows, directions = [], {}
    class_count = 1 + int(max(fitted_targets.max(), targets.max()))
    with Runtime(threads=torch.get_num_threads()).apply_torch_settings(training=False):
        for layer, start in itertools.product(features, range(0, len(targets), POSITIONS_PER_FIT)):
            chunk = slice(start, start + POSITIONS_PER_FIT)
            fitted, scored = (x[:, chunk].transpose(0, 1) for x in features[layer])
            if targets.is_floating_point():
                predicted, weights = fit_affine_map(fitted, scored, fitted_targets[chunk])
                scores = compute_regression_scores(predicted, targets[chunk])
            else:
                logits, weights = _fit_logistic_regression(
                    fitted, scored, fitted_targets[chunk], class_count
                )
                scores = {"accuracy": compute_accuracy(logits, targets[chunk])}
            for index, direction in enumerate(weights):
                row = {"layer": layer, "position": start + index}
                rows.append(row | {name: float(x[index]) for name, x in scores.items()})
                directions[layer, start + index] = direction.T.float()
    return create_probe_table(rows, directions)


def create_probe_table(rows: list[dict[str, Any]], directions: dict[Any, Tensor]) -> ProbeTable:
    """Return a table of `rows` that has `directions`."""
    table = ProbeTable(rows)
    table.directions = directions
    return table


def parse_targets(raw_targets: Any, count: int, length: int) -> Tensor:
    """Return a user's targets for `count` contexts, in the form that `probe_positions` takes."""
    array = np.asarray(raw_targets.detach().cpu() if torch.is_tensor(raw_targets) else raw_targets)
    if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
        raise UserError("target should hold integer classes or finite floats")
    is_float, shape = array.dtype.kind == "f", array.shape
    targets = torch.from_numpy(array.astype(np.float64 if is_float else np.int64))
    if shape[1:2] != (length,) and 1 <= len(shape) <= 2:  # one value or vector for each context
        targets = targets[:, None].expand(-1, length, *shape[1:])
    if is_float and targets.ndim == 2:
        targets = targets[..., None]
    if targets.shape[:2] != (count, length) or targets.ndim != 2 + is_float:
        raise UserError(
            f"target has the shape {shape}; it should be ({count},) or ({count}, {length}), and "
            "floats may have one more dimension"
        )
    if not is_float and not 0 <= targets.min() <= targets.max() < MAX_CLASS_COUNT:
        raise UserError(
            f"target has integers from {int(targets.min())} to {int(targets.max())}; classes go "
            f"from 0 to {MAX_CLASS_COUNT - 1}, so give floats for a regression"
        )
    return targets


def fit_affine_map(fitted: Tensor, scored: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit (…, n, width) `fitted` to (…, n, outputs) `targets`, by least squares.

    Return the predictions for `scored`, and the (…, width, outputs) weights.
    """
    mean, target_mean = fitted.double().mean(-2, keepdim=True), targets.mean(-2, keepdim=True)
    centered = fitted - mean
    inverse = torch.linalg.pinv(centered.mT @ centered, rtol=MIN_VARIANCE_RATIO, hermitian=True)
    weights = inverse @ (centered.mT @ (targets - target_mean))
    return (scored - mean) @ weights + target_mean, weights


def compute_regression_scores(predicted: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return `r2` and `mse` for (…, n, outputs) values. Constant targets have an `r2` of NaN."""
    error = (predicted - targets).square().mean((-2, -1))
    variance = targets.var(-2, correction=0).mean(-1)
    is_constant = (targets == targets[..., :1, :]).all(-1).all(-1)
    return {"r2": (1 - error / variance).where(~is_constant, torch.nan), "mse": error}


def compute_accuracy(scores: Tensor, labels: Tensor) -> Tensor:  # (time, n, classes), (time, n)
    """Return the accuracy at each position. Classes that tie for the top split the credit."""
    is_top = (scores >= scores.amax(-1, keepdim=True) - 1e-9).double()
    return (is_top.gather(2, labels[..., None])[..., 0] / is_top.sum(-1)).mean(1)


def _fit_logistic_regression(
    fitted: Tensor, scored: Tensor, labels: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Fit one regression for each position to the (time, n, width) states `fitted`.

    Return its logits for `scored`, and its (time, width, classes) weights. The states are whitened,
    so that a few iterations are enough.
    """
    fitted, scored = fitted.float(), scored.float()
    mean = fitted.mean(1, keepdim=True)
    variances, axes = torch.linalg.eigh((fitted - mean).mT @ (fitted - mean) / fitted.shape[1])
    ridge = RIDGE * variances.mean(-1, keepdim=True) + 1e-9
    whitening = axes / (variances + ridge).sqrt()[:, None]
    fitted, scored = (F.pad((x - mean) @ whitening, (0, 1), value=1) for x in (fitted, scored))
    labels = labels.contiguous()
    weights = torch.zeros(len(fitted), fitted.shape[-1], class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(weights.mT @ fitted.mT, labels)  # vectorised along the contexts
        value = len(fitted) * value + RIDGE * weights.square().sum()
        value.backward()
        return value

    optimizer.step(compute_loss)
    solution = weights.detach()
    # Adding one vector to every class changes nothing, so only their differences are directions.
    centered = solution[:, :-1] - solution[:, :-1].mean(-1, keepdim=True)
    return scored @ solution, whitening @ centered
