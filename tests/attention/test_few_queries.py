"""Calls with a few queries on many keys, which the GPU back ends split over the device."""

import dataclasses
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.attention import _few_queries
from spanwise.platform._target import find_target, pretend
from spanwise.testing._families import sample
from tests.helpers import HOPPER, HOPPER_OTHERS, TRITON, check, over, pooled, run

on_both = over(TRITON, HOPPER)


@pytest.fixture(autouse=True)
def has_idle_sms(request):
    """The emulator has so few that no call would split its keys. Here it has an H100's."""
    if request.config.option.emulate:
        usual = find_target(torch.device("cpu"))
        pretend(dataclasses.replace(usual, sm_count=132))
        request.addfinalizer(lambda: pretend(usual))


@pytest.fixture(autouse=True)
def splits_the_keys(untraced):
    class Watched:
        build, __call__ = _few_queries._combine.build, mock.Mock(wraps=_few_queries._combine)

    with mock.patch.object(_few_queries, "_combine", Watched()):
        yield
    assert Watched.__call__.called


@pytest.mark.slow_except("1-4-2-triton-float16-64")
@over(TRITON, TRITON._replace(dim=40, v_dim=72), HOPPER, *HOPPER_OTHERS)
@pytest.mark.parametrize(("q_len", "heads", "kv_heads"), [(1, 4, 2), (5, 5, 1), (64, 3, 1)])
def test_any_count_of_rows(setup, q_len, heads, kv_heads):
    check(setup, *setup.inputs(q_len, 700, heads=heads, kv_heads=kv_heads), causal=q_len > 1, lse_loss=True)


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("family", ["window", "causal_documents", "global_window", "random_eviction"])
def test_the_last_rows_of_a_mask(setup, family):
    mask = sample(family, 900, heads=2, device=setup.device).mask().rows(897, 900)
    check(setup, *setup.inputs(3, 900, heads=4, kv_heads=2), mask)


@pytest.mark.slow
@on_both
def test_entries_that_see_some_pieces_or_none(setup):
    visible = torch.zeros(2, 1, 3, 1100, dtype=torch.bool)
    visible[0, 0, 0, 5], visible[0, 0, 2, 1000:] = True, True
    sinks = torch.tensor([-1.0, 2.0], device=setup.device)
    mask = sw.Mask.from_dense(visible)
    for options in ({}, {"out_dtype": torch.float32}):
        check(setup, *setup.inputs(3, 1100, batch=2, kv_heads=1), mask, **options)
    # A row that sees one key sets the size of the gradients, and gives them one degree of freedom.
    for pool in pooled(setup, ("dq", "dk", "dv", "dsinks")):
        check(setup, *setup.inputs(3, 1100, batch=2, kv_heads=1), mask, sinks=sinks, pool=pool)


@pytest.mark.slow
@on_both
def test_padding_in_a_cache_reaches_nothing(setup):
    keep = torch.arange(800, device=setup.device) >= 300
    (q, k, v), mask = setup.inputs(2, 800), sw.masks.padding(keep).rows(798, 800)
    dirty = (torch.where(keep[:, None, None], x, torch.finfo(x.dtype).max) for x in (k, v))
    assert torch.equal(run(setup, q, *dirty, mask, dout=None)["out"], check(setup, q, k, v, mask)["out"])


@on_both
@pytest.mark.parametrize("where", ["k", "v"])
def test_a_nan_in_one_piece_stays_nan(setup, where):
    tensors = dict(zip("qkv", setup.inputs(1, 800), strict=True))
    tensors[where][0, 500, 0, 0] = torch.nan
    out = run(setup, **tensors, dout=None)["out"]
    assert out[0, 0, 0, 0].isnan() and out[0, 0, 1].isfinite().all()


@on_both
@pytest.mark.hardware
@pytest.mark.gpu
def test_more_pieces_than_the_join_reads_at_once(setup):
    check(setup, *setup.inputs(2, 70_001, heads=4, kv_heads=1), causal=True)
