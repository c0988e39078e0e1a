"""`hadamard`'s values, derivatives and errors."""

import functools
import math

import pytest
import torch

import spanwise as sw
from spanwise.hadamard import _torch
from spanwise.platform._choice import target_for
from tests.hadamard import reference
from tests.hadamard.cases import KERNEL, LAYOUTS, assert_rounded_once, every_backend, every_device
from tests.hadamard.reference import integers
from tests.helpers import poisoned_allocations

MODEL_WIDTHS = [128, 2880, 3072, 4096, 5120, 5376, 11008, 13824, 14336, 17408, 18944, 25600, 28672, 29568, 65536]
# One of each construction: Sylvester, Paley II, the two of Williamson, a doubled one, Paley I and a prime power.
SMALL_WIDTHS = [1, 8, 12, 20, 28, 40, 44, 52]


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [*MODEL_WIDTHS, 2048, 8192, 16384, 32768])
def test_both_directions_are_accurate(width, dtype, on):
    x = torch.randn(2, width, device=on.device).to(dtype)
    for inverse in (False, True):
        got = on.hadamard(x, inverse=inverse)
        assert got.dtype == dtype
        assert_rounded_once(got, reference.product(x.double(), transposed=inverse) / math.sqrt(width))


@every_device
@pytest.mark.parametrize("width", MODEL_WIDTHS)
def test_float64_has_at_most_twice_the_error_of_dense_products(width, device):
    # No wider float can be the reference, so the values are integers, whose sums int64 holds exactly.
    x = torch.randint(-(2**52), 2**52, (2, width), device=device)
    high, low = (x >> 26).double(), (x % 2**26).double()
    for inverse in (False, True):
        product = functools.partial(reference.product, transposed=inverse)
        exact = (product(high).long() << 26) + product(low).long()
        got, plain = sw.hadamard(x.double(), 1 / width if inverse else 1, inverse=inverse), product(x.double())
        assert got.dtype == torch.float64
        assert (got.long() - exact).abs().max() <= 2 * (plain.long() - exact).abs().max()


@pytest.mark.parametrize("width", [*SMALL_WIDTHS, 14336, 28672])
def test_the_default_scale_keeps_inner_products(width):
    x = torch.eye(width, dtype=torch.float64) if width < 100 else torch.randn(4, width, dtype=torch.float64)
    y = sw.hadamard(x)
    torch.testing.assert_close(y @ y.T, x @ x.T, rtol=0, atol=1e-13 * width)


@pytest.mark.parametrize("scale", [None, 1, -0.3])
@pytest.mark.parametrize("width", [*SMALL_WIDTHS, 11008])
def test_the_inverse_undoes_the_call_with_the_same_scale(width, scale):
    x = torch.randn(3, width, dtype=torch.float64)
    torch.testing.assert_close(sw.hadamard(sw.hadamard(x, scale), scale, inverse=True), x, rtol=0, atol=1e-13)


@pytest.mark.parametrize("scale", [0, 3, -0.25])
def test_the_scale_multiplies_the_result(scale):
    x = integers(3, 80)
    assert torch.equal(sw.hadamard(x, scale), reference.product(x) * scale)


@every_backend
@pytest.mark.parametrize("width", [4096, 5120, 11008])
def test_large_float16_values_do_not_overflow_on_the_way(width, on):
    signs = torch.randn(2, width, device=on.device).sign()
    # The second row is constant, so that its sums pile up in a few elements.
    x = torch.stack([signs[0], signs[1].abs()]).half() * 65504
    got = on.hadamard(x, 1 / width)
    assert_rounded_once(got, reference.product(x.double()) / width)


@every_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("width", [256, 160, 2560])
def test_a_value_that_is_not_finite_fills_its_row_and_no_other(width, bad, on):
    x = integers(3, width, device=on.device)
    expected = reference.product(x)
    x[1, 7] = bad
    got = on.hadamard(x, 1)
    assert not got[1].isfinite().any()
    assert torch.equal(got[::2], expected[::2])


@every_backend
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 256, 20, 80])
def test_any_shape_and_strides_give_a_fresh_contiguous_result(width, layout, on):
    x = LAYOUTS[layout](integers(3, 5, width, device=on.device))
    before = x.clone()
    with poisoned_allocations():
        got = on.hadamard(x, 1)
    assert got.is_contiguous()
    assert torch.equal(got, (x.double() @ reference.matrix(width).to(on.device).T).float())
    got.fill_(1000)
    assert torch.equal(x, before)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [2560, 4096])
def test_a_row_that_fills_a_program_takes_any_strides(width, layout):
    x = LAYOUTS[layout](integers(3, 2, width, device=KERNEL.device))
    with poisoned_allocations():
        assert torch.equal(KERNEL.hadamard(x, 1), reference.product(x))


