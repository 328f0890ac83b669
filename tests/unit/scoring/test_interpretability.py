"""Patching, head ablation, probes and subspaces, against slow versions of each."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import colorscout as cs
from colorscout import UserError
from colorscout.model.kernels import tuned
from colorscout.tasks.color import removal
from helpers.paths import ROOT

COLORS = cs.held_out(cs.TaskSpec(examples=1), 3)
URNS = cs.held_out({"use": "urn", "symbols": 4, "length": 6}, 20)


class Subclass(cs.NGPT):
    """Takes the plain forward pass."""


def create_model(contexts, model_type=cs.NGPT):
    torch.manual_seed(0)
    return model_type(contexts.vocabulary, width=16, depth=2, heads=2).eval()


@pytest.fixture(scope="module")
def published():
    return cs.load_model("passline/passline-s0", ROOT / "results")


@pytest.mark.parametrize(
    ("contexts", "model_type", "at"),
    [
        (COLORS, cs.NGPT, ["hook_embed", "blocks.*.hook_resid_post"]),
        (COLORS, cs.NGPT, ["blocks.*.attn.hook_z", "blocks.1.attn.hook_pattern"]),
        (COLORS, Subclass, ["blocks.0.hook_resid_post"]),
        (URNS, cs.NGPT, ["hook_embed", "blocks.1.hook_resid_*", "blocks.0.mlp"]),
    ],
)
def test_patching_table_matches_patching_by_hand(contexts, model_type, at):
    model, source = create_model(contexts, model_type), cs.draw_counterfactuals(contexts)
    table = cs.patch_activations(model, contexts, at=at)
    saved = cs.get_activations(model, source, at)
    clean, target = cs.predict(model, contexts), cs.predict(model, source)
    assert len(table) == len(saved) * cs.prompts(contexts).shape[1]
    for row in table.itertuples():

        def patch_position(value, x, row=row):
            dim = 2 if "pattern" in row.name else 1
            value.select(dim, row.position).copy_(saved[row.name].select(dim, row.position))
            return value

        answers = cs.predict(model, contexts, hooks={row.name: patch_position})
        scores = cs.score_each(contexts, answers)
        for measure in {"eem", "loss", "kl"} & {*table}:
            assert getattr(row, measure) == pytest.approx(scores[measure].mean(), abs=1e-4)
        effect = 1 - (answers - target).abs().sum() / (clean - target).abs().sum()
        assert row.effect == pytest.approx(float(effect), abs=1e-4)
    assert table["effect"].abs().max() > 0.05


def test_patching_does_not_recompute_lower_layers(monkeypatch):
    model, blocks = create_model(COLORS), []
    run_attention = tuned._run_attention
    monkeypatch.setattr(
        tuned, "_run_attention", lambda *a: blocks.append(a[0]) or run_attention(*a)
    )
    table = cs.patch_activations(model, COLORS, at="blocks.0.hook_resid_post")
    patch_count = (table["effect"] != 0).sum()
    assert patch_count == 6  # the positions from the first answer on
    assert blocks.count(model.blocks[1].attn) == blocks.count(model.blocks[0].attn) + patch_count


def test_counterfactual_keeps_the_operands_and_changes_the_op():
    task = cs.TaskSpec(ops=["screen", "difference", "lighten"], replacement=0, uniform_noise=0)
    source = cs.draw_counterfactuals(contexts := cs.held_out(task, 40))
    assert torch.equal(source.a, contexts.a) and torch.equal(source.b, contexts.b)
    assert (source.op != contexts.op).all() and {*source.op.tolist()} == {*task.op_indices}
    true_column = torch.searchsorted(torch.tensor(task.op_indices), source.op)
    assert (cs.posterior(task, source)[torch.arange(120), true_column] > 0).all()
    with pytest.raises(UserError, match="it should pair with the 120"):
        cs.patch_activations(create_model(contexts), contexts, source[:5])


@pytest.mark.parametrize("contexts", [COLORS, URNS])
def test_head_ablation_equals_zeroing_output_columns(contexts):
    table = cs.ablate_heads(model := create_model(contexts), contexts)
    assert table[["layer", "head"]].to_numpy().tolist() == [[1, 0], [1, 1], [2, 0], [2, 1]]
    clean_kl = cs.score(contexts, cs.predict(model, contexts))["kl"]
    for row in table.itertuples():
        edited = copy.deepcopy(model)
        edited.blocks[row.layer - 1].attn.out.weight.data[:, 8 * row.head : 8 * row.head + 8] = 0
        kl = cs.score(contexts, cs.predict(edited, contexts))["kl"]
        assert [row.kl, row.kl_change] == pytest.approx([kl, kl - clean_kl], abs=1e-4)


def test_mean_ablation_of_identical_contexts_changes_nothing():
    contexts, model = COLORS[torch.zeros(3, dtype=torch.int64)], create_model(COLORS)
    assert cs.ablate_heads(model, contexts, "mean")["kl_change"].abs().max() < 1e-5
    assert cs.ablate_heads(model, contexts)["kl_change"].abs().min() > 1e-3


def test_array_probe_recovers_a_planted_direction():
    contexts = cs.held_out(cs.TaskSpec(examples=1), 30)
    states = cs.states(model := create_model(contexts), contexts)[1]
    direction = torch.arange(16.0) - 5
    table = cs.probe(model, contexts, target=(states[:, 4] @ direction + 2).numpy())
    r2 = table.set_index(["layer", "position"])["r2"]
    assert r2[1, 4] > 0.9999 and r2[1, 0] < 0.2
    torch.testing.assert_close(table.directions[1, 4], direction[None], atol=0.01, rtol=0)

    table = cs.probe(model, contexts, target=states @ direction > 0, at="blocks.0.hook_resid_post")
    assert table.query("position == 4")["accuracy"].item() > 0.9
    classes = table.directions["blocks.0.hook_resid_post", 4]
    assert F.cosine_similarity(classes[1] - classes[0], direction, dim=0) > 0.9
    assert type(pd.concat([table, table])) is pd.DataFrame


def test_array_probe_is_scored_on_other_contexts():
    noise = np.random.default_rng(0).normal(size=(len(COLORS), 2))
    assert cs.probe(create_model(COLORS), COLORS, target=noise)["r2"].max() < 0.2


def test_posterior_probe_of_a_published_model(published):
    table = cs.probe(published, cs.held_out(cs.TaskSpec(), 30), per_op=100, target="posterior")
    r2 = table.set_index(["layer", "position"])["r2"]
    assert np.isnan(r2[3, 3]) and r2[2, 21] < 0.1 and r2[3, 21] > 0.5
    assert table.directions[3, 21].shape == (11, 64)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("belief", "'op' or 'posterior'"),
        (np.zeros(5), r"it should be \(33,\) or \(33, 10\)"),
        (np.full(33, np.nan), "finite floats"),
        (np.full(33, -1), "give floats for a regression"),
    ],
)
def test_bad_probe_target_is_refused(target, message):
    with pytest.raises(UserError, match=message):
        cs.probe(create_model(COLORS), COLORS, target=target)


def test_subspace_is_projected_out_whatever_rows_span_it():
    rows = torch.zeros(3, 16)
    rows[:, :2] = torch.tensor([[1.0, 1], [2, -1], [3, 0]])  # of rank 2
    model = create_model(COLORS)
    expected = cs.states(model, COLORS)[1].index_fill(2, torch.arange(2), 0)
    actual = cs.states(model, COLORS, cs.project_out(rows, layers=1))[1]
    torch.testing.assert_close(actual, F.normalize(expected, dim=-1))


def test_removal_on_parts_of_the_contexts_agrees_with_all_of_them(monkeypatch):
    contexts = cs.held_out(cs.TaskSpec(ops=["mix", "difference"], examples=1), 120)
    contexts, model = contexts[contexts.op.argsort()], create_model(contexts)
    edits = {None: None} | {axis: cs.project_out(axis) for axis in range(1, 16)}
    eems = cs.score_edits(model, contexts, edits)["eem"].to_numpy().reshape(16, 2)
    expected = np.median(eems[0] - eems[1:], axis=0)
    assert removal._compute_typical_drops(model, contexts, 0)[-1] == pytest.approx(expected)
    monkeypatch.setattr(removal, "MIN_PART_SIZE_PER_OP", 40)
    errors = np.abs(removal._compute_typical_drops(model, contexts, 0)[-1] - expected)
    assert errors.min() > 0 and (errors < (eems[0] - eems[1:]).std(0)).all()


def test_removal_of_given_answers(published):
    contexts = cs.held_out(cs.TaskSpec(), 20)
    answers = cs.predict(published, contexts)
    is_op = contexts.op == cs.OPS.index("difference")
    eem = cs.score(contexts, answers)["by_op"]["difference"]["eem"]
    result = cs.removal(
        published, contexts, "difference", answers=answers.where(~is_op[:, None], answers / 2)
    )
    assert result["removal"] == pytest.approx(eem / 2 / (eem - result["null_eem"]))
    assert result["spill"] == 0
