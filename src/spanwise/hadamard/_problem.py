"""What the registered ops hand to a back end."""

from typing import NamedTuple


class Rotation(NamedTuple):
    """Takes each row v to `scale * kron(F, S) @ v`, for a factor F and the Sylvester matrix S that fills the width."""

    order: int
    """The size of F, which names it: see `_matrices.factor`. 1 for a power of two."""
    scale: float
    transposed: bool
    """Use F's transpose. S is symmetric."""
