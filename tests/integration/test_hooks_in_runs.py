"""Hooks in arms and in evaluations, from training to the report."""

from pathlib import Path

import pytest
import torch

import colorscout as cs
from colorscout import UserError
from colorscout.launch.dry_run import perform_dry_run
from helpers.components import create_spec, read_weight_bytes, train_specs, write_file
from helpers.specs import RUN_OPTIONS, TINY_TOML
from helpers.training import PLAIN, TUNED, assert_same_training, train_spec

pytestmark = pytest.mark.usefixtures("working_directory")

SOURCE = """
import torch

def scale(value, x, by=0.5):
    return value * by

def scale_labelled(value, x, by=0.5):
    is_labelled = (x.fixed_random < 0.5).view(x.tokens.shape + (1,) * (value.ndim - 2))
    return value.where(~is_labelled, value * by)

def stop_gradient(value, x):
    return value.detach() if x.training else value

def center(value, x, by=1.0):
    return value - by * value.mean(0) if x.training else value

def add_noise(value, x):
    return value + 0.1 * torch.randn_like(value) * x.training

def look_ahead(value, x):
    return value.roll(-1, 1)

class RunningMean:
    mean = 0.0

    def __call__(self, value, x):
        if x.training:
            self.mean += 0.1
        return value + self.mean

class Learned(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 16)

def zero_head(model, head):
    model.blocks[0].attn.out.weight[:, 8 * head : 8 * head + 8] = 0
"""
STATES = "blocks.0.hook_resid_post"


@pytest.fixture(autouse=True)
def source_file(working_directory):
    write_file("mine.py", SOURCE)
    write_file("ramp.csv", "STEP,lr,h.by::linear\n0,1,0.5\n12,1,1.7")
    write_file("from-zero.csv", "STEP,lr,h.by\n0,1,0\n12,1,1")


def create_hooked_spec(name, at=STATES, options=None, **settings):
    return create_spec(
        hooks={"h": {"use": f"mine.py:{name}", "at": at, **(options or {})}}, **settings
    )


def test_hook_acts_in_training_and_in_scoring():
    spec = create_hooked_spec(
        "scale", schedule="ramp.csv", evaluation={"contexts": 4, "records": 2, "snapshots": True}
    )
    row, contexts = train_specs(spec), cs.held_out(spec.task, 4)
    assert [point["h.by"] for point in cs.Store().find("r0").curve()] == pytest.approx(
        [0.5, 1, 1.6]
    )
    for step, factor in (6, 1), (None, 1.6):
        model, bare = (cs.load_model("r0", step=step, hooks=hooks) for hooks in ({}, {"h": False}))
        expected = cs.predict(
            bare, contexts, lambda layer, h, _, by=factor: h * by if layer == 1 else h
        )
        torch.testing.assert_close(cs.predict(model, contexts), expected, atol=1e-5, rtol=0)
    assert row["kl"] == pytest.approx(cs.score(contexts, expected)["kl"], abs=1e-5)
    direct = model(cs.prompts(contexts))[:, -1].double().softmax(-1)[:, :216]
    torch.testing.assert_close(direct, expected, atol=1e-5, rtol=0)


def test_stopped_gradient_leaves_lower_layers_untrained():
    spec = create_hooked_spec("stop_gradient")
    trainer = train_spec(spec, PLAIN)
    first, last = trainer.initial_state.weights, trainer.state_dict().weights
    changed = {name for name in first if not torch.equal(first[name], last[name])}
    assert {name.partition(".attn")[0].partition(".mlp")[0] for name in changed} == {
        "blocks.1",
        "readout.weight",
        "s_z.stored",
    }


@pytest.mark.parametrize(
    "settings", [{}, {"task": {"use": "urn", "length": 8}}, {"recipe": "reference"}]
)
def test_resumed_run_with_a_hook_equals_an_unbroken_one(settings):
    spec = create_hooked_spec(
        "scale_labelled", "blocks.*.attn.hook_z", schedule="ramp.csv", **settings
    )
    unbroken = train_specs(spec, store="unbroken")
    train_specs(spec, until=5)
    assert read_weight_bytes(train_specs(spec)) == read_weight_bytes(unbroken, "unbroken")


