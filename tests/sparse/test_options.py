"""Sinks, the LSE, scales, the output's dtype and repeatable gradients."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.sparse._backends import load
from tests.helpers import over, pooled
from tests.sparse.problems import (
    DETERMINISTIC,
    HOPPER,
    HOPPER_512,
    ON_TORCH,
    TORCH_GQA,
    TORCH_LATENT,
    TRITON_GQA,
    every_layer,
    quick_on_torch,
)


@quick_on_torch
@every_layer
@pytest.mark.parametrize("lse_loss", [False, True])
def test_sinks_take_weight_and_have_a_gradient(setup, lse_loss):
    for pool in pooled(setup):
        setup.draw(setup.rows(), 100, sinks=True, lse_loss=lse_loss).check(pool)


@quick_on_torch
@over(HOPPER._replace(heads=80), TORCH_LATENT._replace(heads=80))
def test_each_of_many_heads_has_its_own_sink(setup):
    for pool in pooled(setup):
        setup.draw(setup.rows(), 100, batch=2, sinks=True).check(pool)


@quick_on_torch
@every_layer
def test_sinks_far_below_and_far_above_the_scores(setup):
    problem = setup.draw(setup.rows(), 100, sinks=True)
    problem.sinks[:3] = torch.tensor([-torch.inf, -1e4, 1e4])
    got = problem.run()
    dsinks = got.pop("dsinks")
    assert not dsinks[:3].any() and dsinks[3:].isfinite().all() and not got["out"][:, :, 2].any()
    problem.judge(got)


@quick_on_torch
@every_layer
def test_a_loss_on_the_lse_alone(setup):
    assert setup.draw(setup.rows(), 100, lse_loss=True)._replace(dout=None).check()["dq"].any()


@quick_on_torch
@every_layer
@pytest.mark.parametrize("scale", [0.02, -0.1, 0.0])
def test_any_scale(setup, scale):
    setup.draw(setup.rows(), 100, scale=scale, lse_loss=True).check()


@quick_on_torch
@every_layer
@pytest.mark.parametrize("shift", [-200, 200])
def test_scores_beyond_the_range_of_exp(setup, shift):
    """One channel moves all of a row's scores. Were a hole to score 0, it would outweigh the low ones."""
    problem = setup.draw(setup.rows(), 100)
    problem.q[..., -1], problem.k[..., -1] = shift * setup.dim**0.5 / 16, 16
    problem.check()


@quick_on_torch
@every_layer
def test_scores_that_rise_from_tile_to_tile(setup):
    rows, k_len = setup.rows(), 320
    # Where the rising channel is a value too, keys and values share a large offset. docs/attention.md has the remedy.
    is_value = setup.latent and setup.v_dim == setup.dim
    problem = setup.draw(rows, k_len, **{"out_dtype": torch.float32} if is_value else {})
    problem.q[..., -1], problem.k[..., -1] = setup.dim**0.5, torch.linspace(0, 40, k_len)[:, None]
    every = torch.arange(k_len // setup.block, dtype=torch.int32, device=setup.device)
    problem._replace(indices=every.expand(1, rows, -1)).check()


@quick_on_torch
@over(TORCH_GQA._replace(dtype=torch.bfloat16), TRITON_GQA, HOPPER, HOPPER_512)
@pytest.mark.parametrize("sinks", [False, True])
def test_a_float32_output_is_not_rounded_on_the_way(setup, sinks):
    for pool in pooled(setup, ("dsinks",) * sinks):
        out = setup.draw(setup.rows(), 100, sinks=sinks, out_dtype=torch.float32).check(pool)["out"]
        assert not torch.equal(out, out.to(setup.dtype).float())


@quick_on_torch
@over(*(layer._replace(deterministic=True) for layer in (*ON_TORCH, TORCH_GQA._replace(on="cuda"))), *DETERMINISTIC)
def test_deterministic_gradients_repeat_bit_for_bit(setup):
    """Few keys, so that many rows add to each."""
    problem = setup.draw(setup.rows(1000, 6), 130, sinks=True)
    first = problem.run()
    for _ in range(20 if setup.device == "cuda" else 1):
        assert [name for name, x in problem.run().items() if not torch.equal(x, first[name])] == []
    del first["dsinks"]
    problem.judge(first)


def test_pytorchs_switch_asks_for_deterministic_gradients(untraced):
    problem, backend = TORCH_GQA.draw(3, 20), load("torch")
    with mock.patch.object(backend, "backward", wraps=backend.backward) as backward:
        problem.run()
        torch.use_deterministic_algorithms(True)
        try:
            problem.run()
        finally:
            torch.use_deterministic_algorithms(False)
    assert [call.args[0].options.deterministic for call in backward.call_args_list] == [False, True]


@pytest.mark.parametrize(("dim", "v_dim"), [(40, 40), (512, 512), (576, 512)])
def test_a_latents_value_is_all_its_channels_up_to_512(dim, v_dim):
    q, k = torch.randn(2, 1, 1, 1, dim)
    assert torch.equal(sw.sparse_attention(q, k, None, torch.zeros(1, 1, 1, dtype=torch.int32)), k[..., :v_dim])
