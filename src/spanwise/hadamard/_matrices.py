"""The factors' entries. They are a stored format, which docs/hadamard.md specifies: not one sign may change."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanwise.hadamard._widths import paley_field, prime_power

Integers = NDArray[np.integer[Any]]

_DOUBLING = np.array([[1, 1], [1, -1]])
_FIRST_ROWS = {
    20: ("+----", "+----", "++--+", "+-++-"),
    28: ("+------", "++----+", "+-+--+-", "+--++--"),
}
_MODULI = {
    25: (2, 0),
    49: (1, 0),
    169: (2, 0),
    243: (1, 2, 0, 0, 0),
    289: (3, 0),
    343: (2, 0, 0),
    361: (1, 0),
}
"""For each field that is not prime, its monic polynomial's other coefficients, from the constant up."""


def factor(order: int) -> Integers:
    """[order, order] of 1 and -1. 12, 20, 28 and 40 are fast-hadamard-transform's, and only `compat` asks for 40."""
    if order == 12:
        return _paley_two(5)
    if order in _FIRST_ROWS:
        return _williamson(_FIRST_ROWS[order])
    if order == 40:
        return np.kron(_DOUBLING, _paley_one(19))
    q = paley_field(order)
    assert q is not None
    return _paley_one(q) if q == order - 1 else _paley_two(q)


def doubled_factor(order: int, size: int) -> Integers:
    """[size, size]: the matrix of the width `size`, which is `order` times a power of two. `order` may be 1."""
    matrix = factor(order) if order > 1 else np.ones((1, 1), dtype=int)
    while len(matrix) < size:
        matrix = np.kron(matrix, _DOUBLING)
    return matrix


def _williamson(first_rows: tuple[str, ...]) -> Integers:
    rows = np.array([[1 if sign == "+" else -1 for sign in row] for row in first_rows])
    a, b, c, d = np.stack([np.roll(rows, turn, axis=1) for turn in range(rows.shape[1])], axis=1)
    return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])


def _paley_one(q: int) -> Integers:
    return _conference(q, first_row=-1) + np.eye(q + 1, dtype=int)


def _paley_two(q: int) -> Integers:
    on_the_diagonal = np.array([[1, -1], [-1, -1]])
    return np.kron(_conference(q, first_row=1), _DOUBLING) + np.kron(np.eye(q + 1, dtype=int), on_the_diagonal)


def _conference(q: int, first_row: int) -> Integers:
    """[q + 1, q + 1]: a border around the quadratic character of each difference of two of the field's elements."""
    power = prime_power(q)
    assert power is not None
    p, degree = power
    places = p ** np.arange(degree)
    elements = np.arange(q)[:, None] // places % p  # [q, degree], from the constant coefficient up
    character = np.full(q, -1)
    character[_squares(elements, _MODULI[q] if degree > 1 else ()) % p @ places] = 1
    character[0] = 0

    matrix = np.zeros((q + 1, q + 1), dtype=int)
    matrix[0, 1:], matrix[1:, 0] = first_row, 1
    matrix[1:, 1:] = character[(elements[:, None] - elements) % p @ places]
    return matrix


def _squares(elements: Integers, modulus: tuple[int, ...]) -> Integers:
    """Each polynomial times itself, reduced by the modulus but not yet by the prime."""
    degree = elements.shape[1]
    squares = np.stack([np.convolve(element, element) for element in elements])
    for exponent in range(2 * degree - 2, degree - 1, -1):
        squares[:, exponent - degree : exponent] -= squares[:, exponent, None] * np.array(modulus)
    return squares[:, :degree]
