"""One run's directory. Reading it needs no torch."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast
from zipfile import BadZipFile

import numpy as np
import safetensors
from pydantic import TypeAdapter
lazy import pandas as pd
lazy from filelock import BaseFileLock

from colorscout.components.binding import Behavior
from colorscout.components.component import Component
from colorscout.components.inputs import Inputs, InputScope
from colorscout.config.base import ParseContext
from colorscout.config.color_task import TaskSpec
from colorscout.config.dopesheet import Floats
from colorscout.config.evaluation import Draw, ResolvedEvaluation, parse_draw
from colorscout.config.model import DEFAULT_VOCABULARY
from colorscout.config.run import RunSpec
from colorscout.config.trust import get_trusted_spec
from colorscout.errors import UserError
from colorscout.files import create_lock, open_atomic, write_bytes
from colorscout.scoring.types import EEM_KEYS, ContextScores, Scores, Tables
from colorscout.store import migration
from colorscout.store.documents import (
    FORMAT,
    check_format,
    create_corruption_error,
    parse_document,
    read_document,
    write_document,
)

INPUTS_FILE = "inputs.json"
BEHAVIOR_ADAPTER = TypeAdapter(Behavior)

type RunState = Literal["new", "partial", "done", "failed"]
type EvalPoint = dict[str, float]  # a row of a curve


class Attempt(TypedDict):
    """A start or a resume of a run. These are stored under the key `sittings`."""

    first_step: int
    setup_seconds: float
    started: str
    device: str
    precision: str
    threads: int
    compiled: bool
    cuda_graph: NotRequired[bool]
    processor: str
    versions: dict[str, str]
    modal_call: NotRequired[str]
    modal_gpu: NotRequired[str]  # as requested and billed


class Progress(TypedDict):
    seconds: float
    dollars: NotRequired[float]
    first_weights: NotRequired[dict[str, str]]
    sittings: list[Attempt]


class Result(Progress, total=False):
    state: Literal["done", "failed"]
    step_seconds: float
    scores: dict[Draw, Scores]
    step: int  # at which it failed
    error: str


class InputRecord(NamedTuple):
    """What the components of a run read, and how they behaved in its dry run."""

    spec_hash: str
    inputs: Inputs
    behavior: Behavior


@dataclass(frozen=True)
class StoredRun:
    """The files of one run.

    Each `read_cached_*` method returns None if there is no current file.
    """

    directory: Path

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "checkpoint.safetensors"

    @property
    def curve_path(self) -> Path:
        return self.directory / "curve.csv"

    def get_weights_path(self, step: int | None = None) -> Path:
        """Return the path of the snapshot at `step`, or of the final weights."""
        return self.directory / f"weights{'' if step is None else f'-{step}'}.safetensors"

    def get_state_path(self, step: int) -> Path:
        """Return the path of the weights and optimizer state at `step`, which a branch loads."""
        return self.directory / f"state-{step}.safetensors"

    def list_saved_steps(self, kind: Literal["weights", "state"]) -> list[int]:
        """Return the steps of its snapshots, or of its states."""
        files = (parse_step_file(path.name) for path in self.directory.glob(f"{kind}-*"))
        return sorted(step for _, step in filter(None, files))

    @property
    def state(self) -> RunState:
        if (path := self.directory / "result.json").exists():
            return _parse_final_state(path, path.read_bytes())
        return "partial" if self.checkpoint_path.exists() else "new"

    @property
    def needs_training(self) -> bool:
        """Whether it is new or partial. A failed run would only fail again."""
        return self.state in ("new", "partial")

    @property
    def step(self) -> int:
        """The last step that it has saved."""
        if (state := self.state) in ("done", "failed"):
            return self.read_spec().steps if state == "done" else self.read_result()["step"]
        try:
            with safetensors.safe_open(self.checkpoint_path, "numpy") as file:
                return int(file.get_tensor(migration.get_step_key(file.keys())))
        except FileNotFoundError, safetensors.SafetensorError:
            return 0  # resuming reports the corruption

    def create_lock(self) -> BaseFileLock:
        """Return the lock that a process holds while it works on the run."""
        return create_lock(self.directory / ".lock")

    @property
    def has_spec(self) -> bool:
        return (self.directory / "spec.json").exists()

    def read_spec(self) -> RunSpec:
        """Return its spec as first trained. Its seed and evaluation may be another scout's."""
        path = self.directory / "spec.json"
        return _parse_stored_spec(path, path.read_bytes())

    def read_vocabulary(self) -> int:
        """Return the number of tokens of its model."""
        return int(
            read_document(self.directory / "spec.json").get("vocabulary", DEFAULT_VOCABULARY)
        )

    def get_runnable_spec(self) -> RunSpec:
        """Return its spec, with its code if the user has named that code in this process."""
        return get_trusted_spec(self.id) or self.read_spec()

    def read_result(self) -> Result:
        """Return how the run ended: its state, time and provenance, and its scores or error."""
        return read_document(self.directory / "result.json")

    def read_input_record(self) -> InputRecord | None:
        """Return what its components read, or None if that was never recorded."""
        if not (path := self.directory / INPUTS_FILE).exists():
            return None
        document = read_document(path)
        try:
            behavior = BEHAVIOR_ADAPTER.validate_python(document["behavior"])
            return InputRecord(str(document["spec_hash"]), dict(document["inputs"]), behavior)
        except (ValueError, TypeError) as error:
            raise create_corruption_error(path, error) from None

    @property
    def has_error(self) -> bool:
        """Whether its last attempt ended in an error, other than divergence."""
        return (self.directory / "error.json").exists()

    def require_done(self) -> None:
        """Raise unless the run finished without diverging."""
        if (state := self.state) == "failed":
            raise UserError(f"run {self.id} failed: it {self.read_result()['error']}")
        if state != "done":
            raise UserError(f"run {self.id} is not finished; run its scout to finish it")

    def curve(self) -> list[EvalPoint]:
        """Return one row for each evaluation step so far."""
        if not self.curve_path.exists():
            return []
        try:
            names, *rows = csv.reader(self.curve_path.read_text(encoding="utf-8").splitlines())
            if "step" not in names or not rows:
                raise ValueError("it has no steps")
            curve = [dict(zip(names, (float(c or "nan") for c in r), strict=True)) for r in rows]
            return [point | {"step": int(point["step"])} for point in curve]
        except (ValueError, csv.Error) as error:
            raise create_corruption_error(self.curve_path, error) from None

    # Evaluations.

    def read_scores(self, draw: str = "test") -> Scores:
        """Return the scores on `draw` that were computed when its training ended."""
        self.require_done()
        return _restore_non_finite(self.read_result()["scores"][parse_draw(draw)])

    def read_cached_scores(self, evaluation: ResolvedEvaluation, draw: Draw) -> Scores | None:
        """Return the scores under `evaluation`."""
        if self.state == "done" and evaluation.key == self.read_spec().default_evaluation.key:
            return self.read_scores(draw)
        document = self.read_cached_document("scores", evaluation, draw)
        return document and _restore_non_finite(document)

    def read_cached_analysis(self, evaluation: ResolvedEvaluation, draw: Draw) -> Tables | None:
        """Return the tables of the analysis."""
        if (document := self.read_cached_document("analysis", evaluation, draw)) is None:
            return None
        return {
            name: pd.DataFrame(
                {key: [_restore_null(key, x) for x in column] for key, column in table.items()}
            )
            for name, table in document["tables"].items()
        }

    def read_cached_document(self, kind: str, evaluation: ResolvedEvaluation, draw: Draw) -> Any:
        """Return the JSON document of this `kind`, such as "probe", under `evaluation`."""
        path = self.get_evaluation_path(f"{kind}.json", evaluation, draw)
        return read_document(path) if path.exists() and self.is_current(evaluation, draw) else None

    def read_cached_context_scores(
        self, evaluation: ResolvedEvaluation, draw: Draw
    ) -> ContextScores | None:
        """Return each context's scores under `evaluation`."""
        path = self.get_evaluation_path("replies.npz", evaluation, draw)
        if not (path.exists() and self.is_current(evaluation, draw)):
            return None
        arrays = _read_arrays(path, "format", "kl")
        check_format(int(arrays.pop("format")), path)
        return arrays

    def list_evaluation_components(self, evaluation: ResolvedEvaluation) -> list[Component]:
        """Return the components of `evaluation` that the run itself lacks."""
        identities = {component.identity for component in self.read_spec().components}
        return [c for c in evaluation.components if c.identity not in identities]

    def is_current(self, evaluation: ResolvedEvaluation, draw: Draw) -> bool:
        """Return whether an evaluation's files were computed from the present inputs.

        Without access to its code, a stored evaluation counts as current.
        """
        if not self._needs_input_record(evaluation):
            return True
        path = self.get_evaluation_path(INPUTS_FILE, evaluation, draw)
        scope = InputScope(self.list_evaluation_components(evaluation))
        return path.exists() and not scope.find_changed_input(read_document(path)["inputs"])

    def _needs_input_record(self, evaluation: ResolvedEvaluation) -> bool:
        if components := self.list_evaluation_components(evaluation):
            return any(component.get_code() for component in components)
        # Before format 3, which has these records, project_out rescaled a user's model's states.
        return bool(evaluation.edit) and isinstance(self.read_spec().model, Component)

    def get_evaluation_path(self, name: str, evaluation: ResolvedEvaluation, draw: Draw) -> Path:
        """Return the path of `name` with the draw inserted, and the key of any non-default
        evaluation.
        """
        key = (
            ""
            if evaluation.key == self.read_spec().default_evaluation.key
            else f"{evaluation.key}-"
        )
        return self.directory / name.replace(".", f"-{key}{draw}.")

    # Writing.

    def write_input_record(self, record: InputRecord) -> None:
        """Replace the record of what its components read."""
        document = record._asdict() | {"behavior": asdict(record.behavior)}
        write_document(self.directory / INPUTS_FILE, document)

    def add_inputs(self, spec: RunSpec, inputs: Inputs) -> None:
        """Add to the record of a bound run. Each input keeps its first recorded value."""
        if spec.binding and spec.binding.inputs is not None:
            record = self.read_input_record()
            merged = inputs | spec.binding.inputs | (record.inputs if record else {})
            if (new_record := InputRecord(spec.compute_hash(), merged, spec.behavior)) != record:
                self.write_input_record(new_record)

    def write_evaluation_inputs(
        self, evaluation: ResolvedEvaluation, draw: Draw, inputs: Inputs
    ) -> None:
        """Record an evaluation's `inputs`, and delete its outdated files. Call it before saving
        any.
        """
        if self._needs_input_record(evaluation):
            path = self.get_evaluation_path(INPUTS_FILE, evaluation, draw)
            if not self.is_current(evaluation, draw):
                for outdated in self.directory.glob(f"*{path.stem.removeprefix('inputs')}.*"):
                    outdated.unlink(missing_ok=True)
            write_document(path, {"inputs": inputs})

    def set_error(self, has_error: bool) -> None:
        """Record that an attempt ended in an error, so that screening does not wait for the run."""
        if has_error:
            write_document(self.directory / "error.json", {})
        elif self.has_error:
            (self.directory / "error.json").unlink(missing_ok=True)

    def write_cached_document(
        self, kind: str, evaluation: ResolvedEvaluation, draw: Draw, document: Mapping[str, Any]
    ) -> None:
        """Write the JSON document of this `kind` for `evaluation`."""
        write_document(
            self.get_evaluation_path(f"{kind}.json", evaluation, draw), document, indent=None
        )

    def write_context_scores(
        self, evaluation: ResolvedEvaluation, draw: Draw, scores: ContextScores
    ) -> None:
        """Write each context's scores under `evaluation`."""
        with open_atomic(self.get_evaluation_path("replies.npz", evaluation, draw)) as file:
            np.savez(file, allow_pickle=False, format=FORMAT, **scores)

    def write_source_snapshot(self, component: Component, answers: Floats | None = None) -> None:
        """Save a component's file, which nothing reads, and an op's table of `answers`."""
        if text := getattr(component.code, "text", ""):  # never the modules that it imports
            name = re.sub(r"[^\w-]", "", component.name)[:60]
            write_bytes(self.directory / f"code-{component.digest}-{name}.py", text.encode())
        if answers is not None:
            with open_atomic(_get_op_table_path(self.directory, component)) as file:
                np.savez_compressed(file, answers=answers)

    def write_curve(self, curve: list[EvalPoint]) -> None:
        """Write `curve` as CSV, unless it is empty."""
        if curve:
            text = io.StringIO()
            writer = csv.DictWriter(text, {k: 0 for p in curve for k in p}, lineterminator="\n")
            writer.writeheader()
            writer.writerows(curve)
            write_bytes(self.curve_path, text.getvalue().encode())

    def write_spec(self, spec: RunSpec, vocabulary: int = DEFAULT_VOCABULARY) -> None:
        """Record the run's settings and its model's vocabulary, at the start of each attempt."""
        for temporary_path in self.directory.glob(".*.draft"):  # left by a writer that was killed
            temporary_path.unlink()
        document = {"spec": spec.model_dump(mode="json"), "vocabulary": vocabulary}
        write_document(self.directory / "spec.json", document)

    def write_result(self, result: Result) -> None:
        """Write the result, which marks the run as ended, and delete its checkpoint."""
        write_document(self.directory / "result.json", result)
        self.checkpoint_path.unlink(missing_ok=True)


