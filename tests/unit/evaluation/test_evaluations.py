"""Questions for a trained model: other conditions, hidden states, edits and probes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import colorscout as cs
from colorscout import UserError
from colorscout.scoring import predictors
from colorscout.tasks.color.batches import ColorBatches
from helpers.paths import ROOT
from helpers.specs import IN_PROCESS, RUN_OPTIONS

TASK = cs.TaskSpec()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return cs.NGPT(width=16, depth=2, heads=2).eval()


@pytest.fixture(scope="module")
def published():
    return cs.load_model("passline/passline-s0", ROOT / "results")


@torch.no_grad()
def read_states_with_hooks(model, contexts, change):
    """The answers under an edit, by torch's ordinary forward hooks."""
    layers = enumerate([model.embedding, *model.blocks])
    hooks = [m.register_forward_hook(lambda *call, n=n: change(n, call[2])) for n, m in layers]
    logits = model(cs.prompts(contexts))[:, -1]
    for hook in hooks:
        hook.remove()
    return logits.double().softmax(-1)[:, :216]


def test_role_positions():
    assert cs.positions(TASK, "query.equals") == [21]
    assert cs.positions(TASK, "example.answer") == [4, 10, 16]
    assert cs.positions(cs.TaskSpec(examples=1), "b") == [2, 8]


def test_states_match_forward_hooks(model):
    contexts, seen = cs.held_out(TASK, 30), []
    read_states_with_hooks(model, contexts, lambda layer, h: seen.append(h))
    assert [h.shape for h in seen] == [(330, 22, 16)] * 3
    torch.testing.assert_close(cs.states(model, contexts), seen, atol=1e-5, rtol=0)


def test_predict_honours_a_hook(model):
    contexts = cs.held_out(TASK, 2)
    hook = model.blocks[1].mlp.register_forward_hook(lambda module, received, h: -h)
    actual = cs.predict(model, contexts)
    expected = read_states_with_hooks(model, contexts, lambda n, h: h)
    hook.remove()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert (actual - cs.predict(model, contexts)).abs().max() > 1e-3


def test_project_out_by_hand():
    h, contexts = torch.tensor([[[0.8, 0.6]]]), cs.held_out(TASK, 1)
    assert cs.project_out(0)(0, h, contexts).flatten().tolist() == pytest.approx([0, 1])
    half = cs.project_out([2.0, 0.0], dose=0.5)(0, h, contexts).flatten().tolist()
    assert half == pytest.approx([0.4 / 0.52**0.5, 0.6 / 0.52**0.5])


@pytest.mark.parametrize("where", [{}, {"layers": 2}, {"role": "query.equals"}, {"role": "a"}])
def test_project_out_answers_as_a_users_copy_of_it_would(model, where):
    contexts, edit = cs.held_out(TASK, 5), cs.project_out(3, **where)
    actual = cs.predict(model, contexts, edit)
    expected = cs.predict(model, contexts, lambda *received: edit(*received))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert not torch.equal(actual, cs.predict(model, contexts))


def test_project_out_at_some_layers_and_positions(model):
    def change_state(layer, h):
        if layer == 1:
            h[:, [4, 10, 16]] = F.normalize(h[:, [4, 10, 16]] * (torch.arange(16) != 3), dim=-1)

    contexts, edit = cs.held_out(TASK, 5), cs.project_out(3, layers=1, role="example.answer")
    actual = cs.predict(model, contexts, edit)
    torch.testing.assert_close(
        actual, read_states_with_hooks(model, contexts, change_state), atol=1e-5, rtol=0
    )
    assert (actual - cs.predict(model, contexts)).abs().max() > 1e-4


