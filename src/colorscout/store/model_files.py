"""A model as one safetensors file: its `state_dict`, and a description in the file's metadata.

| key                    | holds                                                          |
|------------------------|----------------------------------------------------------------|
| `vocabulary`           | the number of tokens, or null if it is not known               |
| `model`                | the built-in model's settings, or another's `use` and options  |
| `seeds`, `logit_scale` | what a user's model and hooks are constructed with             |
| `hooks`                | the table of each hook that is part of the model               |
| `hook_arguments`       | the value of each scheduled `NAME.argument`                    |
| `run`                  | if it was exported: the run's `id`, `step` and `settings`      |
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from colorscout.config.model import ModelSpec, Seeds
from colorscout.config.recipe import Recipe
from colorscout.errors import UserError
from colorscout.files import is_nonempty_file
from colorscout.model.hooks import list_attached_hooks
from colorscout.model.kernels.tuned import has_ngpt_modules
from colorscout.model.ngpt import NGPT
from colorscout.model.weights import Weights, get_weights, load_weights
from colorscout.store.documents import parse_document
from colorscout.store.tensors import read_tensors, write_tensors
from colorscout.version import __version__

SUFFIX = ".safetensors"
SOURCE_ATTRIBUTE = "_colorscout_model"  # of a loaded model: the keys that it was built from


def save_model(model: nn.Module, path: str | Path) -> None:
    """Write `model` to a `.safetensors` file that `load_model` opens, and that `init` can name.

    An existing file is replaced only if it holds a model. No code is saved.
    """
    write_model_file(model, Path(path), None)


def write_model_file(model: nn.Module, path: Path, run: Mapping[str, Any] | None) -> None:
    """Write `model`, with the description of the `run` that it comes from, if any."""
    if not isinstance(model, nn.Module):
        raise UserError(f"model should be a torch.nn.Module, not a {type(model).__name__}")
    if path.suffix != SUFFIX:
        raise UserError(f"{path} should end in {SUFFIX}")
    path = path.expanduser()
    if is_nonempty_file(path) and not _is_model_file(path):
        raise UserError(f"{path} exists, and is not a model that colorscout saved; name another")
    hooks = list_attached_hooks(model)
    description = {
        "colorscout": __version__,
        **_describe_architecture(model),
        "hooks": {hook.name: hook.table for hook in hooks},
        "hook_arguments": {
            f"{hook.name}.{key}": float(value)
            for hook in hooks
            for key, value in hook.scheduled.items()
        },
        "run": run,
    }
    write_tensors(path, get_weights(model), description)


def read_model_file(path: Path) -> tuple[Weights, dict[str, Any]]:
    """Return the weights and the description that `write_model_file` wrote."""
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    if not _is_model_file(path):
        raise UserError(f"{path} is not a model that `colorscout export` or cs.save_model wrote")
    return read_tensors(path)[1:]


def _is_model_file(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("colorscout")
    except safetensors.SafetensorError:
        return False
    return text is not None and "model" in parse_document(text, path)[1]


def _describe_architecture(model: nn.Module) -> dict[str, Any]:
    description: dict[str, Any] = {"vocabulary": None, "model": {"use": type(model).__qualname__}}
    description |= {"seeds": Seeds(0, 0, 0), "logit_scale": Recipe().logit_scale}
    description |= getattr(model, SOURCE_ATTRIBUTE, {})
    if has_ngpt_modules(model) and (spec := _find_ngpt_settings(model)):
        description |= {"vocabulary": model.embedding.num_embeddings, "model": spec.model_dump()}
    return description


def _find_ngpt_settings(model: Any) -> ModelSpec | None:
    """Return the settings that rebuild `model` from its weights, or None if none do."""
    spec = ModelSpec(
        width=model.embedding.embedding_dim,
        depth=len(model.blocks),
        heads=model.blocks[0].attn.heads,
        newline_mask=model.newline_mask,
        tied_readout=model.readout.weight is model.embedding.weight,
    )
    rebuilt: Any = NGPT(model.embedding.num_embeddings, **dict(spec), seeds=Seeds(0, 0, 0))
    try:
        load_weights(rebuilt, get_weights(model))
    except UserError:
        return None
    constants = [[(b.residual_alpha, b.mlp.mlp_scale) for b in m.blocks] for m in (model, rebuilt)]
    return spec if constants[0] == constants[1] else None
