"""Accuracy with keys and values apart, for selections of tokens and of blocks."""

import pytest
import torch

import spanwise as sw
from tests.helpers import differentiate, over
from tests.sparse.problems import TORCH_BLOCKS, TORCH_GQA, TRITON_BLOCKS, TRITON_GQA, Layer, quick_on_torch

DETERMINISTIC_GQA = TRITON_GQA._replace(deterministic=True)
by_tokens_and_blocks = over(TORCH_GQA, TRITON_GQA, TRITON_BLOCKS)


@pytest.mark.slow_except("torch-", "True-triton")
@over(TORCH_GQA, TRITON_GQA, DETERMINISTIC_GQA)
@pytest.mark.parametrize("per_head", [False, True])
def test_one_selection_or_one_for_each_kv_head(setup, per_head):
    setup._replace(per_head=per_head).draw(setup.rows(), 200, 150, batch=2, lse_loss=True).check()


@quick_on_torch
@over(TORCH_GQA, TRITON_GQA)
@pytest.mark.parametrize("n", [1, 15, 16, 17, 127, 128, 129, 2100])
def test_any_number_of_entries(setup, n):
    problem = setup.draw(setup.rows(), n + 37, n, lse_loss=True)
    problem.indices[:, 0] = torch.arange(n, device=setup.device)
    problem.check()


@quick_on_torch
@by_tokens_and_blocks
@pytest.mark.parametrize(
    ("dim", "v_dim", "group"), [(16, 16, 1), (33, 7, 3), (80, 160, 40), (192, 128, 16), (256, 256, 3)]
)
def test_dims_and_group_sizes(setup, dim, v_dim, group):
    setup._replace(dim=dim, v_dim=v_dim, heads=2 * group).draw(setup.rows(), 150, lse_loss=True).check()


@quick_on_torch
@over(
    *(TORCH_BLOCKS._replace(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
    TORCH_GQA._replace(dim=512, v_dim=300),
    TORCH_BLOCKS._replace(dtype=torch.bfloat16, on="cuda"),
    TRITON_GQA._replace(dtype=torch.float32),
    TRITON_BLOCKS._replace(dtype=torch.float32),
    DETERMINISTIC_GQA._replace(dim=33, v_dim=7, heads=6),
)
def test_other_dtypes_and_dims(setup):
    setup.draw(setup.rows(), 150, lse_loss=True).check()


@pytest.mark.slow_except("torch-", "48-4-True-triton")
@over(TORCH_GQA, TRITON_GQA, DETERMINISTIC_GQA)
@pytest.mark.parametrize(
    ("block", "n", "per_head"),
    [(4, 40, False), (31, 5, True), (32, 5, False), (48, 4, True), (128, 3, False), (200, 3, True), (1000, 3, False)],
)
def test_blocks_of_any_size_with_the_last_cut_short(setup, block, n, per_head):
    problem = setup._replace(block=block, per_head=per_head).draw(setup.rows(), 421, n, batch=2, lse_loss=True)
    problem.indices[:, 0, ..., 0] = 420 // block
    problem.check()


@quick_on_torch
@over(TORCH_GQA, TORCH_BLOCKS, TRITON_BLOCKS, TRITON_BLOCKS._replace(deterministic=True), TRITON_GQA, DETERMINISTIC_GQA)
def test_one_entry_that_every_query_picks(setup):
    """Its gradient is a sum over all rows, whose error must not grow with their number."""
    problem = setup.draw(setup.rows(3000, 24), 300, 3)
    problem.indices[..., 1] = 0
    problem.check()


@quick_on_torch
@over(
    Layer("torch", torch.float32, 64, 4, 128, 128, block=128, per_head=True),
    Layer("triton", torch.bfloat16, 64, 4, 128, 128, block=128, per_head=True),
    Layer("triton", torch.bfloat16, 64, 4, 128, 128, block=128, per_head=True, deterministic=True),
    Layer("torch", torch.float32, 16, 2, 256, 256, block=4),
    Layer("triton", torch.bfloat16, 16, 2, 256, 256, block=4),
)
def test_minimax_m3_and_qwen4(setup):
    """Each row picks blocks for 2,048 keys, its own among them, which the causal mask cuts."""
    rows, k_len, n = setup.rows(300), 2700, 2048 // setup.block
    problem = setup.draw(rows, k_len, n, sw.masks.causal(rows, k_len, device=setup.device))
    own = torch.arange(k_len - rows, k_len, device=setup.device) // setup.block
    problem.indices.transpose(1, -2)[..., 0] = own
    problem.check()


@quick_on_torch
@by_tokens_and_blocks
def test_selecting_every_key_is_attention(setup):
    rows = setup.rows()
    problem = setup.draw(rows, 100, mask=sw.masks.causal(rows, 100, device=setup.device), lse_loss=True)
    every = torch.arange(-(-100 // setup.block), device=setup.device, dtype=torch.int32)
    problem = problem._replace(indices=every.expand(1, rows, -1))
    got = problem.check()

    def dense(**tensors):
        return sw.attention(**tensors, mask=problem.mask, return_lse=True, backend="torch")

    expected = differentiate(dense, problem.tensors, problem.dout, problem.dlse)
    assert problem.judge(expected).keys() == got.keys()