def test_edit_is_given_its_own_contexts_in_every_chunk(model, monkeypatch):
    def edit_by_op(layer, h, contexts):
        assert h.shape == (len(contexts), 22, 16)
        return h * torch.where(contexts.op == 2, -1, 1)[:, None, None] if layer == 2 else h

    monkeypatch.setattr(predictors, "CHUNK_TOKEN_COUNT", 168)
    contexts = cs.held_out(TASK, 5)
    moved = (cs.predict(model, contexts, edit_by_op) - cs.predict(model, contexts)).abs().amax(
        1
    ) > 1e-4
    assert torch.equal(moved, contexts.op == 2)


def test_removal_agrees_with_reference(model):
    task = cs.TaskSpec(ops=["mix", "lighten", "difference"])
    contexts = cs.held_out(task, 12)
    is_op = [contexts.op == cs.OPS.index(op) for op in task.ops]

    def compute_eem(answers):
        return np.array([scores["eem"] for scores in cs.score(contexts, answers)["by_op"].values()])

    def predict_edited(axis, dose):
        return cs.predict(model, contexts, cs.project_out(axis, dose))

    clean = cs.predict(model, contexts)
    falls = np.array(
        [
            [
                compute_eem(clean) - compute_eem(predict_edited(a, dose))
                for dose in (0.25, 0.5, 0.75, 1)
            ]
            for a in range(16)
        ]
    )
    net, beliefs = falls[0] - np.median(falls[1:], axis=0), cs.posterior(task, contexts)
    alone = [cs.predictive(cs.TaskSpec(ops=[op], replacement=0), contexts) for op in task.ops[:2]]
    null = (beliefs[:, :1] * alone[0] + beliefs[:, 1:2] * alone[1]) / beliefs[:, :2].sum(1)[:, None]

    def compute_distance(p):
        return float(((p - null).abs().sum(1) + 1 - p.sum(1))[is_op[2]].mean())

    actual = cs.removal(model, contexts, "difference")
    assert actual["removal"] == pytest.approx(
        net[3, 2] / (compute_eem(clean) - compute_eem(null))[2], abs=1e-4
    )
    assert actual["spill"] == pytest.approx(net[:, :2].max(), abs=1e-6)
    assert actual["landing"] == pytest.approx(
        1 - compute_distance(predict_edited(0, 1)) / compute_distance(clean), abs=1e-4
    )


def test_probe_finds_the_op_only_once_an_answer_has_been_read(published):
    actual = cs.probe(published, cs.held_out(TASK, 60, "validation"), per_op=150)
    rows = actual.set_index(["layer", "position"])
    assert rows["bayes"][0, 3] == pytest.approx(1 / 11) and rows["bayes"][0, 21] > 0.6
    assert rows["accuracy"][:, 3].max() < 1 / 11 + 0.04  # which a probe scored on its own draw tops
    assert 0.5 < rows["accuracy"][:, 21].max() < rows["bayes"][0, 21] + 0.03


def test_arms_trained_under_different_noise_are_compared_under_one(scout_file, cli):
    arms = "[[arms]]\nname = 'rho{task.replacement}'\nsweep.task.replacement = [0.0, 0.5]\n"
    scout = scout_file(f"seeds = [0, 1]\n{arms}[evaluations.center]\ntask.replacement = 0.3")
    cli("run", scout, *RUN_OPTIONS)
    assert "--on" in cli("compare", "rho0.0", "rho0.5", code=2).stderr
    contexts = cs.held_out(TASK, 4, "validation")
    kl = [
        cs.score(contexts, cs.predict(cs.load_model(row["label"]), contexts))["kl"]
        for row in cs.results(scout)
    ]
    view = ("--on", "center", "--draw", "validation", "--json")
    assert [row["kl"] for row in cli("results", scout, *view)] == pytest.approx(kl)
    difference = cli("compare", "rho0.0", "rho0.5", *view)["kl"]["difference"]
    assert difference == pytest.approx((kl[2] + kl[3] - kl[0] - kl[1]) / 2)
    once = cli("score", "rho0.0-s0", "--set", "task.replacement=0.3", *view[2:])
    assert once["kl"] == pytest.approx(kl[0])


