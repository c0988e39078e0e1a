"""Each bad argument is named, before anything is written."""

import math

import pytest
import torch

import spanwise as sw
from tests.paging import E4M3

TABLE, CACHE = torch.tensor([[0, 1], [2, -1]]), torch.zeros(3, 4, 2, 8)
ATTEND = {"q": torch.ones(2, 3, 4, 8), "block_table": TABLE, "lengths": torch.tensor([7, 4])}
RAGGED = {"q": torch.ones(6, 4, 8), "cu_seqlens_q": torch.tensor([0, 1, 4])}
APPEND = {"k": torch.ones(2, 2, 8), "v": torch.ones(2, 2, 8), "slots": torch.tensor([0, 11])}
FP8 = {"k_cache": CACHE.to(E4M3), "v_cache": CACHE.to(E4M3)}


def ragged(*boundaries):
    return RAGGED | {"cu_seqlens_q": torch.tensor(boundaries)}


def caches(*shape):
    return {"k_cache": torch.zeros(shape), "v_cache": torch.zeros(shape)}


def cases(*rows):
    return pytest.mark.parametrize(("change", "error", "cause"), rows, ids=[cause for *_, cause in rows])


OF_CACHES = (
    ({"k_cache": None}, TypeError, "k_cache must be a tensor"),
    ({"k_cache": CACHE[0]}, ValueError, r"k_cache has shape \[4, 2, 8\]"),
    ({"k_cache": CACHE.to(torch.float8_e5m2)}, TypeError, "k_cache is torch.float8_e5m2"),
    ({"v_cache": CACHE[:2]}, ValueError, "v_cache has shape.*pages 3"),
    ({"v_cache": CACHE.half()}, TypeError, "v_cache is torch.float16"),
    ({"v_cache": CACHE.to(E4M3)}, TypeError, "v_cache is torch.float8_e4m3fn"),
    ({"k_cache": CACHE.to(E4M3)}, TypeError, "v_cache is torch.float32"),
    ({"v_cache": CACHE.to("meta")}, ValueError, "v_cache is on meta"),
    ({"v_cache": CACHE.clone().requires_grad_()}, ValueError, "v_cache requires a gradient"),
    ({"v_cache": torch.zeros(3, 4, 2, 513)}, ValueError, "v_cache has dim 513"),
    (caches(3, 0, 2, 8), ValueError, "k_cache has shape.*page size"),
    (caches(3, 4, 0, 8), ValueError, "k_cache has shape.*KV head"),
    ({"k_scale": 1.0}, ValueError, "k_scale is for an FP8 cache"),
    ({"v_scale": torch.ones(2)}, ValueError, "v_scale is for an FP8 cache"),
    (FP8 | {"k_scale": 0}, ValueError, "k_scale is 0"),
    (FP8 | {"v_scale": -1.0}, ValueError, "v_scale is -1"),
    (FP8 | {"k_scale": math.nan}, ValueError, "k_scale is nan"),
    (FP8 | {"k_scale": 1e39}, ValueError, r"k_scale is 1e\+39"),
    (FP8 | {"k_scale": [1.0, 1.0]}, TypeError, "k_scale must be"),
    (FP8 | {"k_scale": torch.ones(3)}, ValueError, r"k_scale has shape \[3\]"),
    (FP8 | {"v_scale": torch.ones(1, 2)}, ValueError, r"v_scale has shape \[1, 2\]"),
    (FP8 | {"v_scale": torch.ones(2).half()}, TypeError, "v_scale is torch.float16"),
    (FP8 | {"v_scale": torch.tensor([1, math.inf])}, ValueError, r"v_scale\[1\] is inf"),
    (FP8 | {"k_scale": torch.tensor(0.0)}, ValueError, "k_scale is 0.0"),
    ({"backend": "fastest"}, ValueError, "backend"),
    ({"backend": "hopper"}, ValueError, "hopper"),
)


