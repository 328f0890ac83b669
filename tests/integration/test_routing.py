"""The losses and the hooks of the scout `routing`, against slow versions of their definitions."""

import math
import runpy
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F

import colorscout as cs
from colorscout.training.trainer import Trainer
from helpers.paths import ROOT
from helpers.training import PLAIN

DIFFERENCE = cs.OPS.index("difference")


def compute_soft_minimum(values, tau):
    return -tau * math.log(sum(math.exp(-value / tau) for value in values) / len(values))


def test_pull_on_crops_matches_its_definition():
    trainer = create_routing_trainer("anchor")
    batch, generator = trainer.batches.get_batch(3), torch.Generator().manual_seed(0)
    states = F.normalize(torch.randn(5, 64, 96, 4, generator=generator), dim=-1)
    lines = defaultdict(list)  # the positions of each labelled line, by its row and its start
    is_pulled = (batch.metadata.op == DIFFERENCE) & (batch.metadata.random < 0.5)
    for row, time in is_pulled.nonzero().tolist():
        lines[row, time - int(batch.metadata.position[row, time])].append(time)
    terms = [
        compute_soft_minimum(
            [compute_soft_minimum(1 - states[layer, row, times, 0], 0.3) for layer in (1, 2, 3)],
            0.1,
        )
        for (row, _), times in lines.items()
        if len(times) == 24
    ]
    assert 0 < len(terms) < len(lines)
    compute_pull = runpy.run_path(ROOT / "experiments" / "line_anchor.py")["compute_pull"]
    x = trainer.objective.create_loss_input(batch, [torch.zeros(1), *states])
    assert float(compute_pull(x, "difference", 0.5, 0.3)) == pytest.approx(
        sum(terms) / len(lines), rel=1e-5
    )
    assert compute_pull(x, "difference", 0.0) == 0


def test_anchor_schedule_has_the_published_values():
    (run,) = cs.load_scout("routing").only("anchor-s0").runs
    tables = run.spec.build_schedule_tables()
    assert (tables["lr"] == cs.RunSpec(recipe="reference").build_schedule_tables()["lr"]).all()
    assert tables["pull.weight"][[0, 5280, 10_560, -1]] == pytest.approx([0, 0.05, 0.1, 0.1])
    assert tables["pull.tau"][[0, 5280, 10_560]] == pytest.approx([1, 0.1**0.5, 0.1])
    assert tables["anti.progress"][[0, 47_520, 95_040]] == pytest.approx([0, 0.5, 1])


def compute_gradients(trainer, rows):
    batch = trainer.batches.get_batch(0)
    batch = batch._replace(loss_mask=batch.loss_mask & rows(batch.metadata)[:, :1])
    trainer.compute_gradients(batch, trainer.batches.selections[False])
    return {name: weight.grad for name, weight in trainer.model.named_parameters()}


def create_routing_trainer(arm):
    (run,) = cs.load_scout("routing", {"batch": 64}).only(f"{arm}-s0").runs
    return Trainer(run.spec, PLAIN)


def is_labelled(metadata):
    return (metadata.op == DIFFERENCE) & (metadata.fixed_random < 0.5)


def test_sgtm_example_routes_gradients_to_the_reserved_weights():
    trainer, control = create_routing_trainer("sgtm"), create_routing_trainer("control")
    control.batches = trainer.batches
    actual, expected = (compute_gradients(side, is_labelled) for side in (trainer, control))
    for name, gradient in expected.items():
        if gradient.ndim == 2:
            mask = torch.zeros_like(gradient)
            count = 8 if "attn" in name else 16 if "mlp" in name else 0
            (mask.T if name.endswith(("attn.out.weight", "down.weight")) else mask)[:count] = 1
            torch.testing.assert_close(actual[name], gradient * mask, atol=1e-5, rtol=1e-3)

    retained = compute_gradients(trainer, lambda m: (m.op != DIFFERENCE) & (m.fixed_random < 0.1))
    gradient = retained["blocks.1.mlp.up.weight"]
    assert not gradient[:16].any() and gradient[16:].any(dim=1).all()


def test_backprop_mask_example_passes_only_the_first_axis():
    trainer, gradients = create_routing_trainer("backprop-mask"), []
    trainer.model.blocks[1].hook_resid_post.register_forward_pre_hook(
        lambda module, inputs: inputs[0].register_hook(gradients.append) and None
    )
    compute_gradients(trainer, lambda metadata: metadata.op >= 0)
    labels = is_labelled(trainer.batches.get_batch(0).metadata)[:, 0]
    assert gradients[0][labels, :, 0].any() and not gradients[0][labels, :, 1:].any()
    assert gradients[0][~labels, 0].all()
