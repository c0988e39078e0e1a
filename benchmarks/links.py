"""The collectives between real GPUs: `torchrun --nproc-per-node 8 -m benchmarks.links`.

It times the kernels over peer memory beside the path over `torch.distributed`, in CUDA graphs, once the two agree.
The all-reduce is also timed beside PyTorch's own.
"""

import argparse
import functools
import os
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import spanwise as sw
from benchmarks import all_reduce
from benchmarks.cases import GPU, check_close
from benchmarks.collectives import K, N, matmul_inputs
from benchmarks.timing import Step, captured

BACKENDS = ("triton", "torch")
_CALLS_IN_A_GRAPH, _REPLAYS = 8, 10
_REDUCED_TOKENS = (1, 16, 128, 1024)


def _cases(group: dist.ProcessGroup) -> Iterator[tuple[str, Callable[..., Tensor]]]:
    size = group.size()
    for tokens in (4, 64, 1024):
        out = torch.randn(tokens, 1, size * 16, 128, dtype=torch.bfloat16, device=GPU)
        lse, message = torch.randn(tokens, size * 16, 1, device=GPU), out.view(tokens, size, -1)
        yield f"exchange, {4 * tokens:,} KiB a pair", _first(functools.partial(sw.exchange, message, group=group))
        yield f"merge_across, {4 * tokens:,} KiB a pair", _first(functools.partial(sw.merge_across, out, lse, group))
    for tokens in _REDUCED_TOKENS:
        calls = all_reduce.contenders(all_reduce.draw(tokens), all_reduce.draw(tokens), all_reduce.draw())
        for name, label in (("all_reduce", "all_reduce"), ("fused", "all_reduce_rms_norm")):
            yield f"{label}, {tokens:,} x {all_reduce.WIDTH:,}", functools.partial(calls[name], group)
    for name, dtype in (("int8", torch.int8), ("bf16", torch.bfloat16)):
        for m in (1, 48, 1024):
            for call, rows in ((sw.all_gather_matmul, m), (sw.matmul_reduce_scatter, size * m)):
                x, x_scale, weights = matmul_inputs(dtype, rows)
                label = f"{call.__name__}, {name}, {size} x {m:,} rows, k {K:,}, n {N:,}"
                yield label, functools.partial(call, x, weights.w, group, x_scale=x_scale, w_scale=weights.scale)


def _first(call: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Tensor]:
    return lambda backend: call(backend=backend)[0]


def _microseconds(step: Step) -> float:
    """Of the slowest rank. The count of replays is fixed, as every rank must make the same calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # One replay brings the ranks into step.
    step(start.record)
    start.record()
    for _ in range(_REPLAYS):
        step(end.record)
    end.record()
    end.synchronize()
    time = torch.tensor(1000 * start.elapsed_time(end) / _REPLAYS / _CALLS_IN_A_GRAPH, device=GPU)
    dist.all_reduce(time, dist.ReduceOp.MAX)
    return time.item()


def _line(label: str, calls: list[Callable[[], object]], rounds: int) -> str:
    steps = [captured(call, _CALLS_IN_A_GRAPH) for call in calls]
    times = [[_microseconds(step) for step in steps] for _ in range(rounds)]
    return f"| {label} | {' | '.join(f'{statistics.median(each):,.1f}' for each in zip(*times, strict=True))} |"


def measure(rank: int, rounds: int) -> None:
    """Rank 0 prints a Markdown table."""
    say = functools.partial(print, flush=True) if rank == 0 else lambda line: None
    torch.manual_seed(rank)
    say(f"{dist.get_world_size()} ranks on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}\n")
    say("| Case | triton, µs | torch, µs |\n|---|---|---|")
    for label, call in _cases(dist.group.WORLD):
        check_close("triton", call(backend="triton"), "torch", call(backend="torch"))
        say(_line(label, [functools.partial(call, backend=backend) for backend in BACKENDS], rounds))
    names = ["NCCL's all-reduce", *all_reduce.PYTORCHS]
    say(f"\n| Tokens | {', µs | '.join(names)}, µs |\n|{'---|' * (1 + len(names))}")
    for tokens in _REDUCED_TOKENS:
        x = all_reduce.draw(tokens)
        calls = [lambda x=x: dist.all_reduce(x.clone()), *all_reduce.pytorchs(x, dist.group.WORLD).values()]
        for call in calls:
            call()
        say(_line(f"{tokens:,}", calls, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node 8 -m benchmarks.links", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if rounds < 1 or not 2 <= int(os.environ.get("WORLD_SIZE", 0)) <= torch.cuda.device_count():
        parser.error("it needs at least 1 round, and torchrun with two or more ranks on one host, each with a GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
    measure(dist.get_rank(), rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
