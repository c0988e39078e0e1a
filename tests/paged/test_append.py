import pytest
import torch

import spanwise as sw
from tests.helpers import over
from tests.paging import E4M3, SETUPS, TORCH, TRITON, assert_same_bits, every_backend, portable

# The emulator cannot run the append kernel's 64-bit divisions.
pytestmark = pytest.mark.hardware

PAGES, KV_HEADS = 5, 3


def quantized(x, scale):
    """By search among the codes: the nearest, and of two the even one."""
    numbers = torch.arange(127).byte().view(E4M3).double()
    scaled = (x.cpu().float() / torch.as_tensor(scale, dtype=torch.float32).cpu().reshape(-1, 1)).double()
    size, middles = scaled.abs().contiguous(), (numbers[1:] + numbers[:-1]) / 2
    lower, upper = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    codes = torch.where(lower % 2 == 0, lower, upper) + 128 * scaled.signbit()
    return codes.masked_fill(~x.cpu().isfinite(), 0x7F).byte().to(x.device)


def new_pool(setup, page_size, is_fp8, pages=PAGES):
    """K and V side by side as in vLLM, between two pages that belong to neither."""
    pool = setup.randn(pages + 2, KV_HEADS, page_size, setup.dim + setup.v_dim).transpose(1, 2)
    return pool.to(E4M3).view(torch.uint8) if is_fp8 else pool


def caches_in(setup, pool):
    return (pool.view(E4M3) if pool.itemsize == 1 else pool)[1:-1].split([setup.dim, setup.v_dim], 3)


def new_tokens(setup, *shape):
    return setup.randn(*shape, KV_HEADS, setup.dim + setup.v_dim).split([setup.dim, setup.v_dim], -1)


