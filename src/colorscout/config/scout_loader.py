"""Reading a scout from TOML: defaults, arms, sweeps and overrides, expanded into runs."""

import hashlib
import itertools
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from colorscout.components.component import Component
from colorscout.config.base import Integer, ParseContext, Settings, Spec, flatten_table
from colorscout.config.color_task import TaskSpec
from colorscout.config.dopesheet_csv import load_dopesheet
from colorscout.config.evaluation import EvaluationOverrides, parse_task_overrides
from colorscout.config.fields import parse_hooks
from colorscout.config.recipe import DOPESHEET_KEYS
from colorscout.config.run import RunSpec
from colorscout.config.scout import ReportOptions, Scout, ScoutRun, Screen, flatten_settings
from colorscout.config.sequence_task import SequenceTaskSpec
from colorscout.errors import UserError, format_suggestion
from colorscout.files import locate_file, read_text
from colorscout.formatting import format_setting
from colorscout.plain_data import to_plain_data

MAX_RUNS, MAX_EVALUATIONS = 10_000, 1000
DEFAULT_USES = {"model": "ngpt", "task": "color"}
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")

type NestedSettings = dict[str, Any]  # nested
type Sweeps = dict[str, list[Any]]  # the values of each swept key


class _Report(Spec, ReportOptions):  # type: ignore[misc]
    """Validates the table."""


class _Arm(Spec):
    model_config = ConfigDict(extra="allow")  # any other key is a setting of its runs

    name: str | None = Field(default=None, min_length=1)
    round: Integer = Field(default=1, ge=0)
    sweep: dict[str, Any] = Field(default_factory=dict)


class _ScoutFile(Spec):
    title: str = ""
    defaults: dict[str, Any] = Field(default_factory=dict)
    report: _Report = _Report()
    evaluations: dict[str, dict[str, Any]] = Field(default_factory=dict)
    arms: tuple[_Arm, ...] = Field(default=(_Arm(),), min_length=1)


def load_scout(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Scout:
    """Return the bundled scout called `name`, or the TOML file at that path. No code is run.

    `overrides` take precedence over the file, and give the scout a derived name.
    """
    path = locate_file(name, "experiments")
    text = read_text(path)
    try:
        return _parse_scout(
            tomllib.loads(text), flatten_table(to_plain_data(dict(overrides or {}))), path
        )
    except (tomllib.TOMLDecodeError, UserError) as error:
        raise UserError(f"{path}: {error}") from None
    except RecursionError:
        raise UserError(f"{path}: its arrays or tables are nested too deeply") from None


def as_scout(scout: Scout | str | Path) -> Scout:
    """Return `scout` if it is one, and otherwise load it."""
    return scout if isinstance(scout, Scout) else load_scout(scout)


def parse_override(text: str) -> tuple[str, Any]:
    """Return the key and the value of `KEY=VALUE`.

    The value is TOML, a number, a list with commas, or else a bare string.
    """
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise UserError(f"{text!r} should read KEY=VALUE, as in steps=500 or model.width=128")
    return key, value if key in DOPESHEET_KEYS and value.lower().endswith(".csv") else _parse_value(
        value
    )


def _parse_value(text: str) -> Any:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text)
    if "," in text or (text.startswith("[") and text.endswith("]")):
        return [_parse_value(part.strip()) for part in text.strip("[]").split(",") if part.strip()]
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_scout(document: NestedSettings, overrides: Settings, path: Path) -> Scout:
    run_keys = {*RunSpec.model_fields, "seeds", "screen"}
    if misplaced := [key for key in document if key in run_keys]:
        raise UserError(f"{misplaced[0]!r} belongs under [defaults] or in an arm")
    file = _ScoutFile.parse(document, "")
    sweeps = [_collect_sweeps(file.defaults, arm, overrides) for arm in file.arms]
    if (total := sum(math.prod(map(len, sweep.values())) for sweep in sweeps)) > MAX_RUNS:
        raise UserError(f"{total:,} runs is past the limit of {MAX_RUNS:,} a scout")

    # Round by round, so that trunks and donors are known; the scout keeps the file's order.
    runs_by_arm, earlier_runs = dict[int, list[ScoutRun]](), dict[str, RunSpec]()
    for number in sorted({arm.round for arm in file.arms}):
        new = {
            arm_index: _expand_arm(
                arm_index, file, sweeps[arm_index], overrides, path, earlier_runs
            )
            for arm_index, arm in enumerate(file.arms)
            if arm.round == number
        }
        earlier_runs |= {run.label: run.spec for runs in new.values() for run in runs}
        runs_by_arm |= new
    return Scout(
        _derive_scout_name(path.stem, overrides),
        tuple(run for arm_index in sorted(runs_by_arm) for run in runs_by_arm[arm_index]),
        file.title,
        evaluations=dict(_expand_evaluations(file.evaluations, path.parent)),
        path=path.resolve(),
        is_trial=bool(overrides),
        **dict(file.report),
    )


