"""Comparing groups of runs by their scores: two arms, or transplants and their baselines."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import getitem
from typing import Any, cast

import numpy as np

from colorscout.config.base import flatten_table
from colorscout.config.recipe import DOPESHEET_KEYS, SEED_KEYS
from colorscout.errors import UserError
from colorscout.evaluation.runs import LabelledRun
from colorscout.evaluation.tables import get_shared_settings, group_by_arm
from colorscout.scoring.statistics import (
    count_seeds_needed,
    estimate_paired_difference,
    estimate_welch_difference,
    get_verdict,
)
from colorscout.scoring.types import Comparison, Difference, list_measures
from colorscout.store.run import StoredRun
from colorscout.tasks.color.thresholds import LANGUAGE_SCORES
lazy from colorscout.model.weights import compute_fingerprints
lazy from colorscout.tasks.api import build_run_model

type Arm = Sequence[LabelledRun]


def compare_arms(first: Arm, second: Arm) -> Comparison:
    """Return the differences over seeds: paired if two or more are shared, or else by Welch."""
    warnings: list[str] = []
    sides = [_index_by_seed(arm, warnings) for arm in (first, second)]
    shared = sorted(sides[0].keys() & sides[1].keys())
    if is_paired := len(shared) >= 2 or sides[0].keys() == sides[1].keys():
        unpaired = (run for side in sides for seed, run in side.items() if seed not in shared)
        warnings += [
            f"{run.label} is left out, as the other arm has no result for seed {run.entry.seed}"
            for run in unpaired
        ]
        sides = [{seed: side[seed] for seed in shared} for side in sides]
    first_runs, second_runs = (list(side.values()) for side in sides)
    require_same_contexts(first_runs[0], second_runs[0])
    scores = [[run.get_scores() for run in side] for side in (first_runs, second_runs)]

    def compare_over_seeds(*path: str) -> Difference:
        a, b = (
            [cast(float, reduce(getitem, path, run_scores)) for run_scores in side]
            for side in scores
        )
        with np.errstate(invalid="ignore"):
            estimate = (
                estimate_paired_difference(np.subtract(b, a))
                if is_paired
                else estimate_welch_difference(a, b)
            )
        means = {"first": float(np.mean(a)), "second": float(np.mean(b))}
        difference: Any = (
            means | estimate | {"verdict": get_verdict(estimate), "seeds_needed": None}
        )
        if difference["verdict"] == "not distinguishable":
            samples = [np.subtract(b, a)] if is_paired else [a, b]
            deviation = sum(np.var(sample, ddof=1) for sample in samples) ** 0.5
            difference["seeds_needed"] = count_seeds_needed(estimate["difference"], deviation)
        return difference

    def compare_measures(measures: Iterable[str], *path: str) -> dict[str, Difference]:
        return {measure: compare_over_seeds(*path, measure) for measure in measures}

    has_language = all("language" in run_scores for side in scores for run_scores in side)
    pairs = (
        zip(first_runs, second_runs, strict=True)
        if is_paired
        else [(first_runs[0], second_runs[0])]
    )
    warnings += [text for pair in pairs for text in list_confounders(*pair)]
    differences = find_setting_differences(first_runs, second_runs)
    measures = list_measures(scores[0][0])
    comparison: Any = {
        "kind": "arms",
        "method": "paired by seed" if is_paired else "Welch",
        "seeds": {"first": list(sides[0]), "second": list(sides[1])},
        "eem": None,
        **compare_measures(measures),
        "by_op": {
            op: compare_measures(measures, "by_op", op) for op in scores[0][0].get("by_op", ())
        },
        "language": compare_measures(LANGUAGE_SCORES if has_language else (), "language"),
        "differences": {k: v for k, v in differences.items() if is_paired or k not in SEED_KEYS},
        "warnings": list(dict.fromkeys(warnings)),
    }
    return comparison


def require_same_contexts(first: LabelledRun, second: LabelledRun) -> None:
    """Raise unless two runs are scored on the same contexts."""
    one, other = (
        flatten_table({"task": e.task.get_effective_settings(), "evaluation.contexts": e.contexts})
        for e in (first.evaluation, second.evaluation)
    )
    keys = [key for key in one | other if one.get(key) != other.get(key)]
    # The same code gives another op or another task if a file that it reads has changed.
    ops = zip(first.evaluation.task.components, second.evaluation.task.components, strict=False)
    if any(
        a.answers and b.answers and not np.array_equal(a.answers(), b.answers()) for a, b in ops
    ):
        keys.append("the answers of their ops")
    if not (keys or first.entry.is_color_task):
        losses = [run.get_scores()["bayes_loss"] for run in (first, second)]
        keys += [] if math.isclose(*losses, abs_tol=1e-9) else ["their Bayes losses"]
    if keys:
        names = "task" if "task" in keys else ", ".join(keys)
        raise UserError(
            f"the two were scored on different contexts, as they differ in {names}; "
            "name an evaluation that sets those with --on, or give two runs one file of contexts"
        )


def find_setting_differences(first: Arm, second: Arm) -> dict[str, dict[str, Any]]:
    """Return each setting that differs. A dopesheet is given as JSON, with its name."""

    def get_arm_settings(arm: Arm) -> dict[str, Any]:
        spec, settings = arm[0].stored.read_spec(), get_shared_settings(arm)
        if len(arm) == 1:
            settings |= {
                key: value
                for key, value in spec.get_effective_settings().items()
                if key in SEED_KEYS
            }
        sheets = {key: getattr(spec, key) for key in DOPESHEET_KEYS}
        return settings | {
            k: s and json.dumps(s.model_dump(mode="json")) for k, s in sheets.items()
        }

    first_settings, second_settings = get_arm_settings(first), get_arm_settings(second)
    keys = [
        key
        for key in first_settings | second_settings
        if first_settings.get(key) != second_settings.get(key)
    ]
    differences = {
        key: {"first": first_settings.get(key), "second": second_settings.get(key)} for key in keys
    }
    for key in differences.keys() & DOPESHEET_KEYS:
        differences[key]["names"] = [arm[0].entry.settings.get(key) for arm in (first, second)]
    return differences


def list_confounders(first: LabelledRun, second: LabelledRun) -> list[str]:
    """Return a warning for each thing besides the settings that may explain a difference."""
    warnings = [
        f"{run.entry.arm} was screened, so its seeds are the best of more, not a random sample, "
        "and its scores flatter its recipe"
        for run in (first, second)
        if run.entry.screen
    ]
    if first.state != "done" or second.state != "done":
        return warnings
    one, other = get_initial_fingerprints(first.stored), get_initial_fingerprints(second.stored)
    if parts := [part for part in one if one[part] != other.get(part)]:
        warnings.append(f"the runs did not start from the same weights: {' and '.join(parts)}")
    precisions_by_run = [
        {a["precision"] for a in run.stored.read_result()["sittings"]} for run in (first, second)
    ]
    if precisions_by_run[0] != precisions_by_run[1]:
        named = " against ".join(
            " and ".join(sorted(precisions)) for precisions in precisions_by_run
        )
        warnings.append(f"the runs differ in precision: {named}")
    return warnings


def get_initial_fingerprints(run: StoredRun) -> dict[str, str]:
    """Return the recorded hashes of the run's initial weights, or else recompute them."""
    if (recorded := run.read_result().get("first_weights")) or run.read_spec().components:
        return recorded or {}
    return compute_fingerprints(build_run_model(run.read_spec()))


