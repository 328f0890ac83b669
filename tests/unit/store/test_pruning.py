"""Superseded runs, and the labels of earlier trials."""

from pathlib import Path

import pytest

import colorscout as cs
from helpers.components import EAGER, create_spec
from helpers.specs import RUN_OPTIONS

pytestmark = pytest.mark.usefixtures("working_directory")


def test_prune_deletes_only_superseded_runs_and_only_when_told_to(scout_file, cli):
    (old,) = cli("run", scout_file(), *RUN_OPTIONS, "--json")
    (trial,) = cli("run", scout_file(), "--set", "seed=5", *RUN_OPTIONS, "--json")
    (new,) = cli("run", scout_file("lr = 0.02"), *RUN_OPTIONS, "--json")
    directory = cs.Store().get_run(old["id"]).directory
    size = sum(path.stat().st_size for path in directory.iterdir())
    expected = {"id": old["id"], "state": "done", "step": 12, "bytes": size, "deleted": False}
    assert cli("prune", "--json") == [expected] and directory.exists()

    with cs.Store().get_run(old["id"]).create_lock():
        assert "another process is using" in cli("prune", "--delete").stderr
    assert "Deleted 1 run" in cli("prune", "--delete").stderr
    assert {path.name for path in Path("runs/by-id").iterdir()} == {trial["id"], new["id"]}
    assert "no superseded run" in cli("prune").stderr


def test_prune_keeps_a_trunk_that_no_scout_names():
    branch = create_spec(start={"run": create_spec(), "at": 6}, lr=0.02)
    cs.run(cs.Scout("s", [cs.ScoutRun("a", branch)]), **EAGER)
    assert len(list(cs.Store().iter_runs())) == 2 and cs.prune() == []


def test_prune_refuses_a_store_whose_scouts_are_missing_or_corrupt(scout_file, cli):
    cli("run", scout_file(), *RUN_OPTIONS)
    Path("runs/scouts/tiny.json").write_text("{")
    assert "is damaged" in cli("prune", "--delete", code=2).stderr
    Path("runs/scouts/tiny.json").unlink()
    assert "no scouts" in cli("prune", "--delete", code=2).stderr
    assert len(list(cs.Store().iter_runs())) == 1


def test_tuning_loop_keeps_the_label_of_each_trial():
    for seed in (0, 1):
        scout = cs.Scout("tune", [cs.ScoutRun(f"t{seed}", create_spec(seed=seed))])
        assert [row["seed"] for row in cs.run(scout, **EAGER)] == [seed]
    assert cs.table("tune")["label"].tolist() == ["t0-s0", "t1-s1"]
    assert cs.Store().find("t0").id == create_spec().id and cs.prune() == []
    assert len(cs.results(scout)) == 1
