"""Reading the outputs of a model's submodules."""

from collections import Counter
from collections.abc import Sequence
from threading import Lock, local

import torch
from torch import Tensor, nn

from colorscout.errors import UserError
from colorscout.model.hooks import Hook, HookInput, Names, find_modules
from colorscout.scoring.edits import HookMapping, parse_hook_mapping
from colorscout.scoring.predictors import (
    CHUNK_TOKEN_COUNT,
    add_row_indices,
    enable_inference,
    run_model,
)
from colorscout.tasks.interface import ContextSet, Edit

MAX_BYTES = 16 * 10**9


def get_activations(
    model: nn.Module,
    contexts: ContextSet,
    names: Names,
    *,
    hooks: HookMapping | None = None,
    edit: Edit | None = None,
) -> dict[str, Tensor]:
    """Return the (n, …) output on `contexts` of each submodule that `names` matches, on the CPU.

    `names` is a name, a glob, or a list of them. Each output is read after `hooks` act on it.
    """
    return read_activations(
        model, add_row_indices(contexts), names, edit, parse_hook_mapping(hooks)
    )


def read_activations(
    model: nn.Module,
    contexts: ContextSet,
    names: Names,
    edit: Edit | None = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Tensor]:
    """Return what `get_activations` does, but leave `contexts.indices` as it is."""
    activations: dict[str, Tensor] = {}
    chunk, allocation_lock = local(), Lock()

    def save_value(value: Tensor, x: HookInput) -> Tensor:
        chunk.call_counts[x.name] += 1
        if chunk.call_counts[x.name] > 1:
            raise UserError(f"{x.name} is called more than once in a pass; read it with a hook")
        if value.shape[:1] != x.tokens.shape[:1]:
            raise UserError(
                f"{x.name} gives {tuple(value.shape)} for {len(x.tokens)} contexts, so it has no "
                "row for each; read it with a hook"
            )
        with allocation_lock:
            if x.name not in activations:
                _check_size(activations, x.name, len(contexts) * value[0].nbytes)
                activations[x.name] = torch.empty(
                    len(contexts), *value.shape[1:], dtype=value.dtype
                )
        activations[x.name][chunk.rows] = value
        return value

    def run_chunk(rows: slice) -> None:
        chunk.rows, chunk.call_counts = rows, Counter()
        run_model(model, contexts[rows], edit)

    reader = Hook(names, save_value, is_built_in=True)
    with enable_inference(model, [edit], [*hooks, reader]) as map_chunks:
        map_chunks(run_chunk, contexts.iter_chunks(CHUNK_TOKEN_COUNT))
    return {name: activations[name] for name in find_modules(model, names) if name in activations}


def _check_size(activations: dict[str, Tensor], name: str, byte_count: int) -> None:
    if (total := byte_count + sum(tensor.nbytes for tensor in activations.values())) > MAX_BYTES:
        raise UserError(
            f"with {name}, the activations take {total / 1e9:,.0f} GB, past the limit of "
            f"{MAX_BYTES / 1e9:.0f} GB; ask for fewer names or fewer contexts"
        )
