"""The tile plan: what it promises the kernels, its size, and that both of its builders agree."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from spanwise.masks._plan import TILE
from spanwise.masks._plan_kernels import fill_with_kernels
from spanwise.masks._plan_op import allocate, build_plan
from spanwise.testing._families import sample
from tests import strategies
from tests.helpers import KERNEL_DEVICE


@st.composite
def masks(draw):
    return draw(strategies.masks(draw(strategies.lengths(700)), draw(strategies.lengths(700)), 2, (1, 2)))


@settings(max_examples=40)
@given(masks())
def test_lines_hold_every_visible_pair_and_come_heaviest_first(pair):
    mask, dense = pair
    for lines, visible in ((mask._plan.row_lines, dense), (mask._plan.key_lines, dense.mT)):
        for plane, seen in zip(lines.flatten(0, 1), visible.flatten(0, 1), strict=True):
            assert sorted(plane[:, 0].tolist()) == list(range(len(plane)))
            assert (plane[:, 3].diff() <= 0).all()
            for tile, first, end, _ in plane.tolist():
                part = seen[tile * TILE : (tile + 1) * TILE]
                assert part[:, first:end].sum() == part.sum()


def test_lines_of_documents_are_tight():
    plan = sw.masks.documents([256, 384])._plan
    assert sorted(plan.row_lines[0, 0].tolist()) == [
        [0, 0, 128, 1],
        [1, 0, 256, 2],
        [2, 256, 384, 1],
        [3, 256, 512, 2],
        [4, 256, 640, 3],
    ]


def test_many_light_lines_keep_their_order_behind_the_heavy_ones():
    lines = sw.masks.documents([3 * TILE] * 20 + [9 * TILE])._plan.row_lines[0, 0]
    assert lines[:, 0].tolist() == [67, 68, *range(67)] and lines[:5, 3].tolist() == [8, 9, 1, 2, 3]


def assert_builders_agree(spans, kept, q_len, k_len, causal):
    expected = build_plan(spans, kept, q_len, k_len, causal, torch.device("cpu"))
    got = allocate(spans, q_len, k_len, causal, torch.device(KERNEL_DEVICE))
    got.data.fill_(-7)
    on_device = (x if x is None else x.to(KERNEL_DEVICE) for x in (spans, kept))
    fill_with_kernels(got, *on_device, k_len - q_len if causal else k_len)
    assert torch.equal(got.data.cpu(), expected.data)


@settings(max_examples=15)
@given(masks(), st.booleans(), st.integers(-50, 50))
def test_the_kernels_build_the_same_plan(pair, causal, shift):
    plan = pair[0]._plan
    assert_builders_agree(plan.spans + shift, plan.kept, plan.q_len, plan.k_len, causal)
    assert_builders_agree(None, None, plan.q_len, plan.k_len, causal)


@pytest.mark.parametrize(("causal", "columns"), [(True, 1), (True, 2), (False, 2), (False, 4)])
def test_the_kernels_read_flashmask_indices_alike(causal, columns):
    indices = torch.randint(-5, 40, (2, 2, columns, 300), dtype=torch.int32).mT
    assert_builders_agree(indices, None, 30, 300, causal)


def test_the_kernels_build_the_same_plan_over_several_scans():
    plan = sample("causal_documents", 33_000).mask()._plan
    assert_builders_agree(plan.spans, None, 33_000, 33_000, False)


def test_the_kernels_plan_spans_where_they_lie():
    expected = sw.masks.documents(ids=torch.arange(300) // 50 % 2, window=70)._plan
    got = expected.with_data(torch.full_like(expected.data, -7, device=KERNEL_DEVICE))
    got.spans.copy_(expected.spans)
    fill_with_kernels(got, got.spans, None, 300)
    assert torch.equal(got.data.cpu(), expected.data)


@pytest.mark.parametrize("length", [2**12, 2**20])
def test_a_plan_takes_under_nine_bytes_a_token(length):
    assert sw.masks.documents([length // 4] * 4)._plan.data.nbytes < 9 * length


def test_opcheck():
    plan = sw.masks.padding(torch.rand(2, 200) < 0.5).to(KERNEL_DEVICE)._plan
    torch.library.opcheck(torch.ops.spanwise.plan, (plan.spans, plan.kept, 200, 200, True, plan.data.device))
    torch.library.opcheck(torch.ops.spanwise.finish_plan, (plan.data, 200, 200, 1))
