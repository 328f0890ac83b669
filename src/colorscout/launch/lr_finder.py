"""The LR finder: probes are miniatures of a run, each at one peak rate, scored by their KL.

A single run at a rising rate is cheaper, but its loss at any rate depends on where it began. Every
probe starts from the same weights and gets the same batches, so it depends on its rate alone.
"""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from colorscout.config.hardware import Hardware
from colorscout.config.lr_finder import FinderSpec
from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout
from colorscout.config.scout_loader import as_scout
from colorscout.errors import UserError
from colorscout.launch.preparation import prepare_scout
from colorscout.launch.rate_search import search_rates, suggest_rate, to_rate
from colorscout.store.documents import write_document
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store
lazy from colorscout.components.errors import wrap_component_errors
lazy from colorscout.components.isolation import isolate_components
lazy from colorscout.launch.initial_state import get_initial_state
lazy from colorscout.model.compiler import should_compile
lazy from colorscout.model.runtime import Runtime
lazy from colorscout.scoring.predictors import predict
lazy from colorscout.tasks.api import held_out, load_task
lazy from colorscout.training.miniature import MiniatureRuns

DEFAULTS = FinderSpec()
CONTEXTS_PER_OP = 50
MIN_BLIND_KL = 0.01  # for a task whose context tells nothing


class Probe(TypedDict):
    lr: float
    loss: float  # the task's, over the last quarter of the probe
    kl: float  # on the validation draw; both are infinite if it diverged
    zoom: int  # 0 in the first sweep, and 1 afterwards


class LrSearchResult(TypedDict):
    arm: str
    label: str
    id: str
    rateless: str
    min: float
    max: float
    steps: int  # of each of `probes`
    suggestion: float | None
    low: float | None
    high: float | None
    problem: str | None
    probes: list[Probe]


type ProbeCallback = Callable[[int, float, float], None]  # gets each probe's steps, rate and KL


def lr_find(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    finder: FinderSpec = DEFAULTS,
    *,
    threads: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    compiled: bool | None = None,
    on_probe: ProbeCallback = lambda steps, rate, kl: None,
) -> LrSearchResult:
    """Search for a peak rate for the scout's first run, store the result, and return it.

    `on_probe` gets each probe's steps, rate and KL. The other options are those of `run`.
    """
    scout = prepare_first_run(scout, Store(store))
    spec = scout.runs[0].spec
    if Hardware.from_options(compiled=compiled).compiled is None:
        compiled = should_compile([(spec, finder.estimate_total_steps(spec.trained_step_count))])
    runtime = Runtime.from_options(device, precision, threads, bool(compiled))
    outcome = find_rate(spec, finder, Store(store), runtime, on_probe)
    return save_search_result(scout, store, finder, outcome)


def prepare_first_run(scout: ScoutLike, store: Store) -> Scout:
    """Return the scout with only its first run chosen, once that run has passed its dry run."""
    scout = as_scout(scout)
    label = scout.runs[0].label
    scout = prepare_scout(scout.only(label), store).only(label)
    if (binding := scout.runs[0].spec.binding) and binding.error:
        raise UserError(f"{label}: {binding.error}")
    return scout


def find_rate(
    spec: RunSpec,
    finder: FinderSpec,
    store: Store,
    runtime: Runtime,
    on_probe: ProbeCallback = lambda steps, rate, kl: None,
) -> dict[str, Any]:
    """Return the part of an `LrSearchResult` that the probes decide."""
    results: dict[tuple[int, float], tuple[float, float]] = {}

    def run_probe(steps: int, rate: float) -> float:
        loss, model = miniatures.train_model(steps, rate)
        with wrap_component_errors(*spec.components):
            answers = None if model is None else predict(model, contexts)
        kl = math.inf if answers is None or answers.isnan().any() else score_answers(answers)["kl"]
        results[steps, rate] = loss, kl
        on_probe(steps, rate, kl)
        return 1 - kl / max(blind_kl, MIN_BLIND_KL)

    with runtime.apply_torch_settings():
        weights = get_initial_state(spec, store, runtime, lambda message: None).weights
        with isolate_components(spec.components, spec.binding):
            contexts = held_out(spec.task, CONTEXTS_PER_OP, "validation")
            task = load_task(spec.task)
            score_answers = task.create_curve_scorer(contexts)
            bayes = task.compute_predictive(contexts)
            blind_kl = score_answers(bayes.mean(0).expand_as(bayes))["kl"]
            longest = finder.list_probe_lengths(spec.trained_step_count)[-1]
            miniatures = MiniatureRuns(spec, weights, longest, runtime)
            search = search_rates(run_probe, finder, spec.trained_step_count)
    probes: list[Probe] = []
    for index in sorted(search.gains):
        rate = to_rate(index)
        loss, kl = results[search.steps, rate]
        zoom = int(index not in search.coarse_indices)
        probes.append({"lr": rate, "loss": loss, "kl": kl, "zoom": zoom})
    suggestion = suggest_rate(search, finder, spec.trained_step_count)
    return {"steps": search.steps, **suggestion._asdict(), "probes": probes}


def save_search_result(
    scout: Scout, store: str | Path, finder: FinderSpec, outcome: dict[str, Any]
) -> LrSearchResult:
    """Store the `outcome` of a search for the scout's first run, and return the whole result."""
    run, stored = scout.runs[0], Store(store)
    run_fields = {
        "arm": run.arm,
        "label": run.label,
        "id": run.spec.id,
        "rateless": run.spec.rateless,
    }
    result: LrSearchResult = run_fields | finder.model_dump() | outcome  # type: ignore[assignment]
    name = hashlib.sha256(run.arm.encode()).hexdigest()[:16]
    write_document(
        stored.get_lr_finder_directory(stored.record_scout(scout).key) / f"{name}.json", result
    )
    return result
