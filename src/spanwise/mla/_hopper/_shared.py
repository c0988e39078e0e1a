"""What the MLA kernel's producer and consumers have in common: their job, and the shared memory between them."""

from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import Pipeline, open_pipeline
from spanwise._kernels.pages import Pages
from spanwise._kernels.split_kv.partials import Rows
from spanwise._kernels.split_kv.ranges import Range, Split, range_in_turn
from spanwise._runtime.triton_private import fence_async_shared, gl, gluon
from spanwise.mla import _format
from spanwise.mla._sequences import next_of

ROWS, KEYS = gl.constexpr(64), gl.constexpr(64)
FEW_ROWS = gl.constexpr(16)
LATENT, ROPE = gl.constexpr(_format.LATENT), gl.constexpr(_format.DIM - _format.LATENT)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_WHOLE_IN_EACH_LANE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class Job(NamedTuple):
    """Each producer and consumer walks the CTA's range by itself."""

    kv_range: Range
    pages: Pages
    shape: Rows
    cta: gl.tensor
    max_partials: gl.tensor
    metadata_offset: gl.tensor
    first_row: gl.tensor
    lists: gl.tuple
    """As in `_sequences.py`."""
    cache_scale: gl.tuple
    """That of a plain FP8 cache, or empty. Its tiles hold the values without it, and so exactly."""
    turns: gl.tuple
    """(stride, sequences) if the CTAs may take whole sequences in turn, or empty. With a stride of 0 they do not."""
    extra: gl.tuple
    """As in `_sources.py`."""


class Tiles(NamedTuple):
    """Each is [slots, keys or rows, channels]. The score worker sums `low`, and the value worker `high`."""

    low: gl.shared_memory_descriptor
    rope: gl.tuple
    """One, or none where the whole key is the value."""
    high: gl.tuple
    """In parts, since a block is a power of two. q has none if the score worker holds them in registers."""


class Shared(NamedTuple):
    queries: Pipeline
    low: Pipeline
    """Carries `k.low`, `k.rope` and `present`. The score worker frees it."""
    high: Pipeline
    """Carries `k.high`, or a q that is to be held. The last to read a message frees it."""
    weights: Pipeline
    """To the value worker. Carries `p` and `factors`, and at the end of a whole sequence `factors` alone."""
    q: Tiles
    k: Tiles
    present: gl.shared_memory_descriptor
    """int32 [slots, 4]: a bit for each key that exists, 16 to a word."""
    p: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    """float32 [ROWS]: what to multiply the accumulators by."""
    votes: gl.shared_memory_descriptor
    """int32 [2, 4]: for even and odd steps, whether each of the score worker's warps asks for a rescale."""


@gluon.jit
def _tiles(
    SLOTS: gl.constexpr, TOKENS: gl.constexpr, WIDTH: gl.constexpr, DTYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [SLOTS, TOKENS, WIDTH], _SWIZZLED)


@gluon.jit
def allocate_shared(BLOCK: gl.constexpr, DTYPE: gl.constexpr, IS_FP8: gl.constexpr, HAS_ROPE: gl.constexpr) -> Shared:
    """For blocks of BLOCK rows. There is room for a third slot if q is small, or mostly held in registers.

    The FP8 cache's loader needs those registers itself.
    """
    IS_TIGHT: gl.constexpr = IS_FP8 and BLOCK == ROWS
    if IS_TIGHT:
        k_high: gl.tuple = (_tiles(2, KEYS, 256, DTYPE),)
        q_high: gl.tuple = (_tiles(1, BLOCK, 256, DTYPE),)
    else:
        k_high = _tiles(3, KEYS, 256, DTYPE), _tiles(3, KEYS, 128, DTYPE)
        q_high = (_tiles(1, BLOCK, 256, DTYPE), _tiles(1, BLOCK, 128, DTYPE)) if BLOCK == FEW_ROWS else ()
    LOW: gl.constexpr = 256 if IS_TIGHT else 128
    q = Tiles(_tiles(1, BLOCK, LOW, DTYPE), (_tiles(1, BLOCK, ROPE, DTYPE),) if HAS_ROPE else (), q_high)
    k = Tiles(_tiles(2, KEYS, LOW, DTYPE), (_tiles(2, KEYS, ROPE, DTYPE),) if HAS_ROPE else (), k_high)
    queries = open_pipeline(1, READERS=1)
    shared = Shared(
        queries,
        open_pipeline(k.low.shape[0], READERS=1),
        open_pipeline(k.high[0].shape[0], READERS=1),
        # Few rows have no value worker, and a barrier must not go unused.
        queries if BLOCK == FEW_ROWS else open_pipeline(1, READERS=1),
        q,
        k,
        gl.allocate_shared_memory(gl.int32, [k.low.shape[0], 4], _PLAIN),
        gl.allocate_shared_memory(DTYPE, [BLOCK, KEYS], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.int32, [2, 4], _PLAIN),
    )
    fence_async_shared()
    return shared


@gluon.jit
def take_split(job: Job, lengths: gl.tensor, kv_range: Range) -> tuple[Split, Range]:
    split, rest = next_of(job.lists, job.pages, lengths, job.extra, kv_range, KEYS)
    if len(job.turns):  # noqa: SIM102 (one is known when compiling)
        if job.turns[0] > 0:
            rest = range_in_turn(split.sequence + job.turns[0], job.turns[1])
    return split, rest


@gluon.jit
def dequantized(job: Job, x: gl.tensor) -> gl.tensor:
    """For what is linear in the cache's values."""
    return x * job.cache_scale[0] if len(job.cache_scale) else x


@gluon.jit
def end_of(split: Split) -> gl.tensor:
    """A split with no keys still gets one tile, all of it absent, so that it needs no case of its own."""
    return gl.maximum(split.stop, split.start + 1)


@gluon.jit
def high_turn(shared: Shared, step: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """The messages in `high` before a tile's, after `step` tiles and `turn` splits. A held q is one of them."""
    return step + turn + 1 if len(shared.q.high) == 0 else step


@gluon.jit
def take_keys(pipeline: Pipeline, turn: gl.tensor, BOX: gl.constexpr) -> gl.tensor:
    """`Pipeline.take`, before a product. What TMA did not write needs a fence, and a loader's would stall its reads."""
    slot = pipeline.take(turn)
    if BOX == 0:
        fence_async_shared()
    return slot


@gluon.jit
def read_present(shared: Shared, slot: gl.tensor) -> gl.tensor:
    words = shared.present.index(slot).load(_WHOLE_IN_EACH_LANE).to(gl.int64)
    return gl.sum(words << (gl.arange(0, 4, _WHOLE_IN_EACH_LANE) * 16), 0)


@gluon.jit
def is_rescaling(shared: Shared, step: gl.tensor) -> gl.tensor:
    return gl.max(shared.votes.index(step & 1).load(_WHOLE_IN_EACH_LANE), 0) != 0
