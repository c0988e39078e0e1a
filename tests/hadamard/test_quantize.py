"""`hadamard_quantize`, against a transform followed by a separate quantiser."""

import math

import pytest
import torch

import spanwise as sw
from spanwise.hadamard import _torch
from tests.hadamard import reference
from tests.hadamard.cases import LAYOUTS, every_backend, every_dtype
from tests.helpers import poisoned_allocations

both_roundings = pytest.mark.parametrize("power_of_two", [False, True])


def quantize(y, block, power_of_two):
    blocks = y.cpu().float().unflatten(-1, (y.shape[-1] // block, block))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / 448
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    return (blocks / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def assert_same_bits(got, expected):
    assert got[0].dtype == torch.float8_e4m3fn
    assert got[0].is_contiguous() and got[1].is_contiguous()
    assert torch.equal(got[0].view(torch.uint8).cpu(), expected[0].view(torch.uint8))
    torch.testing.assert_close(got[1].cpu(), expected[1], rtol=0, atol=0)


@pytest.mark.slow_except("-torch-", "128-128-")
@every_backend
@every_dtype
@both_roundings
@pytest.mark.parametrize(
    ("width", "block"),
    [
        *((128, 128), (1024, 32), (2880, 64), (4096, 1024), (8192, 256), (11008, 128), (80, 80), (20, 1)),
        *((32768, 32768), (2560, 256), (3072, 4), (3584, 56), (5120, 128)),
    ],
)
def test_one_pass_gives_the_bits_of_two(width, block, power_of_two, dtype, on):
    x = (torch.randn(2, 5, width) * torch.logspace(-7, 3, 5)[:, None]).to(on.device, dtype)
    got = on.hadamard_quantize(x, block=block, power_of_two=power_of_two)
    assert_same_bits(got, quantize(on.hadamard(x), block, power_of_two))


def test_deepseeks_indexer():
    # With integers the sums are exact in any order, so the dense matrix must give the same bits.
    x = reference.integers(4, 7, 64, 128, dtype=torch.bfloat16)
    rotated = (x.float() @ reference.matrix(128).float() * 128**-0.5).bfloat16()
    assert_same_bits(sw.hadamard_quantize(x, power_of_two=True), quantize(rotated, 128, True))


@both_roundings
def test_values_times_scales_are_the_transform_to_fp8s_precision(power_of_two):
    x = torch.randn(3, 5120)
    values, scales = sw.hadamard_quantize(x, -0.5, power_of_two=power_of_two)
    exact, steps = reference.product(x.double()) * -0.5, scales.repeat_interleave(128, -1)
    # Half a unit of 3 fraction bits, or of the subnormals' 2**-9.
    assert ((values.double() * steps - exact).abs() <= exact.abs() / 16 + steps / 2**10).all()


@every_backend
def test_a_scale_is_rounded_up_only_if_it_is_not_a_power_of_two(on):
    edge = torch.tensor(448.0 * 4, device=on.device)
    x = torch.stack([edge.nextafter(edge * 0), edge, edge.nextafter(edge * 2)])[:, None]
    values, scales = on.hadamard_quantize(x, block=1, power_of_two=True)
    assert scales.flatten().tolist() == [4, 4, 8]
    assert values.float().flatten().tolist() == [448, 448, 224]


@pytest.mark.parametrize(("power_of_two", "least"), [(False, 1e-4 / 448), (True, 2**-22)])
def test_zeros_get_the_least_scale(power_of_two, least):
    values, scales = sw.hadamard_quantize(torch.zeros(128), power_of_two=power_of_two)
    assert not values.float().any()
    assert scales.item() == pytest.approx(least, rel=2**-23, abs=0)


@every_backend
@both_roundings
def test_a_rotated_value_past_float16s_range_is_kept(power_of_two, on):
    x = torch.full((1, 128), 60000.0, dtype=torch.float16, device=on.device)
    got = on.hadamard_quantize(x, power_of_two=power_of_two)
    assert on.hadamard(x).isinf().any()
    assert_same_bits(got, quantize(on.hadamard(x.float()), 128, power_of_two))


@every_backend
@both_roundings
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_gets_nan_scales_and_leaves_the_others(bad, power_of_two, on):
    x = torch.randn(3, 256, device=on.device)
    x[1, 5] = bad
    values, scales = on.hadamard_quantize(x, power_of_two=power_of_two)
    assert scales[1].isnan().all()
    assert not values[1].float().any()
    others = values.view(torch.uint8)[::2].contiguous().view(values.dtype), scales[::2].contiguous()
    assert_same_bits(others, quantize(on.hadamard(x[::2]), 128, power_of_two))


@every_backend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_shape_and_strides(layout, on):
    x = LAYOUTS[layout](torch.randn(3, 5, 160, device=on.device))
    with poisoned_allocations():
        got = on.hadamard_quantize(x, block=32)
    assert_same_bits(got, quantize(on.hadamard(x), 32, False))


@every_backend
@both_roundings
def test_float16s_of_every_size_are_divided_and_rounded_as_pytorch_does(power_of_two, on):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    values = values[values.isfinite()].repeat(4)
    x = torch.stack([values, values[torch.randperm(len(values))]], 1).to(on.device)
    x = x[:: 1 if x.is_cuda or on.backend == "torch" else 61]
    got = on.hadamard_quantize(x, 0.5, block=2, power_of_two=power_of_two)
    assert_same_bits(got, quantize(on.hadamard(x, 0.5), 2, power_of_two))


@pytest.mark.parametrize("width", [128, 640])
def test_rows_are_right_across_chunks(width):
    x = torch.randn(2 * (_torch._CPU_CHUNK // width) + 1, width).bfloat16()
    with poisoned_allocations():
        got = sw.hadamard_quantize(x)
    assert_same_bits(got, quantize(sw.hadamard(x), 128, False))


@pytest.mark.parametrize(
    ("width", "block", "error", "message"),
    [
        (2880, 128, ValueError, "block is 128, and must divide x's width, 2,880; try block=64, or block=2880"),
        (64, 128, ValueError, "block is 128, and must divide x's width, 64"),
        (128, 0, ValueError, "block is 0, and must divide"),
        (128, -64, ValueError, "block is -64"),
        (128, 64.0, TypeError, "block must be an int, not 64.0"),
        (128, True, TypeError, "block must be an int, not True"),
    ],
)
def test_a_bad_block_is_named(width, block, error, message):
    with pytest.raises(error, match=message):
        sw.hadamard_quantize(torch.ones(width), block=block)


def test_a_gradient_is_refused_not_dropped():
    x = torch.randn(128, requires_grad=True)
    with pytest.raises(ValueError, match="x requires a gradient, and hadamard_quantize has none"):
        sw.hadamard_quantize(x)
    with torch.no_grad():
        assert_same_bits(sw.hadamard_quantize(x), quantize(sw.hadamard(x), 128, False))
