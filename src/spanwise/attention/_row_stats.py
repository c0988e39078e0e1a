"""The pass before a GPU backward: the two numbers that it needs of each query row."""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.blocks import Strided, load_tokens, strided
from spanwise._kernels.softmax import INF, backward_stats
from spanwise._runtime.launcher import Launcher
from spanwise.attention._problem import NO_PLAN, Partial
from spanwise.attention._survey import is_due
from spanwise.masks._plan import TILE, tile_count

_ROWS = 32


@triton.jit(do_not_specialize=["heads", "q_len", "blocks"])
def _row_stats_kernel(
    out: Strided,
    dout: Strided,
    lse: tl.tensor,
    dlse: tl.tensor,
    stats: tl.tensor,
    to_clear: tl.tensor,
    survey: tl.tensor,
    heads: tl.int32,
    q_len: tl.int32,
    blocks: tl.int32,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    CLEARED: tl.constexpr,
) -> None:
    # Neighbouring CTAs take neighbouring heads, which lie side by side in memory.
    head, block, batch = (
        tl.program_id(0) % heads,
        tl.program_id(0) // heads % blocks,
        tl.program_id(0) // heads // blocks,
    )
    batch_head = batch.to(tl.int64) * heads + head
    is_cleared = False if to_clear is None else is_due(survey)
    rows = block * ROWS + tl.arange(0, ROWS)
    products = load_tokens(out, batch, head, block * ROWS, q_len, ROWS, DIM).to(tl.float32)
    products *= load_tokens(dout, batch, head, block * ROWS, q_len, ROWS, DIM).to(tl.float32)
    delta = tl.sum(products, 1)
    if dlse is not None:
        delta -= tl.load(dlse + batch_head * q_len + rows, rows < q_len, 0.0)
    shift, delta = backward_stats(tl.load(lse + batch_head * q_len + rows, rows < q_len, -INF), delta)
    tl.store(stats + 2 * batch_head * blocks * ROWS + rows, shift)
    tl.store(stats + (2 * batch_head + 1) * blocks * ROWS + rows, delta)
    if to_clear is not None:
        tl.store(to_clear + tl.program_id(0).to(tl.int64) * CLEARED + tl.arange(0, CLEARED), 0.0, is_cleared)


_launch = Launcher(_row_stats_kernel)


def row_stats(
    result: Partial, dout: Tensor, dlse: Tensor | None, to_clear: Tensor | None = None, survey: Tensor = NO_PLAN
) -> Tensor:
    """float32 [B, H, 2, padded Sq]: the LSE in base 2, then `sum(out * dout) - dlse`. An empty row has +inf and 0.

    `to_clear`, [B * H, padded Sq, a power of two], is zeroed in the same launch, if `survey` says that its own is due.
    """
    batch, q_len, heads, dim = result.out.shape
    padded = tile_count(q_len) * TILE
    stats = result.lse.new_empty(batch, heads, 2, padded, dtype=result.lse.dtype)
    blocks = padded // _ROWS
    dlse = None if dlse is None else dlse.contiguous()
    cleared = 0 if to_clear is None else _ROWS * to_clear.shape[2]
    tensors = (strided(result.out), strided(dout), result.lse, dlse, stats, to_clear, survey)
    _launch((batch * heads * blocks,), *tensors, heads, q_len, blocks, _ROWS, dim, cleared)
    return stats
