"""Sequences that differ in their counts of queries."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from tests.decoding import (
    HOPPER,
    SCALE,
    TORCH,
    TRITON,
    TRITON_BF16,
    assert_attends,
    at_small_dims,
    decode,
    narrow,
    paged,
    raw_decode,
    visibility,
)
from tests.helpers import over

MIXED = [(1, 200), (0, 40), (4, 67), (3, 0), (6, 30), (23, 90), (0, 0), (5, 2)]
"""(queries, length) of each sequence."""


def ragged(setup, requests, heads, padding=0, **layout):
    """(q, pages, boundaries). The padding is NaN."""
    counts, lengths = zip(*requests, strict=True)
    q = setup.randn(sum(counts) + padding, heads, setup.dim)
    q[sum(counts) :] = torch.nan
    pages = paged(setup, list(lengths), **layout)
    return q, pages, pages.lengths.new_tensor([0, *accumulate(counts)])


def assert_attends_raggedly(got, q, keys, requests, causal=True, draft_mask=None, sinks=None):
    """Each query is a batch entry of the reference."""
    (out, lse), visible, owners = got, [], []
    for entry, (count, length) in enumerate(requests):
        applies = draft_mask is not None and count <= draft_mask.shape[1]
        tree = draft_mask[entry % len(draft_mask)][None, :count, :count] if applies else None
        visible.append(visibility(torch.tensor([length]), count, keys.shape[1], causal, tree)[0])
        owners += [entry] * count
    assert lse.shape == (q.shape[1], len(q)) and not out[len(owners) :].any()
    assert (lse[:, len(owners) :] == -torch.inf).all()
    got = out[: len(owners), None], lse.T[: len(owners), :, None]
    if owners:
        assert_attends(got, q[: len(owners), None], keys[owners], torch.cat(visible)[:, None], sinks=sinks)


def check(setup, requests, heads, padding=0, layout=None, batch_invariant=False, **rule):
    q, pages, boundaries = ragged(setup, requests, heads, padding, **layout or {})
    got = decode(setup, q, pages, cu_seqlens_q=boundaries, batch_invariant=batch_invariant, **rule)
    assert_attends_raggedly(got, q, pages.keys, requests, **rule)


@pytest.mark.slow_except("torch-", "48-32")
@over(TORCH, narrow(TRITON), TRITON_BF16, HOPPER)
@pytest.mark.parametrize(("page_size", "fp8"), [(64, False), (16, False), (3, False), (5, True), (16, "plain")])
def test_a_mixed_batch_with_empty_sequences_and_padding(setup, page_size, fp8):
    setup = setup._replace(dim=576, v_dim=512) if fp8 is True else setup
    check(setup, MIXED[:4] if fp8 is True else MIXED, 5, 3, {"page_size": page_size, "fp8": fp8})


@pytest.mark.slow_except("torch-")
@at_small_dims
@settings(max_examples=15)
@given(data=st.data())
def test_any_sequences_heads_and_rule(setup, data):
    lengths = st.one_of(st.integers(1, 70), st.integers(0, 500))
    requests = data.draw(st.lists(st.tuples(st.integers(0, 7), lengths), min_size=1, max_size=4))
    torch.manual_seed(sum(map(sum, requests)))
    heads, drafts = data.draw(st.sampled_from([1, 16, 20, 72])), setup.randn(len(requests), 4, 4) < 0
    tree = {"draft_mask": data.draw(st.sampled_from([drafts, drafts[:1]])), "sinks": setup.randn(heads)}
    rule = {"causal": data.draw(st.booleans())} | data.draw(st.sampled_from([{}, tree]))
    check(setup, requests, heads, 1, batch_invariant=data.draw(st.booleans()), **rule)


@at_small_dims
def test_a_draft_mask_serves_the_sequences_that_fit_it_and_the_rest_are_causal(setup):
    drafts = setup.randn(3, 5, 5) < 0
    check(setup, [(5, 66), (2, 9), (6, 130)], 16, draft_mask=drafts, sinks=setup.randn(16))


@at_small_dims
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(setup):
    """Its neighbour's scores keep growing, which must not make it rescale."""
    keys = setup.randn(2, 700, setup.dim)
    keys[..., -1] = torch.arange(700, device=setup.device) / 8
    q, pages, boundaries = ragged(setup, [(2, 700), (3, 700)], 4, keys=keys)
    q[:2, :, -1], q[2:, :, -1] = 1, 60
    out, lse = decode(setup, q, pages, cu_seqlens_q=boundaries, batch_invariant=True)
    alone = (pages.cache, pages.table[:1], pages.lengths[:1])
    got = decode(setup, q[:2], alone, cu_seqlens_q=boundaries[:2], batch_invariant=True)
    torch.testing.assert_close(got, (out[:2], lse[:, :2]), atol=0, rtol=0)


