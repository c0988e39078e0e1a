import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import spanwise as sw
from spanwise.compat.sdpa import scaled_dot_product_attention as ours
from tests.helpers import DEVICES


def with_gradients(call, tensors, *args, **kwargs):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = call(*leaves, *args, **kwargs)
    return out.detach(), *torch.autograd.grad(out.sum(), leaves)


@pytest.mark.parametrize(
    ("shapes", "mask_shape", "options"),
    [
        ([(2, 3, 9, 8)] * 3, None, {"is_causal": True, "scale": 0.7}),
        ([(2, 3, 5, 8), (2, 3, 9, 8), (2, 3, 9, 4)], None, {"is_causal": True}),
        ([(2, 3, 9, 8), (2, 3, 5, 8), (2, 3, 5, 4)], None, {"is_causal": True}),
        ([(2, 6, 9, 8), (2, 2, 7, 8), (2, 2, 7, 8)], (2, 6, 9, 7), {"enable_gqa": True}),
        ([(2, 3, 9, 8), (1, 1, 7, 8), (2, 1, 7, 8)], (9, 7), {}),
        ([(2, 3, 9, 8)] * 3, (2, 1, 1, 9), {}),
        ([(2, 3, 9, 8)] * 3, (3, 9, 1), {}),
        ([(2, 4, 3, 9, 8)] * 3, (4, 1, 9, 9), {}),
        ([(3, 9, 8)] * 3, (3, 9, 9), {}),
        ([(9, 8)] * 3, None, {}),
    ],
)
def test_equals_pytorch(shapes, mask_shape, options):
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    mask = mask_shape and torch.rand(mask_shape) < 0.6
    torch.testing.assert_close(*(with_gradients(call, tensors, mask, **options) for call in (ours, theirs)))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("q_len", "k_len"), [(5, 9), (9, 9), (9, 5)])
def test_takes_pytorchs_causal_biases(device, q_len, k_len):
    tensors = [torch.randn(2, 3, length, 8, dtype=torch.float64) for length in (q_len, k_len, k_len)]
    for bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, k_len - q_len)):
        got = with_gradients(ours, [x.to(device) for x in tensors], bias(q_len, k_len))
        expected = with_gradients(theirs, tensors, torch.ones(q_len, k_len).tril(diagonal).bool())
        torch.testing.assert_close(got, expected, check_device=False)


def test_a_compiled_call_tells_the_causal_biases_apart():
    compiled, q, k = torch.compile(ours, fullgraph=True, backend="eager"), torch.randn(2, 5, 8), torch.randn(2, 9, 8)
    for bias in (causal_lower_right(5, 9), causal_upper_left(5, 9)):
        assert torch.equal(compiled(q, k, k, bias), ours(q, k, k, bias))


def test_a_causal_bias_excludes_is_causal_as_in_pytorch():
    with pytest.raises(ValueError, match="only one of them"):
        ours(*torch.zeros(3, 1, 2, 9, 8), causal_lower_right(9, 9), is_causal=True)


def test_takes_a_span_mask_and_dropout():
    tensors, mask = torch.randn(3, 1, 2, 40, 8), sw.masks.documents([15, 25], causal=False)
    torch.testing.assert_close(ours(*tensors, mask, is_causal=True), theirs(*tensors, mask.to_dense().tril()))
    weights = ours(tensors[0] * 0, tensors[1], torch.eye(40), dropout_p=0.5)
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 2 / 40]))


