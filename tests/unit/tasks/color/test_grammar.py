import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from colorscout import (
    OPS,
    TaskSpec,
    UserError,
    draw_contexts,
    held_out,
    load_contexts,
    parse_line,
    prompts,
    save_contexts,
)
from colorscout.tasks.color.colors import COLOR_NAMES, parse_color
from colorscout.tasks.color.ops import build_answer_table, compute_answer_mixture
from colorscout.tasks.color.tokens import TOKEN_NAMES, tokenize_lines
from colorscout.tasks.streams import (
    Stream,
    create_stream_keys,
    generate_bits,
    to_integers,
    to_uniform,
)
from helpers import reference

GOLDEN = [  # op, a, b, unrounded levels, number of colors, some of their chances
    ("mix", "cf60", "c39c", (3, 2.5, 2), 2, {"c966": 0.5, "c996": 0.5}),
    ("screen", "cf60", "c39c", (5, 3.8, 4), 2, {"cfcc": 0.8, "cf9c": 0.2}),
    ("multiply", "cf60", "c39c", (1, 1.2, 0), 2, {"c330": 0.8, "c360": 0.2}),
    ("lighten", "cf60", "c39c", (5, 3, 4), 1, {"cf9c": 1}),
    ("darken", "cf60", "c39c", (1, 2, 0), 1, {"c360": 1}),
    ("difference", "cf60", "c39c", (4, 1, 4), 1, {"cc3c": 1}),
    ("exclusion", "cf60", "c39c", (4, 2.6, 4), 2, {"cc9c": 0.6, "cc6c": 0.4}),
    ("hsvmix", "cf60", "c39c", (4.5, 2.528, 0.5625), 8, {"cc93": 0.1485, "cf93": 0.1485}),
    ("hue-hsv", "cf60", "c39c", (0, 3.333, 5), 2, {"c09f": 2 / 3, "c0cf": 1 / 3}),
    ("sat-hsv", "cf60", "c39c", (5, 2.75, 1.25), 4,
     {"cf93": 0.5625, "cf63": 0.1875, "cf96": 0.1875, "cf66": 0.0625}),
    ("value-hsv", "cf60", "c39c", (4, 1.6, 0), 2, {"cc60": 0.6, "cc30": 0.4}),
    ("hsvmix", "cf00", "c0ff", (5, 0, 0), 1, {"cf00": 1}),
    ("hsvmix", "c666", "c00f", (1.75, 1.75, 3.5), 8, {"c669": 0.28125, "c66c": 0.28125}),
    ("hue-hsv", "c0f0", "c999", (5, 0, 0), 1, {"cf00": 1}),
    ("sat-hsv", "c999", "c00f", (3, 0, 0), 1, {"c900": 1}),
]  # fmt: skip


def test_color_names():
    assert parse_color("cf60") == parse_color("#F60") == 36 * 5 + 6 * 2
    assert (COLOR_NAMES[0], COLOR_NAMES[215]) == ("c000", "cfff")
    with pytest.raises(UserError, match="'cf61' is not a color"):
        parse_color("cf61")


@pytest.mark.parametrize(("op", "a", "b", "levels", "count", "chances"), GOLDEN)
def test_golden_answers(op, a, b, levels, count, chances):
    answers = build_answer_table(TaskSpec())[parse_color(a), parse_color(b)]
    assert answers[OPS.index(op)].tolist() == pytest.approx(levels, abs=5e-4)
    rounded = compute_answer_mixture(answers, torch.eye(11).double()[OPS.index(op)])
    assert (rounded > 0).sum() == count
    assert {name: float(rounded[parse_color(name)]) for name in chances} == pytest.approx(
        chances, abs=5e-5
    )


def test_table_agrees_with_colorsys():
    rng = random.Random(0)
    pairs = [(rng.randrange(216), rng.randrange(216)) for _ in range(3000)]
    pairs += [(a, 215 - a) for a in range(216)]  # opposite hues, where hsvmix ties
    expected = [[reference.compute_unrounded(op, a, b) for op in OPS] for a, b in pairs]
    a, b = torch.tensor(pairs).T
    np.testing.assert_allclose(build_answer_table(TaskSpec())[a, b], expected, atol=1e-9)
    assert build_answer_table(TaskSpec()).min() == 0 and build_answer_table(TaskSpec()).max() == 5


def test_streams_steps_seeds_and_rows_share_no_draws():
    rows = [
        tuple(row)
        for stream in Stream
        for seed in (0, 1, 2**31, 2**32 - 1)
        for step in (0, 1, 2)
        for row in generate_bits(
            create_stream_keys(stream, seed, 2), step, torch.arange(500)
        ).tolist()
    ]
    assert len(set(rows)) == len(rows)


@pytest.mark.parametrize("along", ["rows", "steps"])
def test_random_numbers_are_uniform_and_independent(along):
    keys, counter = create_stream_keys(Stream.TRAINING, 0, 33), torch.arange(100_000)
    if along == "rows":
        bits = generate_bits(keys, 0, counter)
    else:
        bits = generate_bits(keys, counter[:, None], torch.tensor(0))
    values = to_uniform(bits)
    correlation = np.corrcoef(torch.cat([values[1:], values[:-1]], dim=1).T) - np.eye(66)
    assert abs(correlation).max() < 5.5 / 100_000**0.5  # a false alarm: 1 in 10,000
    counts = to_integers(bits, 216).flatten().bincount()
    assert (
        (counts - counts.float().mean()) ** 2 / counts.float().mean()
    ).sum() < 215 + 5 * 430**0.5


