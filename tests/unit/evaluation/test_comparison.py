import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

import colorscout as cs
from colorscout import Store, UserError
from colorscout.report.comparisons import iter_comparison_tables
from colorscout.scoring.statistics import (
    compute_mcnemar_p,
    get_verdict,
    resample_sums,
    run_cluster_bootstrap,
)
from colorscout.tasks.color.batches import ColorBatches
from colorscout.tasks.color.colors import parse_color
from colorscout.tasks.color.train_overlap import measure_train_overlap
from colorscout.tasks.streams import Stream
from helpers.specs import create_tiny_spec


def run_bootstrap(values, clusters):
    values = np.array(values, float)[:, None]
    return run_cluster_bootstrap(values, np.array(clusters, int), np.ones(values.shape, bool))[0][0]


def get_interval(actual):
    return [actual[key] for key in ("difference", "low", "high")]


@pytest.mark.parametrize(
    ("counts", "p"),
    {
        **{(0, 0): 1, (5, 5): 1, (0, 5): 0.0625, (1, 9): 0.021484375, (7, 1): 0.0703125},
        **{(11, 9): 0.8238029480, (28, 12): 0.0165890034, (600, 500): 0.0028195450},
    }.items(),
)
def test_mcnemar_p_values(counts, p):
    assert (
        compute_mcnemar_p(*counts)
        == compute_mcnemar_p(*counts[::-1])
        == pytest.approx(p, abs=1e-10)
    )


def test_whole_clusters_are_resampled_in_any_order():
    rng = np.random.default_rng(0)
    values, clusters, order = rng.normal(size=400), np.arange(400), rng.permutation(4000)
    actual = run_bootstrap(values, clusters)
    margin = 1.96 * values.std() / 20
    assert get_interval(actual) == pytest.approx(
        values.mean() + np.array([0, -margin, margin]), abs=0.005
    )
    repeated = run_bootstrap(values.repeat(10)[order], clusters.repeat(10)[order])
    assert (
        get_interval(repeated) == pytest.approx(get_interval(actual), abs=1e-6)
        and actual["note"] is None
    )


def test_cluster_drawn_twice_counts_twice():
    sums = Counter(resample_sums(np.array([0.0, 0, 1]), 20_000).tolist())
    shares = {total: count / 20_000 for total, count in sums.items()}
    assert shares == pytest.approx({0: 8 / 27, 1: 12 / 27, 2: 6 / 27, 3: 1 / 27}, abs=0.015)


def test_large_cluster_weighs_by_its_rows():
    # Of the 27 draws, one is (0, 0, 0) alone, which is 3.7%; and eight are only ones.
    assert get_interval(run_bootstrap([0, 0, 0, 1, 1], [0, 0, 0, 1, 2])) == pytest.approx(
        [0.4, 0, 1], abs=1e-6
    )


def test_degenerate_bootstraps_have_notes():
    constant = run_bootstrap([0.3] * 50, range(50))
    assert get_interval(constant) == pytest.approx([0.3] * 3) and "same amount" in constant["note"]
    assert "only 3 clusters" in run_bootstrap([0, 1, 5], range(3))["note"]
    for values, clusters in ([1, 2], [7, 7]), ([], []), ([1, math.inf], [1, 2]):
        assert get_verdict(run_bootstrap(values, clusters)) == "no interval"


