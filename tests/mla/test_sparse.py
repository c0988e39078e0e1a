import pytest
import torch
import triton

import spanwise as sw
from spanwise.mla._api import attend_sparsely
from spanwise.mla._problem import Selected
from tests.decoding import (
    E4M3,
    HOPPER,
    HOPPER_FP16,
    KV_SCALE,
    SCALE,
    TORCH,
    TRITON,
    TRITON_BF16,
    assert_attends,
    at_small_dims,
    every_backend,
    for_form,
    gathered,
)
from tests.helpers import over, poisoned_allocations


def attend(setup, q, cache, indices, **options):
    options |= {"kv_scale": KV_SCALE} if cache.dtype == E4M3 else {}
    with poisoned_allocations():
        return sw.mla_sparse(q, cache, indices, scale=SCALE, v_dim=setup.v_dim, backend=setup.backend, **options)


def assert_selects(got, q, cache, indices, **options):
    sources = [gathered(cache, indices, options.get("topk_length"))]
    if "extra_cache" in options:
        sources.append(gathered(options["extra_cache"], options["extra_indices"], options.get("extra_topk_length")))
    (out, lse), (keys, visible) = got, zip(*sources, strict=True)
    by_token = out.flatten(0, 1)[:, None], lse.mT.flatten(0, 1)[..., None]
    keys, visible = torch.cat(keys, 1), torch.cat(visible, 2)
    assert_attends(by_token, q.flatten(0, 1)[:, None], keys, visible, sinks=options.get("sinks"))


def check_sparse(setup, q, cache, indices, **options):
    got = attend(setup, q, cache, indices, **options)
    assert_selects(got, q, cache, indices, **options)
    return got


