"""The compiled backend for a CPU.

Each thread takes some rows of the batch through the built-in model, and then some of the weights
through the optimizer, or draws the next batch. A user's model may mix its rows or draw random
numbers, so it is not split. Nor is a model whose hooks do so in the dry run.
"""

from contextlib import ExitStack
from functools import partial

from torch import Tensor
lazy from torch._inductor.cpp_builder import get_cpp_compiler

from colorscout.components.component import Component
from colorscout.config.run import RunSpec
from colorscout.model.hooks import has_custom_hooks
from colorscout.model.kernels.tuned import PositionSelection
from colorscout.model.runtime import Runtime
from colorscout.model.saved_functions import SavedFunction
from colorscout.tasks.interface import Batch, Batches
from colorscout.training.backends.compilation import DRAW_OPTIONS, CompiledBackend
from colorscout.training.backends.fused_gradients import FusedGradients
from colorscout.training.backends.precompile import start_precompiler
from colorscout.training.backends.split_gradients import compute_split_gradients
from colorscout.training.backends.thread_pool import ThreadPool
from colorscout.training.torch_optimizer import TorchOptimizer
from colorscout.training.trainer import Trainer

MIN_ROWS_PER_THREAD = 4
# The settings that change how a batch is traced.
DATA_SETTINGS = (
    "task",
    "batch",
    "data",
    "corpus_lines",
    "rows",
    "train_examples",
    "loss",
    "targets",
    "shuffle_colors",
)


class CpuThreadsBackend(CompiledBackend):
    def __init__(self, trainer: Trainer) -> None:
        spec, objective = trainer.spec, trainer.objective
        self._pool = ThreadPool(_choose_thread_count(trainer))
        has_additions = any(component.kind not in ("op", "task") for component in spec.components)
        self._fused = None
        if objective.options.is_tuned and not (has_additions or spec.all_losses or spec.hooks):
            self._fused = FusedGradients(trainer, self._pool.size)
        super().__init__(trainer, self._pool.size)

    def prepare_steps(self) -> None:
        spec, fused = self.trainer.spec, self._fused
        with ExitStack() as precompiler:
            # A spare core compiles the shape of whole lines, while this one does the bare shape.
            is_unsaved = fused and not fused.functions[False].path.exists()
            if is_unsaved and spec.bare_until and self.part_count > 1 and not spec.components:
                compile_whole_lines = partial(_compile_whole_lines, spec, self.part_count)
                precompiler.enter_context(start_precompiler(compile_whole_lines, self.runtime))
            self._pool.run_on_worker(super().prepare_steps)

    def compile_task(self) -> Batch:
        trainer = self.trainer
        get_cpp_compiler()  # raises if there is none, which torch would find only after tracing
        if not self._fused:
            return super().compile_task()
        if trainer.batches.scheduled_names:  # or else the host draws them
            settings = trainer.spec.get_effective_settings()
            key = (
                [settings.get(name) for name in DATA_SETTINGS],
                sorted(trainer.schedule),
                self.runtime,
            )
            draw = SavedFunction(_draw_batch, repr(key), **DRAW_OPTIONS)
            draw.load_or_compile(
                trainer.batches, trainer.step_tensor, trainer.get_scheduled_values(0)
            )
            trainer.draw_function = lambda step, **values: draw(trainer.batches, step, values)
        batch = trainer.draw_batch()
        self._fused.load_or_compile(batch)
        return batch

    def run_device_step(self, is_bare: bool) -> None:
        if not self.runtime.compiled or not (self._fused or self.part_count > 1):
            return super().run_device_step(is_bare)
        selection = self.trainer.batches.selections[is_bare]
        update = partial(self._update_parameters, is_bare)
        self._pool.run_on_worker(partial(self.trainer.run_step, selection, update))

    def _update_parameters(
        self, is_bare: bool, batch: Batch, selection: PositionSelection
    ) -> Tensor:
        trainer, optimizer, pool = self.trainer, self.trainer.optimizer, self._pool
        if self._fused:
            losses, parts = self._fused.compute_parts(is_bare, batch, pool)
        else:
            losses, parts = compute_split_gradients(
                trainer.objective, batch, selection, self.runtime, pool
            )
        if isinstance(optimizer, TorchOptimizer):
            optimizer.apply_gradients(parts, trainer.rates)
            return losses
        update = partial(optimizer.apply_gradients, parts, trainer.rates["lr"], trainer.step_tensor)
        stacks = sorted(optimizer.stacks, key=lambda stack: -stack.cost)
        pool.run_tasks([trainer.prefetch_batch, *(partial(update, [stack]) for stack in stacks)])
        return losses


def _draw_batch(batches: Batches, step: Tensor, scheduled: dict[str, Tensor]) -> Batch:
    return batches.draw_batch(step, **scheduled)


def _choose_thread_count(trainer: Trainer) -> int:
    """Return the most threads that can take equally many rows, so that one shape is compiled."""
    objective, optimizer, row_count = trainer.objective, trainer.optimizer, trainer.spec.batch
    needs_backward = isinstance(optimizer, TorchOptimizer) and optimizer.needs_backward
    has_model_hooks = isinstance(trainer.spec.model, Component) and has_custom_hooks(
        objective.model
    )
    if not objective.options.is_tuned or objective.loss_modules or needs_backward:
        return 1
    if has_model_hooks or trainer.spec.behavior.needs_whole_batch:
        return 1
    limit = min(trainer.runtime.threads, row_count // MIN_ROWS_PER_THREAD)
    return max((count for count in range(2, limit + 1) if row_count % count == 0), default=1)


def _compile_whole_lines(spec: RunSpec, part_count: int, runtime: Runtime) -> None:
    trainer = Trainer(spec.model_copy(update={"bare_until": None}), runtime)
    trainer.batches.prepare_step(0)
    fused = FusedGradients(trainer, part_count)
    ThreadPool(part_count).run_on_worker(partial(fused.load_or_compile, trainer.draw_batch()))
