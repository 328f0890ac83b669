"""`score`, `predict` and `export`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import print_json, print_pass_line, print_table
from colorscout.config.evaluation import parse_draw
from colorscout.config.scout_loader import apply_evaluation_overrides, parse_override
from colorscout.config.task import AnyTaskSpec
from colorscout.errors import UserError
from colorscout.evaluation.runs import LabelledRun, find_run
from colorscout.formatting import format_number
from colorscout.scoring.types import EvaluationResult, Scores, Tables
from colorscout.store.store import Store
from colorscout.tasks.color.thresholds import LANGUAGE_SCORES
lazy from colorscout.evaluation.evaluate import evaluate_model, load_evaluated_model
lazy from colorscout.evaluation.loading import export_model
lazy from colorscout.scoring.answers import check_replaceable
lazy from colorscout.tasks.api import load_task

MAX_PRINTED_POSITIONS = 16
PRINTED_TABLE = "leak_by_op"  # the one table of the analysis that is printed as text


@click.command()
@click.argument("run", required=False)
@click.option("--contexts", type=options.IN_FILE, help="An .npz file of contexts to score on.")
@click.option("--answers", type=options.IN_FILE, help="An .npy file of answers, in place of RUN.")
@click.option("--draw", type=options.DRAW, help="Which held-out set to score on.  [default: test]")
@options.on
@options.task
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="A key of an evaluation, as in task.examples=5, edit.dose=0.5 or step=1000.",
)
@click.option("--recompute", is_flag=True, help="Score RUN anew from its stored weights.")
@options.store
@options.as_json
def score(
    run: str | None,
    contexts: Path | None,
    answers: Path | None,
    draw: str | None,
    on: str | None,
    task: AnyTaskSpec | None,
    overrides: tuple[str, ...],
    recompute: bool,
    store: Path,
    as_json: bool,
) -> None:
    """Score a run, or outside answers, against the Bayes predictive.

    RUN is a label, scout/label, file.toml/label, or the start of an id. --json adds every table of
    the analysis.
    """
    if contexts:
        options.reject_conflicting_options(
            "--contexts", "the file replaces the held-out set", draw=draw
        )
    table_names = None if as_json else [PRINTED_TABLE]
    tables: Tables | None
    if run is not None:
        options.reject_conflicting_options(
            "RUN", "score one or the other", answers=answers, task=task
        )
        selected = find_run(run, Store(store), on).select_evaluation(on, parse_draw(draw or "test"))
        if overrides:
            changes = dict(map(parse_override, overrides))
            selected = selected.select_evaluation(
                apply_evaluation_overrides(changes, selected.overrides), selected.draw
            )
        if contexts:
            scores, tables, _ = _evaluate_on_file(selected, contexts, table_names)
        else:
            scores, tables = _evaluate_on_draw(selected, recompute)
    elif contexts and answers:
        options.reject_conflicting_options(
            "--answers", "they are fixed", on=on, set=overrides or None
        )
        loaded = options.load_contexts_file(contexts, task)
        scores, tables, _ = load_task(loaded.task).evaluate_answers(
            loaded, cs.load_answers(answers), table_names
        )
    else:
        raise UserError("name a RUN, or give both --contexts and --answers")
    analysis: dict[str, Any] = {
        name: table.to_dict("records") for name, table in (tables or {}).items()
    }
    if as_json:
        return print_json({**scores, "analysis": analysis})
    if "by_position" in scores:
        return _print_sequence_scores(scores)
    _print_scores(scores)
    _print_leak(analysis.get(PRINTED_TABLE, []))
    if "language" in scores:
        _print_language(scores["language"])


def _evaluate_on_file(
    run: LabelledRun, path: Path, table_names: list[str] | None
) -> EvaluationResult:
    if run.overrides.task or run.overrides.contexts:
        raise UserError("--contexts gives the task and its size, so the evaluation cannot set them")
    if not run.stored.has_spec:
        run.stored.require_done()
    contexts = options.load_contexts_file(path, run.evaluation.task)
    model = load_evaluated_model(run.stored, run.evaluation)
    return evaluate_model(run.stored.read_spec(), model, contexts, run.evaluation, table_names)


def _evaluate_on_draw(run: LabelledRun, recompute: bool) -> tuple[Scores, Tables | None]:
    scores = run.get_scores()
    has_language = (
        run.entry.is_color_task
        and run.stored.read_spec().loss == "all"
        and not run.evaluation.changes_model
    )
    if recompute or (has_language and "language" not in scores and run.has_weights):
        return run.run_evaluation()[:2]
    return scores, run.get_analysis()


def _print_sequence_scores(scores: Scores) -> None:
    measures, positions = ("kl", "loss", "bayes_loss"), scores["scored_positions"]
    rows = [["all", *(format_number(scores[m], scores[f"{m}_se"], 5) for m in measures)]]
    for position in positions[:: math.ceil(len(positions) / MAX_PRINTED_POSITIONS)]:
        values = (scores["by_position"][measure][position] for measure in measures)
        rows.append([str(position), *(format_number(value, digits=5) for value in values)])
    print_table(["position", "KL", "loss", "Bayes loss"], rows)
    click.echo(f"\nIn nats a token, on {scores['contexts']:,} sequences; ± is one standard error.")


def _print_language(scores: Mapping[str, Any]) -> None:
    click.echo("\nAs a writer of whole lines:\n")
    print_table(
        ["", "model", "true grammar"],
        (
            [title, format_number(scores[key], digits=4), format_number(scores[true_key], digits=4)]
            for key, (title, true_key) in LANGUAGE_SCORES.items()
        ),
    )


def _print_leak(rows: list[dict[str, Any]]) -> None:
    if rows:
        click.echo("\nMass off the support, on confident contexts:\n")
        keys = ("off_support", "other_ops", "even_spread", "no_op")
        print_table(
            ["", "contexts", "in all", "other ops' answers", "if spread evenly", "no op's"],
            (
                [row["op"], f"{row['contexts']:,}", *(format_number(row[k]) for k in keys)]
                for row in rows
            ),
        )


def _print_scores(scores: Scores) -> None:
    bands = {f"posterior {band}": group for band, group in scores["by_band"].items()}
    print_table(
        ["", "contexts", "EEM", "KL", "ceiling", "floor", "skill"],
        (
            [
                name,
                f"{group['contexts']:,}",
                format_number(group["eem"], group["eem_se"]),
                "infinite" if group["infinite_kl"] else format_number(group["kl"], group["kl_se"]),
                *(format_number(group[key]) for key in ("ceiling", "floor", "skill")),
            ]
            for name, group in {"all": scores, **scores["by_op"], **bands}.items()
        ),
    )
    print_pass_line(scores["pass_line"])
    if ruled_out := scores["infinite_kl"]:
        click.echo(f"In {ruled_out:,} contexts, a color that Bayes allows has probability 0.")


@click.command()
@click.argument("run")
@click.option("--contexts", type=options.IN_FILE, required=True, help="An .npz file of contexts.")
@click.option("--out", type=options.OUT_FILE, required=True, help="The .npy file to write.")
@options.store
def predict(run: str, contexts: Path, out: Path, store: Path) -> None:
    """Write a stored model's answer distributions for some contexts."""
    stored = Store(store).find(run)
    model = cs.load_model(stored)
    loaded = options.load_contexts_file(contexts, stored.get_runnable_spec().task)
    check_replaceable(out, loaded.answer_shape)
    cs.predictive(loaded.task, loaded)  # raises for contexts that the task cannot produce
    cs.save_answers(cs.predict(model, loaded), out)


@click.command()
@click.argument("run")
@click.option("--out", type=options.OUT_FILE, required=True, help="The .safetensors file to write.")
@click.option("--step", type=click.IntRange(0), help="Export the snapshot at this step.")
@options.store
def export(run: str, out: Path, step: int | None, store: Path) -> None:
    """Write a run's model to one file, which cs.load_model opens and `init` can name."""
    export_model(run, out, store, step)
