import os
import subprocess
import sys
from collections import Counter

import pytest

from colorscout import OPS, ModelSpec, RunSpec, UserError, load_scout
from colorscout.config import run as run_module
from colorscout.config.recipe import PRESETS
from colorscout.config.scout_loader import parse_override
from colorscout.files import list_bundled_files


@pytest.fixture
def scout(tmp_path):
    def load_text(text, **overrides):
        (tmp_path / "s.toml").write_text(text)
        return load_scout(tmp_path / "s.toml", overrides)

    return load_text


def test_recipe_is_a_preset():
    spec = RunSpec(recipe="reference", optimizer="muon", model=ModelSpec(width=128))
    assert (spec.optimizer, spec.targets, spec.logit_scale) == ("muon", "sampled", 1)
    assert RunSpec(**PRESETS["reference"]).id == RunSpec(recipe="reference").id


def test_noise_ramp():
    noise = RunSpec(steps=1000, noise_ramp=(0.35, 0.7)).build_schedule_tables()["replacement"]
    assert noise[[0, 350, 525, 700, 999]] == pytest.approx([0, 0, 0.15, 0.3, 0.3])
    assert set(RunSpec(noise_ramp=False).build_schedule_tables()["replacement"]) == {0.3}


def test_sheet_beside_the_scout_drives_the_noise(scout, tmp_path):
    (tmp_path / "n.csv").write_text("STEP,lr,replacement::linear\n0,1,0\n2,,0.4\n")
    (run,) = scout('[defaults]\nschedule = "n.csv"\nsteps = 4').runs
    assert run.spec.build_schedule_tables()["replacement"] == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("sheet", "settings", "message"),
    [
        ("STEP,lr,momentum\n0,1,0.9", {}, "a column 'momentum'"),
        ("STEP,replacement\n0,0.1", {}, "no lr column"),
        ("STEP,lr,replacement\n0,1,0.99", {}, "more than 1"),
        ("STEP,lr,replacement\n0,1,0.1", {"noise_ramp": [0.1, 0.2]}, "both set the noise"),
        ("STEP,lr,replacement\n0,1,0.1", {"recipe": "reference"}, "fixed corpus"),
    ],
)
def test_run_refuses_a_sheet_that_it_cannot_follow(tmp_path, sheet, settings, message):
    (tmp_path / "s.csv").write_text(sheet)
    with pytest.raises(UserError, match=message):
        RunSpec.parse({"schedule": tmp_path / "s.csv", **settings}, "")


def test_op_weights(scout, tmp_path):
    def get_op_weights(sheet):
        (tmp_path / "w.csv").write_text(sheet)
        text = '[defaults]\nop_weights = "w.csv"\nsteps = 2\ntask.ops = ["mix", "darken"]'
        return scout(text).runs[0].spec.build_schedule_tables()["op_weights"].tolist()

    assert get_op_weights("STEP,Darken::linear,screen\n0,0,5\n10,4,") == [[1, 0], [1, 2]]
    for sheet, message in {
        "STEP,dakren\n0,1": "did you mean 'darken'",
        "STEP,darken\n0,-1": "line 2: darken is -1",
        "STEP,darken,mix\n0,1,0\n5,0,": "a weight of 0 at once",
    }.items():
        with pytest.raises(UserError, match=message):
            get_op_weights(sheet)


def test_fast_recipe_ends_on_the_true_task():
    rates = RunSpec(steps=100).build_schedule_tables()
    assert (rates["op_weights"][75:] == 1).all() and (rates["replacement"][75:] == 0.3).all()
    whole = [step for step in range(100) if not RunSpec(steps=100).is_bare(step)]
    assert whole == [*range(0, 92, 12), *range(92, 100)]


