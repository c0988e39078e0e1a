"""Small calls that between them need every kernel that a model's calls will. Their results are never computed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import spanwise as sw
from spanwise.attention._options import VARIANTS
from spanwise.cli import _cache_workloads as caches
from spanwise.cli import _collective_workloads as collectives
from spanwise.cli import _indexer_workloads as indexer
from spanwise.cli import _sparse_workloads as sparse
from spanwise.platform._choice import Needs, choose
from spanwise.testing._replay import replay_links

PARTS = ("attention", "paged", "mla", "sparse", "indexer", "exchange", "collectives", "hadamard")
OPTIONS = ("sinks", "alibi", *VARIANTS, "draft-mask", "fp8", "ragged", "ranks")
_HOST = torch.device("cpu")


class Workload(NamedTuple):
    label: str
    run: Callable[[], None]


def workloads(
    parts: Sequence[str],
    dtypes: Sequence[torch.dtype],
    dims: Sequence[tuple[int, int]],
    options: Sequence[str],
    widths: Sequence[int] = (),
    groups: Sequence[int] = (),
    blocks: Sequence[int] = (),
    index_heads: Sequence[int] = (),
) -> Iterator[Workload]:
    if {"attention", "sparse", "indexer"} & set(parts):
        yield Workload("masks", _plan_masks)
    if "attention" in parts:
        for dtype, dim, chosen in itertools.product(dtypes, dims, _subsets(options, "draft-mask", "fp8", "ragged")):
            label = _label("attention", dtype, "head dim {}/{}".format(*dim), *chosen)
            yield Workload(label, partial(_attend, dtype, *dim, chosen))
    if "paged" in parts:
        subsets = _subsets(options, "dropout", "deterministic", "ragged")
        for dtype, dim, chosen in itertools.product(dtypes, dims, subsets):
            label = _label("paged", dtype, "head dim {}/{}".format(*dim), *chosen)
            yield Workload(label, partial(caches.serve, dtype, *dim, chosen))
    if "mla" in parts:
        subsets = _subsets(options, "alibi", *VARIANTS)
        for dtype, cache, heads, chosen in itertools.product(dtypes, caches.MLA_CACHES, (16, 128), subsets):
            yield Workload(
                _label("mla", dtype, cache, f"{heads} heads", *chosen),
                partial(caches.decode, dtype, cache, heads, chosen),
            )
    if "sparse" in parts:
        subsets = _subsets([option for option in options if option in ("sinks", "deterministic", "ranks")])
        latents = itertools.product(sparse.LATENTS, sparse.LATENT_HEADS, [None])
        layers = [*latents, *itertools.product(dims, groups, blocks)]
        for dtype, (dim, group, block), chosen in itertools.product(dtypes, layers, subsets):
            kind = "latent" if block is None else f"blocks of {block}"
            label = _label("sparse", dtype, "head dim {}/{}".format(*dim), f"groups of {group}", kind, *chosen)
            yield Workload(label, partial(sparse.train, dtype, dim, group, block, chosen))
    if "indexer" in parts:
        yield from _indexer_workloads(dtypes, dims, options, groups, index_heads)
    if "exchange" in parts:
        yield Workload("exchange", collectives.exchange_in_a_workspace)
    if "collectives" in parts:
        for dtype, sinks in itertools.product(dtypes, _subsets([option for option in options if option == "sinks"])):
            yield Workload(_label("mla across ranks", dtype, *sinks), partial(collectives.decode, dtype, bool(sinks)))
            for _, v_dim in dims:
                label = _label("merge_across", dtype, v_dim, *sinks)
                yield Workload(label, partial(collectives.merge, dtype, v_dim, bool(sinks)))
        for dtype, size in itertools.product(dtypes, (1, *collectives.SIZES)):
            yield Workload(_label("all_reduce", dtype, f"{size} rank(s)"), partial(collectives.all_reduce, dtype, size))
        for dtype in (*(each for each in dtypes if each.itemsize == 2), torch.int8, torch.float8_e4m3fn):
            yield Workload(_label("matmuls", dtype), partial(collectives.matmuls, dtype))
    if "hadamard" in parts:
        for dtype, width in itertools.product(dtypes, widths):
            yield Workload(_label("hadamard", dtype, width), partial(_rotate, dtype, width))


def _indexer_workloads(
    dtypes: Sequence[torch.dtype],
    dims: Sequence[tuple[int, int]],
    options: Sequence[str],
    groups: Sequence[int],
    index_heads: Sequence[int],
) -> Iterator[Workload]:
    subsets = _subsets([option for option in options if option == "ranks"])
    for dtype, heads, chosen in itertools.product((*dtypes, torch.float8_e4m3fn), index_heads, subsets):
        yield Workload(
            _label("indexer", dtype, f"{heads} heads", *chosen), partial(indexer.select, dtype, heads, chosen)
        )
    subsets = _subsets([option for option in options if option in ("deterministic", "ranks")])
    latents = itertools.product(sparse.LATENTS, indexer.LATENT_HEADS, [1])
    layers = [*latents, *itertools.product(dims, groups, [2])]
    for dtype, heads, ((dim, _), group, kv_heads), chosen in itertools.product(dtypes, index_heads, layers, subsets):
        label = _label("indexer_loss", dtype, f"{heads} heads", f"head dim {dim}", f"groups of {group}", *chosen)
        yield Workload(label, partial(indexer.train, dtype, heads, dim, group, kv_heads, chosen))


def _subsets(options: Sequence[str], *others: str) -> list[tuple[str, ...]]:
    own = [option for option in options if option not in others]
    return [subset for size in range(len(own) + 1) for subset in itertools.combinations(own, size)]


def _label(*words: object) -> str:
    return ", ".join(str(word).removeprefix("torch.") for word in words)


def _plan_masks() -> None:
    from spanwise.masks._plan_kernels import fill_with_kernels

    plan = sw.masks.causal(256)._plan
    fill_with_kernels(plan, None, None, 0)
    fill_with_kernels(plan, plan.spans, plan.kept, 0)


def _attend(dtype: torch.dtype, dim: int, v_dim: int, chosen: tuple[str, ...]) -> None:
    options: dict[str, Any] = {name: value for name, value in VARIANTS.items() if name in chosen}
    # Naming the back end makes a failure to build an error, not a warning.
    options["backend"] = choose(Needs("attention", _HOST, dtype, dim, v_dim, tuple(options)))
    mask, heads = sw.masks.causal(1024), 16
    options["alibi_slopes"] = torch.zeros(heads) if "alibi" in chosen else None
    placements: list[sw.Placement | None] = [None]
    if "ranks" in chosen:
        links, strategies = replay_links(4, _HOST), ("ring", "gather", "heads")
        placements = [sw.place(mask, link, strategy=name) for link in links for name in strategies]  # type: ignore[arg-type]
    # `return_lse` moves the sinks to a merge, and a loss on the LSE takes another kernel.
    for placement, kv_heads, has_lse in itertools.product(placements, (heads, 2), (False, True)):
        tokens = len(placement.positions) if placement else mask.shape[2]
        shapes = ((heads, dim), (kv_heads, dim), (kv_heads, v_dim))
        q, k, v = (torch.zeros(1, tokens, *shape, dtype=dtype, requires_grad=True) for shape in shapes)
        sinks = torch.zeros(heads) if "sinks" in chosen else None
        result = sw.attention(q, k, v, mask, sinks=sinks, placement=placement, return_lse=has_lse, **options)  # type: ignore[call-overload]
        for outputs in (result[:1], result) if has_lse else ([result],):
            torch.autograd.backward(outputs, [torch.zeros_like(x) for x in outputs], retain_graph=True)


def _rotate(dtype: torch.dtype, width: int) -> None:
    x = torch.zeros(2, width, dtype=dtype)
    # The inverse has the backward's matrix, whose signs can be constants of the kernel.
    for inverse in (False, True):
        sw.hadamard(x, inverse=inverse, backend="triton")
    for power_of_two in (False, True) if width % 128 == 0 else ():
        sw.hadamard_quantize(x, power_of_two=power_of_two, backend="triton")