@at_small_dims
def test_ranks_partial_results_merge_to_the_whole(setup):
    requests, keys, parts = [(3, 2), (1, 131), (20, 300)], setup.randn(3, 300, setup.dim), []
    q, whole, boundaries = ragged(setup, requests, 4, keys=keys)
    for rank in range(3):
        own = (torch.arange(300, device=setup.device) // 2 % 3 == rank).nonzero()[:, 0]
        cache, table, *_ = paged(setup, (own < whole.lengths[:, None]).sum(1).tolist(), keys=keys[:, own])
        parts.append(raw_decode(setup, q, cache, table, whole.lengths, dealing=(rank, 3, 2), boundaries=boundaries))
    out, lse = sw.merge([out[None] for out, _ in parts], [lse[None] for _, lse in parts])
    assert_attends_raggedly((out[0], lse[0]), q, whole.keys, requests)


@at_small_dims
def test_wild_boundaries_on_a_device_are_clamped(setup):
    requests = [(2, 70), (7, 100), (0, 9)]
    q, pages, boundaries = ragged(setup, requests, 4)
    got = raw_decode(setup, q, *pages[:3], boundaries=boundaries.new_tensor([-5, 2, 2**31 - 1, 2**31 - 1]))
    assert_attends_raggedly(got, q, pages.keys, requests)


@over(narrow(TORCH), TRITON_BF16, HOPPER)
@pytest.mark.hardware
def test_it_compiles_whole_and_new_batches_compile_nothing(setup):
    def call(q, cache, table, lengths, boundaries, out):
        options = {"scale": SCALE, "v_dim": setup.v_dim, "backend": setup.backend}
        return sw.mla_decode(q, cache, table, lengths, cu_seqlens_q=boundaries, out=out, **options)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for turn, requests in enumerate(([(1, 20), (2, 5)], [(1, 70), (9, 9), (1, 1)], MIXED)):
        q, pages, boundaries = ragged(setup, requests, 4)
        out = torch.full_like(q[..., : setup.v_dim], torch.nan)
        with torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            _, lse = compiled(q, *pages[:3], boundaries, out)
        assert_attends_raggedly((out, lse), q, pages.keys, requests)


@over(TRITON_BF16, HOPPER)
@pytest.mark.hardware
def test_a_captured_graph_follows_the_lengths_and_query_counts(setup):
    q, pages, boundaries = ragged(setup, [(5, 2000)] * 4, 16)
    decode(setup, q, pages, cu_seqlens_q=boundaries)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = decode(setup, q, pages, cu_seqlens_q=boundaries)
    for requests in ([(1, 2000), (0, 0), (1, 1), (4, 70)], [(0, 5), (19, 1999), (1, 900), (0, 5)], [(0, 0)] * 4):
        counts, lengths = torch.tensor(requests).T
        pages.lengths.copy_(lengths)
        boundaries[1:] = counts.cumsum(0)
        graph.replay()
        assert_attends_raggedly(captured, q, pages.keys, requests)
