"""Tiny runs, and the options that train them in the test's own process."""

import json

from colorscout.config.run import RunSpec
from colorscout.store.store import Store

TINY = {
    "steps": 12,
    "batch": 8,
    "model": {"width": 16, "depth": 2, "heads": 2},
    "evaluation": {"contexts": 4, "records": 4},
}


TINY_TOML = """
[defaults]
steps = 12
batch = 8
model = { width = 16, depth = 2, heads = 2 }
evaluation = { contexts = 4, records = 4 }
"""


IN_PROCESS = {"jobs": 1, "threads": 1, "device": "cpu"}  # for `cs.run`: in this process


RUN_OPTIONS = ("--jobs", 1, "--threads", 1, "--device", "cpu", "--no-png")  # the same, for `run`


def create_tiny_spec(**settings):
    return RunSpec(**(TINY | settings))


def parse_strict_json(text):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def read_weight_file(store, label, step=None):
    """The bytes of a run's weights."""
    return Store(store).find(label).get_weights_path(step).read_bytes()
