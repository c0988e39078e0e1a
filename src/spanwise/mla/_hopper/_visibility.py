"""Which keys of a tile each row sees, as 64 bits a row. Most tiles need none of this."""

from spanwise._kernels.pages import global_position, local_count
from spanwise._kernels.softmax import INF
from spanwise._kernels.split_kv.ranges import Split
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import KEYS, Job
from spanwise.mla._sequences import block_of, draft_rows, queries_of


@gluon.jit
def seen_by_all(job: Job, lengths: gl.tensor, drafts: gl.tensor, causal: gl.tensor, split: Split) -> gl.tensor:
    """The count of keys before the first that a rule may hide."""
    count = split.count
    if lengths is not None:
        block = block_of(job.lists, lengths, job.shape, split.sequence)
        if drafts is not None:
            count = local_count(job.pages, block.first_new)
        else:
            count = gl.where(causal != 0, local_count(job.pages, block.first_new + block.first_query + 1), count)
    return count


@gluon.jit
def visible_keys(
    job: Job,
    lengths: gl.tensor,
    drafts: gl.tensor,
    causal: gl.tensor,
    split: Split,
    rows: gl.tensor,
    first: gl.tensor,
    present: gl.tensor,
    BOX: gl.constexpr,
) -> gl.tensor:
    """int64 [rows]."""
    bits = gl.full(rows.shape, present, gl.int64, rows.type.layout)
    if lengths is not None:
        block = block_of(job.lists, lengths, job.shape, split.sequence)
        queries, new, is_causal = queries_of(block, job.shape, rows), block.first_new, causal != 0
        if drafts is not None:
            at, applies = draft_rows(job.lists, drafts, block, queries)
            end = gl.minimum(local_count(job.pages, new + gl.where(applies, block.queries, 0)), first + KEYS)
            for key in range(gl.maximum(local_count(job.pages, new), first), end):
                is_hidden = gl.load(at + (global_position(job.pages, key) - new)) == 0
                bits &= ~(is_hidden.to(gl.int64) << (key - first))
            is_causal &= ~applies
        count = gl.maximum(local_count(job.pages, queries + new + 1) - first, 0).to(gl.int64)
        bits = gl.where(is_causal & (count < KEYS), bits & ((1 << count) - 1), bits)
    return _follow_last_box(bits, split.stop - first, BOX) if BOX > 0 else bits


@gluon.jit
def hide(scores: gl.tensor, bits: gl.tensor) -> gl.tensor:
    # One shift brings a lane's own columns to fixed places.
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
    words = gl.where(columns < 32, bits.to(gl.int32)[:, None], (bits >> 32).to(gl.int32)[:, None]) >> (columns & 6)
    return gl.where(words & (1 << (columns & 25)) != 0, scores, -INF)


@gluon.jit
def _follow_last_box(bits: gl.tensor, count: gl.tensor, BOX: gl.constexpr) -> gl.tensor:
    """Keeps the first `count` bits, and moves those of an unfinished box to its end."""
    count = gl.minimum(gl.maximum(count, 0), KEYS).to(gl.int64)
    whole = gl.minimum(count // BOX * BOX, KEYS - 1)
    last = (bits >> whole) & ((1 << (count - whole)) - 1)
    return gl.where(count == KEYS, bits, bits & ((1 << whole) - 1) | last << (whole + (-count & (BOX - 1))))
