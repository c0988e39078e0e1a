"""Inputs that break other sparse kernels."""

import functools

import pytest
import torch

import spanwise as sw
from tests.helpers import over, pooled
from tests.sparse.problems import (
    HOPPER,
    ON_TORCH,
    TORCH_GQA,
    TRITON_BLOCKS,
    TRITON_GQA,
    every_layer,
    every_route,
    quick_on_torch,
)


def spoiled(problem, **changes):
    """A copy with each named tensor passed through its function. A latent has no v."""
    given = {name: x for name in changes if (x := getattr(problem, name)) is not None}
    return problem._replace(**{name: changes[name](x.clone()) for name, x in given.items()})


@every_layer
@pytest.mark.parametrize(("batch", "q_len", "k_len", "n"), [(0, 3, 5, 2), (1, 0, 5, 2), (1, 3, 0, 2), (1, 3, 5, 0)])
@pytest.mark.parametrize(("sinks", "lse_loss"), [(False, True), (True, False), (True, True)])
def test_empty_tensors(setup, batch, q_len, k_len, n, sinks, lse_loss):
    problem = setup.draw(q_len, k_len, n, sw.masks.causal(q_len, k_len), batch=batch, sinks=sinks, lse_loss=lse_loss)
    got = problem.run()
    if lse_loss:
        assert torch.equal(got.pop("lse"), torch.full((batch, setup.heads, q_len), -torch.inf, device=setup.device))
    for x, like in zip(got.values(), (problem.dout, *problem.tensors.values()), strict=True):
        assert torch.equal(x, torch.zeros_like(like))


