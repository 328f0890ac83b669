"""The expected losses are exact values, from an independent enumeration or a closed form."""

import itertools
import tracemalloc

import numpy as np
import pytest
from scipy.stats import betabinom

import colorscout as cs
from colorscout.tasks.sequence.dirichlet import MarkovChain, Urn
from colorscout.tasks.sequence.instance import TaskInstance
from colorscout.tasks.sequence.oracle_check import check_oracle


def create_instance(use, **options):
    return TaskInstance(cs.TaskSpec(use=use, **options).component)


def enumerate_losses(task):
    """Return the exact Bayes loss at each position, by summing over every sequence."""
    tokens = np.array(list(itertools.product(range(task.vocabulary_size), repeat=task.length)))
    predictive = task.compute_predictive(tokens, is_checked=False)
    probs = np.nan_to_num(np.take_along_axis(predictive, tokens[..., None], -1)[..., 0])
    weights = probs.prod(1)
    assert weights.sum() == pytest.approx(1)
    return weights[weights > 0] @ -np.log(probs[weights > 0])


def test_mess3_bayes_loss():
    losses = enumerate_losses(create_instance("mess3"))
    assert losses[:4] == pytest.approx([1.09861, 0.85772, 0.81336, 0.79812], abs=6e-6)
    assert losses[1:].mean() == pytest.approx(0.803518, abs=6e-7)


def test_rrxor_bayes_loss_and_belief_count():
    task = create_instance("rrxor")
    assert enumerate_losses(task)[1:].mean() == pytest.approx(0.586501, abs=6e-7)
    beliefs = task.compute_beliefs(task.sample_sequences(20_000, [0])).reshape(-1, 5)
    assert len(np.unique(beliefs.round(9), axis=0)) + 1 == 36  # with the one before any token


@pytest.mark.parametrize(
    ("symbols", "length", "expected"), [(8, 128, 1.78999), (8, 256, 1.76280), (12, 128, 2.20050)]
)
def test_urn_bayes_loss(symbols, length, expected):
    """A symbol's count after t tokens is beta-binomial, so the mean entropy is a finite sum."""
    task = create_instance("urn", symbols=symbols, length=length)
    # Row n starts with n zeros, so at each position t ≥ n it has seen exactly n of them.
    tokens = (np.arange(length) >= np.arange(length)[:, None]).astype(int)
    probs = task.compute_predictive(tokens)[..., 0]
    n, t = np.ogrid[:length, :length]
    weights = betabinom.pmf(n, t, 1, symbols - 1)
    assert symbols * (weights * -probs * np.log(probs)).sum() / length == pytest.approx(
        expected, abs=6e-6
    )
    scores = cs.score(cs.held_out({"use": "urn", "symbols": symbols, "length": length}))
    assert abs(scores["bayes_loss"] - expected) < 5 * scores["bayes_loss_se"]


def test_markov_predictive_by_hand():
    predictive = create_instance("markov", length=6).compute_predictive(
        np.array([[0, 1, 0, 1, 0, 2]])
    )
    counts = [[1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 2, 1], [2, 1, 1], [1, 3, 1]]
    np.testing.assert_allclose(predictive[0], counts / np.sum(counts, 1, keepdims=True))


@pytest.mark.parametrize("task", [Urn(3, 7, pool=5), MarkovChain(3, 7, pool=5)])
@pytest.mark.parametrize("chunk_size", [15, 2**16])
def test_pool_predictive_matches_plain_loops(task, chunk_size, monkeypatch):
    monkeypatch.setattr("colorscout.tasks.sequence.dirichlet.CHUNK_POSTERIOR_VALUES", chunk_size)
    tokens = task.sample_sequences(4, np.random.default_rng(0))
    for sequence, actual in zip(tokens, task.compute_predictive(tokens), strict=True):
        weights = np.ones(5)
        for position, token in enumerate(sequence):
            rows = task.pool_tables[:, 0]
            if isinstance(task, MarkovChain):
                rows = (
                    task.pool_tables[:, sequence[position - 1]]
                    if position
                    else np.full((5, 3), 1 / 3)
                )
            np.testing.assert_allclose(actual[position], weights @ rows / weights.sum())
            weights = weights * rows[:, token]


def test_larger_pool_extends_smaller_pool():
    np.testing.assert_array_equal(Urn(pool=4).pool_tables, Urn(pool=64).pool_tables[:4])
    assert not np.array_equal(Urn(pool=4).pool_tables, Urn(pool=4, pool_seed=1).pool_tables)


@pytest.mark.parametrize(
    "settings",
    [
        {"use": "urn", "length": 32},
        {"use": "urn", "length": 32, "pool": 3},
        {"use": "markov", "length": 32},
        {"use": "markov", "length": 32, "pool": 3},
        {"use": "mess3"},
        {"use": "rrxor"},
        {"use": "hmm", "T": [[[0.5, 0], [0, 0]], [[0, 0.5], [1, 0]]]},
    ],
    ids=str,
)
def test_sampler_agrees_with_predictive(settings):
    component = cs.TaskSpec(**settings).component
    assert check_oracle(component) is None


@pytest.mark.parametrize("task", [Urn(pool=4096), MarkovChain(states=40, length=400)])
def test_predictive_memory_is_proportional_to_its_output(task):
    tokens = task.sample_sequences(256, np.random.default_rng(0))
    tracemalloc.start()
    size = task.compute_predictive(tokens).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * size


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"use": "urn", "symbol": 3}, "did you mean 'symbols'"),
        ({"use": "urn", "symbols": 1}, "symbols: input should be greater than or equal to 2"),
        ({"use": "urn", "examples": 3}, "no argument 'examples'"),
        ({"use": "urn", "pool": True}, "pool"),
        ({"use": "markov", "states": 200, "pool": 1000}, "pool=1000 needs more than"),
        ({"use": "urm"}, "did you mean 'urn'"),
        ({"use": "hmm"}, "T: missing"),
        ({"use": "hmm", "T": [[[0.5]], [[0.4]]]}, "sums to 0.9"),
        ({"use": "hmm", "T": [[[0.5, 0]], [[0.5]]]}, "should have the shape"),
        ({"use": "hmm", "T": [[[1, 0], [0, 0]], [[0, 0], [0, 1]]]}, "several stationary"),
    ],
)
def test_invalid_options_are_refused(task, message):
    with pytest.raises(ValueError, match=message):
        cs.RunSpec(task=task)


@pytest.mark.parametrize(
    "settings",
    [
        {"bare_until": 0.5},
        {"noise_ramp": [0.1, 0.2]},
        {"op_weights": "hue-heavy"},
        {"rows": "crops"},
        {"data": "corpus"},
        {"corpus_lines": 5000},
        {"train_examples": 0},
        {"shuffle_colors": True},
        {"model": {"newline_mask": True}},
    ],
    ids=str,
)
def test_color_settings_are_refused(settings):
    with pytest.raises(ValueError, match=f"only the color task has {next(iter(settings))}"):
        cs.RunSpec(task="urn", **settings)


def test_id_depends_on_effective_options():
    tasks = ["urn", "URN", {"use": "urn", "symbols": 8.0, "pool": False}]
    assert len({cs.RunSpec(task=task).id for task in tasks}) == 1
    assert cs.RunSpec(task={"use": "urn", "pool": 4}).id != cs.RunSpec(task="urn").id
    assert cs.RunSpec(task={"use": "color"}).id == cs.RunSpec().id
    spec = cs.RunSpec(task="mess3")
    assert cs.RunSpec(**dict(spec)) == cs.RunSpec(**spec.model_dump(mode="json")) == spec
