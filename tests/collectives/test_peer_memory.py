"""The kernels between processes with separate buffers: symmetric memory on a GPU, or else mapped files."""

import datetime
import functools
import gc
import os
import tempfile
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

import spanwise as sw
from spanwise._comm import group as _group
from spanwise.collectives import _all_reduce_ops, _peers
from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import ROUNDS
from spanwise.compat.torch_npu import npu_all_gather_base_mm
from tests import interpreter
from tests.collectives import problems
from tests.collectives.test_all_reduce import check_gradients as check_reduced_gradients
from tests.collectives.test_ranks import check_decode, check_results_that_only_some_ranks_use
from tests.decoding import HOPPER
from tests.helpers import KERNEL_DEVICE as DEVICE

KERNELS = {"backend": "triton"}
SLOT_BYTES = 2**16 + 4096


def prepare(folder):
    """Workspaces are made small, so that small problems go round the lanes and overflow a slot."""
    torch.manual_seed(0)
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    fifo.GROUP_CHANNELS, staging.row_words = 3, functools.partial(staging.row_words, SLOT_BYTES)
    _all_reduce_ops.MOST_REDUCED_BYTES, staging._ONE_SHOT_EXTRA_BYTES = SLOT_BYTES, 2**14
    if DEVICE == "cuda":
        return
    interpreter.speed_up()
    paths = {}

    def allocate(words, device):
        path = tempfile.mkstemp(dir=folder)[1]
        own = torch.from_file(path, shared=True, size=words, dtype=torch.int64).fill_(0x55)
        paths[own.data_ptr()] = path
        return own

    def share(own, group, seconds):
        everyone = [None] * group.size()
        dist.all_gather_object(everyone, paths[own.data_ptr()], group)
        return [torch.from_file(path, shared=True, size=len(own), dtype=torch.int64) for path in everyone]

    _group.allocate_shared, _group.map_shared = allocate, share


def workspace_of(group, kind):
    (opened,) = (found for (each, _), found in _peers._opened[group].items() if each == kind)
    return opened.workspace


def skip_to_round(group, last):
    """The flags are cleared, or the rounds after the wrap would meet those of the rounds just before."""
    own = workspace_of(group, "staging").own
    dist.all_reduce(torch.zeros(1, device=DEVICE), group=group)
    own[staging.FLAGS_AT : staging.SLOTS_AT], own[staging.ROUND_AT] = 0, last
    dist.all_reduce(torch.zeros(1, device=DEVICE), group=group)


def gather(group, **inputs):
    return sw.all_gather_matmul(group=group, return_gathered=True, **inputs, **KERNELS)


def check_fifos(rank, size, group):
    """The two kernels take turns on one workspace, with a slow rank, while the count of rounds wraps."""
    for turn, merge in enumerate(problems.merges(size, DEVICE)):
        exchange = problems.Exchange(size, DEVICE, 1 + 30 * (turn == 1))
        time.sleep(0.2 * (turn % size == rank))
        exchange.check(rank, sw.exchange(*exchange.inputs(rank), group=group, **KERNELS))
        if turn == 0:
            workspace_of(group, "fifo").own[fifo.ROUND_AT :: fifo.INBOX_WORDS] = ROUNDS - 3
        out, lse, sinks = merge.inputs(rank)
        with mock.patch.object(sw.collectives._exchange, "merge", side_effect=AssertionError("it is not fused")):
            merge.check(rank, sw.merge_across(out, lse, group, sinks=sinks, **KERNELS))


def check_matmuls(rank, size, group):
    for turn, product in enumerate(problems.products(size, DEVICE)):
        time.sleep(0.2 * (turn % size == rank))
        product.check_gather(rank, gather(group, **product.gather_inputs(rank)))
        if turn == 0:
            workspace_of(group, "staging").own[staging.ROUND_AT] = ROUNDS - 3
        product.check_scatter(rank, sw.matmul_reduce_scatter(group=group, **product.scatter_inputs(rank), **KERNELS))


def check_reductions(rank, size, group):
    """They take turns with the matmuls on one workspace, in one shot and in two, while the count of rounds wraps."""
    product = problems.Product(size, DEVICE, torch.int8, 1, 48, 16, True, True)
    for turn, case in enumerate(problems.reductions(size, DEVICE, "triton")):
        time.sleep(0.2 * (turn % size == rank))
        case.check(rank, case.run(rank, group, "triton"))
        if turn == 0:
            skip_to_round(group, ROUNDS - 4)
        if turn % 3 == 1:
            product.check_gather(rank, gather(group, **product.gather_inputs(rank)))
            product.check_scatter(
                rank, sw.matmul_reduce_scatter(group=group, **product.scatter_inputs(rank), **KERNELS)
            )
    check_reduced_gradients(rank, size, group, DEVICE, "triton")


