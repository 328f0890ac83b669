"""Loading a model from a store or from a file, with its hooks, and exporting one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from colorscout.components.component import DIGEST_KEY, Component, filter_custom
from colorscout.components.errors import wrap_component_errors
from colorscout.components.isolation import isolate_components
from colorscout.components.loader import ComponentLoader
from colorscout.config.base import resolve_step
from colorscout.config.fields import parse_hooks
from colorscout.config.model import DEFAULT_VOCABULARY, ModelSpec, Seeds
from colorscout.config.run import RunSpec
from colorscout.config.scout import flatten_settings
from colorscout.errors import UserError, format_suggestion
from colorscout.model.hook_components import Rates, get_hook_rates, load_hooks
from colorscout.model.hooks import attach_hooks
from colorscout.model.interface import build_model
from colorscout.model.runtime import Runtime
from colorscout.model.weights import Weights, load_weights
from colorscout.store.model_files import SOURCE_ATTRIBUTE, SUFFIX, read_model_file, write_model_file
from colorscout.store.run import StoredRun
from colorscout.store.store import DEFAULT_STORE, Store
from colorscout.store.tensors import read_weights
from colorscout.tasks.api import load_task


def load_model(
    run: str | Path | StoredRun,
    store: str | Path = DEFAULT_STORE,
    step: int | None = None,
    *,
    model: Any = None,
    hooks: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Return a finished run's model, its snapshot at `step`, or the model in a `.safetensors` file.

    It is on the CPU and in eval mode. No code is run from a store or a file. Give the class of a
    model of your own, or its `file.py:name`, as `model`; and in `hooks`, give the function of each
    of its hooks by name, or False to omit it. For a run, the name `scout.toml/LABEL` gives both.
    """
    if isinstance(run, Path) or (isinstance(run, str) and run.endswith(SUFFIX)):
        if step is not None:
            raise UserError(f"step={step} needs a run; {run} holds the weights of one step")
        return _load_model_file(Path(run).expanduser(), model, hooks or {})
    stored = Store(store).find(run) if isinstance(run, str) else run
    if step is None or not stored.has_spec:
        stored.require_done()
    spec = stored.get_runnable_spec()
    step = _resolve_snapshot_step(step, spec.steps)
    weights = read_weights(_find_weights(stored, step))
    step = spec.steps if step is None else step
    while spec.start and step < spec.start.at:  # such a snapshot is the trunk's model
        spec = spec.start.run
        hooks = {name: use for name, use in (hooks or {}).items() if name in spec.hooks}
    if model is not None:
        settings = spec.model.settings if isinstance(spec.model, Component) else dict(spec.model)
        component = Component.parse(settings | {"use": model}, "model", Path())
        spec = spec.copy_unvalidated(model=component, binding=None)
    # The recorded vocabulary spares running the code of a user's task.
    spec = _replace_hooks(spec, hooks or {})
    return _build_with_weights(spec, stored.read_vocabulary(), weights, get_hook_rates(spec, step))


def export_model(run: str, path: Path, store: str | Path, step: int | None = None) -> None:
    """Write the model of `run`, or its snapshot at `step`, to the file `path`."""
    stored = Store(store).find(run)
    model = load_model(stored, step=step)
    spec = stored.read_spec()
    step = spec.steps if step is None else step
    write_model_file(
        model, path, {"id": stored.id, "step": step, "settings": flatten_settings(spec, {})}
    )


def build_hooked_model(spec: RunSpec, step: int) -> nn.Module:
    """Return a new model of `spec`, whose hooks have the arguments that they had at `step`."""
    task, loader = load_task(spec.task), ComponentLoader()
    model = build_model(spec, task.vocabulary, task.prompt_length, loader)
    _attach_run_hooks(model, spec, get_hook_rates(spec, step), loader)
    return model


def _attach_run_hooks(
    model: nn.Module, spec: RunSpec, rates: Rates, loader: ComponentLoader
) -> None:
    attach_hooks(model, load_hooks(spec.hooks, loader, rates, spec.initial_seeds.body).values())
    loader.attach_to(model)


