"""The back ends called one stage of keys at a time, reading and writing float32 partials."""

import functools

import pytest
import torch

import spanwise as sw
from spanwise.attention._backends import load
from spanwise.attention._options import Options
from spanwise.attention._problem import Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.platform._target import find_target
from spanwise.testing._reference import dense_attention
from tests.helpers import assert_accurate, every_kernel


@pytest.mark.slow_except("torch-", "1-2-hopper-bfloat16-128")
@every_kernel
@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 2), (2, 4)])
def test_stages_add_up_to_one_call(setup, batch, kv_heads):
    q, k, v = setup.inputs(300, batch=batch, heads=4, kv_heads=kv_heads)
    dout = setup.dout(300, batch=batch, heads=4)
    dlse, sinks = setup.randn(batch, 4, 300).float(), setup.randn(4).float()
    visible = sw.masks.documents([100, 190], length=300, device=setup.device).to_dense()
    backend, target = load(setup.backend), None if setup.backend == "torch" else find_target(q.device)
    stages = [slice(200, 300), slice(0, 70), slice(70, 200)]
    options = Options(setup.dim**-0.5, None, 0.0, q.dtype, False, None)._replace(**setup.options)
    whole = Problem(q, k, v, None, options, target=target)
    problems = [
        whole._replace(k=k[:, keys], v=v[:, keys], plan=sw.Mask.from_dense(visible[..., keys])._plan) for keys in stages
    ]

    def forward(sinks):
        # An empty partial's output may hold anything.
        result = Partial(torch.full_like(dout, torch.nan, dtype=torch.float32), torch.full_like(dlse, -torch.inf))
        for problem in problems:
            backend.forward(problem, result, sinks if problem is problems[-1] else None, resume=True)
        return result

    result = forward(None)
    dq, sums = torch.full_like(q, torch.nan), allocate_keys(k, v, 300, torch.float32).fill_(torch.nan)
    backend.backward_in_stages(map(Stage, problems, (sums[keys] for keys in stages)), result, dout, dlse, dq)
    dk, dv = split_keys(sums, k, v)
    got = {"out": result.out, "lse": result.lse, "dq": dq, "dk": dk, "dv": dv}
    tensors = {"q": q, "k": k, "v": v}
    reference = functools.partial(dense_attention, visible=visible, softcap=setup.softcap)
    assert_accurate(got, reference, tensors, dout, dlse)
    assert_accurate({"out": forward(sinks).out}, functools.partial(reference, sinks=sinks), tensors, dout)