def _collect_sweeps(defaults: NestedSettings, arm: _Arm, overrides: Settings) -> Sweeps:
    """Return an arm's swept keys, with its seeds last. Each layer overrides those before it."""
    sweeps: Sweeps = {}
    for layer, swept in (defaults, 0), (arm.model_extra or {}, 0), (arm.sweep, 1), (overrides, 0):
        settings = flatten_table(layer)
        if "seed" in settings and "seeds" in settings:
            raise UserError("seed and seeds are both set in one table; keep one")
        for key, value in settings.items():
            if swept or key == "seeds":
                sweeps["seed" if key == "seeds" else key] = _require_list(key, value)
            else:
                sweeps.pop(key, None)
    return dict(sorted(sweeps.items(), key=lambda choice: choice[0] == "seed"))


def _require_list(key: str, values: Any) -> list[Any]:
    if not (isinstance(values, list) and values):
        raise UserError(f"{key} should be a list of values to run, not {values!r}")
    return values


def _iter_combinations(sweeps: Sweeps) -> Iterator[Settings]:
    for values in itertools.product(*sweeps.values()):
        yield dict(zip(sweeps, values, strict=True))


def _expand_arm(
    index: int,
    file: _ScoutFile,
    sweeps: Sweeps,
    overrides: Settings,
    path: Path,
    earlier_runs: dict[str, RunSpec],
) -> list[ScoutRun]:
    """Return an arm's runs.

    If one swept value disables a default, all its runs lack that default.
    """
    runs = list(_iter_arm_runs(index, file, sweeps, overrides, path, earlier_runs))
    color_runs = [run for run in runs if isinstance(run.spec.task, TaskSpec)]
    disabled = {
        key: False
        for key in ("bare_until", "op_weights")
        if not sweeps.keys() & {key, "recipe"}
        and len({getattr(run.spec, key) is None for run in color_runs}) > 1
    }
    return (
        list(_iter_arm_runs(index, file, sweeps, overrides | disabled, path, earlier_runs))
        if disabled
        else runs
    )


