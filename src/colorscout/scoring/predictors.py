"""Running a model on contexts, for its answers and its hidden states, with any edit or hooks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from colorscout.components.isolation import lock_process_state, seed_generators
from colorscout.errors import UserError
from colorscout.model.hooks import (
    Hook,
    call_with_lines,
    describe_chunk,
    has_custom_hooks,
    use_hooks,
)
from colorscout.model.interface import get_device, require_argument, run_forward, use_eval_mode
from colorscout.model.kernels.tuned import PositionSelection, is_unmodified_ngpt, run_tuned_forward
from colorscout.model.runtime import MAX_DEFAULT_THREADS, Runtime, init_worker_thread
from colorscout.scoring.edits import HookMapping, ProjectOut, parse_hook_mapping
from colorscout.tasks.interface import ContextSet, Edit

CHUNK_TOKEN_COUNT = 6144

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


def predict(
    model: nn.Module,
    lines: ContextSet,
    edit: Edit | None = None,
    *,
    hooks: HookMapping | None = None,
) -> Tensor:
    """Return the model's probabilities for the contexts `lines`, in float64.

    For the color task they are (n, 216): the softmax at each query's `=`, read at the colors and
    not renormalised. For any other task they are (n, length, vocabulary_size). `hooks` maps
    the name of a submodule, or a glob, to a function f(value, x) -> value.
    """

    def fill_answers(rows: slice) -> None:
        answers[rows] = lines.to_answers(run_model(model, lines[rows], edit)[0])

    lines = add_row_indices(lines)
    with enable_inference(model, [edit], parse_hook_mapping(hooks)) as map_chunks:
        answers = torch.empty(lines.answer_shape, dtype=torch.float64)
        map_chunks(fill_answers, lines.iter_chunks(CHUNK_TOKEN_COUNT))
    return answers


def states(
    model: nn.Module,
    lines: ContextSet,
    edit: Edit | None = None,
    *,
    hooks: HookMapping | None = None,
) -> list[Tensor]:
    """Return the (n, time, width) states of the prompts: the embedding, then each block's."""
    return compute_states(model, add_row_indices(lines), edit, parse_hook_mapping(hooks))


def compute_states(
    model: nn.Module, contexts: ContextSet, edit: Edit | None, hooks: Sequence[Hook] = ()
) -> list[Tensor]:
    """Return what `states` does, but leave `contexts.indices` as it is."""
    require_argument(model, "hidden")
    layers: list[Tensor] = []

    def fill_states(rows: slice) -> None:
        chunk_states = run_model(model, contexts[rows], edit, hidden=True)[1]
        if not layers:
            layers.extend(
                h.new_empty(len(contexts), *h.shape[1:], device="cpu") for h in chunk_states
            )
        for layer, h in zip(layers, chunk_states, strict=True):
            layer[rows] = h

    with enable_inference(model, [edit], hooks) as map_chunks:
        chunks = list(contexts.iter_chunks(CHUNK_TOKEN_COUNT))
        map_chunks(fill_states, chunks[:1])  # alone, as it allocates the result
        map_chunks(fill_states, chunks[1:])
    return layers


def add_row_indices[C: ContextSet](contexts: C) -> C:
    """Return `contexts` with `indices`, which tell an edit or a hook the rows of each chunk."""
    return replace(contexts, indices=torch.arange(len(contexts), device="cpu"))


def run_model(
    model: nn.Module,
    contexts: ContextSet,
    edit: Edit | None,
    hidden: bool = False,
    start: tuple[int, Tensor] | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the logits at `contexts.answer_positions`; and with `hidden`, all the states.

    With `start`, a layer and its states, the built-in model continues from there.
    """

    def apply_edit(layer: int, h: Tensor) -> Tensor:
        edited_layers.append(layer)
        edited = edit(layer, h, edit_contexts)  # type: ignore[misc]
        if not isinstance(edited, Tensor) or edited.shape != h.shape:
            result = f"the shape {tuple(edited.shape)}" if torch.is_tensor(edited) else repr(edited)
            raise UserError(
                f"the edit gave {result} at layer {layer}, where h is {tuple(h.shape)}; "
                + describe_chunk(contexts.indices)
            )
        return edited.to(h.dtype)

    tokens, layer_edit = contexts.to_prompts().to(get_device(model)), apply_edit if edit else None
    edited_layers, is_custom = list[int](), edit and not isinstance(edit, ProjectOut)
    # Indexing copies the tensors, so a user's edit cannot change the contexts that are scored.
    edit_contexts = contexts[torch.arange(len(contexts))] if is_custom else contexts
    lines = contexts.create_forward_input(tokens.clone())
    if is_unmodified_ngpt(model):
        if (vocabulary := model.embedding.num_embeddings) != contexts.vocabulary:
            raise UserError(
                f"the model has a vocabulary of {vocabulary} tokens, and these contexts need "
                f"{contexts.vocabulary}; it was built for another task"
            )
        selection = PositionSelection(contexts.answer_positions)
        is_pointwise = isinstance(edit, ProjectOut) and edit.role is None
        logits, layers = call_with_lines(
            lines,
            run_tuned_forward,
            model,
            tokens,
            selection,
            hidden,
            layer_edit,
            is_pointwise,
            start,
        )
    else:
        if edit:
            require_argument(model, "edit")
        logits, layers = call_with_lines(
            lines, run_forward, model, tokens, hidden, layer_edit, contexts.vocabulary
        )
        logits = logits[:, contexts.answer_positions]
    if edit and not edited_layers:
        raise UserError(f"{type(model).__name__}.forward takes `edit`, but never calls it")
    if isinstance(edit, ProjectOut):
        edit.check_layers(edited_layers)
    return logits, layers


@contextmanager
def enable_inference(
    model: nn.Module, edits: Iterable[Edit | None] = (), hooks: Sequence[Hook] = ()
) -> Iterator[MapFunction]:
    """Use float32, eval mode and `hooks`, and yield a `map` that runs without gradients.

    For the built-in model and edits, each thread takes whole chunks, since small operations
    parallelize poorly. A user's model, hooks and edits get their chunks in order, on one thread.
    """

    def map_items(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list((pool.map if is_parallel else map)(torch.no_grad()(function), items))

    with lock_process_state(), use_hooks(model, hooks):
        threads = min(torch.get_num_threads(), MAX_DEFAULT_THREADS)
        are_edits_built_in = all(edit is None or isinstance(edit, ProjectOut) for edit in edits)
        is_parallel = (
            are_edits_built_in and is_unmodified_ngpt(model) and not has_custom_hooks(model)
        )
        runtime = Runtime(get_device(model).type, threads=1 if is_parallel else threads)
        with (
            runtime.apply_torch_settings(training=False),
            ThreadPoolExecutor(threads, "inference", init_worker_thread) as pool,
            seed_generators(0),
            use_eval_mode(model),
        ):
            yield map_items