def parse_step_file(name: str) -> tuple[str, int] | None:
    """Return the kind and the step of a file such as `state-18.safetensors`, or None."""
    match = re.fullmatch(r"(weights|state)-(\d+)\.safetensors", name)
    return (match[1], int(match[2])) if match else None


@lru_cache(maxsize=4096)
def _parse_final_state(path: Path, text: bytes) -> RunState:
    return cast(RunState, parse_document(text, path)[1]["state"])


@lru_cache(maxsize=4096)
def _parse_stored_spec(path: Path, text: bytes) -> RunSpec:
    version, document = parse_document(text, path)
    settings = json.loads(json.dumps(document["spec"]))
    spec = RunSpec.parse(
        migration.migrate_spec(settings) if version == 1 else settings,
        str(path),
        ParseContext(stored=True),
    )
    if not (isinstance(spec.task, TaskSpec) and spec.task.own_ops):
        return spec
    ops = tuple(
        op.with_answers(partial(_read_op_table, path.parent, op)) for op in spec.task.own_ops
    )
    return spec.copy_unvalidated(task=spec.task.model_copy(update={"own_ops": ops}))


def _get_op_table_path(directory: Path, op: Component) -> Path:
    return directory / f"op-{op.identity}.npz"


def _read_op_table(directory: Path, op: Component) -> Floats:
    return _read_arrays(_get_op_table_path(directory, op), "answers")["answers"]


def _read_arrays(path: Path, *names: str) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: file[name] for name in (*names, *file)}
    except (ValueError, KeyError, EOFError, TypeError, BadZipFile) as error:
        raise create_corruption_error(path, error) from None


def _restore_non_finite(scores: Scores) -> Scores:
    """Replace the nulls that stand for infinity or NaN, which JSON lacks."""
    for key, value in scores.items():
        if isinstance(value, dict):
            _restore_non_finite(value)
        elif not (key in EEM_KEYS and "bayes_loss" in scores):
            scores[key] = _restore_null(key, value)
    return scores


def _restore_null(key: str, value: Any) -> Any:
    return (math.inf if key in ("kl", "loss") else math.nan) if value is None else value
