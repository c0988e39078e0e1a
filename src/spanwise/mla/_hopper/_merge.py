"""The Hopper kernel that joins the pieces of split sequences. With few keys it is much of a call's time."""

from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import LATENT
from spanwise.mla._merge import merge_pieces, read_label
from spanwise.mla._results import Outputs, Pieces, Rows
from spanwise.mla._shares import MOST_PIECES

_AT_ONCE = gl.constexpr(4096)
_DEPTHS = gl.constexpr(MOST_PIECES.value.bit_length())


@gluon.constexpr_function
def _layout(dims: int) -> gl.BlockedLayout:
    """Of [rows, pieces, dims]. Lanes and warps go to the dims first, and what is left of them to the pieces."""
    lanes, warps = min(dims // 4, 32), max(dims // 128, 1)
    return gl.BlockedLayout([1, 1, 4], [1, 32 // lanes, lanes], [1, 4 // warps, warps], [2, 1, 0])


@gluon.jit
def _axes(PIECES: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    DIMS: gl.constexpr = LATENT if _AT_ONCE // PIECES > LATENT else _AT_ONCE // PIECES
    LAYOUT: gl.constexpr = _layout(DIMS)
    rows = gl.arange(0, _AT_ONCE // PIECES // DIMS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    each = gl.arange(0, PIECES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    return rows, each, gl.arange(0, DIMS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit(do_not_specialize=["tokens", "heads", "row_count", "slots"])
def merge_kernel(
    outputs: Outputs, pieces: Pieces, tokens: gl.int32, heads: gl.int32, row_count: gl.int32, slots: gl.int32
) -> None:
    pdl_wait()
    pdl_launch_dependents()
    label, shape = read_label(pieces), Rows(tokens, heads, row_count)
    # Each part waits for memory once, so its shape follows the count of pieces.
    for depth in gl.static_range(1, _DEPTHS):
        if (label[0] > 1 << depth - 1) & (label[0] <= 1 << depth):
            rows, each, dims = _axes(1 << depth)
            merge_pieces(outputs, pieces, shape, slots, label, rows, each, dims, LATENT)
