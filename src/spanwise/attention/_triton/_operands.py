"""The arguments that all three kernels take, and how a program finds its share of the work."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise.attention._kernel_parts import Sizes, Strided, deal
from spanwise.attention._triton._scores import Scoring
from spanwise.masks._plan_reader import TILE, Plane, tile_count

_TOGETHER = tl.constexpr(2)


class Inputs(NamedTuple):
    """Put together inside a kernel: Triton 3.6 loses the constants in a nested argument."""

    q: Strided
    k: Strided
    v: Strided
    scoring: Scoring


class Place(NamedTuple):
    """The head that a program is working on."""

    sizes: Sizes
    plane: Plane
    batch: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    dropout_stream: tl.tensor


@triton.jit
def find_work(
    length: tl.tensor, batch: tl.tensor, heads: tl.tensor, HELD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """(rank of this program's line, its offset in the line's tile, batch entry, head)."""
    PARTS: tl.constexpr = TILE // HELD
    rank, stream = deal(tl.program_id(0) // PARTS, tile_count(length), batch * heads, _TOGETHER)
    return rank, tl.program_id(0) % PARTS * HELD, stream // heads, stream % heads
