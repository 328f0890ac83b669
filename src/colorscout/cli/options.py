"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import colorscout as cs
from colorscout.cli.output import err
from colorscout.config.base import USER_CONTEXT
from colorscout.config.color_task import OPS, TaskSpec
from colorscout.config.scout import Scout
from colorscout.config.scout_loader import load_scout, parse_override
from colorscout.config.task import AnyTaskSpec, parse_task
from colorscout.errors import UserError
from colorscout.launch.gpus import Placement
from colorscout.store.store import DEFAULT_STORE

type Command = Callable[..., None]

IN_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUT_FILE = click.Path(dir_okay=False, path_type=Path)
SEED = click.IntRange(0, 2**32 - 1)


def combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator that applies all of `options`, in this order in `--help`."""

    def apply_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
store = click.option(
    "--store",
    type=click.Path(file_okay=False, path_type=Path),
    default=DEFAULT_STORE,
    show_default=True,
    help="The directory that holds the runs.",
)
only = click.option(
    "--only", multiple=True, metavar="GLOB", help="Just the runs whose label or arm matches."
)
rounds = click.option(
    "--round", "rounds", type=int, multiple=True, help="Just the runs of this round."
)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a setting. The trial is recorded under a name of its own.",
)
chosen_runs = combine_options(click.argument("scout"), rounds, only, overrides)
until = click.option(
    "--until",
    type=lambda text: parse_override(f"until={text}")[1],
    metavar="STEP|FRACTION",
    help="Pause each run there, as in 2000 or 0.5. The same command without it resumes.",
)
on = click.option("--on", metavar="NAME", help="Score under one of the scout's [evaluations].")
DRAW = click.Choice(["test", "validation"], case_sensitive=False)
scored_on = combine_options(
    on,
    click.option("--draw", type=DRAW, default="test", show_default=True, help="The held-out set."),
)
compiled = click.option(
    "--compile/--eager",
    "compiled",
    default=None,
    help="Quicker steps, or a quicker start.  [default: compile, if the steps repay it]",
)
no_png = click.option(
    "--no-png", "png", flag_value=False, default=True, help="Leave the PNGs out of the report."
)
runtime = combine_options(
    click.option("--threads", type=click.IntRange(1, 1024), help="Threads for each run."),
    click.option("--device", default="auto", metavar="[auto|cpu|cuda]", help="Where to train."),
    click.option(
        "--precision",
        default="auto",
        metavar="[auto|float32|bf16]",
        help="Of matrix products; auto is bf16 where the processor has it.",
    ),
)
gpu = click.option(
    "--gpu", metavar="GPU,GPU,…", help="Modal's GPU, or several in order of choice.  [default: L4]"
)
modal_jobs = click.option(
    "--jobs", default=Placement().jobs, show_default=True, help="The most Modal jobs at once."
)
spending = combine_options(
    click.option("--timeout", type=int, help="Seconds a job.  [default: to fit the longest]"),
    click.option("--max-dollars", type=click.FloatRange(0), help="Refuse a higher estimate."),
    click.option("--yes", "-y", is_flag=True, help="Do not ask before sending."),
)

task = click.option(
    "--task",
    type=lambda text: parse_task(parse_override(f"task={text}")[1], USER_CONTEXT),
    metavar="NAME|TABLE",
    help="Another task than the color task: urn, file.py:Name, or '{use=\"urn\", symbols=4}'.",
)
_DEFAULT_TASK = TaskSpec()
examples = click.option(
    "--examples", "-k", type=int, help=f"Examples a context.  [default: {_DEFAULT_TASK.examples}]"
)
noise_and_ops = combine_options(
    click.option(
        "--replacement",
        type=float,
        help="ρ, the chance that another op answers an example.  [default: "
        f"{_DEFAULT_TASK.replacement}]",
    ),
    click.option(
        "--uniform-noise",
        type=float,
        help=f"κ, the chance that a uniform color does.  [default: {_DEFAULT_TASK.uniform_noise}]",
    ),
    click.option("--ops", metavar="OP,OP,…", help=f"Some of: {', '.join(OPS)}.  [default: all]"),
    click.option(
        "--prior",
        type=lambda text: parse_override(f"prior={text}")[1],
        metavar="WEIGHT,WEIGHT,…",
        help="A weight for each op, in the order of --ops.  [default: uniform]",
    ),
)


def load_selected_scout(
    name: str, overrides: tuple[str, ...], only: tuple[str, ...] = (), rounds: tuple[int, ...] = ()
) -> Scout:
    """Load the scout `name` with `--set`, `--only` and `--round` applied; print its warnings."""
    scout = load_scout(name, dict(map(parse_override, overrides)))
    for message in scout.find_report_errors():
        err.print(f"Warning: {message}")
    return scout.select_rounds(*rounds).only(*only)


def resolve_scout(name: str, overrides: tuple[str, ...]) -> Scout | str:
    """Return what to look up in a store: `name`, or with `overrides`, the loaded trial."""
    return load_selected_scout(name, overrides) if overrides else name


def parse_placement(gpu: str | None, **settings: Any) -> Placement:
    """Return the placement for `--gpu` and the other Modal options."""
    gpus = {} if gpu is None else {"gpus": gpu.replace(",", " ").split()}
    return Placement.parse(settings | gpus, "Modal")


def build_task(options: dict[str, Any], base: TaskSpec = _DEFAULT_TASK) -> AnyTaskSpec:
    """Return the task that `--task` names; or `base`, with the color task's options applied."""
    changes = {name: value for name, value in options.items() if value is not None}
    if task := changes.pop("task", None):
        reject_conflicting_options("--task", "it sets the color task", **changes)
        return task
    return base.apply_changes(changes, USER_CONTEXT)


def load_contexts_file(path: Path | None, task: AnyTaskSpec | None = None) -> Any:
    """Return the contexts in `path`, if given, and print their task, which a file may omit."""
    if contexts := path and cs.load_contexts(path, task):
        err.print(f"The task of {path} is taken to be {contexts.task}.")
    return contexts


def reject_conflicting_options(option: str, reason: str, **others: Any) -> None:
    """Raise if any of `others` is set, since `option` would leave it without effect."""
    for name, value in others.items():
        if value is not None:
            raise UserError(f"--{name.replace('_', '-')} does not go with {option}: {reason}")
