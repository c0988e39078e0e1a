"""Each builder against its rule, written out pair by pair."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spanwise as sw
from spanwise.testing._families import FAMILIES, sample
from tests.helpers import DEVICES

on_each_device = pytest.mark.parametrize("device", DEVICES)
sizes = st.lists(st.integers(0, 9), max_size=5)


def assert_follows(mask, rule, q_len, k_len=None):
    """`rule(b, i, j)` says whether row i sees key j in batch entry b."""
    k_len = q_len if k_len is None else k_len
    assert mask.shape[1:] == (1, q_len, k_len)
    expected = [[[bool(rule(b, i, j)) for j in range(k_len)] for i in range(q_len)] for b in range(mask.shape[0])]
    assert mask.to_dense()[:, 0].tolist() == expected
    # The triton back end counts a pair once for each span that holds it.
    start, end = mask._plan.spans.cpu().unbind(-1)
    rows = torch.arange(q_len).view(-1, 1, 1, 1, 1)
    assert (((start <= rows) & (rows < end)).sum(-1) <= 1).all()


def labels(lengths, total):
    ids = [i for i, n in enumerate(lengths) for _ in range(n)]
    return ids + [-1] * (total - len(ids))


@on_each_device
@pytest.mark.parametrize(("q_len", "k_len"), [(5, 5), (3, 7), (7, 3), (0, 2), (2, 0)])
def test_causal(q_len, k_len, device):
    assert_follows(sw.masks.causal(q_len, k_len, device=device), lambda b, i, j: j <= i + k_len - q_len, q_len, k_len)


@on_each_device
@given(st.integers(0, 12), st.integers(0, 12), st.sampled_from([0, 1, 4, 10**12]), st.sampled_from([0, 2, 10**12]))
def test_window(device, q_len, k_len, left, right):
    mask = sw.masks.window(q_len, left, right, k_len=k_len, device=device)
    assert_follows(mask, lambda b, i, j: -left <= j - (i + k_len - q_len) <= right, q_len, k_len)


@on_each_device
@given(st.integers(0, 5), st.integers(0, 4), st.integers(0, 4))
def test_global_window(device, count, left, right):
    mask = sw.masks.global_window(14, count, left, right, device=device)
    assert_follows(mask, lambda b, i, j: min(i, j) < count or -left <= j - i <= right, 14)


@on_each_device
@given(st.lists(sizes, min_size=1, max_size=3), st.booleans())
def test_documents_from_lengths(device, rows, causal):
    total = max(map(sum, rows))
    ids = [labels(row, total) for row in rows]

    def rule(b, i, j):
        return ids[b][i] == ids[b][j] >= 0 and (j <= i or not causal)

    assert_follows(sw.masks.documents(rows, causal=causal, device=device), rule, total)
    assert_follows(sw.masks.documents(rows[0], causal=causal, length=total, device=device), rule, total)
    tensors = [torch.tensor(row, dtype=torch.int32, device=device) for row in rows]
    assert_follows(sw.masks.documents(tensors, causal=causal, length=total), rule, total)
    cuts = torch.tensor([0, *rows[0]], device=device).cumsum(0).int()
    assert_follows(sw.masks.documents(cu_seqlens=cuts, length=total, causal=causal), rule, total)


@on_each_device
@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(-2, 1)), max_size=14), st.booleans())
def test_documents_from_ids_that_need_not_be_adjacent(device, columns, causal):
    ids = torch.tensor(columns, dtype=torch.int64).view(-1, 2).T
    mask = sw.masks.documents(ids=ids.to(device), causal=causal)
    assert_follows(mask, lambda b, i, j: ids[b, i] == ids[b, j] >= 0 and (j <= i or not causal), len(columns))


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
def test_documents_from_positions(device, causal):
    positions = torch.tensor([[5, 6, 7, 0, 1, 0, 0, 1], [2, 3, 2, 3, 4, 1, 1, 1]], device=device)
    ids = [[0, 0, 0, 1, 1, 2, 3, 3], [0, 0, 1, 1, 1, 2, 3, 4]]
    mask = sw.masks.documents(position_ids=positions, causal=causal)
    assert_follows(mask, lambda b, i, j: ids[b][i] == ids[b][j] and (j <= i or not causal), 8)


@on_each_device
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=4), st.booleans())
def test_ragged_prefill(device, pairs, causal):
    q_cuts, k_cuts = torch.tensor([(0, 0), *pairs]).cumsum(0).T.tolist()
    q_len, k_len = q_cuts[-1] + 1, k_cuts[-1] + 2
    rows, keys = labels([n for n, _ in pairs], q_len), labels([n for _, n in pairs], k_len)

    def rule(b, i, j):
        return rows[i] == keys[j] >= 0 and (not causal or q_cuts[rows[i] + 1] - i <= k_cuts[rows[i] + 1] - j)

    cuts = torch.tensor([q_cuts, k_cuts], device=device)
    mask = sw.masks.documents(cu_seqlens=cuts[0], cu_seqlens_k=cuts[1], length=q_len, k_len=k_len, causal=causal)
    assert_follows(mask, rule, q_len, k_len)


windows = st.sampled_from([0, 2, 10**12, (0, 0), (1, 3), (10**12, 1), (2, 10**12)])


def window_rule(row_ids, key_ids, window, causal):
    """Counts a document's own tokens, back from its last query and its last key."""
    left, right = window if isinstance(window, tuple) else (window, 10**12)

    def rule(b, i, j):
        ahead = row_ids[b][i:].count(row_ids[b][i]) - key_ids[b][j:].count(key_ids[b][j])
        return row_ids[b][i] == key_ids[b][j] >= 0 and -left <= ahead <= (0 if causal else right)

    return rule


