"""Values at the ends of what the dtypes hold: each limit that docs/attention.md states, from just inside it."""

import functools

import pytest
import torch

import spanwise as sw
from spanwise.testing._reference import dense_attention
from tests.helpers import HOPPER, HOPPER_64, TORCH, TRITON, Setup, assert_accurate, check, over, run

TORCH_16 = TORCH._replace(dtype=torch.float16)
in_16_bits = over(
    TORCH._replace(dtype=torch.bfloat16),
    TORCH_16,
    TRITON,
    Setup("triton", torch.bfloat16, 128),
    HOPPER,
    HOPPER._replace(deterministic=True),
    HOPPER_64,
    Setup("hopper", torch.bfloat16, 256),
)


def with_offsets(setup):
    """Every key shares one offset of three deviations, and every value another."""
    q, k, v = setup.inputs(1024, heads=1)
    return q, k + 3 * setup.randn(setup.dim), v + 3 * setup.randn(setup.dim)


@pytest.mark.slow_except("False-torch-bfloat16")
@in_16_bits
@pytest.mark.parametrize("causal", [False, True])
def test_a_float32_output_keeps_dq_within_the_bound_under_common_offsets(setup, causal):
    check(setup, *with_offsets(setup), causal=causal, out_dtype=torch.float32)


def test_a_rounded_output_does_not():
    """When this fails, the docs' exception can go."""
    setup = TORCH._replace(dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match="dq is off"):
        check(setup, *with_offsets(setup))


@in_16_bits
@pytest.mark.parametrize("q_len", [4, 200])
def test_scores_of_2_to_the_24_pick_their_key(setup, q_len):
    q, k, v = setup.inputs(q_len, 200)
    dots = torch.einsum("bihd,bjhd->bihj", q.double(), k.double())
    scale, (best, second) = 2**24 / dots.abs().max().item(), dots.topk(2).values.unbind(3)
    assert (best - second).min() > 1e-4
    got = run(setup, q, k, v, dout=setup.dout(q_len) / 2**20, scale=scale)
    picked = v.gather(1, dots.argmax(3, keepdim=True).expand(-1, -1, -1, v.shape[3]))
    torch.testing.assert_close(got["out"], picked)
    torch.testing.assert_close(got["lse"], (scale * best).mT.float())
    assert all(x.isfinite().all() for x in got.values())


@pytest.mark.slow_except("torch-")
@over(TORCH, TRITON, HOPPER)
@pytest.mark.parametrize("q_len", [4, 150])
@pytest.mark.parametrize(
    ("options", "alike"),
    [
        ({"softcap": 1e39}, {}),
        ({"softcap": 1e300}, {}),
        ({"softcap": 1e18}, {}),
        ({"softcap": 1e-50}, {"scale": 0.0}),
        ({"scale": 1e-50}, {"scale": 0.0}),
        ({"scale": -1e-50}, {"scale": 0.0}),
    ],
    ids=str,
)
def test_options_beyond_float32_act_as_their_limits(setup, q_len, options, alike):
    tensors, dout = dict(zip("qkv", setup.inputs(q_len, 150), strict=True)), setup.dout(q_len)
    mask = sw.masks.causal(q_len, 150, device=setup.device)
    got = run(setup, **tensors, mask=mask, dout=dout, **options)
    assert_accurate(got, functools.partial(dense_attention, visible=mask.to_dense(), **alike), tensors, dout)


@over(TORCH_16, TRITON, HOPPER_64, HOPPER_64._replace(deterministic=True))
def test_float16_gradients_are_finite_while_float16_holds_each_value_times_the_outputs_gradient(setup):
    q, k, v = setup.inputs(200)
    q, k, v, dout = q / 100, k / 100, v * 100, setup.dout(200)
    dout *= 65_000 / torch.einsum("bihd,bjhd->bhij", dout.double(), v.double()).abs().max().item()
    got = check(setup, q, k, v, sw.masks.documents([2] * 100), dout=dout)
    assert all(x.isfinite().all() for x in got.values())
