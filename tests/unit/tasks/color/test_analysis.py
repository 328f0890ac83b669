import colorsys
import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import colorscout as cs
from colorscout.tasks.color.colors import COLOR_NAMES, parse_color
from colorscout.tasks.color.ops import build_answer_table, compute_answer_mixture

TASK = cs.TaskSpec()
LEVELS = np.array(list(itertools.product(range(6), repeat=3)))


@pytest.fixture(scope="module")
def contexts():
    return cs.draw_contexts(TASK, 2200, seed=3)


@pytest.fixture(scope="module")
def bayes(contexts):
    return cs.predictive(TASK, contexts).numpy()


def compute_op_answers(contexts, op):
    levels = build_answer_table(cs.TaskSpec())[contexts.a[:, -1], contexts.b[:, -1], op, None]
    return compute_answer_mixture(levels, torch.ones(1).double()).numpy()


def create_confident_contexts(op, *queries):
    """Contexts of a one-op task, so that each is confident."""
    a, b = (torch.tensor([[parse_color(query[i])] for query in queries]) for i in (0, 1))
    task = cs.TaskSpec(examples=0, ops=[op], replacement=0)
    return replace(cs.draw_contexts(task, len(queries)), a=a, b=b)


def test_bayes_has_no_gap_and_hardly_leaks(contexts, bayes):
    tables = cs.analyze(contexts, bayes)
    for name in ("gap_by_band", "gap_by_noise", "hsvmix_by_hue_gap"):
        assert tables[name][["gap", "kl"]].abs().max().max() < 1e-12
    assert tables["gap_by_band"]["gap_share"].isna().all()
    assert (tables["top_answer_agreement"]["agreement"] == 1).all()
    assert (tables["leak_by_op"]["no_op"] == 0).all()
    confusion = tables["op_confusion"]
    is_diagonal = confusion["op"] == confusion["onto"]
    assert (
        confusion["mass"][is_diagonal].min() > 0.99 > 0.01 > confusion["mass"][~is_diagonal].max()
    )
    assert tables["expected_answers"].eval("bayes_x == model_x and bayes_g == model_g").all()
    for name, table in cs.analyze(contexts).items():
        pd.testing.assert_frame_equal(table, tables[name])
        pd.testing.assert_frame_equal(getattr(cs, name)(contexts, bayes), table)


def test_uniform_predictor(contexts):
    tables = cs.analyze(contexts, np.full((len(contexts), 216), 1 / 216))
    leak = tables["leak_by_op"].set_index("op")
    assert leak["other_ops"].tolist() == pytest.approx(leak["even_spread"].tolist())
    assert leak["off_support"]["lighten"] == pytest.approx(215 / 216)  # it has one answer
    assert tables["leak_by_distance"]["mass"].tolist() == pytest.approx([1 / 216] * 24)
    assert tables["gap_by_band"]["eem"].tolist() == pytest.approx([1 / 216] * 4)
    agreement = tables["top_answer_agreement"].set_index(["among", "op"])["agreement"]
    assert agreement["confident", "darken"] == pytest.approx(1 / 216)
    grey = tables["expected_answers"][["model_r", "model_g", "model_b", "model_x", "model_y"]]
    assert (grey == [0.5, 0.5, 0.5, 0, 0]).all().all()


