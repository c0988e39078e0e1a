"""Selection in plain PyTorch, a few queries at a time."""

import torch
from torch import Tensor

from spanwise._core.dtypes import without_autocast
from spanwise._kernels.torch_fp8 import E4M3, scale_blocks
from spanwise._selections.chunks import chunks, elements_at_once
from spanwise._selections.torch_lists import are_seen
from spanwise.indexer._format import sections
from spanwise.indexer._problem import KeySearch, SlotSearch

_KEYS = 4096
"""Scored at once."""


def _most_rows(q: Tensor, k_len: int) -> int:
    return elements_at_once(q.device) // max(q.shape[2] * min(k_len, _KEYS), k_len)


def _scores(q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor | None) -> Tensor:
    """[entries, tokens, keys]. The order of a sum follows its shape, so sums are wider than these float32 scores."""
    wide = torch.float64 if q.device.type in ("cpu", "cuda") else weights.dtype
    rows, factors = q.to(wide).flatten(1, 2), weights.to(wide)[:, :, None]
    with without_autocast(q.device):
        parts = [factors @ (rows @ keys.to(wide).mT).relu_().unflatten(1, q.shape[1:3]) for keys in k.split(_KEYS, 1)]
    scores = torch.cat(parts, 3)[:, :, 0]
    return (scores if k_scale is None else scores * k_scale[:, None]).float()


def _best(scores: Tensor, is_seen: Tensor, names: Tensor, topk: int) -> Tensor:
    """[..., topk]: the `names` of the best scores, in their order, and then -1."""
    integers = torch.iinfo(torch.int32)
    # Adding 0 turns -0 into 0. These integers rise with the scores, and leave room for a hidden key below -inf.
    bits = (scores + 0.0).view(torch.int32)
    order = torch.where(bits < 0, bits ^ integers.max, bits).masked_fill_(scores.isnan(), integers.max)
    order.masked_fill_(~is_seen, integers.min)
    least = order.topk(min(topk, order.shape[-1]), sorted=False).values.amin(-1, keepdim=True)
    is_above, is_tied = order > least, (order == least) & is_seen
    is_kept = is_above | is_tied & (is_tied.cumsum(-1) <= topk - is_above.sum(-1, keepdim=True))
    best = names.new_full((*order.shape[:-1], topk + 1), -1)
    return best.scatter_(-1, torch.where(is_kept, is_kept.cumsum(-1) - 1, topk), names.expand_as(order))[..., :topk]


def _as_bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == E4M3 else x


def select_keys(search: KeySearch, out: Tensor) -> None:
    q, every = search.q, torch.arange(search.k.shape[1], device=out.device)
    for chunk in chunks(q, _most_rows(q, len(every))):
        own, keys, k = (chunk.batches, chunk.tokens), every, search.k[chunk.batches]
        k_scale = None if search.k_scale is None else search.k_scale[chunk.batches]
        is_seen = are_seen(search.plan, search.positions, chunk, every[:1], every)[:, :, 0]
        if search.plan is not None and out.device.type == "cpu":
            # Elsewhere, skipping the hidden keys would wait for the device.
            keys = (is_seen.flatten(0, 1).any(0) | (every == 0)).nonzero()[:, 0]
            k, is_seen = _as_bytes(k)[:, keys].view(k.dtype), is_seen[..., keys]
            k_scale = None if k_scale is None else k_scale[:, keys]
        out[own] = _best(_scores(q[own], k, search.weights[own], k_scale), is_seen, keys, out.shape[2])


def select_slots(search: SlotSearch, out: Tensor) -> None:
    (q, cache, weights, table, counts), (pages, page_size) = search, search.cache.shape[:2]
    if counts.ndim == 1:
        counts = counts[:, None].long() + torch.arange(1 - q.shape[1], 1, device=q.device)
    if out.device.type == "cpu":
        table = table[:, : max(-(-int(counts.max()) // page_size), 1)]
    (values, scales), keys = sections(cache), torch.arange(table.shape[1] * page_size, device=q.device)
    for entry in range(len(q)):
        page, offset = table[entry, keys // page_size].long(), keys % page_size
        exists, page = (page >= 0) & (page < pages), page.clamp(0, pages - 1)
        k, k_scale = values[page, offset].view(E4M3)[None], scales[page, offset][None]
        for chunk in chunks(q[:1], _most_rows(q, len(keys))):
            own = (slice(entry, entry + 1), chunk.tokens)
            is_seen = exists & (keys < counts[own][..., None])
            out[own] = _best(
                _scores(q[own], k, weights[own], k_scale), is_seen, page * page_size + offset, out.shape[2]
            )


def append(cache: Tensor, k: Tensor, k_scale: Tensor | None, table: Tensor, positions: Tensor) -> None:
    (pages, page_size), positions = cache.shape[:2], positions.long()
    page = table.gather(1, (positions // page_size).clamp(0, table.shape[1] - 1)).long()
    exists = (positions >= 0) & (positions < table.shape[1] * page_size) & (page >= 0) & (page < pages)
    if k_scale is None:
        scaled, k_scale = scale_blocks(k.float())
        k = scaled.to(E4M3)
    for section, new in zip(sections(cache), (_as_bytes(k), k_scale), strict=True):
        section[page[exists], positions[exists] % page_size] = new[exists]