CHANGES = [
    {"seed": 1},
    {"steps": 4001},
    {"lr": 2.6e-4},
    {"lr": 3.4e-4},
    {"schedule": "cosine"},
    {"schedule": "wsd"},
    {"warmup": 0},
    {"warmup": 7},
    {"batch": 63},
    {"noise_ramp": False},
    {"noise_ramp": (0.1, 0.2)},
    {"noise_ramp": False, "op_weights": False, "data": "corpus"},
    {"noise_ramp": False, "op_weights": False, "data": "corpus", "corpus_lines": 5000},
    {"op_weights": False},
    {"rows": "crops"},
    {"rows": "crops", "model": {"newline_mask": False}},
    {"loss": "all"},
    {"targets": "sampled"},
    {"targets": "exact"},
    {"optimizer": "adam"},
    {"optimizer": "muon"},
    {"bare_until": 0.5},
    {"bare_until": False},
    {"muon_ratio": 1.1},
    {"logit_scale": 1},
    *({"embedding_offset": length} for length in (1, 2)),
    *({key: 1} for key in ("body_seed", "embedding_seed", "data_seed")),
    {"donor": RunSpec()},
    {"donor": RunSpec(seed=1)},
    {"donor": RunSpec(), "donor_untrained": True},
    {"targets": "sampled", "shuffle_colors": True},
    *({"targets": "sampled", "loss": "all", "proctor": weight} for weight in (0, 1, 2)),
    {"model": {"tied_readout": True}},
    *({"model": {key: 2 if key != "width" else 32}} for key in ("width", "depth", "heads")),
    *({"task": {key: 0}} for key in ("examples", "replacement", "uniform_noise")),
    {"task": {"ops": OPS[1:]}},
    {"train_examples": [3, 5]},
    *({"start": {"run": RunSpec(), "at": at}} for at in (0.5, 7)),
    {"optimizer": {"use": "muon", "momentum": 0.9}},
    *({"losses": {"a": {"use": "math:sqrt", "weight": weight}}} for weight in (1, 2)),
    *({"hooks": {"a": {"use": "math:sqrt", "at": at}}} for at in ("hook_embed", "readout")),
    *({"init": {"file": "m.safetensors", "@content": digest}} for digest in ("01", "02")),
    {"start": {"run": RunSpec(), "at": 7, "transform": "math:sqrt"}},
]


def test_every_setting_changes_the_id(monkeypatch):
    ids = [RunSpec(**change).id for change in [{}, *CHANGES]]
    monkeypatch.setattr(run_module, "NUMERICS_VERSION", run_module.NUMERICS_VERSION + 1)
    assert len({*ids, RunSpec().id}) == len(CHANGES) + 2
    assert {key for change in CHANGES for key in change} == RunSpec.model_fields.keys() - {
        "recipe",
        "evaluation",
        "binding",
    }
    assert RunSpec(evaluation={"contexts": 9, "records": 9, "snapshots": True}).id == RunSpec().id


def test_spelling_does_not_change_the_id(tmp_path):
    (tmp_path / "c.csv").write_text("step;lr:linear:lincos\n0;0,01\n125;1.0\n10000;1e-2\n")
    spec = RunSpec(lr=3e-4, logit_scale=1.0, optimizer="adam", schedule="cosine")
    same = RunSpec(
        schedule=tmp_path / "c.csv",
        optimizer="adam",
        muon_ratio=9,
        corpus_lines=1000,
        logit_scale=1,
        lr=3 * 1e-4,
        task={"ops": [op.upper() for op in reversed(OPS)]},
    )
    assert spec.id == same.id == RunSpec.model_validate_json(spec.model_dump_json()).id


def test_feature_that_is_off_changes_no_id():
    class Later(RunSpec):
        tied: bool = False
        teacher: str | None = None

    assert Later().id == RunSpec().id != Later(tied=True).id


def test_published_ids_hold_in_another_process():
    code = "import colorscout as cs; print(cs.load_scout('reference').runs[0].spec.id)"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == "cb99029943d0c2ba"


SWEEP = """
title = "Rates"
[defaults]
recipe = "reference"
seeds = [5]
model = { width = 32, depth = 2 }
[[arms]]
name = "sweep-{lr}"
round = 2
seeds = [0, 1]
sweep = { lr = [0.00562, 0.00316] }
[[arms]]
name = "{schedule}-d{model.width}"
model.depth = 6
sweep = { schedule = ["wsd"], model.width = [64, 128] }
"""


def test_arms_expand_into_labelled_runs(scout):
    runs = scout(SWEEP).runs
    assert [
        (r.label, r.round, r.spec.lr, r.spec.model.width, r.spec.model.depth) for r in runs
    ] == [
        ("sweep-0.00562-s0", 2, 0.00562, 32, 2),
        ("sweep-0.00562-s1", 2, 0.00562, 32, 2),
        ("sweep-0.00316-s0", 2, 0.00316, 32, 2),
        ("sweep-0.00316-s1", 2, 0.00316, 32, 2),
        ("wsd-d64-s5", 1, 0.00316, 64, 6),
        ("wsd-d128-s5", 1, 0.00316, 128, 6),
    ]


def test_overrides_outrank_the_file_and_rename_the_scout(scout):
    trial = scout(SWEEP, **dict(map(parse_override, ["lr=1e-3", "seed=9", "model.width = 16"])))
    assert trial.name == "s+lr=0.001+model.width=16+seed=9"
    assert [run.label for run in trial.runs] == ["sweep-0.001-s9", "wsd-d16-s9"]
    assert parse_override("schedule=wsd") == ("schedule", "wsd")


