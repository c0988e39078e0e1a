"""A warpgroup's weighted sums of values: [ROWS, channels] in float32, in its registers."""

from spanwise._kernels.hopper.wgmma import accumulator, by_row
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import LATENT, ROWS, Job
from spanwise.mla._results import Pieces, piece_index, row_index, store_sums, weigh
from spanwise.mla._shares import Stretch, slot_of


@gluon.constexpr_function
def _traded(channels: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout after pairs of lanes have traded, so that four store a whole sector of 16-bit values."""
    in_lane = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, channels.bit_length() - 1))]
    in_warp = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(in_lane, in_warp, [[16, 0], [32, 0]], [], [64, channels])


@gluon.jit
def zero_sums(values: gl.shared_memory_descriptor) -> gl.tensor:
    CHANNELS: gl.constexpr = values.shape[2]
    return gl.zeros([ROWS, CHANNELS], gl.float32, accumulator(CHANNELS))


@gluon.jit
def _axes(job: Job, sums: gl.tensor, FIRST: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows and channels of some sums that start at channel FIRST."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, sums.type.layout)) + job.top_row
    return rows[:, None], gl.arange(FIRST, FIRST + sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]


@gluon.jit
def store_piece(pieces: Pieces, job: Job, stretch: Stretch, sums: gl.tensor, FIRST: gl.constexpr) -> None:
    rows, dims = _axes(job, sums, FIRST)
    index = piece_index(job.slots, slot_of(stretch, job.worker, job.starts_at), rows)
    store_sums(pieces.sums, index, rows < job.shape.count, dims, sums, LATENT)


@gluon.jit
def store_result(
    out: gl.tensor, job: Job, sequence: gl.tensor, sums: gl.tensor, factors: gl.tensor, FIRST: gl.constexpr
) -> None:
    values = weigh(sums, by_row(factors, sums)[:, None])
    if out.dtype.element_ty != gl.float32:
        values = gl.convert_layout(values.to(out.dtype.element_ty), _traded(sums.shape[1]))
    rows, dims = _axes(job, values, FIRST)
    store_sums(out, row_index(job.shape, sequence, rows), rows < job.shape.count, dims, values, LATENT)
