"""A user's model, loss and optimizer train as in a plain PyTorch loop, and repeat exactly."""

import importlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import colorscout as cs
from colorscout.model.interface import find_hidden_matrices
from colorscout.store.tensors import read_state
from colorscout.tasks.color.batches import ColorBatches
from helpers.components import create_spec, read_weight_bytes, train_specs, write_file

pytestmark = [
    pytest.mark.usefixtures("working_directory"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]

WIDTH = 8


class Model(nn.Module):
    """Has most of the features of torch that a training loop can get wrong."""

    def __init__(self, vocabulary):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary)
        self.readout.weight = self.embedding.weight
        self.norm, self.frozen_norm = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH).eval()
        self.thawed = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.sometimes, self.unused = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.ones(3))
        self.recomputed, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)
        self.recomputed.weight.register_post_accumulate_grad_hook(zero_first_row)
        self.call_count = 0

    def get_extra_state(self):
        return {"call_count": self.call_count}

    def set_extra_state(self, state):
        self.call_count = state["call_count"]

    def forward(self, tokens, hidden=False):
        self.call_count += self.training
        if self.call_count == 5:
            self.thawed.requires_grad_(True)
        h = self.frozen_norm(self.norm(self.embedding(tokens).mT)).mT.tanh()
        h = self.thawed(checkpoint(self.recomputed, h, use_reentrant=self.training)).tanh()
        if self.training and random.random() + np.random.rand() < 1:
            h = h + self.sometimes(self.dropout(h))
        return (self.readout(h), [h]) if hidden else self.readout(h)


def zero_first_row(weight):
    weight.grad[0] = 0


class Smooth(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens, hidden=False):
        h = self.embedding(tokens).tanh()
        return (self.readout(h), [h]) if hidden else self.readout(h)


class GPT2(nn.Module):
    def __init__(self, vocabulary):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": 32}
        config = GPT2Config(vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **sizes)
        self.gpt = GPT2LMHeadModel(config)

    def forward(self, tokens, hidden=False):
        output = self.gpt(tokens, output_hidden_states=True)
        return (output.logits, list(output.hidden_states)) if hidden else output.logits


class ProbeLoss(nn.Module):
    """A loss with parameters, and with a buffer that training changes."""

    def __init__(self, scale):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-scale, scale, WIDTH))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        projection = x.states[-1] @ self.weight
        if self.training:
            self.mean.lerp_(projection.mean().detach(), 0.5)
        return (projection - self.mean.clone() - 1).square().mean()


def create_lookahead(parameters, lr):
    from pytorch_optimizer import Lookahead

    return Lookahead(torch.optim.AdamW(parameters, lr=lr), k=4)


def create_sam(parameters, lr):
    from pytorch_optimizer import SAM

    return SAM(parameters, torch.optim.SGD, lr=lr, momentum=0.9)


def create_lbfgs(parameters, lr):
    return torch.optim.LBFGS(parameters, lr, max_iter=2)  # more would magnify rounding errors


def create_adam(parameters, lr):
    return torch.optim.Adam(parameters, lr, betas=(0.9, 0.95))


