"""The backward of a latent in one kernel. A CTA takes 64 heads of one token, and walks its list 64 keys at a time."""

from spanwise._runtime.triton_private import gl, gluon
from spanwise.sparse._hopper._key_worker import key_worker
from spanwise.sparse._hopper._query_workers import Rows, query_worker
from spanwise.sparse._hopper._shared import HEADS, LATENT, Job, allocate_shared


@gluon.jit(
    do_not_specialize=["q_token", "q_head", "k_token", "dout_token", "dout_head", "first_row", "heads", "width"],
    do_not_specialize_on_alignment=["shifts", "deltas"],
)
def backward_kernel(
    q: gl.tensor,
    k: gl.tensor,
    dout: gl.tensor,
    q_token: gl.int64,
    q_head: gl.int64,
    k_token: gl.int64,
    dout_token: gl.int64,
    dout_head: gl.int64,
    slots: gl.tensor,
    counts: gl.tensor,
    shifts: gl.tensor,
    deltas: gl.tensor,
    dq: gl.tensor,
    terms: gl.tensor,
    heads: gl.int32,
    width: gl.int32,
    scale: gl.float32,
    first_row: gl.int32,
    DIM: gl.constexpr,
    ADDS: gl.constexpr,
) -> None:
    """Strides are in units of 16 bytes. `terms` is the sums, or without ADDS the records."""
    shared, blocks = allocate_shared(DIM, q.dtype.element_ty), (heads + (HEADS - 1)) // HEADS
    row, block = (first_row + gl.program_id(0) // blocks).to(gl.int64), gl.program_id(0) % blocks
    job = Job(row, block * HEADS, heads, slots + row * width, gl.load(counts + row))
    queries, keys = Rows(q + row * q_token * 8, q_head), Rows(k, k_token)
    douts = Rows(dout + row * dout_token * 8, dout_head)
    if not ADDS:
        terms += (row * blocks + block) * width * DIM
    gl.warp_specialize(
        [
            (query_worker, (shared, job, queries, keys, douts, shifts, dq, scale, gl.constexpr(0))),
            (query_worker, (shared, job, queries, keys, douts, deltas, dq, scale, gl.constexpr(1))),
            (key_worker, (shared, job, terms, DIM, ADDS)),
        ],
        [4, 4],
        # The score worker gets the registers that are left of 504.
        [192, 88] if DIM > LATENT else [200, 104],
    )