@pytest.mark.parametrize(
    ("key_shape", "mask", "error", "cause"),
    [
        ((1, 4, 9, 8), torch.zeros(9, 9), TypeError, "scores to add are not supported"),
        ((1, 4, 9, 8), torch.ones(8, 9, dtype=torch.bool), ValueError, "must broadcast to the scores"),
        ((1, 4, 9, 8), "causal", TypeError, "attn_mask must be"),
        ((1, 4, 9, 8), causal_lower_right(4, 9), ValueError, "for 4 queries and 9 keys, and needs 9 and 9"),
        ((1, 2, 9, 8), None, ValueError, "enable_gqa=True"),
        ((8,), None, ValueError, "key has shape"),
    ],
)
def test_bad_arguments_are_named(key_shape, mask, error, cause):
    with pytest.raises(error, match=cause):
        ours(torch.zeros(1, 4, 9, 8), torch.zeros(key_shape), torch.zeros(key_shape), mask)


def _ring_matches(rank, device, tensors, exact, own_errors, is_causal, atol, rtol):
    tensors = tensors.to(device)
    on_one_device = list(with_gradients(ours, tensors.float(), is_causal=is_causal))
    calls = (ours, torch.compile(ours, fullgraph=True, backend="aot_eager"))
    for kind, strategy, call in itertools.product(("contiguous", "zigzag"), ("ring", "gather"), calls):
        placement = getattr(sw.Placement, kind)(tensors.shape[3], dist.group.WORLD, strategy=strategy)
        got = with_gradients(call, placement.shard(tensors, 3), is_causal=is_causal, placement=placement)
        got = [placement.unshard(x, 2).float() for x in got]
        torch.testing.assert_close(got, on_one_device, atol=atol, rtol=rtol)
        for x, truth, own_error in zip(got, exact, own_errors, strict=True):
            torch.testing.assert_close(x.cpu().double(), truth, atol=atol + own_error, rtol=rtol)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_pytorchs_ring_attention_cases(rank_pool, device, dtype, is_causal):
    """The shapes, inputs, loss and tolerances of PyTorch's own test of its ring attention.

    That test compares a function across ranks with itself on one device. This one also compares with SDPA in float64.
    The tolerances are for the distance from SDPA, and in float32 they are as small as SDPA's own error. So there, that
    error is added to them.
    """
    world_size = 2
    atol, rtol = (2e-6, 1e-5) if dtype == torch.float32 else (8e-3 * world_size, 1e-3 * world_size)
    torch.manual_seed(10)
    tensors = torch.rand(3, 8, 8, 1024 * world_size, 32, dtype=dtype)

    def sdpa_in(dtype):
        # A batch entry at a time, since on a GPU SDPA in float64 holds every score.
        entries = (with_gradients(theirs, x.to(device, dtype), is_causal=is_causal) for x in tensors.split(1, 1))
        return [torch.cat(parts).cpu() for parts in zip(*entries, strict=True)]

    exact, own_errors = sdpa_in(torch.float64), [0.0] * 4
    if dtype == torch.float32:
        own_errors = [float((x - truth).abs().max()) for x, truth in zip(sdpa_in(dtype), exact, strict=True)]
    arguments = (device, tensors, exact, own_errors, is_causal, atol, rtol)
    rank_pool.run(_ring_matches, world_size, *arguments, device=device, timeout=900)


def _with_pytorchs_masks(rank):
    torch.manual_seed(0)
    tensors, visible = torch.randn(3, 2, 2, 41, 8, dtype=torch.float64), torch.rand(2, 1, 41, 41) < 0.5
    placement = sw.Placement.zigzag(41, dist.group.WORLD)
    got = with_gradients(ours, placement.shard(tensors, 3), visible, is_causal=True, placement=placement)
    expected = with_gradients(theirs, tensors, visible.tril())
    torch.testing.assert_close([placement.unshard(x, 2) for x in got], list(expected))
    expected = with_gradients(theirs, tensors, is_causal=True)
    for bias in (causal_lower_right, causal_upper_left):
        got = with_gradients(ours, placement.shard(tensors, 3), bias(41, 41), placement=placement)
        torch.testing.assert_close([placement.unshard(x, 2) for x in got], list(expected))


def test_a_bool_mask_and_a_causal_bias_across_ranks(rank_pool):
    rank_pool.run(_with_pytorchs_masks, 2)
