"""Arguments that are refused, and the choice of a back end."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.indexer import _backends
from tests.indexer import losses, searches
from tests.indexer.searches import E4M3

Q, K, WEIGHTS = torch.zeros(2, 3, 4, 8), torch.zeros(2, 5, 8), torch.zeros(2, 3, 4)
INDICES, LSE = torch.zeros(2, 3, 6, dtype=torch.int32), torch.zeros(2, 4, 3)
CACHE, TABLE = torch.zeros(3, 4, 1, 12, dtype=torch.uint8), torch.zeros(2, 2, dtype=torch.int32)
LENGTHS, POSITIONS = torch.tensor([3, 8]), torch.arange(5).expand(2, 5)


def refusals(*cases):
    return pytest.mark.parametrize(("change", "error", "message"), cases)


def long(batch, keys):
    return {
        "q": Q[:1].expand(batch, -1, -1, -1),
        "weights": WEIGHTS[:1].expand(batch, -1, -1),
        "k": K[:1, :1].expand(batch, keys, -1),
    }


OF_QUERIES = (
    ({"q": None}, TypeError, "q must be a tensor, not NoneType"),
    ({"q": Q.int()}, TypeError, "q is torch.int32"),
    ({"q": Q.to(torch.float8_e5m2)}, TypeError, "q is torch.float8_e5m2"),
    ({"q": Q[0]}, ValueError, r"q has shape \[3, 4, 8\], and must be \[batch, queries, heads, dim\]"),
    ({"q": Q[:, :, :0]}, ValueError, "q has 0 heads"),
    ({"q": torch.zeros(2, 3, 4, 516)}, ValueError, "q has dim 516, and it must be from 1 to 512"),
    ({"weights": WEIGHTS[..., None]}, ValueError, r"weights has shape \[2, 3, 4, 1\], .*queries 3, heads 4\]"),
    ({"weights": WEIGHTS.to(E4M3)}, TypeError, "weights is torch.float8_e4m3fn"),
    ({"weights": WEIGHTS.to("meta")}, ValueError, "weights is on meta, and must be on q's device, cpu"),
    ({"topk": 0}, ValueError, "topk is 0, and must be at least 1"),
    ({"topk": -1}, ValueError, "topk is -1, and must be at least 1"),
    ({"topk": 2.0}, TypeError, "topk must be an int"),
    ({"topk": 2**24 + 1}, ValueError, "topk is 16,777,217 tokens, over the limit"),
)
OF_MASKS = (
    ({"mask": torch.ones(3, 5).bool()}, TypeError, "mask must be a Mask"),
    ({"mask": sw.masks.causal(3, 6)}, ValueError, "mask is for 3 queries and 6 keys"),
    ({"mask": sw.Mask.from_dense(torch.ones(3, 1, 3, 5).bool())}, ValueError, "mask has batch size 3"),
    ({"mask": sw.Mask.from_dense(torch.ones(1, 4, 3, 5).bool())}, ValueError, "mask has 4 heads, and needs 1:"),
)
OF_CACHES = (
    ({"cache": CACHE.half()}, TypeError, "cache is torch.float16"),
    ({"cache": CACHE[..., :8]}, ValueError, r"cache has shape \[3, 4, 1, 8\], .*bytes 12\]"),
    ({"cache": CACHE[:, :0]}, ValueError, "needs a page size of at least 1"),
    ({"cache": CACHE.repeat(1, 1, 1, 2)[..., :12]}, ValueError, "each page must be in one piece"),
    ({"cache": CACHE.new_zeros(145)[1:].view_as(CACHE)}, ValueError, "at a multiple of 4 bytes"),
    ({"cache": CACHE.new_zeros(3, 50)[:, :48].view_as(CACHE)}, ValueError, "at a multiple of 4 bytes"),
    ({"cache": CACHE[:1].expand(2**29, -1, -1, -1)}, ValueError, "cache has 2,147,483,648 keys in all, over the limit"),
    ({"block_table": TABLE.float()}, TypeError, "block_table is torch.float32"),
    ({"block_table": TABLE[:1]}, ValueError, r"block_table has shape \[1, 2\]"),
    ({"block_table": TABLE + 3}, ValueError, r"block_table\[0, 0\] is 3, but a page in use must be one of the cache's"),
    ({"block_table": TABLE[:, :1].expand(2, 2**22 + 1)}, ValueError, "block_table lists 16,777,220 tokens"),
)
OF_BACKENDS = ({"backend": "cudnn"}, ValueError, "'hopper', 'triton'")


@refusals(
    *OF_QUERIES,
    *OF_MASKS,
    OF_BACKENDS,
    ({"k": K.half()}, TypeError, "k is torch.float16, and must match q's torch.float32"),
    ({"k": K[:, :, None]}, ValueError, r"k has shape \[2, 5, 1, 8\], and must be \[batch 2, keys, dim 8\]"),
    ({"k": K[..., :4]}, ValueError, r"k has shape \[2, 5, 4\]"),
    (long(2, 2**24 + 1), ValueError, "k's length is 16,777,217 tokens, over the limit"),
    (long(128, 2**24), ValueError, "k has 2,147,483,648 keys in all, over the limit"),
    ({"k_scale": 1.0}, TypeError, "k_scale must be a tensor, not float"),
    ({"k_scale": K[..., :2]}, ValueError, r"k_scale has shape \[2, 5, 2\], and must be \[batch 2, keys 5\]"),
    ({"k_scale": K[..., 0].int()}, TypeError, "k_scale is torch.int32"),
)
def test_select_keys_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        sw.select_keys(**{"q": Q, "k": K, "weights": WEIGHTS, "topk": 2} | change)


@refusals(
    *OF_MASKS,
    OF_BACKENDS,
    ({"index_q": None}, TypeError, "index_q must be a tensor, not NoneType"),
    ({"index_q": Q.to(E4M3)}, TypeError, "index_q is torch.float8_e4m3fn"),
    ({"index_k": K.half()}, TypeError, "index_k is torch.float16, and must match index_q's torch.float32"),
    ({"index_k": K[..., :4]}, ValueError, r"index_k has shape \[2, 5, 4\]"),
    ({"weights": WEIGHTS[:, :2]}, ValueError, r"weights has shape \[2, 2, 4\]"),
    ({"q": Q.double()}, TypeError, "q is torch.float64, and must match"),
    ({"q": Q[:, :2]}, ValueError, r"q has shape \[2, 2, 4, 8\], and must be \[batch 2, queries 3,"),
    ({"q": Q[:, :, :0]}, ValueError, "q has 0 heads"),
    ({"q": torch.zeros(2, 3, 4, 577)}, ValueError, "q has dim 577, and it must be from 1 to 576"),
    ({"k": K}, ValueError, r"k has shape \[2, 5, 8\], and must be \[batch 2, keys 5, kv_heads, dim 8\]"),
    ({"k": K[:, :4, None]}, ValueError, r"k has shape \[2, 4, 1, 8\]"),
    ({"k": torch.zeros(2, 5, 3, 8)}, ValueError, "k has 3 heads, which does not divide q's 4"),
    ({"k": K[:, :, None].to("meta")}, ValueError, "k is on meta"),
    ({"indices": INDICES.float()}, TypeError, "indices is torch.float32"),
    (
        {"indices": INDICES[:, :, None]},
        ValueError,
        r"indices has shape \[2, 3, 1, 6\], and must be \[batch 2, queries 3, n\]",
    ),
    ({"indices": sw.masks.causal(3, 5)}, TypeError, "indices must be a tensor, not Mask"),
    ({"lse": LSE.mT}, ValueError, r"lse has shape \[2, 3, 4\], and must be \[batch 2, heads 4, queries 3\]"),
    ({"window_lse": LSE.int()}, TypeError, "window_lse is torch.int32"),
    ({"sinks": torch.zeros(2)}, ValueError, r"sinks has shape \[2\], and needs one logit for each head: \[4\]"),
    ({"scale": torch.nan}, ValueError, "scale is nan, and must be finite"),
)
def test_indexer_loss_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        sw.indexer_loss(**{"index_q": Q, "index_k": K, "weights": WEIGHTS, "q": Q, "k": K[:, :, None]} | change)


@refusals(
    *OF_QUERIES,
    *OF_CACHES,
    OF_BACKENDS,
    ({"q": Q[..., :6]}, ValueError, "q has dim 6, and a cache needs a multiple of 4"),
    ({"q": Q.clone().requires_grad_()}, ValueError, "q requires a gradient"),
    ({"lengths": LENGTHS.float()}, TypeError, "lengths is torch.float32"),
    ({"lengths": LENGTHS[:1]}, ValueError, r"lengths has shape \[1\]"),
    ({"lengths": LENGTHS + 1}, ValueError, r"lengths\[1\] is 9, but it must be from 0 to 8"),
    ({"lengths": POSITIONS}, ValueError, r"lengths has shape \[2, 5\], and must be \[batch 2, tokens 3\]"),
    ({"lengths": POSITIONS[:, :3] - 1}, ValueError, r"lengths\[0, 0\] is -1, but it must be at least 0"),
    ({"lengths": POSITIONS[:, :3] + 7}, ValueError, "is 9, but it must be from 0 to 8"),
)
def test_select_slots_names_a_bad_argument(change, error, message):
    usual = {"q": Q, "cache": CACHE, "weights": WEIGHTS, "block_table": TABLE, "lengths": LENGTHS, "topk": 2}
    with pytest.raises(error, match=message):
        sw.select_slots(**usual | change)


@refusals(
    *OF_CACHES,
    OF_BACKENDS,
    ({"k": K[:, :, None]}, ValueError, r"k has shape \[2, 5, 1, 8\], and must be \[batch, tokens, dim\]"),
    ({"k": K.to(E4M3)}, ValueError, "pass k_scale with an e4m3 k"),
    ({"k_scale": K[..., 0]}, ValueError, "k is torch.float32; pass k_scale with an e4m3 k, and with no other"),
    ({"k": K.to(E4M3), "k_scale": K[:, :2, 0]}, ValueError, r"k_scale has shape \[2, 2\]"),
    ({"k": K.clone().requires_grad_()}, ValueError, "k requires a gradient"),
    ({"cache": CACHE[:1].expand(3, -1, -1, -1)}, ValueError, "its elements share memory"),
    ({"positions": POSITIONS[:, :4]}, ValueError, r"positions has shape \[2, 4\]"),
    ({"positions": POSITIONS + 4}, ValueError, r"positions\[0, 4\] is 8, but it must be below 8"),
)
def test_indexer_append_names_a_bad_argument_and_writes_nothing(change, error, message):
    with pytest.raises(error, match=message):
        sw.indexer_append(**{"cache": CACHE, "k": K, "block_table": TABLE, "positions": POSITIONS} | change)
    assert not CACHE.any()


def test_meta_tensors_give_shapes():
    q, k, weights = (x.to("meta", torch.bfloat16) for x in (Q, K, WEIGHTS))
    keys = sw.select_keys(q, k, weights, 7)
    found = sw.indexer_loss(q, k, weights, q, k[:, :, None], keys)
    assert (keys.shape, keys.dtype, found.shape, found.dtype) == ((2, 3, 7), torch.int32, (2, 3), torch.float32)


@pytest.fixture
def served_by(on_sm_90):
    """Gives the back end that a setup's call takes. Nothing is launched."""

    def serve(setup, backend=None, q_len=2):
        problem = setup._replace(backend=backend, on="cpu").draw(q_len, 9, 4)
        with mock.patch.object(_backends, "load") as load:
            problem.select() if isinstance(problem, searches.Search) else problem.loss(*problem.trained)
        return load.call_args.args[0]

    return serve


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("setup", "backend"),
    [
        (searches.HOPPER, "hopper"),
        (searches.HOPPER_FP8._replace(heads=128), "hopper"),
        (searches.HOPPER._replace(dtype=torch.float32), "triton"),
        (searches.HOPPER._replace(dim=256), "triton"),
        (searches.HOPPER._replace(dtype=torch.float64), "torch"),
        (losses.HOPPER, "hopper"),
        (losses.HOPPER_512._replace(dense=True), "hopper"),
        (losses.HOPPER._replace(kv_heads=2), "triton"),
        (losses.HOPPER._replace(dim=192), "triton"),
    ],
)
def test_the_fastest_back_end_serves_without_a_warning(served_by, setup, backend):
    assert served_by(setup) == backend