def test_noise_has_its_rates_and_skips_query():
    task = TaskSpec(replacement=0.25, uniform_noise=0.1, ops=["lighten", "darken", "difference"])
    contexts = draw_contexts(task, 30_000)
    sources = contexts.source[contexts.op == OPS.index("darken")]
    shares = [float((sources == source).double().mean()) for source in (-1, 3, 4, 5)]
    assert shares == pytest.approx([0.1, 0.125, 0.65, 0.125], abs=0.012)  # over 4 standard errors

    answered_by = torch.cat([contexts.source, contexts.op[:, None]], dim=1)
    exact = (
        build_answer_table(TaskSpec())[contexts.a, contexts.b, answered_by]
        @ torch.tensor([36.0, 6, 1]).double()
    )
    assert (exact == contexts.y)[answered_by >= 0].all()  # these three ops never round


def test_held_out_sets():
    test, validation = held_out(TaskSpec()), held_out(TaskSpec(), draw="validation")
    assert test.op.bincount().tolist() == [2000] * 11
    assert (
        len(torch.cat([tokenize_lines(test), tokenize_lines(validation)]).unique(dim=0)) == 44_000
    )
    assert torch.equal(tokenize_lines(held_out(TaskSpec(), 200)), tokenize_lines(test[:2200]))


def test_tokenization_by_hand():
    line = parse_line("cf60 ? c39c = cf9c , c690 ? c33f = c69f ⏎")
    assert (
        " ".join(TOKEN_NAMES[t] for t in tokenize_lines(line)[0])
        == "cf60 ? c39c = cf9c , c690 ? c33f = c69f ⏎"
    )
    assert (
        " ".join(TOKEN_NAMES[t] for t in prompts(line)[0]) == "cf60 ? c39c = cf9c , c690 ? c33f ="
    )


@given(
    st.lists(st.sampled_from(["cf60", "#39C", "c12", "?", "=", ",", "⏎", " ", "\n"]), max_size=14)
)
def test_any_words_give_a_line_or_a_users_error(words):
    with suppress(UserError):
        line = parse_line(text := " ".join(words))
        assert line.a.shape == (1, text.count("?"))
        assert set(line.a.flatten().tolist()) <= {192, 58}


@given(
    st.integers(0, 5), st.integers(0, 2**32 - 1), st.sampled_from([" ", "", "  "]), st.booleans()
)
def test_any_line_reads_back_from_its_text(examples, seed, gap, shout):
    tokens = prompts(draw_contexts(TaskSpec(examples=examples), 1, seed))
    text = gap.join(TOKEN_NAMES[token] for token in tokens[0])
    assert torch.equal(prompts(parse_line(text.upper() if shout else text)), tokens)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the query is ''"),
        ("cf60 ? c39c = , c690 ? c33f =", "example 1 is"),
        ("cf60 + c39c =", "the query is"),
        ("cf60 ? red =", "'red' is not a color"),
    ],
)
def test_invalid_lines_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        parse_line(text)


@pytest.mark.parametrize("task", [TaskSpec(), TaskSpec(examples=0, ops=["hsvmix", "Darken"])])
def test_contexts_round_trip_through_file(tmp_path, task):
    contexts = draw_contexts(task, 20)
    save_contexts(contexts, tmp_path / "x.npz")
    loaded = load_contexts(tmp_path / "x.npz")
    assert loaded.task == task
    for name in ("a", "b", "y", "op", "source"):
        assert torch.equal(getattr(loaded, name), getattr(contexts, name))


def write_contexts(path, **changes):
    colors = np.zeros((2, 4), np.uint8)
    arrays = {"a": colors, "b": colors, "y": colors, "op": [0, 10], "source": -np.ones((2, 3), int)}
    np.savez(path, **{name: v for name, v in (arrays | changes).items() if v is not None})
    return path


def test_file_with_no_task_is_the_center_condition(tmp_path):
    assert load_contexts(write_contexts(tmp_path / "x.npz")).task == TaskSpec()
    single = write_contexts(tmp_path / "x.npz", replacement=np.float32(0.2))
    assert load_contexts(single).task.replacement == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": None}, "'y' is missing"),
        ({"b": np.zeros((2, 3), int)}, r"'b' has shape \(2, 3\)"),
        ({"a": np.full((2, 4), 216)}, "'a' holds 216"),
        ({"y": np.full((2, 4), -1)}, "'y' holds -1"),
        ({"a": np.zeros((2, 4))}, "should hold integers"),
        ({"a": np.zeros((0, 4), int)}, "0 contexts"),
        ({"ops": [0, 1]}, "'op' holds 10"),
        ({"ops": [0, 11]}, "unknown op '11'"),
        ({"replacement": 1.5}, "replacement"),
        ({"op": np.array([0, None])}, "plain arrays"),
    ],
)
def test_invalid_context_files_are_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load_contexts(write_contexts(tmp_path / "x.npz", **changes))
