"""How `select_keys` orders scores that break other top-k kernels: ties, signs, NaN, infinities and close values."""

import pytest
import torch

import spanwise as sw
from tests.helpers import over
from tests.indexer.searches import HOPPER, TORCH, TRITON, every_backend, every_indexer, quick_on_torch

KEYS = 4500
"""More than `hopper` has room for, so that it samples the row."""
_EPS = torch.finfo(torch.float32).eps


def among(*values):
    return lambda: torch.tensor(values)[torch.randint(len(values), (KEYS,))]


def with_some(count, value):
    return lambda: torch.randn(KEYS).index_fill_(0, torch.randperm(KEYS)[:count], value)


SCORES = {
    "all equal": among(3.0),
    "all zero": among(0.0),
    "both zeros": among(0.0, -0.0, -1.0),
    "mostly zero": lambda: torch.randn(KEYS) * (torch.rand(KEYS) < 0.05),
    "a few values": among(-2.0, -1.0, 1.0, 1.0 + _EPS),
    "all negative": lambda: -torch.rand(KEYS) - 1,
    "rising": lambda: torch.arange(KEYS) - 1000.0,
    "falling": lambda: 1000.0 - torch.arange(KEYS),
    "the best in step with a stride": lambda: torch.rand(KEYS) + (torch.arange(KEYS) % 16 == 0),
    "a large common offset": lambda: 2.0**23 + torch.randint(4000, (KEYS,)),
    "a large negative offset": lambda: -(2.0**23) - torch.randint(40, (KEYS,)),
    "every exponent": lambda: torch.randn(KEYS).sign() * 2.0 ** torch.randint(-126, 128, (KEYS,)),
    "the ends of the range": among(-3.4e38, 3.4e38, -1.0),
    "one outlier": with_some(1, 1e30),
    "some +inf": with_some(9, torch.inf),
    "more +inf than topk": with_some(900, torch.inf),
    "-inf at the threshold": with_some(KEYS - 100, -torch.inf),
    "all -inf": among(-torch.inf),
    "some NaN": with_some(9, torch.nan),
    "NaN of either sign among infinities": among(torch.nan, -torch.nan, torch.inf, -torch.inf),
    "all NaN": among(torch.nan),
}


@pytest.mark.slow_except("torch-", "mostly zero-triton", "among infinities-triton")
@every_backend
@pytest.mark.parametrize("name", SCORES)
def test_scores_are_ranked_exactly_and_ties_go_to_the_lower_key(setup, name):
    """The first row has holes in the keys that it sees, which must lose even to -inf."""
    visible = torch.stack((torch.rand(KEYS) < 0.7, torch.ones(KEYS, dtype=torch.bool)))
    setup.draw(2, KEYS, 300, sw.Mask.from_dense(visible)).with_scores(SCORES[name]()).check()


@over(*(each._replace(on="cuda") for each in (TRITON, HOPPER)))
@pytest.mark.parametrize(("length", "topk"), [(3000, 300), (100_000, 2048), (100_000, 4095), (100_000, 5000)])
def test_short_and_long_rows_of_such_scores(setup, length, topk):
    search = setup.draw(2, length, topk, sw.masks.causal(2, length, device="cuda"))
    for draw in SCORES.values():
        search.with_scores(torch.cat([draw() for _ in range(0, length, KEYS)])[:length]).check()


@quick_on_torch
@every_indexer
def test_a_row_whose_products_are_all_negative_takes_its_first_keys(setup):
    """Its scores are 0, and -0 where a scale is negative."""
    search = setup.draw(setup.rows(), 300, 40).edited(
        q=torch.abs, k=lambda x: -x.abs(), k_scale=lambda x: x * torch.randn_like(x).sign()
    )
    assert (search.check() == torch.arange(40, device=setup.device)).all()


@quick_on_torch
@every_indexer
@pytest.mark.parametrize("name", ["weights", "k_scale"])
def test_negative_weights_or_scales_reverse_the_order(setup, name):
    search = setup.draw(setup.rows(), 300, 40).edited(weights=torch.abs).edited(**{name: torch.neg})
    assert (search.scores < 0).float().mean() > 0.5
    search.check()


@pytest.mark.parametrize("k_len", [9, 37, 101])
def test_equal_keys_tie_in_float64_too(k_len):
    """A product's rounding follows the key's place in it."""
    q, k, weights = (torch.randn(shape, dtype=torch.float64) for shape in ((1, 7, 3, 50), (1, 1, 50), (1, 7, 3)))
    assert (sw.select_keys(q, k.repeat(1, k_len, 1), weights, 4, backend="torch") == torch.arange(4)).all()


def spoil(where, filler):
    def edit(x):
        x[where] = filler
        return x

    return edit


@pytest.mark.slow_except("torch-", "triton-float16")
@every_indexer
def test_a_key_with_a_nan_is_selected_by_every_row_that_sees_it(setup):
    search = setup.draw(setup.rows(), 300, 4).edited(k=spoil((0, 250, 3), torch.nan), k_scale=spoil((0, 7), torch.nan))
    got = search.check()
    assert (got == 250).any(2).all() and (got == 7).any(2).all()


@quick_on_torch
@every_indexer
def test_a_nan_in_a_query_ties_that_rows_keys_and_no_others(setup):
    search = setup.draw(setup.rows(), 300, 4).edited(
        q=spoil((0, 1, -1, 0), torch.nan), weights=spoil((0, 3, 0), torch.nan)
    )
    assert search.check()[0, [1, 3]].tolist() == [[0, 1, 2, 3]] * 2


@quick_on_torch
@every_indexer
def test_a_nan_in_a_hidden_key_or_another_batch_entry_reaches_nothing(setup):
    """Every third key is hidden from all the rows, and key 100 from all but the last."""
    rows, is_hidden = setup.rows(), torch.arange(300) % 3 == 0
    visible = ~is_hidden.repeat(rows, 1)
    visible[:-1, 100] = False
    search = setup.draw(rows, 300, 40, sw.Mask.from_dense(visible), batch=2)
    is_spoiled = torch.stack((torch.ones_like(is_hidden), is_hidden | (torch.arange(300) == 100)))
    spoiled = search.edited(k=spoil(is_spoiled, torch.nan), k_scale=spoil(is_spoiled, torch.nan))
    assert torch.equal(spoiled.check()[1, :-1], search.run()[1, :-1])


@quick_on_torch
@over(TORCH, TRITON, HOPPER, HOPPER._replace(heads=24))
def test_an_infinite_product_is_a_number(setup):
    """Keys 5 and 6 score +inf and 0, and row 1's weights turn the first into -inf."""
    search = setup.draw(setup.rows(), 300, 4).edited(q=spoil((..., 0), 1), weights=lambda x: x.abs() + 1)
    search = search.edited(k=spoil((0, 5, 0), torch.inf)).edited(
        k=spoil((0, 6, 0), -torch.inf), weights=spoil((0, 1), -1)
    )
    assert (search.check()[0, :2, :, None] == torch.tensor([5, 6], device=setup.device)).any(1).tolist() == [
        [True, False],
        [False, True],
    ]


@quick_on_torch
@over(TORCH._replace(dtype=torch.float16), TRITON, HOPPER._replace(dtype=torch.float16))
def test_products_and_weights_may_be_outside_float16s_range(setup):
    search = setup.draw(setup.rows(), 300, 40)
    search.edited(q=lambda x: x * 2**10, k=lambda x: x * 2**10, weights=lambda x: x * 2**-40).check()
