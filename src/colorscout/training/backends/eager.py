"""The eager backend, which the other two extend."""

from colorscout.components.errors import wrap_component_errors
from colorscout.training.trainer import Trainer
lazy from colorscout.components.isolation import seed_generators


class EagerBackend:
    """`runtime` is how the steps really run, and `fallbacks` says why if that is slower."""

    is_captured = False  # as a CUDA graph

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.runtime, self.fallbacks = trainer, trainer.runtime, list[str]()
        self.needs_seeding = bool(trainer.spec.components)
        self.is_host_generator_used = False  # by a component, in any step so far

    def step(self) -> None:
        """Train one step."""
        trainer, spec = self.trainer, self.trainer.spec
        trainer.batches.prepare_step(trainer.step_count)
        trainer.current_state, is_bare = None, spec.is_bare(trainer.step_count)
        if self.needs_seeding:
            seed = hash((spec.seeds.data, trainer.step_count)) % 2**32
            with wrap_component_errors(*spec.components), seed_generators(seed) as use:
                self.run_device_step(is_bare)
            self.is_host_generator_used |= use.is_host_generator_used
        else:
            self.run_device_step(is_bare)
        trainer.step_count += 1

    def run_device_step(self, is_bare: bool) -> None:
        """Run the device's part of a step, in one of its two shapes."""
        self.trainer.run_step(self.trainer.batches.selections[is_bare])
