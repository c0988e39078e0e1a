"""The all-reduce, with all the ranks on one GPU. No byte crosses a link: `links.py` measures that."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory

import spanwise as sw
from benchmarks.cases import GPU, Case, Row, check_close
from benchmarks.collectives import BACKEND, microseconds_on_streams
from benchmarks.local_groups import local_groups
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import Workspace
from spanwise.testing._streams import StreamRanks

WIDTH = 8192
PYTORCHS = {"PyTorch's one shot": "one_shot_all_reduce", "PyTorch's two shots": "two_shot_all_reduce_"}
_CALLS_IN_A_TURN = 20


def contenders(x: Tensor, residual: Tensor, weight: Tensor) -> dict[str, Callable[..., Tensor]]:
    """Each takes a group and a back end."""

    def fused(group: Any, backend: Any, **options: bool) -> Any:
        return sw.all_reduce_rms_norm(x, residual, weight, group, backend=backend, **options)[0]

    def separate(group: Any, backend: Any) -> Tensor:
        return torch.rms_norm(sw.all_reduce(x, group, backend=backend) + residual, [x.shape[-1]], weight, 1e-6)

    def separate_in_fp8(group: Any, backend: Any) -> Tensor:
        normed = separate(group, backend)
        scales = torch.linalg.vector_norm(normed, torch.inf, -1, keepdim=True, dtype=torch.float32) / 448
        return torch.div(normed, scales, out=torch.empty_like(normed, dtype=torch.float32)).to(torch.float8_e4m3fn)

    return {
        "all_reduce": lambda group, backend: sw.all_reduce(x, group, backend=backend),
        "fused": fused,
        "separate": separate,
        "fused, FP8": lambda group, backend: fused(group, backend, quantize=True)[0],
        "separate, FP8": separate_in_fp8,
    }


def draw(*shape: int) -> Tensor:
    return torch.randn(*shape, WIDTH, dtype=torch.bfloat16, device=GPU)


def _on_streams(size: int, tokens: int, rounds: int) -> Row:
    xs, residuals, weight = draw(size, tokens), draw(size, tokens), draw()
    ranks, calls = (
        StreamRanks(size, staging.row_words(2**24)),
        [contenders(*x, weight) for x in zip(xs, residuals, strict=True)],
    )

    def work(name: str, workspace: Workspace) -> Tensor:
        return calls[workspace.rank][name](group_of(workspace), BACKEND)

    works = {name: functools.partial(work, name) for name in calls[0]}
    with local_groups(size, "staging") as group_of:
        for each in works.values():
            ranks.rehearse(each)
        results = {name: torch.stack([x.bfloat16() for x in ranks.run(each)]) for name, each in works.items()}
        check_close("all_reduce", results["all_reduce"], "sum", xs.float().sum(0).expand_as(xs))
        for name in ("fused", "fused, FP8"):
            check_close(name, results[name], "separate steps", results[name.replace("fused", "separate")])
        times = microseconds_on_streams(ranks, works, rounds)
    figures = {f"{name}, µs": us for name, us in times.items()}
    figures |= {f"speed-up{kind}": times[f"separate{kind}"] / times[f"fused{kind}"] for kind in ("", ", FP8")}
    return {"ms": {}, "figures": figures, "backend": BACKEND}


def pytorchs(x: Tensor, group: dist.ProcessGroup) -> dict[str, Callable[[], Tensor]]:
    """Its all-reduces over symmetric memory. They take their input there, so each begins with a copy."""
    shared = _symmetric_memory.empty(x.shape, dtype=x.dtype, device=x.device)
    _symmetric_memory.rendezvous(shared, group)

    def call(name: str) -> Tensor:
        return getattr(torch.ops.symm_mem, name)(shared.copy_(x), "sum", group.group_name)

    return {label: functools.partial(call, name) for label, name in PYTORCHS.items()}


def _one_process(rank: int, rounds: int) -> dict[str, float]:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.manual_seed(0)
    xs, group, figures = draw(dist.get_world_size(), 1), dist.group.WORLD, {}
    exact = functools.reduce(torch.add, xs.float()).bfloat16()
    calls = {"ours": lambda: sw.all_reduce(xs[rank], group, backend=BACKEND)} | pytorchs(xs[rank], group)
    for name, call in calls.items():
        figures[f"{name}: % not rounded once"] = 100 * (call() != exact).float().mean().item()
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            for _ in range(_CALLS_IN_A_TURN):
                call()
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start) / _CALLS_IN_A_TURN)
        figures[f"{name}: ms"] = statistics.median(times)
    return figures


def _beside_pytorch(size: int, rounds: int) -> Row:
    """PyTorch's need a process for each rank. On one GPU those take turns, so a time counts the waits for a peer."""
    return {"ms": {}, "figures": sw.testing.run_ranks(_one_process, size, rounds, device="cuda")[0], "backend": BACKEND}


SUITES: dict[str, dict[str, Case]] = {
    "all-reduce": {
        f"{size} ranks, {tokens} x {WIDTH:,}": functools.partial(_on_streams, size, tokens)
        for size in (2, 4, 8)
        for tokens in (1, 4, 16, 32, 64, 128)
    },
    "all-reduce-pytorch": {"4 ranks": functools.partial(_beside_pytorch, 4)},
}
