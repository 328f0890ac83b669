"""What a scout's `[report]` asks of the inside of its models, read from the store or computed."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from colorscout.config.color_task import TaskSpec
from colorscout.config.scout import INSPECTION_KEYS
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.evaluation.runs import LabelledRun
from colorscout.store.manifest import Manifest

MAX_PROBED_SNAPSHOTS = 12
SUBJECTS = {
    "attention": "The attention of {} is not drawn",
    "patching": "{} is not patched",
    "heads": "The heads of {} are not ablated",
}

type Documents = dict[str, dict[str, Any]]  # by label
type MissingRecorder = Callable[[str], AbstractContextManager[None]]


@dataclass
class Inspections:
    # By a key of `INSPECTION_KEYS`, and by a probe's target.
    by_kind: dict[str, Documents] = field(default_factory=lambda: defaultdict(dict))
    probes: dict[str, Documents] = field(default_factory=lambda: defaultdict(dict))
    probe_history: list[dict[str, Any]] = field(default_factory=list)  # with `target` and `step`
    removals: Documents = field(default_factory=dict)


def load_inspections(
    manifest: Manifest,
    runs: Iterable[LabelledRun],
    record_missing: MissingRecorder,
    on_stage: Callable[[str], None],
) -> Inspections:
    """Return what `manifest` asks of `runs`. Whatever fails is passed to `record_missing`."""
    inspections = Inspections()
    for run in runs:
        if run.matches_any(manifest.probe):
            on_stage(f"probing {run.label}")
            for target in _list_targets(run, manifest.probe_targets):
                with record_missing(f"{run.label} is not probed"):
                    inspections.probes[target][run.label] = _get_probe(run, target)
                    inspections.probe_history += _probe_snapshots(run, target)
        for kind in INSPECTION_KEYS:
            if run.matches_any(getattr(manifest, kind)):
                on_stage(f"{kind} of {run.label}")
                with record_missing(SUBJECTS[kind].format(run.label)):
                    inspections.by_kind[kind][run.label] = run.get_inspection(kind)
        if manifest.removal:
            on_stage(f"removing {manifest.removal} from {run.label}")
            subject = f"The removal of {manifest.removal} from {run.label} is not measured"
            with record_missing(subject):
                if removal := run.get_removal():
                    inspections.removals[run.label] = removal
    return inspections


def _list_targets(run: LabelledRun, targets: Iterable[str]) -> list[str]:
    """Return those of `targets` that the run's task has, or else its default one."""
    available = (TaskSpec if run.entry.is_color_task else SequenceTaskSpec).probe_targets
    return [target for target in available if target in targets] or [available[0]]


def _get_probe(run: LabelledRun, target: str) -> dict[str, Any]:
    is_default = target == _list_targets(run, ())[0]
    return run.get_inspection("probe") if is_default else run.get_inspection("probe", target)


def _probe_snapshots(run: LabelledRun, target: str) -> list[dict[str, Any]]:
    """Return the probe's rows at evenly spaced snapshots, if the scout keeps them."""
    steps = run.stored.list_saved_steps("weights")
    if not (steps and run.entry.settings.get("evaluation.snapshots")):
        return []
    rows = []
    for index in np.unique(
        np.linspace(0, len(steps) - 1, MAX_PROBED_SNAPSHOTS).round().astype(int)
    ):
        step = steps[index]
        overrides = run.overrides.model_copy(update={"step": step})
        probe = _get_probe(run.select_evaluation(overrides, run.draw), target)
        rows += [
            {"label": run.label, "target": target, "step": step} | row for row in probe["rows"]
        ]
    return rows
