"""The state that training starts from: new, resumed, transplanted, branched or recomputed."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from colorscout.components.callables import load_callable
from colorscout.components.component import Component
from colorscout.components.errors import ComponentError, wrap_component_errors
from colorscout.components.isolation import isolate_components, seed_generators
from colorscout.components.loader import ComponentLoader
from colorscout.config.initial_weights import InitialWeights
from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.files import create_lock
from colorscout.launch.attempts import Notify, read_attempts, restore_runtime
from colorscout.model.runtime import Runtime
from colorscout.model.weights import Weights, get_weights, load_weights
from colorscout.store.store import Store
from colorscout.store.tensors import read_state, read_weights, write_state, write_weights
from colorscout.tasks.api import build_run_model
from colorscout.training.loop import create_backend, train_until
from colorscout.training.trainer import State

EMBEDDING = "embedding.weight"


class Checkpoint(NamedTuple):
    state: State
    unlogged_losses: Tensor | None  # since the last evaluation step
    progress: dict[str, Any]  # a `Progress`, with the `curve` so far


def load_or_init_checkpoint(
    spec: RunSpec, store: Store, runtime: Runtime, notify: Notify
) -> tuple[Checkpoint, Runtime]:
    """Return the run's stored checkpoint or its initial one, and the runtime to continue with."""
    run = store.resolve_run(spec)
    if run.checkpoint_path.exists() and not spec.restart_reason:
        checkpoint = Checkpoint(*read_state(run.checkpoint_path))
        for point in checkpoint.progress["curve"]:  # before format 3, only the spec recorded this
            point.setdefault("curve_contexts", run.read_spec().evaluation.curve_context_count)
        return checkpoint, restore_runtime(checkpoint.progress["sittings"][-1], runtime, notify)
    with runtime.apply_torch_settings():
        state = get_initial_state(spec, store, runtime, notify)
    # A branch that changes nothing should end with exactly its trunk's weights.
    ignored = dict.fromkeys(["start", "donor", "donor_untrained", "body_seed", "embedding_seed"])
    if spec.start and spec.compute_hash(**ignored) == spec.start.run.compute_hash(**ignored):
        runtime = restore_runtime(
            read_attempts(store.resolve_run(spec.start.run))[-1], runtime, notify
        )
    return Checkpoint(state, None, {"curve": [], "seconds": 0.0, "sittings": []}), runtime


def get_initial_state(spec: RunSpec, store: Store, runtime: Runtime, notify: Notify) -> State:
    """Return its first state: a trunk's, a file's, or new, with any donor's embedding."""
    if spec.start:
        state = _load_trunk_state(spec.start.run, spec.start.at, store, runtime, notify)
        state = state._replace(weights=_drop_newline_mask(state.weights))
        if not spec.start.transform:
            return state
        with isolate_components(spec.components, spec.binding):
            weights = transform_weights(spec, spec.start.transform, state.weights)
        return state._replace(weights=weights, averaged_weights=None)
    with isolate_components(spec.components, spec.binding):
        model = build_run_model(spec)
        if spec.init:
            _load_initial_weights(model, spec.init)
        weights = get_weights(model)
    if spec.donor:
        rows = _load_donor_embedding(spec.donor, spec.donor_untrained, store, runtime, notify)
        weights |= {table: rows.clone() for table in (EMBEDDING, "readout.weight")}
    return State(0, weights)


def transform_weights(spec: RunSpec, component: Component, weights: Weights) -> Weights:
    """Return what the transform `component` makes of `weights`, in a model of `spec`."""
    model = build_run_model(spec)
    load_weights(model, weights)
    loader, seed = ComponentLoader(), spec.seeds.data
    function, options = load_callable("transform", component, {}, loader, seed)
    with wrap_component_errors(component), seed_generators(seed), torch.no_grad():
        result = function(model, **options)
    if result is not None and result is not model:
        problem = f"gave a {type(result).__name__}; it should change the model in place"
        raise ComponentError.create(component, problem)
    return get_weights(model)


