"""Binding a run that has components to a directory of the store.

A spec's hash covers the code of its components, but not what that code reads. So each such run has
a record of its inputs, and a stored run answers for a spec only while its record is current.
Otherwise the spec gets a new id, which covers the inputs that a dry run observes.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from colorscout.components.binding import Behavior, Binding
from colorscout.components.inputs import Inputs, InputScope, hash_inputs
from colorscout.components.source import read_module_text
from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout
from colorscout.errors import UserError
from colorscout.files import compute_digest
from colorscout.store.format_2_components import compute_format_2_id, list_format_2_modules
from colorscout.store.run import INPUTS_FILE, InputRecord, StoredRun


class DryRunResult(NamedTuple):
    inputs: Inputs
    behavior: Behavior = Behavior()
    error: str | None = None
    notices: tuple[str, ...] = ()
    format_2_fault: str | None = None  # why the release that wrote format 2 trained it wrongly


type DryRun = Callable[[RunSpec, bool], DryRunResult]  # (spec, is_format_2)


class Binder:
    """Without `dry_run`, this executes no code, and the id of a new run is provisional."""

    def __init__(
        self, root: Path, is_sent: Callable[[str], bool], dry_run: DryRun | None = None
    ) -> None:
        self._directory, self._is_sent, self._dry_run = root / "by-id", is_sent, dry_run
        self._bound: dict[int, tuple[RunSpec, RunSpec]] = {}  # by id() of the first

    def bind_scout(self, scout: Scout) -> Scout:
        """Return `scout` with every spec bound. Only its chosen runs get a dry run."""
        if not any(_needs_binding(run.spec) for run in scout.all_runs):
            return scout
        runs = tuple(replace(run, spec=self.bind_spec(run.spec)) for run in scout.runs)
        self._dry_run = None
        left_out = tuple(
            replace(run, spec=self.bind_spec(run.spec)) for run in scout.unselected_runs
        )
        return replace(scout, runs=runs, unselected_runs=left_out)

    def bind_spec(self, spec: RunSpec) -> RunSpec:
        """Return `spec` with a binding, if it or an ancestor has a user's code."""
        if not _needs_binding(spec):
            return spec
        if id(spec) not in self._bound:
            start = spec.start and spec.start.model_copy(
                update={"run": self.bind_spec(spec.start.run)}
            )
            bound = spec.copy_unvalidated(
                start=start, donor=spec.donor and self.bind_spec(spec.donor)
            )
            if _has_code(bound) and not bound.binding:
                bound = bound.copy_unvalidated(binding=self._create_binding(bound))
            self._bound[id(spec)] = spec, bound
        return self._bound[id(spec)][1]

    def _create_binding(self, spec: RunSpec) -> Binding:
        scope, spec_hash, change = InputScope(spec.components), spec.compute_hash(), None
        binding = None
        for run, record in self._records[spec_hash]:
            if not (change := scope.find_changed_input(record.inputs)):
                binding = Binding(run.id, record.inputs, record.behavior)
                break
        else:
            if unverified := self._find_format_2_run(spec):
                change = scope.find_changed_input({})
                binding = None if change else Binding(unverified.id)

        is_settled = binding and binding.inputs is not None and not self._needs_training(binding)
        if self._dry_run and not is_settled:
            result = self._dry_run(spec, binding is not None and binding.inputs is None)
            binding = self._apply_dry_run(spec, scope, binding, result, change)
        binding = binding or Binding(self._find_free_id(spec_hash, scope))
        paths = scope.find_source_paths(binding.inputs or {})
        return replace(binding, sources={str(path): read_module_text(path) for path in paths})

    def _apply_dry_run(
        self,
        spec: RunSpec,
        scope: InputScope,
        stored: Binding | None,
        result: DryRunResult,
        change: str | None,
    ) -> Binding:
        """Return the binding that follows from a dry run, given the stored run that may answer."""
        if result.error:
            if stored and not self._needs_training(stored):
                return replace(
                    stored, notices=(f"its stored result is unverified: {result.error}",)
                )
            run_id = stored.run_id if stored else self._find_free_id(spec.compute_hash(), scope)
            return Binding(run_id, error=result.error)
        if (
            stored
            and stored.inputs is None
            and (change := _find_format_2_fault(spec, scope, result))
        ):
            with suppress(OSError):
                rejection = InputRecord(
                    spec.compute_hash(), {f"unknown:{change}": None}, Behavior()
                )
                self._get_run(stored.run_id).write_input_record(rejection)
            stored = None
        notices = result.notices
        if stored:
            run_id, inputs = stored.run_id, result.inputs | (stored.inputs or {})
        else:
            inputs, inputs_hash = result.inputs, hash_inputs(result.inputs)
            preferred_id = (
                compute_digest([spec.compute_hash(), inputs_hash])
                if inputs_hash
                else spec.compute_hash()
            )
            run_id = self._find_free_id(preferred_id, scope)
            notices += (f"its stored run is out of date: {change}",) if change else ()
        return Binding(run_id, inputs, result.behavior, notices=notices)

    def _find_free_id(self, run_id: str, scope: InputScope) -> str:
        """Return `run_id`, or the next id in a fixed sequence that no outdated run has."""
        while True:
            run = self._get_run(run_id)
            record = run.read_input_record()
            if not (scope.find_changed_input(record.inputs) if record else run.has_spec):
                return run_id
            run_id = compute_digest([run_id, "superseded"])

    def _find_format_2_run(self, spec: RunSpec) -> StoredRun | None:
        """Return the stored run of `spec` that has no record of its inputs, if there is one."""
        run = self._get_run(compute_format_2_id(spec))
        is_stored = run.has_spec or self._is_sent(run.id)
        return run if is_stored and not run.read_input_record() else None

    def _needs_training(self, binding: Binding) -> bool:
        return self._get_run(binding.run_id).needs_training

    def _get_run(self, run_id: str) -> StoredRun:
        return StoredRun(self._directory / run_id)

    @cached_property
    def _records(self) -> dict[str, list[tuple[StoredRun, InputRecord]]]:
        """The store's input records by the hash of their specs, with finished runs first."""
        records = defaultdict(list)
        paths = self._directory.glob(f"*/{INPUTS_FILE}")
        for path in sorted(paths, key=lambda p: (not p.with_name("result.json").exists(), p)):
            with suppress(UserError):  # a corrupt record may belong to an unrelated run
                if record := (run := StoredRun(path.parent)).read_input_record():
                    records[record.spec_hash].append((run, record))
        return records


def _has_code(spec: RunSpec) -> bool:
    return any(component.code for component in spec.components)


def _needs_binding(spec: RunSpec | None) -> bool:
    if spec is None or spec.binding:
        return False
    trunk = spec.start.run if spec.start else None
    return _has_code(spec) or _needs_binding(trunk) or _needs_binding(spec.donor)


def _find_format_2_fault(spec: RunSpec, scope: InputScope, result: DryRunResult) -> str | None:
    """Return why a run of store format 2 may be wrong for `spec`, or None if it stands."""
    covered_paths = list_format_2_modules(spec)
    for key, value in result.inputs.items():
        kind, location = scope.parse_key(key)
        paths = set(scope.find_source_paths({key: value}))
        if kind != "output" and not (paths and paths <= covered_paths):
            return f"store format 2 did not record its input {Path(location).name}"
    return result.format_2_fault
