"""Migrations from store formats 1 and 2. `format_2_components` has the rest of the latter.

A file is migrated as it is read, and is never rewritten for that alone. So an old store may be
read-only, and an old job may still arrive from Modal.
"""

import re
from collections.abc import Callable
from typing import Any

from colorscout.config.run import RunSpec
from colorscout.config.scout import flatten_settings

UNKNOWN_SOURCE = "unknown"  # of a manifest that does not say which file it came from
OPTIMIZER_STATE = ("mean.", "square.", "slow.")


def migrate_spec(settings: dict[str, Any]) -> dict[str, Any]:
    """Return format 1 `settings` with `bare_until` off, which is now on by default."""
    return {"bare_until": None} | settings


def compute_legacy_id(spec: RunSpec) -> str:
    """Return the format 1 id, which covered `evaluation`. Runs keep those directory names."""
    donor = spec.donor and compute_legacy_id(spec.donor)
    return spec.compute_hash(evaluation=spec.evaluation.model_dump(), donor=donor)


def migrate_tensor_name(name: str) -> str:
    """Return the current name of a tensor in a format 1 checkpoint, which had no prefixes."""
    if name == "count":
        return "step"
    return f"optimizer/{name}" if name.startswith(OPTIMIZER_STATE) else f"weights/{name}"


def rename_weights[Value](tensors: dict[str, Value]) -> dict[str, Value]:
    """Expand the short names, such as `blocks.0.query`, that the nGPT had before format 3."""
    if not any(re.fullmatch(r"(weights/)?blocks\.0\.query", name) for name in tensors):
        return tensors  # a user's model

    def rename_tensor(name: str) -> str:
        name = re.sub(r"\.(query|key|value|out|s_qk)\b", r".attn.\1", name)
        name = re.sub(r"\.(up|down|s_u)$", r".mlp.\1", name)
        return re.sub(r"\b(query|key|value|out|up|down|embedding|readout)$", r"\1.weight", name)

    return {rename_tensor(name): tensor for name, tensor in tensors.items()}


def get_step_key(names: list[str]) -> str:
    """Return which of a checkpoint's tensor `names` holds its step."""
    return "count" if "count" in names else "step"


def migrate_manifest(record: Any, read_spec: Callable[[str], RunSpec | None]) -> dict[str, Any]:
    """Convert a format 1 `record`, which had no settings, and listed unselected runs apart."""
    entries = record["runs"] | record.get("left_out", {})
    labels = {entry["id"]: label for label, entry in entries.items()}
    specs = {label: read_spec(entry["id"]) for label, entry in entries.items()}
    labels |= {spec.id: label for label, spec in specs.items() if spec}
    runs = {}
    for label, entry in entries.items():
        runs[label] = dict(entry, asked=label in record["runs"])
        if stored := specs[label]:
            runs[label]["settings"] = flatten_settings(
                stored.copy_unvalidated(seed=entry["seed"], **_get_seed_settings(stored)), labels
            )
            runs[label]["setup"] = stored.copy_without_seeds().id
    name = record["name"]
    return {
        **{key: record[key] for key in ("name", "title", "pool", "compare") if key in record},
        "source": UNKNOWN_SOURCE,
        "is_trial": "=" in name.partition("+")[2],
        "runs": runs,
    }


def _get_seed_settings(spec: RunSpec) -> dict[str, int]:
    return {f"{part}_seed": seed for part, seed in spec.seeds._asdict().items()}
