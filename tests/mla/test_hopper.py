"""Each way through the Hopper kernel: its three loaders, and its blocks of 16 and of 64 rows."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from spanwise.mla._api import attend_sparsely
from spanwise.mla._problem import Selected
from tests import strategies
from tests.decoding import (
    HOPPER,
    HOPPER_FP16,
    SCALE,
    assert_attends,
    check_decode,
    decode,
    for_form,
    paged,
    raw_decode,
    visibility,
)
from tests.helpers import over

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


class Way(NamedTuple):
    page_sizes: tuple
    shapes: tuple
    """(tokens, heads)."""
    fp8: bool | str | int = False

    @property
    def dim(self):
        return for_form(HOPPER, self.fp8).dim


FEW, MANY = ((4, 3), (1, 16), (2, 8), (1, 1)), ((5, 20), (1, 17), (1, 64), (2, 128), (70, 3))
WAYS = {
    "boxes of 64, few rows": Way((64, 256), FEW),
    "boxes of 16, few rows": Way((16, 48), FEW),
    "boxes of 64": Way((64, 192), MANY),
    "boxes of 16": Way((16, 32), MANY),
    "gathered, few rows": Way((3, 1, 100), FEW),
    "gathered": Way((3, 1, 100), MANY),
    "widened, few rows": Way((64, 1, 5), FEW, fp8=True),
    "widened": Way((64, 1, 5), MANY, fp8=True),
    "plain FP8, few rows": Way((64, 1, 5), FEW, fp8="plain"),
    "plain FP8": Way((64, 1, 5), MANY, fp8="plain"),
    "584 bytes, few rows": Way((64, 1, 5), FEW, fp8=584),
    "584 bytes": Way((64, 1, 5), MANY, fp8=584),
    "528 bytes, few rows": Way((64, 1, 5), FEW, fp8=528),
    "528 bytes": Way((64, 1, 5), MANY, fp8=528),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def inputs(setup, way, lengths, keys=None):
    pages = paged(for_form(setup, way.fp8), lengths, way.page_sizes[0], fp8=way.fp8, keys=keys)
    return setup.randn(len(lengths), *way.shapes[0], way.dim), pages


@pytest.mark.parametrize("name", [name for name, way in WAYS.items() if way.fp8 in (False, "plain")])
def test_a_key_that_is_all_value(name):
    setup, way = HOPPER._replace(dim=512), WAYS[name]
    check_decode(setup, setup.randn(3, *way.shapes[0], 512), paged(setup, [700, 9, 64], way.page_sizes[0], fp8=way.fp8))


@every_way
@pytest.mark.parametrize("has_tree", [False, True])
@settings(max_examples=25)
@given(data=st.data())
def test_any_lengths_and_rule(way, has_tree, data):
    setup = for_form(HOPPER_FP16 if has_tree else HOPPER, way.fp8)
    lengths = data.draw(st.lists(st.one_of(st.integers(0, 70), st.integers(0, 2500)), min_size=1, max_size=5))
    tokens, heads = data.draw(st.sampled_from(way.shapes))
    torch.manual_seed(sum(lengths))
    options = {"causal": data.draw(st.booleans()), "batch_invariant": data.draw(st.booleans())}
    if has_tree:
        options |= {"draft_mask": setup.randn(len(lengths), tokens, tokens) < 0, "sinks": setup.randn(heads)}
    pages = paged(setup, lengths, data.draw(st.sampled_from(way.page_sizes)), fp8=way.fp8)
    scale = data.draw(st.sampled_from([SCALE, SCALE, 0.3, -SCALE]))
    check_decode(setup, setup.randn(len(lengths), tokens, heads, way.dim), pages, scale, **options)


@every_way
def test_every_length_to_three_tiles_and_the_same_bits_again(way):
    """Each program takes several sequences, so every channel goes round many times."""
    q, pages = inputs(HOPPER, way, [length % 193 for length in range(600)])
    first = check_decode(HOPPER, q, pages)
    assert all(torch.equal(x, y) for _ in range(20) for x, y in zip(decode(HOPPER, q, pages), first, strict=True))


@every_way
@pytest.mark.parametrize("growth", [0.01, 0.085, 1, -0.1])
def test_scores_that_keep_growing(way, growth):
    """By less than the softmax's headroom in a tile, by about as much, and by far more. No sequence is split."""
    keys = HOPPER.randn(132, 640, way.dim)
    # Beside a plain FP8 cache, q holds most of the growth.
    share = 64 if way.fp8 == "plain" else 1
    keys[..., -1] = torch.arange(640, device="cuda") * growth / share
    q, pages = inputs(HOPPER, way, [640] * 132, keys)
    q[..., -1] = share / SCALE
    q[:, :, ::2, -1] = 0
    check_decode(HOPPER, q, pages)


