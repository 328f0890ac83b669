import itertools

import pytest
import torch
import torch.nn.functional as F

from colorscout import RunSpec, TaskSpec, held_out, predictive, prompts
from colorscout.model.interface import build_model
from colorscout.model.kernels import tuned
from colorscout.model.kernels.attention import compute_attention
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.tasks.color.batches import ColorBatches
from colorscout.tasks.color.ops import decode_color, encode_color
from colorscout.tasks.color.tokens import (
    COMMA,
    EQUALS,
    HIDDEN_OP,
    NEWLINE,
    PAD,
    Lines,
    tokenize_lines,
)
from colorscout.tasks.interface import Batch
from colorscout.training.losses import ForwardOptions, compute_task_loss

SCHEDULED = {"replacement": torch.tensor(0.0), "op_weights": torch.arange(11.0) % 4}


def draw_batch(step=0, changes=None, validation=False, **settings):
    batches = ColorBatches(RunSpec(**settings), "cpu", validation)
    return batches.draw_batch(torch.tensor(step), **(changes or {}))


def compute_loss(model, batch, view, is_stock=True):
    return compute_task_loss(model, batch, view, ForwardOptions(is_stock, 256, 256))[0].item()


def find_whole_lines(rows):
    """The 24-token lines that lie wholly inside some row."""
    return {
        tuple(row[end - 23 : end + 1])
        for row in rows.tolist()
        for end, token in enumerate(row)
        if token == NEWLINE and end >= 23 and PAD not in row[end - 23 : end]
    }


def test_fast_batch_ends_at_the_querys_equals():
    batch = draw_batch(batch=128)
    assert batch.tokens.shape == (128, 22) and batch.targets.shape == (128, 4, 256)
    assert (batch.tokens[:, [3, 9, 15, 21]] == EQUALS).all()


def test_fresh_batches_repeat_nothing_and_miss_the_held_out_sets():
    rows = [draw_batch(step, seed=seed).tokens for step in range(20) for seed in (0, 1)]
    rows += [draw_batch(validation=True).tokens]
    rows += [prompts(held_out(TaskSpec(), 200, name)) for name in ("test", "validation")]
    operands = torch.cat(rows)[:, [0, 2, 6, 8, 12, 14]]
    assert len(operands.unique(dim=0)) == len(operands)
    assert torch.equal(draw_batch(3).tokens, rows[6])


def test_corpus_is_seed_independent_and_excludes_validation_split():
    def draw_lines(**settings):
        batch = draw_batch(recipe="reference", corpus_lines=1000, batch=20_000, **settings)
        return find_whole_lines(batch.tokens)

    training, validation = draw_lines(seed=0), draw_lines(validation=True)
    assert (
        898 <= len(training | draw_lines(seed=1, step=5)) <= 900
    )  # a crop rarely has the first whole
    assert 98 <= len(validation) <= 100
    held = find_whole_lines(tokenize_lines(held_out(TaskSpec(), 200)))
    assert not training & (validation | held)
    assert not torch.equal(*(draw_batch(recipe="reference", seed=seed).tokens for seed in (0, 1)))


def test_reference_crops_and_their_padding():
    batch = draw_batch(recipe="reference", batch=10_000)
    assert batch.tokens.shape == batch.targets.shape == (10_000, 96)
    padding = (batch.tokens == PAD).sum(1)
    assert torch.equal(batch.tokens == PAD, torch.arange(96) < padding[:, None])
    assert set(padding.tolist()) == set(range(32))
    assert (padding > 0).float().mean() == pytest.approx(0.1, abs=0.012)  # 4 standard errors

    assert torch.equal(batch.loss_mask[:, :-1], batch.tokens[:, 1:] != PAD)
    assert torch.equal(
        batch.targets[:, :-1][batch.loss_mask[:, :-1]], batch.tokens[:, 1:][batch.loss_mask[:, :-1]]
    )
    ends = (batch.tokens[padding == 0] == NEWLINE).nonzero()[:, 1].view(-1, 4)
    assert (ends.diff() == 24).all() and set(ends[:, 0].tolist()) == set(range(24))


@pytest.mark.parametrize(
    ("rows", "loss", "changes"),
    [
        *itertools.product(["lines", "crops"], ["answers", "all"], [None]),
        ("lines", "answers", SCHEDULED),
    ],
)
def test_soft_targets_are_the_expectation_of_the_sampled_labels(rows, loss, changes):
    """Among all (position, token) pairs given about chance p, about a share p is the label."""
    settings = {
        "rows": rows,
        "loss": loss,
        "batch": 10_000 if (rows, loss) == ("lines", "answers") else 600,
    }
    exact, sampled = (draw_batch(0, changes, targets=t, **settings) for t in ("exact", "sampled"))
    assert torch.equal(exact.tokens, sampled.tokens)
    probs = exact.targets[exact.loss_mask].double()
    labels = F.one_hot(sampled.targets[sampled.loss_mask], 256)
    torch.testing.assert_close(probs.sum(-1), torch.ones(len(probs)).double(), atol=1e-5, rtol=0)
    bins = torch.bucketize(probs, torch.tensor([0, 1e-4, 1e-3, 0.01, 0.1, 0.3, 0.6, 0.9]).double())
    expected, seen = (bins.flatten().bincount(x.flatten().double()) for x in (probs, labels))
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt()).all()  # a false alarm: 1 in 10,000


