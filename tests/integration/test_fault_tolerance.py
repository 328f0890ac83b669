"""Nothing is lost to a kill, a damaged file, or a store that is shared, moved or read-only."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Thread

import pytest
import torch

import colorscout as cs
from colorscout import Store
from colorscout.report.output_directory import ReportDirectory
from helpers.paths import TESTS
from helpers.processes import ForkedProcess
from helpers.runs import read_outcome, start_command, train_scout
from helpers.specs import TINY_TOML, create_tiny_spec

KILLS = int(os.environ.get("COLORSCOUT_KILLS", 6))  # `make soak` asks for 50
LONGER = TINY_TOML.replace("steps = 12", "steps = 45").replace("records = 4", "records = 15")
OPTIONS = ["--no-png", "--eager", "--device", "cpu", "--threads", "1"]


def start_run(scout, store):
    return ForkedProcess("colorscout", "run", scout, "--store", store, *OPTIONS)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A scout, its one run's spec, that run's outcome, and how long it took."""
    directory = tmp_path_factory.mktemp("unbroken")
    (scout := directory / "s.toml").write_text(LONGER)
    spec = cs.load_scout(scout).runs[0].spec
    start_run(scout, directory / "runs").wait()
    seconds = Store(directory / "runs").get_run(spec.id).read_result()["seconds"]
    return scout, spec, read_outcome(directory / "runs", spec), seconds


def resume_run(store, scout, spec):
    cs.run(scout, store, compiled=False, device="cpu", threads=1)
    return read_outcome(store, spec)


@pytest.mark.parametrize("seed", range(KILLS))
def test_killed_run_resumes_to_the_same_weights_and_curve(tmp_path, unbroken, seed):
    scout, spec, expected, seconds = unbroken
    run, process = Store(tmp_path).get_run(spec.id), start_run(scout, tmp_path)
    while not run.directory.exists() and process.returncode is None:
        time.sleep(0.001)
    deadline = time.monotonic() + seconds * random.Random(seed).random()
    while time.monotonic() < deadline and not run.get_weights_path().exists():
        time.sleep(0.001)
    # Every other kill then waits for a file to be half written.
    while seed % 2 and run.state != "done" and not any(run.directory.glob(".*.draft")):
        assert process.returncode is None
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert process.returncode == -signal.SIGKILL
    assert resume_run(tmp_path, scout, spec) == expected
    assert not any(run.directory.glob(".*.draft"))


def test_sigint_stops_every_worker_and_run_resumes(tmp_path, unbroken):
    scout, spec, expected, _ = unbroken
    (two := tmp_path / "two.toml").write_text(LONGER + "seeds = [0, 1, 2, 3]")
    run, arguments = Store(tmp_path).get_run(spec.id), ["--store", tmp_path, "--jobs", 2, *OPTIONS]
    with start_command("run", two, *arguments, start_new_session=True) as process:
        while run.state == "new" and process.poll() is None:
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGINT)
        message = process.communicate()[1]
    assert process.returncode == 130 and "resumes" in message and "Traceback" not in message
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert resume_run(tmp_path, scout, spec) == expected


