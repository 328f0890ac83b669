import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import colorscout as cs
from colorscout import Scout, ScoutRun, Store, UserError
from colorscout.config.hardware import Hardware
from colorscout.launch import runtime_selection, worker
from colorscout.launch.scheduler import RunRequest
from colorscout.model.runtime import Runtime
from colorscout.training.backends.eager import EagerBackend
from helpers.processes import ForkedProcess
from helpers.runs import read_outcome, start_command, train_scout
from helpers.specs import create_tiny_spec


def interrupt(store, spec, after, **options):
    def raise_interrupt(event):
        if event.row and event.step == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_scout(store, spec, report=raise_interrupt, **options)
    return Store(store).get_run(spec.id)


def test_finished_run_files_and_result(tmp_path):
    spec = create_tiny_spec()
    (row,) = train_scout(tmp_path, spec, threads=1)
    run = Store(tmp_path).get_run(spec.id)
    files = {path.name for path in run.directory.iterdir()} - {".lock"}
    analyses = {"analysis-validation.json", "analysis-test.json", "replies-test.npz"}
    assert files == {
        "spec.json",
        "curve.csv",
        "weights.safetensors",
        "result.json",
        "state-12.safetensors",
        *analyses,
    }
    assert run.read_spec() == spec
    (sitting,) = run.read_result()["sittings"]
    assert (sitting["device"], sitting["threads"], sitting["compiled"]) == ("cpu", 1, False)

    model = cs.load_model("arm0-s0", tmp_path)
    for draw in ("validation", "test"):
        contexts = cs.held_out(spec.task, 4, draw)
        scores = cs.score(contexts, cs.predict(model, contexts))
        assert run.read_scores(draw)["kl"] == pytest.approx(scores["kl"])
    assert row["kl"] == run.read_scores("test")["kl"]

    curve = run.curve()
    assert [row["step"] for row in curve] == [0, 3, 6, 9, 12]
    assert curve[-1]["kl_hsvmix"] == run.read_scores("validation")["by_op"]["hsvmix"]["kl"]
    assert {"lr", "train_loss", "validation_loss", "eem", "eem_mix"} <= curve[0].keys()


def test_second_run_trains_only_what_is_new(tmp_path, monkeypatch):
    first = train_scout(tmp_path, create_tiny_spec())
    events = []
    both = train_scout(tmp_path, create_tiny_spec(), create_tiny_spec(seed=1), report=events.append)
    assert {event.id for event in events} == {create_tiny_spec(seed=1).id} and both[0] == first[0]
    monkeypatch.setattr(EagerBackend, "step", lambda self: pytest.fail("trained again"))
    assert train_scout(tmp_path, create_tiny_spec(), create_tiny_spec(seed=1)) == both


@pytest.mark.parametrize("recipe", ["fast", "reference"])
def test_interrupted_run_resumes_bit_for_bit(tmp_path, recipe):
    spec = create_tiny_spec(recipe=recipe, schedule="cosine", warmup=6)
    train_scout(tmp_path / "whole", spec, threads=2)
    for after in 3, 6, 9, 12:  # in warm-up, on its key, in decay, at the end
        store, events = tmp_path / f"broken-{after}", []
        assert interrupt(store, spec, after, threads=2).state == "partial"
        train_scout(store, spec, threads=1, report=events.append)
        assert read_outcome(store, spec) == read_outcome(tmp_path / "whole", spec)
        assert "2 thread(s)" in events[0].message
        assert (events[1].kind, events[1].step) == ("started", after)


