"""The back ends called one stage of keys at a time, reading and writing float32 partials."""

import torch

import spanwise as sw
from spanwise.attention._choice import load
from spanwise.attention._problem import Gradients, Partial, Problem
from spanwise.platform._target import find_target
from spanwise.testing._reference import dense_attention
from tests.helpers import assert_accurate, every_backend


@every_backend
def test_stages_add_up_to_one_call(setup):
    q, k, v = setup.inputs(300, heads=4, kv_heads=2)
    dout, dlse, sinks = torch.randn_like(q), setup.randn(1, 4, 300).float(), setup.randn(4).float()
    visible = sw.masks.documents([100, 190], length=300, device=setup.device).to_dense()
    backend, target = load(setup.backend), None if setup.backend == "torch" else find_target(q.device)
    stages = [slice(200, 300), slice(0, 70), slice(70, 200)]
    problems = [
        Problem(q, k[:, keys], v[:, keys], sw.Mask.from_dense(visible[..., keys])._plan, setup.dim**-0.5, target=target)
        for keys in stages
    ]

    def forward(sinks):
        # An empty partial's output may hold anything.
        result = Partial(torch.full_like(q, torch.nan, dtype=torch.float32), torch.full_like(dlse, -torch.inf))
        for problem in problems:
            backend.forward(problem, result, sinks if problem is problems[-1] else None, resume=True)
        return result

    result = forward(None)
    # The sums start at 1, so a back end that overwrote them would fail.
    dq, dk, dv = (torch.ones_like(x, dtype=torch.float32) for x in (q, k, v))
    for problem, keys in zip(problems, stages, strict=True):
        backend.backward(problem, result, dout, dlse, Gradients(dq, dk[:, keys], dv[:, keys]), add=True)
    got = {"out": result.out, "lse": result.lse, "dq": dq - 1, "dk": dk - 1, "dv": dv - 1}
    tensors = {"q": q, "k": k, "v": v}
    assert_accurate(got, lambda **x: dense_attention(**x, visible=visible), tensors, dout, dlse)
    assert_accurate(
        {"out": forward(sinks).out}, lambda **x: dense_attention(**x, visible=visible, sinks=sinks), tensors, dout
    )
