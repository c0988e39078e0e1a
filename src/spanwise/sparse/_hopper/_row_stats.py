"""The two numbers that the backward needs of each query row. Its workers find them while their first copies land."""

from spanwise._kernels.hopper.gather import count_tokens, elements
from spanwise._kernels.softmax import INF, backward_stats
from spanwise._runtime.triton_private import gl, gluon
from spanwise.sparse._hopper._shared import HEADS, LATENT, SCORES, Job, Rows

_PIECE = gl.constexpr(128)


@gluon.jit
def _find_deltas(job: Job, out: gl.tensor, dout: Rows) -> gl.tensor:
    """`sum(out * dout)`. `out` may be in float32."""
    heads = job.first_head + count_tokens(HEADS, 16)
    outs, douts = out + (job.row * job.heads + heads) * LATENT, dout.data + heads.to(gl.int64) * dout.stride * 8
    deltas = gl.full([HEADS], 0.0, gl.float32, heads.type.layout)
    for first in gl.static_range(0, LATENT, _PIECE):
        at, exists = elements(douts + first, heads < job.heads, _PIECE)
        starts = gl.convert_layout(outs + first, gl.SliceLayout(1, at.type.layout), assert_trivial=True)
        products = gl.load(
            starts[:, None] + gl.arange(0, _PIECE, gl.SliceLayout(0, at.type.layout))[None, :], exists, 0.0
        )
        products = products.to(gl.float32) * gl.load(at, exists, 0.0).to(gl.float32)
        deltas += gl.convert_layout(gl.sum(products, 1), heads.type.layout, assert_trivial=True)
    return gl.convert_layout(deltas, gl.SliceLayout(1, SCORES))


@gluon.jit
def find_stats(job: Job, results: gl.tuple, dout: Rows, HALF_INDEX: gl.constexpr) -> gl.tensor:
    """The half of `backward_stats` that a worker needs."""
    out, lse, deltas = results
    heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, SCORES))
    at, exists = job.row * job.heads + heads, heads < job.heads
    row_lse = gl.load(lse + at, exists, -INF)
    if HALF_INDEX == 0:
        stat = backward_stats(row_lse, row_lse)[0]
    else:
        dlses = gl.load(deltas + at, exists, 0.0)
        stat = backward_stats(row_lse, _find_deltas(job, out, dout) - dlses)[1]
        gl.store(deltas + at, stat, exists)
    return stat
