"""A linear probe from a model's hidden states to a sequence task's beliefs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from colorscout.errors import UserError
from colorscout.scoring.probes import (
    Features,
    ProbeTable,
    compute_regression_scores,
    create_probe_table,
    fit_affine_map,
)
from colorscout.tasks.sequence.contexts import Sequences
from colorscout.tasks.sequence.instance import TaskInstance

FITTED_TOKEN_COUNT = SCORED_TOKEN_COUNT = 40_000
MAX_PLOTTED_POINTS = 4000


class BeliefProbe(NamedTuple):
    scores: ProbeTable  # `layer`, `r2` and `mse`; the layer "all" is every layer concatenated
    beliefs: Tensor  # (points, states)
    predicted: Tensor  # (points, states), from the last layer

    def to_data(self) -> dict[str, Any]:
        """Return the `rows` of scores, and some points to plot: one for each distinct belief."""
        beliefs, predicted = (x.numpy().round(3) for x in (self.beliefs, self.predicted))
        indices = np.sort(np.unique(beliefs, axis=0, return_index=True)[1])[:MAX_PLOTTED_POINTS]
        points = {"beliefs": beliefs[indices].tolist(), "predicted": predicted[indices].tolist()}
        return {"rows": self.scores.to_dict("records"), **points}


def probe_beliefs(
    task: TaskInstance, features: Features, fitted: Sequences, scored: Sequences
) -> BeliefProbe:
    """Fit one affine map for each layer to all positions of `fitted`, and score it on `scored`.

    The state at each token of a prompt is paired with the belief after that token.
    """
    if scored.length < 2:
        raise UserError("a probe needs a task of length 2 or more")
    fitted_beliefs, beliefs = (
        torch.from_numpy(task.compute_beliefs(part.tokens.numpy()))[:, :-1].flatten(0, 1)
        for part in (fitted, scored)
    )
    layers = {key: [x[:, 1:].flatten(0, 1) for x in pair] for key, pair in features.items()}
    layers["all"] = [torch.cat(side, dim=1) for side in zip(*layers.values(), strict=True)]
    rows, directions, predicted = [], {}, {}
    for layer, (fitted_states, states) in layers.items():
        predicted[layer], weights = fit_affine_map(fitted_states, states, fitted_beliefs)
        scores = compute_regression_scores(predicted[layer], beliefs)
        rows.append({"layer": layer} | {name: float(value) for name, value in scores.items()})
        directions[layer] = weights.T.float()
    return BeliefProbe(create_probe_table(rows, directions), beliefs, predicted[list(features)[-1]])
