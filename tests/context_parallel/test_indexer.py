"""The indexer with a placement equals one device: on ranks that take turns in this process, and on real ones."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from spanwise.testing._replay import replay_links, settle
from tests.helpers import over
from tests.indexer import losses, searches
from tests.indexer.losses import TRAINED, and_dense, differentiate
from tests.indexer.searches import E4M3, Search, assert_same_bits
from tests.sharding import PADDING, make_placement

KINDS = ["place", "contiguous", "zigzag"]
LSES = ("lse", "window_lse")


def cut(x, placement, is_padded, axis=1):
    """The padding holds large values. As indices they name a key that exists, in a sequence that has one."""
    fill = 0 if not x.is_floating_point() else 448 if x.dtype == E4M3 else PADDING
    shard = placement.shard(x, axis, fill)
    return shard if is_padded else shard.narrow(axis, 0, int((placement.positions >= 0).sum()))


def shard_of(problem, placement, is_padded=True):
    """Of a search or a loss."""
    tensors = {name: x for name, x in problem._asdict().items() if isinstance(x, torch.Tensor) and name != "others"}
    shard = problem._replace(**{name: cut(x, placement, is_padded) for name, x in tensors.items()})
    if isinstance(problem, Search):
        return shard
    lses = {name: cut(x, placement, is_padded, 2) for name, x in problem.options.items() if name in LSES}
    return shard.with_options(placement=placement, **lses)


def run_shard(problem, placement, is_padded=True):
    shard, count = shard_of(problem, placement, is_padded), int((placement.positions >= 0).sum())
    got = {"keys": shard.run(placement=placement)} if isinstance(problem, Search) else shard.run()
    for name, x in got.items():
        assert x.shape[1] == shard.q.shape[1]
        assert (x[:, count:] == (-1 if name == "keys" else 0)).all(), f"the padding has {name}"
    return got


def replayed(problem, world_size, kind="place", is_padded=True):
    links, length = replay_links(world_size, problem.q.device), problem.q.shape[1]
    placements = [make_placement(kind, problem.mask, length, link) for link in links]
    shards = settle(links, lambda rank: run_shard(problem, placements[rank], is_padded), "gather")
    positions = torch.cat([each.positions if is_padded else each.positions[each.positions >= 0] for each in placements])
    order = positions.argsort()[len(positions) - length :]
    return {name: torch.cat([shard[name] for shard in shards], 1).index_select(1, order) for name in shards[0]}


@over(searches.TORCH, searches.TORCH_FP8, *searches.ON_A_GPU)
@pytest.mark.parametrize(("kind", "world_size"), [("place", 1), *((kind, 3) for kind in KINDS)])
def test_every_placement_selects_the_keys_of_one_device(setup, kind, world_size):
    for mask in (None, sw.masks.documents([90, 1, 60])):
        search = setup.draw_close(151, 151, 21, mask, batch=2)
        assert_same_bits(replayed(search, world_size, kind)["keys"], search.judge_rounded(search.run()))


@over(*and_dense(losses.TORCH), *losses.ON_A_GPU)
@pytest.mark.parametrize(("kind", "world_size"), [("place", 1), *((kind, 3) for kind in KINDS)])
def test_every_placement_has_the_loss_of_one_device(setup, kind, world_size):
    for mask, given in ((None, ()), (sw.masks.documents([90, 1, 60]), ("lse", "window_lse", "sinks"))):
        problem = setup.draw(151, 151, mask=mask, batch=2).sharing_its_softmax(*given)
        problem.judge(replayed(problem, world_size, kind))


@pytest.mark.slow
@over(searches.TRITON, *and_dense(losses.TRITON))
def test_the_portable_kernels_read_a_shards_rows_of_the_mask(setup):
    problem = setup.draw(7, 7, 3, sw.masks.documents([5, 2]))
    got = replayed(problem, 2, "zigzag")
    problem.judge(got.get("keys", got))


@pytest.mark.parametrize("is_padded", [True, False])
@pytest.mark.parametrize("length", [3, 22])
def test_ranks_with_few_tokens_or_none_need_not_pad(length, is_padded):
    mask = sw.masks.causal(length) & sw.masks.padding(torch.arange(length) % 7 != 6)
    search = searches.TORCH_FP8.draw(length, length, 2, mask)
    search.judge(replayed(search._replace(k_scale=search.k_scale[..., None]), 5, is_padded=is_padded)["keys"])
    problem = losses.TORCH.draw(length, length, 6, mask).sharing_its_softmax(*LSES)
    problem.judge(replayed(problem, 5, is_padded=is_padded))


@pytest.mark.parametrize(("batch", "length", "n"), [(1, 0, 4), (0, 9, 4), (1, 9, 0)])
def test_no_tokens_no_batch_or_no_entries(batch, length, n):
    search = searches.TORCH.draw(length, length, 4, sw.masks.causal(length), batch=batch)
    search.judge(replayed(search, 3)["keys"])
    problem = losses.TORCH.draw(length, length, n, sw.masks.causal(length), batch=batch)
    assert_same_bits(replayed(problem, 3), problem.run())


def test_a_key_that_nobody_selects_may_hold_nan():
    problem = losses.TORCH.draw(20, 20, 8)
    problem.indices[problem.indices == 0] = -1
    expected = problem.judge(replayed(problem, 3))
    problem.k[:, 0] = problem.index_k[:, 0] = torch.nan
    assert_same_bits(replayed(problem, 3), expected)


@over(losses.TORCH._replace(dtype=torch.bfloat16), losses.HOPPER._replace(on="cuda"))
def test_key_gradients_are_rounded_once(setup):
    problem = setup.draw(256, 256, 128)
    exact = problem.reference(torch.float64)["index_k"]
    alone, sharded = ((got["index_k"] - exact).norm() for got in (problem.run(), replayed(problem, 8)))
    # One more rounding of each rank's part would add a third or more.
    assert sharded <= 1.05 * alone


def gathers_of(link, work):
    """What `work` gathers, as (dtype, channels)."""
    with mock.patch.object(link, "start_gather", side_effect=link.start_gather) as start:
        work()
    return [(call.args[0].dtype, call.args[0][0].numel()) for call in start.call_args_list]


def test_fp8_keys_travel_as_bytes():
    link = replay_links(4, "cpu")[1]
    work = functools.partial(run_shard, searches.TORCH_FP8.draw(64, 64, 4), sw.Placement.zigzag(64, link))
    assert gathers_of(link, work) == [(torch.uint8, searches.TORCH.dim), (torch.float32, 1)]


@over(*and_dense(losses.TORCH))
def test_only_shards_are_saved_and_the_backward_gathers_only_what_it_reads(setup):
    link, saved = replay_links(4, "cpu")[1], []
    shard = shard_of(setup.draw(512, 512, 4), sw.Placement.zigzag(512, link))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = shard.loss(*(x.requires_grad_() for x in shard.trained))
    assert saved and all(512 not in x.shape for x in saved)
    widths = [width for _, width in gathers_of(link, found.sum().backward)]
    assert widths == [setup.kv_heads * setup.dim] * setup.dense + [setup.index_dim]


@over(searches.TORCH, losses.TORCH)
def test_bad_arguments_raise_before_any_transfer(setup):
    link, mask = replay_links(2, "cpu")[0], sw.masks.causal(16)
    placement = sw.place(mask, link)
    shard = shard_of(setup.draw(16, 16, 4), placement)

    def call(changes, **options):
        changed, options = shard._replace(**changes), {"placement": placement} | options
        return changed.run(**options) if isinstance(shard, Search) else changed.with_options(**options).run()

    def first(count, *names):
        return {name: getattr(shard, name)[:, :count] for name in names if name in shard._fields}

    for changes, message in (
        (first(2, "k", "index_k", "k_scale"), "k has 2 tokens, and needs the 8.*compressed"),
        (first(5, "q", "index_q", "weights", "indices"), "q has 5 tokens, and needs the 8"),
        ({"mask": sw.masks.causal(8)}, "pass the global mask"),
        ({"mask": sw.masks.window(16, 3)}, "not bound"),
    ):
        with pytest.raises(ValueError, match=message):
            call(changes)
    with pytest.raises(ValueError, match="backend='hopper' cannot serve"):
        call({}, backend="hopper")
    with pytest.raises(TypeError, match="placement must be a Placement"):
        call({}, placement=link)
    assert not link.mailbox


@over(*searches.ON_A_GPU, *losses.ON_A_GPU)
def test_a_call_never_waits_for_the_device(setup):
    mask = sw.masks.documents([100, 51], device="cuda")
    placement = sw.place(mask, replay_links(3, "cuda")[1])
    shard = shard_of(setup.draw(151, 151, 20, mask), placement)
    call = (lambda: shard.run(placement=placement)) if isinstance(shard, Search) else (lambda: shard.run()["losses"])
    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, expected)


def _equals_one_device(rank, setup):
    torch.manual_seed(0)
    for kind in KINDS:
        for length in (dist.get_world_size() - 1, 151):
            problem = setup.draw(length, length, 20, sw.masks.causal(length), batch=2)
            placement = make_placement(kind, problem.mask, length, dist.group.WORLD)
            for is_padded in (True, False):
                got = {name: placement.unshard(x) for name, x in run_shard(problem, placement, is_padded).items()}
                problem.judge(got.get("keys", got))


@pytest.mark.slow
@over(searches.TORCH_FP8, *and_dense(losses.TORCH), searches.ON_A_GPU[-1], losses.HOPPER._replace(on="cuda"))
def test_real_ranks_with_or_without_their_padding(rank_pool, setup):
    rank_pool.run(_equals_one_device, 3, setup, device=setup.device)


def _disagreeing(rank):
    torch.manual_seed(0)
    mask, other = sw.masks.documents([20, 10]), sw.masks.documents([19, 11])
    placement = sw.place([mask, other], dist.group.WORLD)
    search, problem = searches.TORCH.draw(30, 30, 4, mask), losses.TORCH.draw(30, 30, 4, mask)
    selecting = {name: getattr(shard_of(search, placement), name) for name in Search._fields[1:]}
    training = {name: getattr(shard_of(problem, placement), name) for name in (*TRAINED, "q", "k", "indices", "mask")}
    training["q"].requires_grad_()
    trained_key, fp8_key = training["index_k"].detach().requires_grad_(), selecting["k"].to(E4M3)
    cases = (
        (sw.select_keys, selecting, [{"topk": 5}, {"k_scale": None}, {"k": fp8_key}], [{"topk": -1}], search.run()),
        (
            sw.indexer_loss,
            training,
            [{"indices": None}, {"index_k": trained_key}],
            [{"scale": 1.0}, {"k": None}],
            problem.run()["losses"],
        ),
    )
    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for eager, usual, valid, others, expected in cases:
            compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
            for call, changes in ((eager, [*valid, *others]), (compiled, valid)):
                for change in ({"mask": other}, *changes):
                    with pytest.raises(ValueError, match=rf"(?s)ranks disagree in {eager.__name__}.*rank\(s\) \[1\]"):
                        call(**usual | (change if rank == 1 else {}), placement=placement)
                # The ranks are still in step.
                torch.testing.assert_close(placement.unshard(call(**usual, placement=placement)), expected)


@pytest.mark.slow
def test_ranks_that_disagree_all_raise_and_can_go_on(rank_pool):
    rank_pool.run(_disagreeing, 2)


def _under_the_tools(rank, layer):
    def step(q, k, mask, placement, *trained):
        options = {"placement": placement, "backend": layer.backend}
        indices = sw.select_keys(*trained, 9, mask, **options)
        return sw.indexer_loss(*trained, q, k, indices, mask, deterministic=True, **options)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for turn, length in enumerate((50, 70, 91, 37)):
        torch.manual_seed(turn)
        mask = sw.masks.documents([10 + turn, length - 10 - turn], device=layer.device)
        placement = sw.place(mask, dist.group.WORLD)
        shard = shard_of(layer.draw(length, length, 9), placement)
        calls = [functools.partial(call, shard.q, shard.k, mask, placement) for call in (compiled, step)]
        with torch.compiler.set_stance("fail_on_recompile" if turn >= 2 else "default"):
            assert_same_bits(*(differentiate(call, shard.trained, shard.dlosses) for call in calls))
    ops, handles = torch.ops.spanwise, (placement._handle, mask._handle, False)
    torch.library.opcheck(ops.sharded_select_keys, (*shard.trained, None, *handles, 9, layer.backend))
    tensors = (*(x.requires_grad_() for x in shard.trained), shard.q, shard.k, shard.indices, None, None)
    torch.library.opcheck(ops.sharded_indexer_loss, (*tensors, *handles, 0.2, True, True, layer.backend))


@pytest.mark.slow
@over(losses.TORCH, losses.HOPPER._replace(on="cuda"))
def test_opcheck_and_compile(rank_pool, setup):
    rank_pool.run(_under_the_tools, 2, setup, device=setup.device)
