from itertools import accumulate

import pytest

from tests.paging import DRAFT_SIZE, assert_same_bits, attend, check, every_backend, make_step, none_and_all


@pytest.mark.slow_except("torch-")
@every_backend
@none_and_all
@pytest.mark.parametrize("window", [None, 150])
def test_a_request_has_the_same_bits_alone_and_in_a_batch_ragged_or_not(setup, kind, window):
    requests = [(1, 700), (DRAFT_SIZE, 3), (2, 1300), (0, 9), (40, 260)]
    step = make_step(setup, requests, kind, heads=2, kv_heads=1, padding=3, window=window, batch_invariant=True)
    (out, lse), starts = check(step), list(accumulate((n for n, _ in requests), initial=0))
    for at in (0, 1, 2, 4):
        (count, length), rows, own = requests[at], slice(*starts[at : at + 2]), slice(at, at + 1)
        table = step.table[own, : -(-length // 16)]
        alone = step._replace(q=step.q[rows], table=table, lengths=step.lengths[own])
        if "draft_mask" in step.options:
            alone = alone.using(draft_mask=step.options["draft_mask"][own])
        expected = out[rows], lse[:, rows]
        assert_same_bits(attend(alone._replace(boundaries=step.lengths.new_tensor([0, count]))), expected)
        if "draft_mask" in step.options:
            own_mask = None if count > DRAFT_SIZE else alone.options["draft_mask"][:, :count, :count]
            alone = alone.using(draft_mask=own_mask)
            if own_mask is None:
                # A batch's mask must cover its queries. A call with none has its own kernel, which may round otherwise.
                expected = attend(alone._replace(boundaries=step.lengths.new_tensor([0, count])))
        got = attend(alone._replace(q=alone.q[None], boundaries=None))
        assert_same_bits([x[0] for x in got], expected)


@pytest.mark.slow_except("torch-")
@every_backend
def test_a_decode_has_the_same_bits_beside_many_others(setup):
    step = make_step(setup, [(1, 600)] + [(1, 2)] * 14, heads=2, kv_heads=1, ragged=False, batch_invariant=True)
    alone = step._replace(q=step.q[:1], table=step.table[:1], lengths=step.lengths[:1])
    assert_same_bits(attend(alone), [x[:1] for x in check(step)])
