"""From the products of q and k to scores, and in a backward on to probabilities; and which of those drop."""

from typing import NamedTuple

from spanwise._kernels.scores import Scoring, approximate_reciprocal, modify, times_slope
from spanwise._runtime.triton_private import gl, gluon
from spanwise.attention._alibi import with_alibi
from spanwise.attention._dropout_kernels import Dropout, draw
from spanwise.attention._sizes import Sizes
from spanwise.masks._plan_reader import TILE, tile_count


class Corner(NamedTuple):
    """Where a worker's tile of scores begins."""

    sizes: Sizes
    batch_head: gl.tensor
    row: gl.tensor
    key: gl.tensor


@gluon.jit
def corner_of(sizes: Sizes, number: gl.tensor, tile: gl.tensor, first_key: gl.tensor, ROWS: gl.constexpr) -> Corner:
    """Of a tile of rows, given its `number` among those of all the heads."""
    return Corner(sizes, number // (tile_count(sizes.q_len) * (TILE // ROWS)), tile * ROWS, first_key)


@gluon.jit
def _indices(x: gl.tensor, corner: Corner, TRANSPOSED: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of a tile's rows, and of its keys."""
    down = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    across = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return corner.row + (across if TRANSPOSED else down), corner.key + (down if TRANSPOSED else across)


@gluon.jit
def _biased(x: gl.tensor, scoring: Scoring, corner: Corner, TRANSPOSED: gl.constexpr) -> gl.tensor:
    rows, keys = _indices(x, corner, TRANSPOSED)
    return with_alibi(x, scoring, corner.sizes, corner.batch_head, rows, keys)


@gluon.jit
def score(dots: gl.tensor, scoring: Scoring, corner: Corner) -> gl.tensor:
    return _biased(modify(dots, scoring, approximate_reciprocal), scoring, corner, False)


@gluon.jit
def weigh(
    dots: gl.tensor, lse: gl.tensor, scoring: Scoring, corner: Corner, TRANSPOSED: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """(probabilities, slopes). A slope times `dprobs - delta` is the gradient of a scaled product."""
    x = modify(dots, scoring, approximate_reciprocal)
    probs = gl.exp2(_biased(x, scoring, corner, TRANSPOSED) * scoring.factor - lse)
    return probs, times_slope(probs, x, scoring)


@gluon.jit
def drop(x: gl.tensor, dropout: Dropout, corner: Corner, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """Zeroes the dropped pairs. The others still lack their boost, with which float16 could not hold a weight."""
    if dropout is not None:
        rows, keys = _indices(x, corner, TRANSPOSED)
        numbers, threshold = draw(dropout, corner.sizes, corner.batch_head, rows, keys)
        # Given a plain `where`, LLVM computes every predicate first and runs out of them.
        x = gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ge.u32 p, $2, $3; selp.f32 $0, $1, 0f00000000, p; }",
            "=f,f,r,r",
            [x, numbers, threshold],
            gl.float32,
            is_pure=True,
            pack=1,
        )
    return x


@gluon.jit
def boost(x: gl.tensor, dropout: Dropout) -> gl.tensor:
    return x if dropout is None else x * dropout.boost


@gluon.jit
def guard(dprobs: gl.tensor, slopes: gl.tensor) -> gl.tensor:
    """For a masked tile: a huge padding value can overflow `dout @ v.T`, and 0 * inf is NaN."""
    return gl.where(slopes == 0, 0.0, dprobs)