def test_share_moved_onto_one_other_op():
    # With 40 clean examples Bayes is sure. For this query lighten gives cf9c, and darken c360.
    task = cs.TaskSpec(examples=40, replacement=0)
    drawn = cs.draw_contexts(task, 33)
    lighten = drawn[drawn.op == 3]
    lighten.a[:, -1], lighten.b[:, -1] = parse_color("cf60"), parse_color("c39c")
    answers = 0.8 * cs.predictive(task, lighten).numpy() + 0.2 * compute_op_answers(lighten, 4)
    tables = cs.analyze(lighten, answers)

    (leak,) = tables["leak_by_op"].to_dict("records")
    assert [leak[key] for key in ("off_support", "other_ops", "no_op")] == pytest.approx(
        [0.2, 0.2, 0]
    )
    confusion = tables["op_confusion"].set_index("onto")["mass"]
    # multiply can give c360 too; screen can give cf9c, but that is lighten's own.
    expected = dict.fromkeys(cs.OPS, 0) | {"lighten": 0.8, "darken": 0.2, "multiply": 0.2}
    assert confusion.to_dict() == pytest.approx(expected)
    overlap = tables["op_overlap"].set_index("onto")["overlap"]
    assert overlap.to_dict() == pytest.approx(
        dict.fromkeys(cs.OPS, 0) | {"lighten": 1, "screen": 1}
    )
    reached = tables["leak_by_distance"].query("mass > 1e-9")  # 4² + 1² + 4² apart, in the box
    assert reached[["kind", "distance"]].to_numpy().tolist() == [["other ops", "above 3"]] * 2
    assert (reached["mass"] * reached["pairs"]).tolist() == pytest.approx([3 * 0.2] * 2)
    assert tables["gap_by_band"]["gap"].tolist() == pytest.approx([0.2])


def test_leak_matches_plain_loops(contexts, bayes):
    predicted = np.random.default_rng(0).dirichlet(np.ones(217), len(contexts))[:, :216]
    gives = np.stack([compute_op_answers(contexts, op) > 0 for op in range(11)], axis=1)
    beliefs, cells, confusion = cs.posterior(TASK, contexts), defaultdict(list), defaultdict(list)
    names = {1: "1", 2: "√2", 3: "√3", 5: "2 to √5", 9: "√6 to 3", 75: "above 3"}
    for i, op in enumerate(contexts.op.tolist()):
        if beliefs[i, op] <= 0.99:
            continue
        for onto in range(11):
            counted = gives[i, onto] & (~gives[i, op] if onto != op else True)
            confusion[cs.OPS[op], cs.OPS[onto]].append(predicted[i, counted].sum())
        support = LEVELS[bayes[i] >= 0.02]
        low, high = np.sort(LEVELS[[int(contexts.a[i, -1]), int(contexts.b[i, -1])]], axis=0)
        for color in np.flatnonzero(bayes[i] < 0.02):
            squared = ((support - LEVELS[color]) ** 2).sum(1).min()
            distance = next(name for edge, name in names.items() if squared <= edge)
            kind = "other ops" if gives[i, :, color].any() else "no op"
            cells["anywhere", kind, distance].append(predicted[i, color])
            if all(low <= LEVELS[color]) and all(LEVELS[color] <= high):
                cells["operand box", kind, distance].append(predicted[i, color])

    table = cs.leak_by_distance(contexts, predicted).set_index(["region", "kind", "distance"])
    assert table["pairs"].to_dict() == {key: len(masses) for key, masses in cells.items()}
    assert table["mass"].to_dict() == pytest.approx({k: np.mean(v) for k, v in cells.items()})
    table = cs.op_confusion(contexts, predicted).set_index(["op", "onto"])
    assert table["mass"].to_dict() == pytest.approx({k: np.mean(v) for k, v in confusion.items()})


def test_overlap_of_similar_ops():
    # On a channel, screen can round to lighten's level unless the operands are (2, 2) or (3, 3).
    task = cs.TaskSpec(examples=12, ops=["screen", "multiply", "lighten", "darken"], replacement=0)
    overlap = cs.op_overlap(cs.draw_contexts(task, 12_000)).set_index(["op", "onto"])["overlap"]
    for pair in ("lighten", "screen"), ("darken", "multiply"):
        assert overlap[pair] == pytest.approx((34 / 36) ** 3, abs=0.027)  # four standard errors


