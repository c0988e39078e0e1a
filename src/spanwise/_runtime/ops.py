"""Registered ops whose schemas, saved state and autograd rule follow from their functions' signatures."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from spanwise._runtime.eager import is_unobserved
from spanwise._runtime.tracing import Traced
from spanwise._runtime.transforms import check_no_tangent, is_differentiating, sample_by_sample, transformable


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


class Op:
    """`spanwise::name`, for a function whose parameter `options` is a NamedTuple.

    The schema has the record's fields in its place, less those in `without`, which the function sees as None. A field
    with a default goes at the schema's end, so a program that was exported before it existed still runs.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        without: Sequence[str] = (),
        tags: Sequence[torch.Tag] = (),
        is_traced: bool = False,
    ) -> None:
        parameters = _parameters(function)
        self.names = [each.name for each in parameters]
        self.tensors = [i for i, each in enumerate(parameters) if each.annotation in (Tensor, Tensor | None)]
        self.run = Traced(function) if is_traced else function
        """The function itself, past the dispatcher."""
        self._at = self.names.index("options")
        self._record = parameters[self._at].annotation
        fields = [each for each in _parameters(self._record) if each.name not in without]
        required = [each for each in fields if each.default is Parameter.empty]
        self._schema = [*parameters[: self._at], *required, *parameters[self._at + 1 :], *fields[len(required) :]]
        everything = [*self.names, *self._record._fields]
        self._spread = [everything.index(each.name) for each in self._schema]

        def implementation(*flat: Any) -> Any:
            return self.run(*self.gathered(flat))

        signature = inspect.signature(function).replace(parameters=self._schema)
        implementation.__signature__ = signature  # type: ignore[attr-defined]
        self.registered = torch.library.custom_op(f"spanwise::{name}", implementation, mutates_args=(), tags=tags)
        self.registered.register_fake(lambda *flat: fake(**dict(zip(self.names, self.gathered(flat), strict=True))))

    def __call__(self, *arguments: Any) -> Any:
        """Of an op with no gradient. It goes past the dispatcher where nothing could tell."""
        if is_unobserved(*[arguments[i] for i in self.tensors]):
            return self.run(*arguments)
        return self.registered(*self.spread(arguments))

    def map_sample_by_sample(self) -> None:
        """Gives it the rule for `vmap` that serves any op."""
        op = self.registered
        op.register_vmap(lambda info, mapped, *inputs: sample_by_sample(op, info.batch_size, mapped, inputs))

    def spread(self, arguments: Sequence[Any]) -> list[Any]:
        """All the function's arguments, as the schema's."""
        everything = [*arguments, *arguments[self._at]]
        return [everything[i] for i in self._spread]

    def gathered(self, flat: Sequence[Any]) -> list[Any]:
        """Undoes `spread`. The dispatcher leaves off the last arguments where they equal their defaults."""
        values = {each.name: flat[i] if i < len(flat) else each.default for i, each in enumerate(self._schema)}
        values["options"] = self._record._make(map(values.get, self._record._fields))
        return [values[name] for name in self.names]


class Differentiable:
    """An op that returns (out, lse), joined to the op of its gradients. Calling it is the one way to run either.

    The backward's parameters are named after the forward's, or `out`, `lse`, `dout` and `dlse`; that is what is saved.
    `results` gives the first two other names.
    It returns a gradient for each of `inputs`, whose places in the schema are those in the function.
    """

    def __init__(
        self,
        forward: Op,
        backward: Op,
        inputs: Sequence[str],
        handles: Sequence[str] = (),
        results: Sequence[str] = ("out", "lse"),
    ) -> None:
        self.forward, self.backward = forward, backward
        self._inputs = [forward.names.index(name) for name in inputs]
        self._has_handles = bool(handles)
        # Handles are not among the saved tensors, as a hook may swap those for copies, which keep nothing alive.
        self._saved = [i for i in forward.tensors if forward.names[i] not in handles]
        self._held = [i for i in range(len(forward.names)) if i not in self._saved]
        results = [*results, *(f"d{name}" for name in results)]
        known = [*(forward.names[i] for i in self._saved), *results, *(forward.names[i] for i in self._held)]
        self._for_backward = [known.index(name) for name in backward.names]

        def save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
            self._save(ctx, forward.gathered(inputs), output)
            ctx.input_count = len(inputs)

        def run_and_save(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
            self._save(ctx, arguments, output := forward.run(*arguments))
            ctx.input_count = len(arguments)
            return output

        # Compiled autograd takes a function, and no bound method.
        def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
            return self._differentiate(ctx, dout, dlse)

        forward.registered.register_autograd(differentiate, setup_context=save)
        backward.registered.register_autograd(_refuse_second_derivative)
        self._transformable_forward = transformable(forward.registered, save, differentiate)
        self._transformable_backward = transformable(backward.registered, lambda *_: None, _refuse_second_derivative)
        rules = {"forward": staticmethod(run_and_save), "backward": staticmethod(differentiate)}
        function = type("SpanwiseAttention", (torch.autograd.Function,), rules)
        # Past the wrapper that serves `torch.func`, whose calls take the registered op.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Takes all the forward's arguments. It goes past the dispatcher where nothing could tell."""
        forward = self.forward
        if not is_unobserved(*[arguments[i] for i in forward.tensors]):
            # A transform would wrap a handle, and the wrapper has no value to read.
            is_transformed = not self._has_handles and is_differentiating()
            return (self._transformable_forward if is_transformed else forward.registered)(*forward.spread(arguments))
        if torch.is_grad_enabled():
            for i in self._inputs:
                if (x := arguments[i]) is not None and x.requires_grad and not torch.is_inference_mode_enabled():
                    return self._apply(*arguments)
        return forward.run(*arguments)

    def _save(self, ctx: Any, arguments: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*[arguments[i] for i in self._saved], *output)
        ctx.held = [arguments[i] for i in self._held]
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        check_no_tangent(dout, dlse)
        backward, saved = self.backward, ctx.saved_tensors
        known = (*saved, torch.zeros_like(saved[-2]) if dout is None else dout, dlse, *ctx.held)
        arguments = [known[i] for i in self._for_backward]
        # With gradients on, the op is needed to refuse a second derivative.
        if not torch.is_grad_enabled() and is_unobserved(*[arguments[i] for i in backward.tensors]):
            found = backward.run(*arguments)
        else:
            op = self._transformable_backward if is_differentiating() else backward.registered
            found = op(*backward.spread(arguments))
        gradients: list[Tensor | None] = [None] * ctx.input_count
        for i, gradient in zip(self._inputs, found, strict=True):
            gradients[i] = None if saved[self._saved.index(i)] is None else gradient
        return tuple(gradients)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("Spanwise's attention has first derivatives only; its gradient cannot be differentiated")