@every_way
def test_wild_pages_are_skipped(way):
    size = way.page_sizes[0]
    q, pages = inputs(HOPPER, way, [5 * size - 1] * 2)
    pages.table[0, 1], pages.table[0, 2], pages.table[1, 4] = len(pages.cache), -7, 2**31 - 1
    visible = visibility(pages.lengths, q.shape[1], 5 * size - 1)
    visible[0, :, size : 3 * size] = visible[1, :, 4 * size :] = False
    table = pages.table.long()
    table[0, 2] = 2**32 + 2
    assert_attends(raw_decode(HOPPER, q, pages.cache, table, pages.lengths), q, pages.keys, visible)


@every_way
def test_ranks_see_by_global_position(way):
    lengths, keys = torch.tensor([2, 131, 900], device="cuda").int(), HOPPER.randn(3, 900, way.dim)
    q, whole = inputs(HOPPER, way, lengths.tolist(), keys)
    parts = []
    for rank in range(3):
        own = (torch.arange(900, device="cuda") // 2 % 3 == rank).nonzero()[:, 0]
        _, pages = inputs(HOPPER, way, (own < lengths[:, None]).sum(1).tolist(), keys[:, own])
        parts.append(raw_decode(HOPPER, q, pages.cache, pages.table.long(), lengths, dealing=(rank, 3, 2)))
    assert_attends(sw.merge(*zip(*parts, strict=True)), q, whole.keys, visibility(lengths, q.shape[1], 900))


@every_way
@pytest.mark.parametrize("layout", ["heads first", "tokens first", "inside NaNs"])
def test_aligned_strides(way, layout):
    q, pages = inputs(HOPPER, way, [150, 33])
    in_layers = torch.stack([pages.cache.view(torch.uint8)] * 2, 1)[:, 1].view(pages.cache.dtype)
    layers = in_layers if way.fp8 else strategies.LAYOUTS[layout](pages.cache)
    check_decode(HOPPER, strategies.LAYOUTS[layout](q), pages._replace(cache=layers))


@over(HOPPER)
def test_an_unaligned_q_is_copied_and_an_unaligned_cache_goes_to_triton(setup):
    lay, pages = strategies.LAYOUTS["unaligned inside NaNs"], paged(setup, [150, 33])
    q = lay(setup.randn(2, 1, 4, 576))
    check_decode(setup, q, pages)
    pages = pages._replace(cache=lay(pages.cache))
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        decode(setup, q, pages)
    portable, _ = check_decode(setup._replace(backend="triton"), q, pages)
    with pytest.warns(RuntimeWarning, match="far slower 'triton'.*a tensor of its own"):
        chosen, _ = check_decode(setup._replace(backend=None), q, pages)
    assert torch.equal(chosen, portable)


def test_hopper_is_the_default():
    q, pages = HOPPER.randn(2, 1, 16, 576), paged(HOPPER, [3000, 33])
    chosen, named, other = (decode(HOPPER._replace(backend=name), q, pages)[0] for name in (None, "hopper", "triton"))
    assert torch.equal(chosen, named) and not torch.equal(chosen, other)


@over(HOPPER, HOPPER_FP16)
@pytest.mark.parametrize("tokens", [1, 200])
def test_the_largest_score_is_exact_though_the_base_lags(setup, tokens):
    q, cache = setup.randn(1, tokens, 70, 576), setup.randn(1, 1000, 1, 576)
    indices = torch.arange(1000, device="cuda").int().expand(1, tokens, -1)
    top = attend_sparsely(q, cache, Selected(indices), SCALE, 512, None, backend=setup.backend).row_max
    torch.testing.assert_close(top, (q.double() @ cache[0, :, 0].double().T * SCALE).amax(3).mT.float())
