"""A small factor as additions and subtractions inside each thread. Its signs are constants of the kernel."""

import functools

import numpy as np
import triton
import triton.language as tl

from spanwise.hadamard._matrices import doubled_factor


@functools.cache
def signs_of(order: int, size: int, transposed: bool) -> str:
    """`doubled_factor`, as a word of + and - for each row."""
    matrix = doubled_factor(order, size)
    return " ".join("".join(row) for row in np.where((matrix.T if transposed else matrix) > 0, "+", "-"))


@triton.jit
def _unstack(x: tl.tensor) -> tl.tuple:
    """A matrix's rows."""
    if x.shape[0] == 1:
        return (x,)
    else:
        upper, lower = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
        return _unstack(upper) + _unstack(lower)


@triton.jit
def _stack(rows: tl.tuple) -> tl.tensor:
    if len(rows) == 1:
        return rows[0]
    else:
        both = tl.join(_stack(rows[: len(rows) // 2]), _stack(rows[len(rows) // 2 :]))
        return both.permute(2, 0, 1).reshape(len(rows), both.shape[1])


@triton.constexpr_function
def _agreement(signs: str, row: int, column: int, other: int | None = None) -> float:
    """The product of two entries in a row, or one entry."""
    entries = signs.split()[row]
    return 1.0 if entries[column] == ("+" if other is None else entries[other]) else -1.0


@triton.jit
def add_by_signs(x: tl.tensor, SIGNS: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    """Multiplies a small factor into the first ORDER rows of a matrix, whose columns are each in one thread.

    Four rows have only eight signed sums, and the compiler finds each once.
    """
    rows = _unstack(x)
    results: tl.tuple = ()
    for row in tl.static_range(ORDER):
        for i in tl.static_range(0, ORDER, 4):
            left = rows[i] + rows[i + 1] * _agreement(SIGNS, row, i, i + 1)
            right = rows[i + 2] + rows[i + 3] * _agreement(SIGNS, row, i + 2, i + 3)
            four = (left + right * _agreement(SIGNS, row, i, i + 2)) * _agreement(SIGNS, row, i)
            if i == 0:
                total = four
            else:
                total += four
        results += (total,)
    return _stack(results + rows[ORDER:]).reshape(x.shape)
