"""Building and calling a model, whether it is the built-in one or a user's."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from colorscout.components.errors import ComponentError, wrap_component_errors
from colorscout.components.isolation import derive_seed, seed_generators
from colorscout.components.loader import ComponentLoader
from colorscout.config.color_task import TaskSpec
from colorscout.config.model import DEFAULT_VOCABULARY, ModelSpec
from colorscout.config.recipe import Recipe
from colorscout.errors import UserError
from colorscout.model.ngpt import NGPT, LayerEdit, ParamGroup

LOOKUP_TABLE_NAME = re.compile(r"pos|emb|wpe|wte|table", re.IGNORECASE)


def build_model(
    spec: Recipe,
    vocabulary: int = DEFAULT_VOCABULARY,
    length: int | None = None,
    loader: ComponentLoader | None = None,
) -> nn.Module:
    """Return the initial model of a run on the CPU, for inputs of `length` of `vocabulary` tokens.

    A user's model comes from `loader`'s copy of its code, or by default from a new copy.
    """
    seeds = spec.initial_seeds
    arguments: dict[str, Any] = {"logit_scale": spec.logit_scale, "seeds": seeds}
    if isinstance(spec.model, ModelSpec):
        arguments |= dict(spec.model, embedding_offset=spec.embedding_offset)
        return NGPT(vocabulary, **arguments)
    model_loader = loader or ComponentLoader()
    with seed_generators(derive_seed(seeds.body, "import")):
        create = model_loader.load_code(spec.model)
    with wrap_component_errors(spec.model), seed_generators(seeds.body):
        arguments = {k: v for k, v in arguments.items() if _accepts_keyword(create, k)}
        model = create(vocabulary=vocabulary, **arguments, **spec.model.options)
        if not isinstance(model, nn.Module):
            problem = f"gave a {type(model).__name__}, not a torch.nn.Module"
            raise ComponentError.create(spec.model, problem)
        for module in model.modules():
            if isinstance(module, NGPT) and not isinstance(spec.task, TaskSpec):
                module.newline_mask = False  # NEWLINE_TOKEN is an ordinary token of other tasks
        if has_lazy_parameters(model):
            with torch.no_grad(), use_eval_mode(model):
                run_forward(model, torch.zeros(2, length or spec.row_tokens, dtype=torch.int64))
    if not loader:
        model_loader.attach_to(model)
    return model


def has_lazy_parameters(module: nn.Module) -> bool:
    """Return whether `module` needs a forward pass before its parameters have shapes."""
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and afterwards give each submodule its own mode back."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, mode in modes.items():
            submodule.training = mode


def run_forward(
    model: nn.Module,
    tokens: Tensor,  # (batch, time)
    hidden: bool = False,
    edit: LayerEdit | None = None,
    vocabulary: int | None = None,  # the expected width of the logits
) -> tuple[Tensor, list[Tensor]]:
    """Call `model`, and return its logits at every position; with `hidden`, also its states."""
    options = ({"hidden": True} if hidden else {}) | ({"edit": edit} if edit else {})
    output = model(tokens.clone(), **options)  # the model may modify its input
    logits, states = output if hidden else (output, [])
    if not isinstance(logits, Tensor):
        raise ValueError(f"the model gave {type(logits).__name__}, not a tensor of logits")
    if logits.shape != (expected := (*tokens.shape, vocabulary or logits.shape[-1])):
        raise ValueError(f"the model gave {tuple(logits.shape)}, not logits of {expected}")
    return logits, list(states)


def accepts_argument(model: nn.Module, option: str) -> bool:
    """Return whether `model.forward` has a parameter called `option`."""
    return option in inspect.signature(model.forward).parameters


def require_argument(model: nn.Module, option: str) -> None:
    """Raise unless `model.forward` has a parameter called `option`."""
    if not accepts_argument(model, option):
        raise UserError(
            f"{type(model).__name__}.forward has no argument `{option}`, so its hidden states "
            "cannot be reached; see how colorscout.NGPT takes it"
        )


def get_device(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if it has none."""
    return next(model.parameters(), torch.empty(0)).device


def get_param_groups(model: nn.Module, vocabulary: int) -> list[ParamGroup]:
    """Return the model's parameter groups, and a last one for any parameter that they omit.

    Without a `param_groups` method, the model's hidden matrices form one group for Muon.
    """
    if declared := getattr(model, "param_groups", None):
        groups = list(declared())
    else:
        groups = [ParamGroup(find_hidden_matrices(model, vocabulary), muon=True)]
    remaining = dict.fromkeys(model.parameters())
    for index, group in enumerate(groups):
        groups[index] = group._replace(
            params=[w for w in dict.fromkeys(group.params) if w in remaining]
        )
        for weight in groups[index].params:
            del remaining[weight]
    return [*groups, ParamGroup(list(remaining))]


def find_hidden_matrices(model: nn.Module, vocabulary: int) -> list[Tensor]:
    """Return the two-dimensional parameters, except lookup tables and the readout."""
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    readout = next((m for m in reversed(linear_layers) if m.out_features == vocabulary), None)
    matrices, excluded = [], set[Tensor]()
    for module in model.modules():
        if module is readout or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            excluded.update(module.parameters())
        for name, weight in module.named_parameters(recurse=False):
            # A layer's matrix, such as that of GPT-2's Conv1D, may be that wide by chance.
            is_table = vocabulary in weight.shape or LOOKUP_TABLE_NAME.search(name)
            if weight.ndim == 2 and ("weight" in name or not is_table):
                matrices.append(weight)
    return [weight for weight in matrices if weight not in excluded]


def _accepts_keyword(build: Any, key: str) -> bool:
    parameters = inspect.signature(build).parameters
    has_var_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    return key in parameters or (
        has_var_keyword and isinstance(build, type) and issubclass(build, NGPT)
    )
