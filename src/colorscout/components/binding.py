"""What observation adds to the spec of a run that has components."""

from dataclasses import dataclass, field
from typing import Literal

from colorscout.components.inputs import Inputs

# How an optimizer is stepped, in the order in which a dry run tries them:
#   step:                  loss.backward(); step()
#   gradients_and_closure: loss.backward(); step(closure), as SAM needs
#   second_order:          loss.backward(create_graph=True); step()
# An optimizer whose `closure` has no default, such as LBFGS, gets only step(closure).
type OptimizerCall = Literal["step", "gradients_and_closure", "second_order"]


@dataclass(frozen=True)
class Behavior:
    """What the dry run measured, and training must respect."""

    optimizer_call: OptimizerCall = "step"
    unsaved_state: str | None = None  # a description of state that no checkpoint holds
    # "model", "losses.NAME" or "hooks.NAME", if its Python code must run at every step. A
    # compiled function or a CUDA graph would repeat what the first step did.
    eager_components: tuple[str, ...] = ()
    # The hooks mix the rows of a batch, or draw random numbers, so threads cannot split it.
    needs_whole_batch: bool = False


@dataclass(frozen=True)
class Binding:
    """Ties a spec to the inputs that its components read, and so to one directory of a store."""

    run_id: str
    inputs: Inputs | None = field(default=None, compare=False)  # None if not observed yet
    behavior: Behavior = field(default=Behavior(), compare=False)
    sources: dict[str, str] = field(default_factory=dict, compare=False, repr=False)  # by path
    error: str | None = field(default=None, compare=False)  # why the dry run refused it
    notices: tuple[str, ...] = field(default=(), compare=False)

    @property
    def restart_reason(self) -> str | None:
        """Why the run can be neither paused, resumed nor branched, if so."""
        unknown = (key.partition(":")[2] for key in self.inputs or () if key.startswith("unknown:"))
        return self.behavior.unsaved_state or next(unknown, None)
