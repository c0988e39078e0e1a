"""The collectives on real processes. Each count of ranks runs all the checks."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import spanwise as sw
from spanwise.compat.torch_npu import npu_all_gather_base_mm
from tests.decoding import HOPPER, SCALE, TORCH, assert_attends, visibility


def draw(device, *shape, dtype=torch.float64):
    """Every rank draws the same."""
    return torch.randn(shape).to(device, dtype)


def check_exchange(rank, size, group, device):
    shapes = {
        torch.bfloat16: (3, size, 5),
        torch.float32: (2, 1, size, 2),
        torch.uint8: (size, 1),
        torch.int64: (0, size, 4),
    }
    # Any bits, NaNs among them.
    everyone = [
        torch.randint(256, (size, *shape[:-1], 16 * shape[-1]), dtype=torch.uint8)
        .to(device)
        .view(dtype)[..., : shape[-1]]
        for dtype, shape in shapes.items()
    ]
    for got, x in zip(sw.exchange(*(x[rank] for x in everyone), group=group), everyone, strict=True):
        expected = x.select(-2, rank).movedim(0, -2)
        assert got.shape == expected.shape and got.dtype == x.dtype
        assert not got.numel() or torch.equal(*(y.flatten().clone().view(torch.uint8) for y in (got, expected)))


def gradients(results, leaves, weights):
    return torch.autograd.grad(sum((y * weight).sum() for y, weight in zip(results, weights, strict=True)), leaves)


def check_merge(rank, size, group, device):
    leaves = draw(device, size, 2, 3, 2 * size, 4), draw(device, size, 2, 2 * size, 3), draw(device, 2 * size)
    leaves[1][1:, 0] = -torch.inf
    outs, lses, sinks = (x.requires_grad_() for x in leaves)
    expected, own = sw.merge(outs.unbind(), lses.unbind(), sinks=sinks), slice(2 * rank, 2 * rank + 2)
    # FlashMLA marks an empty row with +inf.
    lse = lses[rank].where(lses[rank].isfinite(), torch.inf) if rank % 2 else lses[rank]
    got = sw.merge_across(outs[rank], lse, group, sinks=sinks[own])
    torch.testing.assert_close(got, (expected[0][:, :, own], expected[1][:, own]))
    weights = [draw(device, *x.shape) for x in expected]
    ours, true = (
        gradients(got, leaves, (weights[0][:, :, own], weights[1][:, own])),
        gradients(expected, leaves, weights),
    )
    for a, b, part in zip(ours, true, (rank, rank, own), strict=True):
        torch.testing.assert_close(a[part], b[part], atol=1e-6, rtol=1e-6)


def check_decode(rank, size, group, device, setup, interleave):
    """One cached token leaves most ranks empty, and four new ones after five straddle them."""
    lengths, positions = torch.tensor([1, 9, 150, 0], device=device), torch.arange(150, device=device).repeat(4, 1)
    positions[positions >= lengths[:, None]] = -1
    keys, q, sinks = (
        draw(device, *shape, dtype=setup.dtype) for shape in ((4, 150, 576), (4, 4, 2 * size, 576), (2 * size,))
    )
    width, own = -(-(150 // size + interleave) // 16), slice(2 * rank, 2 * rank + 2)
    cache, table = keys.new_full((4 * width, 16, 1, 576), torch.nan), torch.randperm(4 * width).to(device).view(4, -1)
    options = {"group": group, "interleave": interleave, "backend": setup.backend}
    sw.mla_append(cache, keys, table, positions, **options)
    got = sw.mla_decode(q[:, :, own], cache, table, lengths, scale=SCALE, sinks=sinks[own], **options)
    assert got[0].dtype == setup.dtype
    assert_attends(got, q[:, :, own], keys, visibility(lengths, 4, 150), sinks=sinks[own])
    out, boundaries = torch.empty_like(got[0]).flatten(0, 1), torch.arange(0, 17, 4, device=device)
    options |= {"cu_seqlens_q": boundaries, "sinks": sinks[own], "out": out}
    _, lse = sw.mla_decode(q[:, :, own].flatten(0, 1), cache, table, lengths, scale=SCALE, **options)
    got = out.unflatten(0, (4, 4)), lse.unflatten(1, (4, 4)).transpose(0, 1)
    assert_attends(got, q[:, :, own], keys, visibility(lengths, 4, 150), sinks=sinks[own])


def check_mlp(rank, size, group, device, is_compiled):
    """Each rank has other hidden units, and not as many."""

    def sharded(x, up, up_bias, down, down_bias):
        hidden, gathered = sw.all_gather_matmul(x, up, group, bias=up_bias, return_gathered=True)
        return sw.matmul_reduce_scatter(hidden.tanh(), down, group, bias=down_bias), gathered

    hidden = 2 * size + 1
    leaves = [
        draw(device, *shape).requires_grad_()
        for shape in ((2 * size, 3, 5), (5, hidden), (hidden,), (hidden, 4), (size, 4))
    ]
    x, up, up_bias, down, down_bias = leaves
    rows, units = slice(2 * rank, 2 * rank + 2), slice(2 * rank, 2 * rank + 2 + (rank == size - 1))
    parts = (rows, (slice(None), units), units, units, rank)
    call = torch.compile(sharded, fullgraph=True, backend="aot_eager") if is_compiled else sharded
    got = call(*(leaf[part] for leaf, part in zip(leaves, parts, strict=True)))
    expected = (x @ up + up_bias).tanh() @ down + down_bias.repeat_interleave(2, 0)[:, None]
    torch.testing.assert_close(got, (expected[rows], x))
    weights = draw(device, *expected.shape), draw(device, size, *x.shape)
    ours, true = gradients(got, leaves, (weights[0][rows], weights[1][rank])), gradients((expected, x), leaves, weights)
    for a, b, part in zip(ours, true, parts, strict=True):
        torch.testing.assert_close(a[part], b[part])


def check_results_that_only_some_ranks_use(rank, size, group, device, dtype=torch.float64, backend=None):
    """Rank 0 uses both, rank 1 the gathered x alone, and the others the product alone. All sums are exact."""
    x, w, dout, dgathered = (
        torch.randint(-2, 3, shape).to(device, dtype)
        for shape in ((2 * size, 24), (size, 24, 5), (size, 2 * size, 5), (size, 2 * size, 24))
    )
    dout[1] = dgathered[2:] = 0
    rows, used = slice(2 * rank, 2 * rank + 2), [slice(2), slice(1, 2), slice(1)][min(rank, 2)]
    leaves = x[rows].requires_grad_(), w[rank].requires_grad_()
    results = sw.all_gather_matmul(*leaves, group, return_gathered=True, backend=backend)
    dx, dw = torch.autograd.grad(results[used], leaves, (dout[rank], dgathered[rank])[used], allow_unused=True)
    assert torch.equal(dx, (dout @ w.mT + dgathered).sum(0)[rows])
    assert dw is None if rank == 1 else torch.equal(dw, x.T @ dout[rank])


def check_quantized(rank, size, group, device, dtype):
    """torch_npu's case: each rank has its own weights and scales, which may be negative."""
    x, w = (torch.randint(-10, 10, shape).to(device).double() for shape in ((size * 16, 512), (size, 512, 256)))
    x_scale, w_scale = (draw(device, *shape, dtype=torch.float32) for shape in ((size * 16, 1), (size, 1, 256)))
    own, expected = slice(16 * rank, 16 * rank + 16), x @ w * x_scale * w_scale
    options = {"w_scale": w_scale[rank], "out_dtype": torch.float16}
    left, right = x.to(dtype), w[rank].to(dtype)
    got, gathered = sw.all_gather_matmul(left[own], right, group, x_scale=x_scale[own], return_gathered=True, **options)
    assert gathered.dtype == dtype and torch.equal(gathered.double(), x)
    torch.testing.assert_close(got, expected[rank].half())
    if dtype == torch.int8:
        name = dist.group.WORLD.group_name
        for hcom, mode in ((group, "aiv"), (name, "ai_cpu")):
            scales = {"x1_scale": x_scale[own], "x2_scale": w_scale[rank], "output_dtype": torch.float16}
            theirs = npu_all_gather_base_mm(left[own], right, hcom, size, comm_mode=mode, **scales)
            assert torch.equal(theirs[0], got) and torch.equal(theirs[1], gathered)
    got = sw.matmul_reduce_scatter(left, right, group, x_scale=x_scale, **options)
    torch.testing.assert_close(got, expected.sum(0)[own].half(), atol=1e-3, rtol=1e-3)


