"""Time each local command and function at a usual size and at ten times that, as a Markdown table.

Usage, from a checkout: python experiments/timings.py
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import colorscout as cs

STORE = Path("results").resolve()
MIN_LISTED_SECONDS = 1  # at the larger size; quicker calls are only named
TINY_RUN = """[defaults]
steps = 20
batch = 8
model = { width = 16, depth = 2, heads = 2 }
evaluation = { contexts = 20, records = 4 }
"""
# Each command, with its usual size and unit. `{n}` is that size, or ten times it.
COMMANDS = [
    ("run tiny-{n}.toml --eager --no-png", 10, "tiny runs"),
    ("figures tiny-{n}.toml", 10, "tiny runs"),
    ("results tiny-{n}.toml", 10, "tiny runs"),
    ("plan new-{n}.toml", 100, "arms"),
    ("sample -n {n} --out {n}.npz", 22_000, "contexts"),
    ("ceiling --contexts {n}.npz", 22_000, "contexts"),
    ("predict passline-s0 --store {store} --contexts {n}.npz --out {n}.npy", 22_000, "contexts"),
    ("score --contexts {n}.npz --answers {n}.npy --json", 22_000, "contexts"),
    ("compare --contexts {n}.npz --answers {n}.npy --answers {n}.npy", 22_000, "contexts"),
    ("schedule cosine --steps {n} --json", 100_000, "steps"),
    ("prune --store {store}", None, "`results/`"),
    ("export passline-s0 --store {store} --out model.safetensors", None, "one model"),
    ("explain c000?c000=", None, "one context"),
]

type Timing = tuple[str, str, list[float]]  # a name, a size, and the seconds at each size


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_commands(directory: Path) -> Iterator[Timing]:
    """Time each of `COMMANDS`, which write their files to `directory`."""
    for name, defaults, size in ("tiny", TINY_RUN, 10), ("new", "", 100):
        for count in (size, 10 * size):
            rates = [(count + index) / 100_000 for index in range(count)]
            arms = f"[[arms]]\nname = '{{lr}}'\nsweep.lr = {rates}"
            (directory / f"{name}-{count}.toml").write_text(defaults + arms)
    for template, size, unit in COMMANDS:
        seconds = []
        for count in (size, 10 * size) if size else [None]:
            arguments = [word.format(n=count, store=STORE) for word in template.split()]
            command = [sys.executable, "-m", "colorscout", *arguments]
            run = partial(subprocess.run, command, cwd=directory, capture_output=True, check=True)
            seconds.append(time_call(run))
        yield template.split()[0], f"{size:,} {unit}" if size else unit, seconds


def time_functions(directory: Path) -> Iterator[Timing]:
    """Time each function whose work grows with the contexts, and that no command above calls."""
    task, model = cs.TaskSpec(), cs.load_model("passline-s0", STORE)
    edits = {axis: cs.project_out(axis) for axis in range(4)}

    def call_proctor_loss(contexts: cs.Contexts) -> object:
        tokens = cs.prompts(contexts)
        return cs.proctor_loss(torch.zeros(*tokens.shape, 256), tokens)

    functions = [
        ("posterior", 22_000, partial(cs.posterior, task)),
        ("predictive", 22_000, partial(cs.predictive, task)),
        ("score_each", 22_000, cs.score_each),
        ("analyze", 22_000, cs.analyze),
        ("draw_counterfactuals", 22_000, cs.draw_counterfactuals),
        ("save_contexts", 22_000, partial(cs.save_contexts, path=directory / "contexts.npz")),
        ("proctor_loss", 220, call_proctor_loss),
        ("language_scores", 2200, partial(cs.language_scores, model, task)),
        ("states", 2200, partial(cs.states, model)),
        ("get_activations", 2200, partial(cs.get_activations, model, names="blocks.*.attn.hook_z")),
        ("score_edits", 2200, partial(cs.score_edits, model, edits=edits)),
        ("probe", 2200, partial(cs.probe, model)),
        ("removal", 2200, partial(cs.removal, model, op="difference")),
        ("patch_activations", 110, partial(cs.patch_activations, model)),
        ("ablate_heads", 110, partial(cs.ablate_heads, model)),
    ]
    for name, size, function in functions:
        draws = [cs.draw_contexts(task, count, 0) for count in (size, 10 * size)]
        seconds = [time_call(partial(function, contexts)) for contexts in draws]
        yield f"cs.{name}", f"{size:,} contexts", seconds


def main() -> None:
    """Print a row for each slow call, and then the names of the others."""
    quick_names = []
    with tempfile.TemporaryDirectory() as directory:
        for measure in time_commands, time_functions:
            for name, size, seconds in measure(Path(directory)):
                if max(seconds) < MIN_LISTED_SECONDS:
                    quick_names.append(f"`{name}`")
                else:
                    usual, larger, *_ = *(f"{value:.{int(value < 10)}f} s" for value in seconds), ""
                    print(f"| `{name}` | {size} | {usual} | {larger} |", flush=True)
    print(f"\nUnder {MIN_LISTED_SECONDS} s at either size: {', '.join(quick_names)}.")


if __name__ == "__main__":
    main()
