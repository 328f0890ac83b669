"""A manifest: the labels, arms and settings that one version of a scout gives to runs."""

from typing import Any

from pydantic import Field, field_serializer

from colorscout.config.base import Spec
from colorscout.config.evaluation import EvaluationOverrides
from colorscout.config.scout import ReportOptions, Screen

SHIPPED, PYTHON = "shipped", "python"  # the sources that are not a path


class Entry(Spec):
    """One run of a manifest."""

    id: str = Field(pattern=r"^\w+$")  # the name of its directory
    arm: str
    round: int
    seed: int
    steps: int
    settings: dict[str, Any] = Field(default_factory=dict)  # flat
    setup: str | None = None  # is the same for runs that differ only in their seeds
    rateless: str | None = None  # is the same for runs that differ only in their peak rate
    screen: Screen | None = None
    asked: bool = True  # whether any command has selected it yet

    @property
    def is_color_task(self) -> bool:
        return "task.use" not in self.settings


class Manifest(Spec, ReportOptions):  # type: ignore[misc]
    """A scout as it is stored."""

    name: str
    number: int = 1  # among the store's scouts of this name
    source: str  # the file's path from the store, or else SHIPPED or PYTHON
    is_trial: bool = False
    title: str = ""
    evaluations: dict[str, EvaluationOverrides] = Field(default_factory=dict)
    runs: dict[str, Entry]  # by label

    @field_serializer("evaluations")
    def _as_data(self, evaluations: dict[str, EvaluationOverrides]) -> dict[str, Any]:
        return {name: evaluation.to_data() for name, evaluation in evaluations.items()}

    @property
    def key(self) -> str:
        """Its name in the store's directories, and in job records."""
        return self.name if self.number == 1 else self.handle

    @property
    def handle(self) -> str:
        """A name that matches no other scout of the store."""
        return f"{self.name}~{self.number}"

    def has_common_runs(self, other: Manifest) -> bool:
        """Return whether the two manifests share a run id or a label."""
        ids = [{entry.id for entry in manifest.runs.values()} for manifest in (self, other)]
        return bool(ids[0] & ids[1] or self.runs.keys() & other.runs.keys())
