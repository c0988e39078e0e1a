"""Every builder gives the same mask from the same numbers, whatever holds them."""

import array

import numpy as np
import pytest
import torch

import spanwise as sw
from tests.helpers import DEVICES

pytestmark = pytest.mark.filterwarnings("error")


def read_only(values):
    result = np.array(values)
    result.flags.writeable = False
    return result


def field_of_records(values):
    records = np.zeros(np.shape(values), [("flag", "u1"), ("value", "i4")])
    records["value"] = values
    return records["value"]


def nested(row, number):
    def convert(values):
        return row([convert(each) for each in values]) if isinstance(values, list) else number(values)

    return convert


FORMS = {
    "reversed view": lambda values: np.flip(np.flip(values).copy()),
    "read-only": read_only,
    "byte-swapped": lambda values: np.array(values, np.dtype("i4").newbyteorder()),
    "field of records": field_of_records,
    "uint8": lambda values: np.array(values, np.uint8),
    "uint32": lambda values: np.array(values, np.uint32),
    "ulonglong": lambda values: np.array(values, np.ulonglong),
    "objects": lambda values: np.array(values, object),
    "list of arrays": lambda values: list(read_only(values)),
    "list of tensors": lambda values: list(torch.tensor(values)),
    "uint16 tensor": lambda values: torch.tensor(values, dtype=torch.uint16),
    "tuples of NumPy scalars": nested(tuple, np.uint64),
    "iterators": nested(iter, int),
}
BUILDERS = {
    "lengths": (sw.masks.documents, [3, 1, 2]),
    "one length": (sw.masks.documents, [3]),
    "batch of lengths": (sw.masks.documents, [[3, 1], [2, 0]]),
    "position_ids": (lambda x: sw.masks.documents(position_ids=x), [[254, 255, 0, 1], [0, 1, 2, 0]]),
    "ids": (lambda x: sw.masks.documents(ids=x), [[4, 4, 0, 4], [1, 2, 2, 1]]),
    "cu_seqlens": (lambda x: sw.masks.documents(cu_seqlens=x), [0, 2, 5]),
    "cu_seqlens_k": (lambda x: sw.masks.documents(cu_seqlens=[0, 1, 3], cu_seqlens_k=x), [0, 2, 5]),
    "window": (lambda x: sw.masks.documents([4, 3], causal=False, window=x), [255, 1]),
    "blockwise": (sw.masks.blockwise, [2, 1, 2]),
    "compressed": (lambda x: sw.masks.compressed(x, ratio=2), [3, 1, 4]),
    "prefix": (lambda x: sw.masks.prefix(5, x), [3, 0]),
    "padding": (sw.masks.padding, [[1, 0, 1], [0, 1, 1]]),
    "bidirectional_spans": (lambda x: sw.masks.bidirectional_spans(6, x), [[0, 2], [3, 6]]),
    "eviction": (sw.masks.eviction, [2, 4, 3, 4]),
    "answers": (lambda x: sw.masks.shared_prompt([(2, x)]), [1, 2]),
    "batch of answers": (lambda x: sw.masks.shared_prompt([[(2, x)], []]), [1, 2]),
    "from_spans": (lambda x: sw.Mask.from_spans(x, 4), [[[[[0, 2]], [[1, 4]]]]]),
    "from_flashmask": (lambda x: sw.Mask.from_flashmask(x, causal=True), [[[[2], [3], [3]]]]),
}


def assert_same(got, expected):
    assert torch.equal(got.to_dense().cpu(), expected.to_dense())


@pytest.mark.parametrize("form", FORMS)
def test_each_builder_takes(form):
    for build, values in BUILDERS.values():
        assert_same(build(FORMS[form](values)), build(values))


def test_bool_and_signed_arrays():
    visible = np.random.default_rng(0).random((5, 7)) < 0.5
    for view in (visible[::-1], visible.T, np.broadcast_to(visible[0], (5, 7)), list(visible)):
        assert sw.Mask.from_dense(view).to_dense()[0, 0].tolist() == np.array(view).tolist()
    assert_same(sw.masks.padding(visible[0, ::-1]), sw.masks.padding(visible[0, ::-1].tolist()))
    assert_same(sw.masks.tree(np.array([1, 0, 0, -1], ">i2")[::-1]), sw.masks.tree([-1, 0, 0, 1]))


def test_ranges_and_other_sequences():
    expected = sw.masks.documents([[1, 2, 3], [4]])
    ragged = np.array([np.arange(1, 4), np.array([4])], object)
    for lengths in ([range(1, 4), range(4, 5)], ragged, [array.array("H", [1, 2, 3]), {"a": 4}.values()]):
        assert_same(sw.masks.documents(lengths), expected)
    assert_same(sw.masks.documents(position_ids=[range(3), range(5, 8)]), sw.masks.documents([[3], [3]]))
    groups = zip(np.array([2, 1]), (range(1, 3), torch.tensor([3])), strict=True)
    assert_same(sw.masks.shared_prompt(groups), sw.masks.shared_prompt([(2, [1, 2]), (1, [3])]))
    for spans in ([], np.array([]), np.zeros((0, 2), int), [[]]):
        assert_same(sw.masks.bidirectional_spans(3, spans), sw.masks.causal(3))


@pytest.mark.parametrize("number", [np.uint8, np.int64, np.array, torch.tensor])
def test_scalars(number):
    for build in (
        lambda n: sw.masks.causal(n(200), n(255)).rows(n(1), n(199)),
        lambda n: sw.masks.window(n(200), n(255), n(1), k_len=n(100)),
        lambda n: sw.masks.global_window(n(200), n(2), n(255), n(1)),
        lambda n: sw.masks.prefix(n(200), n(3)),
        lambda n: sw.masks.documents([n(200), n(40)], window=n(255), length=n(250)),
        lambda n: sw.masks.shared_prompt([(n(200), [n(100), n(3)])], window=n(255)),
    ):
        assert_same(build(number), build(int))


def test_a_large_unsigned_id_is_no_padding():
    hashes = np.array([2**64 - 1, 2**64 - 1, 7, 2**63], np.uint64)
    assert_same(sw.masks.documents(ids=hashes), sw.masks.documents([2, 1, 1]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_list_of_rows_stays_on_its_device(device):
    rows = [torch.tensor(row, device=device) for row in ([0, 1, 0], [0, 0, 1])]
    mask = sw.masks.documents(position_ids=rows)
    assert mask.device == rows[0].device
    assert_same(mask, sw.masks.documents([[2, 1], [1, 2]]))


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        (np.array([1.5, 2.0])[::-1], "must hold integers"),
        (np.array(["1", "2"]), "must be a tensor or a list"),
        ({1, 2}, "must be a tensor or a list"),
        ([1, [2]], "must be a tensor or a list"),
    ],
)
def test_what_is_no_row_of_integers_is_refused(lengths, cause):
    with pytest.raises(TypeError, match=f"lengths {cause}"):
        sw.masks.documents(lengths)