def test_audit_worked_by_hand():
    """Lighten is all but sure. It gives cf9c for the query, which the examples never show."""
    line = cs.parse_line("c093 ? c636 = c696 , c33c ? c9c0 = c9cc , cf60 ? c39c =")
    task, lighten = cs.TaskSpec(examples=2), torch.full((4,), 3)
    four = (x.expand(4, -1) for x in (line.a, line.b, line.y))
    contexts = cs.Contexts(*four, lighten, lighten[:, None].expand(-1, 2), task)

    def create_answers(*rows):
        probs = np.zeros((4, 216))
        for row, named in zip(probs, rows, strict=True):
            row[list(map(parse_color, named))] = list(named.values())
        return probs

    right, echo = {"cf9c": 0.8, "c000": 0.2}, {"cf9c": 0.3, "c696": 0.6}
    uniform_noise = {"cf9c": 0.1, "cfff": 0.9}
    actual = cs.compare_answers(
        contexts,
        create_answers(right, right, right, uniform_noise),
        create_answers(right, echo, echo, right),
    )
    assert actual["eem"]["difference"] == pytest.approx((0 - 0.5 - 0.5 + 0.7) / 4)
    assert actual["clusters"] == 1 and actual["eem"]["verdict"] == "no interval"
    assert actual["movement"]["eem"] == pytest.approx(
        {"wins": 1, "ties": 1, "losses": 2, "mean_absolute": 1.7 / 4}
    )
    top, tests = actual["top_answers"], actual["mcnemar"]
    assert top["changed"] == 3 and top["distinct"] == {"first": 2, "second": 2}
    assert top["entropy"] == pytest.approx({"first": 0.562335, "second": math.log(2)})
    assert top["margin_where_changed"] == pytest.approx(
        {"first": math.log(4), "second": math.log(2)}
    )
    assert list(tests["right"].values()) == [3, 2, 2, 1, 1]
    assert list(tests["repeats"].values()) == [0, 2, 0, 2, 0.5]


def test_compare_answer_files(cli):
    contexts = cs.draw_contexts(cs.TaskSpec(), 330)
    cs.save_contexts(contexts, "x.npz")
    bayes = cs.predictive(contexts.task, contexts)
    for name, answers in {"bayes": bayes, "half": bayes / 2, "short": bayes[1:]}.items():
        cs.save_answers(answers, f"{name}.npy")
    actual = cli("compare", "bayes.npy", "half.npy", "--contexts", "x.npz", "--json")
    assert get_interval(actual["kl"]) == pytest.approx([math.log(2)] * 3)
    assert actual["eem"]["difference"] == pytest.approx(-cs.ceiling(contexts)["ceiling"] / 2)
    assert actual["eem"]["verdict"] == actual["by_op"]["mix"]["eem"]["verdict"] == "lower"
    assert actual["top_answers"]["changed"] == actual["mcnemar"]["repeats"]["first"] == 0
    short = "--answers", "bayes.npy", "--answers", "short.npy", "--contexts", "x.npz"
    assert "short.npy: the answers have shape" in cli("compare", *short, code=2).stderr
    assert "needs the file of contexts" in cli("compare", "bayes.npy", "half.npy", code=2).stderr


def test_data_boundary_agrees_with_a_plain_search():
    spec = create_tiny_spec(
        recipe="reference", corpus_lines=20_000, task={"examples": 1, "ops": cs.OPS[2:4]}
    )
    triples, prompts = set(), set()
    for lines, sources in ColorBatches(spec, "cpu").samplers[0].iter_corpus():
        prompts |= set(map(tuple, cs.prompts(lines).tolist()))
        columns = (x.flatten().tolist() for x in (sources, lines.a, lines.b))
        triples |= {(op + 2, a, b) for op, a, b in zip(*columns, strict=True) if op >= 0}
    assert len(prompts) == 18_000

    contexts = cs.held_out(spec.task, 200)
    queries = (x.tolist() for x in (contexts.op, contexts.a[:, -1], contexts.b[:, -1]))
    seen = np.array([query in triples for query in zip(*queries, strict=True)])
    actual = measure_train_overlap(spec, contexts, {"eem": seen * 1.0, "kl": seen + 2.0})
    assert actual["seen"] == {"contexts": seen.sum(), "eem": 1, "kl": 3}
    assert actual["unseen"] == {"contexts": 400 - seen.sum(), "eem": 0, "kl": 2}
    assert actual["contexts_in_corpus"] == 0

    # These come from the corpus's own stream, and are its lines wherever the op happens to agree.
    leaked = cs.draw_contexts(spec.task, 400, stream=Stream.CORPUS)
    expected = sum(tuple(row) in prompts for row in cs.prompts(leaked).tolist())
    actual = measure_train_overlap(spec, leaked, {"eem": seen, "kl": seen})
    assert actual["contexts_in_corpus"] == expected > 100


