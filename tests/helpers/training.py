"""Training a spec directly, without a store."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from colorscout.model.runtime import Runtime
from colorscout.training.loop import create_backend, train_until
from colorscout.training.trainer import Trainer

PLAIN = Runtime("cpu", "float32", threads=2, compiled=False)


TUNED = replace(PLAIN, compiled=True)


RECIPES = pytest.mark.parametrize("recipe", ["fast", "reference"])


def train_spec(spec, runtime, steps=None, start=None):
    """Return a trainer that has trained from `start` to step `steps`, with no fallback."""
    with runtime.apply_torch_settings():
        backend = create_backend(spec, runtime)
        assert backend.runtime == runtime, backend.fallbacks
        assert backend.is_captured == (runtime.device == "cuda"), backend.fallbacks
        train_until(backend, start or backend.trainer.initial_state, steps or spec.steps)
    return backend.trainer


def assert_same_training(spec, step, plain, tolerance):
    """The losses agree, and so does each matrix, relative to how far it moved."""
    torch.testing.assert_close(step.losses.cpu(), plain.losses, rtol=tolerance / 10, atol=0)
    first, got = Trainer(spec, PLAIN).initial_state.weights, step.state_dict().weights
    for name, weight in plain.state_dict().weights.items():
        if weight.ndim == 2:
            assert (got[name] - weight).norm() < tolerance * (weight - first[name]).norm(), name


class OperationTrace(TorchDispatchMode):
    """Each operation, with its tensors' shapes and its other arguments' values."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        self.devices |= {leaf.device.type for leaf in leaves if torch.is_tensor(leaf) and leaf.ndim}
        self.calls.append((function, repr([getattr(leaf, "shape", leaf) for leaf in leaves])))
        return function(*args, **(kwargs or {}))
