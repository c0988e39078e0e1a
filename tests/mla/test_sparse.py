import pytest
import torch

import spanwise as sw
from spanwise.mla._api import attend_sparsely
from tests.decoding import SCALE, assert_attends, at_small_dims, every_backend, gathered
from tests.helpers import poisoned_allocations


def check_sparse(setup, q, cache, indices, sinks=None, **options):
    with poisoned_allocations():
        out, lse = sw.mla_sparse(
            q, cache, indices, scale=SCALE, v_dim=setup.v_dim, sinks=sinks, backend=setup.backend, **options
        )
    by_token = out.flatten(0, 1)[:, None], lse.mT.flatten(0, 1)[..., None]
    assert_attends(by_token, q.flatten(0, 1)[:, None], *gathered(cache, indices), sinks=sinks)
    return out, lse


@every_backend
@pytest.mark.parametrize("fp8", [False, True])
def test_decode_with_gaps_repeats_and_nan_elsewhere(setup, fp8):
    cache, indices = setup.randn(40, 12, 1, 576), torch.randint(-60, 400, (2, 2, 300), device=setup.device).int()
    cache.view(-1, 576)[400:] = torch.nan
    indices[1, 0] = -1
    cache = sw.quantize_mla_cache(cache) if fp8 else cache
    out, lse = check_sparse(setup, setup.randn(2, 2, 20, 576), cache, indices, sinks=setup.randn(20))
    assert not out[1, 0].any() and (lse[1, :, 0] == -torch.inf).all()


@at_small_dims
@pytest.mark.parametrize("topk", [0, 1, 33])
def test_prefill_skips_indices_past_the_cache(setup, topk):
    indices = torch.randint(70, (1, 40, topk), device=setup.device)
    indices[:, ::7, :1] = 2**32 + 3
    check_sparse(setup, setup.randn(1, 40, 3, setup.dim), setup.randn(50, 1, 1, setup.dim), indices)


@at_small_dims
@pytest.mark.parametrize("topk", [5, 300])
def test_a_nan_key_makes_the_largest_score_nan(setup, topk):
    cache, indices = setup.randn(topk, 1, 1, setup.dim), torch.arange(topk, device=setup.device).view(1, 1, -1)
    cache[3] = torch.nan
    assert (
        attend_sparsely(setup.randn(1, 1, 2, setup.dim), cache, indices, 1, setup.v_dim, None, backend=setup.backend)
        .row_max.isnan()
        .all()
    )


@at_small_dims
def test_a_token_has_the_same_bits_alone(setup):
    q, cache = setup.randn(2, 2, 4, setup.dim), setup.randn(9, 64, 1, setup.dim)
    indices = torch.randint(576, (2, 2, 500), device=setup.device)
    out, _ = check_sparse(setup, q, cache, indices, batch_invariant=True)
    assert torch.equal(check_sparse(setup, q[1:, 1:], cache, indices[1:, 1:], batch_invariant=True)[0], out[1:, 1:])
