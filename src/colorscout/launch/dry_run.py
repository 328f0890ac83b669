"""The dry run: a few steps with a user's components, to observe them before any long work.

It records what they read, and checks that two runs agree, that a resumed run agrees with an
unbroken one, and that the model is causal and can be stored.
"""

from dataclasses import replace
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn

from colorscout.components.binding import Behavior, Binding, OptimizerCall
from colorscout.components.component import Component, filter_custom
from colorscout.components.errors import ComponentError, wrap_component_errors
from colorscout.components.isolation import isolate_components, seed_generators
from colorscout.components.loader import ComponentLoader
from colorscout.components.state import StateDescription, describe_state
from colorscout.config.checks import check_memory
from colorscout.config.run import RunSpec
from colorscout.config.sequence_task import SequenceTaskSpec, check_answer_size
from colorscout.errors import UserError
from colorscout.evaluation.loading import build_hooked_model
from colorscout.launch.initial_state import transform_weights
from colorscout.model.checks import find_causality_violation, find_reload_mismatch
from colorscout.model.hooks import Hook, use_hooks
from colorscout.model.interface import find_hidden_matrices
from colorscout.model.runtime import Runtime
from colorscout.model.weights import compute_checksum, get_weights
from colorscout.scoring.predictors import predict
from colorscout.store.binding import DryRunResult
from colorscout.tasks.api import build_run_model, held_out, load_task
from colorscout.tasks.interface import Batch
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.loop import create_backend
from colorscout.training.objective import FLAGS_PREFIX
from colorscout.training.optimizers import StackedOptimizer
from colorscout.training.torch_optimizer import TorchOptimizer
from colorscout.training.trainer import State, Trainer

STEPS_BEFORE_RESUME = 2  # and one more follows
ROW_CHECK_COUNT = 5  # steps, spread over the schedule
ROW_CHECK_TOLERANCE = 1e-5  # of the gradient's norm


class Observation(NamedTuple):
    """One copy of the components, between two steps."""

    state: State
    # By "model", "optimizer", "losses.NAME" or "hooks.NAME".
    descriptions: dict[str, StateDescription]
    tensors: dict[str, Tensor]  # the parameters, the buffers and the last step's losses
    import_count: int


def perform_dry_run(spec: RunSpec, is_format_2: bool = False) -> DryRunResult:
    """Check the components of `spec`, and return what was observed, or the error.

    With `is_format_2`, also check whether that format's release trained it correctly.
    """
    result = DryRunResult({})
    try:
        with Runtime().apply_torch_settings(), isolate_components(spec.components) as recorder:
            recorder.record_named_files()
            task = load_task(spec.task)
            if isinstance(spec.task, SequenceTaskSpec):  # its size is known only once it is loaded
                check_memory(spec, task.prompt_length, task.vocabulary)
                check_answer_size(spec.evaluation.contexts, task.prompt_length, task.class_count)
            task.check_definition()
            if any(component.kind != "op" for component in spec.components):
                with wrap_component_errors(*spec.components):
                    result = _check_training(spec, is_format_2)
            recorder.mark_modified_files_as_outputs()
    except UserError as error:
        return DryRunResult({}, error=str(error))
    if reason := Binding("", recorder.inputs, result.behavior).restart_reason:
        notice = f"it has no checkpoints, and restarts from its first step if interrupted: {reason}"
        result = result._replace(notices=(*result.notices, notice))
    return result._replace(inputs=recorder.inputs)


