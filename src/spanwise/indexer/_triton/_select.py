"""Selection on a GPU, a chunk of queries at a time: the scores go to scratch memory, and a top-k reads them."""

from collections.abc import Callable

import torch
from torch import Tensor

from spanwise._kernels.blocks import has_aligned_rows
from spanwise._kernels.torch_fp8 import E4M3
from spanwise._runtime.tracing import Length, Traced
from spanwise._selections.chunks import chunks, in_whole_waves
from spanwise._selections.lists import Masking, mask_arguments
from spanwise.indexer._checks import product_dtype
from spanwise.indexer._format import sections
from spanwise.indexer._problem import KeySearch, SlotSearch
from spanwise.indexer._triton._columns import Columns
from spanwise.indexer._triton._masking import hide, list_tiles
from spanwise.indexer._triton._scores import Keys
from spanwise.masks._plan import TILE, tile_count
from spanwise.platform._target import Target, find_target

SCRATCH_BYTES = 3 * 2**29
"""A chunk's scores take no more, with the copies of its inputs."""
_ROWS_PER_SM = 8


class Selector:
    """Takes the two steps that a back end may have its own kernels for.

    A chunk is sized for rows that see every key. With short documents it is then soon done, so its launches are traced.
    """

    def __init__(
        self, score: Callable[[Target, Columns, Tensor, Tensor, Keys], None], top_k: Callable[[Columns, Tensor], None]
    ) -> None:
        self._score, self._top_k = score, top_k
        self._search_keys, self._search_pages = Traced(self._in_keys), Traced(self._in_pages)

    def select_keys(self, search: KeySearch, out: Tensor) -> None:
        q, k, weights, k_scale, plan, positions = search
        dtype, k_len, k, k_scale = product_dtype(q, k), k.shape[1], k[:, :, None], _in_aligned_rows(k_scale)
        # Keys whose strides do not suit TMA are copied, for each of a chunk's batch entries.
        copied = 0 if has_aligned_rows(k) else k[0].numel() * k.itemsize
        for chunk in chunks(q, _most_rows(q, k_len, copied // q.shape[1])):
            keys = k[chunk.batches], None if k_scale is None else k_scale[chunk.batches]
            rows = chunk.of(q).to(dtype), chunk.of(weights).contiguous(), chunk.of(out)
            self._search_keys(*rows, *keys, positions, *mask_arguments(plan, k_len, chunk))

    def select_slots(self, search: SlotSearch, out: Tensor) -> None:
        q, cache, weights, table, lengths = search
        (values, scales), counts = sections(cache), _counts(lengths, q.shape[1])
        for chunk in chunks(q, _most_rows(q, table.shape[1] * cache.shape[1])):
            rows = chunk.of(q), chunk.of(weights).contiguous(), chunk.of(out)
            pages = _as_int32(table[chunk.batches]).contiguous(), chunk.of(counts).contiguous()
            self._search_pages(*rows, values.view(E4M3)[:, :, None], scales, *pages)

    def _in_keys(
        self,
        q: Tensor,
        weights: Tensor,
        out: Tensor,
        k: Tensor,
        k_scale: Tensor | None,
        positions: Tensor | None,
        plan: Tensor | None,
        first_batch: Length,
        first_token: Length,
        tokens: Length,
        q_len: Length,
        k_len: Length,
        mask_batch: Length,
        mask_heads: Length,
        span_count: Length,
    ) -> None:
        masking = Masking(first_batch, first_token, tokens, q_len, k_len, mask_batch, mask_heads, span_count)
        columns, partial = list_tiles(out, positions, plan, masking)
        self._score(_target_of(q), columns, q, weights, Keys(k, k_scale))
        hide(columns, partial, positions, plan, masking)
        self._top_k(columns, out)

    def _in_pages(
        self, q: Tensor, weights: Tensor, out: Tensor, k: Tensor, k_scale: Tensor, table: Tensor, counts: Tensor
    ) -> None:
        rows, page_size, (entries, width) = q.shape[0], k.shape[1], table.shape
        pitch, tokens = _pitch(width * page_size), rows // entries
        columns = Columns(out.new_empty(rows, pitch), counts, table, pitch, tokens, tokens, width, page_size)
        self._score(_target_of(q), columns, q, weights, Keys(k, k_scale))
        self._top_k(columns, out)


def _target_of(x: Tensor) -> Target:
    target = find_target(x.device)
    assert isinstance(target, Target)
    return target


def _in_aligned_rows(scales: Tensor | None) -> Tensor | None:
    """Each at a multiple of 16 bytes, as TMA needs."""
    if scales is None:
        return None
    padded = scales.new_empty(len(scales), -(-scales.shape[1] // 4) * 4)
    return padded[:, : scales.shape[1]].copy_(scales)


def _pitch(keys: int) -> int:
    return tile_count(keys) * TILE


def _most_rows(q: Tensor, keys: int, more_bytes: int = 0) -> int:
    row = 4 * (_pitch(keys) + q.shape[2] * q.shape[3]) + more_bytes
    return in_whole_waves(SCRATCH_BYTES // row, _ROWS_PER_SM * _target_of(q).sm_count)


def _as_int32(x: Tensor) -> Tensor:
    """What is out of range stays so."""
    return x if x.dtype == torch.int32 else x.clamp(-1, torch.iinfo(torch.int32).max).int()


def _counts(lengths: Tensor, tokens: int) -> Tensor:
    """int32 [B, tokens]: the keys that each sees."""
    lengths = _as_int32(lengths)
    if lengths.ndim == 2 or tokens == 1:
        return lengths.view(len(lengths), tokens)
    return lengths.clamp(min=0)[:, None] + torch.arange(1 - tokens, 1, dtype=torch.int32, device=lengths.device)