@pytest.mark.parametrize("width", [2, 512, 1280, 65536])
def test_rows_are_right_across_chunks(width):
    x = integers(2 * (_torch._CPU_CHUNK // width) + 1, width)
    with poisoned_allocations():
        assert torch.equal(sw.hadamard(x, 1), reference.product(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "width",
    sorted({*(2**m for m in range(17)), 12, 24, 20, 320, 28, 896, 44, 104, 924, 1020 * 64, 2560, 6144, 20480, 24576}),
)
def test_the_kernel_is_exact_on_integers_in_every_kind_of_tile(width, dtype):
    from spanwise.hadamard._triton._tiles import choose_tile

    tile = choose_tile(target_for("triton", torch.device(KERNEL.device)), width, reference.WIDTHS[width], dtype)
    x = integers(2 * tile.rows + 1, width, device=KERNEL.device)
    with poisoned_allocations():
        got = KERNEL.hadamard(x.to(dtype), 1)
    assert torch.equal(got, reference.product(x).to(dtype))


@pytest.mark.gpu
def test_the_kernel_reaches_past_two_billion_elements():
    for width in (128, 4096):
        x = torch.zeros(2**31 // width + 3, width, dtype=torch.bfloat16, device="cuda")
        x[-2:] = integers(2, width, device="cuda")
        assert torch.equal(KERNEL.hadamard(x, 1)[-2:], reference.product(x[-2:].float()).bfloat16())


def test_a_back_end_that_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="backend is 'hopper', and must be None, 'triton' or 'torch'"):
        sw.hadamard(torch.ones(4), backend="hopper")
    with pytest.raises(ValueError, match=r"backend='triton' cannot serve this call: .* not float64"):
        sw.hadamard(torch.ones(4, dtype=torch.float64, device=KERNEL.device), backend="triton")


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("width", SMALL_WIDTHS)
def test_first_and_second_derivatives(width, inverse):
    x = torch.randn(width, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: sw.hadamard(x, 0.7, inverse=inverse), x)
    assert torch.autograd.gradgradcheck(lambda x: sw.hadamard(x, 0.7, inverse=inverse).sin(), x, fast_mode=True)


@every_backend
@pytest.mark.parametrize("width", [12, 20, 28, 40, 14336, 28672])
def test_the_gradient_uses_the_transpose_and_its_own_gradient_the_matrix(width, on):
    x, dout, ddx = (integers(2, width, device=on.device).requires_grad_() for _ in range(3))
    (dx,) = torch.autograd.grad(on.hadamard(x, 2), x, dout, create_graph=True)
    assert torch.equal(dx, 2 * reference.product(dout, transposed=True))
    assert torch.equal(torch.autograd.grad(dx, dout, ddx)[0], 2 * reference.product(ddx))


@pytest.mark.parametrize("call", [sw.hadamard, sw.hadamard_quantize])
@pytest.mark.parametrize(
    ("x", "scale", "error", "message"),
    [
        ([1.0, 2.0], None, TypeError, "x must be a tensor, not list"),
        (torch.ones(128, dtype=torch.int32), None, TypeError, "x is torch.int32, and must be torch.bfloat16 or"),
        (torch.ones(128, dtype=torch.complex64), None, TypeError, "x is torch.complex64"),
        (torch.ones(()), None, ValueError, r"x has shape \[\], and must be \[..., width\]"),
        (torch.ones(2, 0), None, ValueError, "width 0, .* is 1$"),
        (torch.ones(3), None, ValueError, "width 3, which has no Hadamard matrix here; .* is 2 or 4$"),
        (torch.ones(0, 6), None, ValueError, "width 6, .* is 4 or 8$"),
        (torch.ones(172), None, ValueError, "width 172, .* is 168 or 176$"),
        (torch.ones(13696), None, ValueError, "width 13,696, .* is 13,568 or 13,760$"),
        (torch.ones(65537), None, ValueError, "width 65,537, over the limit of 65,536; .* is 65,536$"),
        (torch.ones(2**17), None, ValueError, "width 131,072, over the limit of 65,536"),
        (torch.ones(128), math.nan, ValueError, "scale is nan, and must be finite"),
        (torch.ones(128), math.inf, ValueError, "scale is inf, and must be finite"),
        (torch.ones(128), True, TypeError, "scale must be a Python number, not bool"),
        (torch.ones(128), torch.ones(()), TypeError, "scale must be a Python number, not Tensor"),
    ],
)
def test_bad_arguments_are_named(call, x, scale, error, message):
    with pytest.raises(error, match=message):
        call(x, scale)


def test_a_scale_of_zero_has_no_inverse():
    with pytest.raises(ValueError, match="scale is 0, and must not be 0 with inverse=True"):
        sw.hadamard(torch.ones(4), 0, inverse=True)