def test_two_commands_on_one_store_train_a_run_once(tmp_path, unbroken):
    scout, spec, expected, _ = unbroken
    both = [start_run(scout, tmp_path) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert read_outcome(tmp_path, spec) == expected
    assert len(Store(tmp_path).get_run(spec.id).read_result()["sittings"]) == 1


@pytest.mark.parametrize("act", [ReportDirectory.check_writable, ReportDirectory.replace_files])
def test_concurrent_report_is_not_treated_as_untracked_files(tmp_path, monkeypatch, act):
    other = Thread(target=ReportDirectory(tmp_path).replace_files, args=[{"arms.csv": b"theirs"}])
    directory = ReportDirectory(tmp_path)

    def hash_files_and_yield():
        custom = ReportDirectory._hash_tracked_files(directory)
        if other.ident is None:
            other.start()
            other.join(0.5)  # which runs out if the other has to wait its turn
        return custom

    monkeypatch.setattr(directory, "_hash_tracked_files", hash_files_and_yield)
    act(directory, {"arms.csv": b"ours"})
    other.join()
    assert (tmp_path / "arms.csv").read_bytes() == b"theirs"


@pytest.mark.parametrize("damage", [b"", b'{"format": 1}', b"[1]", b"a,b\n1", b"\xff\x00"])
def test_each_corrupt_file_is_reported_and_kept(cli, scout_file, damage):
    cs.run(scout := scout_file(), jobs=1)
    directory, figures = Store().find("tiny-s0").directory, ["figures", "tiny", "--no-png"]
    for path, arguments in {
        Path("runs/scouts/tiny.json"): ["results", "tiny"],
        directory / "result.json": ["run", scout],
        directory / "spec.json": figures,
        directory / "curve.csv": figures,
        directory / "analysis-test.json": ["score", "tiny-s0"],
        directory / "replies-test.npz": ["compare", "tiny-s0", "tiny-s0"],
        directory / "weights.safetensors": ["score", "tiny-s0", "--recompute"],
    }.items():
        whole = path.read_bytes()
        path.write_bytes(damage)
        assert f"{path.name} is damaged" in cli(*arguments, code=2).stderr
        assert path.read_bytes() == damage
        cli("plan", "quick")  # which has no need of it
        path.write_bytes(whole)


def test_newer_record_is_not_overwritten(tmp_path):
    train_scout(tmp_path, create_tiny_spec())
    path = tmp_path / "scouts" / "s.json"
    path.write_text(newer := json.dumps({"format": 4}))
    with pytest.raises(cs.UserError, match=r"s\.json is in format 4"):
        train_scout(tmp_path, create_tiny_spec(seed=1))
    assert path.read_text() == newer


def test_moved_read_only_store_is_readable(tmp_path, scout_file):
    rows = cs.run(scout := scout_file(), tmp_path / "old", jobs=1)
    cs.figures(scout, tmp_path / "old", png=False)
    store = (tmp_path / "old").rename(tmp_path / "new")
    for path in [store, *store.rglob("*")]:
        path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)

    def run_command(*arguments):
        program = [*as_a_user, sys.executable, "-m", "colorscout", *arguments, "--store", store]
        return subprocess.run([*program, "--no-png"], capture_output=True, text=True)

    assert json.loads(run_command("run", scout, "--json").stdout) == rows
    assert run_command("figures", "tiny", "--out", tmp_path / "out").returncode == 0
    refused = run_command("run", scout, "--set", "seed=1")
    assert refused.returncode == 2 and "Permission denied" in refused.stderr


def test_store_of_format_1_opens_whole(cli):
    """The fixture was written by version 0.1.0. It must never be changed."""
    shutil.copytree(TESTS / "store-format-1", "runs")
    store = Store()
    runs = {label: store.find(f"{label}-s0") for label in ("fast", "reference", "partial", "wild")}
    assert [run.state for run in runs.values()] == ["done", "done", "partial", "failed"]
    assert all(store.resolve_run(run.read_spec()) == run for run in runs.values())
    for row in cli("results", "old", "--json"):
        again = cli("score", row["label"], "--recompute", "--json")
        assert (again["eem"], again["kl"]) == pytest.approx((row["eem"], row["kl"]), rel=1e-4)
    assert "language" in cli("score", "reference-s0", "--json")
    assert cli("compare", "fast-s0", "reference-s0", "--json")["warnings"] == []
    assert "curves-round-1" in cs.figures("old", png=False).figures

    # The unfinished run is the finished one's twin, with another number of records.
    train_scout("runs", runs["partial"].read_spec())
    resumed, whole = (cs.load_model(runs[label]).state_dict() for label in ("partial", "fast"))
    torch.testing.assert_close(resumed, whole, atol=1e-3, rtol=0)
