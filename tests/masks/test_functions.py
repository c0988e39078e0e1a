"""`Mask.from_function`, on rules as FlexAttention's users write them."""

import itertools

import pytest
import torch

import spanwise as sw
from spanwise.masks import _spans
from tests.helpers import DEVICES


def rules(device):
    ids = torch.tensor([[0] * 5 + [1] * 8, [0] * 9 + [1] * 4], device=device)
    widths = torch.tensor([1, 3, 6], device=device)
    return {
        "causal": lambda b, h, row, key: row >= key,
        "documents": lambda b, h, row, key: ids[b, row] == ids[b, key],
        "documents, indexed twice": lambda b, h, row, key: ids[b][row] == ids[b][key],
        "a window for each head": lambda b, h, row, key: (row - key).abs() <= widths[h],
        "a stride": lambda b, h, row, key: (row - key) % 3 == 0,
        "keys alone": lambda b, h, row, key: key < 4,
        "everything": lambda b, h, row, key: True,
        "nothing": lambda b, h, row, key: b.new_zeros((), dtype=torch.bool),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pairs", [1, 4000, 2**20], ids=["key by key", "in blocks", "at once"])
@pytest.mark.parametrize("name", rules("cpu"))
def test_it_is_the_rule_at_every_pair(name, pairs, device, monkeypatch):
    monkeypatch.setattr(_spans, "_FEWEST_PAIRS", pairs)
    mask = sw.Mask.from_function(rules(device)[name], 11, 13, batch=2, heads=3, device=device)
    rule, places = rules("cpu")[name], itertools.product(*map(torch.arange, (2, 3, 11, 13)))
    assert mask.device.type == device
    assert mask.to_dense().flatten().tolist() == [bool(rule(*place)) for place in places]


def test_by_default_it_is_one_square_plane_with_the_fewest_spans():
    assert torch.equal(sw.Mask.from_function(rules("cpu")["causal"], 300)._plan.data, sw.masks.causal(300)._plan.data)


@pytest.mark.parametrize("shape", [(1, 1, 0, 5), (1, 1, 5, 0), (0, 1, 5, 5)])
def test_an_empty_mask(shape):
    assert sw.Mask.from_function(rules("cpu")["causal"], *shape[2:], batch=shape[0]).shape == shape


def test_a_fine_stride_is_refused_with_a_folding_that_gives_the_same_attention():
    def strided(b, h, row, key):
        return (row >= key) & ((row - key) % 2 == 0)

    with pytest.raises(ValueError, match=r"over the limit of 256.*x\.unflatten\(1, \(-1, s\)\)\.transpose\(1, 2\)"):
        sw.Mask.from_function(strided, 1000)
    x = torch.randn(3, 40, 2, 8)
    folded = [
        each.unflatten(1, (-1, 2)).transpose(1, 2).flatten(0, 1)
        for each in (x, sw.attention(x, x, x, sw.Mask.from_function(strided, 40)))
    ]
    torch.testing.assert_close(sw.attention(*[folded[0]] * 3, causal=True), folded[1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": torch.ones(4, 4)}, TypeError, "fn must be a function of .* not Tensor"),
        ({"fn": lambda b, h, row, key: row - key}, TypeError, r"fn returned torch.int64 of shape \[\]"),
        ({"fn": lambda b, h, row, key: None}, TypeError, "fn returned NoneType"),
        ({"fn": lambda b, h, row, key: torch.arange(3) > key}, TypeError, r"fn returned torch.bool of shape \[3\]"),
        ({"q_len": -1}, ValueError, "q_len is -1"),
        ({"k_len": 2**24 + 1}, ValueError, "k_len is 16,777,217 tokens"),
        ({"batch": 1.5}, TypeError, "batch must be an int"),
        ({"heads": 0}, ValueError, "fn has 0 heads"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        sw.Mask.from_function(**{"fn": rules("cpu")["causal"], "q_len": 4} | arguments)
