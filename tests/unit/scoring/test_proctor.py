import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import colorscout as cs
from colorscout import UserError, proctor_loss
from colorscout.model.interface import build_model
from colorscout.tasks.color.language import generate_tokens, has_repeated_operands
from colorscout.tasks.color.tokens import tokenize_lines
from colorscout.training.loop import create_backend
from helpers.specs import create_tiny_spec
from helpers.training import PLAIN, TUNED, OperationTrace, train_spec

EVERY_TOKEN = {"loss": "all", "targets": "sampled"}


def compute_with_loops(logits, targets):
    total = 0
    for rows, right in zip(logits.softmax(-1).tolist(), targets.tolist(), strict=True):
        pressures = []
        for token in range(len(rows[0])):
            if wrong := [row[token] for row, y in zip(rows, right, strict=True) if y != token]:
                pressures.append(sum(wrong) / len(wrong))
        total += len(rows) * sum((p - sum(pressures) / len(pressures)) ** 2 for p in pressures)
        total -= sum(math.log(row[y]) for row, y in zip(rows, right, strict=True)) / len(rows)
    return total / len(logits)


def sample_case(seed, batch, positions, vocabulary):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(batch, positions, vocabulary, generator=generator).double()
    return logits, torch.randint(vocabulary, (batch, positions), generator=generator)


def test_worked_example():
    same = torch.tensor([[[0.5, 0.48, 0.01, 0.01]] * 3])
    rotated = torch.tensor(
        [[0.5, 0.48, 0.01, 0.01], [0.5, 0.01, 0.48, 0.01], [0.5, 0.01, 0.01, 0.48]]
    )
    targets = torch.zeros(1, 3, dtype=torch.long)
    assert proctor_loss(same.log(), targets) == pytest.approx(1.134947, abs=1e-6)
    assert proctor_loss(rotated[None].log(), targets) == pytest.approx(0.693147, abs=1e-6)
    assert proctor_loss(same.log().bfloat16(), targets.int()).dtype == torch.float32


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 5), st.integers(1, 6))
def test_penalty_matches_plain_loops(seed, batch, positions, vocabulary):
    case = sample_case(seed, batch, positions, vocabulary)
    assert proctor_loss(*case) == pytest.approx(compute_with_loops(*case))


def test_nothing_is_detached():
    logits, targets = sample_case(0, 2, 4, 5)
    targets[0] = 3  # right everywhere, so it has no pressure
    assert torch.autograd.gradcheck(proctor_loss, (logits.requires_grad_(), targets))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([[0, -100]], "-100 is padding"),
        ([[0, 4]], "4 is padding"),
        ([[0, 3]], "3 is padding"),
        ([[0]], "shape"),
        ([[0.0, 1.0]], "token ids"),
    ],
)
def test_masked_targets_are_refused(targets, message):
    with pytest.raises(UserError, match=message):
        proctor_loss(torch.zeros(1, 2, 4), torch.tensor(targets), padding=3)


@pytest.mark.parametrize("change", [{"rows": "crops"}, {"targets": "exact"}, {"loss": "answers"}])
def test_run_that_v1_does_not_define_is_refused(change):
    with pytest.raises(ValueError, match=f"proctor needs {next(iter(change))} = .*, as "):
        create_tiny_spec(proctor=True, **EVERY_TOKEN | change)


def test_step_minimises_the_objective_at_its_scheduled_weight(tmp_path):
    (tmp_path / "s.csv").write_text("STEP,lr,proctor::step\n0,0,0\n1,0,1\n2,0,50\n3,,\n")
    spec = create_tiny_spec(
        steps=3, schedule=tmp_path / "s.csv", noise_ramp=False, op_weights=False, **EVERY_TOKEN
    )
    step = train_spec(spec, PLAIN)
    for count, weight in enumerate([0, 1, 50]):
        batch = step.batches.draw_batch(torch.tensor(count))
        logits = build_model(spec)(batch.tokens).detach()
        plain = F.cross_entropy(logits.mT, batch.targets)
        penalty = compute_with_loops(logits, batch.targets) - plain
        assert penalty > 0.01
        assert float(step.losses[0, count]) == pytest.approx(
            float(plain + weight * penalty), rel=1e-4
        )


def test_threads_share_a_proctor_batch_without_changing_it(monkeypatch):
    spec = create_tiny_spec(proctor=20, **EVERY_TOKEN)
    whole = train_spec(spec, PLAIN)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert create_backend(spec, TUNED).part_count == 2
    torch.testing.assert_close(train_spec(spec, TUNED).losses, whole.losses, rtol=1e-3, atol=0)


def test_proctor_step_on_shuffled_lines_could_be_captured():
    backend = create_backend(
        create_tiny_spec(proctor=1, shuffle_colors=True, **EVERY_TOKEN),
        replace(PLAIN, device="meta"),
    )
    with OperationTrace() as trace:
        backend.step()
    assert trace.devices == {"meta"}


class Constant(torch.nn.Module):
    """Stands in for a model: it gives these chances, whatever it is shown."""

    def __init__(self, probs):
        super().__init__()
        self.logits = F.pad(torch.tensor(probs), (0, 256 - len(probs))).log()

    def forward(self, tokens):
        return self.logits.expand(*tokens.shape, -1)


def test_language_scores_of_uniform_model():
    task = cs.TaskSpec()
    scores = cs.language_scores(Constant([1 / 256] * 256), task, cs.held_out(task, 20))
    assert scores["bits"] == pytest.approx(8) and scores["penalty"] == pytest.approx(0, abs=1e-12)
    assert scores["greedy_loops"] == 1 and scores["sampled_loops"] < 0.01
    assert scores["grammar_loops"] == pytest.approx(6 / 216**2, rel=1e-3)  # six pairs of pairs
    # Of 23 tokens, seven are uniform operands, and four answers cost less than that.
    assert 7 < scores["grammar_bits"] * 23 / math.log2(216) < 10


def test_generate_tokens_samples_from_softmax():
    written = generate_tokens(
        Constant([0.2, 0, 0.8]), torch.zeros(1000, 1, dtype=torch.long), 11, False
    )
    shares = torch.bincount(written[:, 1:].flatten()) / 10_000
    assert shares.tolist() == pytest.approx([0.2, 0, 0.8], abs=0.02)  # five standard errors


@pytest.mark.parametrize(
    ("query", "is_loop"), [("cf60 ? c39c", True), ("c39c ? cf60", False), ("cf60 ? c636", False)]
)
def test_loop_repeats_both_operands(query, is_loop):
    line = cs.parse_line(f"cf60 ? c39c = cf9c , c093 ? c636 = cf9c , {query} =")
    assert has_repeated_operands(tokenize_lines(line)).tolist() == [is_loop]


def test_only_runs_trained_on_every_token_have_language_scores(cli, scout_file):
    arms = "[[arms]]\nname='a'\n[[arms]]\nname='p'\nloss='all'\ntargets='sampled'\nproctor=true"
    cli("run", scout_file(arms), "--jobs", 1, "--no-png")
    assert "language" not in cli("score", "a-s0", "--json")
    stored = cli("score", "p-s0", "--json")["language"]
    assert stored == pytest.approx(cli("score", "p-s0", "--recompute", "--json")["language"])
    assert f"{stored['bits']:.4f}" in cli("score", "p-s0").stdout
    page = cs.Store().get_report_directory("tiny") / "index.html"
    assert f"{stored['penalty']:.4f}" in page.read_text()
