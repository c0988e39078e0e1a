"""A cache whose tokens are dealt over ranks."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from tests.paging import (
    TORCH,
    assert_attends,
    assert_same_bits,
    attend,
    every_backend,
    make_step,
    paginated,
    raw_attend,
)

RAGGED = [(1, 150), (4, 9), (0, 30), (1, 1), (20, 66), (2, 0)]
"""One cached token leaves most ranks empty, and four new ones after five straddle them."""


@pytest.mark.slow_except("torch-")
@every_backend
@pytest.mark.parametrize(
    ("kind", "interleave", "window"), [("plain", 1, None), ("plain", 16, 40), ("fp8+options", 3, 7)]
)
def test_each_rank_sees_by_global_position(setup, kind, interleave, window):
    step = make_step(setup, RAGGED, kind, heads=2, kv_heads=1, page_size=4, padding=2, window=window)
    shardings = [(rank, 3, interleave) for rank in range(3)]
    parts = [raw_attend(paginated(step.using(sinks=None), sharding=each), each, torch.float32) for each in shardings]
    out, lse = sw.merge(*([x[None] for x in xs] for xs in zip(*parts, strict=True)), sinks=step.options.get("sinks"))
    assert_attends((out[0], lse[0]), step)


def on_this_rank(step, rank, size, interleave):
    """The step with this rank's pages and heads, and the keys and values that those heads attend to."""
    local, (heads, kv_heads) = (
        paginated(step, sharding=(rank, size, interleave)),
        (step.q.shape[-2], step.keys.shape[2]),
    )
    own = torch.arange(heads).view(size, -1)[rank]
    theirs, options = own // (heads // kv_heads), {}
    if "sinks" in step.options:
        local = local.using(sinks=step.options["sinks"][own])
        options = {name: step.options[name][theirs] for name in ("k_scale", "v_scale")}
    if "alibi_slopes" in step.options:
        options["alibi_slopes"] = step.options["alibi_slopes"][..., own]
    local = local._replace(q=step.q[..., own, :])
    judged = local._replace(keys=step.keys[:, :, theirs], values=step.values[:, :, theirs]).using(**options)
    return local.using(group=dist.group.WORLD, interleave=interleave), judged


def check_results(rank, size):
    for setup, kind, interleave, options in (
        (TORCH, "plain", 1, {"padding": 3}),
        (TORCH, "plain", 2, {"alibi_slopes": torch.linspace(0.01, 0.2, 48).view(6, 8)}),
        (TORCH, "plain", 16, {"window": 20, "causal": False}),
        (TORCH._replace(dtype=torch.bfloat16), "fp8", 1, {"ragged": False, "kv_heads": 8}),
        (TORCH._replace(v_dim=24), "fp8+options", 3, {"window": 7, "padding": 1}),
        (TORCH, "fp8+options", 16, {"ragged": False, "kv_heads": 1}),
    ):
        # Each rank has drawn its own count of numbers to shuffle its pages.
        torch.manual_seed(0)
        requests = RAGGED if options.get("ragged", True) else [(4, length) for _, length in RAGGED]
        step = make_step(setup, requests, kind, heads=8, page_size=4, **options)
        local, judged = on_this_rank(step, rank, size, interleave)
        got = attend(local)
        assert got[0].dtype == setup.dtype
        assert_attends(got, judged)
        out = torch.full(got[0].shape, torch.nan)
        assert attend(local, out=out)[0] is out
        assert_same_bits([out.to(setup.dtype)], got[:1])


def check_disagreements(rank, size):
    torch.manual_seed(0)
    whole = make_step(TORCH, [(2, 9), (2, 30)], heads=size, kv_heads=1, padding=1)
    (step, judged), is_odd = on_this_rank(whole, rank, size, 1), rank == 1
    # Every entry is a page, so that no rank refuses the call by itself.
    step = step._replace(table=step.table.clamp(0, len(step.k_cache) - 1))
    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for change, options, cause in (
            ({}, {"scale": 1 + is_odd}, "scale=2"),
            ({}, {"softcap": 1 + is_odd}, "softcap=2"),
            ({}, {"window": 1 + is_odd}, "window=2"),
            ({}, {"interleave": 1 + is_odd}, "interleave=2"),
            ({}, {"causal": not is_odd}, "causal=False"),
            ({}, {"draft_mask": torch.full((1, 2, 2), is_odd)}, "draft_mask='digest"),
            ({}, {"draft_mask": torch.ones(1, 2, 2).bool() if is_odd else None}, "draft_mask='digest"),
            ({}, {"alibi_slopes": torch.full((size,), 0.5 + is_odd / 4)}, "alibi_slopes='digest"),
            ({"lengths": step.lengths - int(is_odd)}, {}, "lengths='digest"),
            ({"boundaries": torch.tensor([0, 2 + is_odd, 4])}, {}, "cu_seqlens_q='digest"),
            ({"v_cache": step.v_cache[..., : 8 + is_odd]}, {}, "v_dim=9"),
            ({"q": step.q[: 4 + is_odd]}, {}, r"q \[5, 1, 64\]"),
        ):
            with pytest.raises(ValueError, match=rf"(?s)the ranks disagree.*rank\(s\) \[1\]: .*{cause}"):
                attend(step._replace(**change), **options)
        assert_attends(attend(step), judged)


def check_compiled(rank, size):
    torch.manual_seed(0)
    step, judged = on_this_rank(make_step(TORCH, RAGGED, "fp8+options", window=20), rank, size, 2)
    compiled = torch.compile(sw.paged_attention, fullgraph=True, backend="aot_eager")
    assert_attends(compiled(*step.tensors, cu_seqlens_q=step.boundaries, backend="torch", **step.options), judged)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_equal_one_device(rank_pool, size):
    rank_pool.run(check_results, size, size, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_disagree_all_say_so_and_can_go_on(rank_pool, size):
    rank_pool.run(check_disagreements, size, size, timeout=120)


@pytest.mark.slow
def test_a_sharded_call_compiles_whole(rank_pool):
    rank_pool.run(check_compiled, 2, 2, timeout=120)
