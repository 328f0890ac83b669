import math

import numpy as np
import pytest
import torch

from colorscout import (
    OPS,
    TaskSpec,
    UserError,
    draw_contexts,
    held_out,
    posterior,
    predict,
    predictive,
    prompts,
    score,
    score_each,
)
from colorscout.model.interface import build_model
from colorscout.scoring.answers import compute_kl
from colorscout.tasks.color.tokens import Lines
from helpers import reference
from helpers.specs import create_tiny_spec

TASK = TaskSpec()
CONTEXTS = held_out(TASK, 100)
BAYES = predictive(TASK, CONTEXTS)


@pytest.mark.parametrize(
    ("p", "q", "expected"),
    [
        ([0.5, 0.5, 0], [0.5, 0.5, 0], 0),
        ([0.5, 0.5, 0], [0.25, 0.25, 0.5], 0.693147),
        ([0.25, 0.25, 0.5], [0.5, 0.5, 0], math.inf),
        ([0.5, 0.5], [0.9, 0.1], 0.510826),
        ([0.9, 0.1], [0.5, 0.5], 0.368064),
    ],
)
def test_kl_by_hand(p, q, expected):
    assert compute_kl(torch.tensor(p), torch.tensor(q)) == pytest.approx(expected, abs=1e-6)


def test_bayes_scores_its_own_ceiling():
    scores = score(CONTEXTS, BAYES)
    assert scores["eem"] == pytest.approx(scores["ceiling"], abs=1e-12)
    assert [scores["kl"], scores["skill"], scores["skill_se"]] == pytest.approx(
        [0, 1, 0], abs=1e-12
    )


def test_lost_mass_is_not_renormalised():
    scores = score(CONTEXTS, BAYES / 2)
    assert [scores["eem"], scores["kl"]] == pytest.approx([scores["ceiling"] / 2, math.log(2)])


def test_uniform_answers():
    scores = score(CONTEXTS, np.full((1100, 216), 1 / 216, np.float32))
    assert [scores["eem"], scores["eem_se"]] == pytest.approx([1 / 216, 0], abs=1e-8)


def test_bayes_mode_beats_the_ceiling_at_infinite_kl():
    contexts = held_out(TASK)
    scores = score(contexts, np.eye(216)[predictive(TASK, contexts).argmax(1)])
    assert scores["eem"] == pytest.approx(0.61, abs=0.01)
    assert scores["kl"] == math.inf and scores["infinite_kl"] > 20_000


def test_each_context_agrees_with_reference():
    task = TaskSpec(ops=["darken", "hsvmix", "value-hsv"])
    contexts = draw_contexts(task, 30)
    guesses = np.random.default_rng(0).dirichlet(np.ones(217), 30)[:, :216]
    for row, scored in enumerate(score_each(contexts, guesses).itertuples()):
        *examples, (a, b, _) = torch.stack([contexts.a, contexts.b, contexts.y], -1)[row].tolist()
        by_op = np.array([reference.compute_answers(op, a, b) for op in task.ops])
        beliefs = reference.compute_posterior(task, examples)
        true = task.ops.index(OPS[contexts.op[row]])
        bayes = beliefs @ by_op
        kl = sum(p * math.log(p / q) for p, q in zip(bayes, guesses[row], strict=True) if p)
        assert scored.op == task.ops[true]
        assert [scored.eem, scored.ceiling, scored.floor] == pytest.approx(
            [p @ by_op[true] for p in (guesses[row], bayes, by_op.mean(0))]
        )
        assert [scored.kl, scored.posterior] == pytest.approx([kl, beliefs[true]])


def test_scores_by_op_and_band():
    scores, item = score(CONTEXTS, BAYES**2), score_each(CONTEXTS, BAYES**2)
    assert list(scores["by_op"]) == list(OPS)
    for groups in scores["by_op"].values(), scores["by_band"].values():
        assert sum(g["contexts"] * g["eem"] for g in groups) == pytest.approx(1100 * scores["eem"])
    assert scores["by_op"]["mix"]["kl_se"] == pytest.approx(item[item.op == "mix"].kl.std() / 10)
    confident = posterior(TASK, CONTEXTS)[range(1100), CONTEXTS.op] > 0.99
    assert scores["by_band"]["above 0.99"]["contexts"] == confident.sum()


def test_standard_errors_match_the_scatter_between_draws():
    sets = [draw_contexts(TASK, 220, seed) for seed in range(100)]
    scores = [score(contexts, predictive(TASK, contexts) ** 2) for contexts in sets]
    for name in ("eem", "kl", "skill"):
        scatter = np.std([s[name] for s in scores], ddof=1)  # itself good to 7%
        assert np.mean([s[f"{name}_se"] for s in scores]) == pytest.approx(scatter, rel=0.25)


def test_with_no_examples_there_is_one_band_and_no_skill():
    scores = score(draw_contexts(TaskSpec(examples=0), 22))
    assert list(scores["by_band"]) == ["below 0.5"] and math.isnan(scores["skill"])


def create_invalid_answers(value):
    answers = BAYES.numpy().copy()
    answers[7, 0] = value
    return answers


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (np.zeros((1100, 256)), r"shape \(1100, 256\); these contexts need \(1100, 216\)"),
        (create_invalid_answers(np.nan), "row 7 of the answers holds NaN"),
        (create_invalid_answers(-1e-9), "row 7 of the answers holds a negative value"),
        (create_invalid_answers(1.001), "row 7 of the answers sums to more than 1"),
        (create_invalid_answers(np.inf), "row 7 of the answers sums to more than 1"),
        (np.full((1100, 216), "a"), "should be floats"),
    ],
)
def test_bad_answers_are_refused_by_name(answers, message):
    with pytest.raises(UserError, match=message):
        score(CONTEXTS, answers)


def test_model_answers_each_context_alone_over_its_whole_vocabulary():
    model = build_model(create_tiny_spec(logit_scale=1))
    answers = predict(model, CONTEXTS)
    for row in (0, 700, 1099):
        logits = model(prompts(CONTEXTS[row : row + 1]))[0, -1].detach()
        torch.testing.assert_close(
            answers[row], logits.double().softmax(-1)[:216], rtol=1e-4, atol=0
        )
    assert answers.sum(1).max() < 0.9

    other_answers = torch.cat([CONTEXTS.y[:, :-1], 215 - CONTEXTS.y[:, -1:]], dim=1)
    assert torch.equal(predict(model, Lines(CONTEXTS.a, CONTEXTS.b, other_answers)), answers)
