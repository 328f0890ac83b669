"""The real client against the fake server. Each command is a new process, as if days later."""

import signal
from pathlib import Path

import pytest
from grpclib import GRPCError, Status
from modal_proto import api_pb2 as api

import colorscout as cs
from helpers.components import COMPONENT_ARMS, COMPONENT_SOURCE
from helpers.fake_modal_server import SUCCESS, FakeModalServer
from helpers.paths import ROOT
from helpers.processes import ForkedProcess
from helpers.specs import TINY_TOML, parse_strict_json
from helpers.tasks import write_coins

ARMS = """
[[arms]]
name = "a"
evaluation.snapshots = true
[[arms]]
name = "b"
round = 2
seeds = [0, 1]
schedule = "mine.csv"
"""
# Long enough that the job's arguments go by way of blob storage.
SHEET = "STEP,lr\n" + "".join(f"{step},{1 - step / 700}\n" for step in range(600))


@pytest.fixture
def modal(tmp_path):
    (tmp_path / "service").mkdir()
    server = FakeModalServer(tmp_path / "service")
    yield server
    server.close()


@pytest.fixture
def command(modal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(TINY_TOML + ARMS)
    Path("mine.csv").write_text(SHEET)

    def start_command(*arguments, program="colorscout", token="ak-user", typed=""):
        return ForkedProcess(program, *arguments, env=modal.create_environment(token), typed=typed)

    def run_command(*arguments, code=0, **options):
        process = start_command(*arguments, **options)
        out, err = process.communicate()
        assert process.returncode == code and "Traceback" not in err, out + err
        return parse_strict_json(out) if "--json" in arguments else out + err

    run_command.launch = start_command
    return run_command


def get_states(command, *arguments):
    return {job["label"]: job["state"] for job in command("status", *arguments, "--json")}


def assert_as_if_local(*labels):
    cs.run(cs.load_scout("s.toml").only(*labels), "local", jobs=1, device="cpu")
    for label in labels:
        fetched, local = (cs.Store(root).find(label) for root in ("runs", "local"))
        weights = [
            {p.name: p.read_bytes() for p in run.directory.glob("w*")} for run in (fetched, local)
        ]
        assert weights[0] == weights[1] != {}
        assert [row["kl"] for row in fetched.curve()] == [row["kl"] for row in local.curve()]
        assert not fetched.checkpoint_path.exists()


def raise_unavailable():
    raise GRPCError(Status.UNAVAILABLE, "try later")


def test_submit_fetch_and_report_end_to_end(modal, command):
    modal.eager, modal.listings_per_second = True, 2
    shown = command("submit", "s.toml", "--round", 2, "--wait", "--no-png", typed="y\n")
    assert "guessed" in shown and "2 jobs on L4" in shown and "b-s1: done" in shown
    assert_as_if_local("b-s0", "b-s1")
    page = Path("runs/reports/s/index.html").read_text()
    assert "a-s0 is not run" in page and 'id="final-scores"' in page
    (sitting,) = cs.Store().find("b-s0").read_result()["sittings"]
    assert sitting["modal_call"] == "fc-0" and sitting["processor"]

    function = modal.calls[0].definition
    assert modal.apps[0].app_state == api.APP_STATE_DETACHED
    assert function.resources.gpu_config.gpu_type == "L4"
    assert not function.single_use_containers
    assert function.autoscaler_settings.scaledown_window == 2
    assert function.autoscaler_settings.max_containers == 10
    assert function.timeout_secs == 960  # twice (180 s + 12 steps of 12.5 ms), and ten minutes
    (pin,) = (pin for pin in (ROOT / "requirements.lock").read_text().split() if "torch==" in pin)
    assert any(pin in line for image in modal.images for line in image.dockerfile_commands)
    python = (ROOT / ".python-version").read_text().strip()
    assert any(
        f"FROM python:{python}" in line for i in modal.images for line in i.dockerfile_commands
    )
    assert "step 12/12" in command("logs", "b-s1")


def test_transplant_waits_for_its_donor_and_takes_it_from_the_volume(modal, command):
    arms = "[[arms]]\nname = 'd'\nseed = 7\n[[arms]]\nname = 't'\nround = 2\ndonor = 'd-s7'"
    Path("s.toml").write_text(TINY_TOML + arms)
    assert "once its donor, d-s7, is done" in command("submit", "s.toml", "--round", 2, "--yes")
    (donor,) = modal.calls
    modal.run(donor)
    modal.eager = True
    command("submit", "s.toml", "--yes", "--wait", "--no-png")
    assert_as_if_local("t-s0")


def test_nothing_is_sent_twice(modal, command):
    both = [command.launch("submit", "s.toml", "--only", "b", "--yes") for _ in range(2)]
    assert [process.communicate() and process.returncode for process in both] == [0, 0]
    assert len(modal.calls) == 2
    modal.run(modal.calls[0])
    sent = command("submit", "s.toml", "--yes", "--gpu", "l40s,L4", "--jobs", 3, "--json")
    assert [row["label"] for row in sent["sent"]] == ["a-s0"] and len(modal.calls) == 3
    assert {job["label"]: job["state"] for job in sent["skipped"]} == {
        "b-s0": "done",
        "b-s1": "queued",
    }
    ranked = modal.functions[-1].function_data.ranked_functions
    assert [item.function.resources.gpu_config.gpu_type for item in ranked] == ["L40S", "L4"]

    # Another store learns of the finished run from the Volume alone.
    elsewhere = ("--only", "b-s0", "--store", "other", "--wait", "--no-png", "--json")
    assert len(command("submit", "s.toml", *elsewhere)) == 1 and len(modal.calls) == 3


def test_sigint_during_submit_sends_each_job_once(modal, command):
    process = command.launch("submit", "s.toml", "--yes")
    modal.before["FunctionMap"] = lambda: process.send_signal(signal.SIGINT)
    assert "sends only the rest" in process.communicate()[1] and process.returncode == 130
    assert len(modal.calls) == 1
    modal.before.clear()
    command("submit", "s.toml", "--yes")
    assert (
        len({call.job["job_spec"].request.spec.id for call in modal.calls}) == len(modal.calls) == 3
    )


def test_send_whose_reply_is_lost_is_not_repeated(modal, command):
    def drop_reply():
        raise GRPCError(Status.DATA_LOSS, "the reply was lost")

    modal.before["the reply to FunctionMap"] = drop_reply
    assert "reply was lost" in command("submit", "s.toml", "--only", "a", "--yes", code=2)
    modal.before.clear()
    assert "unconfirmed" in command("submit", "s.toml", "--only", "a", "--yes")
    (call,) = modal.calls
    modal.start(call, "stall")
    assert call.stalled.wait(120)
    assert [job["call"] for job in command("cancel", "--json")] == [call.id]
    assert call.ended.wait(60)


def test_preempted_job_resumes(modal, command):
    command("submit", "s.toml", "--only", "a", "--yes")
    modal.run(call := modal.calls[0], "preempt")
    assert call.starts == 2 and command("fetch", "s", "--json")[0]["fetched"]
    assert_as_if_local("a-s0")
    assert [item["first_step"] for item in cs.Store().find("a-s0").read_result()["sittings"]] == [
        0,
        3,
    ]

    before = sorted(modal.volume.rglob("*"))
    call.result = None
    call.ended.clear()
    modal.run(call)  # the same input once more
    assert sorted(modal.volume.rglob("*")) == before


def test_job_resumes_after_timeout_cancel_and_corrupt_checkpoint(modal, command):
    submit = ("submit", "s.toml", "--only", "a", "--yes", "--json")
    command(*submit, "--timeout", 77)
    modal.run(modal.calls[0], "timeout", "timeout")
    (job,) = command("status", "s.toml", "--json")
    assert (job["state"], job["cause"], job["step"]) == ("failed", "timed out", 3)
    assert modal.calls[0].definition.timeout_secs == 77

    assert command(*submit)["sent"][0]["steps_left"] == 9
    assert get_states(command, "s") == {"a-s0": "queued"}
    modal.start(modal.calls[1], "stall")
    assert modal.calls[1].stalled.wait(120)
    (job,) = command("status", "a-s0", "--json")
    assert (job["state"], job["step"]) == ("running", 3) and 0 < job["eem"] < 1 < job["kl"]
    assert "cancelled" in command("cancel", "s")
    assert modal.calls[1].ended.wait(60) and get_states(command) == {"s/a-s0": "cancelled"}

    first, *others = sorted(modal.volume.rglob("*checkpoint*"))
    for path in first, *others[1:]:
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    modal.eager = True
    command(*submit, "--wait", "--no-png")
    assert_as_if_local("a-s0")
    assert "not resuming from" in command("logs", "s")
    assert cs.Store().find("a-s0").read_result()["sittings"][-1]["first_step"] == 3


def test_failed_crashed_and_expired_jobs_report_their_cause(modal, command):
    command("submit", "s.toml", "--yes")
    raises, crashes, vanishes = modal.calls
    modal.setup_code = (
        "def fail(*_): raise TimeoutError('of its own')\nmodule._choose_runtime = fail"
    )
    modal.run(raises)
    assert (modal.directory / f"{raises.id}.1" / "retired").exists()
    modal.setup_code = "import nothing_by_this_name"
    modal.run(crashes)
    vanishes.expired = True
    jobs = command("status", "s", "--watch", "--json")
    assert [job["state"] for job in jobs] == ["failed"] * 3
    assert jobs[0]["cause"] == "raised TimeoutError: of its own"
    assert "nothing_by_this_name" in jobs[1]["cause"] and "no longer says" in jobs[2]["cause"]
    logs = command("logs", "s", "--json")
    assert "Traceback" in logs["a-s0"] and "nothing_by_this_name" in logs["b-s0"]

    raises.expired = True
    assert "a-s0: raised TimeoutError: of its own" in command("status", "s")


def test_finished_work_survives_expiry_and_a_truncated_download(modal, command):
    command("submit", "s.toml", "--only", "b-s0", "--yes")
    modal.run(modal.calls[0])
    modal.calls[0].expired, modal.truncate = True, "weights"
    assert "does not match its checksum" in command("fetch", "s", code=1)
    assert cs.results("s") == []
    modal.truncate = None
    command("fetch")
    assert [row["label"] for row in cs.results("s")] == ["b-s0"]
    modal.before["VolumeGetOrCreate"] = raise_unavailable
    assert get_states(command, "s") == {"b-s0": "done"}


def test_failed_poll_is_not_a_failed_job(modal, command):
    command("submit", "s.toml", "--only", "a", "--yes")
    modal.before["FunctionGetOutputs"] = raise_unavailable
    assert "may be in flight" in command("submit", "s.toml", "--yes", code=2)
    assert len(modal.calls) == 1

    watcher = command.launch("status", "s", "--watch")
    assert "a-s0: unknown" in watcher.stderr.readline()
    modal.before.clear()
    assert "a-s0: queued" in watcher.stderr.readline()
    watcher.send_signal(signal.SIGKILL)
    watcher.communicate()


def test_job_that_an_edit_dropped_can_still_be_cancelled(modal, command):
    Path("s.toml").write_text(TINY_TOML)
    command("submit", "s.toml", "--yes")
    Path("s.toml").write_text(TINY_TOML + "lr = 0.5")
    command("submit", "s.toml", "--yes")
    assert len(command("cancel", "s", "--json")) == 2
    assert all(call.result for call in modal.calls)


def test_job_whose_run_was_trained_here_meanwhile_can_be_cancelled(modal, command):
    command("submit", "s.toml", "--only", "a", "--yes")
    cs.run(cs.load_scout("s.toml").only("a"), jobs=1)
    assert len(command("cancel", "s", "--json")) == 1 and modal.calls[0].result


def test_custom_components_are_sent_with_job(modal, command):
    custom = [
        line for line in COMPONENT_ARMS.splitlines() if "own.py" in line and "Net" not in line
    ]
    Path("s.toml").write_text(TINY_TOML + "\n".join(custom))
    Path("own.py").write_text(COMPONENT_SOURCE)
    Path("helper.py").write_text("POWER = 2")
    modal.eager = True
    command("submit", "s.toml", "--yes", "--wait", "--no-png")
    assert_as_if_local("s-s0")


def test_hook_and_init_are_sent_with_job(modal, command):
    Path("own.py").write_text(
        "def halve(value, x):\n    return value / (1 + (x.op == 0))[..., None]"
    )
    cs.save_model(cs.NGPT(width=16, depth=2, heads=2), "m.safetensors")
    hook = "{ use = 'own.py:halve', at = 'blocks.*.hook_resid_mid' }"
    Path("s.toml").write_text(
        f"{TINY_TOML}init = 'm.safetensors'\nhooks.h = {hook}\n"
        f"[evaluations.e]\nhooks.again = {hook}"
    )
    command("submit", "s.toml", "--yes")
    Path("m.safetensors").rename("moved")  # the job has its own copy
    modal.run(modal.calls[0])
    Path("moved").rename("m.safetensors")
    command("fetch", "s")
    assert_as_if_local("s-s0")
    there, here = (cs.results("s", store, on="e")[0]["kl"] for store in ("runs", "local"))
    assert there == here != cs.results("s")[0]["kl"]


def test_screening_and_a_branch_of_a_paused_run(modal, command):
    arms = "[[arms]]\nname = 'a'\nseeds = [0, 1]\nscreen = { at = 6 }\n"
    arms += "[[arms]]\nname = 'b'\nround = 2\nstart = { run = 'a-s0', at = 3 }\nlr = 0.001"
    Path("s.toml").write_text(TINY_TOML + arms)
    modal.eager = True
    command("submit", "s.toml", "--yes", "--wait", "--no-png")
    cs.run("s.toml", "local", jobs=1, device="cpu")
    there, here = ([row["state"] for row in cs.plan("s.toml", s)] for s in ("runs", "local"))
    assert there == here and sorted(there) == ["done", "done", "stopped"]
    assert_as_if_local(*(row["label"] for row in cs.results("s.toml")))


def test_container_reuse_and_compile_cache(modal, command):
    command("submit", "s.toml", "--yes")
    first, second, third = modal.calls
    compiler = (
        "import torch\ntorch.compiler.save_cache_artifacts = lambda: (b'kernels', None)\n"
        "torch.compiler.load_cache_artifacts = lambda data: data == b'kernels' or None\n"
    )
    modal.setup_code = f"{compiler}assert call({first.arguments!r}) == {{}}"
    modal.run(second)
    modal.setup_code = compiler
    modal.run(third)
    assert "took the compiled step" in third.output
    assert len(list(modal.volume.glob("compiled/*/*/*"))) == 1
    command("fetch", "s")
    assert_as_if_local("a-s0", "b-s0", "b-s1")


def test_restarting_job_is_limited_by_budget(modal, command):
    command("submit", "s.toml", "--only", "a", "--yes")
    modal.setup_code = "module.MAX_RESTARTS = 1"
    modal.run(modal.calls[0], "preempt")
    assert "used up its" in command("status", "s", "--json")[0]["cause"]


def test_crashes_that_fail_the_siblings_lose_nothing(modal, command):
    command("submit", "s.toml", "--yes")
    modal.crashes_allowed, modal.setup_code = 0, "import nothing_by_this_name"
    modal.run(modal.calls[0])
    assert set(get_states(command, "s").values()) == {"failed"}
    assert len(command("submit", "s.toml", "--yes", "--json")["sent"]) == 3


def test_other_workspace_is_refused_and_status_lists_once(modal, command):
    Path("s.toml").write_text(f"{TINY_TOML}seeds = {list(range(30))}")
    command("submit", "s.toml", "--yes")
    modal.listings.clear()
    assert set(get_states(command, "s").values()) == {"queued"} and len(modal.listings) == 1
    modal.workspace = "home"
    assert "lab" in command("submit", "s.toml", "--yes", code=2) and len(modal.calls) == 30


def test_outdated_image_builder_is_reported(modal, command):
    modal.image_builder = "2024.10"
    assert "MODAL_IMAGE_BUILDER_VERSION=2026.10" in command("submit", "s.toml", "--yes", code=2)


def test_lr_finder_runs_as_job(modal, command):
    modal.eager = True
    sweep = ("lr-find", "s.toml", "--steps", 4, "--min", 0.001, "--max", 0.01, "--no-png", "--json")
    assert command(*sweep, "--modal", "--yes", code=1) == command(*sweep, code=1)
    assert [app.app_state for app in modal.apps] == [api.APP_STATE_EPHEMERAL]


def test_entry_point_for_modal_run(modal, command):
    command(
        "run", ROOT / "modal_app.py", "--scout", "s.toml", "--round", 2, "--yes", program="modal"
    )
    assert [app.app_state for app in modal.apps][-1] == api.APP_STATE_DETACHED
    assert get_states(command, "s") == {"b-s0": "queued", "b-s1": "queued"}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["--yes"], {"token": None}, "`modal setup` to get one. `colorscout run`"),
        (["--yes", "--gpu", "L44"], {}, "unknown GPU 'L44'; did you mean 'L4'"),
        (["--yes", "--timeout", 86_401], {}, "86400"),
        (["--yes", "--round", 3], {}, "no round 3; choose from 1, 2"),
        (["--yes", "--max-dollars", 0.1], {}, "about $0.14, past the limit"),
        (["--yes", "--max-dollars", 0.5, "--gpu", "H100"], {}, "about $0.61, past the limit"),
        ([], {"typed": "n\n", "code": 1}, "Send?"),
    ],
)
def test_refusal_sends_and_records_nothing(modal, command, arguments, options, message):
    assert message in command("submit", "s.toml", *arguments, **({"code": 2} | options))
    assert modal.apps == [] and cs.Store().list_manifests() == []


