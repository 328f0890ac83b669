import pytest
import torch
import torch.nn.functional as F

from colorscout import ModelSpec, RunSpec, TaskSpec, draw_contexts
from colorscout.model.interface import build_model
from colorscout.model.kernels import tuned
from colorscout.model.kernels.gelu import _Gelu
from colorscout.model.weights import get_weights
from colorscout.tasks.color.tokens import AT_EQUALS, NEWLINE, PAD, tokenize_lines
from helpers import reference

SHORT_AND_LONG = pytest.mark.parametrize("lines", [2, 4])  # they attend differently under no_grad


def create_model_and_rows(lines, mask=True, rows=3):
    """A model whose scalars have left their starting values, and rows of packed lines."""
    spec = ModelSpec(width=24, depth=3, heads=3, newline_mask=mask)
    model = build_model(RunSpec(model=spec, rows="crops")).double()
    with torch.no_grad():
        for number, weight in enumerate(model.parameters()):
            weight.mul_(1 + number / 20 * (weight.ndim == 0))
    return spec, model, tokenize_lines(draw_contexts(TaskSpec(), rows * lines)).view(rows, -1)


@pytest.mark.parametrize(("width", "count"), [(64, 229_385), (128, 851_977)])
def test_parameter_counts(width, count):
    """12 d² a layer, two tables of 256 d, and nine scalars."""
    model = build_model(RunSpec(model={"width": width}))
    assert sum(weight.numel() for weight in model.parameters()) == count


def test_compiled_gelu_is_the_exact_one():
    x = torch.linspace(-9, 9, 2001, requires_grad=True)
    ours, exact = _Gelu.apply(x), F.gelu(x.double())
    torch.testing.assert_close(ours.double(), exact, atol=1e-6, rtol=0)
    slopes = (torch.autograd.grad(y.sum(), x)[0] for y in (ours, exact))
    torch.testing.assert_close(*slopes, atol=1e-6, rtol=0)


def test_initial_weights():
    model = build_model(RunSpec(recipe="reference")).requires_grad_(False)
    attn, mlp = model.blocks[0].attn, model.blocks[0].mlp
    assert [attn.s_qk(), mlp.s_u, model.s_z()] == pytest.approx([8**0.5, 1, 1])
    assert [attn.s_qk.stored, model.s_z.stored] == [0.125, 0.125]
    assert float(build_model(RunSpec()).s_z().detach()) == pytest.approx(12)
    assert torch.equal(model.readout.weight, model.embedding.weight)
    assert model.readout.weight.data_ptr() != model.embedding.weight.data_ptr()
    for layer in model.embedding, attn.query, attn.key, attn.value, mlp.up:
        assert layer.weight.norm(dim=1).tolist() == pytest.approx([1] * len(layer.weight))
    for layer in attn.out, mlp.down:
        assert layer.weight.norm(dim=0).tolist() == pytest.approx([1] * layer.weight.shape[1])


def test_offset_gives_the_embeddings_a_shared_direction_and_changes_nothing_else():
    plain, shifted = (get_weights(build_model(RunSpec(embedding_offset=x))) for x in (False, 2))
    rows = shifted["embedding.weight"].detach()
    assert (rows @ rows.T).mean() == pytest.approx(2**2 / (1 + 2**2), abs=0.01)
    torch.testing.assert_close(rows.norm(dim=1), torch.ones(256))
    assert [name for name in plain if not torch.equal(plain[name], shifted[name])] == [
        "embedding.weight"
    ]


def test_seed_decides_the_initial_weights():
    first, again, other = (get_weights(build_model(RunSpec(seed=seed))) for seed in (1, 1, 2))
    for name in ("embedding.weight", "blocks.3.mlp.down.weight"):
        assert torch.equal(first[name], again[name])
        assert not torch.equal(first[name], other[name])


@SHORT_AND_LONG
@pytest.mark.parametrize("mask", [True, False])
def test_forward_matches_reference(lines, mask):
    spec, model, rows = create_model_and_rows(lines, mask)
    rows[1] = rows[1].roll(7)
    expected = [
        reference.compute_logits(get_weights(model), spec, 12, row, NEWLINE)
        for row in rows.tolist()
    ]
    torch.testing.assert_close(model(rows), torch.stack(expected))
    torch.testing.assert_close(
        tuned.run_tuned_forward(model, rows, tuned.PositionSelection())[0], torch.stack(expected)
    )
    with torch.no_grad():
        torch.testing.assert_close(
            tuned.run_tuned_forward(model, rows, tuned.PositionSelection())[0],
            torch.stack(expected),
        )


@pytest.mark.parametrize("count", [3, 4])  # an even number are packed two to a row
@pytest.mark.parametrize("mask", [True, False])
def test_compiled_layout_agrees_with_reference(count, mask, monkeypatch):
    monkeypatch.setattr("colorscout.model.kernels.attention.is_compiling_for_cpu", lambda x: True)
    spec, model, rows = create_model_and_rows(2, mask, count)
    rows = torch.stack([row.roll(5 * number) for number, row in enumerate(rows)])
    expected = [
        reference.compute_logits(get_weights(model), spec, 12, row, NEWLINE)
        for row in rows.tolist()
    ]
    torch.testing.assert_close(
        tuned.run_tuned_forward(model, rows, tuned.PositionSelection())[0], torch.stack(expected)
    )


@SHORT_AND_LONG
def test_packed_lines_give_the_logits_of_each_line_alone(lines):
    _, model, rows = create_model_and_rows(lines)
    torch.testing.assert_close(model(rows).reshape(-1, 24, 256), model(rows.view(-1, 24)))


@SHORT_AND_LONG
@pytest.mark.parametrize("mask", [True, False])
def test_token_change_affects_neither_earlier_positions_nor_other_lines(lines, mask):
    _, model, rows = create_model_and_rows(lines, mask)
    edited = rows.clone()
    edited[:, 8] = (edited[:, 8] + 1) % 216
    changed = (model(rows) != model(edited)).any(-1).any(0).nonzero().flatten().tolist()
    assert changed == list(range(8, 24 if mask else 24 * lines))


@SHORT_AND_LONG
def test_selected_positions_and_hidden_states(lines):
    _, model, rows = create_model_and_rows(lines)
    logits, states = model(rows, hidden=True)
    torch.testing.assert_close(
        tuned.run_tuned_forward(model, rows, tuned.PositionSelection(AT_EQUALS))[0],
        logits[:, AT_EQUALS],
    )
    torch.testing.assert_close(
        tuned.run_tuned_forward(model, rows, tuned.PositionSelection(AT_EQUALS), True)[1], states
    )
    assert [tuple(state.shape) for state in states] == [(3, 24 * lines, 24)] * 4
    torch.testing.assert_close(states[0], model.embedding.weight[rows])
    torch.testing.assert_close(model.readout(states[-1]) * model.s_z(), logits)


@SHORT_AND_LONG
def test_padding_and_empty_lines_stay_finite(lines):
    _, model, rows = create_model_and_rows(lines)
    rows[0, :31], rows[1] = PAD, NEWLINE
    model(rows).logsumexp(-1).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
