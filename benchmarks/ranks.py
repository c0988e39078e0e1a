"""Context parallelism, measured on one machine: balance, traffic, planning time, and each rank's time on one GPU."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import spanwise as sw
from benchmarks.cases import DIM, GPU, HEADS, Case, Row, backends, check_close, inputs, random_documents, training_step
from benchmarks.timing import Step, race
from spanwise.context_parallel._balance import balance
from spanwise.context_parallel._profile import imbalance, pairs_before
from spanwise.context_parallel._traffic import between_nodes, traffic_under
from spanwise.testing._families import FAMILIES, sample
from spanwise.testing._replay import ReplayLink, replay_links, settle

TOKENS, RANKS, SEEDS = 131_072, 8, 20
SHARD, NODE = 16_384, 8


def _busiest_over_mean(mask: sw.Mask, owners: Tensor) -> float:
    pairs = torch.zeros(RANKS, dtype=torch.int64).index_add_(0, owners.cpu(), pairs_before(mask).diff().cpu())
    return float(pairs.max() / pairs.double().mean())


def _balance(family: str, rounds: int) -> Row:
    masks = [sample(family, TOKENS, heads=HEADS, seed=seed).mask() for seed in range(SEEDS)]
    chunks = torch.arange(TOKENS) // (TOKENS // RANKS // 2)
    layouts: dict[str, Callable[[sw.Mask], Tensor]] = {
        "assign": lambda mask: sw.assign(mask, RANKS),
        "contiguous": lambda mask: chunks // 2,
        "zigzag": lambda mask: torch.minimum(chunks, 2 * RANKS - 1 - chunks),
    }
    worst = {name: max(_busiest_over_mean(mask, owners(mask)) for mask in masks) for name, owners in layouts.items()}
    return {"ms": {}, "figures": worst}


@contextlib.contextmanager
def counting_bytes() -> Iterator[list[int]]:
    """The size of every tensor that this rank hands to `torch.distributed` to send."""
    sizes: list[int] = []
    all_to_all, batch = dist.all_to_all_single, dist.batch_isend_irecv

    def counted_all_to_all(incoming: Tensor, outgoing: Tensor, *args: Any, **kwargs: Any) -> Any:
        sizes.append(outgoing.nbytes)
        return all_to_all(incoming, outgoing, *args, **kwargs)

    def counted_batch(operations: list[dist.P2POp]) -> Any:
        sizes.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return batch(operations)

    with mock.patch.multiple(dist, all_to_all_single=counted_all_to_all, batch_isend_irecv=counted_batch):
        yield sizes


def _forward_traffic(rank: int, documents: int) -> dict[str, list[float]]:
    """This rank's bytes, over what an all-gather has it send. The head dim is 1, since only the ratio counts."""
    shares: dict[str, list[float]] = {"ring": [], "gather": []}
    for seed in range(SEEDS):
        mask = random_documents(TOKENS, documents, torch.device("cpu"), seed)
        for strategy, column in shares.items():
            placement = sw.place(mask, dist.group.WORLD, strategy=strategy)
            q, k, v = torch.randn(3, 1, TOKENS // RANKS, 1, 1)
            with counting_bytes() as sizes:
                sw.attention(q, k, v, mask, placement=placement, backend="torch")
            column.append(sum(sizes) / ((RANKS - 1) * (k.nbytes + v.nbytes)))
    return shares


def _traffic(documents: int, rounds: int) -> Row:
    ranks = sw.testing.run_ranks(_forward_traffic, RANKS, documents, timeout=3600)
    figures = {}
    for strategy in ranks[0]:
        by_seed = [statistics.fmean(column) for column in zip(*(rank[strategy] for rank in ranks), strict=True)]
        figures |= {f"{strategy}, mean": statistics.fmean(by_seed), f"{strategy}, worst seed": max(by_seed)}
    masks = [random_documents(TOKENS, documents, torch.device("cpu"), seed) for seed in range(SEEDS)]
    figures["busiest over mean, worst seed"] = max(_busiest_over_mean(mask, sw.assign(mask, RANKS)) for mask in masks)
    return {"ms": {}, "figures": figures}


def _nodes(world_size: int, seed: int, rounds: int) -> Row:
    """Thousands of keys between nodes of 8, and the same for a placement that is not told of them."""
    mask = random_documents(SHARD * world_size, 3 * world_size // 2, torch.device("cpu"), seed)
    figures = {}
    for label, node_size in ((", without nodes", 1), ("", NODE)):
        layout, (pairs,) = balance([mask], world_size, node_size)
        traffic = traffic_under(mask, layout)
        needed, moved = (between_nodes(x, NODE) / 1000 for x in (traffic.counts, traffic.moved()))
        figures[f"needed, mean{label}"] = needed.sum() / world_size
        figures[f"busiest rank's{label}"] = max(moved.sum(0).max(), moved.sum(1).max())
    return {"ms": {}, "figures": figures | {"busiest over mean work": imbalance(pairs)}}


def named_mask(name: str, length: int, device: torch.device, seed: int = 0) -> sw.Mask:
    """`name` is a family, or "N documents"."""
    if name in FAMILIES:
        return sample(name, length, heads=HEADS, seed=seed, device=device).mask()
    return random_documents(length, int(name.split()[0]), device, seed)


def _placing(name: str, length: int, world_size: int, device: torch.device, rounds: int) -> Row:
    """The whole of `sw.place`, for a mask that is new each time. The exchange of digests is local."""
    figures = {}
    for strategy in ("ring", "gather"):
        times = []
        for seed in range(2 * rounds + 2):
            mask = named_mask(name, length, device, seed)
            link = replay_links(world_size, device, NODE)[seed * 5 % world_size]
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            sw.place(mask, link, strategy=strategy)
            torch.get_device_module(device).synchronize()
            times.append(1000 * (time.perf_counter() - start))
        figures[f"{strategy}, ms"] = statistics.median(times[1:])
    return {"ms": {}, "figures": figures}


def rank_step(mask: sw.Mask, link: ReplayLink, strategy: str, shards: Callable[[sw.Placement], list[Tensor]]) -> Step:
    """One rank's public call and its backward."""
    placement = sw.place(mask, link, strategy=strategy)
    attend = functools.partial(sw.attention, mask=mask, placement=placement, backend=backends()[0])
    step = training_step(attend, [x.detach().requires_grad_() for x in shards(placement)])
    return lambda mark: link.rewind() or step(mark)


def _replay_of(strategy: str, mask: sw.Mask, tensors: list[Tensor], whole: Step, rounds: int) -> dict[str, float]:
    links, owners = replay_links(RANKS, GPU), sw.assign(mask, RANKS)
    steps = [rank_step(mask, link, strategy, lambda placement: [*map(placement.shard, tensors)]) for link in links]
    expected = whole(lambda: None)
    for rank, results in enumerate(settle(links, lambda rank: steps[rank](lambda: None), strategy)):
        for got, wanted in zip(results, expected, strict=True):
            check_close(f"rank {rank} of {strategy}", got, "one device", wanted[:, owners == rank])
    del expected, results, got, wanted

    def timed(rank: int, stream: torch.cuda.Stream | None) -> Step:
        def step(mark: Callable[[], None]) -> None:
            links[rank].is_recording, links[rank].stream = False, stream
            steps[rank](mark)

        return step

    ways = {strategy: None} if strategy == "heads" else {strategy: torch.cuda.Stream(), f"{strategy}, in line": None}
    contenders = {f"{way} {rank}": timed(rank, stream) for way, stream in ways.items() for rank in range(RANKS)}
    times = {name: sum(phases) for name, phases in race({"whole": whole} | contenders, GPU, rounds, 25).items()}
    share = times["whole"] / RANKS
    return {"one device / 8, ms": share} | {way: max(times[f"{way} {r}"] for r in range(RANKS)) / share for way in ways}


def _replay(name: str, seed: int, strategies: tuple[str, ...], rounds: int) -> Row:
    mask, tensors = named_mask(name, TOKENS, GPU, seed), inputs((1, TOKENS, HEADS, DIM), GPU)
    whole = training_step(functools.partial(sw.attention, mask=mask, backend=backends()[0]), tensors)
    figures = {}
    for strategy in strategies:
        figures |= _replay_of(strategy, mask, tensors, whole, rounds)
    return {"ms": {}, "backend": backends()[0], "figures": figures}


def _placings(device: torch.device) -> dict[str, Case]:
    sizes = {"128K on 8": (TOKENS, RANKS), "1M on 64": (2**20, 64), "8M on 512": (2**23, 512)}
    cases = [(name, "128K on 8") for name in ("12 documents", "64 documents", "causal", "random_eviction")]
    cases += [(name, "1M on 64") for name in ("96 documents", "causal")]
    cases += [(name, "8M on 512") for name in ("768 documents", "causal")]
    return {f"{name}, {size}": functools.partial(_placing, name, *sizes[size], device) for name, size in cases}


SUITES: dict[str, dict[str, Case]] = {
    "balance": {name: functools.partial(_balance, name) for name in FAMILIES},
    "traffic": {f"{count} documents": functools.partial(_traffic, count) for count in (12, 64)},
    "nodes": {f"{size} ranks, seed {n}": functools.partial(_nodes, size, n) for size in (64, 512) for n in range(5)},
    "placing": _placings(GPU),
    "placing-cpu": _placings(torch.device("cpu")),
    "replay": {
        **{
            f"12 documents, seed {seed}": functools.partial(
                _replay, "12 documents", seed, ("ring", "gather", "heads")[: 2 if seed else 3]
            )
            for seed in range(5)
        },
        "causal": functools.partial(_replay, "causal", 0, ("ring", "gather", "heads")),
    },
}