def test_one_failed_cancel_does_not_stop_the_rest(modal, command):
    command("submit", "s.toml", "--yes")
    modal.before["the cancel of fc-0"] = raise_unavailable
    jobs = command("cancel", "s", "--json", code=1)
    assert [job["state"] for job in jobs] == ["queued", "cancelled", "cancelled"]
    assert "not cancelled" in jobs[0]["cause"] and "modal app stop ap-1" in jobs[0]["cause"]
    assert [call.result is not None for call in modal.calls] == [False, True, True]
    modal.before.clear()
    assert [job["label"] for job in command("cancel", "s", "--json")] == ["a-s0"]


def test_unlistable_volume_and_unreadable_result_are_handled(modal, command):
    command("submit", "s.toml", "--only", "b", "--yes")
    modal.run(modal.calls[0])
    modal.calls[1].result = api.GenericResult(status=SUCCESS, data=b"not a pickle")
    modal.max_listed_files, modal.listings_per_second = 50, 2
    for index in range(50):
        (modal.volume / f"another-users-file-{index}").touch()
    done, unreadable = command("fetch", "s", "--json")
    assert (done["state"], done["fetched"]) == ("done", True)
    assert unreadable["state"] == "failed" and "cannot be read" in unreadable["cause"]


def test_one_priced_job_recomputes_a_trunks_state_for_all_its_branches(modal, command):
    trunk = TINY_TOML + "[[arms]]\nname = 'trunk'\n"
    Path("s.toml").write_text(trunk)
    modal.eager = True
    command("submit", "s.toml", "--yes", "--wait", "--no-png")
    branches = "[[arms]]\nname = 'b{start.at}'\nround = 2\nlr = 0.001\nstart.run = 'trunk-s0'\n"
    Path("s.toml").write_text(
        f"{trunk}{branches}sweep.start.at = [7, 10]\n[evaluations.e]\nstep = 8"
    )
    modal.eager = False
    order = command("submit", "s.toml", "--yes", "--json")
    assert [(row["label"], row["steps_left"]) for row in order["sent"]] == [
        ("trunk-s0 (retrace)", 10)
    ]
    assert order["sent"][0]["modal_dollars"] > 0
    assert command("submit", "s.toml", "--yes", "--json")["sent"] == []
    assert [job["label"] for job in command("cancel", "s", "--json")] == ["trunk-s0 (retrace)"]

    modal.eager = True
    command("submit", "s.toml", "--yes", "--wait", "--no-png")
    retraces = [call.id for call in modal.calls if "again up to step" in call.output]
    assert retraces == ["fc-2"] and len(modal.calls) == 5
    assert_as_if_local("b7-s0", "b10-s0")


