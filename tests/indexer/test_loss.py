"""`indexer_loss` and its gradients against float64, for each kind of layer and each option."""

import math

import pytest
import torch

import spanwise as sw
from spanwise.testing._families import FAMILIES, sample
from tests.helpers import over
from tests.indexer.losses import HOPPER, HOPPER_512, ON_A_GPU, TORCH, TRITON, and_dense, attention_scores, every_route
from tests.indexer.searches import assert_same_bits, quick_on_torch
from tests.sparse.problems import random_planes


def test_a_loss_worked_by_hand():
    """Two heads give the keys (1/2, 1/2) and (1/4, 3/4), and the indexer (4/5, 1/5)."""
    q, k = torch.tensor([0, math.log(3)]).view(1, 1, 2, 1), torch.tensor([0.0, 1.0]).view(1, 2, 1, 1)
    indexer = torch.ones(1, 1, 1, 1), torch.tensor([[[2.0], [-7.0]]]), torch.full((1, 1, 1), math.log(2))
    expected = 3 / 8 * math.log(3 / 8 * 5 / 4) + 5 / 8 * math.log(5 / 8 * 5)
    assert sw.indexer_loss(*indexer, q, k, backend="torch").item() == pytest.approx(expected, rel=1e-5)


@every_route
def test_the_loss_and_its_gradients_are_accurate(setup):
    setup.draw(setup.rows(), 150, mask=sw.masks.causal(setup.rows(), 150), batch=2).check()


@quick_on_torch
@over(
    *and_dense(
        *(TORCH._replace(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
        TORCH._replace(heads=64, kv_heads=1, dim=576, index_heads=1, index_dim=1),
        HOPPER._replace(backend="triton", dtype=torch.float16),
        TORCH._replace(on="cuda"),
        HOPPER_512,
    ),
    TRITON._replace(dtype=torch.float32, heads=3, kv_heads=3, dim=33, index_heads=1, index_dim=7),
    TRITON._replace(dtype=torch.bfloat16, heads=64, kv_heads=4, dim=128, index_heads=64, index_dim=256),
    HOPPER_512._replace(backend="triton"),
    HOPPER._replace(heads=128, index_heads=64),
    HOPPER._replace(dim=512, index_heads=128),
    HOPPER._replace(heads=24, index_heads=4),
)
def test_other_layers_and_dtypes(setup):
    setup.draw(setup.rows(), 150, mask=sw.masks.causal(setup.rows(), 150)).check()


@quick_on_torch
@over(*and_dense(TORCH), *ON_A_GPU)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_masks(setup, family):
    setup.draw(200, 200, mask=sample(family, 200, device=setup.device).mask()).check()


@quick_on_torch
@every_route
def test_each_batch_entry_has_its_own_mask(setup):
    setup.draw(setup.rows(), 150, mask=random_planes(2, 1, setup.rows(), 150), batch=2).check()


@quick_on_torch
@every_route
@pytest.mark.parametrize("scale", [-0.1, 0.0, 1.0])
def test_any_scale(setup, scale):
    setup.draw(setup.rows(), 100, scale=scale).check()


@pytest.mark.slow_except("torch-", "lse+window_lse+sinks-triton")
@every_route
@pytest.mark.parametrize("given", ["lse", "window_lse", "sinks", "lse+window_lse+sinks", "joint lse+sinks"])
def test_the_target_comes_from_one_softmax_over_the_keys_a_window_and_a_sink(setup, given):
    problem = setup.draw(setup.rows(), 100, batch=2).sharing_its_softmax(*given.split("+"))
    problem.check()
    if given != "lse":
        shared, alone = (each.reference(torch.float64)["losses"] for each in (problem, problem._replace(others=None)))
        assert (shared - alone).abs().max() > 0.05, "the window and the sinks must matter"


@quick_on_torch
@every_route
def test_it_takes_the_lses_that_attention_returns(setup):
    """As a DeepSeek V4 layer has them. They carry gradients, and must get none."""
    rows = setup.rows()
    problem, tokens = setup.draw(rows, 100), setup.randn(1, rows, setup.kv_heads, setup.dim)
    q, window = problem.q.clone().requires_grad_(), sw.masks.window(rows, 2)
    everything = torch.arange(100, device=setup.device).expand(1, rows, -1)
    options = {"return_lse": True, "backend": "torch"}
    _, lse = sw.sparse_attention(q, problem.k, None, everything if setup.dense else problem.indices, **options)
    _, window_lse = sw.sparse_attention(q, tokens, None, everything, window, **options)
    others = attention_scores(problem.q.double(), tokens.double(), window.to_dense()[:, 0].to(setup.device))
    problem = problem._replace(q=q, others=others).with_options(lse=lse, window_lse=window_lse)
    got = problem.run()
    assert not problem.loss(*problem.trained).requires_grad
    problem._replace(q=q.detach()).judge(got)


@quick_on_torch
@over(TORCH, TRITON, HOPPER)
def test_selecting_every_key_is_the_dense_loss(setup):
    problem = setup.draw(setup.rows(), 100, mask=sw.masks.causal(setup.rows(), 100))
    indices = sw.select_keys(*problem.trained, 128, problem.mask, backend=setup.backend)
    problem._replace(indices=None).judge(problem._replace(indices=indices).run())


@quick_on_torch
@every_route
def test_the_loss_is_the_same_with_gradients_off(setup):
    problem = setup.draw(setup.rows(), 100)
    with torch.no_grad():
        losses = problem.loss(*problem.trained)
    problem.judge({"losses": losses})


@quick_on_torch
@over(*and_dense(*(layer._replace(deterministic=True) for layer in (TORCH, TRITON, HOPPER))))
def test_deterministic_gradients_are_accurate_and_repeat(setup):
    """On a GPU hundreds of rows add to each key."""
    problem = setup.draw(setup.rows(600), 100, batch=2)
    assert_same_bits(problem.check(), problem.run())


@over(*ON_A_GPU)
def test_long_rows(setup):
    setup.draw(9, 20_001, 2100, sw.masks.causal(9, 20_001, device="cuda")).check()