@on_each_device
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 8)), max_size=4), windows, st.booleans())
def test_a_window_is_aligned_in_each_document(device, pairs, window, causal):
    options = {"window": window, "causal": causal, "device": device}
    q_cuts, k_cuts = torch.tensor([(0, 0), *pairs]).cumsum(0).T.tolist()
    q_len, k_len, lengths = q_cuts[-1], k_cuts[-1] + 2, [n for n, _ in pairs]
    rows, keys = [labels(lengths, q_len)], [labels([n for _, n in pairs], k_len)]
    mask = sw.masks.documents(cu_seqlens=q_cuts, cu_seqlens_k=k_cuts, k_len=k_len, **options)
    assert_follows(mask, window_rule(rows, keys, window, causal), q_len, k_len)
    positions = [position for length in lengths for position in range(length)]
    for description in ({"lengths": lengths}, {"cu_seqlens": q_cuts}, {"position_ids": positions}, {"ids": rows}):
        assert_follows(sw.masks.documents(**description, **options), window_rule(rows, rows, window, causal), q_len)


@on_each_device
@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 1)), min_size=1, max_size=20), windows, st.booleans())
def test_a_window_skips_the_tokens_between_a_documents_runs(device, columns, window, causal):
    ids = torch.tensor(columns).T
    mask = sw.masks.documents(ids=ids.to(device), window=window, causal=causal)
    assert_follows(mask, window_rule(ids.tolist(), ids.tolist(), window, causal), len(columns))


def test_a_window_needs_spans_only_for_the_runs_that_it_reaches():
    assert sw.masks.documents(ids=[0, 1] * 300, window=2)._plan.span_count == 3


def test_each_request_of_a_prefill_sees_its_own_last_keys():
    mask = sw.masks.documents(cu_seqlens=[0, 100, 200], cu_seqlens_k=[0, 300, 700], window=63)
    last = torch.cat((torch.arange(200, 300), torch.arange(600, 700)))[:, None]
    assert torch.equal(mask.to_dense()[0, 0], (last - 63 <= torch.arange(700)) & (torch.arange(700) <= last))


@on_each_device
@given(sizes)
def test_blockwise(device, lengths):
    total = sum(lengths) + 2
    ids = labels(lengths, total)
    mask = sw.masks.blockwise(lengths, length=total, device=device)
    assert_follows(mask, lambda b, i, j: j <= i and ids[i] >= 0 and ids[i] in (ids[j], max(ids)), total)


@on_each_device
def test_prefix(device):
    assert_follows(sw.masks.prefix(6, 3, device=device), lambda b, i, j: j <= i or j < 3, 6)
    batch = sw.masks.prefix(6, torch.tensor([0, 4, 6], device=device))
    assert_follows(batch, lambda b, i, j: j <= i or j < (0, 4, 6)[b], 6)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_padding(device, dtype):
    keep = (torch.rand(2, 70) < 0.7).tolist()
    mask = sw.masks.padding(torch.tensor(keep, dtype=dtype, device=device))
    assert_follows(mask, lambda b, i, j: keep[b][i] and keep[b][j], 70)


