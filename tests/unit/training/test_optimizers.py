import copy

import pytest
import torch

from colorscout.model.ngpt import normalize_weights
from colorscout.model.runtime import Runtime
from colorscout.training.trainer import Trainer
from colorscout.training.updates import compute_polar_factor
from helpers.specs import create_tiny_spec


def create_model_and_optimizer(spec):
    step = Trainer(spec, Runtime())
    return step.model, step.optimizer


@pytest.mark.parametrize("muon_ratio", [None, 2.5])
def test_updates_agree_with_torchs_optimizers(muon_ratio):
    spec = (
        create_tiny_spec(optimizer="muon", muon_ratio=muon_ratio)
        if muon_ratio
        else create_tiny_spec(optimizer="adam")
    )
    model, ours = create_model_and_optimizer(spec)
    start, twin = copy.deepcopy(model), copy.deepcopy(model)
    matrices = [w for w in twin.blocks.parameters() if w.ndim == 2 and muon_ratio]
    rest = [w for w in twin.parameters() if not any(w is matrix for matrix in matrices)]
    theirs = {torch.optim.Adam(rest, betas=(0.9, 0.95)): 1}
    if muon_ratio:
        theirs[torch.optim.Muon(matrices, weight_decay=0)] = muon_ratio

    generator = torch.Generator().manual_seed(0)
    for step, lr in enumerate([0.01, 0.03, 0.002, 0.02]):
        for weight in twin.parameters():
            weight.grad = torch.randn(weight.shape, generator=generator) * (step + 1)
        halves = [
            {
                custom: w.grad / 2
                for custom, w in zip(model.parameters(), twin.parameters(), strict=True)
            }
        ] * 2
        for stacks in ours.stacks[::2], ours.stacks[1::2]:  # as two threads would
            ours.apply_gradients(halves, torch.tensor(lr), torch.tensor(step), stacks)
        for optimizer, ratio in theirs.items():
            optimizer.param_groups[0]["lr"] = lr * ratio
            optimizer.step()
        normalize_weights(twin.param_groups())

    for weight, expected, first in zip(
        *(m.parameters() for m in (model, twin, start)), strict=True
    ):
        in_bf16 = any(expected is matrix for matrix in matrices)  # as torch's Muon always iterates
        assert (weight - expected).norm() < (0.04 if in_bf16 else 1e-4) * (expected - first).norm()


def test_mixed_muon_agrees_with_reference():
    model, ours = create_model_and_optimizer(create_tiny_spec(muon_ratio=2))
    twin = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(0)
    history = [
        {
            name: torch.randn(w.shape, generator=generator) + 1
            for name, w in model.named_parameters()
        }
        for _ in range(30)
    ]
    gains = {
        "blocks.0.attn.key.weight": 1,
        "blocks.1.mlp.up.weight": 2,
        "blocks.1.mlp.down.weight": 2,
    }
    for step, gradients in enumerate(history):
        by_weight = {weight: gradients[name] for name, weight in model.named_parameters()}
        ours.apply_gradients([by_weight], torch.tensor(0.01), torch.tensor(step))
        for name, gain in gains.items():
            quick, slow = (
                sum((1 - beta) * beta ** (step - n) * history[n][name] for n in range(step + 1))
                for beta in (0.85, 0.995)
            )
            mixed = 0.15 * gradients[name] + 0.85 * quick + 2 * slow
            twin.get_parameter(name).data -= 0.02 * gain * compute_polar_factor(mixed[None])[0]
            normalize_weights(twin.param_groups())
    for name in gains:
        torch.testing.assert_close(
            *(m.get_parameter(name) for m in (model, twin)), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("shape", [(3, 8, 32), (3, 32, 8)])
def test_orthogonalize_applies_the_quintic_to_each_singular_value(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    u, values, vt = torch.linalg.svd(x, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(compute_polar_factor(x), u * values[:, None] @ vt)
    assert not compute_polar_factor(torch.zeros(shape)).any()