def test_killed_compiled_run_resumes_in_a_new_process(tmp_path, scout_file):
    # With no bare lines, there is one shape to compile.
    scout = cs.load_scout(scout_file(), {"steps": 600, "bare_until": False})
    spec = scout.runs[0].spec
    settings = ["--set", "steps=600", "--set", "bare_until=false"]
    arguments = ["run", scout_file(), *settings, "--compile", "--no-png"]
    cs.run(scout, tmp_path / "whole", device="cpu", compiled=True)
    run = Store(tmp_path / "broken").get_run(spec.id)
    arguments += ["--device", "cpu", "--store", tmp_path / "broken"]
    process = ForkedProcess("colorscout", *arguments)
    while run.state == "new" and process.returncode is None:
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert run.state == "partial"
    assert "resuming at step" in ForkedProcess("colorscout", *arguments).communicate()[1]
    assert read_outcome(tmp_path / "broken", spec) == read_outcome(tmp_path / "whole", spec)
    assert [sitting["compiled"] for sitting in run.read_result()["sittings"]] == [True, True]


def test_without_a_compiler_a_run_is_eager_and_reports_it(tmp_path, scout_file):
    missing = {"CXX": str(tmp_path / "no-c++"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = start_command(
        "run",
        scout_file(),
        "--compile",
        "--no-png",
        "--store",
        tmp_path / "a",
        env=os.environ | missing,
    )
    message = process.communicate()[1]
    assert process.returncode == 0, message
    assert "training eagerly" in message and "C++ compiler" in message
    assert (
        Store(tmp_path / "a")
        .get_run(create_tiny_spec().id)
        .read_result()["sittings"][0]["compiled"]
        is False
    )
    train_scout(tmp_path / "b", create_tiny_spec())
    assert read_outcome(tmp_path / "a", create_tiny_spec()) == read_outcome(
        tmp_path / "b", create_tiny_spec()
    )


@pytest.mark.parametrize("lr", [1e3, 1e30, 1e38])
def test_run_that_diverges_is_failed_and_the_others_continue(tmp_path, lr):
    diverging = create_tiny_spec(lr=lr, warmup=0)
    assert [row["label"] for row in train_scout(tmp_path, diverging, create_tiny_spec())] == [
        "arm1-s0"
    ]
    result = Store(tmp_path).get_run(diverging.id).read_result()
    assert (result["state"], result["step"]) == ("failed", 1)
    with pytest.raises(UserError, match="diverged at step 1"):
        cs.load_model("arm0-s0", tmp_path)


def test_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def fill_disk(event):
        def raise_disk_full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        if event.row and event.step:
            monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(UserError, match=r"No space left.*checkpoint\.safetensors"):
        train_scout(tmp_path / "a", create_tiny_spec(), report=fill_disk)
    monkeypatch.undo()
    run = Store(tmp_path / "a").get_run(create_tiny_spec().id)
    assert run.step == 3
    train_scout(tmp_path / "a", create_tiny_spec())
    train_scout(tmp_path / "b", create_tiny_spec())
    assert read_outcome(tmp_path / "a", create_tiny_spec()) == read_outcome(
        tmp_path / "b", create_tiny_spec()
    )


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-4] + b"oops"]
)
def test_corrupt_checkpoint_is_reported_and_kept(tmp_path, damage):
    path = interrupt(tmp_path, create_tiny_spec(), after=3).checkpoint_path
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is damaged"):
        train_scout(tmp_path, create_tiny_spec(), create_tiny_spec(seed=1))
    assert path.read_bytes() == damaged
    assert Store(tmp_path).get_run(create_tiny_spec(seed=1).id).state == "done"


def test_newer_format_is_refused(tmp_path):
    train_scout(tmp_path, create_tiny_spec())
    path = Store(tmp_path).get_run(create_tiny_spec().id).directory / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(UserError, match=r"result\.json is in format 4"):
        cs.results("s", tmp_path)