def source(setup, form, page_size, shape, counts=None):
    """A cache, indices of that shape, and their counts. Each group has its own scale, and what is not named is NaN."""
    pages = 150 // page_size + 2
    sizes = torch.randint(-4, 1, (pages, page_size, 1, setup.dim // 16, 1), device=setup.device).exp2().to(setup.dtype)
    cache = (setup.randn(pages, page_size, 1, setup.dim // 16, 16) * sizes).flatten(3)
    indices = torch.randint(-20, pages * page_size + 20, shape, device=setup.device).int()
    indices[indices == 7] = 8
    cache.view(-1, setup.dim)[7] = torch.nan
    if counts is not None:
        counts = torch.tensor(counts, device=setup.device).int()
        indices.masked_fill_(torch.arange(shape[2], device=setup.device) >= counts[:, None, None], 7)
    if form == "plain":
        return (cache / KV_SCALE).to(E4M3), indices, counts
    return sw.quantize_mla_cache(cache, token_bytes=form) if form else cache, indices, counts


def two_sources(main, extra):
    """As the arguments of a call."""
    names = ("cache", "indices", "topk_length", "extra_cache", "extra_indices", "extra_topk_length")
    return dict(zip(names, (*main, *extra), strict=True))


@every_backend
@pytest.mark.parametrize("fp8", [False, True])
def test_decode_with_gaps_repeats_and_nan_elsewhere(setup, fp8):
    cache, indices = setup.randn(40, 12, 1, 576), torch.randint(-60, 400, (2, 2, 300), device=setup.device).int()
    cache.view(-1, 576)[400:] = torch.nan
    indices[1, 0] = -1
    cache = sw.quantize_mla_cache(cache) if fp8 else cache
    out, lse = check_sparse(setup, setup.randn(2, 2, 20, 576), cache, indices, sinks=setup.randn(20))
    assert not out[1, 0].any() and (lse[1, :, 0] == -torch.inf).all()


@at_small_dims
@pytest.mark.parametrize("topk", [0, 1, 33])
def test_prefill_skips_indices_past_the_cache(setup, topk):
    indices = torch.randint(70, (1, 40, topk), device=setup.device)
    indices[:, ::7, :1] = 2**32 + 3
    check_sparse(setup, setup.randn(1, 40, 3, setup.dim), setup.randn(50, 1, 1, setup.dim), indices)


@at_small_dims
@pytest.mark.parametrize("topk", [5, 300])
def test_a_nan_key_makes_the_largest_score_nan(setup, topk):
    cache, indices = setup.randn(topk, 1, 1, setup.dim), torch.arange(topk, device=setup.device).view(1, 1, -1)
    cache[3] = torch.nan
    assert (
        attend_sparsely(
            setup.randn(1, 1, 2, setup.dim), cache, Selected(indices), 1, setup.v_dim, None, backend=setup.backend
        )
        .row_max.isnan()
        .all()
    )


@at_small_dims
def test_a_token_has_the_same_bits_alone(setup):
    q, cache = setup.randn(2, 2, 4, setup.dim), setup.randn(9, 64, 1, setup.dim)
    indices = torch.randint(576, (2, 2, 500), device=setup.device)
    out, _ = check_sparse(setup, q, cache, indices, batch_invariant=True)
    assert torch.equal(check_sparse(setup, q[1:, 1:], cache, indices[1:, 1:], batch_invariant=True)[0], out[1:, 1:])


@over(TORCH, TRITON, TRITON_BF16, HOPPER, HOPPER_FP16)
@pytest.mark.parametrize("form", [None, "plain", 656, 584, 528])
@pytest.mark.parametrize("heads", [3, 20])
@pytest.mark.slow_except("torch-", "3-584-triton")
def test_one_softmax_covers_both_caches_up_to_their_counts(setup, form, heads):
    setup = for_form(setup, form)
    main = source(setup, form, 64, (5, 2, 70), [70, 0, 64, -3, 2**31 - 1])
    extra = source(setup, form, 5, (5, 2, 130), [129, 65, 0, 0, 1])
    q, sinks = setup.randn(5, 2, heads, setup.dim), setup.randn(heads)
    out, lse = check_sparse(setup, q, **two_sources(main, extra), sinks=sinks)
    assert not out[3].any() and (lse[3] == -torch.inf).all()


@at_small_dims
@pytest.mark.parametrize(
    ("topk", "counts", "extra_topk", "extra_counts"),
    [
        (70, None, 40, None),
        (70, [1, 69], 40, None),
        (9, None, 400, [300, 0]),
        (0, None, 5, None),
        (5, [9, 2], 0, [3, 3]),
    ],
)
def test_either_list_may_be_empty_or_lack_its_counts(setup, topk, counts, extra_topk, extra_counts):
    main, extra = (
        source(setup, None, 3, (2, 1, topk), counts),
        source(setup, None, 16, (2, 1, extra_topk), extra_counts),
    )
    check_sparse(setup, setup.randn(2, 1, 20, setup.dim), **two_sources(main, extra))


@at_small_dims
def test_counts_alone_may_be_int64_and_strided(setup):
    cache, indices, counts = source(setup, None, 3, (3, 2, 200), [200, 130, 0])
    counts = torch.stack((counts.long(),) * 2, 1)[:, 0]
    counts[0], counts[2] = 2**32 + 1, 1 - 2**32
    check_sparse(setup, setup.randn(3, 2, 20, setup.dim), cache, indices, topk_length=counts)


@at_small_dims
def test_a_token_with_two_lists_has_the_same_bits_alone(setup):
    main, extra = source(setup, None, 8, (2, 1, 100), [9, 90]), source(setup, None, 2, (2, 1, 300), [300, 222])
    q, alone = (
        setup.randn(2, 1, 20, setup.dim),
        [(cache, indices[1:], counts[1:]) for cache, indices, counts in (main, extra)],
    )
    out, _ = check_sparse(setup, q, **two_sources(main, extra), batch_invariant=True)
    assert torch.equal(attend(setup, q[1:], **two_sources(*alone), batch_invariant=True)[0], out[1:])


@over(TRITON_BF16, HOPPER)
@pytest.mark.hardware
@pytest.mark.parametrize("form", [584, 528])
@pytest.mark.parametrize("heads", [3, 128])
def test_a_captured_graph_follows_the_counts_and_new_shapes_compile_nothing(setup, form, heads, monkeypatch):
    """With 300 tokens a CTA takes several, and with few keys in the rest it splits the long ones."""
    setup = for_form(setup, form)
    main, extra = (
        source(setup, form, 64, (150, 2, 128), [128] * 150),
        source(setup, form, 2, (150, 2, 700), [700] * 150),
    )
    q, keys = setup.randn(150, 2, heads, 512), two_sources(main, extra) | {"sinks": setup.randn(heads).float()}
    attend(setup, q, **keys)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attend(setup, q, **keys)
    for share in (1, 0.5, 0.03):
        graph.replay()
        assert_selects(captured, q, **keys)
        for counts in (main[2], extra[2]):
            counts.copy_(
                counts * torch.where(torch.rand(150, device="cuda") < share, torch.rand(150, device="cuda"), 0)
            )
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    others = two_sources(source(setup, form, 1, (1, 1, 1)), source(setup, form, 61, (1, 1, 16), [1]))
    check_sparse(setup, q[:1, :1], **others, sinks=keys["sinks"])
    assert compiled == []
