"""Which arm a report calls the best, and what a sweep varies."""

import pytest

import colorscout as cs
from colorscout.report.color.summary import format_color_headline
from colorscout.report.data import load_report_data
from helpers.components import EAGER, create_spec

pytestmark = pytest.mark.usefixtures("working_directory")


def diverge_in_some_seeds(x):
    return x.states[1].sum() * (float("nan") if x.random[0, 0] < 0.1 else 0.0)


def test_arm_with_diverged_seeds_is_not_the_best(cli):
    risky = {"lr": 0.03, "losses": {"risk": diverge_in_some_seeds}}
    runs = [cs.ScoutRun("safe", create_spec(lr=1e-4))]
    runs += [cs.ScoutRun("risky", create_spec(seed=seed, **risky)) for seed in range(4)]
    cs.run(scout := cs.Scout("s", runs), **EAGER)
    failed_count = [row["state"] for row in cs.plan(scout)].count("failed")
    safe, risky = cs.results(scout, by="arm", draw="validation")
    assert risky["kl"] < safe["kl"] and (risky["failed"], safe["failed"]) == (failed_count, 0)
    sentence = format_color_headline(load_report_data(scout, "runs")[0])
    assert sentence.startswith("The best arm is safe")
    assert sentence.endswith(f"risky failed in {failed_count} of 4 seeds.")
    assert f"({failed_count} more failed)" in cli("results", "s", "--by", "arm").stdout


def test_no_arm_is_the_best_across_tasks_unless_an_evaluation_gives_them_one():
    runs = [cs.ScoutRun(f"k{k}", create_spec(task={"examples": k})) for k in (1, 3)]
    cs.run(scout := cs.Scout("s", runs, evaluations={"k2": {"task": {"examples": 2}}}), **EAGER)
    assert "2 different tasks, so none is the best" in format_color_headline(
        load_report_data(scout, "runs")[0]
    )
    assert format_color_headline(load_report_data(scout, "runs", on="k2")[0]).startswith(
        "The best arm"
    )


@pytest.mark.parametrize(
    "sweep",
    [
        "name = '{losses.a.weight}'\nlosses.a.use = 'torch:sum'\nsweep.losses.a.weight = [0, 1]",
        "name = '{loss}'\nsweep.loss = ['answers', 'all']",
        "name = '{rows}'\nsweep.rows = ['lines', 'crops']",
    ],
)
def test_sweep_does_not_also_switch_bare_until(scout_file, sweep):
    runs = cs.load_scout(scout_file(f"[[arms]]\n{sweep}")).runs
    assert [run.spec.bare_until for run in runs] == [None, None]
