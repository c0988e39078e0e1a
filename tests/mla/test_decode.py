import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from tests import strategies
from tests.decoding import (
    HOPPER,
    TORCH,
    TRITON,
    TRITON_BF16,
    assert_attends,
    at_small_dims,
    check_decode,
    decode,
    every_backend,
    narrow,
    paged,
    raw_decode,
    visibility,
)
from tests.helpers import over


@pytest.mark.slow_except("torch-")
@over(*map(narrow, (TORCH, TORCH._replace(dtype=torch.bfloat16), TRITON, TRITON_BF16)))
@settings(max_examples=30)
@given(data=st.data())
def test_any_lengths_pages_heads_and_rule(setup, data):
    lengths = data.draw(st.lists(st.one_of(st.integers(0, 5), st.integers(0, 700)), min_size=1, max_size=5))
    tokens, heads = data.draw(st.sampled_from([1, 2, 4, 7])), data.draw(st.sampled_from([1, 3, 16, 20]))
    torch.manual_seed(sum(lengths))
    drafts = torch.rand(len(lengths), tokens, tokens, device=setup.device) < 0.5
    options = data.draw(st.sampled_from([{}, {"causal": False}, {"draft_mask": drafts}, {"draft_mask": drafts[:1]}]))
    options |= {"sinks": data.draw(st.sampled_from([None, setup.randn(heads)]))}
    pages = paged(setup, lengths, data.draw(st.sampled_from([1, 3, 16, 64, 256])))
    q = setup.randn(len(lengths), tokens, heads, setup.dim)
    check_decode(setup, q, pages, 0.2, batch_invariant=data.draw(st.booleans()), **options)


@pytest.mark.slow_except("torch-")
@over(TORCH, TRITON, TRITON_BF16, TRITON._replace(dtype=torch.float32), HOPPER)
@pytest.mark.parametrize("fp8", [False, True])
def test_deepseeks_dims_with_very_uneven_lengths(setup, fp8):
    pages = paged(setup, [1, 2300, 0, 65, 64], 64, fp8=fp8)
    check_decode(setup, setup.randn(5, 2, 16, 576), pages)


@over(
    *(
        setup._replace(dim=dim, v_dim=v)
        for setup in (TORCH, TRITON)
        for dim, v in ((1, 1), (320, 256), (512, 512), (576, 40))
    )
)
def test_other_dims(setup):
    check_decode(setup, setup.randn(2, 1, 5, setup.dim), paged(setup, [200, 9]))


@every_backend
def test_nan_in_the_rest_of_a_page_reaches_nothing(setup):
    pages = paged(setup, [13], 4)
    assert pages.cache[pages.table[0, 3], 1:].isnan().all()
    check_decode(setup, setup.randn(1, 1, 16, 576), pages)


@every_backend
def test_graph_padding_gives_zero_and_minus_infinity(setup):
    pages = paged(setup, [0, 40, 0])
    pages.table[::2] = -1
    out, lse = check_decode(setup, setup.randn(3, 1, 4, 576), pages, sinks=setup.randn(4))
    assert not out[::2].any() and (lse[::2] == -torch.inf).all()


@every_backend
@pytest.mark.parametrize("shape", [(0, 1, 2), (2, 0, 2), (2, 1, 0), (2, 1, 2)])
def test_empty_queries_tables_and_caches(setup, shape):
    table, lengths = (torch.zeros(size, dtype=torch.int32, device=setup.device) for size in ((shape[0], 0), shape[:1]))
    out, lse = decode(setup, setup.randn(*shape, 576), (setup.randn(0, 4, 1, 576), table, lengths))
    assert torch.equal(out, out.new_zeros(*shape, 512)) and (lse == -torch.inf).all()


@every_backend
def test_a_page_past_two_to_the_31_elements(setup):
    pages = paged(setup._replace(dtype=torch.float16), [100], 64)
    cache = torch.empty(58_260, 64, 1, 576, dtype=torch.float16, device=setup.device)
    cache[-len(pages.cache) :] = pages.cache
    pages.table[0, :2] += len(cache) - len(pages.cache)
    setup = setup._replace(dtype=torch.float16)
    check_decode(setup, setup.randn(1, 1, 2, 576), pages._replace(cache=cache))


@every_backend
def test_scores_with_a_wide_spread(setup):
    pages, q = paged(setup, [1500]), setup.randn(1, 1, 16, 576)
    scores = q[0, 0].float() @ pages.keys[0].float().T * 0.4
    assert scores.max() > 30 and scores.min() < -30
    check_decode(setup, q, pages, 0.4)


@at_small_dims
@pytest.mark.parametrize("scale", [0, -0.3])
def test_any_scale_and_infinite_sinks(setup, scale):
    sinks = torch.tensor([-torch.inf, torch.inf, 200, 0.5], device=setup.device)
    check_decode(setup, setup.randn(3, 2, 4, setup.dim), paged(setup, [400, 0, 1]), scale, sinks=sinks)


@over(narrow(TORCH), narrow(TRITON))
@pytest.mark.parametrize("layout", ["heads first", "tokens last", "unaligned inside NaNs"])
def test_any_strides(setup, layout):
    pages, lay = paged(setup, [150, 33]), strategies.LAYOUTS[layout]
    table, lengths = (x.long().repeat_interleave(2, -1)[..., ::2] for x in pages[1:3])
    pages = pages._replace(cache=lay(pages.cache), table=table, lengths=lengths)
    check_decode(setup, lay(setup.randn(2, 3, 4, setup.dim)), pages, sinks=setup.randn(8)[::2])


