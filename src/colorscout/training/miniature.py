"""Miniatures of a run: the same weights and batches, with every schedule compressed in time."""

import math

import numpy as np
import torch
from torch import nn

from colorscout.config.run import RunSpec
from colorscout.model.runtime import Runtime
from colorscout.model.weights import Weights
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.loop import DivergenceError, MetricsLogger, create_backend, train_until
from colorscout.training.trainer import State

MIN_WARMUP_FRACTION = 0.025  # compression could otherwise shorten the warm-up to nothing


class MiniatureRuns:
    """Trains on whole lines only, so that there is one shape of step to compile."""

    def __init__(self, spec: RunSpec, weights: Weights, max_steps: int, runtime: Runtime) -> None:
        self._rates = {
            name: table[spec.first_step :] for name, table in spec.build_schedule_tables().items()
        }
        self._spec = spec.copy_unvalidated(steps=max_steps, warmup=None, bare_until=None)
        self._start, self._runtime = State(0, weights), runtime
        self._backend: EagerBackend | None = None

    def train_model(self, steps: int, peak_rate: float) -> tuple[float, nn.Module | None]:
        """Train `steps` steps at `peak_rate`. Return the last quarter's mean loss, and the model.

        If it diverges, they are infinity and None.
        """
        # A checkpoint cannot reset such components, so each miniature needs a new copy.
        if not self._backend or self._spec.restart_reason:
            self._backend = create_backend(self._spec, self._runtime)
            self._logger = MetricsLogger(self._backend.trainer)
        for name, table in self._rates.items():
            compressed = table[np.linspace(0, len(table) - 1, steps).round().astype(int)]
            if name == "lr":
                warmup = np.arange(1, steps + 1) / (MIN_WARMUP_FRACTION * steps)
                compressed = peak_rate * np.minimum(compressed / (table.max() or 1), warmup)
            self._backend.trainer.schedule[name][:steps] = torch.from_numpy(compressed)
        try:
            state, losses = train_until(self._backend, self._start, steps)
        except DivergenceError:
            return math.inf, None
        task_losses = losses[:2][-1]  # without any other loss
        return float(task_losses[-max(1, steps // 4) :].mean()), self._logger.load_model(state)
