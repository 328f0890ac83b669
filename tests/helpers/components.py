"""Helpers for the tests of users' components."""

import textwrap
from pathlib import Path

import colorscout as cs
from helpers.specs import IN_PROCESS, create_tiny_spec

EAGER = IN_PROCESS | {"compiled": False, "precision": "float32"}


def write_file(path, text):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def create_spec(**settings):
    """Return a tiny spec with few evaluation steps and two ops, which keeps scoring quick."""
    defaults = {"evaluation": {"contexts": 4, "records": 2}, "task": {"ops": ["mix", "screen"]}}
    return create_tiny_spec(**defaults | settings)


def train_specs(*specs, store="runs", **options):
    """Train the specs as the arms r0, r1, ..., one round each, and return the last result."""
    runs = [cs.ScoutRun(f"r{index}", spec, round=index + 1) for index, spec in enumerate(specs)]
    rows = cs.run(cs.Scout("case", runs), store, **EAGER | options)
    return rows[-1] if rows else None


def read_weight_bytes(row, store="runs"):
    return cs.Store(store).get_run(row["id"]).get_weights_path().read_bytes()


def execute_cell(source, namespace):
    """Execute `source` as a notebook does: in a shared namespace, with no file."""
    namespace.setdefault("__name__", "__main__")
    exec(compile(textwrap.dedent(source), "<cell>", "exec"), namespace)
    return namespace


COMPONENT_SOURCE = '''
import torch
from torch import nn
from helper import POWER

def axis(x, layer=1, shift=0.0):
    """Keep a layer off the first axis."""
    return (x.states[layer][..., 0] - shift).abs().pow(POWER).mean()

class Net(nn.Module):
    def __init__(self, vocabulary, hidden=8):
        super().__init__()
        self.table, self.drop = nn.Embedding(vocabulary, hidden), nn.Dropout(0.1)
        self.rnn, self.out = nn.GRU(hidden, hidden, batch_first=True), nn.Linear(hidden, vocabulary)

    def forward(self, tokens):
        return self.out(self.rnn(self.drop(self.table(tokens)))[0])

class Signs(torch.optim.Optimizer):
    def __init__(this, parameters, lr, keep=0.5):
        super().__init__(parameters, dict(lr=lr, keep=keep))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight -= group["lr"] * mean.lerp_(weight.grad, 1 - group["keep"]).sign()

def left(a, b):
    return a
'''


COMPONENT_ARMS = """
[[arms]]
name = "loss"
losses.axis = { use = "own.py:axis", weight = 3 }
[[arms]]
name = "model"
model = { use = "own.py:Net", hidden = 12 }
[[arms]]
name = "optimizer"
optimizer = { use = "own.py:Signs", keep = 0.8 }
[[arms]]
name = "library"
optimizer = { use = "torch.optim:AdamW", weight_decay = 0.1 }
[[arms]]
name = "op"
task.ops = ["mix", { use = "own.py:left" }]
"""
