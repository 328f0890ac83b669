"""Each hook point, against a calculation from the model's weights."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import colorscout as cs
from colorscout import UserError
from colorscout.tasks.color.batches import ColorBatches
from colorscout.tasks.color.tokens import TOKEN_NAMES

TASK = cs.TaskSpec(ops=["mix", "screen", "difference"])
CONTEXTS = cs.held_out(TASK, 90)  # 270 contexts, which is more than one chunk


@pytest.fixture
def model():
    torch.manual_seed(0)
    return cs.NGPT(width=16, depth=2, heads=2).eval()


class Recurrent(nn.Module):
    def __init__(self, vocabulary=256):
        super().__init__()
        self.table, self.rnn = nn.Embedding(vocabulary, 8), nn.GRU(8, 8, batch_first=True)
        self.unused, self.out = nn.ReLU(), nn.Linear(8, vocabulary)

    def forward(self, tokens):
        return self.out(self.rnn(self.table(tokens))[0])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def rotate_pairs(x):  # (n, time, heads, 8), with complex numbers
    angle = torch.arange(x.shape[1])[:, None, None] * 10_000 ** (-torch.arange(4) / 4)
    rotated = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones_like(angle), angle)
    return F.normalize(torch.cat([rotated.real, rotated.imag], -1), dim=-1)


@torch.no_grad()
@pytest.mark.parametrize("with_patterns", [False, True])  # patterns need the plain forward pass
def test_activations_match_the_formulas(model, with_patterns):
    names = ["hook_embed", "blocks.*.hook_resid_*", "*.hook_z", "blocks.*.mlp.hook_post"]
    saved = cs.get_activations(model, CONTEXTS, names + ["*hook_pattern"] * with_patterns)
    assert len(saved) == 9 + 2 * with_patterns
    assert_close(saved["hook_embed"], h := model.embedding.weight[cs.prompts(CONTEXTS)])
    for index, block in enumerate(model.blocks):
        attn, mlp = block.attn, block.mlp
        q, k, v = ((h @ m.weight.T).view(-1, 22, 2, 8) for m in (attn.query, attn.key, attn.value))
        scores = torch.einsum("nqhd,nkhd->nhqk", rotate_pairs(q), rotate_pairs(k)) * attn.s_qk()
        pattern = (scores + torch.full((22, 22), -math.inf).triu(1)).softmax(-1)
        z = torch.einsum("nhqk,nkhd->nqhd", pattern, v)
        middle = F.normalize(h + F.normalize(z.flatten(2) @ attn.out.weight.T, dim=-1), dim=-1)
        units = F.gelu(4 * middle @ mlp.up.weight.T)
        h = F.normalize(middle + F.normalize(units @ mlp.down.weight.T, dim=-1), dim=-1)
        expected = {"attn.hook_z": z, "hook_resid_mid": middle, "mlp.hook_post": units}
        expected |= {"hook_resid_post": h} | (
            {"attn.hook_pattern": pattern} if with_patterns else {}
        )
        for name, value in expected.items():
            assert_close(saved[f"blocks.{index}.{name}"], value)


@pytest.mark.parametrize("block", [0, 1])
@pytest.mark.parametrize(
    ("name", "index", "layer", "columns"),
    [
        ("attn.hook_z", (..., 1, slice(None)), "attn.out", slice(8, 16)),
        ("attn.hook_pattern", (slice(None), 1), "attn.out", slice(8, 16)),
        ("mlp.hook_post", (..., slice(20)), "mlp.down", slice(20)),
        ("attn.value", (..., slice(8)), "attn.out", slice(8)),
    ],
)
def test_zeroing_an_activation_equals_zeroing_output_columns(
    model, block, name, index, layer, columns
):
    def set_to_zero(value, x):
        value[index] = 0
        return value

    clean, edited = cs.predict(model, CONTEXTS), copy.deepcopy(model)
    edited.get_submodule(f"blocks.{block}.{layer}").weight.data[:, columns] = 0
    actual = cs.predict(model, CONTEXTS, hooks={f"blocks.{block}.{name}": set_to_zero})
    assert_close(actual, cs.predict(edited, CONTEXTS))
    assert (actual - clean).abs().max() > 0.01
    assert torch.equal(cs.predict(model, CONTEXTS), clean)


def test_edit_equals_hooks_at_the_layers(model):
    edit = cs.project_out(3, dose=0.7, role="answer")
    expected = cs.predict(model, CONTEXTS, edit)
    assert_close(
        cs.predict(model, CONTEXTS, hooks={"hook_embed": edit, "*.hook_resid_post": edit}), expected
    )
    assert (expected - cs.predict(model, CONTEXTS)).abs().max() > 1e-4


@pytest.mark.parametrize("count", [1, 256, 257, 270])
def test_patching_the_last_layer_gives_the_source_answers(model, count):
    clean, name = CONTEXTS[:count], "blocks.1.hook_resid_post"
    saved = cs.get_activations(model, source := cs.draw_counterfactuals(clean), name)
    patched = cs.predict(model, clean, hooks={name: lambda value, x: saved[name][x.indices]})
    assert_close(patched, cs.predict(model, source))


def test_hook_input_describes_the_chunk(model):
    inputs = []
    cs.predict(model, CONTEXTS, hooks={"blocks.1.mlp": lambda value, x: inputs.append(x) or value})
    assert len(inputs) > 1 and torch.cat([x.indices for x in inputs]).tolist() == [*range(270)]
    x = inputs[-1]
    chunk = CONTEXTS[x.indices]
    assert (x.name, x.module, x.training) == ("blocks.1.mlp", model.blocks[1].mlp, False)
    assert_close(x.inputs[0], *cs.get_activations(model, chunk, "blocks.1.hook_resid_mid").values())
    assert torch.equal(x.tokens, cs.prompts(chunk))
    assert torch.equal(x.op, chunk.op[:, None].expand(-1, 22))
    assert x.where("query.equals").nonzero()[:, 1].tolist() == [21] * len(chunk)
    columns = [x.ops.index(op) for op in TASK.ops]
    assert_close(x.posterior[:, -1, columns].double(), cs.posterior(TASK, chunk))


def read_fixed_random(model, contexts):
    values = []
    hook = {"hook_embed": lambda value, x: values.append(x.fixed_random) or value}
    cs.predict(model, contexts, hooks=hook)
    return torch.cat(values)[:, 0]


def test_fixed_random_depends_only_on_the_line(model):
    values = read_fixed_random(model, contexts := cs.draw_contexts(TASK, 4000))
    assert torch.equal(
        read_fixed_random(model, contexts[torch.arange(9, 0, -1)]), values[1:10].flip(0)
    )
    # Uniform within each op: the Kolmogorov-Smirnov bound is passed once in 10⁵ times.
    for op in contexts.op.unique():
        ordered = values[contexts.op == op].sort().values
        assert (ordered - torch.linspace(0, 1, len(ordered))).abs().max() < 2.5 / len(
            ordered
        ) ** 0.5

    spec = cs.RunSpec(
        task=TASK, seed=7, batch=5, hooks={"a": {"use": "project_out", "at": "x", "direction": 0}}
    )
    batch = ColorBatches(spec, torch.device("cpu")).get_batch(3)
    for tokens, number in zip(batch.tokens, batch.metadata.fixed_random[:, 0], strict=True):
        line = cs.parse_line(" ".join(TOKEN_NAMES[token] for token in tokens))
        assert read_fixed_random(model, line) == number


def test_any_submodule_of_any_model_can_be_hooked():
    torch.manual_seed(0)
    model = Recurrent()
    saved = cs.get_activations(model, CONTEXTS, "rnn")
    assert_close(saved["rnn"], model.rnn(model.table(cs.prompts(CONTEXTS)))[0].detach())
    answers = cs.predict(model, CONTEXTS, hooks={"rnn": lambda value, x: 0 * value})
    assert_close(answers, model.out.bias.detach().double().softmax(0)[:216].expand(270, -1))
    with pytest.raises(UserError, match="never calls unused"):
        cs.predict(model, CONTEXTS, hooks={"unused": lambda value, x: value})


def test_glob_stays_within_one_part_of_a_name(model):
    assert [*cs.get_activations(model, CONTEXTS[:2], "blocks.*")] == ["blocks.0", "blocks.1"]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"blocks.0.hook_resid_pots": abs}, "did you mean 'blocks.0.hook_resid_post'"),
        ({"hook_embed": lambda value, x: None}, "gave None; it should return a tensor"),
        ({"hook_embed": lambda value, x: torch.zeros(270, 22, 16)}, "holds the contexts 0 to 255"),
        ({"hook_embed": torch.zeros(3)}, "should be a function"),
        ({"hook_embed": cs.project_out(0, layers=1)}, "remove its `layers`"),
        ([abs], "should be a dict"),
    ],
)
def test_bad_hook_is_refused_and_removed(model, hooks, message):
    with pytest.raises(UserError, match=message):
        cs.predict(model, CONTEXTS, hooks=hooks)
    assert not any(module._forward_hooks for module in model.modules())


def test_activation_without_rows_is_refused(model):
    with pytest.raises(UserError, match="no row for each"):
        cs.get_activations(model, CONTEXTS, "s_z")
