"""What the producer and its consumers have in common: their work, and the shared memory between them."""

from typing import NamedTuple

from spanwise._kernels.blocks import Strided, padded_dim
from spanwise._kernels.fp8 import factor_of
from spanwise._kernels.hopper.pipeline import Pipeline, open_pipeline
from spanwise._kernels.split_kv.partials import Partials
from spanwise._kernels.split_kv.ranges import SCAN
from spanwise._runtime.triton_private import gl, gluon
from spanwise.paged._job import Job, Task

RUN = gl.constexpr(32)
"""The most keys in a word of `Shared.present`."""


class Work(NamedTuple):
    job: Job
    table: gl.tensor
    q: Strided
    k_scale_stride: gl.tensor
    v_scale_stride: gl.tensor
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
def scan_offsets() -> gl.tensor:
    """For `open_range`."""
    return gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def factors_of(work: Work, k_scale: gl.tensor, v_scale: gl.tensor, kv_head: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of K and of V."""
    k_factor = factor_of(k_scale, work.k_scale_stride, kv_head, gl.to_tensor(1.0))
    return k_factor, factor_of(v_scale, work.v_scale_stride, kv_head, work.v_factor)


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


@gluon.constexpr_function
def _in_token_order(keys: int, words: int) -> gl.SharedLinearLayout:
    """Swizzled by 128 bytes too, but 8 whole tokens lie together. So TMA can fill a run of tokens with one box."""
    line = [[0, 1 << bit] for bit in range(6)]
    across = [[0, 1 << bit] for bit in range(6, words.bit_length() - 1)]
    down = [[1 << bit, 0] for bit in range(3, keys.bit_length() - 1)]
    return gl.SharedLinearLayout([*line, [1, 8], [2, 16], [4, 32], *across, *down], alignment=1024)


@gluon.constexpr_function
def is_filled_by_tma(layout: object) -> bool:
    return isinstance(layout, gl.SharedLinearLayout)


@gluon.jit
def allocate_tiles(
    SLOTS: gl.constexpr, KEYS: gl.constexpr, WORDS: gl.constexpr, DTYPE: gl.constexpr, BY_TMA: gl.constexpr = False
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = _in_token_order(KEYS, WORDS) if BY_TMA else _swizzled(WORDS)
    return gl.allocate_shared_memory(DTYPE, [SLOTS, KEYS, WORDS], LAYOUT)


@gluon.jit
def allocate_shared(
    SLOTS: gl.constexpr,
    KEYS: gl.constexpr,
    RUNS: gl.constexpr,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
    DTYPE: gl.constexpr,
    READERS: gl.constexpr,
    BY_TMA: gl.constexpr,
) -> Shared:
    """A DTYPE of uint16 is for pairs of e4m3."""
    BYTES: gl.constexpr = 1 if DTYPE.is_int() else 2
    return Shared(
        open_pipeline(SLOTS, READERS),
        open_pipeline(SLOTS, READERS),
        allocate_tiles(SLOTS, KEYS, tile_words(DIM, BYTES), DTYPE, BY_TMA),
        allocate_tiles(SLOTS, KEYS, tile_words(V_DIM, BYTES), DTYPE, BY_TMA),
        gl.allocate_shared_memory(gl.int32, [SLOTS, RUNS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