def test_shares_of_contexts_and_of_the_gap(contexts, bayes):
    replaced = [
        sum(source not in (op, -1) for source in sources)
        for op, sources in zip(contexts.op.tolist(), contexts.source.tolist(), strict=True)
    ]
    table = cs.gap_by_noise(contexts, bayes * np.where(np.equal(replaced, 1), 0.5, 1)[:, None])
    assert table["contexts"].tolist() == np.bincount(replaced).tolist()
    assert table["gap_share"].tolist() == pytest.approx([0, 1, 0, 0])
    assert table["kl"].tolist() == pytest.approx([0, np.log(2), 0, 0])
    bands = cs.gap_by_band(cs.held_out(TASK))
    assert bands["share"].tolist() == pytest.approx([0.296, 0.266, 0.267, 0.171], abs=0.012)


def test_hue_gaps_are_closed_on_the_left():
    hues = {"cf30": 12, "cc60": 30, "c6c0": 90, "c0c6": 150, "c0ff": 180, "cc06": 30, "c999": None}
    table = cs.hsvmix_by_hue_gap(
        create_confident_contexts("hsvmix", *(("cf00", other) for other in hues))
    )
    assert table["contexts"].tolist() == [1, 2, 1, 2]

    pairs = list(itertools.product(COLOR_NAMES[::5], repeat=2))
    counts = [0] * 4
    for pair in pairs:
        a, b = (colorsys.rgb_to_hsv(*LEVELS[parse_color(name)]) for name in pair)
        if a[1] and b[1]:
            degrees = 180 - abs(180 - 360 * abs(a[0] - b[0]))
            counts[sum(degrees > edge - 1e-6 for edge in (30, 90, 150))] += 1
    assert (
        cs.hsvmix_by_hue_gap(create_confident_contexts("hsvmix", *pairs))["contexts"].tolist()
        == counts
    )


def test_expected_answer_is_renormalised_and_placed():
    answers = np.zeros((1, 216))
    answers[0, [parse_color("c00f"), parse_color("c000")]] = 0.1
    (row,) = cs.expected_answers(
        create_confident_contexts("mix", ("cf60", "c39c")), answers
    ).to_dict("records")
    assert row.pop("op") == "mix" and row.pop("context") == "cf60 ? c39c ="
    assert list(row.values()) == pytest.approx(
        [0.6, 0.5, 0.4, -0.0866, 0.15, 0, 0, 0.5, 0.433, -0.25]
    )


def test_cube_holds_the_same_90_contexts_for_any_predictor():
    many = cs.draw_contexts(cs.TaskSpec(examples=1, ops=["mix"], replacement=0), 200)
    one, other = cs.expected_answers(many), cs.expected_answers(many, np.eye(216)[:200])
    assert len(one) == 90 and one["context"].equals(other["context"])


def test_empty_groups_have_no_row():
    tables = cs.analyze(cs.held_out(cs.TaskSpec(examples=1), 50))
    assert tables["gap_by_noise"]["noisy_examples"].tolist() == [0, 1]
    assert "above 0.99" not in tables["gap_by_band"]["band"].tolist()
    for name in ("leak_by_op", "leak_by_distance", "op_confusion", "expected_answers"):
        assert tables[name].empty and len(tables[name].columns)

    tables = cs.analyze(
        cs.held_out(cs.TaskSpec(ops=["mix", "difference", "hue-hsv"], replacement=0), 200)
    )
    assert tables["hsvmix_by_hue_gap"].empty and tables["expected_answers_by_hue_gap"].empty
    assert len(tables["op_confusion"]) == 9


def test_correlation_of_leak_with_eem(contexts, bayes):
    # Both are linear in the share that is moved, so they correlate perfectly.
    moved = {s: (1 - s) * bayes + s * compute_op_answers(contexts, 1) for s in (0.1, 0.2, 0.5)}
    analyses = {str(share): cs.analyze(contexts, answers) for share, answers in moved.items()}
    table = cs.leak_correlation(analyses)
    assert table["r"].tolist() == pytest.approx([-1] * 3)
    assert table["eem"][2] == pytest.approx(cs.score(contexts, moved[0.5])["eem"])
    assert cs.leak_correlation(dict.fromkeys("abc", analyses["0.1"]))["r"].isna().all()
    del analyses["0.5"]
    assert cs.leak_correlation(analyses)["r"].isna().all()
