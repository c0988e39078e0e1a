"""The collectives' arithmetic and errors, with no group."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from tests.helpers import KERNEL_DEVICE

MATMULS = pytest.mark.parametrize("call", [sw.all_gather_matmul, sw.matmul_reduce_scatter])
on_each_path = pytest.mark.parametrize(
    ("backend", "device"),
    [("torch", "cpu"), pytest.param("torch", "cuda", marks=pytest.mark.gpu), ("triton", KERNEL_DEVICE)],
)


@on_each_path
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (3, 50, 7), (17, 2100, 24), (384, 64, 40), (0, 4, 4), (2, 0, 3)])
@pytest.mark.parametrize("is_k_major", [False, True])
def test_int8_sums_are_exact_at_any_size(backend, device, m, k, n, is_k_major):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((m, k), (k, n)))
    # The running sum passes 2**24, and comes back.
    x[:1], w[:, :1] = 127, 127 - 254 * (torch.arange(k)[:, None] >= k // 2)
    w = w.T.contiguous().T if is_k_major else w
    got = sw.all_gather_matmul(x.to(device), w.to(device), None, out_dtype=torch.float32, backend=backend)
    assert torch.equal(got.cpu(), (x.long() @ w.long()).float())


@on_each_path
@MATMULS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn], ids=str)
def test_the_bias_follows_the_scales_and_the_result_is_rounded_once(backend, device, call, dtype):
    """Small whole numbers and powers of two, so that only the last step rounds."""
    if (backend, device, dtype) == ("triton", "cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter gets bfloat16 wrong")
    x, w = (torch.randint(-8, 9, shape, device=device).float() for shape in ((2, 5, 300), (300, 9)))
    x_scale, w_scale = (-(2.0 ** torch.randint(-2, 2, shape, device=device)) for shape in ((2, 5, 1), (1, 9)))
    bias = torch.arange(9.0, device=device) / 4
    # The interpreter cannot round to bfloat16, the default.
    out_dtype = torch.float16 if (backend, device) == ("triton", "cpu") else None
    options = {"bias": bias, "x_scale": x_scale, "w_scale": w_scale, "out_dtype": out_dtype, "backend": backend}
    got = call(x.to(dtype), w.to(dtype), None, **options)
    assert got.dtype == (out_dtype or (torch.float16 if dtype == torch.float16 else torch.bfloat16))
    assert torch.equal(got, (x.double() @ w.double() * x_scale * w_scale + bias).to(got.dtype))


@MATMULS
def test_autocast_and_second_derivatives(call):
    x, w, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2, 4), (4, 5), (5,)))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, w, bias: call(x, w, None, bias=bias), (x, w, bias))
    with torch.autocast("cpu", torch.bfloat16):
        got = call(x.float(), w.float(), None, bias=bias)
    assert torch.equal(got, call(x.float().bfloat16(), w.float().bfloat16(), None, bias=bias))


def test_opcheck():
    x, w, ops = torch.randn(4, 1, 3, requires_grad=True), torch.randn(3, 5, requires_grad=True), torch.ops.spanwise
    torch.library.opcheck(ops.exchange, ([x, torch.arange(3)[None]], "", None))
    torch.library.opcheck(
        ops.merge_across, (torch.randn(2, 3, 4, 5), torch.randn(2, 4, 3), torch.randn(4), "", 1, None)
    )
    arguments = (torch.randn(4, 3, requires_grad=True), w, torch.randn(5), None, None, x.dtype, "", 1, None)
    torch.library.opcheck(ops.all_gather_matmul, (*arguments, False))
    torch.library.opcheck(ops.matmul_reduce_scatter, arguments)


X, W = torch.zeros(2, 3, 4), torch.zeros(4, 5)


@MATMULS
@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"x": X[0, 0]}, ValueError, r"x has shape \[4\]"),
        ({"x": X.int()}, TypeError, "x is torch.int32"),
        ({"w": W.T}, ValueError, r"w has shape \[5, 4\], and must be \[k 4, n\]"),
        ({"w": W.half()}, TypeError, "w is torch.float16"),
        ({"w": W.to("meta")}, ValueError, "w is on meta"),
        ({"bias": torch.zeros(4)}, ValueError, "bias has shape"),
        ({"x_scale": torch.ones(6, 1)}, ValueError, r"x_scale has shape \[6, 1\], and must be \[2, 3, 1\]"),
        ({"w_scale": torch.ones(5)}, ValueError, r"w_scale has shape \[5\], and must be \[1, 5\]"),
        ({"w_scale": torch.ones(1, 5).half()}, TypeError, "w_scale is torch.float16"),
        ({"w_scale": torch.ones(1, 5, requires_grad=True)}, ValueError, "w_scale requires a gradient"),
        ({"x": torch.zeros(1, 2**17).char(), "w": torch.zeros(2**17, 1).char()}, ValueError, "int32 holds"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
        ({"backend": "hopper"}, ValueError, "backend is 'hopper', and must be None, 'triton' or 'torch'"),
        ({"backend": "triton"}, ValueError, "cannot serve this call: its matmuls take .* not torch.float32"),
        ({"group": 2}, TypeError, "group must be"),
    ],
)
def test_bad_matmul_arguments_are_named(call, change, error, cause):
    with pytest.raises(error, match=cause):
        call(**{"x": X, "w": W, "group": None} | change)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sw.exchange(group=None), "at least one tensor"),
        (lambda: sw.exchange(W[:1], W, group=None), r"tensors\[1\] has shape \[4, 5\], and must be \[..., 1, n\]"),
        (lambda: sw.merge_across(X[None], X[None, ..., 0], None), "lse has shape"),
        (lambda: sw.merge_across(X[None], X[None, ..., 0].mT, None, sinks=W[0]), "sinks has shape"),
    ],
)
def test_other_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.gpu
@MATMULS
@pytest.mark.parametrize("has_bias", [False, True])
def test_one_rank_takes_the_kernel_only_if_there_is_something_to_fuse(call, has_bias):
    from spanwise.collectives._staging import _gather

    x = torch.ones(16, 16, dtype=torch.bfloat16, device="cuda")
    with mock.patch.object(_gather, "launch", wraps=_gather.launch) as launch:
        assert (call(x, x, None, bias=x[0] if has_bias else None) == 16 + has_bias).all()
    assert launch.called == has_bias
