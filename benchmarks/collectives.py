"""The kernels over peer memory, with all the ranks on one GPU. No byte crosses a link: `links.py` measures that."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import spanwise as sw
from benchmarks.cases import GPU, Case, Row, check_close
from benchmarks.local_groups import local_groups
from benchmarks.timing import captured, race
from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._product import Weights
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import Workspace, check_health
from spanwise.testing._streams import StreamRanks, local_workspaces

BACKEND, RANKS, K, N = "triton", 8, 8192, 3584
_ROUNDS_IN_A_GRAPH = 20

Calls = dict[str, Callable[[], Tensor]]


def microseconds_on_streams(
    ranks: StreamRanks, works: dict[str, Callable[[Workspace], Tensor]], rounds: int
) -> dict[str, float]:
    """For a call on every rank at once, in a CUDA graph of many."""

    def repeated(work: Callable[[Workspace], Tensor], workspace: Workspace) -> None:
        for _ in range(_ROUNDS_IN_A_GRAPH):
            work(workspace)

    calls = {name: functools.partial(ranks.run, functools.partial(repeated, work)) for name, work in works.items()}
    times = race({name: captured(call) for name, call in calls.items()}, GPU, rounds, 20)
    for workspace in ranks.workspaces:
        check_health(workspace)
    return {name: 1000 * ms / _ROUNDS_IN_A_GRAPH for name, (ms,) in times.items()}


def _exchange(size: int, rounds: int) -> Row:
    """Each pair trades 16 KiB of partial results, 4 tokens of 16 heads x 128, and their LSEs."""
    outs = torch.randn(size, 4, 1, size * 16, 128, dtype=torch.bfloat16, device=GPU)
    lses = torch.randn(size, 4, size * 16, 1, device=GPU)
    ranks = StreamRanks(size, fifo.row_words(size, fifo.GROUP_CHANNELS))

    def exchange(workspace: Workspace) -> Tensor:
        parts = [x[workspace.rank].view(4, size, -1) for x in (outs, lses)]
        return sw.exchange(*parts, group=group_of(workspace), backend=BACKEND)[0]

    def merge(workspace: Workspace) -> Tensor:
        return sw.merge_across(outs[workspace.rank], lses[workspace.rank], group_of(workspace), backend=BACKEND)[0]

    with local_groups(size, "fifo") as group_of:
        for work in (exchange, merge):
            ranks.rehearse(work)
        assert torch.equal(torch.stack(ranks.run(exchange)), outs.view(size, 4, size, -1).transpose(0, 2))
        check_close(BACKEND, torch.cat(ranks.run(merge), 2), "sw.merge", sw.merge(outs.unbind(), lses.unbind())[0])
        times = microseconds_on_streams(ranks, {"exchange": exchange, "exchange and merge": merge}, rounds)
    return {"ms": {}, "figures": {f"{name}, µs": us for name, us in times.items()}, "backend": BACKEND}


def matmul_inputs(
    dtype: torch.dtype, *rows: int, k: int = K, n: int = N, device: torch.device = GPU
) -> tuple[Tensor, Tensor | None, Weights]:
    """x, its scales, and k-major weights. Only int8 has scales."""
    with device:
        if dtype != torch.int8:
            x, w = (torch.randn(*shape, k, dtype=dtype) for shape in (rows, (n,)))
            return x, None, Weights(w.T, None, None)
        x, w = (torch.randint(-127, 128, (*shape, k), dtype=dtype) for shape in (rows, (n,)))
        return x, torch.rand(*rows, 1) / 99, Weights(w.T, torch.rand(1, n) / 99, None)


def _unfused_product(x: Tensor, x_scale: Tensor | None, weights: Weights) -> Tensor:
    if x_scale is None:
        return x @ weights.w
    # `_int_mm` takes no fewer than 17 rows.
    padded = x if len(x) > 16 else torch.nn.functional.pad(x, (0, 0, 0, 32 - len(x)))
    return (torch._int_mm(padded, weights.w)[: len(x)] * x_scale * weights.scale).bfloat16()


@contextlib.contextmanager
def gather_contenders(shards: Tensor, scales: Tensor | None, weights: Weights) -> Iterator[Calls]:
    """Rank 0's whole call, and its rivals. The other ranks publish once, so it plays that round again and again."""
    workspaces, whole = local_workspaces(len(shards), staging.row_words(), shards.device, 1e-3), shards.flatten(0, 1)

    def call(rank: int) -> Tensor:
        workspaces[rank].own[staging.ROUND_AT].zero_()
        options = {"x_scale": None if scales is None else scales[rank], "w_scale": weights.scale, "backend": BACKEND}
        return sw.all_gather_matmul(shards[rank], weights.w, group_of(workspaces[rank]), **options)

    def unfused() -> Tensor:
        scale = None if scales is None else torch.cat(scales.unbind())
        return _unfused_product(torch.cat(shards.unbind()), scale, weights)

    calls = {"fused": lambda: call(0), "unfused": unfused}
    if scales is None:
        calls["bare matmul"] = lambda: whole @ weights.w
    with local_groups(len(shards), "staging") as group_of:
        for peer in range(1, len(shards)):
            call(peer)
        outs = {name: each() for name, each in calls.items()}
        expected = outs.pop("unfused")
        for name, out in outs.items():
            check_close(name, out, "unfused", expected)
        yield calls
    check_health(workspaces[0])


def _gather_matmul(dtype: torch.dtype, m: int, rounds: int) -> Row:
    with gather_contenders(*matmul_inputs(dtype, RANKS, m)) as calls:
        # The matmuls run at the power limit, and a short turn would inherit the clock of the one before.
        times = race({name: captured(each, 4) for name, each in calls.items()}, GPU, rounds, 150)
    figures = {f"{name}, µs": 1000 * ms / 4 for name, (ms,) in times.items()}
    figures |= {f"{name} / fused": ms / times["fused"][0] for name, (ms,) in times.items() if name != "fused"}
    return {"ms": {}, "figures": figures, "backend": BACKEND}


SUITES: dict[str, dict[str, Case]] = {
    "exchange": {f"{size} ranks": functools.partial(_exchange, size) for size in (2, 4, 8)},
    "gather-matmul": {
        f"{name}, {RANKS} x {m:,} rows": functools.partial(_gather_matmul, dtype, m)
        for name, dtype in (("int8", torch.int8), ("bf16", torch.bfloat16))
        for m in (1024, 384, 128, 48, 16, 1)
    },
}