def check_errors(rank, size, group, device):
    x = draw(device, size + 1, 4)
    with pytest.raises(ValueError, match="ranks must divide its axis 0"):
        sw.matmul_reduce_scatter(x, x.T, group)
    with pytest.raises(ValueError, match="ranks do not divide"):
        sw.merge_across(x[None, None], x[None, :, :1], group)
    is_odd, square, cache = rank == 1, x[:size, :1].expand(-1, size), x[None, :, None]
    odd_leaf, table = square.clone().requires_grad_(is_odd), torch.zeros(1, 1, dtype=torch.int32, device=device)

    def decode(length=1, **options):
        options = {"scale": 1, "v_dim": 4, "group": group} | options
        return sw.mla_decode(x[None, :2, None], cache, table, table[0] + length, **options)

    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for call, cause in (
            (lambda: sw.exchange(x[:size, : 1 + (rank == 1)], group=group), r"tensors\[0\] \[\d, 2\]"),
            (lambda: sw.all_gather_matmul(x[: 1 + (rank == 1)], x.T, group), r"x \[2, 4\]"),
            (lambda: sw.matmul_reduce_scatter(x[:size], x.T[:, : 1 + (rank == 1)], group), "n=2"),
            (lambda: sw.exchange(odd_leaf, group=group), "backward=True"),
            (lambda: sw.merge_across(odd_leaf[None, None], square[None, :, :1], group), "backward=True"),
            (lambda: sw.all_gather_matmul(square, odd_leaf, group), "dw=True"),
            (lambda: sw.all_gather_matmul(odd_leaf, square, group), "dx=True"),
            (lambda: sw.matmul_reduce_scatter(odd_leaf, square, group), "backward=True"),
            (lambda: decode(scale=1 + is_odd), "scale=2"),
            (lambda: decode(interleave=1 + is_odd), "interleave=2"),
            (lambda: decode(causal=not is_odd), "causal=False"),
            (lambda: decode(1 + is_odd), "lengths='digest"),
            (lambda: decode(draft_mask=torch.full((1, 2, 2), is_odd, device=device)), "draft_mask='digest"),
        ):
            with pytest.raises(ValueError, match=rf"(?s)the ranks disagree.*rank\(s\) \[1\]: .*{cause}"):
                call()


def check_all(rank, size, device, setup):
    torch.manual_seed(0)
    arguments = (rank, size, init_device_mesh(device, (size,)) if size == 3 else dist.group.WORLD, device)
    check_errors(*arguments)
    check_exchange(*arguments)
    check_merge(*arguments)
    for interleave in (1, 16):
        check_decode(*arguments, setup, interleave)
    for is_compiled in (False, True)[: 1 + (size <= 3)]:
        check_mlp(*arguments, is_compiled)
    check_results_that_only_some_ranks_use(*arguments)
    for dtype in (torch.int8, torch.float8_e4m3fn):
        check_quantized(*arguments, dtype)
    return rank


ON_GPU = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.slow_except("gloo-3")
@pytest.mark.parametrize(
    ("size", "setup"),
    [
        *(pytest.param(size, TORCH, id=f"torch-gloo-{size}") for size in (3, 8)),
        *(pytest.param(size, HOPPER, id=f"hopper-nccl-{size}", marks=ON_GPU) for size in (2, 4)),
    ],
)
def test_each_collective_equals_one_device(rank_pool, size, setup):
    assert rank_pool.run(check_all, size, size, setup.device, setup, device=setup.device) == list(range(size))