def _check_training(spec: RunSpec, is_format_2: bool) -> DryRunResult:
    backend, before, after = _find_optimizer_call(spec)
    trainer, spec = backend.trainer, backend.trainer.spec
    *_, repeated = _train_copy(spec)
    if compute_checksum(repeated.tensors) != compute_checksum(after.tensors):
        raise ComponentError(
            f"two runs with seed {spec.seed} differ within {after.state.step} steps, so "
            f"{' or '.join(c.describe() for c in spec.components)} is not deterministic; use the "
            "global generators of torch, NumPy or random, which are seeded, or seed your own"
        )
    unsaved_state, unsaved_names = _find_unsaved_state(trainer, before, after, repeated)
    needs_python = backend.is_host_generator_used or after.import_count > before.import_count
    eager_components = tuple(
        name
        for name, description in after.descriptions.items()
        if name != "optimizer"
        and (
            needs_python
            or name in unsaved_names
            or description.find_differences(before.descriptions[name], include_tensors=False)
        )
    )
    behavior = replace(
        spec.behavior, unsaved_state=unsaved_state, eager_components=eager_components
    )
    fault = _find_format_2_fault(backend, after, behavior) if is_format_2 else None
    if spec.model_components:
        _check_model(trainer)
    if filter_custom(spec.hooks.values()):
        can_split = trainer.objective.options.is_tuned
        needs_whole_batch = bool(eager_components) or (can_split and _find_row_dependence(spec))
        behavior = replace(behavior, needs_whole_batch=needs_whole_batch)
    if spec.start and spec.start.transform:
        transform_weights(spec, spec.start.transform, get_weights(build_run_model(spec)))
    return DryRunResult({}, behavior, None, _list_notices(trainer, after), fault)


def _find_optimizer_call(spec: RunSpec) -> tuple[EagerBackend, Observation, Observation]:
    """Train a copy with the first calling convention that the optimizer accepts."""
    calls = get_args(OptimizerCall.__value__) if spec.optimizer_component.digest else ("step",)
    errors = []
    for call in calls:
        try:
            return _train_copy(spec.copy_unvalidated(binding=Binding("", behavior=Behavior(call))))
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _train_copy(spec: RunSpec) -> tuple[EagerBackend, Observation, Observation]:
    """Return a new copy, with observations from before and after its last step."""
    backend = create_backend(spec, Runtime())
    for _ in range(STEPS_BEFORE_RESUME):
        backend.step()
    before = _observe_step(backend.trainer)
    backend.step()
    return backend, before, _observe_step(backend.trainer)


def _observe_step(trainer: Trainer) -> Observation:
    roots = {
        f"losses.{term.name}": term.function
        for term in trainer.objective.auxiliary_losses
        if term.component.digest
    }
    roots |= {
        f"hooks.{k}": h.function for k, h in trainer.objective.hooks.items() if not h.is_built_in
    }
    if isinstance(trainer.spec.model, Component):
        roots["model"] = trainer.model
    if isinstance(trainer.optimizer, TorchOptimizer):
        roots["optimizer"] = trainer.optimizer.optimizer
    state = trainer.state_dict()
    losses = trainer.losses[:, min(state.step, trainer.spec.steps) - 1]
    return Observation(
        state,
        {name: describe_state(root, name) for name, root in roots.items()},
        state.weights | (state.extra or {}) | {"/losses": losses.clone()},
        trainer.objective.loader.import_count,
    )


def _find_unsaved_state(
    trainer: Trainer, before: Observation, after: Observation, repeated: Observation
) -> tuple[str | None, set[str]]:
    """Resume a new copy from `before`. Return what it lacks, and the components that lack it."""
    if isinstance(trainer.optimizer, TorchOptimizer) and trainer.optimizer.unsaved_reason:
        return trainer.optimizer.unsaved_reason, set()
    resumed_trainer = Trainer(trainer.spec, Runtime())
    try:
        resumed_trainer.load_state_dict(before.state)
        restored = _observe_step(resumed_trainer)
        EagerBackend(resumed_trainer).step()
    except UserError as error:
        return f"it cannot be resumed from its state_dict ({error})", set(after.descriptions)
    resumed, paths_by_name = _observe_step(resumed_trainer), {}
    for name, description in after.descriptions.items():
        # A cache is equal again after one step, and an address differs between any two copies.
        paths = description.find_differences(resumed.descriptions[name])
        paths &= before.descriptions[name].find_differences(restored.descriptions[name])
        if paths := paths - description.find_differences(repeated.descriptions[name]):
            paths_by_name[name] = min(sorted(paths), key=len)
    if paths_by_name:
        path = min(paths_by_name.values(), key=len)
        return f"{path} changes in training, and no state_dict holds it", set(paths_by_name)
    if not _are_close(resumed.tensors, after.tensors):
        return "a resumed run differs from an unbroken one, so some state is in no state_dict", set(
            after.descriptions
        )
    return None, set()


