import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import colorscout as cs
from colorscout.cli import progress
from colorscout.launch import bench
from colorscout.launch.events import Event

GOLDEN = "cf60 ? c39c = cf9c , c093 ? c636 = c696 , c33c ? c9c0 = c330 , c690 ? c33f ="
TWO_ARMS = '[[arms]]\nname = "a"\n[[arms]]\nname = "b"\nseeds = [1]\n'
QUICKLY = ("--no-png", "--jobs", 1)


def get_labels(rows):
    return [row["label"] for row in rows]


def test_run_plan_and_results(cli, scout_file):
    scout = scout_file(TWO_ARMS)
    assert [row["state"] for row in cli("plan", scout, "--json")] == ["new", "new"]
    assert cli("results", scout, "--json") == [] and not Path("runs").exists()

    assert get_labels(cli("run", scout, "--only", "a-*", *QUICKLY, "--json")) == ["a-s0"]
    assert [row["state"] for row in cli("plan", scout, "--json")] == ["done", "new"]
    assert "1 to train" in cli("plan", scout).stdout
    shown = cli("run", scout, "--only", "b", *QUICKLY)
    assert "b-s1: step 3/12  loss" in shown.stderr

    scout.unlink()
    rows = cli("results", "tiny", "--json")
    assert get_labels(rows) == ["a-s0", "b-s1"]
    assert {"id", "seed", "steps", "eem", "kl", "ceiling", "seconds"} <= rows[0].keys()
    assert f"{rows[1]['kl']:.3f}" in shown.stdout
    for name in ("b-s1", "tiny/b-s1", rows[1]["id"][:6]):
        assert cli("score", name, "--json")["eem"] == rows[1]["eem"]
    assert "hsvmix" in cli("score", "b-s1").stdout


def test_override_run_is_not_resolved_by_bare_label(cli, scout_file):
    scout = scout_file()
    cli("run", scout, "--set", "steps=2", *QUICKLY)
    assert cli("results", scout, "--json") == []
    assert "tiny+steps=2/tiny-s0" in cli("score", "tiny-s0", code=2).stderr
    (trial,) = cli("results", "tiny+steps=2", "--json")
    assert trial["steps"] == 2 and cli("results", scout, "--set", "steps=2", "--json") == [trial]
    (real,) = cli("run", scout, *QUICKLY, "--json")
    assert cli("score", "tiny-s0", "--json")["kl"] == real["kl"] != trial["kl"]


def test_label_that_two_scouts_use_is_refused(cli, scout_file):
    cli("run", scout_file('[[arms]]\nname = "a"', "one"), *QUICKLY)
    cli("run", scout_file('[[arms]]\nname = "a"\nlr = 0.1', "two"), *QUICKLY)
    assert "one/a-s0, two/a-s0" in cli("score", "a-s0", code=2).stderr


def test_failed_run_is_reported(cli, scout_file):
    scout = scout_file('[[arms]]\nname = "[red]:fire:"\nlr = 1e30')
    assert (
        "[red]:fire:-s0 failed: it diverged at step 1" in cli("run", scout, *QUICKLY, code=1).stderr
    )
    assert cli("plan", scout, "--json")[0]["state"] == "failed"


def test_outside_answers_score_like_the_run_that_gave_them(cli, scout_file):
    cli("run", scout_file(), *QUICKLY)
    cli("sample", "--draw", "test", "-n", 44, "--out", "x.npz")
    cli("predict", "tiny-s0", "--contexts", "x.npz", "--out", "p.npy")
    assert np.load("p.npy").shape == (44, 216)
    outside = cli("score", "--contexts", "x.npz", "--answers", "p.npy", "--json")
    assert outside == cli("score", "tiny-s0", "--contexts", "x.npz", "--json")
    assert outside["kl"] == pytest.approx(cli("score", "tiny-s0", "--json")["kl"])
    assert outside["ceiling"] == cli("ceiling", "--contexts", "x.npz", "--json")["ceiling"]
    assert len(cli("explain", GOLDEN, "--run", "tiny-s0", "--json")["model"]) == 216

    refusal = cli("predict", "tiny-s0", "--contexts", "x.npz", "--out", "x.npz", code=2)
    assert "is not a file of answers" in refusal.stderr

    np.savez("noiseless.npz", **dict(np.load("x.npz")) | {"uniform_noise": 0, "replacement": 0})
    for rest in ["score"], ["predict", "--out", "q.npy"]:
        refusal = cli(*rest, "tiny-s0", "--contexts", "noiseless.npz", code=2)
        assert "no op can explain" in refusal.stderr


