"""`task.prior`, in the sampler, in Bayes and in the ceiling."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import colorscout as cs
from colorscout.tasks.color.batches import ColorBatches
from helpers.components import create_spec, train_specs
from helpers.specs import RUN_OPTIONS

OPS = ["mix", "screen", "multiply"]
SKEWED = cs.TaskSpec(ops=OPS, prior=[1, 18, 1])


def test_every_spelling_gives_one_id():
    tasks = [
        {"ops": OPS, "prior": [1, 18, 1]},
        {"ops": OPS, "prior": {"Screen": 18}},
        {"ops": ["screen", "mix", "multiply"], "prior": [0.9, 0.05, 0.05]},
    ]
    assert len({cs.RunSpec(task=task).id for task in tasks}) == 1
    uniform = cs.RunSpec(task={"prior": [2] * 11})
    assert uniform.id == cs.RunSpec(op_weights=False).id != cs.RunSpec(task=tasks[0]).id


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ([1, 2], "2 weights"),
        ({"scren": 2}, "did you mean 'screen'"),
        ([1, 0, 1], "greater than 0"),
        (3, "table"),
    ],
)
def test_wrong_prior_is_refused(prior, message):
    with pytest.raises(ValueError, match=message):
        cs.TaskSpec(ops=OPS, prior=prior)


@given(st.lists(st.integers(1, 50), min_size=3, max_size=3), st.integers(1, 200))
def test_every_prefix_of_a_draw_follows_the_prior(weights, count):
    task = cs.TaskSpec(ops=OPS, prior=weights)
    ops = cs.draw_contexts(task, 200).op[:count]
    assert torch.equal(ops, cs.draw_contexts(task, count).op)
    expected = count * torch.tensor(weights) / sum(weights)
    assert (ops.bincount(minlength=3) - expected).abs().max() <= 1


def test_posterior_is_the_uniform_one_times_the_prior():
    contexts = cs.held_out(SKEWED, 20)
    weighted = cs.posterior(cs.TaskSpec(ops=OPS), contexts) * torch.tensor([1, 18, 1])
    torch.testing.assert_close(
        cs.posterior(SKEWED, contexts), weighted / weighted.sum(1, keepdim=True)
    )


def test_with_no_examples_the_ceiling_is_the_floor():
    bounds = cs.ceiling(cs.held_out(SKEWED.apply_changes({"examples": 0}), 100))
    assert bounds["ceiling"] == pytest.approx(bounds["floor"])
    assert [bounds["by_op"][op]["contexts"] for op in OPS] == [15, 270, 15]


def test_training_draws_ops_by_the_prior():
    spec = cs.RunSpec(task=SKEWED, batch=4000, losses={"unused": lambda x: 0})
    weights = torch.tensor(spec.build_schedule_tables()["op_weights"][0]).float()
    ops = (
        ColorBatches(spec, "cpu").draw_batch(torch.tensor(0), op_weights=weights).metadata.op[:, 0]
    )
    assert (ops == 1).float().mean() == pytest.approx(0.9, abs=0.025)  # five standard deviations


def test_sweep_of_priors_has_a_report_even_if_an_op_gets_no_context(scout_file, cli):
    sweep = "sweep.task.prior = [false, { screen = 500 }]\nname = '{task.prior}'"
    rows = cli("run", scout_file(f"[[arms]]\n{sweep}"), "--set", "steps=4", *RUN_OPTIONS, "--json")
    assert [row["settings"]["op_weights"] for row in rows] == [None, None]
    assert list(cs.Store().get_run(rows[1]["id"]).read_scores()["by_op"]) == ["screen"]


def test_prior_survives_a_store_a_file_and_the_command_line(cli):
    row = train_specs(create_spec(task=SKEWED))
    assert cs.Store().find("r0-s0").read_spec().task == SKEWED
    assert row["settings"]["task.prior"] == [1, 18, 1]
    cs.save_contexts(cs.held_out(SKEWED, 4), "contexts.npz")
    assert cli("score", "r0-s0", "--contexts", "contexts.npz", "--json")["kl"] == pytest.approx(
        row["kl"]
    )
    bounds = cli("ceiling", "--ops", ",".join(OPS), "--prior", "1,18,1", "--json")
    assert bounds["ceiling"] == cs.ceiling(cs.held_out(SKEWED))["ceiling"]
    assert "prior" in cs.figures("case", png=False).page.read_text()
    assert (
        cli("score", "r0-s0", "--set", "task.prior=false", "--json")["by_op"]["mix"]["contexts"]
        == 4
    )