def _iter_arm_runs(
    arm_index: int,
    file: _ScoutFile,
    sweeps: Sweeps,
    overrides: Settings,
    path: Path,
    earlier_runs: dict[str, RunSpec],  # the runs of earlier rounds, by label
) -> Iterator[ScoutRun]:
    arm, context = file.arms[arm_index], ParseContext(path.parent)
    name = arm.name or path.stem
    location = f"arm {name!r}"
    resolved_overrides = {key: _resolve_override_path(value) for key, value in overrides.items()}
    init = overrides.get("init")
    if isinstance(init, str | Path):
        resolved_overrides["init"] = Path(init).expanduser().absolute()
    for combination in _iter_combinations(sweeps):
        arm_settings = flatten_table(arm.model_extra or {}) | combination
        settings = _merge_tables(
            _merge_tables(
                _unflatten_settings(flatten_table(file.defaults)), _unflatten_settings(arm_settings)
            ),
            _unflatten_settings(resolved_overrides),
        )
        settings.pop("seeds", None)
        settings |= {"seed": combination["seed"]} if "seed" in combination else {}
        screen, sheets = settings.pop("screen", False), {}
        for key in DOPESHEET_KEYS:
            sheet = settings.get(key)
            if isinstance(sheet, str):
                settings[key] = load_dopesheet(sheet, Path() if key in overrides else path.parent)
                sheets[key] = Path(sheet).stem
        start = settings.get("start")
        if isinstance(start, str):
            start = settings["start"] = {"run": start}
        template_values = {
            k: v for k, v in flatten_table(settings).items() if k.startswith(("losses.", "hooks."))
        }
        template_values = {
            k: v for k, v in template_values.items() if not k.endswith(".use")
        } | sheets
        for table, key, setting in (settings, "donor", "donor"), (start, "run", "start.run"):
            if isinstance(table, dict) and table.get(key, False) is not False:
                unlinked = {"donor": False, "donor_untrained": False, "start": False}
                standalone_spec = RunSpec.parse(settings | unlinked, location, context)
                label = template_values[setting] = _format_run_name(
                    str(table[key]), standalone_spec, template_values, location
                )
                if label not in earlier_runs:
                    hint = format_suggestion(label, earlier_runs)
                    raise UserError(
                        f"{location}: no run of an earlier round is named {label!r}; {hint}"
                    )
                table[key] = earlier_runs[label]
        if isinstance(start, dict) and "at" in start:
            template_values["start.at"] = start["at"]
        spec = RunSpec.parse(settings, location, context)
        screen = _parse_screen(screen, str(arm_index), location)
        yield ScoutRun(
            _format_run_name(name, spec, template_values, location), spec, arm.round, screen, sheets
        )


def _parse_screen(table: Any, group: str, location: str) -> Screen | None:
    if table is False:
        return None
    if isinstance(table, dict):
        at = table.get("at", [])
        table = table | {"group": group, "at": at if isinstance(at, list) else [at]}
    return Screen.parse(table, f"{location}: screen")


def _expand_evaluations(
    tables: dict[str, NestedSettings], directory: Path
) -> Iterator[tuple[str, EvaluationOverrides]]:
    """Yield each name and evaluation. A swept value replaces `{key}`, or ends the name."""
    names: set[str] = set()
    for template, table in tables.items():
        location = f"evaluation {template!r}"
        sweep = table.get("sweep", {})
        if not isinstance(sweep, dict):
            raise UserError(
                f"{location}: sweep should be a table, as in sweep.task.examples = [2, 3]"
            )
        fixed = flatten_table({key: value for key, value in table.items() if key != "sweep"})
        for combination in _iter_combinations(
            {k: _require_list(k, v) for k, v in flatten_table(sweep).items()}
        ):
            full_template = template + "".join(
                f"-{{{k}}}" for k in combination if f"{{{k}}}" not in template
            )
            name = _fill_template(full_template, fixed | combination, location)
            if name in names:
                raise UserError(f"two evaluations are called {name!r}")
            names.add(name)
            if len(names) > MAX_EVALUATIONS:
                raise UserError(f"a scout holds at most {MAX_EVALUATIONS:,} evaluations")
            yield (
                name,
                EvaluationOverrides.parse(
                    _unflatten_settings(fixed | combination), location, ParseContext(directory)
                ),
            )


