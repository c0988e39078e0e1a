"""The portable kernel that combines the partials of split sequences."""

import triton
import triton.language as tl

from spanwise._kernels.pdl import pdl_launch_dependents, pdl_wait
from spanwise._kernels.split_kv.combine import combine_partials, part_dims, part_rows, read_metadata
from spanwise._kernels.split_kv.partials import Outputs, Partials, Rows
from spanwise._kernels.split_kv.ranges import MAX_SPLITS

_DEPTHS = tl.constexpr(MAX_SPLITS.value.bit_length())


@triton.jit(do_not_specialize=["tokens", "heads", "row_count", "max_partials"])
def combine_kernel(
    outputs: Outputs,
    partials: Partials,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    max_partials: tl.int32,
    extents: tl.tensor,
    V_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    metadata, shape = read_metadata(partials), Rows(tokens, heads, row_count)
    # Each part waits for memory once, so its shape follows the count of splits.
    for depth in tl.static_range(2, _DEPTHS, 2):
        if (metadata.split_count > 1 << depth - 2) & (metadata.split_count <= 1 << depth):
            rows, each = tl.arange(0, part_rows(1 << depth, V_DIM)), tl.arange(0, 1 << depth)[None, :]
            dims = tl.arange(0, part_dims(1 << depth, V_DIM))[None, None, :]
            combine_partials(outputs, partials, shape, max_partials, metadata, extents, rows, each, dims, V_DIM)
