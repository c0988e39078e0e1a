"""`Placement.from_positions`, on real ranks, since they have to tell each other what they hold."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from tests.helpers import HOPPER, TORCH, check, over
from tests.sharding import STRATEGIES, run_on_placement

SMALL = TORCH._replace(dim=8, v_dim=4)
DOCUMENTS = [120, 6, 174]
LENGTH = sum(DOCUMENTS)


def shardings(world_size):
    """Each rank's positions, by name."""
    tokens, generator = torch.arange(LENGTH), torch.Generator().manual_seed(0)
    chunks = [document.chunk(2 * world_size) for document in tokens.split(DOCUMENTS)]
    with_padding = torch.cat([tokens, torch.full((41,), -1)])
    return {
        "zigzag in each document": [torch.cat([x for c in chunks for x in (c[r], c[~r])]) for r in range(world_size)],
        "striped": [tokens[rank::world_size] for rank in range(world_size)],
        "shuffled, with padding": with_padding[torch.randperm(341, generator=generator)].chunk(world_size),
        "uneven, and one empty": [tokens[:0], tokens[:280].flip(0), tokens[280:]],
        "only padding": [torch.full((5,), -1), torch.cat([tokens[:100], torch.full((7,), -1)]), tokens[100:]],
    }


def _equals_one_device(rank, setup):
    torch.manual_seed(0)
    mask = sw.masks.documents(DOCUMENTS)
    for turn, positions in enumerate(shardings(3).values()):
        for strategy in STRATEGIES:
            placement = sw.Placement.from_positions(positions[rank], dist.group.WORLD, strategy=strategy)
            assert (placement.positions.tolist(), placement.length) == (positions[rank].tolist(), LENGTH)
            assert placement.shard(torch.arange(LENGTH), 0, -1).tolist() == positions[rank].tolist()
            placement.bind(mask)
            runner = functools.partial(run_on_placement, placement)
            options = {"dropout": 0.2, "seed": 3} if setup.backend == "torch" else {}
            inputs = setup.inputs(LENGTH, batch=2, heads=6, kv_heads=2)
            check(setup, *inputs, mask, lse_loss=True, runner=runner, judge=turn % 3, **options)


@over(SMALL, HOPPER)
def test_any_sharding_equals_one_device(rank_pool, setup):
    rank_pool.run(_equals_one_device, 3, setup, device=setup.device)


def _selects_as_one_device(rank):
    torch.manual_seed(0)
    mask = sw.masks.documents(DOCUMENTS)
    placement = sw.Placement.from_positions(shardings(3)["shuffled, with padding"][rank], dist.group.WORLD)
    placement.bind(mask)
    q, k, v = torch.randn(3, 1, LENGTH, 2, 16)
    indexer = torch.randn(1, LENGTH, 4, 16), torch.randn(1, LENGTH, 16), torch.rand(1, LENGTH, 4)
    in_fp8 = indexer[0].to(torch.float8_e4m3fn), indexer[1].to(torch.float8_e4m3fn), indexer[2]
    for inputs in (in_fp8, indexer):
        indices = sw.select_keys(*inputs, 8, mask)
        own = sw.select_keys(*map(placement.shard, inputs), 8, mask, placement=placement)
        assert torch.equal(own, placement.shard(indices, fill=-1))

    out, lse = sw.sparse_attention(*map(placement.shard, (q, k, v)), own, mask, return_lse=True, placement=placement)
    torch.testing.assert_close(out, placement.shard(sw.sparse_attention(q, k, v, indices, mask)))
    losses = sw.indexer_loss(*map(placement.shard, (*indexer, q, k)), own, mask, lse=lse, placement=placement)
    torch.testing.assert_close(losses, placement.shard(sw.indexer_loss(*indexer, q, k, indices, mask)))


def test_selected_keys_follow_the_callers_order(rank_pool):
    rank_pool.run(_selects_as_one_device, 3)


def _faults(rank):
    for positions, error, cause in (
        ([[0, 1], [0, 1]], ValueError, r"token 0 is named more than once, by ranks \[0, 1\].*position ids"),
        ([[0, 1], [3, 2**40]], ValueError, "no rank names token 2"),
        ([[0, 1], [2, -100]], ValueError, r"positions\[1\] is -100"),
        ([[0, 1], [[2, 3]]], ValueError, r"shape \[1, 2\], and needs one axis"),
        ([[0, 1], [2.0, 3.0]], TypeError if rank else ValueError, "must hold integers"),
        ([[0, 1], None], TypeError if rank else ValueError, "not NoneType"),
    ):
        with pytest.raises(error, match=cause):
            sw.Placement.from_positions(positions[rank], dist.group.WORLD)
    with pytest.raises(ValueError, match="ranks disagree"):
        sw.Placement.from_positions([rank], dist.group.WORLD, strategy=STRATEGIES[rank])
    return sw.Placement.from_positions([], dist.group.WORLD).length


def test_bad_positions_raise_on_every_rank(rank_pool):
    assert rank_pool.run(_faults, 2) == [0, 0]


@pytest.mark.parametrize("form", [list, tuple, np.int32, torch.tensor, lambda x: torch.tensor(x[::-1]).short().flip(0)])
def test_positions_in_any_form(form):
    placement = sw.Placement.from_positions(form([2, -1, 0, 1]), None)
    assert placement.shard(torch.tensor([[5, 6, 7]]), fill=-100).tolist() == [[7, -100, 5, 6]]
    assert placement.unshard(torch.tensor([[7, 9, 5, 6]])).tolist() == [[5, 6, 7]]


def test_nothing_but_padding_and_a_default_device():
    x, positions = torch.randn(1, 2, 1, 8), torch.tensor([1, 0])
    assert not sw.attention(x, x, x, placement=sw.Placement.from_positions([-1, -1], None)).any()
    with torch.device("meta"):
        placement = sw.Placement.from_positions(positions, None)
    assert torch.equal(placement.shard(x), x.flip(1))


def test_a_shard_of_another_length_is_refused():
    placement, x = sw.Placement.from_positions([2, -1, 0, 1], None), torch.randn(1, 3, 1, 8)
    with pytest.raises(ValueError, match=r"q has shape \[1, 3, 1, 8\], and needs 4 tokens"):
        sw.attention(x, x, x, placement=placement)
    with pytest.raises(ValueError, match="needs 4 tokens"):
        placement.unshard(x)


def test_a_new_order_compiles_nothing():
    attend = torch.compile(sw.attention, fullgraph=True, backend="aot_eager")
    x = torch.randn(1, 20, 2, 8)
    for stance in ("default", "fail_on_recompile"):
        placement = sw.Placement.from_positions(torch.randperm(20), None)
        q, k, v = (placement.shard(x) for _ in "qkv")
        with torch.compiler.set_stance(stance):
            out = attend(q, k, v, causal=True, placement=placement)
        torch.testing.assert_close(out, placement.shard(sw.attention(x, x, x, causal=True)))
