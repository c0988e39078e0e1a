"""Ranks on several nodes, all of them pretended."""

import socket
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from spanwise._runtime import handles
from spanwise.context_parallel._balance import balance
from spanwise.context_parallel._profile import imbalance
from spanwise.context_parallel._traffic import between_nodes, traffic_under
from spanwise.testing._families import FAMILIES, sample
from spanwise.testing._replay import ReplayLink, replay_links, settle
from tests import strategies
from tests.helpers import HOPPER, TORCH, TRITON, check, over
from tests.sharding import make_placement, on_world, replayed

SMALL = TORCH._replace(dim=8, v_dim=4)
by_keys = pytest.mark.parametrize("strategy", ["ring", "gather"])


def crossings_of(placement, mask=None):
    state = handles.resolve(placement._handle)
    return state.planned(getattr(mask, "_handle", None), False, state.device).schedule.crossings


@pytest.mark.slow_except("torch-4-2")
@by_keys
@pytest.mark.parametrize(("world_size", "node_size"), [(4, 2), (7, 3), (12, 2)])
@over(SMALL, HOPPER)
def test_results_are_those_of_one_device(setup, strategy, world_size, node_size):
    # A shard of three tiles is cut in three for the backward.
    length = (270 if world_size == 4 or setup.backend != "torch" else 70) * world_size - 1
    options = {"dropout": 0.2, "seed": 1} if setup.backend == "torch" else {"sinks": setup.randn(4)}
    for kind, mask in (("place", sw.masks.documents([90, length - 290, 200])), ("contiguous", None)):
        link = replay_links(world_size, setup.device, node_size)[0]
        assert crossings_of(make_placement(kind, mask, length, link, strategy=strategy), mask)
        runner = replayed(world_size, strategy, kind, node_size)
        check(setup, *setup.inputs(length, heads=4, kv_heads=2), mask, lse_loss=True, runner=runner, **options)


@pytest.mark.slow
@over(TRITON._replace(dim=16))
def test_the_portable_kernels_relay_too(setup):
    check(setup, *setup.inputs(38, batch=2, heads=1), runner=replayed(4, "ring", "contiguous", 2))