def recompute_checkpoints(
    spec: RunSpec,
    store: Store,
    runtime: Runtime,
    notify: Notify,
    weights: Collection[int] = (),
    states: Collection[int] = (),
) -> None:
    """Retrain a run to write its `weights` and `states` at steps that it passed without saving."""
    run = store.resolve_run(spec)
    for stop in weights:
        if spec.start and stop < spec.start.at:
            trunk_weights = _get_weights_at(spec.start.run, stop, store, runtime, notify)
            write_weights(run.get_weights_path(stop), trunk_weights)
    if not (stops := sorted(stop for stop in {*weights, *states} if stop >= spec.first_step)):
        return
    runtime = restore_runtime(read_attempts(run)[-1], runtime, lambda message: None)
    logged = {point["step"]: point["train_loss"] for point in run.curve()}
    state, backend = None, None
    with runtime.apply_torch_settings(), ExitStack() as isolation:
        for stop in stops:
            nearest = max(
                (saved_step for saved_step in run.list_saved_steps("state") if saved_step <= stop),
                default=None,
            )
            if nearest is not None and (not state or state.step < nearest):
                state = read_state(run.get_state_path(nearest))[0]
            state = state or get_initial_state(spec, store, runtime, notify)
            if state.step < stop:
                if not backend:
                    notify(
                        f"training {run.id} again up to step {stops[-1]:,}, which it did not save"
                    )
                    recorder = isolation.enter_context(
                        isolate_components(spec.components, spec.binding)
                    )
                    backend, first_recomputed = create_backend(spec, runtime), state.step
                state, _ = train_until(backend, state, stop)
                recorder.check_unchanged()
            if stop in states:
                write_state(run.get_state_path(stop), state)
            if stop in weights:
                path = run.get_weights_path(stop if stop < spec.steps else None)
                write_weights(path, state.scored_weights)
                if stop == spec.steps and spec.evaluation.snapshots:
                    write_weights(run.get_weights_path(stop), state.scored_weights)
    if not backend:
        return
    points = [p for p in sorted({spec.first_step, *logged}) if first_recomputed <= p <= stops[-1]]
    if len(points) > 1:
        recomputed_loss = float(backend.trainer.losses[0, int(points[0]) : int(points[1])].mean())
        if abs(recomputed_loss - logged[points[1]]) > 1e-5:
            notify(
                f"{run.id} did not repeat bit for bit, as its hardware or libraries have changed"
            )


def _drop_newline_mask(weights: Weights) -> Weights:
    """The run's own setting decides that, whatever weights it starts from."""
    return {key: value for key, value in weights.items() if key != "newline_mask"}


def _load_initial_weights(model: nn.Module, init: InitialWeights) -> None:
    if init.data is None:
        raise UserError(f"a store does not hold {init.name}; name the scout's file, which reads it")
    try:
        load_weights(model, _drop_newline_mask(safetensors.torch.load(init.data)))
    except UserError as error:
        raise UserError(
            f"init: {init.name} does not fit the run's model or task: {error}"
        ) from None


def _load_trunk_state(
    trunk: RunSpec, at: int, store: Store, runtime: Runtime, notify: Notify
) -> State:
    run = store.resolve_run(trunk)
    if not run.get_state_path(at).exists():
        if run.state == "new" or run.step < at:
            cause = (
                run.read_result()["error"]
                if run.state == "failed"
                else f"has only reached step {run.step:,}"
            )
            raise UserError(f"start.at={at}: the trunk run {run.id} {cause}")
        with create_lock(run.directory / ".retrace.lock"):  # another branch may be recomputing it
            if not run.get_state_path(at).exists():
                recompute_checkpoints(trunk, store, runtime, notify, states=[at])
    return read_state(run.get_state_path(at))[0]


def _load_donor_embedding(
    donor: RunSpec, is_untrained: bool, store: Store, runtime: Runtime, notify: Notify
) -> Tensor:
    if is_untrained:
        return get_initial_state(donor, store, runtime, notify).weights[EMBEDDING]
    run = store.resolve_run(donor)
    try:
        run.require_done()
    except UserError as error:
        raise UserError(f"cannot load the donor's embedding: {error}") from None
    return _get_weights_at(donor, donor.steps, store, runtime, notify)[EMBEDDING]


def _get_weights_at(
    spec: RunSpec, step: int, store: Store, runtime: Runtime, notify: Notify
) -> Weights:
    path = store.resolve_run(spec).get_weights_path(step if step < spec.steps else None)
    if not path.exists():
        recompute_checkpoints(spec, store, runtime, notify, weights=[step])
    return read_weights(path)
