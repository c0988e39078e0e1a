"""ALiBi over pages."""

import pytest
import torch

import spanwise as sw
from tests.helpers import alibi_slopes, over
from tests.paging import (
    HOPPER,
    SETUPS,
    TORCH,
    assert_attends,
    assert_same_bits,
    attend,
    check,
    every_backend,
    make_step,
    paginated,
    raw_attend,
)

MIXED = [(1, 300), (4, 9), (0, 30), (70, 200), (9, 5), (2, 0)]


@pytest.mark.slow_except("torch-", "plain-True-triton")
@every_backend
@pytest.mark.parametrize(("kind", "causal"), [("plain", True), ("plain", False), ("fp8", True), ("fp8+options", True)])
def test_each_request_and_head_has_its_slope(setup, kind, causal):
    slopes = alibi_slopes(len(MIXED), 4, device=setup.device)
    check(make_step(setup, MIXED, kind, padding=2, causal=causal, alibi_slopes=slopes))


@pytest.mark.slow_except("torch-")
@over(*SETUPS, HOPPER._replace(dim=64, v_dim=64), HOPPER._replace(dim=256, v_dim=256))
def test_repeated_decodes_and_chunks_with_one_set_of_slopes(setup):
    for queries, window in ((1, None), (1, None), (1, None), (1, 40), (40, 90)):
        options = {"window": window, "alibi_slopes": alibi_slopes(4, device=setup.device)}
        check(make_step(setup, [(queries, 700), (queries, 41)], ragged=False, page_size=4, **options))


@pytest.mark.slow_except("torch-")
@every_backend
def test_each_rank_counts_global_positions(setup):
    step = make_step(setup, MIXED, heads=2, kv_heads=1, alibi_slopes=alibi_slopes(2, device=setup.device))
    parts = [raw_attend(paginated(step, sharding=(rank, 2, 3)), (rank, 2, 3), torch.float32) for rank in range(2)]
    out, lse = sw.merge(*([x[None] for x in xs] for xs in zip(*parts, strict=True)))
    assert_attends((out[0], lse[0]), step)


def test_slopes_in_another_dtype_and_layout_give_the_same_bits():
    slopes = alibi_slopes(4, len(MIXED)).bfloat16().T
    step = make_step(TORCH, MIXED)
    assert_same_bits(attend(step, alibi_slopes=slopes), attend(step, alibi_slopes=slopes.float().contiguous()))


def test_slopes_for_other_requests_are_named():
    with pytest.raises(ValueError, match=r"shape \[2, 4\], and must be \[heads 4\] or \[batch 6, heads 4\]"):
        attend(make_step(TORCH, MIXED), alibi_slopes=torch.ones(2, 4))
