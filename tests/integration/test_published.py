"""`results/` holds what the shipped scouts describe today, and the docs quote it."""

import shutil
from statistics import fmean

import pytest

import colorscout as cs
from colorscout.formatting import format_number
from colorscout.report.data import load_report_data
from helpers.paths import ROOT

RESULTS = ROOT / "results"
SCOUTS = [
    *("ablation", "headline", "passline", "plateau-mini", "proctor", "question-hsvmix"),
    *("question-noise", "question-ops", "question-width", "quick", "record", "replication"),
    *("anchoring", "calibrated", "labels", "screening", "transplant"),
    *("mess3", "urn", "markov", "diversity", "lengths", "routing"),
]
UNFINISHED = {"routing": ["anchor-s0", "anchor-s1", "relearn-anchor-s0", "relearn-anchor-s1"]}


def test_published_scout_list_is_complete():
    assert sorted(manifest.name for manifest in cs.Store(RESULTS).list_manifests()) == sorted(
        SCOUTS
    )


@pytest.mark.parametrize("scout", SCOUTS)
def test_shipped_scout_has_nothing_left_to_train(scout):
    pending = [row["label"] for row in cs.plan(scout, RESULTS) if row["state"] != "done"]
    assert pending == UNFINISHED.get(scout, [])


def test_store_is_enough_for_a_whole_report(tmp_path):
    store = shutil.copytree(RESULTS, tmp_path / "results")
    for scout in SCOUTS:
        expected = [f"{label} is not run." for label in UNFINISHED.get(scout, [])]
        assert load_report_data(scout, store)[0].missing == expected, scout


@pytest.mark.parametrize("scout", ["quick", "record"])
def test_published_weights_give_their_published_scores(scout):
    """The published means are those of the stored scores by op, and one op's are recomputed."""
    run, (row,) = cs.Store(RESULTS).find(f"{scout}/{scout}-s0"), cs.results(scout, RESULTS)
    by_op, contexts = run.read_scores()["by_op"], cs.held_out(cs.TaskSpec())
    contexts = contexts[contexts.op == cs.OPS.index("hsvmix")]
    actual = cs.score(contexts, cs.predict(cs.load_model(run), contexts))
    for measure in ("eem", "kl"):
        assert row[measure] == pytest.approx(fmean(scores[measure] for scores in by_op.values()))
        assert actual[measure] == pytest.approx(by_op["hsvmix"][measure], abs=1e-5)


def test_docs_quote_the_anchored_runs():
    page = (ROOT / "docs" / "results.md").read_text().replace("−", "-")
    removals = load_report_data("anchoring", RESULTS)[0].inspections.removals
    for label in (f"anchored-s{seed}" for seed in range(10, 14)):
        row = "| `{}` | {removal:.3f} | {spill:.3f} |"
        assert row.format(label, **removals[label]) in page


def test_docs_quote_the_headline_arms():
    page = (ROOT / "docs" / "results.md").read_text()
    rows = [row for scout in ("headline", "labels") for row in cs.results(scout, RESULTS, by="arm")]
    assert len(rows) == 6
    for row in rows:
        scores = " | ".join(format_number(row[key], row[f"{key}_sd"]) for key in ("eem", "kl"))
        assert f"million | {row['gap']:.3f} | {scores} |" in page


def test_each_seed_of_labels_passes_on_sampled_labels():
    assert {run.spec.targets for run in cs.load_scout("labels").runs} == {"sampled"}
    for row in (rows := cs.results("labels", RESULTS)):
        assert row["gap"] <= 0.03 and row["kl"] <= 0.2 and row["lines"] <= 27_000_000
    assert len(rows) == 3


def test_docs_quote_the_cooldowns():
    page = (ROOT / "docs" / "results.md").read_text()
    rows = {row["label"]: row for row in cs.results("calibrated", RESULTS)}
    kls = [rows[f"cooled-{steps}-s0"]["kl"] for steps in (11_000, 22_000, 44_000, 88_000)]
    assert "KL is {:.3f}, {:.3f}, {:.3f} and {:.3f}.".format(*kls) in page


@pytest.mark.parametrize(
    ("scout", "target"), [("mess3", 0.0005), ("urn", 0.002), ("markov", 0.001)]
)
def test_sequence_scout_weights_meet_their_target_as_documented(scout, target):
    (run,), (row,) = cs.load_scout(scout).runs, cs.results(scout, RESULTS)
    model = cs.load_model(row["id"], RESULTS)
    contexts = cs.held_out(run.spec.task, run.spec.evaluation.contexts)
    assert cs.score(contexts, cs.predict(model, contexts))["kl"] == pytest.approx(
        row["kl"], abs=1e-6
    )
    assert run.spec.targets == "sampled" and row["kl"] <= target
    assert f"| {row['kl']:.5f} |" in (ROOT / "docs" / "tasks.md").read_text()


def test_lengths_passes_at_every_k_as_the_docs_say():
    page = (ROOT / "docs" / "results.md").read_text()
    rows = {k: cs.results("lengths", RESULTS, on=f"k{k}")[0] for k in (*range(1, 17), 20)}
    gap, kl = (max(rows[k][key] for k in range(1, 17)) for key in ("gap", "kl"))
    assert gap <= 0.03 < rows[20]["gap"]
    assert f"largest gap is {gap:.3f}, and its largest KL {kl:.3f}" in page
    contexts = cs.held_out(cs.TaskSpec(examples=2), 500)
    scores = cs.score(contexts, cs.predict(cs.load_model("lengths-s0", RESULTS), contexts))
    assert scores["kl"] == pytest.approx(rows[2]["kl"], abs=1e-5)
    trunk = cs.load_model("passline/passline-s0", RESULTS).state_dict()
    initial = cs.load_model(ROOT / "experiments" / "passline-s0.safetensors").state_dict()
    assert all(initial[name].equal(weight) for name, weight in trunk.items())


def test_docs_quote_the_routing_arms():
    page = (ROOT / "docs" / "results.md").read_text().replace("−", "-")
    runs = cs.table("routing", RESULTS).dropna(subset="removal")
    assert len(runs) == 9 and not runs["criteria_met"].any()
    for _, rows in runs.groupby("arm"):
        ranges = [
            f"{rows[key].min():z.2f} to {rows[key].max():.2f}" for key in ("removal", "spill")
        ]
        assert (
            f"| {' | '.join(ranges)} | {rows['eem'].mean():.3f} | {rows['kl'].mean():.3f} |" in page
        )
