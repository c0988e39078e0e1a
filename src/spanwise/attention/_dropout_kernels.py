"""Dropout inside the kernels, by the rule in `_dropout.survivors`. A row's hash and a key's come from tables."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise._runtime.launcher import Launcher
from spanwise.attention import _dropout
from spanwise.attention._problem import Problem
from spanwise.attention._sizes import Sizes, table_offset
from spanwise.masks import _plan
from spanwise.masks._plan_reader import TILE, tile_count

_FIRST = tl.constexpr(_dropout.MULTIPLIERS[0])
_SECOND = tl.constexpr(_dropout.MULTIPLIERS[1])
_SALT = tl.constexpr(_dropout.SALT)


class Dropout(NamedTuple):
    rows: tl.tensor
    keys: tl.tensor
    """int32 [B, H, whole tiles]."""
    threshold: tl.tensor
    """In a word's upper bits. It is passed as a float, which holds it exactly, so that no value causes a compile."""
    boost: tl.tensor
    """1 / (1 - dropout)."""


@triton.jit
def _multiply(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15)) * _SECOND


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = _multiply(x)
    return x ^ (x >> 16)


@triton.jit
def _hash_tile(table: tl.tensor, key: tl.tensor, tile: tl.tensor, length: tl.tensor, origin: tl.tensor) -> None:
    tokens = tile * TILE + tl.arange(0, TILE)
    indices = tokens if origin is None else tl.load(origin + tokens, tokens < length, 0)
    tl.store(table + tokens, _mix(key + indices.to(tl.uint32)).to(tl.int32), tile < tile_count(length))


@triton.jit(
    do_not_specialize=["first_entry", "heads", "q_len", "k_len"],
    do_not_specialize_on_alignment=["seed", "head_origin", "row_origin", "key_origin"],
)
def _dropout_tables_kernel(
    rows: tl.tensor,
    keys: tl.tensor,
    seed: tl.tensor,
    head_origin: tl.tensor,
    row_origin: tl.tensor,
    key_origin: tl.tensor,
    first_entry: tl.int32,
    heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
) -> None:
    tiles = tile_count(tl.maximum(q_len, k_len))
    batch_head, tile, words = tl.program_id(0) // tiles, tl.program_id(0) % tiles, tl.load(seed)
    head = batch_head % heads if head_origin is None else tl.load(head_origin + batch_head % heads)
    key = _mix(_mix(words.to(tl.uint32) ^ _SALT) + (words >> 32).to(tl.uint32))
    key = _mix(_mix(key + (first_entry + batch_head // heads).to(tl.uint32)) + head.to(tl.uint32))
    _hash_tile(rows + table_offset(batch_head, q_len), key, tile, q_len, row_origin)
    _hash_tile(keys + table_offset(batch_head, k_len), _mix(key ^ _SALT), tile, k_len, key_origin)


_fill_tables = Launcher(_dropout_tables_kernel)


def dropout_for(problem: Problem) -> Dropout | None:
    if not (rate := problem.options.dropout):
        return None
    (batch, q_len, heads, _), k_len = problem.q.shape, problem.k.shape[1]
    row_tiles, key_tiles = _plan.tile_count(q_len), _plan.tile_count(k_len)
    rows, keys = (problem.q.new_empty(batch, heads, n * _plan.TILE, dtype=torch.int32) for n in (row_tiles, key_tiles))
    origin: list[Tensor | None] = [x.contiguous() for x in problem.origin] if problem.origin else [None] * 3
    grid = (batch * heads * max(row_tiles, key_tiles),)
    _fill_tables(grid, rows, keys, problem.seed, *origin, problem.first_entry, heads, q_len, k_len, num_warps=1)
    return Dropout(rows, keys, float(_dropout.threshold(rate) << 32 - _dropout.BITS), 1 / (1 - rate))


@triton.jit
def draw(
    dropout: Dropout, sizes: Sizes, batch_head: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """(each weight's number, the least that is kept). `rows` and `keys` broadcast. A row of -1 gets any numbers."""
    of_rows = tl.load(dropout.rows + table_offset(batch_head, sizes.q_len) + tl.maximum(rows, 0))
    of_keys = tl.load(dropout.keys + table_offset(batch_head, sizes.k_len) + keys)
    threshold = tl.cast(dropout.threshold, tl.uint32)
    # `_mix` less a shift: its lower half matters only where the upper one equals the threshold's.
    return _multiply((of_rows + of_keys).to(tl.uint32)) ^ (threshold >> 16), threshold


@triton.jit
def dropout_factors(
    dropout: Dropout, sizes: Sizes, batch_head: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """0 for a dropped weight, and the boost for a kept one."""
    numbers, threshold = draw(dropout, sizes, batch_head, rows, keys)
    return tl.where(numbers >= threshold, dropout.boost, 0.0)