def test_scout_with_bom_and_crlf_loads(scout, tmp_path):
    (tmp_path / "w.toml").write_text(SWEEP, encoding="utf-8-sig", newline="\r\n")
    assert load_scout(tmp_path / "w.toml").runs == scout(SWEEP).runs


def test_only_selects_runs_by_glob(scout):
    chosen = scout(SWEEP).only("*-s1", "wsd-d64")
    assert [run.label for run in chosen.runs] == [
        "sweep-0.00562-s1",
        "sweep-0.00316-s1",
        "wsd-d64-s5",
    ]
    with pytest.raises(UserError, match="did you mean 'wsd-d64-s5'"):
        scout(SWEEP).only("wsd-d64-s4")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[defaults]\nstesp = 5", "unknown key 'stesp'; did you mean 'steps'"),
        ("[defaults.model]\nnewline-mask = true", "model: unknown key .* 'newline_mask'"),
        ("[defaults]\nwidth = 32", "did you mean 'model.width'"),
        ("[default]\nsteps = 5", "did you mean 'defaults'"),
        ("[defaults.optimiser]", "unknown key 'optimiser'"),
        ("steps = 5", "belongs under"),
        ("[defaults]\nsteps = true", "steps: input should be a valid integer, not True"),
        ("[defaults]\nlr = nan", "lr: input should be a finite number"),
        ("[defaults]\nlr = '0.1'", "lr: input should be a valid number"),
        ("[defaults]\nrecipe = 'quick'", "'fast' or 'reference'"),
        ("[defaults]\nschedule = 'cosin'", "did you mean 'cosine'"),
        ("[defaults]\nseed = 4294967296", "seed"),
        ("[defaults]\nseeds = 3", "seeds should be a list"),
        ("[defaults]\nmodel.width = 72", "multiple of 16"),
        ("[defaults]\ntask.ops = ['mix', 'sceen']", "did you mean 'screen'"),
        ("[defaults]\ntask.ops = ['mix']", "requires at least 2 ops"),
        ("[defaults]\ndata = 'corpus'", "needs noise_ramp = false and op_weights = false"),
        ("[defaults]\nmodel.newline_mask = false", 'set rows = "crops"'),
        ("[defaults]\nloss = 'all'\nbare_until = 0.5", 'bare_until needs loss = "answers"'),
        ("[defaults]\nembedding_offset = 1\nmodel = 'torch.nn:Identity'", "the built-in model"),
        ("[defaults]\nnoise_ramp = [0.7, 0.3]", "must start before it ends"),
        ("[defaults]\ntask.examples = 256\nevaluation.contexts = 9000", "99,000 contexts"),
        ("[defaults]\nsteps = 5\nwarmup = 6", "longer than the run"),
        ("[[arms]]\nname = 'a'\nsweep.lr = [0.1, 0.2]", "2 runs are labelled 'a-s0'"),
        ("[[arms]]\nname = 'a-{rate}'", "{rate} names no setting"),
        (f"[[arms]]\nseeds = {[*range(200)]}\nsweep.steps = {[*range(200)]}", "40,000 runs"),
        ("[defaults\n", "line 1"),
    ],
    ids=lambda text: text[:40],
)
def test_invalid_settings_are_reported(scout, text, message):
    with pytest.raises(UserError, match=message):
        scout(text)


@pytest.mark.parametrize("name", list_bundled_files("experiments"))
def test_shipped_scouts_load(name):
    assert load_scout(name).title


def test_published_scout():
    scout = load_scout("plateau")
    specs = {run.label: run.spec for run in scout.runs}
    assert len({spec.id for spec in specs.values()}) == 30
    assert Counter(run.round for run in scout.runs) == {1: 9, 2: 8, 3: 5, 4: 3, 5: 3, 6: 1, 7: 1}
    assert sum(spec.steps for spec in specs.values()) == 13_200 * (3 + 6 * 3 + 18 * 8 + 3 * 16)

    masked = {label for label, s in specs.items() if s.model.newline_mask and s.lr == 0.00316}
    assert {run.label for run in scout.only(*scout.pool).runs} == masked and len(masked) == 14
    cosine, wsd = (
        specs[label].build_schedule_tables()["lr"] for label in ("sweep-0.00316-s1", "wsd-s2")
    )
    assert cosine[[0, 660, 1320, 53_460]] == pytest.approx([3.16e-5, 0.0015958, 0.00316, 0.0015958])
    assert wsd[[330, 101_640]] == pytest.approx([3.554e-4, 2.871e-4], rel=1e-3)
    peaks = {"long-s0": 3960, "cosine-16x-s0": 1320, "staircase-16x-s0": 2640}
    assert {label: specs[label].build_schedule_tables()["lr"].argmax() for label in peaks} == peaks
