"""An op's schema, saved state and gradients follow from its functions' signatures."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from spanwise._runtime.ops import Differentiable, Op


class Options(NamedTuple):
    scale: float
    unused: bool
    shift: float = 0.0


def forward(x: Tensor, y: Tensor | None, options: Options, flag: bool = False) -> tuple[Tensor, Tensor]:
    return (x * (options.scale + options.shift)).exp(), x.new_zeros(()) if y is None else y.sum()


def backward(dout: Tensor, y: Tensor | None, out: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    assert options.unused is None or options.unused
    return dout * out * (options.scale + options.shift), out.new_zeros(0) if y is None else torch.zeros_like(y)


op = Differentiable(
    Op("test_example", forward, forward),
    Op("test_example_backward", backward, backward, without=["unused"]),
    inputs=("x", "y"),
)


def test_a_new_option_goes_last_in_the_schema_so_that_older_calls_still_run():
    arguments = torch.ops.spanwise.test_example.default._schema.arguments
    assert [each.name for each in arguments] == ["x", "y", "scale", "unused", "flag", "shift"]
    x = torch.randn(3)
    assert torch.equal(torch.ops.spanwise.test_example(x, None, 2.0, True)[0], (2 * x).exp())


@pytest.mark.parametrize("route", ["eager", "registered", "compiled", "compiled autograd", "torch.func"])
def test_every_route_saves_what_the_backward_names(route):
    def loss(x):
        arguments = (x, None, Options(2.0, True, 1.0), False)
        results = op.forward.registered(*op.forward.spread(arguments)) if route == "registered" else op(*arguments)
        return results[0].sum()

    x = torch.randn(3, requires_grad=True)
    call = torch.compile(loss, fullgraph=True, backend="aot_eager") if route == "compiled" else loss
    if route == "compiled autograd":
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss(x).backward()
        gradient = x.grad
    else:
        gradient = torch.func.grad(loss)(x) if route == "torch.func" else torch.autograd.grad(call(x), x)[0]
    torch.testing.assert_close(gradient, 3 * (3 * x).exp())
