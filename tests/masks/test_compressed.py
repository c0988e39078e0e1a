import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spanwise as sw
from tests.helpers import DEVICES


def by_definition(lengths, ratio, length):
    """(bool [S, entries], each entry's tokens)."""
    visible, pooled, start = torch.zeros(length, length // ratio, dtype=torch.bool), [], 0
    for size in lengths:
        for t, j in itertools.product(range(size), range(size // ratio)):
            visible[start + t, len(pooled) + j] = j < (t + 1) // ratio
        pooled += [list(range(start + j * ratio, start + (j + 1) * ratio)) for j in range(size // ratio)]
        start += size
    return visible, pooled + [[-1] * ratio] * (length // ratio - len(pooled))


def check(result, rows, ratio, length):
    mask, pooled = result
    assert mask.shape == (len(rows), 1, length, length // ratio) and pooled.dtype == torch.int64
    for index, lengths in enumerate(rows):
        visible, tokens = by_definition(lengths, ratio, length)
        assert torch.equal(mask.to_dense()[index, 0].cpu(), visible) and pooled[index].tolist() == tokens


sizes = st.lists(st.integers(0, 14), max_size=5)


@pytest.mark.parametrize("device", DEVICES)
@given(rows=st.lists(sizes, min_size=1, max_size=3), ratio=st.integers(1, 6), spare=st.integers(0, 5))
def test_each_form_follows_the_definition(device, rows, ratio, spare):
    options, length = {"ratio": ratio, "return_tokens": True, "device": device}, max(map(sum, rows)) + spare
    check(sw.masks.compressed(rows, length=length, **options), rows, ratio, length)
    cuts = torch.tensor([0, *itertools.accumulate(rows[0])], device=device)
    check(sw.masks.compressed(cu_seqlens=cuts, length=length, **options), rows[:1], ratio, length)
    positions = [position for size in rows[0] for position in range(size)]
    check(sw.masks.compressed(position_ids=positions, **options), rows[:1], ratio, len(positions))


def test_tokens_count_from_the_documents_start_whatever_its_first_position():
    mask = sw.masks.compressed(position_ids=[7, 8, 9, 10, 3, 4], ratio=2)
    assert torch.equal(mask.to_dense()[0, 0], by_definition([4, 2], 2, 6)[0])


def test_no_value_is_read():
    def build(positions):
        return sw.masks.compressed(position_ids=positions, ratio=4, return_tokens=True)

    positions = torch.arange(300)[None] % 131
    check(torch.compile(build, fullgraph=True, backend="aot_eager")(positions), [[131, 131, 38]], 4, 300)


@pytest.mark.gpu
def test_it_never_waits_for_the_device():
    cuts = torch.tensor([0, 131, 290], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = sw.masks.compressed(cu_seqlens=cuts, length=300, ratio=4, return_tokens=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(result, [[131, 159]], 4, 300)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ratio": 2}, ValueError, "compressed takes exactly one of lengths, position_ids, cu_seqlens, but got none"),
        ({"ratio": 2, "lengths": [4], "cu_seqlens": [0, 4]}, ValueError, "but got lengths and cu_seqlens"),
        ({"ratio": 0, "lengths": [4]}, ValueError, "ratio is 0, and must be at least 1"),
        ({"ratio": 2.0, "lengths": [4]}, TypeError, "ratio must be an int"),
        ({"ratio": 2, "lengths": [4], "length": 3}, ValueError, "must be at most length"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        sw.masks.compressed(**arguments)
