"""The Hopper MLA kernel. The sums of 64 rows outgrow one warpgroup's registers, so two share the channels.

The *scorer* takes a tile's scores and softmax, and hands the weights to its *partner*. A third part loads.
With at most 16 rows, the one warpgroup of `_narrow.py` does the work of both.
"""

from spanwise._kernels.blocks import Strided
from spanwise._kernels.pdl import pdl_wait
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._boxes import load_boxes
from spanwise.mla._hopper._gather import gather
from spanwise.mla._hopper._narrow import attend_few
from spanwise.mla._hopper._partner import follow
from spanwise.mla._hopper._scorer import score
from spanwise.mla._hopper._shared import KEYS, ROWS, Job, Shared, allocate_shared
from spanwise.mla._hopper._widen import widen
from spanwise.mla._pages import Pages
from spanwise.mla._results import Outputs, Pieces, Rows
from spanwise.mla._shares import SCAN, open_share
from spanwise.mla._split import unspecialized


@gluon.jit
def _in_elements(x: gl.tensor, batch: gl.tensor, token: gl.tensor, head: gl.tensor) -> Strided:
    """Strides come in units of 16 bytes, so that the compiler knows each token to be aligned."""
    UNIT: gl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    return Strided(x, batch * UNIT, token * UNIT, head * UNIT, gl.to_tensor(1))


@gluon.jit
def _load(
    shared: Shared,
    job: Job,
    lengths: gl.tensor,
    listings: gl.tensor,
    q: gl.tensor,
    cache: gl.tensor,
    steps: gl.tuple,
    BOX: gl.constexpr,
) -> None:
    if BOX > 0:
        load_boxes(shared, job, lengths, listings, q, cache)
    else:
        queries, keys = _in_elements(q, steps[0], steps[1], steps[2]), _in_elements(cache, steps[3], steps[4], steps[4])
        if cache.dtype.element_ty == gl.uint8:
            widen(shared, job, lengths, listings, queries, keys)
        else:
            gather(shared, job, lengths, listings, queries, keys)


@gluon.jit(**unspecialized("q_entry", "q_token", "q_head", "cache_page", "cache_token"))
def attend_kernel(
    q: gl.tensor,
    cache: gl.tensor,
    q_entry: gl.int64,
    q_token: gl.int64,
    q_head: gl.int64,
    cache_page: gl.int64,
    cache_token: gl.int64,
    listings: gl.tensor,
    lengths: gl.tensor,
    draft_mask: gl.tensor,
    outputs: Outputs,
    pieces: Pieces,
    tokens: gl.int32,
    heads: gl.int32,
    row_count: gl.int32,
    slots: gl.int32,
    starts_at: gl.int32,
    sequences: gl.int32,
    workers: gl.int32,
    causal: gl.int32,
    pages: gl.int32,
    page_size: gl.int32,
    listed: gl.int32,
    rank: gl.int32,
    world_size: gl.int32,
    interleave: gl.int32,
    scale: gl.float32,
    BLOCK: gl.constexpr,
    BOX: gl.constexpr,
    IS_FP8: gl.constexpr,
) -> None:
    """With a BOX, q and the cache are descriptors. Else their strides are in units of 16 bytes.

    A program takes BLOCK rows. The other arguments are as in the portable kernel.
    """
    shared = allocate_shared(BLOCK, q.dtype if BOX > 0 else q.dtype.element_ty, IS_FP8)
    paging, blocks = Pages(pages, page_size, listed, rank, world_size, interleave), (row_count + BLOCK - 1) // BLOCK
    # Neighbouring programs read the same keys, which L2 then serves.
    worker, top_row = gl.program_id(0) // blocks, gl.program_id(0) % blocks * BLOCK
    pdl_wait()
    lanes = gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 32], [32], [4], [0]))
    share = open_share(paging, lengths, sequences, worker, workers, starts_at, lanes, KEYS)
    job = Job(share, paging, Rows(tokens, heads, row_count), worker, slots, starts_at, top_row)
    steps = (q_entry, q_token, q_head, cache_page, cache_token)
    out, lse, top = outputs.out, outputs.lse, outputs.top

    # A tuple that holds None or a constant cannot be named, or nested in these, under Triton 3.6.
    LOADER_WARPS: gl.constexpr = 1 if BOX > 0 else 4
    if BLOCK == ROWS:
        # The partner gets the registers that are left of 504. With any fewer, ptxas serialises the products.
        gl.warp_specialize(
            [
                (follow, (shared, job, lengths, out, pieces)),
                (score, (shared, job, lengths, draft_mask, causal, scale, out, lse, top, outputs.sinks, pieces, BOX)),
                (_load, (shared, job, lengths, listings, q, cache, steps, BOX)),
            ],
            [4, LOADER_WARPS],
            [208, 136] if IS_FP8 else [240, 32 if BOX > 0 else 40],
        )
    else:
        gl.warp_specialize(
            [
                (
                    attend_few,
                    (shared, job, lengths, draft_mask, causal, scale, out, lse, top, outputs.sinks, pieces, BOX),
                ),
                (_load, (shared, job, lengths, listings, q, cache, steps, BOX)),
            ],
            [LOADER_WARPS],
            [136],
        )