@pytest.mark.gpu
@pytest.mark.parametrize("setup", [searches.TRITON._replace(heads=129), searches.TRITON._replace(dim=257)])
def test_an_indexer_too_large_for_the_kernels_warns_once_with_the_reason(setup):
    search = setup._replace(backend=None).draw(2, 9, 4)
    with pytest.warns(RuntimeWarning, match="slower 'torch' back end for the indexer.*up to 128 heads") as seen:
        search.check(), search.check()
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (searches.HOPPER._replace(dim=64), "dim 128, not 64"),
        (searches.HOPPER._replace(heads=129), "up to 128 heads"),
        (searches.TRITON._replace(dim=257), "and dim 256"),
        (searches.TRITON._replace(heads=65, dim=129), "up to 32 KiB"),
        (searches.TRITON._replace(dtype=torch.float32, heads=128, dim=128), "up to 32 KiB"),
        (searches.TRITON._replace(dtype=torch.float64), "not float64"),
        (losses.HOPPER._replace(kv_heads=2), "one latent, of 576 or 512"),
        (losses.TRITON._replace(index_heads=129), "up to 128 heads"),
    ],
)
@pytest.mark.parametrize("q_len", [0, 2])
def test_a_back_end_that_is_named_serves_or_says_why_not(served_by, setup, reason, q_len):
    with pytest.raises(ValueError, match=reason):
        served_by(setup, setup.backend, q_len)