def check_a_tokens_bits_in_any_batch(rank, size, group):
    """Alone it takes one shot, among 9 two, and among 40 its sum is handed over to `torch.distributed`."""
    case = problems.Reduction(size, DEVICE, torch.float16, (40, 1000), torch.float16)
    assert [staging.shots_for(2000 * tokens, size) for tokens in (1, 9)] == [1, 2]
    with mock.patch.object(_peers, "_has_kernels_by_default", return_value=True):
        case.check(rank, whole := case.run(rank, group, None))
    with pytest.raises(ValueError, match="x has 80,000 bytes"):
        case.run(rank, group, "triton")
    for tokens in (slice(11, 12), slice(5, 14)):
        assert all(
            torch.equal(got, x[tokens]) for got, x in zip(case.run(rank, group, "triton", tokens), whole, strict=True)
        )


def check_slow_reader(rank, size, group):
    """In the interpreter one rank can be held between a flag and its reading, while the others start the next round."""
    from spanwise.collectives._staging import _copiers, _rounds

    def slowly(wait):
        return lambda *arguments: (wait(*arguments), time.sleep(0.5 * (rank == 1)))[0]

    products = [problems.Product(size, DEVICE, torch.int8, 2, 16, 16, True, True) for _ in range(2)]
    with (
        mock.patch.object(_copiers, "await_flag", slowly(_copiers.await_flag)),
        mock.patch.object(_rounds, "await_flags", slowly(_rounds.await_flags)),
    ):
        for product in products:
            product.check_gather(rank, gather(group, **product.gather_inputs(rank)))
        for product in products:
            got = sw.matmul_reduce_scatter(group=group, **product.scatter_inputs(rank), **KERNELS)
            product.check_scatter(rank, got)
        for tokens in (1, 1, 9, 9, 1):
            case = problems.Reduction(size, DEVICE, torch.float16, (tokens, 1024), torch.float16)
            case.check(rank, case.run(rank, group, "triton"))


def check_gradients(rank, size, group):
    """Each rank has other hidden units, and not as many."""
    torch.manual_seed(rank)
    shapes = ((3, 2, 8), (8, 5 + rank), (5 + rank, 4), (2, 1, size, 8))
    leaves = [torch.randint(-2, 3, shape).to(DEVICE, torch.float16).requires_grad_() for shape in shapes]

    def step(x, up, down, partial, backend):
        hidden, gathered = sw.all_gather_matmul(x, up, group, return_gathered=True, backend=backend)
        out = sw.matmul_reduce_scatter(hidden, down, group, backend=backend)
        merged, _ = sw.merge_across(partial, partial[..., 0].mT.float(), group, backend=backend)
        return out, gathered, merged

    def run(call, backend):
        results = call(*leaves, backend)
        return *results, *torch.autograd.grad(results, leaves, [torch.ones_like(y) for y in results])

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled, "triton"), run(step, "torch"), atol=0, rtol=0)
    torch.manual_seed(0)
    check_results_that_only_some_ranks_use(rank, size, group, DEVICE, torch.float16, "triton")


def check_graph(rank, size, group):
    """A larger call between the capture and the replays leaves the graph valid."""
    x, w, graph = (
        torch.zeros(size, 64, device=DEVICE).half(),
        torch.eye(64, device=DEVICE).half(),
        torch.cuda.CUDAGraph(),
    )

    def step(x):
        (x,) = sw.exchange(x, group=group, **KERNELS)
        return sw.matmul_reduce_scatter(gather(group, x=x, w=w)[0], w, group, **KERNELS)

    step(x)
    with torch.cuda.graph(graph):
        out = step(x)
    for turn in range(3):
        x.fill_(turn + rank)
        gather(group, x=x.repeat(2000, 1), w=w)
        graph.replay()
        assert torch.equal(out, (size * (turn + torch.arange(size, device=DEVICE)))[:, None].expand(-1, 64).half())


def check_defaults(rank, size, group):
    """Decode across ranks and torch_npu's "aiv" take the kernels unasked."""
    x, w = (torch.randint(-10, 10, shape).to(DEVICE, torch.int8) for shape in ((size, 16, 512), (512, 256)))
    options = {"x2_scale": torch.randn(1, 256).to(DEVICE), "bias": torch.randint(-999, 999, (256,)).int().to(DEVICE)}
    expected = npu_all_gather_base_mm(x[rank], w, group, size, comm_mode="ai_cpu", **options)
    with mock.patch("spanwise._comm.link._GroupLink.start", side_effect=AssertionError):
        check_decode(rank, size, group, DEVICE, HOPPER, 16)
    with mock.patch("spanwise._comm.link._GroupLink.start_gather", side_effect=AssertionError):
        got = npu_all_gather_base_mm(x[rank], w, group, size, comm_mode="aiv", **options)
    assert all(map(torch.equal, got, expected))


def check_uneven_history(rank, size, group):
    pair, x = dist.new_group([0, 1], backend="gloo"), torch.ones(size, 4, device=DEVICE)
    if rank < 2:
        sw.exchange(x[:2], group=pair, **KERNELS)
    with pytest.raises(ValueError, match="call the largest group first"):
        sw.exchange(x, group=dist.new_group(backend="gloo"), **KERNELS)