def _build_with_weights(
    spec: RunSpec, vocabulary: int, weights: Weights, rates: Rates
) -> nn.Module:
    has_code = isinstance(spec.model, Component) or filter_custom(spec.hooks.values())
    components = spec.components if has_code else []
    with (
        Runtime().apply_torch_settings(training=False),
        isolate_components(components, spec.binding),
    ):
        loader = ComponentLoader()
        model = build_model(spec, vocabulary, None, loader)
        _attach_run_hooks(model, spec, rates, loader)
        with wrap_component_errors(*components):
            load_weights(model, weights)
    source: dict[str, Any] = {
        "vocabulary": vocabulary,
        "seeds": spec.initial_seeds,
        "logit_scale": spec.logit_scale,
    }
    if isinstance(spec.model, Component):
        source["model"] = spec.model.to_data()
    setattr(model, SOURCE_ATTRIBUTE, source)
    return model.eval()


def _replace_hooks(spec: RunSpec, functions: Mapping[str, Any]) -> RunSpec:
    """Return `spec` with the code of its hooks from `functions`, and without those set to False."""
    if unknown := functions.keys() - spec.hooks.keys():
        raise UserError(
            f"the model has no hook {min(unknown)!r}; {format_suggestion(min(unknown), spec.hooks)}"
        )
    tables = {
        name: use and spec.hooks[name].settings | {"use": use} for name, use in functions.items()
    }
    hooks = {
        name: hook for name, hook in (spec.hooks | parse_hooks(tables, Path())).items() if hook
    }
    for name, hook in hooks.items():
        if not hook.get_code():
            raise UserError(
                f"the hook {name} ({hook.use}) is part of this model, and reading a store or a "
                "file never runs code. If you trust that code, name a run as scout.toml/LABEL, or "
                f"give load_model hooks={{{name!r}: FUNCTION}}; hooks={{{name!r}: False}} omits it"
            )
    binding = None if any(functions.values()) else spec.binding
    return spec.copy_unvalidated(hooks=hooks, binding=binding)


def _load_model_file(path: Path, model: Any, functions: Mapping[str, Any]) -> nn.Module:
    weights, description = read_model_file(path)
    settings, hooks = dict(description["model"]), parse_hooks(description["hooks"], None)
    name, _ = settings.pop("use", None), settings.pop(DIGEST_KEY, None)
    if model is None and name is not None:
        raise UserError(
            f"{path} holds a {name}, and reading a file never runs code; give load_model its "
            "class, or an instance, as `model`"
        )
    seeds = {f"{part}_seed": seed for part, seed in Seeds(*description["seeds"])._asdict().items()}
    spec = RunSpec(**seeds, logit_scale=description["logit_scale"]).copy_unvalidated(hooks=hooks)
    spec = _replace_hooks(spec, functions)
    rates = {
        key: torch.tensor(value, dtype=torch.float32)
        for key, value in description["hook_arguments"].items()
    }
    if isinstance(model, nn.Module):
        load_weights(model, weights)
        _attach_run_hooks(model, spec, rates, ComponentLoader())
        return model.eval()
    architecture: ModelSpec | Component
    if model is None:
        architecture = ModelSpec.parse(settings, str(path))
    else:
        architecture = Component.parse(settings | {"use": model}, "model", Path())
    vocabulary = description["vocabulary"] or DEFAULT_VOCABULARY
    return _build_with_weights(
        spec.copy_unvalidated(model=architecture), vocabulary, weights, rates
    )


def _resolve_snapshot_step(step: float | None, last_step: int) -> int | None:
    if step is None:
        return None
    return resolve_step(int(step) if step == int(step) else float(step), last_step)


def _find_weights(run: StoredRun, step: int | None) -> Path:
    path = run.get_weights_path(step)
    if step == run.read_spec().steps and not path.exists():
        path = run.get_weights_path()
    if not path.exists():
        steps = ", ".join(map(str, run.list_saved_steps("weights")))
        hint = f"its snapshots are at {steps}" if steps else "evaluation.snapshots keeps them"
        raise UserError(
            f"run {run.id} was stored without {path.name}" + f"; {hint}" * (step is not None)
        )
    return path