@cases(
    *OF_CACHES,
    ({"q": RAGGED["q"]}, ValueError, r"q has shape \[6, 4, 8\].*cu_seqlens_q"),
    ({"cu_seqlens_q": RAGGED["cu_seqlens_q"]}, ValueError, r"q has shape \[2, 3, 4, 8\].*cu_seqlens_q"),
    ({"q": torch.ones(2, 3, 4, 9)}, ValueError, "q has shape.*dim 8"),
    ({"q": torch.ones(2, 3, 3, 8)}, ValueError, "q has 3 heads.*2 KV heads"),
    ({"q": ATTEND["q"].half()}, TypeError, "k_cache is torch.float32, and must match q's torch.float16"),
    (FP8 | {"q": ATTEND["q"].to(E4M3)}, TypeError, "q is torch.float8_e4m3fn"),
    ({"q": ATTEND["q"].clone().requires_grad_()}, ValueError, "q requires a gradient"),
    ({"block_table": TABLE.float()}, TypeError, "block_table is torch.float32"),
    ({"block_table": TABLE[:1]}, ValueError, "block_table has shape.*batch 2"),
    ({"block_table": TABLE + 1}, ValueError, r"block_table\[1, 0\] is 3"),
    ({"block_table": TABLE[:, :1].expand(2, 2**22 + 1)}, ValueError, "block_table lists 16,777,220 tokens"),
    ({"block_table": torch.tensor([[-1, 1], [2, 0]]), "window": 1}, ValueError, r"block_table\[0, 0\] is -1"),
    ({"lengths": torch.tensor([7, 5])}, ValueError, r"block_table\[1, 1\] is -1"),
    ({"lengths": [7, 4]}, TypeError, "lengths must be a tensor"),
    ({"lengths": torch.tensor([7])}, ValueError, "lengths has shape"),
    ({"lengths": torch.tensor([9, 4])}, ValueError, r"lengths\[0\] is 9, but it must be from 0 to 8"),
    ({"lengths": torch.tensor([7, -1])}, ValueError, r"lengths\[1\] is -1"),
    (RAGGED | {"cu_seqlens_q": [0, 1, 4]}, TypeError, "cu_seqlens_q must be a tensor"),
    (ragged(0.0, 1, 4), TypeError, "cu_seqlens_q is torch.float32"),
    (ragged(0, 4), ValueError, "cu_seqlens_q has shape"),
    (ragged(1, 2, 4), ValueError, r"cu_seqlens_q\[0\] is 1"),
    (ragged(0, 4, 3), ValueError, r"cu_seqlens_q\[2\] is 3"),
    (ragged(0, 4, 7), ValueError, r"cu_seqlens_q\[2\] is 7.*6 tokens"),
    ({"draft_mask": torch.ones(2, 3, 3)}, TypeError, "draft_mask is torch.float32"),
    ({"draft_mask": torch.ones(2, 4, 4).bool()}, ValueError, "draft_mask has shape.*queries 3, keys 3"),
    ({"draft_mask": torch.ones(3, 3, 3).bool()}, ValueError, "draft_mask has shape.*batch 2"),
    (RAGGED | {"draft_mask": torch.ones(2, 4, 3).bool()}, ValueError, r"draft_mask has shape \[2, 4, 3\]"),
    ({"window": -1}, ValueError, "window"),
    ({"window": (4, 0)}, TypeError, "window must be"),
    ({"scale": math.inf}, ValueError, "scale"),
    ({"scale": "1"}, TypeError, "scale must be"),
    ({"softcap": -1.0}, ValueError, "softcap"),
    ({"softcap": "1"}, TypeError, "softcap must be"),
    ({"sinks": torch.zeros(2)}, ValueError, "sinks"),
    ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
    ({"out": torch.zeros(2, 3, 4, 7)}, ValueError, r"out has shape.*\[2, 3, 4, 8\]"),
    ({"out": torch.zeros(2, 3, 4, 8).half()}, TypeError, "out is torch.float16"),
    ({"out": torch.zeros(8).expand(2, 3, 4, 8)}, ValueError, "out has strides"),
    ({"out": torch.zeros(2, 3, 4, 8, device="meta")}, ValueError, "out is on meta"),
    ({"interleave": 0}, ValueError, "interleave is 0"),
    ({"group": "world"}, TypeError, "group must be"),
)
def test_bad_attention_arguments(change, error, cause):
    arguments = ATTEND | caches(3, 4, 2, 8) | change
    out = torch.full_like(arguments["q"], 7, dtype=torch.float32)
    with pytest.raises(error, match=cause):
        sw.paged_attention(**{"out": out} | arguments)
    assert (out == 7).all()


@cases(
    *OF_CACHES,
    ({"k": torch.ones(2, 8)}, ValueError, r"k has shape \[2, 8\]"),
    ({"k": torch.ones(2, 1, 8)}, ValueError, "k has shape.*kv_heads 2"),
    ({"v": torch.ones(2, 2, 7)}, ValueError, "v has shape.*dim 8"),
    ({"v": torch.ones(3, 2, 8)}, ValueError, "v has shape.*tokens 2"),
    ({"v": APPEND["v"].half()}, TypeError, "must match v's torch.float16"),
    ({"v": APPEND["v"].clone().requires_grad_()}, ValueError, "v requires a gradient"),
    ({"v_cache": CACHE[:1].expand(3, -1, -1, -1)}, ValueError, "v_cache has strides"),
    ({"slots": [0, 1]}, TypeError, "slots must be a tensor"),
    ({"slots": torch.zeros(2)}, TypeError, "slots is torch.float32"),
    ({"slots": torch.tensor([[0, 1]])}, ValueError, r"slots has shape \[1, 2\]"),
    ({"slots": torch.tensor([0, 12])}, ValueError, r"slots\[1\] is 12, but it must be below 12"),
)
def test_bad_append_arguments(change, error, cause):
    arguments = APPEND | caches(3, 4, 2, 8) | change
    with pytest.raises(error, match=cause):
        sw.paged_append(**arguments)
    written = (arguments[name] for name in ("k_cache", "v_cache"))
    assert not any(x.float().any() for x in written if x is not None and not x.is_meta)


def test_a_bad_value_is_refused_after_good_calls_of_the_same_shapes():
    pages = caches(3, 4, 2, 8)
    for _ in range(4):
        sw.paged_append(**pages, **APPEND)
        sw.paged_attention(**pages, **ATTEND)
    with pytest.raises(ValueError, match=r"slots\[1\] is 12"):
        sw.paged_append(**pages, **APPEND | {"slots": torch.tensor([0, 12])})
    with pytest.raises(ValueError, match=r"block_table\[1, 0\] is 3"):
        sw.paged_attention(**pages, **ATTEND | {"block_table": TABLE + 1})
