"""An FP8 cache: its scales and codes, and that q, the weights and the sums keep their precision beside it."""

import pytest
import torch

from tests.helpers import over
from tests.paging import (
    E4M3,
    SETUPS,
    TORCH,
    assert_attends,
    assert_same_bits,
    attend,
    check,
    every_backend,
    make_step,
    paginated,
    portable,
)

REQUESTS = [(1, 140), (10, 20)]
at_length = over(TORCH._replace(dtype=torch.bfloat16, dim=32, v_dim=16), *(x._replace(on="cuda") for x in SETUPS[1:]))


@pytest.mark.slow_except("torch-", "strided")
@every_backend
@pytest.mark.parametrize("form", ["scalar", "one value", "strided"])
def test_scales_in_tensors(setup, form):
    scales = torch.tensor([[0.02, 0.7], [0.05, 0.003]], device=setup.device)
    k_scale, v_scale = {"scalar": scales[0], "one value": scales[0, :, None], "strided": scales.T}[form]
    check(make_step(setup, REQUESTS, "fp8+options", k_scale=k_scale, v_scale=v_scale))


@portable
def test_a_number_for_one_scale_and_a_tensor_for_the_other(setup):
    check(make_step(setup, REQUESTS, "fp8", v_scale=torch.tensor([0.5, 0.01], device=setup.device)))


@pytest.mark.slow_except("torch-")
@every_backend
def test_scales_default_to_one_and_the_cache_may_be_labelled_uint8(setup):
    step = make_step(setup, REQUESTS, "fp8")._replace(options={"scale": 0.003})
    as_bytes = step._replace(k_cache=step.k_cache.view(torch.uint8), v_cache=step.v_cache.view(torch.uint8))
    assert_same_bits(attend(as_bytes), check(step))


@pytest.mark.slow_except("torch-")
@every_backend
@pytest.mark.parametrize("heads", [1, 17])
def test_every_code_is_read_exactly(setup, heads):
    """With one key, the output is its value, and the LSE its score. Each code comes in an even and an odd channel."""
    count = 2 * -(-256 // setup.v_dim)
    codes = torch.arange(count * setup.v_dim, device=setup.device)
    numbers = (codes + codes // 256).byte().view(E4M3).to(setup.dtype)
    step = make_step(setup, [(1, 1)] * count, "fp8", heads=heads, kv_heads=1, k_scale=1, v_scale=1, scale=1)
    out, _ = attend(paginated(step._replace(q=step.q * 0, values=numbers.view(count, 1, 1, -1))))
    torch.testing.assert_close(out, numbers.view(count, 1, -1).expand_as(out), atol=0, rtol=0, equal_nan=True)

    # A NaN in any channel makes the score NaN, so each of those two has a key to itself.
    keys = torch.cat((numbers.nan_to_num(0).view(count, -1), numbers.new_zeros(2, setup.dim)))
    keys[-2:, :2] = torch.tensor([[0x7F, 0], [0, 0xFF]], device=setup.device).byte().view(E4M3).to(setup.dtype)
    step = make_step(setup, [(1, 1)] * len(keys), "fp8", heads=setup.dim, kv_heads=1, k_scale=1, scale=1)
    step.q[:] = torch.eye(setup.dim)
    _, lse = attend(paginated(step._replace(keys=keys[:, None, None])))
    expected = keys.float().masked_fill(keys.isnan().any(1, keepdim=True), torch.nan)
    torch.testing.assert_close(lse.T, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@every_backend
@pytest.mark.parametrize("sign", [1, -1], ids=["huge", "tiny"])
def test_q_of_any_magnitude(setup, sign):
    """A power of two moves from the scale to q, which leaves the true result as it is."""
    step, factor = make_step(setup, REQUESTS, "fp8"), 2.0 ** (sign * (13 if setup.dtype == torch.float16 else 80))
    q = step.q * factor
    got = attend(step._replace(q=q), scale=setup.dim**-0.5 / factor)
    assert_attends(got, step._replace(q=q / factor))


@every_backend
def test_a_row_of_zeros_beside_a_tiny_k_scale(setup):
    step = make_step(setup, [(1, 40), (12, 40)], "fp8", k_scale=1e-12)
    step.q[0] = step.q[3] = 0
    check(step)


@every_backend
def test_small_channels_of_q_count_beside_a_huge_one(setup):
    """The huge channel meets only zeros, so the others make the whole score."""
    step = make_step(setup, REQUESTS, "fp8")
    step.q[..., 3], step.keys[..., 3] = 2.0**15, 0
    step.q[0, 1] = 0
    check(paginated(step))


@every_backend
def test_many_tiny_weights_are_not_flushed_to_zero(setup):
    """One key outscores the rest by 18, past float16's least number. Its value is 0, so they make the whole output."""
    step = make_step(setup, [(1, 500)], "fp8", heads=1, kv_heads=1, k_scale=1, v_scale=64, scale=1)
    step.q[:], step.keys[:], step.values[:] = 0, 0, 448
    step.q[..., 0], step.keys[:, ::16, :, 0], step.values[:, ::16] = 1, 18, 0
    out, _ = attend(paginated(step))
    weight = 468 * torch.tensor(-18.0).exp().item()
    torch.testing.assert_close(out, torch.full_like(out, 448 * 64 * weight / (32 + weight)), atol=0, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.hardware
@at_length
def test_accuracy_at_128k_keys(setup):
    """The values have a mean, so that the sums grow with the length."""
    step = make_step(setup, [(1, 2**17), (40, 2**17 - 5)], "fp8", kv_heads=1)
    check(paginated(step._replace(values=(step.values + 100).to(E4M3).to(setup.dtype))))


@pytest.mark.slow
@pytest.mark.hardware
@at_length
def test_needles_are_retrieved_from_128k_keys(setup):
    step, places = make_step(setup, [(1, 2**17)], "fp8", kv_heads=1), [0, 40_001, 99_999, 2**17 - 1]
    step.q[:] = step.q.sign()
    # Each head's needle scores 22, and the rest together about 12.
    step.keys[0, places, 0] = (step.q[0] * 22 / (setup.dim**0.5 * step.options["k_scale"])).to(E4M3).to(setup.dtype)
    out, _ = check(paginated(step))
    torch.testing.assert_close(out[0], step.values[0, places, 0] * step.options["v_scale"], atol=0.03, rtol=0.01)