ARMS = """
[report]
compare = [["a", "b"], ["a-s0", "corpus-s3"], ["a", "short"]]
[[arms]]
name = "a"
seeds = [0, 1, 2]
[[arms]]
name = "b"
seeds = [0, 1, 2]
lr = 0.03
[[arms]]
name = "corpus"
seeds = [3, 4]
recipe = "reference"
corpus_lines = 1000
[[arms]]
name = "short"
task.examples = 1
"""


@pytest.fixture
def scores(cli, scout_file):
    rows = cs.run(scout_file(ARMS), jobs=1)
    return {row["label"]: row for row in rows}


def test_different_dopesheets_get_different_names(tmp_path):
    for end in (1, 2):
        (tmp_path / f"{end}.csv").write_text(f"STEP,lr\n0,1\n10,0.{end}\n")
    sheets = {"a": "linear", "b": "cosine", "c": tmp_path / "1.csv", "d": tmp_path / "2.csv"}
    cs.run(
        cs.Scout("s", [cs.ScoutRun(k, create_tiny_spec(schedule=v)) for k, v in sheets.items()]),
        tmp_path,
        jobs=1,
    )
    shipped, custom = (
        [*iter_comparison_tables(cs.compare(*pair, tmp_path))][-1].cells[0] for pair in ("ab", "cd")
    )
    assert shipped == ["schedule", "linear", "cosine"]
    assert custom[1] != custom[2] and custom[1].endswith("(lr)")


def test_compare_two_runs(cli, scores):
    actual = cli("compare", "a-s0", "b-s0", "--json")
    for key in ("eem", "kl"):
        assert actual[key]["difference"] == pytest.approx(scores["b-s0"][key] - scores["a-s0"][key])
        assert actual[key]["low"] < actual[key]["difference"] < actual[key]["high"]
    assert actual["differences"] == {"lr": {"first": 0.009, "second": 0.03}}
    assert actual["warnings"] == [] and not any(actual["boundary"].values())
    assert get_interval(cli("compare", "a-s0", "a-s0", "--json")["kl"]) == [0, 0, 0]

    # Either the weights or the replies are enough.
    one, other = Store().find("a-s0"), Store().find("b-s0")
    (one.directory / "replies-test.npz").unlink()
    other.get_weights_path().unlink()
    assert get_interval(cli("compare", "a-s0", "b-s0", "--json")["kl"]) == pytest.approx(
        get_interval(actual["kl"])
    )
    result = other.read_result() | {"format": 1}
    result["sittings"][0]["precision"] = "other"
    (other.directory / "result.json").write_text(json.dumps(result))
    assert "differ in precision" in cli("compare", "a-s0", "b-s0").stdout
    assert "same weights: body and embedding" in cs.compare("a-s0", "a-s1")["warnings"][0]

    with pytest.raises(UserError, match=r"different contexts, as they differ in task\.examples"):
        cs.compare("a-s0", "short-s0")
    assert cs.compare("a-s0", "short-s0", contexts=cs.held_out(cs.TaskSpec(), 2))["contexts"] == 22


def test_two_arms_and_their_report(cli, scores):
    def get_kls(arm):
        return [row["kl"] for row in scores.values() if row["arm"] == arm]

    paired, welch = (cli("compare", "a", arm, "--json") for arm in ("tiny/b", "corpus"))
    assert (paired["method"], welch["method"]) == ("paired by seed", "Welch")
    expected = stats.ttest_rel(get_kls("b"), get_kls("a")).confidence_interval()
    assert get_interval(paired["kl"])[1:] == pytest.approx(expected)
    expected = stats.ttest_ind(
        get_kls("corpus"), get_kls("a"), equal_var=False
    ).confidence_interval()
    assert get_interval(welch["kl"])[1:] == pytest.approx(expected)
    assert "not distinguishable" in cli("compare", "a", "a").stdout
    assert cli("compare", "short", "short", "--json")["eem"]["low"] is None
    assert "'a' is an arm" in cli("compare", "a", "b-s0", code=2).stderr

    report = cs.figures("tiny", png=False)
    page = report.page.read_text()
    assert f"{paired['kl']['low']:+.4f} to" in page and "The data boundary" in page
    assert [text for text in report.missing if "a and short are not compared" in text]
