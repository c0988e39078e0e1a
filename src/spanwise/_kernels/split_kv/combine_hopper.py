"""The Hopper kernel that combines the partials of split sequences. With few keys it is much of a call's time."""

from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._kernels.split_kv.combine import combine_partials, part_dims, part_rows, read_metadata
from spanwise._kernels.split_kv.partials import Outputs, Partials, Rows
from spanwise._kernels.split_kv.ranges import MAX_SPLITS
from spanwise._runtime.triton_private import gl, gluon

COMBINE_REGISTERS = 80
"""Often the CTAs find nothing to do. With this many registers, they all start at once."""
_DEPTHS = gl.constexpr(MAX_SPLITS.value.bit_length())


@gluon.constexpr_function
def _layout(rows: int, dims: int) -> gl.BlockedLayout:
    """Of [rows, splits, dims]. Warps go to the dims first, then to the rows, and what is left of them to the splits."""
    lanes, across = min(dims // 4, 32), max(dims // 128, 1)
    down = min(rows, 4 // across)
    return gl.BlockedLayout([1, 1, 4], [1, 32 // lanes, lanes], [down, 4 // across // down, across], [2, 1, 0])


@gluon.jit
def _axes(SPLITS: gl.constexpr, V_DIM: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    DIMS: gl.constexpr = part_dims(SPLITS, V_DIM)
    LAYOUT: gl.constexpr = _layout(part_rows(SPLITS, V_DIM), DIMS)
    rows = gl.arange(0, part_rows(SPLITS, V_DIM), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    each = gl.arange(0, SPLITS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    return rows, each, gl.arange(0, DIMS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit(do_not_specialize=["tokens", "heads", "row_count", "max_partials"])
def combine_kernel(
    outputs: Outputs,
    partials: Partials,
    tokens: gl.int32,
    heads: gl.int32,
    row_count: gl.int32,
    max_partials: gl.int32,
    extents: gl.tensor,
    V_DIM: gl.constexpr,
) -> None:
    """V_DIM is at most 512. Launch it with PDL and `maxnreg=COMBINE_REGISTERS`."""
    pdl_wait()
    pdl_launch_dependents()
    metadata, shape = read_metadata(partials), Rows(tokens, heads, row_count)
    # Each part waits for memory once, so its shape follows the count of splits.
    for depth in gl.static_range(1, _DEPTHS):
        if (metadata.split_count > 1 << depth - 1) & (metadata.split_count <= 1 << depth):
            rows, each, dims = _axes(1 << depth, V_DIM)
            combine_partials(outputs, partials, shape, max_partials, metadata, extents, rows, each, dims, V_DIM, True)