def test_infinite_kl_is_null_in_json(cli):
    cli("sample", "-n", 1, "--out", "x.npz")
    np.save("p.npy", np.zeros((1, 216)))
    scores = cli("score", "--contexts", "x.npz", "--answers", "p.npy", "--json")
    assert (scores["eem"], scores["kl"], scores["infinite_kl"]) == (0, None, 1)
    assert "infinite" in cli("score", "--contexts", "x.npz", "--answers", "p.npy").stdout


def test_explain_prints_posterior(cli):
    explained = cli("explain", GOLDEN, "--json")
    assert explained["posterior"]["lighten"] == pytest.approx(0.775205, abs=1e-6)
    assert explained["predictive"]["c69f"] == pytest.approx(0.807041, abs=1e-6)
    assert "0.807" in cli("explain", GOLDEN).stdout


def test_sample_and_ceiling_take_a_task(cli):
    lines = cli("sample", "-k", 1, "--ops", "Lighten,mix", "-n", 4).stdout.splitlines()
    assert [(line.split()[0], line.count("=")) for line in lines] == [
        ("mix", 2),
        ("lighten", 2),
    ] * 2
    assert cli("ceiling", "--ops", "darken", "--replacement", 0, "--json")["ceiling"] == 1
    assert "pass line is EEM 0.970" in cli("ceiling", "--ops", "darken", "--replacement", 0).stdout


def test_schedule_plots_dopesheet(cli):
    lr = cli("schedule", "cosine", "--steps", 105_600, "--json")["lr"]
    assert len(lr) == 105_600 and [lr[0], lr[660], lr[1320]] == pytest.approx([0.01, 0.505, 1])
    assert "1,320: 1" in cli("schedule", "cosine", "--steps", 13_200, "--warmup", 1320).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quik"], "did you mean 'quick'"),
        (["run", "quick", "--set", "steps"], "KEY=VALUE"),
        (["run", "quick", "--set", "stpes=5"], "did you mean 'steps'"),
        (["run", "quick", "--device", "tpu"], "unknown device"),
        (["results", "nothing"], "no scout 'nothing'"),
        (["score"], "name a RUN"),
        (["score", "nobody"], "no run 'nobody'"),
        (["score", "--contexts", __file__, "--answers", __file__], "not an .npz"),
        (["ceiling", "--replacement", 0.99], "more than 1"),
        (["ceiling", "--contexts", __file__, "-k", 2], "--examples does not go with --contexts"),
        (["sample", "-n", 10**9], "out of range"),
        (["explain", "c000 ? c000 = cfff , c000 ? c000 =", "--uniform-noise", 0], "no op can"),
        (["bench", "--only", "nothing"], "no part matches"),
    ],
)
def test_usage_error_exits_2_and_writes_nothing(cli, tmp_path, arguments, message):
    result = cli(*arguments, code=2)
    assert message in result.stderr and not result.stdout and not list(tmp_path.iterdir())


def test_reading_the_store_imports_no_torch(cli, scout_file):
    cli("run", scout := scout_file(), *QUICKLY)
    commands = [["--help"], ["score", "tiny-s0"], ["schedule", "wsd"]]
    commands += [[name, str(scout)] for name in ("plan", "results")]
    commands += [[name, str(scout), "--no-png"] for name in ("run", "figures")]
    code = f"""
import sys
from colorscout.cli import main
for command in {commands}:
    main(command, standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_progress_bar(monkeypatch, scout_file):
    terminal = Console(force_terminal=True, force_interactive=True, width=100, color_system=None)
    monkeypatch.setattr(progress, "err", terminal)
    scout = cs.load_scout(scout_file())
    run_id, row = scout.runs[0].spec.id, {"train_loss": 3.21, "eem": 0.25, "kl": 1.5}
    with terminal.capture() as screen, progress.show_progress(scout) as report:
        report(Event(run_id, "started"))
        report(Event(run_id, "progress", 3))
        report(Event(run_id, "progress", 6, row))
    assert "6/12 loss 3.210  EEM 0.250  KL 1.500 00:0" in screen.get()


def test_bench_interleaves_and_reports_ratio(cli, monkeypatch):
    calls = []

    def create_workload(seconds):
        return lambda: calls.append(seconds)

    monkeypatch.setattr(bench.time, "perf_counter", lambda: sum(calls))
    monkeypatch.setattr(
        bench, "PARTS", {"part": lambda runtime: (create_workload(0.75), create_workload(0.25))}
    )
    (row,) = cli("bench", "--rounds", 2, "--json")["parts"]
    assert (row["plain_ms"], row["tuned_ms"], row["ratio"]) == (750, 250, 3)
    assert calls == [0.75, 0.25, 0.25] * 2
