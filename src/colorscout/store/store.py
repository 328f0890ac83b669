"""A store: a directory of runs by id, and of scouts' manifests, which give them labels."""

import errno
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote

from colorscout.components.inputs import HASH_FUNCTIONS
from colorscout.components.observer import is_called_by_component
from colorscout.components.recorder import active_recorders, record_input
from colorscout.config.base import ParseContext
from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout, ScoutRun, Screen, flatten_settings
from colorscout.config.scout_loader import load_scout
from colorscout.errors import UserError, format_suggestion
from colorscout.files import compute_digest, create_lock, glob_non_hidden, list_bundled_files
from colorscout.store import migration
from colorscout.store.binding import Binder, DryRun
from colorscout.store.documents import create_corruption_error, parse_document, write_document
from colorscout.store.manifest import PYTHON, SHIPPED, Entry, Manifest
from colorscout.store.run import StoredRun

DEFAULT_STORE = "runs"
MAX_FILE_NAME_LENGTH = 245

type ScoutLike = Scout | str | Path


class Store:
    """The store at `root`. `find` returns one of its runs by name."""

    def __init__(self, root: str | Path = DEFAULT_STORE) -> None:
        self.root = Path(root).expanduser()

    def get_run(self, run_id: str) -> StoredRun:
        """Return the run with this id, whether or not its directory exists."""
        return StoredRun(self.root / "by-id" / run_id)

    def iter_runs(self) -> Iterator[StoredRun]:
        """Yield every run that has a spec."""
        runs = map(StoredRun, glob_non_hidden(self.root / "by-id", "*"))
        return (run for run in runs if run.has_spec)

    def resolve_run(self, spec: RunSpec) -> StoredRun:
        """Return the run that holds `spec`, or that will once it is trained."""
        spec = self._create_binder().bind_spec(spec)
        current = self.get_run(spec.id)
        if spec.binding:
            return current
        legacy = self.get_run(migration.compute_legacy_id(spec))
        if current.id != legacy.id and (
            legacy.has_spec or self.get_job_record_path(legacy.id).exists()
        ):
            return legacy
        return current if current.has_spec else self._legacy_runs.get(current.id, current)

    def bind_scout(self, scout: Scout, dry_run: DryRun | None = None) -> Scout:
        """Return `scout` with the ids that its runs with components have in this store."""
        return self._create_binder(dry_run).bind_scout(scout)

    def _create_binder(self, dry_run: DryRun | None = None) -> Binder:
        return Binder(self.root, lambda run_id: self.get_job_record_path(run_id).exists(), dry_run)

    @cached_property
    def _legacy_runs(self) -> dict[str, StoredRun]:
        """The runs in directories with a format 1 id, by current id.

        A finished one is preferred.
        """
        runs: dict[str, StoredRun] = {}
        for run in self.iter_runs():
            with suppress(UserError):  # a corrupt run may be an unrelated one
                id_ = run.read_spec().id
                if id_ != run.id and (id_ not in runs or run.state == "done"):
                    runs[id_] = run
        return runs

    def get_job_record_path(self, run_id: str) -> Path:
        """Return the path of the record of the run's latest job on Modal."""
        return self.root / "modal" / f"{run_id}.json"

    def get_report_directory(self, key: str) -> Path:
        """Return the directory of the report of the scout with this manifest `key`."""
        return self.root / "reports" / _escape_file_name(key)

    def get_lr_finder_directory(self, key: str) -> Path:
        """Return the directory of the LR finder's results for that scout."""
        return self.root / "lr-finder" / _escape_file_name(key)

    # Manifests.

    def resolve_manifest(self, scout: ScoutLike) -> Manifest:
        """Return the current manifest of a scout or its file; for a bare name, the stored one."""
        if isinstance(scout, Scout):
            return self.build_manifest(scout)
        path, name = Path(scout).expanduser(), str(scout)
        if name not in list_bundled_files("experiments") and path.is_file():
            return self.build_manifest(load_scout(path))
        if path.suffix == ".toml":  # a file that is gone
            source, namesakes = self._encode_source(path.resolve()), self._find_by_name(path.stem)
            matches = [m for m in namesakes if m.source in (source, migration.UNKNOWN_SOURCE)]
            matches = matches or [
                m for m in namesakes if not self._has_file(m) and m.source != SHIPPED
            ]
        else:
            matches = self._find_by_name(name)
            if name in list_bundled_files("experiments"):
                matches = self._select_bundled(name, matches)
        if len(matches) > 1:
            raise UserError(f"{name!r} matches several scouts: {self._format_candidates(matches)}")
        if not matches:
            hint = format_suggestion(
                name,
                dict.fromkeys(
                    [*(m.name for m in self.list_manifests()), *list_bundled_files("experiments")]
                ),
            )
            raise UserError(f"there is no scout {name!r} here or in {self.root}; {hint}")
        return matches[0]

    def build_manifest(self, scout: Scout) -> Manifest:
        """Return the manifest of `scout`, merged with any stored version of it."""
        scout = self.bind_scout(scout)
        labels = {run.spec.id: run.label for run in scout.all_runs}
        selected_labels = {run.label for run in scout.runs}
        entries = {
            run.label: self._build_entry(run, labels, run.label in selected_labels)
            for run in scout.all_runs
        }
        shared_fields = Manifest.model_fields.keys() - {"number", "source", "runs"}
        new = Manifest(
            **{key: getattr(scout, key) for key in shared_fields},
            source=self._encode_source(scout.path),
            runs=entries,
        )
        if not (previous := self._find_previous_manifest(new)):
            free_numbers = (
                n for n in itertools.count(1) if not self._get_manifest_path(new, n).exists()
            )
            return new.model_copy(update={"number": next(free_numbers)})
        requested_ids = {entry.id for entry in previous.runs.values() if entry.asked}
        for label, entry in entries.items():
            entries[label] = entry.model_copy(
                update={"asked": entry.asked or entry.id in requested_ids}
            )
        return new.model_copy(update={"number": previous.number, "runs": entries})

    def record_scout(self, scout: Scout) -> Manifest:
        """Store and return the scout's manifest. It is replaced whole, so versions never mix."""
        new = self._add_earlier_trials(self.build_manifest(scout))
        try:
            for run in scout.runs:
                if run.spec.binding:
                    self.get_run(run.spec.id).add_inputs(run.spec, {})
            if new not in self._find_by_name(new.name):
                with create_lock(self.root / "scouts" / ".lock"):
                    new = self._add_earlier_trials(self.build_manifest(scout))
                    write_document(
                        self._get_manifest_path(new, new.number), new.model_dump(mode="json")
                    )
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # such a store can still be read
                raise
        return new

    def has_manifest(self, manifest: Manifest) -> bool:
        """Return whether any version of this scout has been recorded."""
        return self._get_manifest_path(manifest, manifest.number).exists()

    def list_manifests(self) -> list[Manifest]:
        """Return every stored manifest."""
        return [
            m
            for path in glob_non_hidden(self.root / "scouts", "*.json")
            if (m := self._read_manifest(path))
        ]

    def _build_entry(self, run: ScoutRun, labels: dict[str, str], is_requested: bool) -> Entry:
        return Entry(
            id=self.resolve_run(run.spec).id,
            arm=run.arm,
            round=run.round,
            seed=run.spec.seed,
            steps=run.spec.steps,
            settings=flatten_settings(run.spec, labels, run.sheet_names),
            setup=run.spec.copy_without_seeds().id,
            rateless=run.spec.rateless,
            screen=run.screen,
            asked=is_requested,
        )

    def _add_earlier_trials(self, new: Manifest) -> Manifest:
        """A loop in Python may run one trial at a time under one name, so keep the other labels."""
        if new.source != PYTHON or not (previous := self._find_previous_manifest(new)):
            return new
        trials = {
            label: entry.model_copy(update={"screen": _isolate_screen(entry)})
            for label, entry in previous.runs.items()
            if label not in new.runs and entry.asked
        }
        return new.model_copy(update={"runs": trials | new.runs})

    def _find_previous_manifest(self, new: Manifest) -> Manifest | None:
        """Return the stored manifest of the same file, or of a moved one with runs in common."""
        namesakes = [m for m in self._find_by_name(new.name) if m.name == new.name]
        moved = [
            m for m in namesakes if m.source not in (SHIPPED, PYTHON) and not self._has_file(m)
        ]
        same = [m for m in namesakes if m.source == new.source]
        return next(iter(same or [m for m in moved if m.has_common_runs(new)]), None)

    def _select_bundled(self, name: str, matches: list[Manifest]) -> list[Manifest]:
        """Return the manifest of the bundled scout `name`, which that name always means."""
        if bundled := [m for m in matches if m.source in (SHIPPED, migration.UNKNOWN_SOURCE)]:
            return sorted(bundled, key=lambda m: m.source != SHIPPED)[:1]
        if matches:
            raise UserError(
                f"{name!r} matches the shipped scout of that name, which has not been run in "
                f"{self.root}, and also {self._format_candidates(matches)}"
            )
        return [self.build_manifest(load_scout(name))]

    def _find_by_name(self, name: str) -> list[Manifest]:
        stems = {_escape_file_name(name), _escape_file_name(re.sub(r"~\d+$", "", name))}
        paths = glob_non_hidden(self.root / "scouts", "*.json")
        manifests = (
            self._read_manifest(p) for p in paths if stems & {p.stem, p.stem.rpartition("~")[0]}
        )
        return [m for m in manifests if m and name in (m.name, m.handle)]

    def _read_manifest(self, path: Path) -> Manifest | None:
        """Return the manifest at `path`, or None for a renamed copy such as `quick (1).json`."""
        version, document = parse_document(path.read_bytes(), path)
        if version == 1:
            document = migration.migrate_manifest(document, self._try_read_spec)
        try:
            manifest = Manifest.parse(document, "", ParseContext(stored=True))
        except UserError as error:
            raise create_corruption_error(path, error) from None
        return (
            manifest
            if path.name == self._get_manifest_path(manifest, manifest.number).name
            else None
        )

    def _try_read_spec(self, run_id: str) -> RunSpec | None:
        with suppress(UserError, OSError):
            return self.get_run(run_id).read_spec()
        return None

    def _get_manifest_path(self, manifest: Manifest, number: int) -> Path:
        suffix = f"~{number}" if number > 1 else ""
        return self.root / "scouts" / f"{_escape_file_name(manifest.name)}{suffix}.json"

    def _encode_source(self, path: Path | None) -> str:
        if path is None:
            return PYTHON
        bundled_path = list_bundled_files("experiments").get(path.stem)
        if bundled_path and bundled_path.resolve() == path:
            return SHIPPED
        return "./" + Path(os.path.relpath(path, self.root.resolve())).as_posix()

    def _has_file(self, manifest: Manifest) -> bool:
        return manifest.source.startswith("./") and (self.root / manifest.source).is_file()

    def _format_candidates(self, manifests: list[Manifest]) -> str:
        def describe_source(source: str) -> str:
            is_path = source.startswith("./")
            return (
                os.path.relpath((self.root / source).resolve()) if is_path else f"source: {source}"
            )

        names = ", ".join(f"{m.handle} ({describe_source(m.source)})" for m in manifests)
        return f"{names}; use that name, or the file"

    # Finding runs by name.

    def find(self, reference: str) -> StoredRun:
        """Return the run that a label, `scout/label`, `file.toml/label` or an id prefix names.

        An arm with only one run also names that run.
        """
        location = self.locate_run(reference)
        run = (
            location
            if isinstance(location, StoredRun)
            else self.get_run(location[0].runs[location[1]].id)
        )
        if active_recorders and is_called_by_component():  # such as a loss that loads a teacher
            record_input("run", f"{self.root}/{quote(reference, safe='')}")
        return run

    def locate_run(self, reference: str) -> tuple[Manifest, str] | StoredRun:
        """Return the manifest and the label that `reference` names; or for an id, the run."""
        scopes = list(self.iter_scopes(reference))
        matches = [(m, name) for m, name in scopes if name in m.runs]
        matches = matches or [  # the name of an arm; if it has several runs, that is reported below
            (m, label) for m, name in scopes for label in m.runs if m.runs[label].arm == name
        ]
        matches = [
            (m, n) for m, n in matches if self.get_run(m.runs[n].id).has_spec or m.runs[n].asked
        ] or matches
        if len({m.runs[label].id for m, label in matches}) > 1:
            raise UserError(
                f"{reference!r} names several runs; choose from "
                f"{self.format_qualified_names(matches)}"
            )
        if matches:
            return matches[0]
        by_id = [
            run for run in self.iter_runs() if reference and run.id.startswith(reference.lower())
        ]
        by_id = by_id or [run for id_, run in self._legacy_runs.items() if id_ == reference]
        if len(by_id) > 1:
            listed = ", ".join(run.id for run in by_id)
            raise UserError(f"{reference!r} names several runs; choose from {listed}")
        if by_id:
            return by_id[0]
        manifests = [m for m, _ in scopes] if ".toml/" in reference else self.list_manifests()
        names = [
            f"{m.name}/{name}" if m.is_trial else name
            for m in manifests
            for name in (*m.runs, *(entry.arm for entry in m.runs.values()))
        ]
        same_label = [name for name in names if name.endswith(f"/{reference}")]
        hint = format_suggestion(
            reference, dict.fromkeys(same_label or [n for n in names if n != reference])
        )
        raise UserError(f"the store {self.root} has no run {reference!r}; {hint}")

    def iter_scopes(self, reference: str) -> Iterator[tuple[Manifest, str]]:
        """Yield each manifest that `reference` may be in, with the label or arm that it would name.

        A bare label never names a trial made with overrides, which could be mistaken for the real
        run.
        """
        file, separator, name = reference.partition(".toml/")
        if separator and Path(file + ".toml").expanduser().is_file():
            scout = self.bind_scout(load_scout(file + ".toml"))
            scout.trust()
            yield self.build_manifest(scout), name
            return
        for manifest in self.list_manifests():
            for prefix in (f"{manifest.name}/", f"{manifest.handle}/"):
                if reference.startswith(prefix):
                    yield manifest, reference.removeprefix(prefix)
            if not manifest.is_trial:
                yield manifest, reference

    def format_qualified_names(self, matches: list[tuple[Manifest, str]]) -> str:
        """Return each (manifest, name) of `matches` as `scout/name`."""
        names = [manifest.name for manifest, _ in matches]
        return ", ".join(
            f"{m.handle if names.count(m.name) > 1 else m.name}/{n}" for m, n in matches
        )


def _isolate_screen(entry: Entry) -> Screen | None:
    """An earlier trial still shows as screened, but no longer competes with any other run."""
    return entry.screen and entry.screen.model_copy(update={"group": entry.id})


def _resolve_run_input(location: str) -> str:
    return Store(Path(location).parent).find(unquote(Path(location).name)).id


HASH_FUNCTIONS["run"] = _resolve_run_input


def _escape_file_name(text: str) -> str:
    """Return `text` as one file name, which is not hidden and has no path separator."""
    name = re.sub(r"^\.", "%2E", quote(text, safe="+=, ", errors="surrogateescape"))
    if len(name) <= MAX_FILE_NAME_LENGTH:
        return name
    return f"{re.sub(r'\W+', '-', text)[:40].strip('-')}-{compute_digest(text)}"