def test_compiled_step_with_hooks_matches_the_eager_one():
    at = ["blocks.0.attn.hook_z", "blocks.0.mlp.hook_post", STATES]
    spec = create_hooked_spec(
        "scale_labelled", at, schedule="ramp.csv", model={"width": 16, "depth": 1, "heads": 2}
    )
    assert_same_training(spec, train_spec(spec, TUNED), train_spec(spec, PLAIN), 1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("scale_labelled", {}, False),
        ("center", {"schedule": "from-zero.csv"}, True),
        ("add_noise", {}, True),
    ],
)
def test_threads_split_a_batch_only_if_its_rows_are_independent(name, settings, expected):
    result = perform_dry_run(create_hooked_spec(name, **settings))
    assert (result.error, result.behavior.needs_whole_batch) == (None, expected)


@pytest.mark.parametrize(
    ("name", "at", "message"),
    [
        ("look_ahead", STATES, "the hook look_ahead .* sees later positions"),
        ("RunningMean", STATES, "the hook RunningMean .* cannot be stored"),
        ("Learned", STATES, "has trainable parameters"),
        ("scale", "blocks.7.mlp", "no submodule of NGPT matches 'blocks.7.mlp'"),
        ("scale", "blocks", "never calls blocks"),
        ("scale", None, "a hook needs `at`"),
    ],
)
def test_unusable_hook_is_refused_before_training(name, at, message):
    with pytest.raises(ValueError, match=message):
        train_specs(create_hooked_spec(name, at))
    assert not [*Path().glob("runs/by-id/*/curve.csv")]


def test_id_covers_a_hook_and_ignores_one_that_is_off():
    ids = {
        create_hooked_spec("scale", at, {"by": by}).id
        for at in (STATES, "hook_embed")
        for by in (1, 2)
    }
    assert len(ids) == 4 and create_spec(hooks={"h": False}).id == create_spec().id


def test_evaluation_adds_replaces_and_removes_hooks(cli):
    Path("s.toml").write_text(
        f"""{TINY_TOML}
        hooks.h = {{ use = "mine.py:scale_labelled", at = "{STATES}", by = -1 }}
        [evaluations]
        off.hooks.h = false
        replaced.hooks.h = {{ use = "mine.py:scale_labelled", at = "{STATES}", by = 1 }}
        undone.hooks.again = {{ use = "mine.py:scale_labelled", at = "{STATES}", by = -1 }}
        """
    )
    (row,) = cli("run", "s.toml", *RUN_OPTIONS, "--json")
    kls = [
        cli("score", "s.toml/s-s0", "--on", on, "--json")["kl"]
        for on in ("off", "replaced", "undone")
    ]
    assert kls == pytest.approx([kls[0]] * 3, abs=1e-5) and abs(kls[0] - row["kl"]) > 0.01
    changed = cli("score", "s.toml/s-s0", "--on", "replaced", "--set", "hooks.h.by=-1", "--json")
    assert changed["kl"] == pytest.approx(row["kl"], abs=1e-5)


def test_store_alone_never_runs_a_hook(monkeypatch):
    row = train_specs(spec := create_hooked_spec("scale"))
    monkeypatch.setattr("colorscout.config.trust._trusted_specs", {})
    monkeypatch.setattr("colorscout.components.component._trusted_code", {})
    with pytest.raises(UserError, match=r"the hook h .* is part of this model"):
        cs.load_model("r0")
    model, contexts = cs.load_model("r0", hooks={"h": "mine.py:scale"}), cs.held_out(spec.task, 4)
    assert cs.score(contexts, cs.predict(model, contexts))["kl"] == pytest.approx(row["kl"])


def test_branch_transforms_its_trunk_weights_and_trains_zero_vectors():
    trunk, evaluation = create_spec(), {"contexts": 4, "records": 2, "snapshots": True}
    start = {"run": trunk, "transform": {"use": "mine.py:zero_head", "head": 1}}
    train_specs(trunk, create_spec(start=start, steps=14, evaluation=evaluation))
    expected = cs.load_model("r0").state_dict()
    expected["blocks.0.attn.out.weight"][:, 8:] = 0
    torch.testing.assert_close(cs.load_model("r1", step=12).state_dict(), expected, atol=0, rtol=0)
    norms = cs.load_model("r1").blocks[0].attn.out.weight.norm(dim=0)
    torch.testing.assert_close(norms, torch.ones(16))