def check_all(rank, size, folder):
    prepare(folder)
    here = [check_slow_reader]
    if DEVICE == "cuda":
        here = [check_graph, check_defaults][: 1 + (torch.cuda.get_device_capability() == (9, 0))]
    reductions = (check_reductions, check_a_tokens_bits_in_any_batch)
    for check in (check_fifos, check_matmuls, *reductions, check_gradients, *here, check_uneven_history):
        check(rank, size, dist.group.WORLD)
    return rank


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, pytest.param(8, marks=pytest.mark.gpu)])
def test_the_kernels_equal_one_device(size, tmp_path):
    assert sw.testing.run_ranks(check_all, size, size, tmp_path, device=DEVICE, timeout=900) == list(range(size))


def check_many_rounds(rank, size, rounds, folder):
    """Each result is the next input, so no wrong round is forgotten. On a GPU the steps are replays of a graph."""
    prepare(folder)
    group, columns = dist.group.WORLD, torch.arange(2048.0, device=DEVICE)
    states = [columns.repeat(tokens, 1) for tokens in (1, 3)]
    assert [staging.shots_for(x.nbytes, size) for x in states] == [1, 2]

    def step():
        for x in states:
            _, hidden = sw.all_reduce_rms_norm(sw.all_reduce(x + rank, group, **KERNELS), x, columns, group, **KERNELS)
            x.copy_(hidden % 4099)

    # The count wraps at once, when a flag that has never been set looks like one of round 0.
    sw.all_reduce(columns[:1], group, **KERNELS)
    skip_to_round(group, ROUNDS - 1)
    time.sleep(0.5 * (rank == 1))
    step()
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    expected, steps = columns.long().cpu(), rounds // 6
    for turn in range(steps):
        time.sleep(0.02 * (rank == 1 and turn % 20 == 0))
        step()
    for _ in range(1 + steps):
        expected = (size * (size * expected + size * (size - 1) // 2) + expected) % 4099
    return all((x.cpu() == expected).all() for x in states)


@pytest.mark.slow
def test_rounds_on_end_with_a_slow_rank(tmp_path):
    """The interpreter is too slow for thousands."""
    rounds = 2400 if DEVICE == "cuda" else 60
    assert sw.testing.run_ranks(check_many_rounds, 3, 3, rounds, tmp_path, device=DEVICE, timeout=900) == [True] * 3


def calls(group, rows):
    x, w = torch.ones(2 * rows, 16, device=DEVICE).half(), torch.ones(16, 8, device=DEVICE).half()
    return [
        lambda: sw.exchange(x.view(2, -1), group=group, **KERNELS)[0][1 - group.rank()],
        lambda: sw.merge_across(x.view(1, 1, 2, -1), x.new_zeros(1, 2, 1), group, **KERNELS)[0],
        # In int8, where a shard that never came cannot be NaN by itself.
        lambda: gather(group, x=x.repeat(1, 2).char(), w=w.repeat(2, 1).char())[0].view(2, -1)[1 - group.rank()],
        lambda: gather(group, x=x, w=w)[0].view(2, -1)[1 - group.rank()],
        lambda: sw.matmul_reduce_scatter(x, w, group, **KERNELS),
        lambda: sw.all_reduce(x, group, **KERNELS),
        lambda: sw.all_reduce_rms_norm(x, x, x[0], group, quantize=True, **KERNELS)[0][1],
    ]


def check_failures(rank, folder):
    prepare(folder)
    counts = ((1, 600), (1, 600), (900, 1800), (900, 1800), (1, 2), (1, 600), (1, 2))
    for index, rows in enumerate(counts):
        for cause in ("sent other shapes", "sent nothing for 0.05 s"):
            group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=200))
            assert not calls(group, 1)[index]().isnan().any()
            (opened,) = _peers._opened[group].values()
            assert opened.workspace.timeout == 200
            if "nothing" in cause:
                _set_pg_timeout(datetime.timedelta(seconds=0.05), group)
            if rank == 0 or "shapes" in cause:
                # Rank 1 has more lanes or parts. A gather's is two rounds, each of the size of rank 0's.
                call = calls(group, rows[rank])[index]
                assert call().isnan().all()
                with pytest.raises(RuntimeError, match=rf"rank {1 - rank} {cause}.*make a new group"):
                    call()
                # A graph's replays go on without that check.
                with mock.patch.object(_peers, "check_health"):
                    assert call().isnan().all()
                del call
            dist.barrier()
            memory = weakref.ref(opened.workspace.own)
            dist.destroy_process_group(group)
            del group, opened
            gc.collect()
            assert memory() is None
    return rank


@pytest.mark.slow
def test_failures_end_in_nan_and_an_error_and_a_workspace_goes_with_its_group(tmp_path):
    assert sw.testing.run_ranks(check_failures, 2, tmp_path, device=DEVICE, timeout=900) == [0, 1]
