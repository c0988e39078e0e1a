"""Values that the host would refuse, and that only a kernel sees when they are on a device."""

import pytest
import torch

from tests.paging import assert_attends, every_backend, make_step, none_and_all, portable, raw_attend, visibility

MOST, LEAST = 2**31 - 1, -(2**31)


@every_backend
@none_and_all
def test_keys_on_pages_that_do_not_exist_are_skipped(setup, kind):
    step = make_step(setup, [(1, 79), (10, 79), (2, 16)], kind)
    step.table[:2, 1], step.table[0, 2], step.table[1, 4], step.table[2, 0] = len(step.k_cache), -7, MOST, LEAST
    visible = [visibility(step, request) for request in range(3)]
    visible[0][:, 16:48] = visible[1][:, 16:32] = visible[1][:, 64:] = visible[2][:] = False
    assert_attends(raw_attend(step), step, visible)


@every_backend
def test_a_wild_length_reads_only_what_the_table_lists(setup):
    step = make_step(setup, [(1, 64), (10, 64), (1, 0), (10, 0), (3, 20)])
    step.lengths[:4] = torch.tensor([MOST, MOST, -5, LEAST])
    visible = [visibility(step, request) for request in range(5)]
    visible[1][:] = True
    assert_attends(raw_attend(step._replace(table=step.table[:, :4])), step, visible)


@portable
def test_int64_values_do_not_wrap_to_valid_ones(setup):
    step = make_step(setup, [(1, 64), (1, 32), (10, 64)])
    table, lengths = step.table[:, :4].long(), step.lengths.long()
    table[0, 1] += 2**32
    lengths[1] -= 2**32
    visible = [visibility(step, request) for request in range(3)]
    visible[0][:, 16:32] = visible[1][:] = False
    assert_attends(raw_attend(step._replace(table=table, lengths=lengths)), step, visible)


@pytest.mark.slow_except("torch-", "(0, 30")
@every_backend
@pytest.mark.parametrize(
    "boundaries",
    [(0, 30, 0, 30, 0), (30, 20, 10, 0, 0), (LEAST, MOST, LEAST, MOST, 5), (-3, 2, 2, 9, 31), (4, 5, 6, 7, 8)],
    ids=str,
)
def test_wild_boundaries_read_nothing_outside_the_inputs(setup, boundaries):
    """NaN lies all around q and the keys, so a stray read shows."""
    step = make_step(setup, [(30, 40), (0, 0), (0, 0), (0, 0)], heads=2, kv_heads=1)
    q = torch.nn.functional.pad(step.q, (0, 0, 0, 0, 64, 64), value=torch.nan)[64:-64]
    same = {"table": step.table[:1].repeat(4, 1), "lengths": step.lengths[:1].repeat(4)}
    out, lse = raw_attend(step._replace(q=q, boundaries=step.lengths.new_tensor(boundaries), **same))
    assert out.isfinite().all() and not lse.isnan().any()