def with_tokens(pool, k, v, slots, k_scale=1, v_scale=1):
    pool, page_size = pool.clone(), pool.shape[1]
    if pool.itemsize == 1:
        k, v = quantized(k, k_scale), quantized(v, v_scale)
    for slot, token in zip(slots.flatten().tolist(), torch.cat((k, v), -1).flatten(0, -3), strict=True):
        if 0 <= slot < (len(pool) - 2) * page_size:
            pool[1 + slot // page_size, slot % page_size] = token
    return pool


def check_append(setup, pool, k, v, slots, **scales):
    expected = with_tokens(pool, k, v, slots, **scales)
    assert sw.paged_append(*caches_in(setup, pool), k, v, slots, backend=setup.backend, **scales) is None
    assert_same_bits([pool], [expected])


def scales_for(setup, form):
    each = torch.tensor([[0.003, 1.0], [0.3, 0.011], [7.0, 0.05]], device=setup.device)
    scales = {"numbers": (0.003, 0.7), "one value": (each[0, 0], each[1, 1:]), "each head": each.T}.get(form, ())
    return dict(zip(("k_scale", "v_scale"), scales, strict=False))


@every_backend
@pytest.mark.parametrize("form", ["plain", "no scales", "numbers", "one value", "each head"])
@pytest.mark.parametrize(("shape", "page_size"), [((11,), 3), ((2, 7), 16), ((4,), 1)], ids=str)
def test_tokens_go_to_their_slots_and_negative_ones_nowhere(setup, form, shape, page_size):
    slots = torch.randperm(PAGES * page_size, device=setup.device)[: torch.Size(shape).numel()]
    slots[1], slots[2] = -1, -(2**40)
    pool = new_pool(setup, page_size, form != "plain")
    check_append(setup, pool, *new_tokens(setup, *shape), slots.view(shape), **scales_for(setup, form))


@over(*(setup._replace(dim=33, v_dim=7) for setup in (TORCH, TRITON)))
@pytest.mark.parametrize("form", ["plain", "each head"])
def test_odd_dims_and_strided_tokens_and_int32_slots(setup, form):
    k, v = (x.transpose(0, 1) for x in new_tokens(setup, 5, 2))
    slots = torch.randperm(15, device=setup.device)[:10].int().view(5, 2).T
    check_append(setup, new_pool(setup, 3, form != "plain"), k, v.mT.contiguous().mT, slots, **scales_for(setup, form))


@pytest.mark.slow_except("torch-")
@over(*(x._replace(dtype=torch.float16) if x == TORCH else x for x in SETUPS), TORCH._replace(dtype=torch.bfloat16))
@pytest.mark.parametrize("form", ["numbers", "each head"])
def test_every_16_bit_value_rounds_to_the_nearest_code_or_saturates_or_is_nan(setup, form):
    count, scales = -(-(2**16) // (KV_HEADS * setup.dim)), scales_for(setup, form)
    values = torch.arange(count * KV_HEADS * setup.dim, device=setup.device).short().view(setup.dtype)
    values, slots = values.view(count, KV_HEADS, -1), torch.arange(count, device=setup.device)
    # A scale of 1 meets every tie.
    scales |= {"v_scale": 1} if form == "numbers" else {}
    check_append(setup, new_pool(setup, count, True, pages=1), values, values, slots, **scales)


@every_backend
def test_a_finite_value_whose_quotient_overflows_saturates(setup):
    k, v = (torch.full_like(x, sign * 6e4) for x, sign in zip(new_tokens(setup, 1), (1, -1), strict=True))
    caches, slots = caches_in(setup, new_pool(setup, 1, True)), torch.tensor([0], device=setup.device)
    sw.paged_append(*caches, k, v, slots, k_scale=1e-36, v_scale=1e-36, backend=setup.backend)
    assert (caches[0][0].float() == 448).all() and (caches[1][0].float() == -448).all()


@every_backend
def test_the_op_skips_slots_past_the_cache(setup):
    pool, (k, v) = new_pool(setup, 4, False), new_tokens(setup, 5)
    slots = torch.tensor([PAGES * 4, PAGES * 4 - 1, 2**32 + 1, 2**63 - 1, -(2**63)], device=setup.device)
    expected = with_tokens(pool, k, v, slots)
    torch.ops.spanwise.paged_append(*caches_in(setup, pool), k, v, slots, None, None, 1.0, 1.0, setup.backend)
    assert_same_bits([pool], [expected])


@every_backend
@pytest.mark.parametrize("shape", [(0,), (0, 2), (2, 0)], ids=str)
def test_no_tokens_write_nothing(setup, shape):
    slots = torch.zeros(shape, dtype=torch.int64, device=setup.device)
    check_append(setup, new_pool(setup, 4, False), *new_tokens(setup, *shape), slots)


@portable
def test_a_slot_past_two_to_the_31_elements(setup):
    (k, v), width = new_tokens(setup, 1), setup.dim + setup.v_dim
    pool = k.new_empty(2**31 // (16 * KV_HEADS * width) + 4, 16, KV_HEADS, width, dtype=torch.uint8)
    slots = torch.tensor([(len(pool) - 2) * 16 - 1], device=setup.device)
    sw.paged_append(*caches_in(setup, pool), k, v, slots, backend=setup.backend)
    assert torch.equal(pool[-2, -1], quantized(torch.cat((k, v), 2), 1)[0])


@every_backend
@pytest.mark.parametrize("is_fp8", [False, True])
def test_each_repeated_call_writes_its_own_tokens_and_tells_autograd(setup, is_fp8):
    pool = new_pool(setup, 4, is_fp8)
    for slot in range(4):
        caches = caches_in(setup, pool)
        versions, (k, v) = [x._version for x in caches], new_tokens(setup, 1)
        slots = torch.tensor([slot], device=setup.device)
        expected = with_tokens(pool, k, v, slots)
        sw.paged_append(*caches, k, v, slots, backend=setup.backend)
        assert torch.equal(pool, expected) and all(x._version > old for x, old in zip(caches, versions, strict=True))