def test_custom_edit_on_a_snapshot_and_after_its_code_changes(scout_file, tmp_path):
    scout = scout_file("[evaluations.e]\nstep = 6\nedit = { use = 'e.py:roll', by = 2 }")
    contexts = cs.held_out(TASK, 4)
    for sign in (1, -1):
        code = f"def roll(layer, h, contexts, by):\n    return h.roll({sign} * by, -1)"
        (tmp_path / "e.py").write_text(code)
        cs.run(scout, tmp_path, **IN_PROCESS)
        snapshot = cs.load_model("tiny-s0", tmp_path, step=6)
        answers = read_states_with_hooks(
            snapshot, contexts, lambda layer, h, by=2 * sign: h.roll(by, -1)
        )
        expected = cs.score(contexts, answers)["kl"]
        assert cs.results(scout, tmp_path, on="e")[0]["kl"] == pytest.approx(expected, abs=1e-4)


def test_training_may_mix_several_k():
    spec = cs.RunSpec(batch=6, train_examples=[1, 3, 5], bare_until=False)
    batch = ColorBatches(spec, "cpu").draw_batch(torch.tensor(0))
    assert batch.loss_mask.sum(1).tolist() == [2, 2, 4, 4, 6, 6]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (cs.project_out(16), "no axis 16"),
        (cs.project_out(0, layers=3), "no layer 3"),
        (cs.project_out([1.0, 2.0]), "2 numbers, not 16"),
        (lambda layer, h, contexts: None, "gave None at layer 0"),
    ],
)
def test_edit_that_does_not_fit_is_refused(model, edit, message):
    with pytest.raises(UserError, match=message):
        cs.predict(model, cs.held_out(TASK, 1), edit)


def test_edit_is_told_which_rows_each_chunk_holds(model):
    contexts = cs.held_out(TASK, 60)[330:]
    saved = cs.states(model, contexts)[1]

    def patch_states(layer, h, chunk):
        chunk.a.zero_()  # which must not reach the contexts that are scored
        return {0: torch.ones_like(h), 1: saved[chunk.indices]}.get(layer, h)

    torch.testing.assert_close(
        cs.predict(model, contexts, patch_states), cs.predict(model, contexts)
    )
    table = cs.score_edits(model, contexts, {"patched": patch_states, "clean": None})
    patched, clean = (table[table["edit"] == name]["kl"].tolist() for name in ("patched", "clean"))
    assert patched == pytest.approx(clean) and contexts.a.any()
    with pytest.raises(UserError, match="holds the contexts 0 to 255"):
        cs.predict(model, contexts, lambda layer, h, chunk: saved)


class Unnormalized(torch.nn.Embedding):
    def forward(self, tokens, hidden=False, edit=None):
        states = [(edit or (lambda layer, h: h))(0, super().forward(tokens))]
        return (states[0], states) if hidden else states[0]


def test_project_out_keeps_the_norms_of_any_model_and_checks_its_layers():
    model, contexts = Unnormalized(256, 256), cs.held_out(TASK, 1)
    (clean,), (edited,) = (cs.states(model, contexts, edit) for edit in (None, cs.project_out(0)))
    torch.testing.assert_close(edited.norm(dim=-1), clean.norm(dim=-1))
    assert not edited[..., 0].any()
    torch.testing.assert_close(cs.states(model, contexts, cs.project_out(0, dose=0)), [clean])
    with pytest.raises(UserError, match="no layer 9; the last is 0"):
        cs.predict(model, contexts, cs.project_out(0, layers=[9]))


def test_probe_refuses_states_that_are_not_finite(model):
    with pytest.raises(UserError, match="layer 2 hold NaN"):
        cs.probe(model, cs.held_out(TASK, 1), lambda n, h, _: h / 0 if n == 2 else h, per_op=2)
