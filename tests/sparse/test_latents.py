"""Accuracy where one vector is both the key and the value."""

import functools

import pytest
import torch

import spanwise as sw
from tests.helpers import differentiate, over, pooled
from tests.sparse.problems import HOPPER, HOPPER_512, TORCH_LATENT, TRITON_LATENT, quick_on_torch

TORCH_576 = TORCH_LATENT._replace(dim=576, v_dim=512)
LATENTS = (TORCH_LATENT, TRITON_LATENT, HOPPER, HOPPER_512)
every_latent = over(*LATENTS, *(layer._replace(deterministic=True) for layer in LATENTS[1:]))


@pytest.mark.slow_except("torch-", "65-triton")
@every_latent
@pytest.mark.parametrize("n", [1, 63, 64, 65, 640, 2048, 2100])
def test_any_number_of_entries_with_holes_and_repeats(setup, n):
    setup.draw(setup.rows(), n + 37, n, lse_loss=True).check()


@every_latent
@quick_on_torch
@pytest.mark.parametrize("n", [1, 63, 64, 65, 128, 2048, 2049])
def test_rows_with_no_hole_and_no_repeat(setup, n):
    problem = setup.draw(setup.rows(elsewhere=2), n + 9)
    problem._replace(indices=torch.rand(*problem.q.shape[:2], n + 9, device=setup.device).argsort()[..., :n]).check()


@quick_on_torch
@over(TORCH_576, TRITON_LATENT, HOPPER, HOPPER._replace(deterministic=True))
@pytest.mark.parametrize("heads", [1, 16, 24, 64, 80, 128])
def test_any_number_of_heads(setup, heads):
    setup._replace(heads=heads).draw(setup.rows(37), 150, 100, batch=2, lse_loss=True).check()


@quick_on_torch
@over(
    TORCH_576._replace(dtype=torch.bfloat16),
    TORCH_576._replace(dtype=torch.float16, dim=512),
    TORCH_576._replace(dtype=torch.float64),
    TORCH_576._replace(dtype=torch.bfloat16, on="cuda"),
    TRITON_LATENT._replace(dtype=torch.bfloat16, dim=512),
    TRITON_LATENT._replace(dtype=torch.float32),
    TRITON_LATENT._replace(dim=72, v_dim=40),
    HOPPER._replace(dtype=torch.float16),
    HOPPER_512._replace(dtype=torch.bfloat16),
)
def test_other_dtypes_and_dims(setup):
    setup.draw(setup.rows(), 300, 200, lse_loss=True).check()


@quick_on_torch
@over(TORCH_LATENT, TRITON_LATENT)
@pytest.mark.parametrize("per_head", [False, True])
def test_a_latent_for_each_of_several_kv_heads(setup, per_head):
    setup._replace(heads=2 * setup.heads, kv_heads=2, per_head=per_head).draw(setup.rows(), 100, batch=2).check()


@quick_on_torch
@over(*LATENTS)
@pytest.mark.parametrize(("block", "n"), [(4, 30), (48, 4)])
def test_blocks_of_a_latent(setup, block, n):
    rows = setup.rows()
    setup._replace(block=block).draw(rows, 203, n, sw.masks.causal(rows, 203)).check()


@quick_on_torch
@over(TORCH_576._replace(heads=16), TRITON_LATENT, HOPPER, HOPPER_512)
def test_mla_sparse_meets_the_same_reference(setup):
    problem = setup.draw(setup.rows(), 192, 100, scale=0.05)._replace(dout=None)
    cache = problem.k.view(3, 64, 1, setup.dim)
    out, lse = sw.mla_sparse(problem.q, cache, problem.indices, scale=0.05, backend=setup.backend)
    problem.judge({"out": out, "lse": lse})
    problem.check()


@quick_on_torch
@over(TORCH_LATENT._replace(dim=32), TRITON_LATENT, HOPPER_512)
def test_merge_joins_a_window_a_selection_and_a_sink(setup):
    """DeepSeek V4's layer. The keys are 150 tokens and then 90 compressed entries, and one softmax spans both."""
    rows, tokens = setup.rows(), 150
    window = sw.masks.window(rows, 31, k_len=tokens, device=setup.device)
    near = torch.where(window.to_dense()[0], torch.arange(tokens, device=setup.device), -1).int()
    partial = {"out_dtype": torch.float32, "return_lse": True, "scale": setup.dim**-0.5}

    def layer(q, k, sinks, far):
        recent, compressed = k[:, :tokens], k[:, tokens:]
        if setup.dim <= 512:
            # Any back end may serve the window, which is not under test.
            first = sw.attention(q, recent, recent, window, backend="torch", **partial)
        else:
            first = sw.sparse_attention(q, recent, None, near, **setup.options, **partial)
        second = sw.sparse_attention(q, compressed, None, far, **setup.options, **partial)
        out, lse = sw.merge(*zip(first, second, strict=True), sinks=sinks)
        return out.to(q.dtype), lse

    for pool in pooled(setup):
        problem, far = setup.draw(rows, tokens + 90, sinks=True, lse_loss=True), setup.select(rows, 90, 40)
        got = differentiate(functools.partial(layer, far=far), problem.tensors, problem.dout, problem.dlse)
        problem._replace(indices=torch.cat((near, torch.where(far < 0, -1, far + tokens)), 2)).judge(got, pool)
