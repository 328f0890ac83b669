import threading
import time
from collections import Counter

import pandas as pd
import pytest
import torch

import colorscout as cs
from colorscout import Store, UserError
from colorscout.launch.scheduler import RunRequest
from colorscout.launch.worker import process_requests
from colorscout.model.interface import build_model
from colorscout.model.runtime import Runtime
from colorscout.model.weights import compute_fingerprints
from colorscout.tasks.color.batches import ColorBatches
from helpers.specs import create_tiny_spec

GRID = """
[[arms]]
name = "from-{donor}"
round = 2
seeds = [0, 1]
donor = "real-s7"
[[arms]]
name = "no-op"
round = 2
donor = "baseline-s{seed}"
donor_untrained = true
[[arms]]
name = "real"
seed = 7
[[arms]]
name = "baseline"
seeds = [0, 1]
"""


def get_initial_hashes(spec):
    tokens = ColorBatches(spec, "cpu").draw_batch(torch.tensor(0)).tokens
    return compute_fingerprints(build_model(spec)) | {"data": tokens.tolist()}


@pytest.mark.parametrize("part", ["body", "embedding", "data"])
def test_each_seed_changes_only_its_part(part):
    one, changed, other = (
        get_initial_hashes(create_tiny_spec(**s)) for s in ({}, {f"{part}_seed": 1}, {"seed": 1})
    )
    assert changed == one | {part: other[part]} != one


def test_seeds_that_agree_are_one_run():
    spelled_out = create_tiny_spec(seed=5, body_seed=1, embedding_seed=1, data_seed=1)
    assert spelled_out.id == create_tiny_spec(seed=1, body_seed=1).id == create_tiny_spec(seed=1).id


def test_tied_readout_is_the_embedding(tmp_path):
    spec = create_tiny_spec(model={"width": 16, "depth": 1, "heads": 2, "tied_readout": True})
    cs.run(cs.Scout("s", (cs.ScoutRun("tied", spec),)), tmp_path)
    model = cs.load_model("tied-s0", tmp_path)
    logits, states = model(cs.prompts(cs.held_out(spec.task, 1)), hidden=True)
    assert model.readout.weight is model.embedding.weight
    assert not torch.equal(model.embedding.weight, build_model(spec).embedding.weight)
    torch.testing.assert_close(logits, states[-1] @ model.embedding.weight.T * model.s_z())


def test_shuffling_keeps_each_lines_colors_and_its_punctuation():
    real, shuffled = (
        ColorBatches(
            create_tiny_spec(loss="all", targets="sampled", shuffle_colors=on), "cpu"
        ).draw_batch(torch.tensor(3))
        for on in (False, True)
    )
    real, shuffled = (torch.cat([b.tokens[:, :1], b.targets], 1) for b in (real, shuffled))
    assert torch.equal(real[:, 1::2], shuffled[:, 1::2])
    assert torch.equal(real.sort().values, shuffled.sort().values)
    assert (real != shuffled)[:, ::2].float().mean() > 0.7


@pytest.mark.parametrize("jobs", [1, 2])
def test_grid_of_transplants(tmp_path, scout_file, jobs):
    scores = {row["label"]: row for row in cs.run(scout_file(GRID), tmp_path, jobs=jobs)}
    run = {label: Store(tmp_path).find(label) for label in scores}
    assert run["no-op-s0"].id != run["baseline-s0"].id
    assert len({run[n].get_weights_path().read_bytes() for n in ("no-op-s0", "baseline-s0")}) == 1
    assert run["from-real-s7-s1"].read_result()["first_weights"] == {
        "body": run["baseline-s1"].read_result()["first_weights"]["body"],
        "embedding": compute_fingerprints(cs.load_model(run["real-s7"]))["embedding"],
    }

    report = cs.figures("tiny", tmp_path, png=False)
    effects = pd.read_csv(report.page.with_name("transplants.csv"), index_col="label")
    assert effects["family"].tolist() == ["real", "real", "no-op"]
    expected = [scores[f"from-real-s7-s{n}"]["kl"] - scores[f"baseline-s{n}"]["kl"] for n in (0, 1)]
    assert effects["kl"].tolist() == pytest.approx([*expected, 0]) and all(expected)


def test_selecting_run_includes_its_donor(cli, scout_file):
    arguments = scout_file(GRID), "--only", "from-*-s0", "--json"
    assert [row["label"] for row in cli("plan", *arguments)] == ["real-s7", "from-real-s7-s0"]
    assert len(cli("run", *arguments, "--jobs", 1, "--no-png")) == 2


def test_worker_takes_unlocked_runs_after_waiting_for_donor(tmp_path):
    store, donor, events = Store(tmp_path), create_tiny_spec(seed=7), []
    taken, free = create_tiny_spec(donor=donor), create_tiny_spec(donor=donor, seed=1)
    locks = [store.get_run(spec.id).create_lock() for spec in (donor, taken)]

    def lock_donor():
        with locks[0]:
            held.set()
            time.sleep(0.3)

    def record_event(event):
        events.append((event.kind, event.id))
        if event.kind == "waiting":
            locks[1].release()

    held = threading.Event()
    threading.Thread(target=lock_donor).start()
    held.wait()
    locks[1].acquire()
    process_requests(
        [RunRequest(spec, 12) for spec in (taken, free, donor)], store, Runtime(), record_event
    )
    assert [id_ for kind, id_ in events if kind == "started"] == [donor.id, free.id, taken.id]


def test_failed_donor_is_reported(tmp_path):
    scout = cs.Scout("s", (cs.ScoutRun("a", create_tiny_spec(donor=create_tiny_spec(lr=1e30))),))
    with pytest.raises(UserError, match=r"a-s0 is unfinished: cannot load the donor.* diverged"):
        cs.run(scout, tmp_path, jobs=1)


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("donor = 'real-s7'", "no run of an earlier round"),
        ("round = 2\ndonor = 'rael-s7'", "did you mean 'real-s7'"),
        ("round = 2\ndonor = 'real-s7'\nmodel.width = 32", "width 16"),
        ("round = 2\ndonor = 'real-s7'\nembedding_seed = 1", "keep one"),
        ("donor_untrained = true", "no donor"),
        ("shuffle_colors = true", 'needs targets = "sampled"'),
    ],
)
def test_invalid_settings_are_reported(scout_file, arm, message):
    with pytest.raises(UserError, match=message):
        cs.load_scout(scout_file(f"{GRID}[[arms]]\nname = 'x'\n{arm}"))


def test_shipped_grid_is_crossed():
    runs = [run.spec for run in cs.load_scout("transplant").runs if run.round > 1]
    cells = Counter(
        (spec.seed, spec.donor.seed, spec.donor_untrained, spec.donor.shuffle_colors)
        for spec in runs
        if spec.donor
    )
    assert len({spec.id for spec in runs}) == 31 and len(cells) == 27 + 1
