"""The all-reduces with no group, and over `torch.distributed`. Their kernel's ranks are in the other files."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import spanwise as sw
from spanwise._kernels.torch_fp8 import quantize, scale_blocks
from spanwise.collectives._staging._protocol import shots_for
from tests.collectives import problems
from tests.collectives.problems import same_bits
from tests.collectives.test_one_rank import on_each_path
from tests.helpers import KERNEL_DEVICE

E4M3 = torch.float8_e4m3fn


@on_each_path
def test_one_rank_adds_norms_and_quantises(backend, device):
    for case in problems.reductions(1, device, backend):
        case.check(0, case.run(0, None, backend))


@on_each_path
def test_fp8_has_the_bits_of_a_separate_quantiser(backend, device):
    x, residual, weight = (torch.randn(shape, device=device).half() for shape in ((5, 520), (5, 520), (520,)))
    x[1], residual[1], x[2, 7], x[3, 9] = 0, 0, torch.nan, torch.inf
    normed, hidden = sw.all_reduce_rms_norm(x, residual, weight, None, backend=backend)
    (values, scales), same = sw.all_reduce_rms_norm(x, residual, weight, None, quantize=True, backend=backend)
    assert normed.isfinite().all(1).tolist() == [True, True, False, False, True] and same_bits(hidden, same)
    scaled, steps = scale_blocks(normed.float())
    assert same_bits(values, scaled.to(E4M3))
    torch.testing.assert_close(scales, steps[:, None], rtol=0, atol=0, equal_nan=True)

    scale = torch.tensor(0.004, device=device)
    torch.ops.spanwise.all_reduce_into(x, residual, weight, 1e-6, scale, 0.0, None, None, values, None, "", backend)
    assert same_bits(values.view(torch.uint8), quantize(normed, scale, 1.0))


@on_each_path
def test_results_may_overwrite_the_inputs_and_have_any_strides(backend, device):
    x, weight = torch.randn(9, 2048, device=device).half(), torch.randn(2048, device=device)
    residual = torch.randn(2048, 9, device=device).T
    expected = sw.all_reduce_rms_norm(x, residual, weight, None, backend=backend)
    torch.ops.spanwise.all_reduce_into(x, residual, weight, 1e-6, None, 0.0, x, residual, None, None, "", backend)
    assert all(map(same_bits, (x, residual.contiguous()), expected))


@on_each_path
def test_the_sum_is_a_new_tensor_that_may_be_changed_in_place(backend, device):
    x = torch.ones(3, 8, device=device, requires_grad=True)
    total = sw.all_reduce(x, None, backend=backend)
    total *= 2
    assert (torch.autograd.grad(total.sum(), x)[0] == 2).all() and (x == 1).all()


def test_the_rule_for_shots():
    assert [shots_for(tokens * 16384, size) for size, tokens in ((2, 1024), (4, 48), (8, 16))] == [1, 1, 1]
    assert [shots_for(tokens * 16384, size) for size, tokens in ((4, 49), (8, 17))] == [2, 2]


def test_derivatives_of_both_results():
    x, residual, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2, 5),) * 2 + (5,)
    )
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(functools.partial(sw.all_reduce_rms_norm, group=None, eps=0.1), (x, residual, weight))
        assert check(functools.partial(sw.all_reduce, group=None), (x,))


def test_opcheck():
    x, residual, weight = (torch.randn(shape, device=KERNEL_DEVICE) for shape in ((3, 8), (3, 8), (8,)))
    ops, leaves = torch.ops.spanwise, [each.clone().requires_grad_() for each in (x, residual, weight)]
    torch.library.opcheck(ops.all_reduce, (leaves[0].T, "", None))
    torch.library.opcheck(ops.all_reduce_rms_norm, (*leaves, 1e-6, False, "", None))
    # The other checks compare tensors, which PyTorch cannot do in FP8.
    torch.library.opcheck(
        ops.all_reduce_rms_norm, (x, residual, weight, 1e-6, True, "", None), test_utils="test_faketensor"
    )
    outputs = (torch.empty_like(x), torch.empty_like(x), None, None)
    torch.library.opcheck(ops.all_reduce_into, (x, residual, weight, 1e-6, None, 0.0, *outputs, "", None))


def test_autocast_changes_nothing_and_a_checkpoint_can_keep_the_results():
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 8), (3, 8), (8,))]
    op = torch.ops.spanwise.all_reduce_rms_norm.default

    def loss(*inputs):
        return sw.all_reduce_rms_norm(*inputs, None)[0].sin().sum()

    def policy(ctx, each, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if each is op else CheckpointPolicy.PREFER_RECOMPUTE

    expected = torch.autograd.grad(loss(*leaves), leaves)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with torch.autocast("cpu", torch.bfloat16):
        kept = checkpoint(loss, *leaves, use_reentrant=False, context_fn=contexts)
    with mock.patch("spanwise.collectives._norm.fill", side_effect=AssertionError("it ran again")):
        assert all(map(torch.equal, torch.autograd.grad(kept, leaves), expected))


X, WEIGHT = torch.ones(2, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: sw.all_reduce([1.0], None), TypeError, "x must be a tensor"),
        (lambda: sw.all_reduce(X.long(), None), TypeError, "x is torch.int64"),
        (lambda: sw.all_reduce(X, 2), TypeError, "group must be"),
        (lambda: sw.all_reduce(X, None, backend="nccl"), ValueError, "nccl"),
        (lambda: sw.all_reduce(X.double(), None, backend="triton"), ValueError, "x is float64"),
        (lambda: sw.all_reduce_rms_norm(X, X[0], WEIGHT, None), ValueError, r"residual has shape \[8\]"),
        (lambda: sw.all_reduce_rms_norm(X, X.half(), WEIGHT, None), TypeError, "residual is torch.float16"),
        (lambda: sw.all_reduce_rms_norm(X, None, WEIGHT, None), TypeError, "residual must be a tensor"),
        (lambda: sw.all_reduce_rms_norm(X, X, WEIGHT[:7], None), ValueError, r"must be \[width 8\]"),
        (lambda: sw.all_reduce_rms_norm(X, X, WEIGHT.to("meta"), None), ValueError, "weight is on meta"),
        (lambda: sw.all_reduce_rms_norm(X[0, 0], X[0, 0], WEIGHT, None), ValueError, "width of at least 1"),
        (lambda: sw.all_reduce_rms_norm(X, X, WEIGHT, None, eps=-1), ValueError, "eps is -1"),
        (lambda: sw.all_reduce_rms_norm(X, X, WEIGHT, None, eps=None), TypeError, "eps"),
        (lambda: sw.all_reduce_rms_norm(X, X, torch.nn.Parameter(WEIGHT), None, quantize=True), ValueError, "no_grad"),
    ],
)
def test_bad_arguments_are_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def check_gradients(rank, size, group, device, backend):
    """Each rank has a loss of its own, and one device differentiates their sum."""
    torch.manual_seed(0)
    shapes = ((size, 3, 40), (size, 3, 40), (size, 40))
    leaves, douts = [torch.randn(shape).to(device).requires_grad_() for shape in shapes], torch.randn(3, size, 3, 40)
    x, residual, weight = (each.double() for each in leaves)
    hidden = residual + x.sum(0)
    results = torch.rms_norm(hidden, [40], eps=1e-6) * weight[:, None], hidden, x.sum(0).expand_as(x)
    expected = torch.autograd.grad(results, leaves, douts.to(x).unbind())

    def step(x, residual, weight):
        return *sw.all_reduce_rms_norm(x, residual, weight, group, backend=backend), sw.all_reduce(
            x, group, backend=backend
        )

    for call in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        own = [each[rank].detach().requires_grad_() for each in leaves]
        got = torch.autograd.grad(call(*own), own, douts[:, rank].to(device).unbind())
        torch.testing.assert_close(got, tuple(each[rank] for each in expected))


def _over_collectives(rank, size, device):
    torch.manual_seed(0)
    group = dist.group.WORLD
    large = problems.Reduction(size, device, torch.bfloat16, (257, 3073), torch.bfloat16)
    assert shots_for(large.xs[0].nbytes, size) == 2
    for case in (
        *problems.reductions(size, device, "torch"),
        large,
        problems.Reduction(size, device, torch.float64, (3,)),
    ):
        case.check(rank, case.run(rank, group, "torch"))
    check_gradients(rank, size, group, device, "torch")
    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for x in (torch.ones(2 + (rank == 1)), torch.ones(2, requires_grad=rank == 1)):
            with pytest.raises(ValueError, match="ranks disagree"):
                sw.all_reduce(x.to(device), group, backend="torch")
    return rank


@pytest.mark.slow_except("3-cpu")
@pytest.mark.parametrize(("size", "device"), [(3, "cpu"), (8, "cpu"), pytest.param(3, "cuda", marks=pytest.mark.gpu)])
def test_torch_distributed_gives_the_same_sums(rank_pool, size, device):
    assert rank_pool.run(_over_collectives, size, size, device, device=device) == list(range(size))
