"""Every feature of the harness, on tasks other than the color task."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import colorscout as cs
from colorscout.model.ngpt import normalize_weights
from colorscout.tasks.api import build_run_model, load_task
from colorscout.tasks.sequence.dirichlet import Urn
from colorscout.tasks.sequence.hmm import Mess3
from colorscout.tasks.sequence.instance import TaskInstance
from colorscout.tasks.streams import Stream
from colorscout.training.loop import create_backend
from helpers.components import create_spec, train_specs
from helpers.processes import run_script
from helpers.specs import RUN_OPTIONS, TINY_TOML, create_tiny_spec, read_weight_file
from helpers.tasks import write_coins
from helpers.training import PLAIN, TUNED, OperationTrace, assert_same_training, train_spec

pytestmark = pytest.mark.usefixtures("working_directory")

URN = {"use": "urn", "symbols": 4, "length": 12}
URN_TOML = TINY_TOML + "task = { use = 'urn', symbols = 4, length = 12 }\n"


def test_scores_match_a_hand_calculation():
    contexts = cs.held_out(
        {"use": write_coins("length, scored_positions = 2, [1]"), "bias": 0.75}, 2
    )
    contexts = replace(contexts, tokens=torch.tensor([[1, 1], [0, 1]]))
    scores = cs.score(contexts, np.full((2, 2, 2), 0.5))
    # After one token, Bayes gives the same token 0.75² + 0.25² = 0.625.
    assert scores["kl"] == pytest.approx(0.625 * math.log(1.25) + 0.375 * math.log(0.75))
    assert scores["loss"] == pytest.approx(math.log(2))
    assert scores["bayes_loss"] == pytest.approx(-math.log(0.625 * 0.375) / 2)
    assert scores["by_position"]["kl"] == pytest.approx([0, scores["kl"]])
    assert scores["eem"] is scores["pass_line"] is None


@pytest.mark.parametrize("targets", ["sampled", "predictive"])
def test_training_matches_a_plain_pytorch_loop(targets):
    task = write_coins("scored_positions = slice(3, None)")
    optimizer = {"use": "torch.optim:SGD"}
    Path("flat.csv").write_text("STEP,lr\n0,1\n10,1")
    spec = create_spec(task=task, targets=targets, optimizer=optimizer, schedule="flat.csv", lr=0.1)
    row = train_specs(spec)
    model, instance = build_run_model(spec), TaskInstance(spec.task.component)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(spec.steps):
        tokens = instance.sample_sequences(spec.batch, (Stream.TRAINING, spec.seed, step))
        labels = torch.tensor(
            tokens if targets == "sampled" else instance.compute_predictive(tokens)
        )
        logits = model(F.pad(torch.tensor(tokens[:, :-1]), (1, 0), value=2))
        sgd.zero_grad()
        F.cross_entropy(logits[:, 3:, :2].flatten(0, 1), labels[:, 3:].flatten(0, 1)).backward()
        sgd.step()
        normalize_weights(model.param_groups())
    torch.testing.assert_close(
        cs.load_model(row["id"]).state_dict(), model.state_dict(), atol=1e-4, rtol=0
    )


def test_training_batches_avoid_held_out_sequences():
    spec = create_tiny_spec(task={"use": "urn", "symbols": 50, "length": 20}, batch=250)
    batches = [load_task(spec.task).create_batches(spec, "cpu", flag) for flag in (False, True)]
    rows = [source.get_batch(step).tokens for source in batches for step in range(3)]
    rows += [cs.prompts(cs.held_out(spec.task, 600, draw)) for draw in ("test", "validation")]
    assert len(torch.cat(rows).unique(dim=0)) == 2700
    assert cs.held_out(spec.task, 300).tokens.equal(cs.held_out(spec.task, 600).tokens[:300])


def test_pause_branch_screen_and_evaluate(cli):
    Path("s.toml").write_text(
        URN_TOML
        + """
        [evaluations]
        general = { task.pool = false, task.length = 20 }
        chain = { task = { use = "markov", states = 4, length = 5 } }
        edited = { edit = { use = "project_out", direction = 0 }, step = 0.5 }
        [[arms]]
        name = "pool{task.pool}"
        seeds = [0, 1]
        sweep.task.pool = [2, 8]
        [[arms]]
        name = "branch"
        round = 2
        task.pool = 2
        start = { run = "pool2-s0", at = 5 }
        [[arms]]
        name = "screened"
        seeds = [0, 1]
        screen.at = 0.5
        """
    )
    cli("run", "s.toml", "--until", 4, *RUN_OPTIONS)
    rows = cli("run", "s.toml", *RUN_OPTIONS, "--json")
    assert len(rows) == 6 and all(row["eem"] is None and row["kl"] > 0 for row in rows)
    assert read_weight_file("runs", "branch-s0") == read_weight_file("runs", "pool2-s0")
    contexts = cs.held_out(URN | {"length": 20}, 4)
    expected = cs.score(contexts, cs.predict(cs.load_model("pool8-s1"), contexts))
    assert cli("score", "pool8-s1", "--on", "general", "--json")["kl"] == pytest.approx(
        expected["kl"]
    )
    assert cs.results("s.toml", on="general")[0]["eem"] is None
    assert {"loss", "bayes_loss", "task.pool"} <= set(cs.table("s.toml", by="arm"))
    assert "Bayes loss" in cli("results", "s.toml", "--by", "arm").stdout

    assert "different contexts" in cli("compare", "pool2", "pool8", code=2).stderr
    arms = cli("compare", "pool2", "pool8", "--on", "general", "--json")
    kls = cs.table("s.toml", on="general").groupby("arm")["kl"].mean()
    assert arms["kl"]["difference"] == pytest.approx(kls["pool8"] - kls["pool2"])
    assert "wins" in cli("compare", "pool2-s0", "pool2-s1").stdout
    assert (
        "another vocabulary" in cli("score", "pool2-s0", "--set", "task.symbols=5", code=2).stderr
    )

    report = cs.figures("s.toml", png=False)
    assert {"by-position", "curves", "evaluations-by-task-pool"} <= report.figures.keys()
    text = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", "", report.page.read_text())
    assert "Bayes" in text and not re.search(r"(?i)color(?!scout)|eem|\bops?\b", text)


def test_exchange_files_round_trip(cli):
    Path("s.toml").write_text(URN_TOML)
    (row,) = cli("run", "s.toml", *RUN_OPTIONS, "--json")
    cli(
        "sample",
        "--task",
        "{use='urn', symbols=4, length=12}",
        "--draw",
        "test",
        "-n",
        4,
        "--out",
        "c.npz",
    )
    np.savez("bare.npz", tokens=(tokens := np.load("c.npz")["tokens"]))
    for _ in range(2):
        cli("predict", "s-s0", "--contexts", "bare.npz", "--out", "a.npy")
    assert np.load("a.npy").shape == (4, 12, 4)
    for arguments in (
        ("s-s0", "--contexts", "bare.npz"),
        ("--contexts", "c.npz", "--answers", "a.npy"),
    ):
        assert cli("score", *arguments, "--json")["kl"] == pytest.approx(row["kl"])
    assert cli("ceiling", "--contexts", "c.npz", "--json")["bayes_loss"] == pytest.approx(
        row["bayes_loss"]
    )
    assert (
        cli("compare", "s-s0", "a.npy", "--contexts", "bare.npz", "--json")["kl"]["difference"] == 0
    )
    assert "name the sequence task" in cli("ceiling", "--contexts", "bare.npz", code=2).stderr
    np.savez("bare.npz", tokens=tokens + 1)
    assert "include 4" in cli("score", "s-s0", "--contexts", "bare.npz", code=2).stderr
    np.savez("bare.npz", tokens=np.ones((1, 10), int))
    assert (
        "is impossible"
        in cli("ceiling", "--contexts", "bare.npz", "--task", "rrxor", code=2).stderr
    )


def test_stored_task_is_never_executed_and_an_edit_retrains(cli):
    write_coins("def __init__(self):\n    self.bias = float(open('bias').read()); open('ran', 'w')")
    Path("bias").write_text("0.8")
    Path("s.toml").write_text(TINY_TOML + "task = 'coins.py:Mine'\nseeds = [0, 1]")
    first, _ = cli("run", "s.toml", *RUN_OPTIONS, "--json")
    cs.save_contexts(cs.held_out("coins.py:Mine", 3), "c.npz")
    Path("ran").unlink()
    script = (
        "import colorscout as cs; cs.figures('s', png=False); cs.load_model('s-s0'); "
        "cs.compare('s-s0', 's-s1')"
    )
    _, errors = run_script(f"{script}; cs.load_contexts('c.npz')")
    assert "reading a file never runs code" in errors
    assert not Path("ran").exists()

    Path("bias").write_text("0.9")
    second, _ = cli("run", "s.toml", *RUN_OPTIONS, "--json")
    assert second["bayes_loss"] != first["bayes_loss"]
    assert "Bayes losses" in cli("compare", first["id"], second["id"], code=2).stderr


def test_evaluation_with_a_wrong_predictive_is_refused(cli):
    write_coins(
        "def sample_sequences(self, count, rng):\n    return Coins(0.8).sample_sequences(count, "
        "rng)"
    )
    Path("s.toml").write_text(
        TINY_TOML + "task = 'coins.py:Mine'\n[evaluations.e]\ntask.bias = 0.6"
    )
    assert "not calibrated" in cli("run", "s.toml", *RUN_OPTIONS, code=2).stderr
    assert "not calibrated" in cli("score", "s.toml/s-s0", "--set", "task.bias=0.7", code=2).stderr


def test_custom_model_loss_and_task_instance():
    class Subclass(cs.NGPT):
        def __init__(self, vocabulary):
            super().__init__(vocabulary, width=8, depth=1, heads=1)

    def compute_penalty(x):
        assert x.logits.shape[1:] == (16, 300)
        return (x.states[1][..., 0].square() * (x.random < 0.5)).mean()

    task = Urn(symbols=300, length=16)
    row = train_specs(create_spec(task=task, model=Subclass, losses={"axis": compute_penalty}))
    assert not cs.load_model(row["id"]).newline_mask  # or token 219 would hide the past
    with pytest.raises(cs.UserError, match=r"x\.op is defined only for the color task"):
        train_specs(create_spec(task=URN, losses={"op": lambda x: x.op.sum()}))


def test_probe_recovers_beliefs_that_the_states_hold():
    class Oracle(torch.nn.Module):
        def forward(self, tokens, hidden=False):
            beliefs = Mess3().compute_beliefs(tokens[:, 1:].numpy())
            states = (
                F.pad(torch.tensor(beliefs), (0, 0, 1, 0))
                @ torch.arange(15.0).sin().view(3, 5).double()
            )
            return torch.zeros(*tokens.shape, 4), [torch.zeros_like(states), states]

    table = cs.probe(Oracle(), cs.held_out("mess3", 500)).set_index("layer")
    assert table["r2"].to_dict() == pytest.approx({0: 0, 1: 1, "all": 1}, abs=0.005)
    with pytest.raises(cs.UserError, match="no compute_beliefs"):
        cs.probe(cs.NGPT(9), cs.held_out("urn", 5))


@pytest.mark.parametrize(
    "function", [cs.analyze, cs.leak_by_op, lambda c: cs.removal(cs.NGPT(9), c, "mix")]
)
def test_color_measurements_refuse_other_tasks(function):
    with pytest.raises(cs.UserError, match="only for the color task"):
        function(cs.held_out("urn", 2))


def test_scout_with_both_kinds_of_task(cli):
    Path("s.toml").write_text(
        TINY_TOML
        + "[report]\nprobe = ['mess3']\n"
        + "[[arms]]\nname = '{task}'\nsweep.task.use = ['color', 'mess3']"
    )
    output = cli("run", "s.toml", *RUN_OPTIONS).stdout
    assert "EEM" in output and "Bayes loss" in output
    assert {
        "curves",
        "final-scores",
        "curves-sequence-tasks",
        "beliefs-sequence-tasks",
    } <= cs.figures("s.toml", png=False).figures.keys()
    assert cs.load_scout("s.toml").runs[0].spec.id == create_tiny_spec().id
    assert cs.table("s.toml")[["eem", "loss"]].isna().to_numpy().tolist() == [
        [False, True],
        [True, False],
    ]


def test_lr_finder_suggests_a_rate():
    scout = cs.Scout("s", [cs.ScoutRun("a", create_tiny_spec(task="mess3", steps=60, batch=32))])
    result = cs.lr_find(
        scout, finder=cs.FinderSpec(steps=30, min=1e-4, max=10), compiled=False, threads=1
    )
    assert result["low"] < result["suggestion"] < result["high"]


def test_compiled_step_matches_eager_step():
    spec = create_tiny_spec(task=URN, model={"width": 16, "depth": 1, "heads": 2})
    assert_same_training(spec, train_spec(spec, TUNED), train_spec(spec, PLAIN), tolerance=2e-3)


def test_device_step_repeats_the_same_operations():
    """Then a CUDA graph can replay it, with only the host's part left outside."""
    backend = create_backend(create_tiny_spec(task=URN), replace(PLAIN, device="meta"))
    traces = []
    for step in range(2):
        backend.trainer.batches.prepare_step(step)
        with OperationTrace() as trace:
            backend.run_device_step(is_bare=False)
        traces.append(trace.calls)
    assert traces[0] == traces[1] and trace.devices == {"meta"}


def test_scoring_shares_one_instance_of_a_task_and_training_has_another(monkeypatch):
    roles_by_instance, sample = {}, TaskInstance.sample_sequences

    def record_role(instance, count, key):
        if events:  # so the dry run is over
            roles_by_instance.setdefault(instance, set()).add(Stream(key[0]).name)
        return sample(instance, count, key)

    events = []
    monkeypatch.setattr(TaskInstance, "sample_sequences", record_role)
    train_specs(create_spec(task=write_coins()), report=events.append)
    roles = sorted(map(sorted, roles_by_instance.values()))
    assert roles == [["TEST", "VALIDATION", "VALIDATION_LOSS"], ["TRAINING"]]