def test_job_gets_only_the_files_that_its_components_read(modal, command):
    Path("own.py").write_text(
        "from pathlib import Path\nimport helper\n"
        "def axis(x):\n    shift = float(Path(__file__).with_name('shift').read_text())\n"
        "    return helper.SCALE * (x.states[1][..., 0] - shift).square().mean()\n"
        "if __name__ == '__main__':\n    import settings"
    )
    Path("helper.py").write_text("SCALE = 2")
    Path("settings.py").write_text("KEY = 'secret'")
    Path("shift").write_text("0.5")
    Path("s.toml").write_text(TINY_TOML + "losses.axis = 'own.py:axis'")
    command("submit", "s.toml", "--yes")
    assert b"secret" not in modal.calls[0].arguments
    Path("shift").write_text("-0.5")  # the job has its own copy
    modal.run(modal.calls[0])
    command("fetch", "s")
    assert cs.results("s.toml") == []
    assert len(command("submit", "s.toml", "--yes", "--json")["sent"]) == 1
    Path("shift").write_text("0.5")
    (fetched,), (local,) = cs.results("s.toml"), cs.run("s.toml", "local", jobs=1, device="cpu")
    assert (fetched["id"], fetched["kl"]) == (local["id"], local["kl"])

    Path("helper.py").write_text(f"SCALE = float(open({str(Path('shift').absolute())!r}).read())")
    assert "which a job lacks" in command("submit", "s.toml", "--yes", code=2)


def test_custom_task_trains_as_it_does_locally(modal, command):
    Path("s.toml").write_text(
        TINY_TOML + f"task = '{write_coins()}'\n[evaluations.e]\ntask.bias = 0.7"
    )
    command("submit", "s.toml", "--yes")
    modal.run(modal.calls[0])
    (job,) = command("fetch", "s", "--json")
    assert job["eem"] is None and job["kl"] > 0
    assert_as_if_local("s-s0")
    assert cs.results("s", on="e")[0]["kl"] == cs.results("s", "local", on="e")[0]["kl"]
