"""What the entries of a selection mean, and a mask on top of them."""

import pytest
import torch

import spanwise as sw
from tests.helpers import over
from tests.sparse.problems import (
    HOPPER,
    KERNELS,
    ON_TORCH,
    ON_TRITON,
    TORCH_GQA,
    TORCH_LATENT,
    TRITON_BLOCKS,
    TRITON_GQA,
    TRITON_LATENT,
    every_layer,
    every_route,
    quick_on_torch,
    random_planes,
)


@quick_on_torch
@every_route
def test_long_runs_of_holes_first_last_and_between(setup):
    n = max(400 // setup.block, 12)
    problem = setup.draw(6, 500, n)
    for row, holes in enumerate((slice(n - 1), slice(0), slice(1, None), slice(1, n - 1), slice(None, None, 2))):
        problem.indices[0, row] = torch.randint_like(problem.indices[0, row], 500 // setup.block)
        problem.indices[0, row, ..., holes] = -1
    problem.check()


@quick_on_torch
@every_route
def test_a_key_counts_as_often_as_it_is_named(setup):
    problem = setup.draw(setup.rows(), 100, 70 if setup.block == 1 else 7, lse_loss=True)
    problem.indices[..., ::2] = 2
    problem.indices[:, 0] = 1
    problem.check()


@quick_on_torch
@over(TORCH_GQA, TORCH_LATENT, TRITON_GQA._replace(dtype=torch.float32))
def test_thousands_of_terms_for_one_key_keep_float32s_accuracy(setup):
    problem = setup.draw(70, 100, 70)
    problem.indices[..., ::2] = 2
    problem.check()


@quick_on_torch
@over(TORCH_GQA, TRITON_GQA, TRITON_GQA._replace(deterministic=True), TRITON_LATENT, HOPPER)
@pytest.mark.parametrize("block", [1, 4, 32])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_entries_that_would_wrap_into_range_are_skipped(setup, block, dtype):
    limits = torch.iinfo(dtype)
    wild = [limits.max, limits.min, limits.min + 1, limits.max // block, 2**30, 2**30 + 1, 2**27, 2**27 + 1, -(2**27)]
    if dtype == torch.int64:
        wild += [2**31, 2**32, 2**32 + 1, -(2**32), 1 - 2**32, 2**62, 2**59 + 1]
    problem = setup._replace(block=block).draw(setup.rows(), 100, len(wild) + 4)
    indices = problem.indices.to(dtype)
    indices[..., 2:-2] = torch.tensor(wild, dtype=dtype, device=setup.device)
    problem._replace(indices=indices).check()


@quick_on_torch
@every_route
@pytest.mark.parametrize("hidden_by", ["holes", "a mask"])
def test_no_row_sees_a_key(setup, hidden_by):
    problem = setup.draw(3, 70, lse_loss=True)
    if hidden_by == "holes":
        problem.indices.fill_(-1)
    else:
        problem = problem._replace(mask=sw.Mask.from_dense(torch.zeros(3, 70, dtype=torch.bool)))
    got = problem.run()
    assert (got.pop("lse") == -torch.inf).all()
    assert [name for name, x in got.items() if x.any()] == []


@quick_on_torch
@over(*ON_TORCH, *KERNELS, TRITON_BLOCKS._replace(deterministic=True), HOPPER._replace(deterministic=True))
@pytest.mark.parametrize(("most_rows", "k_len", "keys_a_row"), [(70, 9001, 100), (12, 17_001, 2300)])
def test_more_keys_than_stay_in_l2(setup, most_rows, k_len, keys_a_row):
    """`hopper`'s backward then puts each row's keys in order, a segment of 2,048 at a time."""
    rows = setup.rows(most_rows)
    problem = setup.draw(
        rows, k_len, keys_a_row // setup.block, sw.masks.window(rows, k_len - 500, k_len=k_len), batch=2
    )
    problem.indices[:, -1, ..., 0] = (k_len - 1) // setup.block
    problem.check()


@pytest.mark.slow_except("hopper-")
@over(TORCH_LATENT._replace(heads=2), HOPPER._replace(heads=2))
def test_many_waves_of_uneven_rows_over_many_keys(setup):
    problem = setup.draw(2000, 9001, 300)
    lengths = torch.randint(301, (2000, 1), device=setup.device)
    problem.indices.masked_fill_(torch.arange(300, device=setup.device) >= lengths, -1)
    problem.check()


MASKS = {
    "causal": lambda setup, rows: sw.masks.causal(rows, rows + 60),
    "causal, with more rows than keys": lambda setup, rows: sw.masks.causal(rows, rows - 2),
    "documents": lambda setup, rows: sw.masks.documents(
        cu_seqlens=[0, 2, 3, rows - 1], cu_seqlens_k=[0, 37, 38, 100], length=rows, k_len=110
    ),
    "several spans": lambda setup, rows: random_planes(1, 1, rows, 100),
    "each batch entry's": lambda setup, rows: random_planes(2, 1, rows, 100),
    "each KV head's": lambda setup, rows: random_planes(1, setup.kv_heads, rows, 100),
}


@pytest.mark.slow_except("torch-", "each KV head's-triton-blocks")
@every_layer
@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_hides_selected_keys(setup, kind):
    mask = MASKS[kind](setup, setup.rows(elsewhere=5)).to(setup.device)
    setup.draw(*mask.shape[2:], mask=mask, batch=2, lse_loss=True).check()


@quick_on_torch
@over(*ON_TORCH, *ON_TRITON, TRITON_GQA._replace(deterministic=True))
def test_each_query_head_may_have_its_own_mask(setup):
    setup, rows = setup._replace(heads=2 * setup.kv_heads), setup.rows()
    setup.draw(rows, 100, mask=random_planes(2, setup.heads, rows, 100).to(setup.device), batch=2).check()


@quick_on_torch
@every_layer
def test_rows_that_a_mask_on_the_host_drops(setup):
    """Dropped rows are bits, 32 to a word."""
    tokens = torch.arange(setup.rows(140, 36))
    keep = torch.stack((tokens % 3 != 0, tokens > 32))
    mask = sw.masks.padding(keep) & sw.masks.causal(len(tokens))
    got = setup.draw(len(tokens), len(tokens), 16 // min(setup.block, 4), mask, batch=2, lse_loss=True).check()
    assert not got["out"].cpu()[~keep].any() and got["out"].cpu()[keep].any()
