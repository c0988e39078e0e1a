"""The portable kernel that combines the partials of split sequences."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import padded_dim
from spanwise._kernels.split_kv.combine import combine_partials, read_metadata
from spanwise._kernels.split_kv.partials import Outputs, Partials, Rows
from spanwise._kernels.split_kv.ranges import MAX_SPLITS


@triton.jit(do_not_specialize=["tokens", "heads", "row_count", "max_partials"])
def combine_kernel(
    outputs: Outputs,
    partials: Partials,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    max_partials: tl.int32,
    V_DIM: tl.constexpr,
) -> None:
    metadata, shape = read_metadata(partials), Rows(tokens, heads, row_count)
    if metadata.split_count > 4:
        rows, each, dims = tl.arange(0, 1), tl.arange(0, MAX_SPLITS), tl.arange(0, 16)
        combine_partials(
            outputs, partials, shape, max_partials, metadata, rows, each[None, :], dims[None, None, :], V_DIM
        )
    elif metadata.split_count > 0:
        more_rows, few, all_dims = tl.arange(0, 2), tl.arange(0, 4), tl.arange(0, padded_dim(V_DIM))
        combine_partials(
            outputs, partials, shape, max_partials, metadata, more_rows, few[None, :], all_dims[None, None, :], V_DIM
        )
