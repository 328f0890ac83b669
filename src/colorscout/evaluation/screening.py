"""Screening: which runs continue, recomputed from their stored KLs whenever it is needed.

No decision is stored, so screening is safe to interrupt, and without it a stopped run is just an
unfinished one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from colorscout.config.evaluation import ResolvedEvaluation
from colorscout.config.scout import Screen
from colorscout.config.task import AnyTaskSpec
from colorscout.store.run import StoredRun


class ScreeningCandidate(NamedTuple):
    """A screened run, with the steps at which it is ranked."""

    run: StoredRun
    screen: Screen
    points: list[int]  # steps
    context_count: int  # of the validation contexts that curves use

    def resolve_evaluation(self, task: AnyTaskSpec, step: int) -> ResolvedEvaluation:
        """Return the evaluation that ranks it at `step`."""
        return ResolvedEvaluation(task=task, contexts=self.context_count, step=step)

    def read_kl(self, stage: int) -> float | None:
        """Return its validation KL at `stage`, from its curve or a snapshot; None if unknown.

        A run that diverged, or stopped with an error, ranks last, so the others need not wait.
        """
        run, step = self.run, self.points[stage]
        if not run.has_spec:
            return math.inf if run.has_error else None
        spec = run.read_spec()
        on_curve = [
            point["kl"]
            for point in run.curve()
            if point["step"] == step
            and point.get("curve_contexts", spec.evaluation.curve_context_count)
            == self.context_count
        ]
        if on_curve:
            return math.inf if math.isnan(on_curve[0]) else on_curve[0]
        if scores := run.read_cached_scores(self.resolve_evaluation(spec.task, step), "validation"):
            return scores["kl"]
        return math.inf if run.has_error or (run.state == "failed" and run.step <= step) else None


class Stop(NamedTuple):
    step: int
    is_final: bool  # it is eliminated; otherwise it waits for the rest of its group


def count_promoted(count: int, keep: float) -> int:
    """Return how many of `count` runs continue, if the fraction `keep` does."""
    return max(1, math.ceil(round(count * keep, 9)))


def compute_stops(candidates: Iterable[ScreeningCandidate]) -> dict[str, Stop]:
    """Return the step at which each run stops for now, by id. One past every stage is absent."""
    groups: dict[Screen, dict[str, ScreeningCandidate]] = defaultdict(dict)
    for candidate in candidates:
        groups[candidate.screen][candidate.run.id] = candidate
    stops, finalists = dict[str, Stop](), set[str]()
    for screen, group in groups.items():
        remaining = list(group)
        for stage in range(len(screen.at)):
            kls = {id_: group[id_].read_kl(stage) for id_ in remaining}
            if None in kls.values():
                stops |= {id_: Stop(group[id_].points[stage], False) for id_ in remaining}
                break
            ranked = sorted(remaining, key=lambda id_: kls[id_] or 0)
            count = count_promoted(len(remaining), screen.keep)
            stops |= {id_: Stop(group[id_].points[stage], True) for id_ in ranked[count:]}
            remaining = ranked[:count]
        else:
            finalists |= set(remaining)
    return {id_: stop for id_, stop in stops.items() if id_ not in finalists}
