"""Sequence tasks for the tests."""

import textwrap
from pathlib import Path

COINS_SOURCE = """
import numpy as np
import colorscout as cs

class Coins(cs.SequenceTask):
    vocabulary_size, length = 2, 16

    def __init__(self, bias=0.8):
        self.bias = bias

    def sample_sequences(self, count, rng):
        heads = rng.choice([self.bias, 1 - self.bias], (count, 1))
        return (rng.random((count, self.length)) < heads).astype(int)

    def compute_beliefs(self, tokens):
        odds = (self.bias / (1 - self.bias)) ** (2 * tokens - 1).cumsum(1)
        return np.stack([1 / (1 + odds), odds / (1 + odds)], -1)

    def compute_predictive(self, tokens):
        beliefs = np.roll(self.compute_beliefs(tokens), 1, axis=1)
        beliefs[:, 0] = 0.5
        return beliefs @ [[self.bias, 1 - self.bias], [1 - self.bias, self.bias]]
"""


def write_coins(subclass_body="pass", path="coins.py"):
    """Write `Coins` and a subclass `Mine` to `path`, and return the subclass's `use`."""
    body = textwrap.indent(textwrap.dedent(subclass_body), "    ")
    Path(path).write_text(f"{COINS_SOURCE}\nclass Mine(Coins):\n{body}\n")
    return f"{path}:Mine"
