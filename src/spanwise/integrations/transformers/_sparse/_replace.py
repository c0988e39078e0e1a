"""The public calls: putting our layers into one model, and reading their losses."""

import importlib
import math
from numbers import Real
from types import MethodType
from typing import Any, TypeVar, get_args

from torch import Tensor, nn
from transformers import PreTrainedModel, __version__

from spanwise._runtime.versions import version_numbers
from spanwise.integrations.transformers._sparse import _hooks
from spanwise.integrations.transformers._sparse._hooks import OBJECTIVE
from spanwise.integrations.transformers._sparse._loss import Objective, Stage, WithIndexerLoss

_Model = TypeVar("_Model", bound=nn.Module)

_FILES = {"deepseek_v32": "_latent", "glm_moe_dsa": "_latent", "deepseek_v4": "_compressed"}
"""Where each model type's layers are. They import its code, which only some releases of Transformers have."""


def replace_sparse_layers(
    model: _Model, *, indexer_loss: Stage | None = None, indexer_loss_weight: float = 1.0
) -> _Model:
    """Makes one DeepSeek V3.2, GLM-5 or DeepSeek V4 model select keys and attend in linear memory, and returns it.

    Its parameters and state-dict keys stay as they are. Call it again to change the options, which act only in
    training mode.

    Args:
        model: a model of Transformers 5.27 or newer, or a wrapper around one.
        indexer_loss: "selected" trains each indexer on the keys that it selects. "dense" is the warm-up before that:
            attention and the loss both cover every visible key. `indexer_losses` reads the values.
        indexer_loss_weight: the factor with which they are added to a language model's `loss`.
    """
    if indexer_loss is not None and indexer_loss not in get_args(Stage):
        raise ValueError(f"indexer_loss is {indexer_loss!r}, and must be 'selected', 'dense' or None")
    if not (isinstance(indexer_loss_weight, Real) and 0 <= indexer_loss_weight < math.inf):
        raise ValueError(f"indexer_loss_weight is {indexer_loss_weight!r}, and must be a finite number, at least 0")
    base = _base_of(model)
    if version_numbers(__version__) < (5, 27):
        raise ImportError(
            f"replace_sparse_layers needs Transformers 5.27 or newer, and {__version__} is installed; "
            "pip install 'transformers>=5.27'"
        )
    classes = importlib.import_module(f"{__package__}.{_FILES[base.config.model_type]}").REPLACEMENTS
    if indexer_loss is not None and not any(getattr(part, "indexer", None) is not None for part in base.modules()):
        raise ValueError(f"indexer_loss is {indexer_loss!r}, but none of this model's layers has an indexer")
    if not hasattr(base, OBJECTIVE):
        _swap(base, classes)
        setattr(base, OBJECTIVE, Objective())
        base.register_forward_pre_hook(_hooks.before, with_kwargs=True)
        base.register_forward_hook(_hooks.after, with_kwargs=True)
    objective = getattr(base, OBJECTIVE)
    objective.stage, objective.weight = indexer_loss, float(indexer_loss_weight)
    for head in model.modules():
        if isinstance(head, PreTrainedModel) and head.can_generate() and head.base_model is base:
            head.create_masks_for_generate = _hooks.masks_for_generate
            if indexer_loss is not None and not isinstance(head.loss_function, WithIndexerLoss):
                head.loss_function = WithIndexerLoss(head.loss_function, objective)
    return model


def indexer_losses(model: nn.Module) -> Tensor:
    """Each indexer's loss in the model's last forward pass: float32 [indexers], in the order of their layers.

    Each is the mean over the tokens that are not padding, with no weight; for a shard, it is this rank's share of that.
    It has a gradient, so a loss of your own can add it. The model's own `loss` counts it already.
    """
    last = getattr(_base_of(model), OBJECTIVE, Objective()).last
    if last is None:
        raise ValueError(
            "the model's last pass computed no indexer loss; that takes indexer_loss= in replace_sparse_layers, "
            "model.train(), and a call with no cache"
        )
    return last[0] / last[1].clamp(min=1)


def _base_of(model: nn.Module) -> PreTrainedModel:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a model of Transformers, not {type(model).__name__}")
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    bases = [part for part in models if part.config.model_type in _FILES and part.base_model is part]
    if len(bases) > 1:
        raise ValueError(f"this {type(model).__name__} holds {len(bases)} models with sparse layers; pass each alone")
    if not bases:
        found = models[0].config.model_type if models else type(model).__name__
        raise ValueError(f"replace_sparse_layers knows the model types {', '.join(_FILES)}, and not {found}")
    return bases[0]


def _swap(base: PreTrainedModel, classes: dict[type[nn.Module], type[nn.Module]]) -> None:
    """Each module takes on our subclass of its class, and so keeps its hooks and whatever refers to it."""
    modules: dict[str, Any] = {name: part for name, part in base.named_modules() if isinstance(part, tuple(classes))}
    for index, layer in enumerate(getattr(base, "layers", None) or [None]):
        if not any(isinstance(part, tuple(classes)) for part in (() if layer is None else layer.modules())):
            raise ValueError(
                f"layer {index} of {type(base).__name__} does not have Transformers' own attention; load the model "
                "without trust_remote_code"
            )
    for name, module in modules.items():
        forward = getattr(module, _holder_of_forward(module))
        if type(module) not in classes or getattr(forward, "__func__", None) is not type(module).forward:
            raise ValueError(
                f"{name}, a {type(module).__name__}, was subclassed or given another forward, which would be lost; "
                "call replace_sparse_layers before anything else changes it"
            )
    for module in modules.values():
        module.__class__ = classes[type(module)]
        if (holder := _holder_of_forward(module)) in vars(module):
            setattr(module, holder, MethodType(type(module).forward, module))


def _holder_of_forward(module: nn.Module) -> str:
    """Accelerate's hooks take the place of `forward`, and call the old one."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
