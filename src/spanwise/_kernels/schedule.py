"""The order in which CTAs take their work items."""

import triton
import triton.language as tl

_LEADING_ITEMS = tl.constexpr(64)
_TRAILING_ITEMS = tl.constexpr(256)


@triton.jit
def schedule_item(
    item: tl.tensor, lines: tl.tensor, batch_heads: tl.tensor, TOGETHER: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """Turns a work item's number into (its line's position by weight, batch_head), which counts batch x heads.

    This is longest-processing-time order. The heaviest lines of all heads go first, so that an outlier, such as the
    row of a global token, cannot start late. After them TOGETHER heads run at a time, heaviest line first, so that
    what they read stays in L2. The last to run are as many as give every SM a light item to end on.
    """
    leading = tl.minimum((batch_heads + (_LEADING_ITEMS - 1)) // batch_heads, lines)
    # Among many short heads no line is an outlier, and running one apart would read its head from memory twice.
    leading = tl.where(batch_heads >= 4 * lines, 0, leading)
    is_leading = item < leading * batch_heads
    rest = tl.maximum(item - leading * batch_heads, 0)
    last_first = tl.maximum(batch_heads - (lines + (_TRAILING_ITEMS - 1)) // lines, 0) // TOGETHER * TOGETHER
    first = tl.minimum(rest // (tl.maximum(lines - leading, 1) * TOGETHER) * TOGETHER, last_first)
    within = tl.where(is_leading, item, rest - first * (lines - leading))
    count = tl.where(is_leading, batch_heads, tl.where(first == last_first, batch_heads - first, TOGETHER))
    return tl.where(is_leading, 0, leading) + within // count, first + within % count
