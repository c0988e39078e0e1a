"""The registered ops `spanwise::select_keys`, `select_slots` and `indexer_append`."""

from typing import Any

import torch
from torch import Tensor

from spanwise._kernels.page_checks import check_reach
from spanwise._kernels.torch_fp8 import E4M3
from spanwise._runtime.ops import Op
from spanwise._selections.selection import plan_of
from spanwise.indexer._backends import run, search_needs
from spanwise.indexer._checks import check_pages_are_whole, product_dtype
from spanwise.indexer._problem import KeySearch, SelectOptions, SlotSearch
from spanwise.platform._choice import Needs, choose


def fake_selection(q: Tensor, options: SelectOptions, **others: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], options.topk, dtype=torch.int32)


def check_served(q: Tensor, k: Tensor, options: SelectOptions) -> Needs:
    needs = search_needs(q, product_dtype(q, k))
    choose(needs, options.backend)
    return needs


def run_search(search: KeySearch, options: SelectOptions) -> Tensor:
    needs, out = check_served(search.q, search.k, options), fake_selection(search.q, options)
    if not (out.numel() and search.k.numel()):
        return out.fill_(-1)
    run(needs, options.backend, lambda backend, _: backend.select_keys(search, out))
    return out


def _select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    plan: Tensor | None,
    span_count: int,
    options: SelectOptions,
) -> Tensor:
    return run_search(KeySearch(q, k, weights, k_scale, plan_of(plan, q, k, span_count), None), options)


def _select_slots(
    q: Tensor, cache: Tensor, weights: Tensor, block_table: Tensor, lengths: Tensor, options: SelectOptions
) -> Tensor:
    check_pages_are_whole(cache)
    check_reach("block_table", block_table, cache.shape[1])
    needs, out = search_needs(q, q.dtype), fake_selection(q, options)
    choose(needs, options.backend)
    if not (out.numel() and cache.numel() and block_table.numel()):
        return out.fill_(-1)
    search = SlotSearch(q, cache, weights, block_table, lengths)
    run(needs, options.backend, lambda backend, _: backend.select_slots(search, out))
    return out


select_keys_op = Op("select_keys", _select_keys, fake_selection)
select_slots_op = Op("select_slots", _select_slots, fake_selection)
select_keys_op.map_sample_by_sample()


def append(
    cache: Tensor, k: Tensor, k_scale: Tensor | None, block_table: Tensor, positions: Tensor, backend: str | None
) -> None:
    check_pages_are_whole(cache)
    check_reach("block_table", block_table, cache.shape[1])
    # An append has no product, so only the interpreter and float64 limit its dtype.
    dtype = E4M3 if k.dtype == torch.float32 else k.dtype
    needs = Needs("indexer", k.device, dtype, int(k.shape[2]))
    choose(needs, backend)
    if k.numel() and cache.numel() and block_table.numel():
        run(needs, backend, lambda chosen, _: chosen.append(cache, k, k_scale, block_table, positions))


append_op = torch.library.custom_op("spanwise::indexer_append", append, mutates_args=["cache"])
