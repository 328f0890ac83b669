import pytest
import torch

from colorscout import (
    OPS,
    TaskSpec,
    UserError,
    ceiling,
    draw_contexts,
    parse_line,
    posterior,
    predictive,
)
from colorscout.tasks.color.bayes import compute_likelihood
from colorscout.tasks.color.colors import parse_color
from colorscout.tasks.color.grammar import RANDOM_VALUES_PER_PAIR, Grammar, count_random_values
from colorscout.tasks.color.targets import compute_exact_targets
from colorscout.tasks.color.tokens import Lines
from colorscout.tasks.streams import Stream, create_stream_keys, generate_bits
from helpers import reference

CENTER = TaskSpec()
NO_PAIRS = [op for op in OPS if op not in ("screen", "multiply", "exclusion", "hsvmix")]
TASKS = [
    CENTER,
    TaskSpec(examples=0),
    TaskSpec(examples=2, replacement=0.0, uniform_noise=0.0),
    TaskSpec(examples=1, replacement=0.9, uniform_noise=0.1, ops=["mix", "hsvmix", "sat-hsv"]),
    TaskSpec(examples=2, replacement=0.0, ops=["screen"]),
]


def test_golden_context():
    line = parse_line(
        "cf60 ? c39c = cf9c , c093 ? c636 = c696 , c33c ? c9c0 = c330 , c690 ? c33f ="
    )
    expected = dict.fromkeys(OPS, 0.004041) | {
        "lighten": 0.775205,
        "darken": 0.063076,
        "screen": 0.059172,
        "multiply": 0.032378,
        "exclusion": 0.027554,
        "sat-hsv": 0.022411,
    }
    assert posterior(CENTER, line)[0].tolist() == pytest.approx(list(expected.values()), abs=1e-6)
    colors = [parse_color(name) for name in ("c69f", "c330", "c99f")]
    probs = predictive(CENTER, line)[0, colors].tolist()
    assert probs == pytest.approx([0.807041, 0.070846, 0.025711], abs=1e-6)


def compute_population_bounds(task):
    """Ten held-out sets' worth: a standard error of 0.0005, against values good to 0.002."""
    return ceiling(draw_contexts(task, 220_000))


def test_center_condition():
    bounds = compute_population_bounds(CENTER)
    assert [bounds["ceiling"], bounds["told_op"]] == pytest.approx([0.517, 0.702], abs=0.003)
    assert bounds["floor"] == pytest.approx(0.1085, abs=0.001)
    assert bounds["pass_line"] == pytest.approx(bounds["ceiling"] - 0.03)
    assert [bounds["by_op"][op]["ceiling"] for op in OPS] == pytest.approx(
        [0.305, 0.417, 0.420, 0.701, 0.709, 0.757, 0.412, 0.284, 0.631, 0.524, 0.528], abs=0.008
    )
    shares = [band["contexts"] / 220_000 for band in bounds["by_band"].values()]
    assert shares == pytest.approx([0.296, 0.266, 0.267, 0.171], abs=0.004)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (TaskSpec(uniform_noise=0), {"ceiling": 0.529}),
        (TaskSpec(replacement=0.2), {"ceiling": 0.595}),
        (TaskSpec(examples=4), {"ceiling": 0.579}),
        (TaskSpec(ops=NO_PAIRS), {"ceiling": 0.609, "floor": 0.147, "told_op": 0.808}),
    ],
)
def test_other_conditions(task, expected):
    bounds = compute_population_bounds(task)
    assert {name: bounds[name] for name in expected} == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("task", TASKS)
def test_inference_agrees_with_enumeration(task):
    contexts = draw_contexts(task, 4)
    targets = compute_exact_targets(Grammar.from_task(task), contexts)
    for row in range(4):
        pairs = list(
            zip(*(x[row].tolist() for x in (contexts.a, contexts.b, contexts.y)), strict=True)
        )
        for seen, (a, b, _) in enumerate(pairs):
            beliefs = reference.compute_posterior(task, pairs[:seen])
            if seen < task.examples:
                by_op = torch.stack(
                    [reference.compute_example_probs(task, op, a, b) for op in task.ops]
                )
            else:
                by_op = torch.tensor(
                    [reference.compute_answers(op, a, b) for op in task.ops], dtype=torch.float64
                )
            expected = torch.tensor(beliefs, dtype=torch.float64) @ by_op
            torch.testing.assert_close(targets[row, seen], expected)
        assert posterior(task, contexts)[row].tolist() == pytest.approx(beliefs)
        torch.testing.assert_close(predictive(task, contexts)[row], expected)


@pytest.mark.parametrize("op", range(11))
def test_samplers_frequencies_agree_with_the_likelihood(op):
    task, draws = TaskSpec(examples=1, uniform_noise=0.1), 100_000
    grammar, a, b = Grammar.from_task(task), parse_color("cf60"), parse_color("c39c")
    bits = generate_bits(
        create_stream_keys(Stream.SAMPLE, op, count_random_values(task)), 0, torch.arange(draws)
    )
    bits[:, 1::RANDOM_VALUES_PER_PAIR], bits[:, 2::RANDOM_VALUES_PER_PAIR] = (
        (x + 0.5) / 216 * 2**32 for x in (a, b)
    )
    lines, _ = grammar.generate_lines(bits, torch.full((draws,), op))
    assert (lines.a == a).all() and (lines.b == b).all()

    every_answer = Lines(lines.a[:216], lines.b[:216], torch.arange(216)[:, None].expand(216, 2))
    expected = draws * compute_likelihood(grammar, every_answer)[:, 0, op]
    chi_square = ((lines.y[:, 0].bincount(minlength=216) - expected) ** 2 / expected).sum()
    assert chi_square < 215 + 5 * 430**0.5  # 215 degrees of freedom; a false alarm: 1 in 100,000


def test_long_context_does_not_underflow():
    """Neither op gives c333, so those examples cancel; the last one is lighten's alone."""
    task = TaskSpec(examples=201, replacement=0, uniform_noise=0.1, ops=["lighten", "darken"])
    line = parse_line("c000 ? cfff = c333 , " * 200 + "c000 ? cfff = cfff , c000 ? c000 =")
    uniform_noise = 0.1 / 216
    assert posterior(task, line)[0, 1] == pytest.approx(uniform_noise / (0.9 + 2 * uniform_noise))


def test_context_that_no_op_explains_is_refused():
    line = parse_line("c000 ? c000 = cfff , c000 ? c000 =")
    with pytest.raises(UserError, match="no op can explain the examples of context 0"):
        predictive(TaskSpec(examples=1, uniform_noise=0), line)