def compute_transplant_effects(runs: Sequence[LabelledRun]) -> list[dict[str, Any]]:
    """Return a row for each finished run whose counterpart without a donor is among `runs`.

    A family is named after its donors' arm.
    """
    finished = {run.stored.read_spec().id: run for run in runs if run.state == "done"}
    by_hash, rows = {run.stored.read_spec().compute_hash(): run for run in finished.values()}, []
    for run in finished.values():
        if not (donor := (spec := run.stored.read_spec()).donor):
            continue
        baseline = by_hash.get(
            spec.copy_unvalidated(donor=None, donor_untrained=False).compute_hash()
        )
        if baseline and baseline.evaluation == run.evaluation:
            family = finished[donor.id].entry.arm if donor.id in finished else donor.id
            family = "untrained" if spec.donor_untrained else family
            if get_initial_fingerprints(run.stored) == get_initial_fingerprints(baseline.stored):
                family = "no-op"
            scores, baseline_scores = run.get_scores(), baseline.get_scores()
            effects = {m: scores[m] - baseline_scores[m] for m in list_measures(scores)}
            rows.append({"label": run.label, "family": family, "body": spec.seeds.body, **effects})
    return rows


def _index_by_seed(runs: Arm, warnings: list[str]) -> dict[int, LabelledRun]:
    """Return the distinct finished runs by seed. Add to `warnings` why any other is omitted."""
    by_id: dict[str, LabelledRun] = {}
    for run in sorted(runs, key=lambda run: run.entry.seed):
        if run.state != "done":
            warnings.append(f"{run.label} is left out, as it {run.missing_reason}")
        elif (duplicate := by_id.setdefault(run.entry.id, run)) is not run:
            warnings.append(f"{run.label} is left out, as it is the same run as {duplicate.label}")
    if not by_id:
        causes = "; ".join(f"{run.label} {run.missing_reason}" for run in runs[:3])
        raise UserError(f"{runs[0].entry.arm} has no finished run ({causes})")
    if len(group_by_arm(by_id.values())) > 1:
        raise UserError("the runs of one arm differ in more than their seeds; compare two runs")
    return {run.entry.seed: run for run in by_id.values()}