def train_plainly(spec, model_class, create_optimizer, closure=None, create_graph=False):
    """The loop that colorscout must equal. It shares only the batches, the rates and the seeds."""
    torch.manual_seed(spec.seed)
    model, probe = model_class(256), ProbeLoss(0.5)
    optimizer = create_optimizer([*model.parameters(), *probe.parameters()], lr=spec.lr)
    getattr(optimizer, "train", lambda: None)()
    batches = ColorBatches(spec, "cpu")

    def compute_loss():
        optimizer.zero_grad()
        logits, states = model(batch.tokens, hidden=True)
        loss = F.cross_entropy(logits[:, 3::6].flatten(0, 1), batch.targets.flatten())
        loss = loss + 0.25 * probe(type("LossInput", (), {"states": states}))
        loss.backward(create_graph=create_graph)
        return loss

    for step, lr in enumerate(spec.build_schedule_tables()["lr"]):
        batch = batches.draw_batch(torch.tensor(step))
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(hash((spec.seed, step)) % 2**32)
        optimizer.param_groups[0]["lr"] = float(np.float32(lr))
        if closure != "only":
            compute_loss()
        optimizer.step(*[compute_loss] * bool(closure))
    getattr(optimizer, "eval", lambda: None)()
    return model, probe


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("model_class", "optimizer", "plain_options"),
    [
        (Model, "torch.optim:AdamW", {}),
        (Model, "adam", {}),
        (Model, "schedulefree:AdamWScheduleFree", {}),
        (GPT2, "schedulefree:AdamWScheduleFree", {}),
        (Smooth, create_lookahead, {}),
        (Smooth, create_sam, {"closure": "also"}),
        (Smooth, create_lbfgs, {"closure": "only"}),
        (Smooth, "pytorch_optimizer:SophiaH", {"create_graph": True}),
    ],
)
def test_paused_run_equals_a_plain_pytorch_loop(model_class, optimizer, plain_options):
    spec = create_spec(
        model={"use": model_class},
        losses={"probe": {"use": ProbeLoss, "scale": 0.5, "weight": 0.25}},
        optimizer=optimizer,
        seed=3,
        lr=0.02,
        evaluation={"contexts": 4, "records": 4},
        **{"targets": "sampled", "noise_ramp": False, "op_weights": False},
    )
    train_specs(spec, until=7)
    row = train_specs(spec)

    if optimizer == "adam":
        optimizer = create_adam
    elif isinstance(optimizer, str):
        module_name, name = optimizer.split(":")
        optimizer = getattr(importlib.import_module(module_name), name)
    model, probe = train_plainly(spec, model_class, optimizer, **plain_options)
    trained = cs.load_model("r0-s3")
    # Biases before a normalisation have a gradient of 0, whose rounding errors Adam magnifies.
    names = [name for name in model.state_dict() if "c_attn.bias" not in name]
    actual, expected = ({n: m.state_dict()[n] for n in names} for m in (trained, model))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)
    contexts = cs.held_out(spec.task, 4)
    assert row["kl"] == pytest.approx(
        cs.score(contexts, cs.predict(model, contexts))["kl"], rel=1e-4
    )
    if "ScheduleFree" not in optimizer.__name__:  # a checkpoint has the training values
        extra = read_state(cs.Store().get_run(row["id"]).get_state_path(12))[0].extra
        torch.testing.assert_close(extra["losses.probe/weight"], probe.weight, atol=2e-4, rtol=1e-3)


def test_evaluation_pauses_and_earlier_runs_change_no_bit():
    def create_case(seed=0, records=2):
        return create_spec(
            model={"use": Model},
            optimizer="schedulefree:AdamWScheduleFree",
            evaluation={"contexts": 4, "records": records},
            seed=seed,
        )

    expected = read_weight_bytes(train_specs(create_case(), store="alone"), "alone")
    train_specs(create_case(records=12), until=5)
    assert read_weight_bytes(train_specs(create_case(seed=1), create_case(records=12))) == expected


STATEFUL_FILE = """
    import random
    import numpy as np, torch
    import helper
    torch.set_float32_matmul_precision("medium")
    direction = torch.randn(16) * random.random() * np.random.rand()
    def pull(x):
        h = x.states[1].mean((0, 1))
        helper.mean.lerp_(h.detach(), 0.1)
        return 20 * h @ (helper.mean + direction)
"""


def test_module_state_is_fresh_and_seeded_for_each_run():
    write_file("mine.py", STATEFUL_FILE)
    write_file("helper.py", "import torch\nmean = torch.zeros(16)")
    specs = [create_spec(losses={"pull": "mine.py:pull"}, seed=seed) for seed in (0, 1)]
    random.seed(5)
    caller_state = random.getstate(), torch.get_rng_state().tolist()
    after_another = read_weight_bytes(train_specs(*specs))
    assert (random.getstate(), torch.get_rng_state().tolist()) == caller_state
    assert torch.get_float32_matmul_precision() == "highest"

    more_records = create_spec(losses={"pull": "mine.py:pull"}, seed=1, evaluation={"contexts": 4})
    in_a_worker = train_specs(create_spec(), more_records, store="workers", jobs=2)
    assert read_weight_bytes(in_a_worker, "workers") == after_another


def test_model_and_a_loss_share_their_variables():
    shared = {}

    class Publishing(Smooth):
        def forward(self, tokens):
            shared["penalty"] = self.embedding.weight.sum() * 0 + 3
            return super().forward(tokens)

    train_specs(create_spec(model={"use": Publishing}, losses={"aux": lambda x: shared["penalty"]}))
    assert set(cs.curves("case")["aux"]) == {3} and shared == {}


