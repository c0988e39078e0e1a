"""`flash_attn_with_kvcache`, as `sw.paged_append` and `sw.paged_attention`. Every check comes before the append."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._core.checks import check_dtype, check_layout, check_slopes, count, is_readable, refuse
from spanwise._core.dtypes import autocast_for_cache
from spanwise._kernels.cache_calls import given
from spanwise._kernels.page_checks import INTEGERS, check_reach, check_rows, check_tensors
from spanwise.compat._flash_fp8 import NO_DESCALES, Descales, widened
from spanwise.compat._flash_options import Options
from spanwise.compat._flash_pages import Cache, split_at_chunks, visibility
from spanwise.compat._flash_rotary import Rotary
from spanwise.compat._flash_tokens import Tokens, as_batch, check_counts, check_heads, tokens_of
from spanwise.paged._api import paged_append, paged_attention


class Names(NamedTuple):
    """What a caller calls the arguments whose names vary."""

    table: str
    k_cache: str = "k_cache"
    v_cache: str = "v_cache"
    lengths: str = "cache_seqlens"


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor | None,
    cache_seqlens: int | Tensor | None,
    options: Options,
    names: Names,
    *,
    k: Any = None,
    v: Any = None,
    rotary: Rotary | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    descales: Descales = NO_DESCALES,
) -> tuple[Tensor, Tensor]:
    """(out, lse), with -inf for a row that sees no key."""
    caches = {names.k_cache: k_cache, names.v_cache: v_cache}
    check_tensors(q=q, **caches, **given(k=k, v=v, **{names.table: table}))
    q = autocast_for_cache(q, k_cache)
    k, v = (x if x is None else autocast_for_cache(x, k_cache) for x in (k, v))
    queries = tokens_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    for name, x in caches.items():
        check_layout(name, x, (q.dtype,), batch_or_pages=None, tokens=None, kv_heads=None, dim=None)
    check_heads(q, **caches)
    check_rows(q)
    cache = Cache(k_cache, v_cache, _own_pages(q, k_cache, table, cache_batch_idx, queries.batch, names))
    new = _new_tokens(cache, k, v, cu_seqlens_k_new, cache_seqlens)
    cached = _cached_lengths(q, cache, cache_seqlens, new, names)
    ends = cached if new is None else cached + new.counts()
    if cache_leftpad is not None:
        check_counts("cache_leftpad", cache_leftpad, q, queries.batch, cached, "it must be from 0 to cache_seqlens")
    if table is not None and is_readable(table):
        is_used = _pages_in_use(cache, queries, cached, ends, cache_leftpad, options)
        _check_pages(names.table, table, cache_batch_idx, is_used, len(k_cache))
    if options.slopes is not None:
        check_slopes(options.slopes, q, queries.batch, q.shape[-2])
    longest = _longest(queries, max_seqlen_q if options.right or options.chunk else None)
    descales = descales.checked(q, queries.batch, k_cache.shape[2])

    q = widened(q)
    if new is not None:
        k, v = widened(k), widened(v)
    if rotary is not None and (rotary.cos is not None or rotary.sin is not None):
        if new is None:
            raise ValueError("rotary_cos and rotary_sin need k and v, the new tokens; without those, rotate q yourself")
        rotary.check(q, queries.batch)
        q, k = rotary.rotate(q, queries, cached, options.hides_keys), rotary.rotate(k, new, cached)
    q = descales.fold_into(q, queries)

    read, lengths = cache, ends if cache_leftpad is None else ends - cache_leftpad
    if options.chunk is not None:
        starts, lengths, cu_seqlens_q = split_at_chunks(lengths, queries, longest, options.chunk)
        starts = starts if cache_leftpad is None else starts + cache_leftpad[:, None]
        read, q = cache.starting_at(starts, options.chunk, "attention_chunk"), q.flatten(0, -3)
    elif cache_leftpad is not None:
        read = cache.starting_at(cache_leftpad[:, None], cache.capacity, "cache_leftpad")

    if new is not None:
        request, index = new.locate()
        position = cached[request] + index
        if new.cu_seqlens is not None:
            position = torch.where(position < ends[request], position, -1)
        paged_append(k_cache, v_cache, k, v, cache.slots(request, position))
    out, lse = paged_attention(
        q,
        *read,
        lengths,
        cu_seqlens_q=cu_seqlens_q,
        scale=options.scale,
        softcap=options.softcap,
        alibi_slopes=options.slopes,
        out_dtype=descales.out_dtype,
        **visibility(options, longest, q.device),
    )
    if options.chunk is not None:
        out, lse = as_batch(out, lse, queries)
    return descales.apply_to(out, queries), lse


def _own_pages(q: Tensor, k_cache: Tensor, table: Any, cache_batch_idx: Any, batch: int, names: Names) -> Tensor:
    """Each request's row of the page table."""
    name = names.k_cache if table is None else names.table
    if table is None:
        table = torch.arange(k_cache.shape[0], dtype=torch.int32, device=q.device)[:, None]
    check_layout(name, table, INTEGERS, batch=None, pages=None)
    rows, needed = table.shape[0], batch if cache_batch_idx is None else min(batch, 1)
    if rows < needed:
        raise ValueError(f"{name} has batch size {rows}, and q has {batch} requests")
    if table.shape[1] * k_cache.shape[1] == 0:
        raise ValueError(f"{name} has room for no token, and needs room for at least one in each request")
    check_reach(name, table, k_cache.shape[1])
    if cache_batch_idx is None:
        return table[:batch]
    check_counts("cache_batch_idx", cache_batch_idx, q, batch, rows - 1, f"it must be one of {name}'s {rows} entries")
    # An index on a device is not checked, and a wrong one must not write into another request's entry.
    inside = cache_batch_idx.clamp(0, rows - 1)
    return torch.where((inside == cache_batch_idx)[:, None], table[inside], -1)


