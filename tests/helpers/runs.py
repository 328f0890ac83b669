"""Training a scout in this process or in another, and reading what it stored."""

import subprocess
import sys

import colorscout as cs
from colorscout.config.scout import Scout, ScoutRun
from colorscout.store.store import Store


def train_scout(store, *specs, **options):
    scout = Scout("s", tuple(ScoutRun(f"arm{i}", spec) for i, spec in enumerate(specs)))
    return cs.run(scout, store, **({"compiled": False, "jobs": 1, "device": "cpu"} | options))


def read_outcome(store, spec):
    """All of a run's result that is not a time."""
    run = Store(store).get_run(spec.id)
    curve = [{k: v for k, v in row.items() if "seconds" not in k} for row in run.curve()]
    return run.get_weights_path().read_bytes(), curve, run.read_scores()


def start_command(*arguments, **options):
    """Start a new interpreter, for tests of its startup or of its process group."""
    arguments = [sys.executable, "-m", "colorscout", *map(str, arguments), "--device", "cpu"]
    return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **options)
