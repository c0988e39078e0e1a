"""A mask's tile plan: one int32 tensor, linear in the lengths, that holds all that a kernel reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 128
WORD = 32
"""Rows to a word of flags."""
FEW_LINES, COARSENESS = 64, 3
"""Over FEW_LINES lines are sorted without the low COARSENESS bits of their weights. Light lines then keep their order,
so neighbours run together and find their data in L2."""


def tile_count(length: int) -> int:
    return (length + TILE - 1) // TILE


def plane_size(q_len: int, k_len: int, span_count: int) -> int:
    return 8 * tile_count(q_len) + (4 + span_count * (4 + 2 * TILE)) * tile_count(k_len)


# torch 2.10 cannot compile a property of a NamedTuple.
@dataclass(frozen=True, eq=False)
class Plan:
    """Views of the sections of `data`, in the order in which they are stored.

    A *plane* is the plan of one batch entry and one head. A *line* is a tile of rows with the key tiles that it
    may meet, or a tile of keys with its rows. `_plan_reader.py` reads the same layout from inside a kernel.
    """

    data: Tensor
    """int32 [B|1, Hm, plane_size]."""
    q_len: int
    k_len: int
    span_count: int

    @property
    def kept(self) -> Tensor:
        """[B|1, Hm, 4 * row tiles]: bit i % 32 of word i // 32 is clear if row i is dropped."""
        return self._section(0, 4 * tile_count(self.q_len))

    @property
    def row_lines(self) -> Tensor:
        """[B|1, Hm, row tiles, 4]: (tile, first key, end key, weight), heaviest first."""
        rows = tile_count(self.q_len)
        return self._section(4 * rows, rows, 4)

    @property
    def key_lines(self) -> Tensor:
        """[B|1, Hm, key tiles, 4]: (tile, first row, end row, weight), heaviest first."""
        return self._section(8 * tile_count(self.q_len), tile_count(self.k_len), 4)

    @property
    def bounds(self) -> Tensor:
        """[B|1, Hm, n, key tiles, 4]: (start, end) of the rows that see some key of a tile, then all of its keys."""
        keys = tile_count(self.k_len)
        return self._section(8 * tile_count(self.q_len) + 4 * keys, self.span_count, keys, 4)

    @property
    def padded_spans(self) -> Tensor:
        """[B|1, Hm, n, 128 * key tiles, 2]: (start, end), inside [0, q_len]. A key's are disjoint; (0, 0) is empty."""
        return self._section(self._spans_offset, self.span_count, tile_count(self.k_len) * TILE, 2)

    @property
    def spans(self) -> Tensor:
        """[B|1, Hm, Sk, n, 2]: the spans as `Mask.from_spans` takes them."""
        return self.padded_spans[:, :, :, : self.k_len].transpose(2, 3)

    def read_spans(self) -> Tensor:
        """`spans`, for code that `torch.export` may trace. There it is a copy: see `_take`."""
        if not torch.compiler.is_exporting():
            return self.spans
        keys = tile_count(self.k_len)
        key, slot, edge = (torch.arange(n, device=self.data.device) for n in (self.k_len, self.span_count, 2))
        pairs = key[:, None] + slot * (keys * TILE)
        return _take(self.data, self._spans_offset + 2 * pairs[:, :, None] + edge)

    def read_kept(self) -> Tensor:
        """`kept`, likewise."""
        if not torch.compiler.is_exporting():
            return self.kept
        return _take(self.data, torch.arange(4 * tile_count(self.q_len), device=self.data.device))

    def with_data(self, data: Tensor) -> "Plan":
        """The same layout, over other planes or on another device."""
        return Plan(data, self.q_len, self.k_len, self.span_count)

    @property
    def _spans_offset(self) -> int:
        return 8 * tile_count(self.q_len) + 4 * tile_count(self.k_len) * (1 + self.span_count)

    def _section(self, offset: int, *shape: int) -> Tensor:
        size = 1
        for extent in shape:
            size = size * extent
        return self.data[:, :, offset : offset + size].view(*self.data.shape[:2], *shape)


def _take(values: Tensor, index: Tensor) -> Tensor:
    """`torch.export` cannot prove that a dynamic length fits in its tiles, which a slice or a view would ask of it."""
    return values[..., index]


def pack_flags(flags: Tensor) -> Tensor:
    """bool [..., Sq] -> the words of `Plan.kept`. Rows past the end count as kept."""
    length = flags.shape[-1]
    words, shifts = 4 * tile_count(length), torch.arange(WORD, dtype=torch.int32, device=flags.device)
    if torch.compiler.is_exporting():
        rows = WORD * torch.arange(words, device=flags.device)[:, None] + shifts
        bits = _take(torch.nn.functional.pad(flags, (0, TILE), value=True), rows)
    else:
        bits = torch.nn.functional.pad(flags, (0, words * WORD - length), value=True).unflatten(-1, (words, WORD))
    return (bits.int() << shifts).sum(-1, dtype=torch.int32)


def unpack_flags(words: Tensor, length: int) -> Tensor:
    if torch.compiler.is_exporting():
        rows = torch.arange(length, device=words.device)
        return ((_take(words, rows // WORD) >> (rows % WORD)) & 1).bool()
    shifts = torch.arange(WORD, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 1).flatten(-2)[..., :length].bool()
