import json
import subprocess
import sys

import pytest

import colorscout as cs
from colorscout import Placement, Scout, ScoutRun, Store
from colorscout.launch.attempts import BillingInfo
from colorscout.launch.execute import execute_request
from colorscout.launch.gpus import GPUS, get_price
from colorscout.launch.plans import estimate_wall_seconds
from colorscout.launch.scheduler import RunRequest
from colorscout.model.runtime import Runtime
from helpers.specs import create_tiny_spec

L4 = 0.000222 + 2 * 0.0000131 + 4 * 0.00000222


def test_gpu_prices():
    assert get_price("L4") == pytest.approx(0.93 / 3600, rel=0.01)
    assert get_price("L40S") == pytest.approx(2.08 / 3600, rel=0.01)
    assert Placement(gpus=["l4", "L40S"]).price == get_price("L40S")
    assert Placement(gpus=["L4", "H100"]).price == pytest.approx(L4 - 0.000222 + 0.001097)


@pytest.mark.parametrize(
    ("asked", "device", "billed"),
    [
        (["H100"], "NVIDIA H200", "H100"),
        (["L4", "H100"], "NVIDIA H200", "H100"),
        (["L40S", "L4"], "NVIDIA L4", "L4"),
        (["A100-40GB"], "NVIDIA A100-SXM4-80GB", "A100-40GB"),
        (["A100-40GB", "A100-80GB"], "NVIDIA A100 80GB PCIe", "A100-80GB"),
        (["T4", "RTX-PRO-6000"], "NVIDIA RTX PRO 6000 Blackwell", "RTX-PRO-6000"),
    ],
)
def test_run_is_priced_by_the_gpu_that_was_requested(asked, device, billed):
    assert Placement(gpus=asked).get_billed_gpu(device) == billed


def test_times_come_only_from_the_same_kind_of_device(tmp_path):
    run = Store(tmp_path).get_run(create_tiny_spec().id)
    execute_request(
        RunRequest(create_tiny_spec(), 12),
        Store(tmp_path),
        Runtime(),
        lambda event: None,
        BillingInfo("fc-1", "L4", L4),
    )
    result = run.read_result()
    assert result["dollars"] == pytest.approx(L4 * result["seconds"])
    result["sittings"][0]["processor"] = "NVIDIA L4"
    result |= {"format": 1, "step_seconds": 0.5, "seconds": 12 * 0.5 + 40, "dollars": 1.234}
    (run.directory / "result.json").write_text(json.dumps(result))

    scout = Scout(
        "s", (ScoutRun("a", create_tiny_spec()), ScoutRun("b", create_tiny_spec(steps=100)))
    )
    done, new = cs.plan(scout, tmp_path)
    assert (done["modal_dollars"], done["modal_estimate"]) == (0, None)
    assert (new["estimate"], new["modal_estimate"]) == ("guessed", "measured")
    assert (new["modal_seconds"], new["modal_dollars"]) == pytest.approx((90, 90 * L4))
    _, new = cs.plan(scout, tmp_path, Placement(gpus=["A100"]))
    assert new["modal_estimate"] == "guessed"

    Store(tmp_path).record_scout(scout)
    assert "that cost $1.23" in cs.figures(scout, tmp_path, png=False).page.read_text()


def test_plan_of_a_round(cli):
    rows = cli("plan", "plateau", "--round", 2, "--json")
    assert [row["modal_seconds"] for row in rows] == [105_600 * 0.025 + 180] * 8
    assert "8 to train" in (shown := cli("plan", "plateau", "--round", 2).stdout)
    assert "47 min, guessed" in shown and "$5.80" in shown


def test_nothing_local_imports_modal(tmp_path, scout_file):
    commands = [[name, str(scout_file())] for name in ("plan", "run", "results", "status", "fetch")]
    commands[1].append("--no-png")
    code = f"""
import sys
sys.modules["modal"] = None
from colorscout.cli import main
for command in {commands}:
    main(command, standalone_mode=False)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_wall_time_follows_the_jobs_and_the_waves():
    rows = [{"wave": 0, "modal_seconds": seconds} for seconds in (10, 30, 10, 10)]
    rows.append({"wave": 1, "modal_seconds": 5})
    assert [estimate_wall_seconds(rows, jobs) for jobs in (1, 2, 10)] == [65, 35, 35]
    assert estimate_wall_seconds([], 3) == 0


def test_each_gpu_has_its_own_estimate(cli):
    seconds = {
        gpu: cs.plan("replication", placement=Placement(gpus=[gpu]))[0]["modal_seconds"]
        for gpu in GPUS
    }
    assert seconds["T4"] > seconds["L4"] > seconds["A100"] > seconds["H100"]
    shown = " ".join(cli("plan", "plateau", "--round", 2, "--jobs", 4).stdout.split())
    assert "about 94 min with up to 4 at once, which is 6.3 h of GPU time" in shown


def test_only_selected_runs_are_checked_against_the_memory_limit(cli):
    assert cli("plan", "plateau-mini", "--round", 6, "--set", "batch=4096", "--json")
    assert "masked-s0" in cli("plan", "plateau-mini", "--set", "batch=4096", code=2).stderr
