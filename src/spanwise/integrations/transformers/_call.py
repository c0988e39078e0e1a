"""The arguments with which a model was called, for those that Transformers hands to neither of its interfaces.

It casts `attention_mask` to bool first, keeps `labels` in the head, and in some models drops `position_ids` or every
keyword on the way to the layers. It has no hook for a model's call, so the call is read from the stack, where
`Module.__call__` and the decorators of `forward` hold it unchanged. Nothing there is written to.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from spanwise.integrations.transformers._architecture import has_cross_attention

_Module = TypeVar("_Module", bound=nn.Module)

_WRAPPERS = ("torch.nn.", "transformers.utils.")
"""The packages whose frames are looked at."""


class Call(NamedTuple):
    models: list[PreTrainedModel]
    """The one that is making the mask, and then the heads that passed their arguments on to it."""
    arguments: dict[str, Any]
    """By name, without those that are None."""
    callers: list[PreTrainedModel]
    """These models, and any that they are part of."""
    shifts_labels: bool

    def has_cross_attention(self) -> bool:
        return any(map(has_cross_attention, set(self.callers)))

    def next_token_labels(self) -> Any:
        """The `labels`, if Transformers' own loss is going to shift them by one token."""
        return self.arguments["labels"] if self.shifts_labels and "shift_labels" not in self.arguments else None


def find(config: Any) -> Call | None:
    """The forward pass that asks for a mask with this config. There is none when `generate` makes masks ahead."""
    calls = list(_calls(PreTrainedModel))
    merged: dict[str, Any] = {}
    heads: list[tuple[PreTrainedModel, Any]] = []
    for model, forward, arguments in calls:
        if model.config is not config and getattr(model.config, "text_config", None) is not config:
            break
        # Transformers' heads mean their arguments for the model inside. A user's own head may have other plans.
        if heads and not _is_from_transformers(forward):
            break
        heads.append((model, forward))
        merged = {name: value for name, value in arguments.items() if value is not None} | merged
    if not heads:
        return None
    shifts_labels = "labels" in merged and any(
        model.can_generate() and all(map(_is_from_transformers, (forward, model.loss_function)))
        for model, forward in heads
    )
    return Call([model for model, _ in heads], merged, [model for model, _, _ in calls], shifts_labels)


def innermost() -> Call | None:
    """For a layer, whose config may be a copy of its model's. There is none when checkpointing runs it again."""
    return next((find(model.config) for model, _, _ in _calls(PreTrainedModel)), None)


def arguments_of(layer: nn.Module) -> dict[str, Any]:
    """Of the call of this layer that is under way."""
    return next((arguments for module, _, arguments in _calls(type(layer)) if module is layer), {})


def _calls(kind: type[_Module]) -> Iterator[tuple[_Module, Any, dict[str, Any]]]:
    """(module, `forward`, arguments), innermost first, for each frame of the form `(self, *args, **kwargs)`."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        code = frame.f_code
        is_wrapper = code.co_argcount == 1 and code.co_varnames[:3] == ("self", "args", "kwargs")
        if is_wrapper and frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
            values = frame.f_locals
            if isinstance(module := values.get("self"), kind):
                # A decorator knows what it wraps. After `super().forward`, that is not the module's own `forward`.
                forward = values.get("func", type(module).forward)
                by_position = dict(zip(_parameters(forward), values.get("args", ()), strict=False))
                yield module, forward, by_position | values.get("kwargs", {})


@functools.cache
def _parameters(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]


def _is_from_transformers(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("transformers.")
