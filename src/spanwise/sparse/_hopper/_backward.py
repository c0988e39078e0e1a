"""The backward of a latent in one kernel. A CTA takes 64 heads of one token, and walks its list 64 keys at a time."""

from spanwise._runtime.triton_private import gl, gluon
from spanwise.sparse._hopper._key_worker import key_worker
from spanwise.sparse._hopper._query_workers import query_worker
from spanwise.sparse._hopper._shared import HEADS, KEYS, LATENT, Job, Rows, allocate_shared
from spanwise.sparse._hopper._sweep import join


@gluon.jit(
    do_not_specialize=["q_token", "q_head", "k_token", "dout_token", "dout_head", "is_sorted", "heads", "width"],
    do_not_specialize_on_alignment=["lse", "deltas"],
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
    out: gl.tensor,
    lse: gl.tensor,
    deltas: gl.tensor,
    dq: gl.tensor,
    terms: gl.tensor,
    heads: gl.int32,
    width: gl.int32,
    scale: gl.float32,
    sweep_state: gl.tensor,
    is_sorted: gl.int32,
    DIM: gl.constexpr,
    ADDS: gl.constexpr,
) -> None:
    """Strides are in units of 16 bytes. `terms` is the sums, or without ADDS the records."""
    shared, blocks = allocate_shared(DIM, q.dtype.element_ty), (heads + (HEADS - 1)) // HEADS
    row, block = (gl.program_id(0) // blocks).to(gl.int64), gl.program_id(0) % blocks
    count = gl.load(counts + row)
    tiles = (count + (KEYS - 1)) // KEYS
    sweep = join(sweep_state, slots + row * width, count, tiles, is_sorted)
    job = Job(row, block * HEADS, heads, slots + row * width, count, tiles, sweep.first_tile)
    queries, keys = Rows(q + row * q_token * 8, q_head), Rows(k, k_token)
    douts, results = Rows(dout + row * dout_token * 8, dout_head), (out, lse, deltas)
    if not ADDS:
        terms += (row * blocks + block) * width * DIM
    gl.warp_specialize(
        [
            (query_worker, (shared, job, sweep, queries, keys, douts, results, dq, scale, gl.constexpr(0))),
            (query_worker, (shared, job, sweep, queries, keys, douts, results, dq, scale, gl.constexpr(1))),
            (key_worker, (shared, job, terms, sweep.prefetches, DIM, ADDS)),
        ],
        [4, 4],
        # The score worker gets the registers that are left of 504.
        [192, 88] if DIM > LATENT else [200, 104],
    )