@at_small_dims
@pytest.mark.parametrize("length", [20, 900])
def test_a_visible_nan_stays_nan_and_in_its_sequence(setup, length):
    keys = setup.randn(2, length, setup.dim)
    keys[0, 11, 40] = torch.nan
    out, lse = decode(setup, setup.randn(2, 1, 2, setup.dim), paged(setup, [length] * 2, keys=keys))
    assert out[0].isnan().all() and lse[0].isnan().all() and out[1].isfinite().all()


@at_small_dims
def test_a_sequence_in_any_count_of_pieces(setup):
    for length in (100, 300, 700, 1500, *(3000, 6000, 12_000, 16_700, 50_000) * (setup.backend == "hopper")):
        check_decode(setup, setup.randn(1, 1, 3, setup.dim), paged(setup, [length]))


@at_small_dims
@pytest.mark.parametrize("batch", [2, 3, 31])
def test_sequences_so_alike_that_each_is_cut_into_equal_parts(setup, batch):
    """Some CTAs are left over, and the one short sequence needs only the first of its own."""
    lengths = [1000 - entry for entry in range(batch)]
    lengths[-1] = lengths[-1] if batch < 31 else 9
    check_decode(setup, setup.randn(batch, 2, 3, setup.dim), paged(setup, lengths))


@over(narrow(TORCH._replace(dtype=torch.bfloat16)), narrow(TRITON), HOPPER)
def test_float32_partials_merge_to_the_whole(setup):
    keys, q = setup.randn(2, 300, setup.dim), setup.randn(2, 1, 3, setup.dim)
    head, tail = paged(setup, [70, 70], keys=keys[:, :70]), paged(setup, [230, 230], keys=keys[:, 70:])
    wide = q.new_empty(2, 1, 3, setup.v_dim, dtype=torch.float32)
    outs, lses = zip(decode(setup, q, head, out_dtype=torch.float32), decode(setup, q, tail, out=wide), strict=True)
    assert all(out.dtype == torch.float32 and not torch.equal(out, out.to(setup.dtype).float()) for out in outs)
    assert_attends(sw.merge(outs, lses), q, keys, visibility(torch.tensor([300, 300]), 1, 300))


@at_small_dims
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_out_is_filled_and_returned_and_nothing_beside_it(setup, is_contiguous):
    pages, q = paged(setup, [300, 9]), setup.randn(2, 2, 3, setup.dim)
    expected, store = check_decode(setup, q, pages), q.new_full((4, 2, 3, setup.v_dim), 7)
    out = store[1:3] if is_contiguous else store[::2]
    # The last of these calls runs a trace.
    for _ in range(3):
        version = out.fill_(torch.nan)._version
        got = decode(setup, q, pages, out=out)
        assert got[0] is out and out._version > version
        torch.testing.assert_close(got, expected, atol=0, rtol=0)
    out.fill_(7)
    assert (store == 7).all()


@at_small_dims
def test_more_sequences_than_one_scan(setup):
    lengths = [entry % 3 * (entry % 50 == 0) * 90 + entry % 2 for entry in range(300)]
    check_decode(setup, setup.randn(300, 1, 1, setup.dim), paged(setup, lengths))


@over(narrow(TORCH), narrow(TRITON), TRITON_BF16, HOPPER)
def test_a_row_has_the_same_bits_alone_and_in_a_batch(setup):
    pages, q = paged(setup, [700, 3, 1900, 260]), setup.randn(4, 2, 8, setup.dim)
    together = check_decode(setup, q, pages, batch_invariant=True)
    for entry in range(4):
        row = slice(entry, entry + 1)
        alone = decode(setup, q[row], (pages.cache, pages.table[row], pages.lengths[row]), batch_invariant=True)
        assert all(torch.equal(x, whole[row]) for x, whole in zip(alone, together, strict=True))


@at_small_dims
def test_wild_pages_and_lengths_on_a_device_are_skipped(setup):
    pages, q = paged(setup, [64, 64, 64]), setup.randn(3, 1, 2, setup.dim)
    pages.table[0, 1], pages.table[0, 2] = len(pages.cache), -7
    got = raw_decode(setup, q, pages.cache, pages.table, pages.lengths.new_tensor([64, 2**31 - 1, -5]))
    visible = visibility(torch.tensor([64, 64, 0]), 1, 64)
    visible[0, :, 16:48] = False
    assert_attends(got, q, pages.keys, visible)


@pytest.mark.slow_except("torch-", "True-16-")
@at_small_dims
@pytest.mark.parametrize("interleave", [1, 16])
@pytest.mark.parametrize("is_tree", [False, True])
def test_ranks_partial_results_merge_to_the_whole(setup, interleave, is_tree):
    """The causal bound and the tree go by global positions, and `append` deals the tokens by the same rule."""
    lengths, keys, q = (
        torch.tensor([9, 1, 66, 150], device=setup.device),
        setup.randn(4, 150, setup.dim),
        setup.randn(4, 4, 3, setup.dim),
    )
    tree = torch.rand(4, 4, 4, device=setup.device) < 0.5 if is_tree else None
    positions = torch.arange(150, device=setup.device).repeat(4, 1)
    positions[positions >= lengths[:, None]] = -1
    table, parts = torch.randperm(24, device=setup.device).view(4, 6), []
    for rank in range(4):
        cache, dealing = keys.new_full((24, 8, 1, setup.dim), torch.nan), [rank, 4, interleave]
        torch.ops.spanwise.mla_append(cache, keys[:, :, None], table, positions, dealing, setup.backend)
        own = [token for token in range(150) if token // interleave % 4 == rank]
        assert torch.equal(cache[table[3]].view(-1, setup.dim)[: len(own)], keys[3, own])
        parts.append(raw_decode(setup, q, cache, table, lengths, draft_mask=tree, dealing=dealing))
    assert_attends(sw.merge(*zip(*parts, strict=True)), q, keys, visibility(lengths, 4, 150, draft_mask=tree))