@pytest.mark.slow_except("torch-", "nan-triton-blocks")
@every_route
@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_unselected_keys_may_hold_anything(setup, filler):
    """The first and the last are among them, since a kernel that clamps a hole would read those."""
    k_len = 10 * 32 + 5
    problem = setup.draw(setup.rows(), k_len, batch=2, lse_loss=True)
    problem.indices.masked_fill_((problem.indices % 2 == 0) & (problem.indices >= 0), -1)
    is_unselected = (torch.arange(k_len, device=setup.device) // setup.block % 2 == 0)[:, None, None]

    def fill(x):
        return x.masked_fill_(is_unselected, filler)

    problem.judge(spoiled(problem, k=fill, v=fill).run())


@quick_on_torch
@every_route
def test_nan_in_another_batch_entry_reaches_nothing(setup):
    def fill(x):
        x[::2] = torch.nan
        return x

    problem = setup.draw(setup.rows(37), 70, batch=3)
    got = spoiled(problem, q=fill, k=fill, v=fill, dout=fill).run()
    assert got["out"][0].isnan().any()
    middle = spoiled(problem, **dict.fromkeys(("q", "k", "v", "indices", "dout"), lambda x: x[1:2]))
    middle.judge({name: x[1:2] for name, x in got.items()})


@quick_on_torch
@every_layer
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_a_visible_nan_stays_nan_in_the_rows_that_see_it(setup, where):
    """Row 0 alone sees key 0, and row 2 alone sees key 64. A latent's value is the start of its key."""
    problem, name = setup.draw(3, 100, 2), "k" if where == "v" and setup.latent else where
    problem.indices[0, 0, ..., :], problem.indices[0, 2] = torch.arange(2, device=setup.device), 64 // setup.block
    getattr(problem, name)[0, 0, :, -1 if where == "k" else 0] = torch.nan
    got = problem.run()
    assert got["out"][0, 0, :, 0].isnan().all() and got["dq"][0, 0].isnan().all() and got["dk"][0, 0].isnan().all()
    assert got["lse"][0, :, 0].isnan().all() == (name != "v")
    assert all(got[name][0, 1:].isfinite().all() for name in ("out", "dq")) and got["dk"][0, 64:].isfinite().all()


@quick_on_torch
@every_route
@pytest.mark.parametrize("sinks", [False, True])
def test_padding_that_is_selected_reaches_nothing(setup, sinks):
    tokens = torch.arange(setup.rows(70, 8), device=setup.device)
    keep = (tokens > 1) & (tokens != 4) & (tokens < len(tokens) - 1)

    def fill(x):
        return torch.where(keep[:, None, None], x, x.sign() * torch.finfo(setup.dtype).max)

    for pool in pooled(setup, ("dsinks",) * sinks):
        problem = setup.draw(len(tokens), len(tokens), mask=sw.masks.padding(keep), sinks=sinks)
        problem.judge(spoiled(problem, q=fill, k=fill, v=fill, dout=fill).run(), pool)


@quick_on_torch
@over(TORCH_GQA._replace(dtype=torch.float16), TRITON_GQA, TRITON_BLOCKS)
def test_a_padding_gradient_too_large_for_the_inputs_dtype(setup):
    keep = torch.arange(6, device=setup.device) < 4
    problem = setup.draw(6, 6, mask=sw.masks.padding(keep), out_dtype=torch.float32)
    problem.judge(problem._replace(dout=problem.dout.float().masked_fill(~keep[:, None, None], 1e30)).run())


def head_major(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def inside_a_larger_tensor(x):
    """Its rows stay aligned, but no one stride leads through its batch entries and their tokens."""
    larger = x.new_full(
        (len(x), x.shape[1] + 3, x.shape[2] + 2, *x.shape[3:]), torch.nan if x.is_floating_point() else 0
    )
    return larger[:, 2:-1, 1:-1].copy_(x)


def unaligned(x):
    return x.new_zeros(*x.shape[:-1], x.shape[-1] + 1)[..., 1:].copy_(x)


def with_strided_channels(x):
    return x.new_zeros(*x.shape, 2)[..., 1].copy_(x)


@quick_on_torch
@over(*ON_TORCH, TRITON_GQA, TRITON_BLOCKS, HOPPER)
@pytest.mark.parametrize("layout", [head_major, inside_a_larger_tensor, unaligned, with_strided_channels])
@pytest.mark.parametrize("batch", [1, 2])
def test_any_strides(setup, layout, batch):
    problem = setup.draw(setup.rows(), 100, batch=batch, lse_loss=True)
    problem.judge(spoiled(problem, **dict.fromkeys(("q", "k", "v", "indices", "dout", "dlse"), layout)).run())


@quick_on_torch
@over(*ON_TORCH, TRITON_GQA, HOPPER)
def test_broadcast_inputs_and_the_gradient_of_a_sum(setup):
    def first_for_all(x):
        return x[:1].expand_as(x)

    problem = setup.draw(setup.rows(), 100, batch=2)
    problem = spoiled(problem, k=first_for_all, v=first_for_all, indices=lambda x: x[:1, :1].expand_as(x))
    problem._replace(dout=problem.dout.new_ones(()).expand_as(problem.dout)).check()


@quick_on_torch
@over(TORCH_GQA, TRITON_GQA, HOPPER)
def test_sinks_with_a_stride(setup):
    for pool in pooled(setup):
        spoiled(setup.draw(setup.rows(), 100, sinks=True), sinks=with_strided_channels).check(pool)


@pytest.mark.slow
@over(TORCH_GQA, TRITON_GQA._replace(on="cuda"), TRITON_BLOCKS._replace(on="cuda"), HOPPER._replace(heads=1))
@pytest.mark.xdist_group("large")
def test_batch_of_65536(setup):
    setup.draw(1, 3, 3, batch=65_536).check()


@over(TRITON_GQA._replace(on="cuda"), TRITON_BLOCKS._replace(on="cuda"), HOPPER, HOPPER._replace(deterministic=True))
@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(setup):
    """The last 40 rows select among the last 128 keys, and the others select nothing."""
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs a GPU with 70 GiB")
    tail = setup.draw(40, 128)

    def lengthened(x, length, filler=0):
        longer = x.new_full((1, length, *x.shape[2:]), filler)
        longer[:, -x.shape[1] :] = x
        return longer

    q_len = 2**31 // (setup.heads * setup.v_dim) + 64
    k_len = min(2**31 // (setup.kv_heads * setup.dim) // 128 * 128 + 256, 2**23 + 256)
    moved = torch.where(tail.indices < 0, -1, tail.indices + (k_len - 128) // setup.block)
    rows, keys = (functools.partial(lengthened, length=length) for length in (q_len, k_len))
    got = spoiled(tail, q=rows, dout=rows, k=keys, v=keys)._replace(indices=rows(moved, filler=-1)).run()
    tail.judge(
        {
            name: x[..., -40:] if name == "lse" else x[:, -(128 if name in ("dk", "dv") else 40) :]
            for name, x in got.items()
        }
    )
