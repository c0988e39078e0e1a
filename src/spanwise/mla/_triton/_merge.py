"""The portable kernel that joins the pieces of split sequences."""

import triton
import triton.language as tl

from spanwise._kernels.blocks import padded_dim
from spanwise.mla._merge import merge_pieces, read_label
from spanwise.mla._results import Outputs, Pieces, Rows
from spanwise.mla._shares import MOST_PIECES


@triton.jit(do_not_specialize=["tokens", "heads", "row_count", "slots"])
def merge_kernel(
    outputs: Outputs,
    pieces: Pieces,
    tokens: tl.int32,
    heads: tl.int32,
    row_count: tl.int32,
    slots: tl.int32,
    V_DIM: tl.constexpr,
) -> None:
    label, shape = read_label(pieces), Rows(tokens, heads, row_count)
    if label[0] > 4:
        rows, each, dims = tl.arange(0, 1), tl.arange(0, MOST_PIECES), tl.arange(0, 16)
        merge_pieces(outputs, pieces, shape, slots, label, rows, each[None, :], dims[None, None, :], V_DIM)
    elif label[0] > 0:
        more_rows, few, all_dims = tl.arange(0, 2), tl.arange(0, 4), tl.arange(0, padded_dim(V_DIM))
        merge_pieces(outputs, pieces, shape, slots, label, more_rows, few[None, :], all_dims[None, None, :], V_DIM)