def _are_close(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    """Allow for a `state_dict` that rounds a Python float."""
    try:
        torch.testing.assert_close(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)
    except AssertionError:
        return False
    return True


def _check_model(trainer: Trainer) -> None:
    spec, lines = trainer.spec, trainer.get_sample_lines()
    step = min(trainer.step_count, spec.steps)
    model = build_hooked_model(spec, spec.steps)
    # These do nothing but raise if the model never calls their submodules.
    tracers = [Hook(hook.at, lambda value, x: value) for hook in trainer.objective.hooks.values()]
    with use_hooks(model, tracers):
        predict(model, held_out(spec.task, 1, "validation"))
    problem = find_causality_violation(model, lines, trainer.task.vocabulary)
    reloaded = build_hooked_model(spec.copy_unvalidated(start=None), step)
    if problem := problem or find_reload_mismatch(trainer.model, reloaded, lines):
        raise ComponentError.create_for_any(spec.model_components, problem)


def _find_row_dependence(spec: RunSpec) -> bool:
    """Return whether the gradients change if the hooks get a batch in two parts.

    They do if a hook mixes rows, or draws from torch's generator.
    """
    trainer = Trainer(spec, Runtime())
    objective, selection = trainer.objective, trainer.batches.selections[False]
    parameters = [weight for weight in objective.model_parameters if weight.requires_grad]

    def compute_gradient(batch: Batch, part_count: int) -> Tensor:
        losses = [
            objective.forward(part, selection)[0] * part.loss_mask.sum()
            for part in batch.split_rows(part_count)
        ]
        gradients = torch.autograd.grad(losses, parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    for step in torch.linspace(0, spec.steps - 1, ROW_CHECK_COUNT).long().tolist():
        trainer.step_tensor.fill_(step)
        trainer.update_rates()
        trainer.batches.prepare_step(step)
        batch = trainer.draw_batch()
        with seed_generators(0):
            whole, split = compute_gradient(batch, 1), compute_gradient(batch, 2)
        if not (whole - split).norm() <= ROW_CHECK_TOLERANCE * whole.norm():
            return True
    return False


def _list_notices(trainer: Trainer, observation: Observation) -> tuple[str, ...]:
    notices = []
    if isinstance(trainer.optimizer, StackedOptimizer) and trainer.optimizer.is_muon_idle:
        notices.append("the model has no hidden matrices for Muon, so Adam trains all of it")
    parameters = trainer.objective.get_parameter_names()
    for name, description in observation.descriptions.items():
        tensors = description.tensors_with_gradients
        if path := next((path for path in tensors if tensors[path] not in parameters), None):
            notices.append(
                f"{path} has a gradient, but stays fixed, as it is not a parameter of {name}; to "
                "train it, make it an attribute of an nn.Module, and give that module as `use`"
            )
    return tuple(notices)


def _find_format_2_fault(
    backend: EagerBackend, observation: Observation, behavior: Behavior
) -> str | None:
    """Return how the training loop that wrote store format 2 departed from this one, if it did."""
    trainer = backend.trainer
    model, optimizer, state = trainer.model, trainer.optimizer, observation.state
    with seed_generators(0) as use:
        generator_state, loader = torch.get_rng_state(), ComponentLoader()
        for component in trainer.spec.components:
            loader.load_code(component)
        is_import_random = not torch.equal(generator_state, torch.get_rng_state())
    linear_weights = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    is_muon = trainer.spec.optimizer_component.use in ("muon", "mixed-muon")
    faults = {
        "did not seed its random numbers": (
            is_import_random or use.is_host_generator_used or backend.is_host_generator_used
        ),
        "did not save all of its state": (
            behavior.unsaved_state
            or any(key.startswith(FLAGS_PREFIX) for key in state.extra or ())
            or any(key.endswith("_extra_state") for key in state.weights)
        ),
        "changed its modules' modes": not all(module.training for module in model.modules()),
        "gave unused parameters a gradient": any(
            weight.requires_grad and weight.grad is None for weight in model.parameters()
        ),
        "never called optimizer.eval()": getattr(optimizer, "has_eval_mode", False),
        "gave Muon only its nn.Linear layers": (
            is_muon
            and not hasattr(model, "param_groups")
            and not linear_weights.issuperset(find_hidden_matrices(model, trainer.task.vocabulary))
        ),
    }
    return next((f"version 0.3 {text}" for text, applies in faults.items() if applies), None)