@by_keys
@settings(max_examples=12)
@given(data=st.data())
def test_a_key_crosses_to_a_node_once_and_so_does_its_gradient(strategy, data):
    length, world_size = data.draw(strategies.lengths(300)), data.draw(st.integers(3, 9))
    node_size = data.draw(st.integers(2, world_size - 1))
    mask, visible = data.draw(strategies.masks(length, length))
    owners, links = sw.assign(mask, world_size, node_size=node_size), replay_links(world_size, "cpu", node_size)
    placements = [sw.place(mask, link, strategy=strategy) for link in links]
    q = torch.zeros(1, length, 1, 1, requires_grad=True)
    v = torch.arange(length, dtype=torch.float32).view(q.shape).requires_grad_()

    def step(rank):
        out = sw.attention(*map(placements[rank].shard, (q, q, v)), mask, placement=placements[rank])
        sent = {key: part for key, part in links[0].mailbox.items() if key[0] == rank}
        counts = dict(links[rank]._messages)
        dv = torch.autograd.grad(out.sum(), v)[0]
        return dv, {key: part for key, part in sent.items() if key[2] <= counts.get(("to", key[1]), 0)}

    dvs, forwards = zip(*settle(links, step, strategy), strict=True)
    weights = visible[0, 0] / visible[0, 0].sum(1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(sum(dvs).flatten(), weights.sum(0))
    crossed = 0
    for node in range(-(-world_size // node_size)):
        is_here = owners // node_size == node
        arrived = [
            key
            for messages in forwards
            for (sender, to, _), part in messages.items()
            if to // node_size == node != sender // node_size
            for key in part[:, 0, 1].tolist()
        ]
        assert sorted(arrived) == (visible[0, 0, is_here].any(0) & ~is_here).nonzero()[:, 0].tolist()
        crossed += len(arrived)
    # In the forward, again in the backward, and back as gradients.
    everything = links[0].mailbox.items()
    assert sum(len(part) for (a, b, _), part in everything if a // node_size != b // node_size) == 3 * crossed


def test_keys_that_one_rank_wants_go_straight_to_it():
    window = sw.masks.window(800, 50)
    assert not crossings_of(sw.place(window, replay_links(8, "cpu", 4)[4]), window)


def test_a_ring_over_nodes_holds_a_few_shards():
    placement, start = (
        sw.Placement.contiguous(130 * 32, replay_links(32, "cpu", 4)[5], strategy="ring"),
        ReplayLink.start,
    )
    x = torch.randn(1, 130, 1, 4, requires_grad=True)
    with mock.patch.object(ReplayLink, "start", autospec=True, side_effect=start) as transfers:
        sw.attention(x, x, x, placement=placement).sum().backward()
    assert max(len(buffer) for call in transfers.call_args_list for buffer in call.args[1:3]) == 4 * 130


@pytest.mark.parametrize("family", FAMILIES)
def test_work_stays_level(family):
    for world_size, node_size, length in ((16, 4, 20_001), (11, 4, 20_001), (8, 2, 2**17)):
        layout, (pairs,) = balance([sample(family, length, heads=2, seed=world_size).mask()], world_size, node_size)
        assert np.ptp(layout.totals(np.arange(length + 1))) == (length % world_size > 0)
        assert imbalance(pairs) <= 1.08


def test_ranks_that_share_keys_share_a_node():
    generator = torch.Generator().manual_seed(0)
    mask = sw.masks.documents(torch.empty(48).exponential_(1 / 700, generator=generator).long() + 1)
    apart, together = (
        between_nodes(traffic_under(mask, balance([mask], 32, size).layout).counts, 8).sum() for size in (1, 8)
    )
    assert together <= 0.55 * apart


def on_hosts(names):
    return mock.patch.object(socket, "gethostname", lambda: names[dist.get_rank()])


def _equals_one_device(rank, setup, hosts):
    torch.manual_seed(0)
    mask = sw.masks.documents([40, 260 * len(hosts), 101])
    with on_hosts(hosts):
        placement = sw.place(mask, dist.group.WORLD)
    owners = sw.assign(mask, len(hosts), node_size=2)
    assert crossings_of(placement, mask)
    assert placement.positions[placement.positions >= 0].tolist() == (owners == rank).nonzero()[:, 0].tolist()
    for turn, strategy in enumerate(("ring", "gather", "auto")):
        inputs = setup.inputs(mask.shape[2], heads=4, kv_heads=2)
        check(setup, *inputs, mask, runner=on_world(strategy), judge=turn)
        check(setup, *inputs, causal=True, runner=on_world(strategy, "zigzag", node_size=3), judge=turn + 1)
    return dist.get_backend()


@pytest.mark.slow_except("gloo-aabb")
@pytest.mark.parametrize(
    ("setup", "hosts"),
    [
        pytest.param(SMALL, "aabb", id="torch-gloo-aabb"),
        pytest.param(SMALL, "aabbccd", id="torch-gloo-7"),
        pytest.param(HOPPER, "aabbc", id="hopper-nccl-5", marks=HOPPER.param().marks),
    ],
)
def test_real_ranks_find_their_nodes_and_equal_one_device(rank_pool, setup, hosts):
    backends = rank_pool.run(_equals_one_device, len(hosts), setup, hosts, device=setup.device)
    assert set(backends) == {"gloo" if setup.device == "cpu" else "nccl"}


def _node_sizes(rank):
    sizes = []
    for hosts in ("aaaa", "aaab", "aabb", "abab", "abbb", "abcd"):
        group = dist.new_group()
        with on_hosts(hosts):
            # A rank that fails before it has asked for the hosts must still answer the others.
            with pytest.raises(ValueError if rank else TypeError, match="must be a Mask"):
                sw.place(sw.masks.causal(9) if rank else "mask", group)
            sizes.append(handles.resolve(sw.Placement.zigzag(9, group)._handle).layout.node_size)
    with pytest.raises(ValueError, match=r"(?s)ranks disagree.*nodes of 2"):
        sw.Placement.zigzag(9, group, node_size=2 if rank else None)
    return sizes


def test_hosts_that_form_no_even_nodes_count_as_one(rank_pool):
    assert rank_pool.run(_node_sizes, 4) == [[4, 3, 2, 4, 4, 4]] * 4
