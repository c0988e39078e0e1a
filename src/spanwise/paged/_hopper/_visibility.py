"""Which keys of a tile each row sees, as a word of bits for each run of keys."""

from spanwise._kernels.hopper.bits import bits_between
from spanwise._kernels.pages import global_position, local_count
from spanwise._kernels.split_kv.lists import Block, end_key_of, first_key_of
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._job import Job


@gluon.jit
def visible_bits(
    job: Job,
    block: Block,
    draft_mask: gl.tensor,
    queries: gl.tensor,
    present: gl.tensor,
    runs: gl.tensor,
    first: gl.tensor,
    KEYS: gl.constexpr,
) -> gl.tensor:
    """For the tile from key `first`. `runs` has the offset of each word of `present`. The tensors broadcast."""
    start = first_key_of(job.pages, job.rule, block.first_new, queries)
    end = end_key_of(job.pages, job.rule, block.first_new, block.queries, queries)
    bits = bits_between(start, end, first + runs) & present
    if draft_mask is not None:
        row = draft_mask + block.request * job.draft_stride + queries.to(gl.int64) * job.rule.draft_size
        new = gl.where(block.queries <= job.rule.draft_size, block.queries, 0)
        stop = gl.minimum(local_count(job.pages, block.first_new + new), first + KEYS)
        for key in range(gl.maximum(local_count(job.pages, block.first_new), first), stop):
            is_hidden = gl.load(row + (global_position(job.pages, key) - block.first_new)) == 0
            bits &= ~gl.where(is_hidden, bits_between(key, key + 1, first + runs), 0)
    return bits
