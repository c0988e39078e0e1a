"""What the producer and its consumers have in common: their work, and the shared memory between them."""

from typing import NamedTuple

from spanwise._kernels.blocks import Strided, padded_dim
from spanwise._kernels.hopper.pipeline import Pipeline, open_pipeline
from spanwise._kernels.split_kv.partials import Partials
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._job import Cursor, Job, Task

RUN = gl.constexpr(32)
"""The most keys in a word of `Shared.present`."""


class Work(NamedTuple):
    """The loader walks the CTA's tasks, and so does the worker for few queries."""

    job: Job
    cursor: Cursor
    table: gl.tensor
    q: Strided
    k_factor: gl.tensor
    v_factor: gl.tensor
    out: gl.tensor
    lse: gl.tensor
    partials: Partials


class Shared(NamedTuple):
    keys: Pipeline
    """Carries `k` and `present`."""
    vals: Pipeline
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    """[slots, keys, words]."""
    present: gl.shared_memory_descriptor
    """int32 [slots, runs]: a bit for each key that exists. Each word has a run of the tile's keys."""


@gluon.jit
def end_of(task: Task) -> gl.tensor:
    """A task with no keys still gets one tile, all of it absent, so that it needs no case of its own."""
    return gl.maximum(task.stop, task.start + 1)


@gluon.jit
def in_elements(x: gl.tensor, strides: gl.tuple) -> Strided:
    """Strides come in units of 16 bytes, so that the compiler knows each token to be aligned."""
    words = x.to(gl.pointer_type(gl.uint16)) if x.dtype.element_ty == gl.uint8 else x
    return Strided(words, strides[0] * 8, strides[1] * 8, strides[2] * 8, gl.to_tensor(1))


@gluon.jit
def table_row_of(work: Work, task: Task) -> gl.tensor:
    return work.table + task.block.request.to(gl.int64) * work.job.pages.table_width


@gluon.constexpr_function
def tile_words(dim: int, element_bytes: int) -> int:
    """The 16-bit words of a token in shared memory. Those past its own are zeros."""
    return max(padded_dim(dim), 64) * element_bytes // 2


@gluon.constexpr_function
def _swizzled(words: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * words, 128), 16, 2)


@gluon.jit
def allocate_tiles(
    SLOTS: gl.constexpr, KEYS: gl.constexpr, WORDS: gl.constexpr, DTYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [SLOTS, KEYS, WORDS], _swizzled(WORDS))


@gluon.jit
def allocate_shared(
    SLOTS: gl.constexpr,
    KEYS: gl.constexpr,
    RUNS: gl.constexpr,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
    DTYPE: gl.constexpr,
    READERS: gl.constexpr,
) -> Shared:
    """A DTYPE of uint16 is for pairs of e4m3."""
    BYTES: gl.constexpr = 1 if DTYPE.is_int() else 2
    return Shared(
        open_pipeline(SLOTS, READERS),
        open_pipeline(SLOTS, READERS),
        allocate_tiles(SLOTS, KEYS, tile_words(DIM, BYTES), DTYPE),
        allocate_tiles(SLOTS, KEYS, tile_words(V_DIM, BYTES), DTYPE),
        gl.allocate_shared_memory(gl.int32, [SLOTS, RUNS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