def test_predictive_targets_treat_each_pair_as_the_query():
    batch = draw_batch(batch=20)
    tokens = F.pad(batch.tokens, (0, 2))
    for k in range(4):
        lines = Lines(*(tokens[:, index : 6 * k + 6 : 6] for index in (0, 2, 4)))
        expected = predictive(TaskSpec(examples=k), lines).float()
        torch.testing.assert_close(batch.targets[:, k, :216], expected)


def test_bare_line_is_a_whole_one_whose_punctuation_is_never_attended_to(monkeypatch):
    spec = RunSpec(batch=4)
    model, batches, batch = build_model(spec), ColorBatches(spec, "cpu"), draw_batch(batch=4)
    assert batch.tokens[0, batches.selections[True].position_ids].tolist() == [
        token for token in batch.tokens[0].tolist() if token not in (HIDDEN_OP, COMMA)
    ]
    bare, whole = (
        compute_loss(model, batch, view)
        for view in (batches.selections[True], batches.selections[False])
    )

    def mask_punctuation(q, k, v, positions, at):
        hidden = (batch.tokens[0] == HIDDEN_OP) | (batch.tokens[0] == COMMA)
        bias = positions.bias.masked_fill(hidden[:, None], -torch.inf)
        return compute_attention(q, k, v, positions._replace(bias=bias), at)

    monkeypatch.setattr(tuned, "compute_attention", mask_punctuation)
    assert compute_loss(model, batch, batches.selections[False]) == pytest.approx(bare, abs=1e-5)
    assert abs(bare - whole) > 1e-3


@pytest.mark.parametrize("examples", [0, 3, 8])
def test_crop_reaches_back_exactly_as_far_as_its_lines_can_start(examples):
    length = 6 * (examples + 1)
    earliest = list(range(96))
    for first_end, padding in itertools.product(range(length), range(32)):
        ends = [end for end in range(first_end, 96, length) if end >= padding]
        for time in range(96):
            start = max((end + 1 for end in ends if end < time), default=0)
            earliest[time] = min(earliest[time], start)
    spec = RunSpec(recipe="reference", task={"examples": examples})
    assert ColorBatches(spec, "cpu").selections[False].key_start == tuple(earliest)


@pytest.mark.parametrize("mask", [True, False])
def test_keys_that_tiles_skip_make_no_difference(mask, monkeypatch):
    spec = RunSpec(recipe="reference", batch=200, model={"depth": 1, "newline_mask": mask})
    model, batches = build_model(spec), ColorBatches(spec, "cpu")
    tokens = batches.draw_batch(torch.tensor(0)).tokens
    tokens = tokens[(tokens == PAD).sum(1).topk(8).indices]  # these have the longest lines
    expected = model(tokens)
    monkeypatch.setattr("colorscout.model.kernels.attention.is_compiling_for_cpu", lambda x: True)
    torch.testing.assert_close(
        tuned.run_tuned_forward(model, tokens, batches.selections[False])[0], expected
    )


def test_answers_only_counts_just_the_equals_signs_of_a_crop():
    batch = draw_batch(rows="crops")
    assert torch.equal(batch.loss_mask, batch.tokens == EQUALS)


@pytest.mark.parametrize("soft", [False, True])
def test_loss_weighs_tokens_not_rows(soft):
    """One token at loss 4 and three at loss 0 average to 1."""
    probs = torch.tensor([[1 - torch.e**-4, torch.e**-4], [1e-30, 1]])
    logits = F.pad(probs.log(), (0, 254), value=-1000)[:, None].expand(2, 3, -1)
    labels = torch.ones(2, 3, dtype=torch.long)
    counted = torch.tensor([[True, False, False], [True, True, True]])
    batch = Batch(labels, F.one_hot(labels, 256).float() if soft else labels, counted)
    loss = compute_loss(lambda tokens: logits, batch, PositionSelection(), is_stock=False)
    assert loss == pytest.approx(1)


def test_op_weights_set_both_the_ops_drawn_and_the_prior():
    task = TaskSpec(examples=0, ops=["mix", "lighten", "darken", "difference"])
    changes = {"op_weights": torch.tensor([0.0, 3, 1, 0])}
    exact, sampled = (
        draw_batch(0, changes, task=task, batch=8000, targets=t) for t in ("exact", "sampled")
    )
    a, b = decode_color(exact.tokens[:, 0]), decode_color(exact.tokens[:, 2])
    lighter = encode_color(a.maximum(b))
    darker = encode_color(a.minimum(b))
    labels = sampled.targets[:, 0]
    assert ((labels == lighter) | (labels == darker)).all()
    assert (labels == lighter).float().mean() == pytest.approx(0.75, abs=0.02)  # 4 standard errors
    expected = 0.75 * F.one_hot(lighter, 256) + 0.25 * F.one_hot(darker, 256)
    torch.testing.assert_close(exact.targets[:, 0], expected)
