from pathlib import Path

from helper import POWER
from torch import nn


def penalize_axis(x):
    return x.states[1][..., 0].abs().pow(POWER).mean()


def penalize_shifted_axis(x):
    shift = float(Path(__file__).with_name("shift.txt").read_text())
    return (x.states[1][..., 0] - shift).square().mean()


class Model(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(vocabulary, 4), nn.Linear(4, 4)
        self.readout = nn.Linear(4, vocabulary, bias=False)
        self.readout.weight = self.embedding.weight

    def forward(self, tokens):
        return self.readout(self.hidden(self.embedding(tokens)))


def take_left(a, b):
    return a


def scale_states(layer, h, contexts):
    return h * 0.5
