"""The fixture was written by commit 9e19588. It must never be changed."""

import json
import shutil
from pathlib import Path

import pytest

import colorscout as cs
from helpers.components import EAGER, write_file
from helpers.paths import TESTS

FIXTURE = TESTS / "store-format-2"
# Each run's id, and its KL when that commit trained it without a pause.
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
FINISHED = ["plain-s0", "loss-s0", "data-s0", "model-s0", "op-s0", "branch-s0"]


@pytest.fixture(autouse=True)
def copy_fixture(working_directory):
    shutil.copytree(FIXTURE, working_directory, dirs_exist_ok=True)


def get_outcomes(rows):
    return {
        row["label"]: {"id": row["id"], "kl": pytest.approx(row["kl"], rel=1e-4)} for row in rows
    }


def test_store_opens_whole(cli):
    assert get_outcomes(cs.results("old")) == {label: EXPECTED[label] for label in FINISHED}
    for label in FINISHED:
        reference = f"old.toml/{label}" if label == "model-s0" else f"old/{label}"
        recomputed = cli("score", reference, "--recompute", "--json")
        assert recomputed["kl"] == pytest.approx(EXPECTED[label]["kl"], rel=1e-4)
    assert cs.figures("old", png=False).missing == [
        f"{label} is not finished." for label in ("paused-s0", "paused-adamw-s0")
    ]
    for scout in ("edits", "edits.toml"):
        assert cs.results(scout, on="scaled")[0]["kl"] == pytest.approx(EXPECTED["scaled"]["kl"])
    assert cs.prune() == []


def test_only_the_run_whose_id_missed_an_input_is_trained_again():
    assert [row["steps_left"] for row in cs.plan("old.toml")] == [0, 0, 6, 0, 0, 0, 2, 2]
    events = []
    outcomes = get_outcomes(cs.run("old.toml", report=events.append, **EAGER))
    assert [event.step for event in events if event.kind == "started"] == [0, 4, 4]
    assert outcomes.pop("data-s0")["kl"] == EXPECTED["data-s0"]["kl"]
    assert outcomes == {label: EXPECTED[label] for label in outcomes} and len(outcomes) == 7
    assert [row["id"] for row in cs.prune()] == [EXPECTED["data-s0"]["id"]]

    write_file("helper.py", "POWER = 4")
    assert [row["label"] for row in cs.results("old.toml")] == [
        "plain-s0",
        "paused-s0",
        "paused-adamw-s0",
    ]


def test_new_branch_starts_from_an_old_state():
    arm = "[[arms]]\nname = 'later'\nround = 4\nsteps = 8\nlogit_scale = 3\nstart = 'plain-s0'"
    write_file("old.toml", Path("old.toml").read_text() + arm)
    scout = cs.load_scout("old.toml").only("later")
    assert cs.run(scout, **EAGER)[-1]["kl"] == pytest.approx(
        cs.run(scout, "new", **EAGER)[-1]["kl"], rel=1e-4
    )


def test_run_that_the_old_loop_trained_wrongly_is_trained_again(monkeypatch):
    """As if the model had a matrix outside of any nn.Linear, which the old Muon left out."""
    monkeypatch.setattr(
        "colorscout.launch.dry_run.find_hidden_matrices", lambda m, _: [m.hidden.bias]
    )
    events = []
    (row,) = cs.run(cs.load_scout("old.toml").only("model"), report=events.append, **EAGER)
    assert row["id"] != EXPECTED["model-s0"]["id"] and "gave Muon only" in events[0].message
    assert row["id"] in [row["id"] for row in cs.results("old.toml")]