def test_worker_leaves_a_locked_run_for_last(tmp_path):
    held, events = Store(tmp_path).get_run(create_tiny_spec().id).create_lock(), []

    def release_when_asked(event):
        events.append((event.kind, event.id))
        if event.kind == "waiting":
            held.release()

    held.acquire()
    worker.process_requests(
        [RunRequest(create_tiny_spec(), 12), RunRequest(create_tiny_spec(seed=1), 12)],
        Store(tmp_path),
        Runtime(),
        release_when_asked,
    )
    assert [event for event in events if event[0] in ("started", "waiting")] == [
        ("started", create_tiny_spec(seed=1).id),
        ("waiting", create_tiny_spec().id),
        ("started", create_tiny_spec().id),
    ]


def test_parallel_jobs_train_each_run_once(tmp_path):
    specs, events = [create_tiny_spec(seed=seed) for seed in range(3)], []
    train_scout(tmp_path / "two", *specs, jobs=2, threads=1, report=events.append)
    train_scout(tmp_path / "one", *specs, threads=1)
    assert sorted(e.id for e in events if e.kind == "started") == sorted(s.id for s in specs)
    for spec in specs:
        assert read_outcome(tmp_path / "two", spec) == read_outcome(tmp_path / "one", spec)


def test_snapshots_are_saved_and_loaded(tmp_path):
    train_scout(
        tmp_path, create_tiny_spec(evaluation={"contexts": 2, "records": 2, "snapshots": True})
    )
    middle, last, final = (cs.load_model("arm0-s0", tmp_path, step) for step in (6, 12, None))
    assert torch.equal(last.readout.weight, final.readout.weight) and not torch.equal(
        middle.readout.weight, last.readout.weight
    )
    with pytest.raises(UserError, match=r"without weights-7\.safetensors"):
        cs.load_model("arm0-s0", tmp_path, step=7)


def test_plan_reports_state_and_estimates(tmp_path):
    specs = [
        create_tiny_spec(),
        create_tiny_spec(seed=1),
        create_tiny_spec(steps=24),
        create_tiny_spec(batch=9),
    ]
    train_scout(tmp_path, specs[0])
    interrupt(tmp_path, specs[1], after=3)
    rows = cs.plan(Scout("s", tuple(ScoutRun(str(i), s) for i, s in enumerate(specs))), tmp_path)
    assert [(row["state"], row["steps_left"], row["estimate"]) for row in rows] == [
        ("done", 0, None),
        ("partial", 9, "measured"),
        ("new", 24, "measured"),
        ("new", 12, "guessed"),
    ]
    step_seconds = Store(tmp_path).get_run(specs[0].id).read_result()["step_seconds"]
    assert rows[2]["seconds"] == pytest.approx(24 * step_seconds)


def test_tiny_eager_run_has_one_thread_by_default(tmp_path):
    cs.run(cs.Scout("s", [cs.ScoutRun("a", create_tiny_spec())]), tmp_path, device="cpu")
    assert cs.Store(tmp_path).find("a-s0").read_result()["sittings"][0]["threads"] == 1


@pytest.mark.parametrize(("steps", "expected"), [(12, 1), (2000, 2)])
def test_workers_are_started_only_for_work_that_repays_them(tmp_path, monkeypatch, steps, expected):
    monkeypatch.setattr(runtime_selection, "get_cpu_count", lambda: 2)
    requests = [RunRequest(create_tiny_spec(steps=steps, seed=seed), steps) for seed in (0, 1)]
    for jobs, job_count in (None, expected), (2, 2):
        hardware = Hardware.from_options(device="cpu", compiled=False, jobs=jobs)
        _, actual = runtime_selection.choose_runtime(hardware, requests, Store(tmp_path), print)
        assert actual == job_count


def test_eager_run_does_not_import_the_compiler_and_is_deterministic(scout_file, tmp_path):
    code = f"""if True:
        import sys, torch, colorscout as cs
        modes = set()
        cs.run({str(scout_file())!r}, device="cpu", report=lambda event: modes.add(
            (event.kind, torch.are_deterministic_algorithms_enabled())))
        print(("progress", True) in modes, torch.are_deterministic_algorithms_enabled(),
              "torch._dynamo" in sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == ["True", "False", "False"]
