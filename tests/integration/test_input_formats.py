"""Input as it comes from NumPy, torch, a shell or a spreadsheet."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest

import colorscout as cs
from colorscout import UserError
from colorscout.config.scout_loader import parse_override
from helpers.specs import create_tiny_spec


@pytest.mark.parametrize(
    "softmax",
    [
        lambda logits: logits.bfloat16().softmax(-1),
        lambda logits: logits.bfloat16().softmax(-1).float(),
        lambda logits: logits.requires_grad_().softmax(-1),
    ],
)
def test_answers_accept_model_tensors(softmax):
    contexts = cs.held_out(cs.TaskSpec(), 20)
    logits = (cs.predictive(contexts.task, contexts) + 1e-9).log().float()
    assert cs.score(contexts, softmax(logits))["kl"] == pytest.approx(0, abs=0.002)


def test_settings_accept_numpy_and_shell_numbers():
    assert create_tiny_spec(seed=np.int64(1), steps=1e3, lr=np.float64(0.01)) == create_tiny_spec(
        seed=1, steps=1000, lr=0.01
    )
    assert parse_override("lr=.001") == ("lr", 0.001)
    assert parse_override("task.ops=mix,screen") == ("task.ops", ["mix", "screen"])
    with pytest.raises(UserError, match="did you mean 'validation'"):
        cs.held_out(cs.TaskSpec(), draw="valid")


def test_sheet_of_real_rates_is_ambiguous_unless_the_peak_is_one(tmp_path, scout_file):
    (tmp_path / "s.csv").write_text("STEP,lr::linear\n0,0.0002\n5,0.004\n12,0.001")
    with pytest.raises(UserError, match="lr = 1"):
        cs.load_scout(scout_file("schedule = 's.csv'"))
    cs.run(scout := scout_file("schedule = 's.csv'\nlr = 1"), tmp_path, jobs=1)
    assert cs.curves(scout, tmp_path)["lr"][2] == pytest.approx(0.004)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x | {"a": x["b"], "b": x["a"]}, "which it cannot"),
        (lambda x: x | {"op": (x["op"] + 1) % 11}, "which it cannot"),
        (lambda x: x | {"rho": np.array(0.1)}, "rho"),
    ],
)
def test_contexts_that_contradict_themselves_are_refused(tmp_path, damage, message):
    cs.save_contexts(cs.held_out(cs.TaskSpec(), 20), tmp_path / "good.npz")
    np.savez(tmp_path / "bad.npz", **damage(dict(np.load(tmp_path / "good.npz"))))
    assert len(cs.load_contexts(tmp_path / "good.npz")) == 220
    with pytest.raises(UserError, match=message):
        cs.load_contexts(tmp_path / "bad.npz")


def test_output_survives_non_unicode_terminal():
    command = [sys.executable, "-m", "colorscout", "schedule", "cosine"]
    assert subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


def test_running_out_of_memory_is_a_plain_error(scout_file, tmp_path):
    scout = scout_file("loss = 'all'\ntargets = 'exact'")
    ended = subprocess.run(
        [sys.executable, "-m", "colorscout", "run", scout, "--set", "batch=65536", "--eager"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2 and "memory" in ended.stderr and "Traceback" not in ended.stderr
