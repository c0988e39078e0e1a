"""Selection on a GPU, a chunk of queries at a time: the scores go to scratch memory, and a top-k reads them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._kernels.blocks import has_aligned_rows
from spanwise._kernels.torch_fp8 import E4M3
from spanwise._selections.chunks import chunks
from spanwise.indexer._checks import product_dtype
from spanwise.indexer._format import sections
from spanwise.indexer._problem import KeySearch, SlotSearch
from spanwise.indexer._triton._columns import Columns
from spanwise.indexer._triton._masking import hide, list_tiles
from spanwise.indexer._triton._scores import Keys
from spanwise.masks._plan import TILE, tile_count
from spanwise.platform._target import Target

SCRATCH_BYTES = 3 * 2**29
"""A chunk's scores take no more, with the copies of its inputs."""
_ROWS_PER_SM = 8


class Selector(NamedTuple):
    """The two steps that a back end may have its own kernels for."""

    score: Callable[[Target, Columns, Tensor, Tensor, Keys], None]
    top_k: Callable[[Columns, Tensor], None]

    def select_keys(self, search: KeySearch, out: Tensor) -> None:
        q, k, weights, k_scale, _, _, target = search
        assert target is not None
        # Each of a chunk's batch entries may get a copy of its scales, and of keys whose strides do not suit TMA.
        copied = k.shape[1] * (4 + (0 if has_aligned_rows(k[:, :, None]) else k.shape[2] * k.itemsize))
        for chunk in chunks(q, _most_rows(target, q, k.shape[1], copied // q.shape[1])):
            columns, partial = list_tiles(search, chunk)
            keys = Keys(k[chunk.batches], None if k_scale is None else k_scale[chunk.batches])
            self.score(target, columns, chunk.of(q).to(product_dtype(q, k)), chunk.of(weights).contiguous(), keys)
            hide(search, chunk, columns, partial)
            self.top_k(columns, chunk.of(out))
            # Else the scores would live on beside the next chunk's.
            del columns

    def select_slots(self, search: SlotSearch, out: Tensor) -> None:
        q, cache, weights, table, lengths, target = search
        assert target is not None
        (values, scales), page_size, width = sections(cache), cache.shape[1], table.shape[1]
        keys, pitch, counts = Keys(values.view(E4M3), scales), _pitch(width * page_size), _counts(lengths, q.shape[1])
        for chunk in chunks(q, _most_rows(target, q, pitch)):
            rows, tokens = chunk.of(counts).contiguous(), chunk.tokens.stop - chunk.tokens.start
            pages, ordinals = _as_int32(table[chunk.batches]).contiguous(), out.new_empty(len(rows), pitch)
            columns = Columns(ordinals, rows, pages, pitch, tokens, tokens, width, page_size)
            self.score(target, columns, chunk.of(q), chunk.of(weights).contiguous(), keys)
            self.top_k(columns, chunk.of(out))
            del columns, ordinals


def _pitch(keys: int) -> int:
    return tile_count(keys) * TILE


def _most_rows(target: Target, q: Tensor, keys: int, more_bytes: int = 0) -> int:
    """Whole waves of CTAs, where there are rows enough."""
    row = 4 * (_pitch(keys) + q.shape[2] * q.shape[3]) + more_bytes
    most, wave = SCRATCH_BYTES // row, _ROWS_PER_SM * target.sm_count
    return most if most < wave else most // wave * wave


def _as_int32(x: Tensor) -> Tensor:
    """What is out of range stays so."""
    return x if x.dtype == torch.int32 else x.clamp(-1, torch.iinfo(torch.int32).max).int()


def _counts(lengths: Tensor, tokens: int) -> Tensor:
    """int32 [B, tokens]: the keys that each sees."""
    lengths = _as_int32(lengths)
    if lengths.ndim == 2 or tokens == 1:
        return lengths.view(len(lengths), tokens)
    return lengths.clamp(min=0)[:, None] + torch.arange(1 - tokens, 1, dtype=torch.int32, device=lengths.device)
