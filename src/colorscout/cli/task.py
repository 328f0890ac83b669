"""`sample`, `ceiling` and `explain`: the task and its Bayes predictive."""

from pathlib import Path
from typing import Any

import click
from rich.text import Text

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import colorize_token, err, out, print_json, print_pass_line, print_table
from colorscout.config.color_task import DEFAULT_CONTEXT_COUNT, OPS, TaskSpec, require_color_task
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.formatting import format_number
from colorscout.tasks.color.colors import COLOR_NAMES
lazy from colorscout.tasks.color.tokens import TOKEN_NAMES, tokenize_lines
lazy from colorscout.tasks.streams import Stream

MAX_SHOWN_COLORS = 8


@click.command()
@click.option("--out", "path", type=options.OUT_FILE, help="Write an .npz file.")
@click.option(
    "--count", "-n", type=int, help="How many.  [default: one an op; with --out, 2,000 an op]"
)
@click.option("--seed", type=options.SEED, help="Another seed gives other contexts.  [default: 0]")
@click.option(
    "--draw",
    type=options.DRAW,
    help="Give the held-out contexts that runs are scored on, in place of new ones.",
)
@options.task
@options.examples
@options.noise_and_ops
def sample(
    path: Path | None, count: int | None, seed: int | None, draw: str | None, **settings: Any
) -> None:
    """Draw contexts, and show them in color or save them."""
    if draw:
        options.reject_conflicting_options("--draw", "a held-out set is fixed", seed=seed)
    task = options.build_task(settings)
    if count is None:
        count = task.group_count * (DEFAULT_CONTEXT_COUNT if path else 1)
    contexts = cs.draw_contexts(task, count, seed or 0, Stream[(draw or "sample").upper()])
    if path:
        cs.save_contexts(contexts, path)
        return err.print(f"Wrote {count:,} contexts to {path}")
    if isinstance(task, SequenceTaskSpec):
        return click.echo("\n".join(" ".join(map(str, row)) for row in contexts.tokens.tolist()))
    shown = (x.tolist() for x in (contexts.op, tokenize_lines(contexts), contexts.source))
    for op, tokens, sources in zip(*shown, strict=True):
        line = Text(" ").join(colorize_token(TOKEN_NAMES[token]) for token in tokens)
        noise = ", ".join(
            f"{number}: {OPS[source] if source >= 0 else 'uniform'}"
            for number, source in enumerate(sources, start=1)
            if source != op
        )
        remark = f"  noise in {noise}" if noise else ""
        out.print(Text.assemble(f"{OPS[op]:<11}", line, (remark, "dim")), soft_wrap=True)


@click.command()
@click.option("--contexts", type=options.IN_FILE, help="An .npz file, in place of the test draw.")
@options.task
@options.examples
@options.noise_and_ops
@options.as_json
def ceiling(contexts: Path | None, as_json: bool, **settings: Any) -> None:
    """Show the best and the worst that inference can do on a task."""
    if contexts:
        options.reject_conflicting_options(
            "--contexts", "the file gives the task", **settings | {"task": None}
        )
    loaded = options.load_contexts_file(contexts, settings["task"]) or cs.held_out(
        options.build_task(settings)
    )
    bounds = cs.ceiling(loaded)
    if as_json:
        return print_json(bounds | {"task": loaded.task.to_data()})
    if "bayes_loss" in bounds:
        loss = format_number(bounds["bayes_loss"], bounds["bayes_loss_se"], 5)
        return click.echo(f"Bayes's loss on {len(loaded):,} sequences of {loaded.task} is {loss}.")
    measures = ("ceiling", "floor", "told_op")
    print_table(
        ["", "contexts", "ceiling", "floor", "told the op"],
        (
            [
                name,
                f"{row['contexts']:,}",
                *(format_number(row[m], row[f"{m}_se"]) for m in measures),
            ]
            for name, row in {"all": bounds, **bounds["by_op"]}.items()
        ),
    )
    print_pass_line(bounds["pass_line"])
    click.echo(f"The task is {loaded.task}.")


@click.command()
@click.argument("context")
@click.option("--run", help="Show this run's answer too, and take the task from it.")
@options.noise_and_ops
@options.store
@options.as_json
def explain(context: str, run: str | None, store: Path, as_json: bool, **settings: Any) -> None:
    """Show the posterior and the Bayes predictive of one CONTEXT.

    For example: colorscout explain "cf60 ? c39c = cf9c , c690 ? c33f ="
    """
    line = cs.parse_line(context)
    stored = cs.Store(store).find(run) if run else None
    base = stored.read_spec().color_task if stored else TaskSpec()
    task = require_color_task(
        options.build_task(settings | {"examples": line.a.shape[1] - 1}, base)
    )
    posterior = _rank_by_probability(task.ops, cs.posterior(task, line)[0].tolist())
    answers = {"predictive": cs.predictive(task, line)}
    if stored:
        answers["model"] = cs.predict(cs.load_model(stored), line)
    colors = {
        predictor: _rank_by_probability(COLOR_NAMES, probs[0].tolist())
        for predictor, probs in answers.items()
    }
    if as_json:
        return print_json({"posterior": posterior, **colors})

    print_table(
        ["op", "posterior"],
        ([op, format_number(probability)] for op, probability in posterior.items()),
    )
    click.echo()
    highest = _rank_by_probability(
        COLOR_NAMES, [max(by_color[name] for by_color in colors.values()) for name in COLOR_NAMES]
    )
    print_table(
        ["answer", *colors],
        (
            [colorize_token(name), *(format_number(by_color[name]) for by_color in colors.values())]
            for name in list(highest)[:MAX_SHOWN_COLORS]
            if highest[name] > 0
        ),
    )


def _rank_by_probability(names: tuple[str, ...], probs: list[float]) -> dict[str, float]:
    return dict(sorted(zip(names, probs, strict=True), key=lambda pair: -pair[1]))