def apply_evaluation_overrides(
    overrides: Mapping[str, Any], base: EvaluationOverrides | None = None
) -> EvaluationOverrides:
    """Return `base` with flat `overrides`, such as `task.examples`, applied."""
    changes = _unflatten_settings({k.removeprefix("evaluation."): v for k, v in overrides.items()})
    # `base` may come from a store, so only the overrides' own values may name code.
    if "task" in changes:
        changes["task"] = parse_task_overrides(changes["task"], Path())
    settings = _merge_tables(base.to_data() if base else {}, changes)
    edit = changes.get("edit")
    if isinstance(edit, str) or (isinstance(edit, dict) and "use" in edit):
        settings["edit"] = Component.parse(settings["edit"], "edit", Path())
    if isinstance(changes.get("hooks"), dict):
        named = flatten_table(changes)
        hooks = {k: v for k, v in settings["hooks"].items() if f"hooks.{k}.use" in named}
        settings["hooks"] |= parse_hooks(hooks, Path())
    return EvaluationOverrides.parse(settings, "the evaluation")


def _format_run_name(template: str, spec: RunSpec, template_values: Settings, location: str) -> str:
    if not PLACEHOLDER.search(template):
        return template
    values = flatten_settings(spec, {})
    values |= {k: v for k, v in flatten_table(spec.model_dump()).items() if values.get(k) is None}
    values |= {f"{part}_seed": seed for part, seed in spec.seeds._asdict().items()}
    names = {f"losses.{name}.use": loss.name for name, loss in spec.losses.items()}
    names |= {f"hooks.{name}.use": hook.name for name, hook in spec.hooks.items()}
    names |= dict.fromkeys(["optimizer", "optimizer.use"], spec.optimizer_component.name)
    names |= dict.fromkeys(["model", "model.use"], getattr(spec.model, "name", "ngpt"))
    task_name = spec.task.component.name if isinstance(spec.task, SequenceTaskSpec) else "color"
    names |= dict.fromkeys(["task", "task.use"], task_name)
    names["init"] = Path(spec.init.name).stem if spec.init else "none"
    return _fill_template(template, values | names | template_values, location)


def _fill_template(template: str, values: Settings, location: str) -> str:
    def replace_placeholder(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise UserError(
                f"{location}: {match[0]} names no setting; {format_suggestion(match[1], values)}"
            )
        return format_setting(values[match[1]])

    return PLACEHOLDER.sub(replace_placeholder, template)


def _derive_scout_name(name: str, overrides: Settings) -> str:
    """Return a name such as `quick+steps=500`, or one with a hash if that is no file name."""
    suffix = "".join(f"+{key}={format_setting(value)}" for key, value in sorted(overrides.items()))
    if not re.fullmatch(r"[\w.,+=-]{0,100}", suffix):
        suffix = "+set=" + hashlib.sha256(suffix.encode()).hexdigest()[:8]
    return name + suffix


def _resolve_override_path(value: Any) -> Any:
    """Make a component's path absolute, if it exists relative to the working directory."""
    if isinstance(value, str) and ".py:" in value and Path(value.rpartition(":")[0]).is_file():
        return str(Path(value).absolute())
    return value


def _unflatten_settings(settings: Settings) -> NestedSettings:
    nested: NestedSettings = {}
    for dotted, value in sorted(settings.items()):
        for key in reversed(dotted.split(".")):
            value = {key: value}
        nested = _merge_tables(nested, value, is_layer=False)
    return nested


def _merge_tables(
    base: NestedSettings, overrides: NestedSettings, is_layer: bool = True
) -> NestedSettings:
    """Merge key by key. In a layer, a new `use` drops the options of the component it replaces."""
    merged = dict(base)
    for key, value in overrides.items():
        old = merged.get(key)
        if isinstance(value, dict):
            if isinstance(old, str) and key in ("optimizer", "model", "edit", "task"):
                old = {"use": old}
            elif old is not None and not isinstance(old, dict) and not is_layer:
                raise UserError(f"{key} is {old!r}, so {key}.{next(iter(value), '')} cannot be set")
            old = old if isinstance(old, dict) else {}
            old_use = old.get("use", DEFAULT_USES.get(key, value.get("use")))
            is_replaced = is_layer and value.get("use", old_use) != old_use
            value = _merge_tables({} if is_replaced else old, value, is_layer)
        merged[key] = value
    return merged
