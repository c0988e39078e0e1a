"""The arguments that all three kernels take, and how a CTA finds its share of the work."""

from typing import NamedTuple

import triton
import triton.language as tl

from spanwise._kernels.blocks import Strided
from spanwise._kernels.schedule import schedule_item
from spanwise._kernels.scores import Scoring
from spanwise.attention._dropout_kernels import Dropout
from spanwise.attention._sizes import Sizes
from spanwise.masks._plan_reader import TILE, Plane, tile_count

_TOGETHER = tl.constexpr(2)


class Inputs(NamedTuple):
    """Put together inside a kernel: Triton 3.6 loses the constants in a nested argument."""

    q: Strided
    k: Strided
    v: Strided
    scoring: Scoring
    dropout: Dropout


class Place(NamedTuple):
    """The head that a CTA is working on."""

    sizes: Sizes
    plane: Plane
    batch: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    batch_head: tl.tensor


@triton.jit
def find_work(
    length: tl.tensor, batch: tl.tensor, heads: tl.tensor, HELD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """(the position of this CTA's line, its offset in the line's tile, batch entry, head)."""
    PARTS: tl.constexpr = TILE // HELD
    position, batch_head = schedule_item(tl.program_id(0) // PARTS, tile_count(length), batch * heads, _TOGETHER)
    return position, tl.program_id(0) % PARTS * HELD, batch_head // heads, batch_head % heads
