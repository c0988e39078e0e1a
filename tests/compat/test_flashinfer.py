"""Ranks are threads on the CPU, and streams on a GPU."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from spanwise.compat.flashinfer import (
    TorchDistBackend,
    decode_cp_a2a_allocate_mnnvl_workspace,
    decode_cp_a2a_alltoall,
    decode_cp_a2a_init_workspace,
    decode_cp_a2a_lse_reduce,
    decode_cp_a2a_lse_reduce_create_workspace,
    decode_cp_a2a_workspace_size,
)
from spanwise.testing._streams import on_streams
from tests.helpers import DEVICES

on_each_device = pytest.mark.parametrize("device", DEVICES)


def new_workspace(size, device, timeout=60):
    workspace = torch.randint(2**62, (size, decode_cp_a2a_workspace_size(size) // 8), device=device)
    for rank in range(size):
        decode_cp_a2a_init_workspace(workspace, rank, size, timeout=timeout)
    return workspace


def on_ranks(work, size, device):
    if device == "cpu":
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(work, range(size)))
    return on_streams(work, [torch.cuda.Stream() for _ in range(size)])


def any_bits(size, leading, dim, dtype, device):
    return torch.randint(256, (size, *leading, size, dim * dtype.itemsize), device=device).byte().view(dtype)


def assert_exchanged(results, everyone):
    for rank, got in enumerate(results):
        for y, x in zip(got, everyone, strict=True):
            assert y.dtype == x.dtype
            assert torch.equal(y.view(torch.int16), x.select(-2, rank).movedim(0, -2).view(torch.int16))


def check(workspace, *everyone):
    size = len(workspace)

    def work(rank):
        return decode_cp_a2a_alltoall(*(x[rank] for x in everyone), workspace, rank, size)

    assert_exchanged(on_ranks(work, size, workspace.device.type), everyone)


@on_each_device
@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_flashinfers_grid_and_what_it_misses_on_one_workspace(device, size):
    workspace = new_workspace(size, device)
    shapes = [*itertools.product([(0,), (1,), (16,), (64,), (128,)], [128, 256], [2, 4]), ((2, 70), 512, 2), ((), 3, 6)]
    for (leading, dim, stats), dtype in zip(shapes, itertools.cycle([torch.bfloat16] * 2 + [torch.float16])):
        out = any_bits(size, leading, dim, dtype, device)
        check(workspace, out, any_bits(size, leading, stats, torch.float32, device))


@on_each_device
def test_views(device):
    out, stats = (any_bits(2, (3, 4), 10, dtype, device) for dtype in (torch.float16, torch.float32))
    check(new_workspace(2, device), out[..., 1:8], stats[..., 2:4])


@pytest.mark.slow
@on_each_device
def test_thousands_of_rounds_with_one_slow_rank(device):
    # A stream takes only so many launches before its host waits, so each rank's are queued in batches.
    workspace, rounds = new_workspace(3, device), 100
    if device == "cuda":
        # Loading a kernel waits for the device, which a rank that spins would keep busy.
        torch.cuda._sleep(1)
    for _ in range(20):
        everyone = [any_bits(3, (rounds,), 8, dtype, device) for dtype in (torch.float16, torch.float32)]

        def work(rank, everyone=everyone):
            results = []
            for turn in range(rounds):
                if rank == 1 and turn % 25 == 0:
                    time.sleep(0.002) if device == "cpu" else torch.cuda._sleep(10**6)
                results.append(decode_cp_a2a_alltoall(*(x[rank, turn] for x in everyone), workspace, rank, 3))
            return results

        results = on_ranks(work, 3, device)
        assert_exchanged([[torch.stack(parts) for parts in zip(*got, strict=True)] for got in results], everyone)


@pytest.mark.gpu
def test_a_captured_graph_replays():
    workspace, graph = new_workspace(4, "cuda"), torch.cuda.CUDAGraph()
    everyone = [any_bits(4, (16,), 512, dtype, "cuda") for dtype in (torch.float16, torch.float32)]
    check(workspace, *everyone)
    with torch.cuda.graph(graph):
        results = on_ranks(lambda r: decode_cp_a2a_alltoall(*(x[r] for x in everyone), workspace, r, 4), 4, "cuda")
    for _ in range(5):
        for x in everyone:
            x.normal_()
        graph.replay()
        assert_exchanged(results, everyone)


@on_each_device
@pytest.mark.parametrize(("ranks", "cause"), [(1, "rank 1 sent nothing for 0.05 s"), (2, "sent other shapes")])
def test_a_missing_or_mismatched_peer_ends_in_an_error_until_the_next_init(device, ranks, cause):
    workspace = new_workspace(2, device, timeout=0.05 if ranks == 1 else 60)
    outs = [torch.ones(2, 64 * (rank + 1), dtype=torch.float16, device=device) for rank in range(2)]
    stats = torch.ones(2, 2, device=device)

    def work(rank):
        return decode_cp_a2a_alltoall(outs[rank], stats, workspace, rank, 2)

    if device == "cuda":
        assert all(x[1].isnan().all() for x in on_ranks(work, ranks, device)[0])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=cause):
            on_ranks(work, ranks, device)
    for rank in range(2):
        decode_cp_a2a_init_workspace(workspace, rank, 2)
    check(workspace, *(any_bits(2, (), 4, dtype, device) for dtype in (torch.float16, torch.float32)))


def test_a_compiled_call_uses_the_workspace_itself():
    workspace, out, stats = new_workspace(1, "cpu"), torch.randn(5, 1, 8).half(), torch.randn(5, 1, 2)
    before, compiled = workspace.clone(), torch.compile(decode_cp_a2a_alltoall, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(out, stats, workspace, 0, 1), (out, stats), atol=0, rtol=0)
    assert not torch.equal(workspace, before)


OUT, STATS = torch.zeros(3, 2, 8).half(), torch.zeros(3, 2, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"partial_o": OUT.float()}, "partial_o is torch.float32"),
        ({"partial_o": OUT[:, :1]}, r"partial_o has shape \[3, 1, 8\]"),
        ({"partial_o": OUT.to("meta")}, "partial_o is on meta"),
        ({"partial_o": OUT.clone().requires_grad_()}, "partial_o requires a gradient"),
        ({"softmax_stats": STATS.half()}, "softmax_stats is torch.float16"),
        ({"softmax_stats": STATS[:2]}, r"softmax_stats has shape \[2, 2, 2\]"),
        ({"softmax_stats": STATS[..., :0]}, "even and at least 2"),
        ({"softmax_stats": torch.zeros(3, 2, 3)}, "even and at least 2"),
        ({"cp_rank": 2}, "cp_rank is 2"),
        ({"cp_size": 0}, "cp_size is 0"),
        ({"workspace": torch.zeros(2, 9).long()}, r"workspace is torch.int64 \[2, 9\]"),
        ({"workspace": torch.zeros(10**5).long().expand(2, -1)}, "do not overlap"),
        ({"workspace": torch.zeros(2, 10**5).long()[:, 1:]}, "has not been initialised for rank 0"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = {"partial_o": OUT, "softmax_stats": STATS, "workspace": new_workspace(2, "cpu"), "cp_rank": 0}
    with pytest.raises(RuntimeError, match=cause):
        decode_cp_a2a_alltoall(**arguments | {"cp_size": 2} | change)


def test_out_is_filled_and_returned():
    workspace, inputs = new_workspace(1, "cpu"), (torch.randn(3, 1, 8).half(), torch.randn(3, 1, 2))
    out = tuple(map(torch.zeros_like, inputs))
    got = decode_cp_a2a_alltoall(*inputs, workspace, 0, 1, out=out)
    assert all(x is y and torch.equal(x, sent) for x, y, sent in zip(got, out, inputs, strict=True))
    with pytest.raises(RuntimeError, match=r"out\[1\] is torch.float16 \[3, 1, 8\] on cpu, and must be torch.float32"):
        decode_cp_a2a_alltoall(*inputs, workspace, 0, 1, out=(out[0], out[0]))


def exchange_among_processes(rank, layout):
    members, config = ([0, 1, 2, 3] if layout == "world" else [rank % 2, rank % 2 + 2]), None
    mapping = SimpleNamespace(cp_group=members, cp_rank=members.index(rank))
    if layout == "backend":
        mapping.cp_group, config = (
            [0, 1],
            SimpleNamespace(comm_backend=TorchDistBackend(dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])),
        )
    workspace, place = (
        decode_cp_a2a_allocate_mnnvl_workspace(mapping, mnnvl_config=config),
        (mapping.cp_rank, len(members)),
    )
    decode_cp_a2a_init_workspace(workspace, *place)
    torch.manual_seed(0)
    sent = torch.randn(4, 5, len(members), 8).half(), torch.randn(4, 5, len(members), 2)
    for got, x in zip(decode_cp_a2a_alltoall(sent[0][rank], sent[1][rank], workspace, *place), sent, strict=True):
        assert torch.equal(got, x[members, :, mapping.cp_rank].transpose(0, 1))
    with pytest.raises(RuntimeError, match=f"in the group it is {mapping.cp_rank} of"):
        decode_cp_a2a_init_workspace(workspace, (mapping.cp_rank + 1) % len(members), len(members))
    with pytest.raises(RuntimeError, match=f"this process's rank, {rank}, at its cp_rank, 0"):
        decode_cp_a2a_allocate_mnnvl_workspace(SimpleNamespace(cp_group=[rank + 1, rank + 2], cp_rank=0))


@pytest.mark.parametrize("layout", ["world", "beside tensor parallelism", "backend"])
def test_a_workspace_for_processes(rank_pool, layout):
    rank_pool.run(exchange_among_processes, 4, layout)


def test_a_workspace_for_several_processes_needs_their_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        decode_cp_a2a_allocate_mnnvl_workspace(SimpleNamespace(cp_group=[0, 1], cp_rank=0))


def reduce_on_a_rank(rank):
    torch.manual_seed(0)
    values, lse = torch.randn(2, 5, 3, 2, 8).half(), 3 * torch.randn(2, 5, 3, 2)
    lse[0, 0], lse[0, 1], lse[:, 2] = torch.nan, torch.inf, -torch.inf
    group = dist.group.WORLD
    for mode, base, name in (("base2", 2, group), ("basee", torch.e, group.group_name)):
        workspace = decode_cp_a2a_lse_reduce_create_workspace(5, 3, 2, 8, torch.float16, name)
        got = decode_cp_a2a_lse_reduce(values[rank], lse[rank], workspace, rank, 2, mode)
        weights = torch.where(lse.isfinite(), base ** lse.double(), 0)[..., rank, None]
        expected = ((weights * values[..., rank, :]).sum(0) / weights.sum(0)).nan_to_num(0)
        torch.testing.assert_close(got, expected.half())


def test_the_reduce_merges_each_ranks_slice_in_either_base(rank_pool):
    rank_pool.run(reduce_on_a_rank, 2)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"lse_mode": "e"}, ValueError, "lse_mode is 'e'"),
        ({"workspace": torch.empty(0)}, ValueError, "workspace must be the tensor that"),
        ({"cp_size": 2}, RuntimeError, "in the group it is 0 of 1"),
        ({"partial_lse": torch.zeros(3, 2)}, RuntimeError, r"must be \[..., 1, D\]"),
    ],
)
def test_bad_arguments_of_the_reduce_are_named(change, error, cause):
    workspace = decode_cp_a2a_lse_reduce_create_workspace(3, 1, 1, 8, torch.float16, None)
    good = {"partial_o": torch.zeros(3, 1, 8).half(), "partial_lse": torch.zeros(3, 1), "workspace": workspace}
    with pytest.raises(error, match=cause):
        decode_cp_a2a_lse_reduce(**good | {"cp_rank": 0, "cp_size": 1} | change)
