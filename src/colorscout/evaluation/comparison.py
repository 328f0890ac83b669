"""`compare`: two runs, two files of answers or two arms, by their names."""

from functools import cache
from pathlib import Path
from typing import Any

from colorscout.config.evaluation import parse_draw
from colorscout.errors import UserError
from colorscout.evaluation import arms
from colorscout.evaluation.runs import LabelledRun, find_arm, find_run
from colorscout.scoring.types import Comparison, ContextScores
from colorscout.store.store import DEFAULT_STORE, Store
lazy from colorscout.evaluation.evaluate import draw_evaluation_contexts, evaluate_model
lazy from colorscout.evaluation.loading import load_model
lazy from colorscout.scoring.answers import load_answers
lazy from colorscout.tasks.api import compare_context_scores, load_task
lazy from colorscout.tasks.color.train_overlap import measure_train_overlap

type Side = LabelledRun | Path  # a run, or a file of answers


def compare(
    first: str | Path,
    second: str | Path,
    store: str | Path = DEFAULT_STORE,
    contexts: Any = None,
    *,
    on: str | None = None,
    draw: str = "test",
) -> Comparison:
    """Compare two runs, arms or answer files. Every difference is `second` minus `first`.

    Runs are compared context by context on `draw`, or on `contexts`, which an `.npy` file of
    answers needs. Arms are compared over their seeds. `on` names an evaluation of either side's
    scout.
    """
    stored, sides = Store(store), list[list[LabelledRun] | Side]()
    if contexts is not None and (on or draw != "test"):
        raise UserError("a file of contexts replaces a draw or an evaluation; keep one")
    for name in (first, second):
        if isinstance(name, Path) or name.lower().endswith(".npy"):
            sides.append(Path(name))
        else:
            sides.append(find_arm(name, stored, on) or find_run(name, stored, on))
    runs = [side[0] if isinstance(side, list) else side for side in sides]
    labelled_runs = [run for run in runs if isinstance(run, LabelledRun)]
    owners = [run for run in labelled_runs if on in run.manifest.evaluations] or labelled_runs
    evaluations = [run.select_evaluation(on).overrides for run in owners]
    if evaluations[1:] and evaluations[0] != evaluations[1]:
        raise UserError(f"the two scouts mean different things by the evaluation {on!r}")

    def apply_evaluation(run: LabelledRun) -> LabelledRun:
        return run.select_evaluation(evaluations[0], parse_draw(draw))

    one, other = sides
    names: Comparison = {"first": str(first), "second": str(second)}
    if isinstance(one, list) and isinstance(other, list):
        if contexts is not None:
            raise UserError("arms are compared by their stored scores; name two runs instead")
        return names | arms.compare_arms(
            [*map(apply_evaluation, one)], [*map(apply_evaluation, other)]
        )
    if isinstance(one, list) or isinstance(other, list):
        arm, arm_runs = (first, one) if isinstance(one, list) else (second, other)
        label = arm_runs[0].label if isinstance(arm_runs, list) else ""
        raise UserError(f"{arm!r} is an arm; name two arms, or two runs such as {label}")
    one, other = (
        side if isinstance(side, Path) else apply_evaluation(side) for side in (one, other)
    )
    return names | compare_sides(one, other, contexts)


def compare_sides(first: Side, second: Side, contexts: Any = None) -> Comparison:
    """Compare two runs or files of answers on `contexts`, or two runs on their held-out draw."""
    sides = {"first": first, "second": second}
    runs = {name: side for name, side in sides.items() if isinstance(side, LabelledRun)}
    for run in runs.values():
        run.stored.require_done()
    if contexts is not None:
        task = contexts.task
        scores = {name: _score_side(contexts, side) for name, side in sides.items()}
    elif len(runs) < 2:
        raise UserError("a file of answers needs the file of contexts that it answers")
    else:
        arms.require_same_contexts(*runs.values())
        task = runs["first"].evaluation.task
        scores = {name: run.get_context_scores() for name, run in runs.items()}

    @cache
    def get_contexts() -> Any:
        return contexts or draw_evaluation_contexts(runs["first"].evaluation, runs["first"].draw)

    pair = list(runs.values()) if len(runs) == 2 else None
    return {
        "kind": "runs",
        **compare_context_scores(task, get_contexts, *scores.values()),
        "boundary": {
            name: measure_train_overlap(run.stored.read_spec(), get_contexts(), scores[name])
            for name, run in runs.items()
            if run.entry.is_color_task
        },
        "differences": arms.find_setting_differences(pair[:1], pair[1:]) if pair else {},
        "warnings": arms.list_confounders(*pair) if pair else [],
    }


def _score_side(contexts: Any, side: Side) -> ContextScores:
    if isinstance(side, LabelledRun):
        model = load_model(side.stored)
        return evaluate_model(
            side.stored.read_spec(), model, contexts, table_names=()
        ).context_scores
    answers = load_answers(side)
    try:
        return load_task(contexts.task).evaluate_answers(contexts, answers).context_scores
    except UserError as error:
        raise UserError(f"{side}: {error}") from None
