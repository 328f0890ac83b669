"""Models as files: export, save, load, and runs that start from one."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import colorscout as cs
from colorscout import UserError
from helpers.components import (
    COMPONENT_SOURCE,
    create_spec,
    read_weight_bytes,
    train_specs,
    write_file,
)
from helpers.paths import ROOT
from helpers.specs import RUN_OPTIONS, TINY_TOML

pytestmark = pytest.mark.usefixtures("working_directory")

CONTEXTS = cs.held_out(cs.TaskSpec(), 2)
SCALED_SOURCE = """
class Scaled(Net):
    def __init__(self, vocabulary, logit_scale, hidden):
        super().__init__(vocabulary, hidden)
        self.logit_scale = logit_scale

    def forward(self, tokens):
        return self.logit_scale * super().forward(tokens)

class Scale:
    def __init__(self):
        self.signs = torch.randn(12).sign()

    def __call__(self, value, x, by):
        return value * self.signs * by
"""
SHAPE = {"width": 16, "depth": 2, "heads": 2}


def assert_same_answers(first, second, contexts=CONTEXTS):
    assert torch.equal(cs.predict(first, contexts), cs.predict(second, contexts))


def test_exported_model_opens_without_a_store(cli):
    cli("export", "passline/passline-s0", "--store", ROOT / "results", "--out", "m.safetensors")
    original = cs.load_model("passline/passline-s0", ROOT / "results")
    assert_same_answers(cs.load_model("m.safetensors"), original)
    (model := cs.NGPT()).load_state_dict(safetensors.torch.load_file("m.safetensors"))
    assert_same_answers(model, original)
    with safetensors.safe_open("m.safetensors", "pt") as file:
        description = json.loads(file.metadata()["colorscout"])
    assert (description["model"]["width"], description["run"]["step"]) == (64, 17_000)
    assert description["run"]["settings"]["task.examples"] == 3


def test_saved_model_keeps_its_settings():
    model = cs.NGPT(5, 24, 3, 3, newline_mask=False, tied_readout=True, logit_scale=2)
    cs.save_model(model, "m.safetensors")
    loaded = cs.load_model(Path("m.safetensors"))
    assert_same_answers(loaded, model, cs.held_out({"use": "urn", "symbols": 4, "length": 6}, 3))
    assert loaded.readout.weight is loaded.embedding.weight and not loaded.newline_mask


def test_model_that_settings_cannot_rebuild_needs_an_instance():
    def create_model():
        del (model := cs.NGPT(**SHAPE)).blocks[1]  # the other block keeps a step size of 1/2
        return model

    cs.save_model(model := create_model(), "m.safetensors")
    with pytest.raises(UserError, match="give load_model its class, or an instance"):
        cs.load_model("m.safetensors")
    assert_same_answers(cs.load_model("m.safetensors", model=create_model()), model)


def test_custom_model_and_its_hook_survive_export(cli, monkeypatch):
    write_file("own.py", COMPONENT_SOURCE + SCALED_SOURCE)
    write_file("helper.py", "POWER = 2")
    write_file("ramp.csv", "STEP,lr,h.by\n0,1,1\n12,1,3")
    settings = (
        "logit_scale = 3\nschedule = 'ramp.csv'\nhooks.h = { use = 'own.py:Scale', at = 'rnn' }\n"
    )
    write_file(
        "s.toml",
        TINY_TOML
        + "seed = 4\n"
        + settings
        + "[[arms]]\nmodel = { use = 'own.py:Scaled', hidden = 12 }",
    )
    cli("run", "s.toml", *RUN_OPTIONS)
    cli("export", "s.toml/s-s4", "--out", "m.safetensors")
    original = cs.load_model("s.toml/s-s4")
    monkeypatch.setattr("colorscout.components.component._trusted_code", {})
    with pytest.raises(UserError, match=r"holds a own.py:Scaled"):
        cs.load_model("m.safetensors")
    with pytest.raises(UserError, match=r"the hook h .* is part of this model"):
        cs.load_model("m.safetensors", model="own.py:Scaled")
    assert_same_answers(
        cs.load_model("m.safetensors", model="own.py:Scaled", hooks={"h": "own.py:Scale"}), original
    )


def test_save_replaces_only_a_model():
    safetensors.torch.save_file({"data": torch.ones(2)}, "data.safetensors")
    with pytest.raises(UserError, match="is not a model that colorscout saved"):
        cs.save_model(cs.NGPT(**SHAPE), "data.safetensors")
    assert [*safetensors.torch.load_file("data.safetensors")] == ["data"]
    for _ in range(2):
        cs.save_model(model := cs.NGPT(**SHAPE), "m.safetensors")
    assert_same_answers(cs.load_model("m.safetensors"), model)
    Path("m.safetensors").write_bytes(Path("m.safetensors").read_bytes()[:-1] + b"\x7f")
    with pytest.raises(UserError, match="do not match their checksum"):
        cs.load_model("m.safetensors")


def test_run_from_its_own_first_weights_trains_alike():
    evaluation = {"contexts": 4, "records": 2, "snapshots": True}
    original = train_specs(create_spec(evaluation=evaluation, logit_scale=5), store="original")
    cs.save_model(cs.load_model("r0", "original", step=0), "m.safetensors")
    spec = create_spec(init="m.safetensors")
    Path("m.safetensors").unlink()  # the spec has read it
    train_specs(spec, until=3)
    assert read_weight_bytes(train_specs(spec)) == read_weight_bytes(original, "original")


def test_id_covers_the_content_and_not_the_name():
    cs.save_model(model := cs.NGPT(**SHAPE), "a.safetensors")
    safetensors.torch.save_file(model.state_dict(), "b.safetensors")
    first, second = (cs.RunSpec(init=f"{name}.safetensors") for name in "ab")
    assert first.id == second.id and first.model == cs.ModelSpec(**SHAPE)
    model.embedding.weight.data[0, 0] += 1e-3
    cs.save_model(model, "a.safetensors")
    assert cs.RunSpec(init="a.safetensors").id != first.id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"heads": 4}}, "model.heads is 4, but 2 in m.safetensors"),
        (
            {"model": {"tied_readout": True}},
            "the readout and the embedding of m.safetensors differ",
        ),
        ({"init": "absent.safetensors"}, "there is no file absent.safetensors"),
        ({"init": "text.safetensors"}, "is not a safetensors file"),
        ({"body_seed": 1}, "body_seed has no effect"),
        ({"task": "urn"}, "does not fit the run's model or task"),
    ],
)
def test_unusable_init_is_refused(settings, message):
    cs.save_model(cs.NGPT(**SHAPE, embedding_offset=1), "m.safetensors")
    Path("text.safetensors").write_text("weights")
    with pytest.raises(ValueError, match=message):
        train_specs(create_spec(**{"init": "m.safetensors"} | settings))


def test_scout_reads_init_beside_its_file_and_branches(cli):
    Path("project").mkdir()
    cs.save_model(model := cs.NGPT(**SHAPE), "project/m.safetensors")
    arms = "[[arms]]\nname = '{init}'\n[[arms]]\nname = 'b'\nround = 2\nsteps = 14\nstart = 'm-s0'"
    write_file(
        "project/s.toml",
        f"{TINY_TOML}init = 'm.safetensors'\n[evaluations.first]\nstep = 0\n{arms}",
    )
    cli("run", "project/s.toml", *RUN_OPTIONS)
    shutil.rmtree("project")
    assert_same_answers(cs.load_model("m-s0", step=0), model)
    assert [row["label"] for row in cs.results("s")] == ["m-s0", "b-s0"]
