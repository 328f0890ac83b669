"""`criteria_met`, and the columns that criteria add to `results`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import colorscout as cs
from colorscout.config import criteria
from colorscout.formatting import format_measure
from colorscout.plain_data import is_number
from helpers.specs import create_tiny_spec


@pytest.fixture
def store(trained_smoke_store, tmp_path):
    return shutil.copytree(trained_smoke_store, tmp_path / "runs")


def create_scout(*criteria, **options):
    return replace(cs.load_scout("smoke"), criteria=criteria, **options)


def test_default_criterion_is_the_pass_line_and_other_tasks_have_none(store):
    assert [row["criteria_met"] for row in cs.results("smoke", store)] == [False] * 4
    scout = cs.Scout("urn", [cs.ScoutRun("a", create_tiny_spec(task={"use": "urn", "length": 4}))])
    (row,) = cs.run(scout, store, jobs=1)
    assert row["criteria_met"] is cs.results(scout, store, by="arm")[0]["criteria_met"] is None
    names = criteria.TRAINING_COLUMNS + criteria.KL_COLUMNS + criteria.SEQUENCE_COLUMNS
    assert {key for key, value in row.items() if is_number(value)} == set(names) - {"dollars"}
    assert all(is_number(cs.results("smoke", store)[0][key]) for key in criteria.COLOR_COLUMNS)


def test_run_meets_all_criteria_and_arm_meets_them_in_every_seed(store):
    kls = [row["kl"] for row in cs.results("smoke", store)]
    limit = min(kls[:2])
    scout = create_scout(f"kl <= {limit!r}", "model.width <= 32")
    expected = [kl <= limit for kl in kls]
    assert [row["criteria_met"] for row in cs.results(scout, store)] == expected
    assert cs.table(scout, store)["criteria_met"].tolist() == expected
    muon = cs.results(scout, store, by="arm")[0]
    assert (muon["criteria_met"], muon["seeds_met"]) == (False, 1)
    assert not any(
        row["criteria_met"] for row in cs.results(create_scout(f"kl < {min(kls)!r}"), store)
    )
    arms = cs.results(create_scout("eem < ceiling"), store, by="arm")
    assert [(row["criteria_met"], row["seeds_met"]) for row in arms] == [(True, 2)] * 2


def test_change_is_against_the_same_seed_of_the_baseline(store):
    rows = cs.results(
        create_scout("kl_change > -99", baseline="muon").only("adam", "muon-s0"), store
    )
    kls = [row["kl"] for row in cs.results("smoke", store)]
    assert [row["kl_change"] for row in rows] == [None, kls[2] - kls[0], kls[3] - kls[1]]
    assert [row["criteria_met"] for row in rows] == [None, True, True]


def test_glob_of_evaluations_gives_the_worst_of_them(store):
    evaluations = {f"k{k}": {"task": {"examples": k}, "contexts": 20} for k in (1, 2)}
    scout = create_scout("k?.kl < 99", "k*.ceiling > 0", evaluations=evaluations).only("muon-s0")
    (row,), (k1,), (k2,) = (cs.results(scout, store, on=on) for on in (None, "k1", "k2"))
    assert row["k?.kl"] == max(k1["kl"], k2["kl"])
    assert row["k*.ceiling"] == k1["ceiling"] < k2["ceiling"]


def test_command_shows_the_criteria_and_their_columns(cli, scout_file):
    path = scout_file("[report]\ncriteria = ['gap <= 1']")
    result = cli("run", path, "--no-png")
    (row,) = cli("results", path, "--json")
    assert row["criteria_met"] is True and "Criteria: gap ≤ 1" in result.stderr
    assert result.stdout.splitlines()[-1].split()[-4:-2] == [format_measure(row["gap"]), "yes"]


@pytest.mark.parametrize(
    ("value", "limit", "expected"),
    [
        (0.57, None, "0.570"),
        (0.030004, 0.03, "0.030004"),
        (2.44e-5, 1, "0.0000244"),
        (27e6, 1, "27,000,000"),
    ],
)
def test_measure_is_never_rounded_onto_its_limit(value, limit, expected):
    assert format_measure(value, limit) == expected


def test_trial_on_another_task_runs_and_has_no_verdict(cli, scout_file):
    path = scout_file("[report]\ncriteria = ['gap <= 1']")
    (row,) = cli("run", path, "--set", "task=mess3", "--no-png", "--json")
    assert row["criteria_met"] is None
    assert (
        "No finished run can be checked"
        in next(Path("runs/reports").glob("*/index.html")).read_text()
    )
