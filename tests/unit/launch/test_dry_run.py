"""What cannot be made right is refused, with its cause, before any long work."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import colorscout as cs
from colorscout import UserError
from helpers.components import create_spec, read_weight_bytes, train_specs, write_file

pytestmark = pytest.mark.usefixtures("working_directory")


class Attending(nn.Module):
    def __init__(self, vocabulary, fault=None):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)
        self.fault, self.gate, self.temperature = fault, nn.Parameter(torch.zeros(())), 1.0

    def forward(self, tokens):
        h = self.embedding(tokens)
        is_causal = {"no mask": False, "no mask in training": not self.training}.get(
            self.fault, True
        )
        mixed = F.scaled_dot_product_attention(h, h, h, is_causal=is_causal)
        if self.fault == "behind a gate at zero":
            mixed = self.gate * h.roll(-1, 1)
        if self.fault == "unsaved temperature" and self.training:
            self.temperature *= 0.9
        noise = np.random.default_rng().random() if self.fault == "unseeded" else 1
        return self.readout(h + noise * mixed) / self.temperature


def assert_refused(pattern, *specs, **options):
    events = []
    with pytest.raises(UserError, match=pattern):
        train_specs(*specs, report=events.append, **options)
    assert sum(event.kind == "started" for event in events) == len(specs) - 1


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("no mask", "sees later positions in eval mode"),
        ("no mask in training", "sees later positions in training mode"),
        ("behind a gate at zero", "sees later positions"),
        ("unsaved temperature", "cannot be stored: a new instance"),
        ("unseeded", "two runs with seed 0 differ"),
    ],
)
def test_model_that_cannot_be_scored_is_refused(fault, pattern):
    assert_refused(pattern, create_spec(model={"use": Attending, "fault": fault}))


def test_causal_model_is_accepted():
    assert train_specs(create_spec(model={"use": Attending}))["kl"] > 0


def test_lr_finder_refuses_the_same_model():
    spec = create_spec(model={"use": Attending, "fault": "no mask"})
    with pytest.raises(UserError, match="sees later positions"):
        cs.lr_find(cs.Scout("s", [cs.ScoutRun("a", spec)]))


class DelayedSignDescent(torch.optim.Optimizer):
    """Its counter has no effect within a dry run."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.step_count = 0

    @torch.no_grad()
    def step(self):
        self.step_count += 1
        for weight in self.param_groups[0]["params"] * (self.step_count > 8):
            weight -= self.param_groups[0]["lr"] * weight.grad.sign()


def create_stateful_settings(kind):
    memory, generator = torch.zeros(()), np.random.default_rng(0)
    losses = {
        "tensor": lambda x: memory.add_(1).clone() * x.states[1].mean(),
        "generator": lambda x: generator.random() * x.states[1].mean(),
    }
    return (
        {"losses": {"mine": losses[kind]}} if kind in losses else {"optimizer": DelayedSignDescent}
    )


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("tensor", "losses.mine.memory"),
        ("generator", "mine.generator"),
        ("counter", "optimizer.step_count"),
    ],
)
def test_unsaved_state_is_never_resumed(kind, path):
    spec = create_spec(**create_stateful_settings(kind))
    assert_refused(f"cannot be paused or screened at step 6: .*{path}", spec, until=6)
    assert_refused(
        "its trunk cannot be branched",
        spec,
        create_spec(**create_stateful_settings(kind), start={"run": spec, "at": 6}),
    )

    def raise_interrupt(event):
        if event.row:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_specs(spec, store="interrupted", report=raise_interrupt)
    restarted = read_weight_bytes(train_specs(spec, store="interrupted"), "interrupted")
    assert restarted == read_weight_bytes(train_specs(spec))


def test_cache_is_not_unsaved_state():
    cache = {}

    def use_cache(x):
        cache["last"] = x.states[1].detach()
        return (cache.setdefault("weights", torch.arange(16.0)) * x.states[1]).mean()

    train_specs(spec := create_spec(losses={"mine": use_cache}), until=6)
    assert cs.Store().find("r0-s0").step == 6
    assert read_weight_bytes(train_specs(spec)) == read_weight_bytes(
        train_specs(spec, store="b"), "b"
    )


def test_monkeypatch_is_refused_and_undone():
    write_file("mine.py", """
        import torch.nn.functional as F
        F.gelu = F.relu
        def nothing(x):
            return 0
    """)  # fmt: skip
    gelu = F.gelu
    assert_refused(
        r"replaces torch\.nn\.functional\.gelu", create_spec(losses={"a": "mine.py:nothing"})
    )
    assert F.gelu is gelu


def test_layer_that_no_optimizer_trains_is_reported():
    head, events = nn.Linear(16, 1), []
    train_specs(
        create_spec(losses={"mine": lambda x: head(x.states[1]).mean()}), report=events.append
    )
    assert events[0].message.startswith("losses.mine.head.weight has a gradient, but stays fixed")
