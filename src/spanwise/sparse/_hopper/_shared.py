"""What the backward's three warpgroups have in common: their token, and the shared memory between them."""

from typing import NamedTuple

from spanwise._kernels.hopper.pipeline import Pipeline, open_one_way, open_pipeline
from spanwise._kernels.hopper.warp_sync import opaque
from spanwise._kernels.hopper.wgmma import accumulator
from spanwise._runtime.triton_private import fence_async_shared, gl, gluon

HEADS, KEYS = gl.constexpr(64), gl.constexpr(64)
LATENT, HALF, ROPE = gl.constexpr(512), gl.constexpr(256), gl.constexpr(64)
SCORES = gl.constexpr(accumulator(KEYS.value))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


class Rows(NamedTuple):
    """A token's heads, or all the keys. The stride is in units of 16 bytes, so that rows are known to be aligned."""

    data: gl.tensor
    stride: gl.tensor


class Job(NamedTuple):
    row: gl.tensor
    """int64."""
    first_head: gl.tensor
    heads: gl.tensor
    slots: gl.tensor
    count: gl.tensor
    """The row's list, and its length."""
    tiles: gl.tensor
    first_tile: gl.tensor
    """The steps take the list's tiles in a circle, from this one."""


class Shared(NamedTuple):
    """Nothing has a second slot, for want of room. Each tile is [1, heads or keys, channels]."""

    q: gl.tuple
    k: gl.tuple
    """The latent's halves, then the rope if there is one."""
    dout: gl.tuple
    probs: gl.shared_memory_descriptor
    dscores: gl.shared_memory_descriptor
    """Both are [1, HEADS, KEYS]. `dscores` includes the scale."""
    loaded: gl.tuple
    """A one-way `Pipeline` from each worker, for its parts of k. The first messages carry q and dout too."""
    has_probs: Pipeline
    """From the score worker to the other. The key worker frees it."""
    has_dscores: Pipeline
    """To the score worker and the key worker, which frees it."""


@gluon.jit
def _tile(COLUMNS: gl.constexpr, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [1, 64, COLUMNS], _SWIZZLED)


@gluon.jit
def _parts(DIM: gl.constexpr, DTYPE: gl.constexpr) -> gl.tuple:
    halves = _tile(HALF, DTYPE), _tile(HALF, DTYPE)
    return halves + (_tile(ROPE, DTYPE),) if DIM > LATENT else halves  # noqa: RUF005 (Gluon has no starred tuple)


@gluon.jit
def allocate_shared(DIM: gl.constexpr, DTYPE: gl.constexpr) -> Shared:
    q, k, dout = _parts(DIM, DTYPE), _parts(DIM, DTYPE), _parts(LATENT, DTYPE)
    probs, dscores, loaded = _tile(KEYS, DTYPE), _tile(KEYS, DTYPE), (open_one_way(1), open_one_way(1))
    shared = Shared(q, k, dout, probs, dscores, loaded, open_pipeline(1, READERS=1), open_pipeline(1, READERS=1))
    fence_async_shared()
    return shared


@gluon.jit
def first_key(job: Job, step: gl.tensor) -> gl.tensor:
    """Of a step's tile, in the list."""
    # Without `opaque`, each of a lane's keys gets an induction variable, and they spill.
    tile = opaque(step) + job.first_tile
    return gl.where(tile < job.tiles, tile, tile - job.tiles) * KEYS


@gluon.jit
def list_tile(job: Job, step: gl.tensor, keys: gl.tensor) -> gl.tensor:
    """The slots of a step's keys, or -1 past the list's end."""
    first = first_key(job, step)
    return gl.load(job.slots + first + keys, keys < job.count - first, -1)
