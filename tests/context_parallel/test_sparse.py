"""`sparse_attention` with a placement equals one device: on ranks that take turns in this process, and on real ones."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from spanwise.testing._replay import replay_links, settle
from tests.helpers import over, with_gradients
from tests.sharding import PADDING, STRATEGIES, make_placement
from tests.sparse.problems import (
    HOPPER,
    ON_TORCH,
    TORCH_BLOCKS,
    TORCH_GQA,
    TORCH_LATENT,
    TRITON_BLOCKS,
    TRITON_GQA,
    TRITON_LATENT,
)

KINDS = ["place", "contiguous", "zigzag"]
ON_A_GPU = (*(layer._replace(on="cuda") for layer in (TRITON_GQA, TRITON_BLOCKS, TRITON_LATENT)), HOPPER)


def shard_of(problem, placement, *, is_padded=True):
    """The padding holds large values, and indices of which some are in range and some far outside it."""
    is_real = placement.positions.to(problem.q.device) >= 0
    shards = {
        name: placement.shard(x, 2 if name == "dlse" else 1, PADDING)
        for name in ("q", "k", "v", "indices", "dout", "dlse")
        if (x := getattr(problem, name)) is not None
    }
    wild = shards["indices"][:, ~is_real]
    shards["indices"][:, ~is_real] = wild.new_tensor([0, 1, 2**31 - 1, -(2**31)])[torch.randint(4, wild.shape)]
    if not is_padded:
        shards = {name: x[:, :, is_real] if name == "dlse" else x[:, is_real] for name, x in shards.items()}
    return problem._replace(**shards, options=problem.options | {"placement": placement})


def run_shard(problem, placement, **how):
    shard = shard_of(problem, placement, **how)
    got, count = shard.run(), int((placement.positions >= 0).sum())
    assert got["out"].shape[1] == got["dk"].shape[1] == shard.q.shape[1]
    for name, x in got.items():
        if name == "lse":
            assert (x[:, :, count:] == -torch.inf).all()
        elif name != "dsinks":
            assert not x[:, count:].any(), f"{name} is not 0 in the padding"
    return got


def replayed(problem, world_size, kind="place", **options):
    links, length = replay_links(world_size, problem.q.device), problem.q.shape[1]
    placements = [make_placement(kind, problem.mask, length, link, **options) for link in links]
    shards = settle(links, lambda rank: run_shard(problem, placements[rank]), "gather")
    positions = torch.cat([placement.positions for placement in placements])
    order = positions.argsort()[len(positions) - length :]

    def whole(name):
        parts, axis = [shard[name] for shard in shards], 2 if name == "lse" else 1
        return sum(parts) if name == "dsinks" else torch.cat(parts, axis).index_select(axis, order)

    return {name: whole(name) for name in shards[0]}


def on_real_ranks(problem, kind, **how):
    placement = make_placement(kind, problem.mask, problem.q.shape[1], dist.group.WORLD)
    got = run_shard(problem, placement, **how)
    if "dsinks" in got:
        dist.all_reduce(got["dsinks"])
    return {name: x if name == "dsinks" else placement.unshard(x, 2 if name == "lse" else 1) for name, x in got.items()}


@over(*ON_TORCH, *ON_A_GPU)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_placement_equals_one_device(setup, kind, world_size):
    for mask, lse_loss in ((None, False), (sw.masks.documents([90, 1, 60]), True)):
        problem = setup.draw(151, 151, mask=mask, batch=2, sinks=True, lse_loss=lse_loss)
        problem.judge(replayed(problem, world_size, kind))


@pytest.mark.slow
@over(TRITON_GQA, TRITON_BLOCKS._replace(deterministic=True), TRITON_LATENT)
def test_the_portable_kernels_read_a_shards_rows_of_the_mask(setup):
    problem = setup.draw(7, 7, 4, sw.masks.documents([5, 2]), lse_loss=True)
    problem.judge(replayed(problem, 2, "zigzag"))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_mask_for_each_head_that_drops_rows_under_any_strategy(strategy):
    visible = torch.rand(2, TORCH_GQA.heads, 41, 41) < 0.7
    mask = sw.Mask.from_dense(visible) & sw.masks.padding(torch.rand(2, 41) < 0.8)
    problem = TORCH_GQA._replace(block=3).draw(41, 41, 5, mask, batch=2, scale=-0.3)
    problem.judge(replayed(problem, 4, strategy=strategy))


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_with_no_tokens(kind):
    problem = TORCH_GQA.draw(3, 3, 6, sw.masks.causal(3), sinks=True)
    problem.judge(replayed(problem, 5, kind))


@pytest.mark.parametrize(("batch", "length", "n"), [(1, 0, 4), (0, 9, 4), (1, 9, 0)])
def test_no_tokens_no_batch_or_no_entries(batch, length, n):
    problem = TORCH_GQA.draw(length, length, n, sw.masks.causal(length), batch=batch)
    torch.testing.assert_close(replayed(problem, 3), problem.run(), atol=0, rtol=0)


def test_a_key_that_nobody_selects_may_hold_nan():
    problem = TORCH_GQA.draw(20, 20, 8)
    problem.indices[problem.indices == 0] = -1
    expected = replayed(problem, 3)
    problem.k[:, 0] = problem.v[:, 0] = torch.nan
    torch.testing.assert_close(replayed(problem, 3), expected, atol=0, rtol=0)


@over(TORCH_LATENT._replace(dtype=torch.bfloat16), HOPPER)
def test_key_gradients_are_rounded_once(setup):
    problem = setup.draw(256, 256, 128)
    wide = {name: getattr(problem, name).double() for name in ("q", "k", "dout")}
    exact = problem._replace(layer=setup._replace(backend="torch"), **wide).run()["dk"]
    alone, sharded = ((got["dk"] - exact).norm() for got in (problem.run(), replayed(problem, 8)))
    # One more rounding of each rank's part would add a third or more.
    assert sharded <= 1.05 * alone


@over(TORCH_BLOCKS, *ON_A_GPU)
def test_deterministic_gradients_repeat(setup):
    problem = setup._replace(deterministic=True).draw(150, 150, mask=sw.masks.causal(150))
    torch.testing.assert_close(replayed(problem, 3), replayed(problem, 3), atol=0, rtol=0)


def test_only_shards_are_saved_and_gradients_return_in_slices():
    problem, link = TORCH_LATENT.draw(512, 512, 4), replay_links(4, "cpu")[1]
    shard, saved = shard_of(problem, sw.Placement.zigzag(512, link)), []
    k = shard.k.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, _ = shard.attend(shard.q, k)
    assert saved and all(512 not in x.shape for x in saved)
    with mock.patch.object(link, "start", side_effect=link.start) as start:
        out.sum().backward()
    _gather, *returns = (len(call.args[0]) for call in start.call_args_list)
    assert sum(returns) == 512 and max(returns) == 512 // 8


def test_bad_arguments_raise_before_any_transfer():
    link, mask = replay_links(2, "cpu")[0], sw.masks.causal(16)
    placement = sw.place(mask, link)
    _, q, k, v, indices, *_ = shard_of(TORCH_GQA.draw(16, 16), placement)
    call = functools.partial(sw.sparse_attention, placement=placement)
    for arguments, message in (
        ((q, k[:, :2], v[:, :2], indices), "k has 2 tokens, and needs the 8.*compressed"),
        ((q[:, :5], k, v, indices[:, :5]), "q has 5 tokens, and needs the 8"),
        ((q, k, v, indices.repeat(1, 2, 1)), r"indices has shape \[1, 16, 80\].*queries 8"),
        ((q, k, v, indices, sw.masks.causal(8)), "pass the global mask"),
        ((q, k, v, indices, sw.masks.window(16, 3)), "not bound"),
    ):
        with pytest.raises(ValueError, match=message):
            call(*arguments)
    with pytest.raises(TypeError, match="placement must be a Placement"):
        call(q, k, v, indices, placement=link)
    assert not link.mailbox


@over(*ON_A_GPU)
def test_a_call_never_waits_for_the_device(setup):
    mask = sw.masks.documents([100, 51], device="cuda")
    shard = shard_of(setup.draw(151, 151, mask=mask), sw.place(mask, replay_links(3, "cuda")[1]))
    expected = shard.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = shard.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got["out"], expected["out"])


def _equals_one_device(rank, layer):
    torch.manual_seed(0)
    for kind in KINDS:
        for length in (dist.get_world_size() - 1, 151):
            problem = layer.draw(length, length, mask=sw.masks.causal(length), batch=2, sinks=True, lse_loss=True)
            with torch.random.fork_rng():
                results = [on_real_ranks(problem, kind, is_padded=is_padded) for is_padded in (True, False)]
            for got in results:
                problem.judge(got)


@pytest.mark.slow
@over(TORCH_BLOCKS, TORCH_LATENT, HOPPER)
def test_real_ranks_with_or_without_their_padding(rank_pool, setup):
    rank_pool.run(_equals_one_device, 3, setup, device=setup.device)


def _disagreeing(rank):
    torch.manual_seed(0)
    mask, other = sw.masks.documents([20, 10]), sw.masks.documents([19, 11])
    placement = sw.place([mask, other], dist.group.WORLD)
    problem = TORCH_GQA.draw(30, 30, mask=mask, sinks=True)
    _, q, k, v, indices, _, sinks, *_ = shard_of(problem, placement)
    usual = {"q": q, "k": k, "v": v, "indices": indices, "mask": mask, "sinks": sinks, "placement": placement}
    compiled = torch.compile(sw.sparse_attention, fullgraph=True, backend="aot_eager")
    valid = [{"mask": other}, {"v": None}, {"block": 2}, {"sinks": None}]
    others = [{"mask": None}, {"scale": 1.0}, {"indices": indices.float()}, {"k": k[:, :3]}, {"v_dim": 3}]
    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for call, changes in (
            (sw.sparse_attention, [*valid, *others, {"k": k.detach().requires_grad_()}]),
            (compiled, valid),
        ):
            for change in changes:
                with pytest.raises(ValueError, match=r"(?s)ranks disagree in sparse_attention.*rank\(s\) \[1\]"):
                    call(**usual | (change if rank == 1 else {}))
            # The ranks are still in step, and need not all want the LSE.
            result = call(**usual, return_lse=rank == 0)
            whole = placement.unshard(result[0] if rank == 0 else result)
            torch.testing.assert_close(whole, problem.run()["out"])


@pytest.mark.slow
def test_ranks_that_disagree_all_raise_and_can_go_on(rank_pool):
    rank_pool.run(_disagreeing, 2)


def _under_the_tools(rank, layer):
    def attend(q, k, sinks, indices, mask, placement):
        return sw.sparse_attention(q, k, None, indices, mask, sinks=sinks, placement=placement, **layer.options)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for turn, length in enumerate((50, 70, 91, 37)):
        torch.manual_seed(turn)
        mask = sw.masks.documents([10 + turn, length - 10 - turn], device=layer.device)
        placement = sw.place(mask, dist.group.WORLD)
        _, q, k, _, indices, _, sinks, *_ = shard_of(layer.draw(length, length, sinks=True), placement)
        tensors = [x.requires_grad_() for x in (q, k, sinks.float())]
        with torch.compiler.set_stance("fail_on_recompile" if turn >= 2 else "default"):
            got = with_gradients(compiled, tensors, indices, mask, placement)
        torch.testing.assert_close(got, with_gradients(attend, tensors, indices, mask, placement))
    options = (0.2, layer.v_dim, 1, q.dtype, True, layer.backend)
    call = (q, k, None, tensors[2], indices, placement._handle, mask._handle, False, False, *options)
    torch.library.opcheck(torch.ops.spanwise.sharded_sparse_attention, call)


@pytest.mark.slow
@over(TORCH_LATENT, HOPPER._replace(deterministic=True))
def test_opcheck_and_compile(rank_pool, setup):
    rank_pool.run(_under_the_tools, 2, setup, device=setup.device)