@on_each_device
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)).map(sorted), max_size=3))
def test_bidirectional_spans(device, spans):
    mask = sw.masks.bidirectional_spans(12, spans, device=device)
    assert_follows(mask, lambda b, i, j: j <= i or any(a <= min(i, j) and max(i, j) < z for a, z in spans), 12)


@on_each_device
def test_eviction(device):
    expiry = torch.randint(12, (2, 9))
    assert_follows(sw.masks.eviction(expiry.to(device)), lambda b, i, j: j <= i < expiry[b, j], 9)
    assert sw.masks.eviction(expiry[None]).shape == (1, 2, 9, 9)


groups = st.lists(st.tuples(st.integers(0, 6), st.lists(st.integers(0, 5), max_size=3)), max_size=3)


@given(st.lists(groups, min_size=1, max_size=2), st.none() | st.integers(0, 8))
def test_shared_prompt(rows, window):
    def describe(row):
        """(group, answer or -1, position in its own sequence) for each token."""
        for group, (prompt, answers) in enumerate(row):
            yield from ((group, -1, position) for position in range(prompt))
            yield from ((group, answer, prompt + t) for answer, size in enumerate(answers) for t in range(size))

    tokens = [list(describe(row)) for row in rows]

    def rule(b, i, j):
        if max(i, j) >= len(tokens[b]):
            return False
        (group, answer, position), (key_group, key_answer, key_position) = tokens[b][i], tokens[b][j]
        reach = position if window is None else window
        return group == key_group and key_answer in (-1, answer) and 0 <= position - key_position <= reach

    assert_follows(sw.masks.shared_prompt(rows, window=window), rule, max(map(len, tokens)))
    assert_follows(sw.masks.shared_prompt(rows[0], window=window), rule, len(tokens[0]))


@on_each_device
@given(st.data(), st.integers(1, 14))
def test_tree_in_any_order(device, data, size):
    order = data.draw(st.permutations(range(size)))
    parents = [0] * size
    for rank, token in enumerate(order):
        parents[token] = data.draw(st.sampled_from([-1, *order[:rank]]))

    def sees(b, i, j):
        return i == j or (parents[i] >= 0 and sees(b, parents[i], j))

    assert_follows(sw.masks.tree(torch.tensor(parents, device=device)), sees, size)


def test_a_long_chain_is_a_tree_of_one_span():
    mask = sw.masks.tree(list(range(-1, 19_999)))
    assert torch.equal(mask._plan.data, sw.masks.causal(20_000)._plan.data)


FLASHMASK_HIDES = {
    (True, 1): lambda i, a: i >= a,
    (True, 2): lambda i, a, b: a <= i < b,
    (False, 2): lambda i, a, b: i >= a or i < b,
    (False, 4): lambda i, a, b, c, d: a <= i < b or c <= i < d,
}


@on_each_device
@pytest.mark.parametrize(("causal", "n"), FLASHMASK_HIDES)
@pytest.mark.parametrize(("q_len", "k_len"), [(40, 40), (9, 60), (30, 20)])
def test_flashmask_intervals_that_cross_overlap_and_overrun(device, causal, n, q_len, k_len):
    indices = torch.randint(q_len + 4, (3, 1, k_len, n), dtype=torch.int32)
    values, hides = indices.tolist(), FLASHMASK_HIDES[causal, n]
    mask = sw.Mask.from_flashmask(indices.to(device), causal=causal, q_len=q_len)
    assert_follows(
        mask, lambda b, i, j: not hides(i, *values[b][0][j]) and (j <= i + k_len - q_len or not causal), q_len, k_len
    )


@on_each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_the_twelve_families(device, family):
    example = sample(family, 700, heads=3, device=device)
    mask, tokens = example.mask(), torch.arange(700, device=device)
    heads = torch.arange(mask.shape[1], device=device)[:, None, None]
    assert torch.equal(mask.to_dense(), example.rule(heads, tokens[:, None], tokens).expand(mask.shape))
    assert len(FAMILIES) == 12
