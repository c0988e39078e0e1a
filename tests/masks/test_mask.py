"""The operations on a `Mask`, against the same operations on its dense form."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spanwise as sw
from tests import strategies
from tests.helpers import DEVICES


@st.composite
def masks(draw, count=1):
    q_len, k_len = draw(strategies.lengths(150)), draw(strategies.lengths(150))
    return [draw(strategies.masks(q_len, k_len, 2, (1, 2, 4))) for _ in range(count)]


def assert_is(mask, dense):
    assert torch.equal(mask.to_dense().cpu(), dense)
    # Spans that overlapped would be counted twice here.
    assert torch.equal(mask.depth().cpu(), dense.tril(dense.shape[3] - dense.shape[2] - 1).sum(3).squeeze(1))


@pytest.mark.parametrize("device", DEVICES)
@given(masks(2))
def test_and_and_or(device, both):
    (a, dense_a), (b, dense_b) = both
    heads = max(a.shape[1], b.shape[1])
    dense_a, dense_b = (x.repeat_interleave(heads // x.shape[1], 1) for x in (dense_a, dense_b))
    assert_is(a.to(device) & b, dense_a & dense_b)
    assert_is(a | b.to(device), dense_a | dense_b)
    assert (a & b)._plan.span_count == a._plan.span_count + b._plan.span_count - 1


def test_a_union_has_the_sum_of_the_span_counts():
    padding = sw.masks.padding(torch.rand(2, 50) < 0.5)
    a, b = sw.masks.global_window(50, 2, 3), sw.masks.window(50, 9)
    assert (a | b)._plan.span_count == ((a & padding) | (b & padding))._plan.span_count == 3


@given(masks(), st.data())
def test_rows(one, data):
    [(mask, dense)] = one
    start, stop = sorted(data.draw(st.integers(0, mask.shape[2])) for _ in range(2))
    assert_is(mask.rows(start, stop), dense[:, :, start:stop])


@pytest.mark.parametrize("device", DEVICES)
@given(masks())
def test_previous_is_the_last_earlier_key(device, one):
    [(mask, dense)] = one
    q_len, k_len = dense.shape[2:]
    expected = torch.where(dense.tril(k_len - q_len - 1), torch.arange(k_len), -1).amax(3)
    assert torch.equal(mask.to(device).previous().cpu(), expected.squeeze(1))


def test_each_answer_continues_from_its_prompt():
    mask = sw.masks.shared_prompt([(3, [2, 2]), (1, [1])])
    assert mask.depth().tolist() == [[0, 1, 2, 3, 4, 3, 4, 0, 1]]
    assert mask.previous().tolist() == [[-1, 0, 1, 2, 3, 2, 5, -1, 7]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(9, 13), (2, 3, 40, 7), (2, 3, 40, 9000), (0, 4), (4, 0)])
def test_from_dense(device, shape):
    dense = torch.rand(shape) < 0.5
    assert_is(sw.Mask.from_dense(dense.to(device)), dense if dense.ndim == 4 else dense[None, None])


@given(masks())
def test_pickles_and_copies(one):
    [(mask, dense)] = one
    assert_is(pickle.loads(pickle.dumps(mask)), dense)
    assert_is(copy.deepcopy(mask), dense)


def test_the_pickled_form_stays_readable():
    """Users store masks in datasets, so this name and this state must always load."""
    stored = pickle.loads(b"cspanwise.masks._mask\nMask\n.")
    mask = stored.__new__(stored)
    mask.__setstate__({"spans": spans(0, 2, 1, 3).int(), "keep": torch.tensor([[[True, True, False]]]), "q_len": 3})
    assert mask.to_dense()[0, 0].tolist() == [[True, False], [True, True], [False, False]]
    assert mask.__getstate__().keys() == {"spans", "keep", "q_len"}


def test_copy_takes_fewer_spans_and_dropped_rows_in_place():
    mask = sw.masks.global_window(40, 2, 3) & sw.masks.padding([True] * 40)
    other = sw.masks.padding(torch.arange(40) % 3 > 0)
    address = mask._plan.data.data_ptr()
    assert mask.copy_(other) is mask and mask._plan.data.data_ptr() == address
    assert_is(mask & sw.masks.causal(40), other.to_dense().tril())


def test_print_draws_the_mask():
    assert str(sw.masks.documents([2, 1], length=4)).splitlines() == [
        "Mask(shape=[1, 1, 4, 4], spans=1, device='cpu'): 25.0% visible",
        "██······",
        "████····",
        "····██··",
        "········",
    ]


def test_print_shades_a_long_mask_without_a_dense_tensor():
    lines = str(sw.masks.causal(2**20)).splitlines()
    assert lines[0].endswith("50.0% visible")
    assert lines[1:] == ["██" * row + "▒▒" + "··" * (23 - row) for row in range(24)]


@pytest.mark.gpu
def test_host_tensors_may_be_expanded_or_refilled():
    positions = (torch.arange(50) % 20).pin_memory()
    expected = sw.masks.documents(position_ids=positions).to_dense()
    torch.cuda._sleep(10**8)
    built = [sw.masks.documents(position_ids=x, device="cuda") for x in (positions, positions.expand(3, 50))]
    positions.zero_()
    assert all((mask.to_dense().cpu() == expected).all() for mask in built)


def dense(*shape):
    return torch.ones(shape, dtype=torch.bool)


def spans(*edges):
    return torch.tensor(edges).view(1, 1, -1, 1, 2)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "build a Mask with", lambda: sw.Mask()),
        (TypeError, "q_len must be an int", lambda: sw.masks.causal(4.0)),
        (TypeError, "q_len must be an int", lambda: sw.masks.causal(torch.tensor(4.0))),
        (ValueError, "visible has 0 heads", lambda: sw.Mask.from_dense(dense(1, 0, 3, 3))),
        (ValueError, "k_len is -1", lambda: sw.masks.causal(4, -1)),
        (ValueError, "limit of 16,777,216", lambda: sw.masks.causal(2**24 + 1)),
        (ValueError, "limit of 16,777,216", lambda: sw.masks.documents([2**24, 1])),
        (ValueError, "left is -1", lambda: sw.masks.window(4, -1)),
        (ValueError, "global_len is 5", lambda: sw.masks.global_window(4, 5, 1)),
        (ValueError, "prefix_len is 9, but it must be at most length", lambda: sw.masks.prefix(4, 9)),
        (ValueError, "exactly one of.* got none", lambda: sw.masks.documents()),
        (ValueError, "got lengths and ids", lambda: sw.masks.documents([1], ids=[0])),
        (ValueError, r"lengths\[1\] is -2", lambda: sw.masks.documents([3, -2])),
        (TypeError, "lengths must hold integers", lambda: sw.masks.documents([1.5])),
        (TypeError, "lengths must be a tensor or a list", lambda: sw.masks.documents("abc")),
        (ValueError, "sum of lengths is 5.*length, which is 4", lambda: sw.masks.documents([5], length=4)),
        (ValueError, "cu_seqlens is 9.*length, which is 8", lambda: sw.masks.documents(cu_seqlens=[0, 9], length=8)),
        (ValueError, r"cu_seqlens\[0\] is 1.*start with 0", lambda: sw.masks.documents(cu_seqlens=[1, 4])),
        (ValueError, r"cu_seqlens\[2\] is 3.*cannot fall", lambda: sw.masks.documents(cu_seqlens=[0, 4, 3])),
        (ValueError, "length= is needed", lambda: sw.masks.documents(cu_seqlens=torch.arange(3, device="meta"))),
        (ValueError, "must match", lambda: sw.masks.documents(cu_seqlens=[0, 1], cu_seqlens_k=[0, 1, 2])),
        (ValueError, "k_len needs cu_seqlens_k", lambda: sw.masks.documents([2], k_len=3)),
        (ValueError, "length is 3, but ids has 2", lambda: sw.masks.documents(ids=[0, 0], length=3)),
        (ValueError, "ids needs 257 spans", lambda: sw.masks.documents(ids=[0, 1] * 257)),
        (TypeError, "keep must be bool", lambda: sw.masks.padding(torch.zeros(1, 3))),
        (ValueError, r"keep\[1\] is 2", lambda: sw.masks.padding([1, 2])),
        (TypeError, r"\(prompt_len, \[answer_len", lambda: sw.masks.shared_prompt([(3, 4)])),
        (ValueError, "answer's length in groups is -1", lambda: sw.masks.shared_prompt([(3, [-1])])),
        (ValueError, r"parents\[1\] is 2", lambda: sw.masks.tree([-1, 2])),
        (ValueError, "cycle above token 1", lambda: sw.masks.tree([-1, 2, 1])),
        (ValueError, "is 5, but it must be at most q_len", lambda: sw.Mask.from_spans(spans(0, 5), 4)),
        (ValueError, r"is \[3, 1\], but a span's start", lambda: sw.Mask.from_spans(spans(3, 1), 4)),
        (ValueError, r"spans has shape \[1, 2\]", lambda: sw.Mask.from_spans(torch.tensor([[0, 1]]), 4)),
        (ValueError, "causal=True takes 1 or 2", lambda: sw.Mask.from_flashmask(dense(1, 1, 3, 4).int(), causal=True)),
        (TypeError, "visible must be bool", lambda: sw.Mask.from_dense(torch.zeros(2, 2))),
        (ValueError, "limit of 256", lambda: sw.Mask.from_dense((torch.arange(514) % 2 == 0)[:, None])),
        (ValueError, "cannot combine", lambda: sw.masks.causal(3) & sw.masks.causal(4)),
        (ValueError, "cannot combine", lambda: sw.masks.padding(dense(2, 3)) | sw.masks.padding(dense(3, 3))),
        (TypeError, "unsupported operand", lambda: sw.masks.causal(3) & 1),
        (TypeError, "combine masks with `&`", lambda: sw.masks.causal(3) and sw.masks.window(3, 1)),
        (TypeError, r"combine masks with `&` and `\|`", lambda: sw.masks.causal(3) or sw.masks.window(3, 1)),
        (TypeError, "mask is not None", lambda: not sw.masks.causal(3)),
        (ValueError, "window is -1", lambda: sw.masks.documents([3], window=(2, -1))),
        (ValueError, r"window is \(1, 2, 3\), and must be", lambda: sw.masks.documents([3], window=(1, 2, 3))),
        (TypeError, "window must be an int", lambda: sw.masks.documents([3], window=1.5)),
        (ValueError, r"rows\(1, 4\) needs", lambda: sw.masks.causal(3).rows(1, 4)),
        (TypeError, "device must be", lambda: sw.masks.causal(3).to(torch.float16)),
        (ValueError, "built with padding", lambda: sw.masks.causal(2).copy_(sw.masks.padding([True, False]))),
        (ValueError, "no more spans", lambda: sw.masks.causal(3).copy_(sw.masks.global_window(3, 1, 1))),
    ],
)
def test_bad_input_names_its_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()
