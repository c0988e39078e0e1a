"""The kernels with the ranks as streams of one GPU. Unlike processes there, those run at the same time."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.local_groups import local_groups
from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._product import Weights
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import check_health
from spanwise.platform._choice import target_for
from spanwise.testing._streams import StreamRanks, local_workspaces
from tests.collectives import problems

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("size", [2, 3, 8])]


def check_rounds(ranks, work, check, rounds=50):
    """Under a graph, with one rank after another as the slow one. Only the kernels keep the ranks in step."""

    def each_round(workspace):
        results = []
        for turn in range(4):
            torch.cuda._sleep(10**5 * (turn % workspace.size == workspace.rank) + 1)
            results.append(work(target_for("triton", workspace.own.device), workspace, turn))
        return results

    ranks.rehearse(each_round)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        everyone = ranks.run(each_round)
    for _ in range(rounds):
        graph.replay()
        for rank, results in enumerate(everyone):
            for turn, result in enumerate(results):
                check(rank, turn, result)
                # Or a tile that reads too early would find the last replay's shard.
                for x in [result] if torch.is_tensor(result) else result:
                    x.view(torch.uint8).fill_(0x55)
            check_health(ranks.workspaces[rank])


def test_exchanges_and_merges_share_their_lanes(size):
    from spanwise.collectives._fifo import _merge, _triton

    # Two rounds in a row differ, and so do two that use one slot.
    cases = [problems.Exchange(size, "cuda", 100), *problems.merges(size, "cuda")]

    def work(target, workspace, turn):
        inputs = cases[turn].inputs(workspace.rank)
        return _merge.launch(target, workspace, *inputs) if turn else _triton.launch(target, workspace, inputs)

    check_rounds(StreamRanks(size, fifo.row_words(size)), work, lambda rank, turn, got: cases[turn].check(rank, got))


@pytest.mark.parametrize(
    ("dtype", "m", "is_scaled"),
    [(torch.int8, 1, True), (torch.bfloat16, 16, True), (torch.float8_e4m3fn, 5, True), (torch.float16, 3, False)],
    ids=str,
)
def test_gathers_and_scatters_share_their_slots(size, dtype, m, is_scaled):
    from spanwise.collectives._staging import _gather, _scatter

    # Two ranks leave room for the large tiles, and for shards of many parts.
    m, k, n = (40 * m, 1024, 1024) if size == 2 else (m, 512, 64)
    cases = [problems.Product(size, "cuda", dtype, m, k, n, True, is_scaled) for _ in range(4)]

    def work(target, workspace, turn):
        given = (cases[turn].gather_inputs if turn < 3 else cases[turn].scatter_inputs)(workspace.rank)
        weights = Weights(given["w"], given["w_scale"], given["bias"])
        launch = _gather.launch if turn < 3 else _scatter.launch
        return launch(
            replace(target, sm_count=24) if size == 2 else target,
            workspace,
            given["x"],
            given["x_scale"],
            weights,
            given["out_dtype"],
        )

    def check(rank, turn, got):
        (cases[turn].check_gather if turn < 3 else cases[turn].check_scatter)(rank, got)

    check_rounds(StreamRanks(size, staging.row_words(2**23)), work, check)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_waves_of_tiles_wait_for_their_shards(size, dtype):
    """These ranks do not fit the GPU at once. So the others publish and give up, and then the last one runs."""
    from spanwise.collectives._staging import _gather

    for _ in range(3):
        case = problems.Product(size, "cuda", dtype, 1000, 2048, 2304, True, dtype == torch.int8)
        for workspace in local_workspaces(size, staging.row_words(2**23), torch.device("cuda"), 1e-3):
            given = case.gather_inputs(workspace.rank)
            weights, target = Weights(given["w"], given["w_scale"], given["bias"]), target_for("triton", case.x.device)
            got = _gather.launch(target, workspace, given["x"], given["x_scale"], weights, given["out_dtype"])
        case.check_gather(size - 1, got)
        check_health(workspace)


@pytest.mark.parametrize("width", [8192, 2880])
def test_thousands_of_all_reduces(size, width, monkeypatch):
    """One shot and two take turns. Every replay has the first one's bits, which are right."""
    from spanwise.collectives._staging import _reduce

    # On a GPU that other processes share, a late stream may never start while spinning CTAs are on every SM.
    room = torch.cuda.get_device_properties().multi_processor_count // size
    monkeypatch.setattr(_reduce._protocol, "MOST_PARTS", min(staging.MOST_PARTS, room))
    cases = [
        problems.Reduction(size, "cuda", torch.bfloat16, (tokens, width), *norm)
        for tokens, *norm in ((1,), (301, torch.bfloat16), (3, torch.bfloat16, True), (280,), (2, torch.bfloat16))
    ]
    ranks = StreamRanks(size, staging.row_words(2**23))

    def each_round(workspace):
        results = []
        for turn, case in enumerate(cases):
            torch.cuda._sleep(10**5 * (turn % size == workspace.rank) + 1)
            results.append(case.run(workspace.rank, group_of(workspace), "triton"))
        return results

    with local_groups(size, "staging") as group_of:
        # A rehearsal's waits fail, after which the next public call would raise.
        with mock.patch("spanwise.collectives._peers.check_health"):
            ranks.rehearse(each_round)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            everyone = ranks.run(each_round)
    graph.replay()
    for rank, results in enumerate(everyone):
        for case, got in zip(cases, results, strict=True):
            case.check(rank, got)
    outputs = [x.view(-1).view(torch.uint8) for results in everyone for got in results for x in got]
    first, is_wrong = torch.cat(outputs), torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(400):
        torch._foreach_zero_(outputs)
        graph.replay()
        is_wrong |= (torch.cat(outputs) != first).any()
    torch.cuda.synchronize()
    for workspace in ranks.workspaces:
        check_health(workspace)
    assert not is_wrong


@pytest.mark.parametrize("tokens", [1, 200])
def test_an_all_reduce_gives_up_on_a_missing_peer(size, tokens):
    case = problems.Reduction(size, "cuda", torch.bfloat16, (tokens, 8192), torch.bfloat16)
    ranks = StreamRanks(size, staging.row_words(2**23), timeout=0.05)

    def work(workspace):
        return None if workspace.rank == 1 else case.run(workspace.rank, group_of(workspace), "triton")

    with local_groups(size, "staging") as group_of:
        ranks.rehearse(work)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            everyone = ranks.run(work)
        for _ in range(2):
            graph.replay()
            assert all(x.isnan().all() for results in everyone if results for x in results)
        with pytest.raises(RuntimeError, match=r"rank 1 sent nothing for 0\.05 s"):
            work(ranks.workspaces[0])