def test_loss_cannot_change_the_next_losss_input():
    def overwrite_inputs(x):
        for tensor in (x.op, x.tokens, x.logits, x.loss_mask, x.states[1]):
            tensor.zero_()
        return 0

    def read_inputs(x):
        return x.op.sum() + x.tokens.sum() + x.logits.sum() + x.loss_mask.sum() + x.states[1].sum()

    train_specs(
        create_spec(losses={"read": read_inputs}),
        create_spec(losses={"a": overwrite_inputs, "read": read_inputs}),
    )
    alone, after = (curve["read"].tolist() for _, curve in cs.curves("case").groupby("arm"))
    assert after == alone


class Layers(Smooth):
    def __init__(self, vocabulary, frozen=None):
        super().__init__(vocabulary)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.LazyLinear(WIDTH)
        if frozen:
            self.get_submodule(frozen).requires_grad_(False)

    def forward(self, tokens):
        return self.readout(self.second(self.first(self.embedding(tokens)).tanh()))


def create_sgd_of_trainable(parameters, lr):
    return torch.optim.SGD([weight for weight in parameters if weight.requires_grad], lr, 0.9)


@pytest.mark.parametrize("optimizer", ["mixed-muon", create_sgd_of_trainable])
def test_branch_matches_optimizer_state_by_name(optimizer):
    def create_case(frozen=None, **settings):
        return create_spec(model={"use": Layers, "frozen": frozen}, optimizer=optimizer, **settings)

    trunk, frozen_trunk = create_case(), create_case("first")
    train_specs(
        trunk,
        create_case("first", start={"run": trunk, "at": 11}),
        frozen_trunk,
        create_case(start={"run": frozen_trunk, "at": 11}),
    )
    whole, frozen_late, frozen, thawed = (cs.load_model(f"r{index}") for index in range(4))
    # In the one step that differs, the other layers get the trunk's gradients and momenta.
    torch.testing.assert_close(frozen_late.second.weight, whole.second.weight, atol=1e-7, rtol=0)
    assert not torch.equal(frozen_late.first.weight, whole.first.weight)
    assert not torch.equal(thawed.first.weight, frozen.first.weight)


def test_muon_takes_the_hidden_matrices_of_any_layer():
    model = GPT2(256)
    model.recurrent, model.positions = nn.GRU(4, 4), nn.Parameter(torch.zeros(22, 4))
    names = {weight: name for name, weight in model.named_parameters()}
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert [names[weight] for weight in find_hidden_matrices(model, 256)] == [
        *(f"gpt.transformer.h.0.{layer}.weight" for layer in layers),
        *("recurrent.weight_ih_l0", "recurrent.weight_hh_l0"),
    ]


def test_stored_weights_load_into_a_plain_ngpt_with_all_their_settings():
    model = {"width": 16, "depth": 2, "heads": 2, "newline_mask": False, "tied_readout": True}
    row = train_specs(create_spec(model=model, rows="crops", logit_scale=3, steps=2))
    plain = cs.NGPT(width=16, depth=2)
    plain.load_state_dict(load_file(cs.Store().get_run(row["id"]).get_weights_path()))
    tokens = torch.arange(200, 224)[None]  # with a newline among them
    assert torch.equal(plain(tokens), cs.load_model("r0-s0")(tokens))


def test_compiled_step_trains_components_as_an_eager_one_does():
    calls = []

    def count_calls(x):
        calls.append(1)
        return len(calls) * x.states[0].square().mean()

    losses = {"probe": {"use": ProbeLoss, "scale": 0.5}, "counter": count_calls}
    spec, events = create_spec(model={"use": Smooth}, losses=losses, optimizer="adam"), []
    compiled = train_specs(spec, store="compiled", compiled=True, report=events.append)
    assert compiled["kl"] == pytest.approx(train_specs(spec)["kl"], rel=1e-4)
    assert cs.Store("compiled").get_run(compiled["id"]).read_result()["sittings"][0]["compiled"]
    fallbacks = [event.message for event in events if "eagerly" in event.message]
    assert [message.partition(",")[0] for message in fallbacks] == ["the loss counter runs eagerly"]