def _new_tokens(cache: Cache, k: Any, v: Any, cu_seqlens_k_new: Tensor | None, cache_seqlens: Any) -> Tokens | None:
    if k is None and v is None and cu_seqlens_k_new is None:
        return None
    if k is None or v is None or cache_seqlens is None:
        raise ValueError("to append tokens, give k, v and cache_seqlens, which says where they go")
    new = tokens_of("k", k, "cu_seqlens_k_new", cu_seqlens_k_new, cache.table.shape[0])
    for name, x, stored in (("k", k, cache.k), ("v", v, cache.v)):
        check_dtype(name, x, (stored.dtype,))
        if x.shape != (shape := (*k.shape[:-2], *stored.shape[2:])):
            raise ValueError(f"{name} has shape {list(x.shape)}, and must be {list(shape)}, to fit {name}_cache")
    return new


def _cached_lengths(q: Tensor, cache: Cache, cache_seqlens: Any, new: Tokens | None, names: Names) -> Tensor:
    """Where each request's tokens end, before the append. Left padding counts."""
    batch, room = cache.table.shape[0], cache.capacity
    rule = f"it must be at least 0 and, with any new tokens, at most the {room} that a request has room for"
    if cache_seqlens is None or isinstance(cache_seqlens, (int, numbers.Integral, torch.SymInt)):
        length = room if cache_seqlens is None else count(names.lengths, cache_seqlens)
        if length + (new.length if new is not None and new.cu_seqlens is None else 0) > room:
            raise ValueError(f"{names.lengths} is {length}, but {rule}")
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    check_counts(names.lengths, cache_seqlens, q, batch, room if new is None else room - new.counts(), rule)
    return cache_seqlens


def _longest(queries: Tokens, max_seqlen_q: int | None) -> int:
    """A bound on a request's queries that the host knows."""
    if queries.cu_seqlens is None or max_seqlen_q is None:
        return queries.length
    longest = count("max_seqlen_q", max_seqlen_q)
    if is_readable(queries.cu_seqlens) and (most := int(queries.counts().max())) > longest:
        raise ValueError(f"max_seqlen_q is {longest}, but cu_seqlens_q has a request of {most} queries")
    return min(longest, queries.length)


def _pages_in_use(
    cache: Cache, queries: Tokens, cached: Tensor, ends: Tensor, leftpad: Tensor | None, options: Options
) -> Tensor:
    """Bools like the table: the pages that are read or written. The others may be stale."""
    origin = torch.zeros_like(ends) if leftpad is None else leftpad
    first_query = (ends - origin - queries.counts()).clamp(min=0)
    first = torch.zeros_like(ends) if options.chunk is None else first_query - first_query % options.chunk
    if options.left is not None:
        first = first.maximum(first_query - options.left)
    first = torch.where(torch.as_tensor(queries.counts(), device="cpu") > 0, origin + first, ends).minimum(cached)
    edges = torch.arange(cache.table.shape[1] + 1, device="cpu") * cache.k.shape[1]
    return edges[:-1].maximum(first[:, None]) < edges[1:].minimum(ends[:, None])


def _check_pages(name: str, table: Tensor, cache_batch_idx: Tensor | None, is_used: Tensor, pages: int) -> None:
    rows = torch.arange(len(is_used), device="cpu") if cache_batch_idx is None else cache_batch_idx
    users = torch.zeros_like(table).index_add_(0, rows, is_used.to(table.dtype))
    is_bad = (users > 0) & ((table < 0) | (table >= pages))
    refuse(name, table, is_bad, f"a page in use must be one of the cache's {pages}")
