"""A worker's accumulator, its weighted sums of values: [ROWS, channels] in float32, in its registers."""

from spanwise._kernels.hopper.wgmma import accumulator, by_row
from spanwise._kernels.split_kv.partials import Partials, normalize, partial_index, row_index, store_acc
from spanwise._kernels.split_kv.ranges import Split, partial_of
from spanwise._runtime.triton_private import gl, gluon
from spanwise.mla._hopper._shared import LATENT, ROWS, Job, dequantized
from spanwise.mla._sequences import place_of


@gluon.constexpr_function
def _traded(channels: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout after pairs of lanes have traded, so that four store a whole sector of 16-bit values."""
    in_lane = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, channels.bit_length() - 1))]
    in_warp = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(in_lane, in_warp, [[16, 0], [32, 0]], [], [64, channels])


@gluon.jit
def zero_acc(values: gl.shared_memory_descriptor) -> gl.tensor:
    CHANNELS: gl.constexpr = values.shape[2]
    return gl.zeros([ROWS, CHANNELS], gl.float32, accumulator(CHANNELS))


@gluon.jit
def _axes(job: Job, acc: gl.tensor, FIRST: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows and channels of an accumulator that starts at channel FIRST."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout)) + job.first_row
    return rows[:, None], gl.arange(FIRST, FIRST + acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]


@gluon.jit
def store_partial(partials: Partials, job: Job, split: Split, acc: gl.tensor, FIRST: gl.constexpr) -> None:
    rows, dims = _axes(job, acc, FIRST)
    index = partial_index(job.max_partials, partial_of(split, job.cta, job.metadata_offset), rows)
    store_acc(partials.acc, index, rows < job.shape.count, dims, dequantized(job, acc), LATENT)


@gluon.jit
def store_result(
    out: gl.tensor, job: Job, sequence: gl.tensor, acc: gl.tensor, factors: gl.tensor, FIRST: gl.constexpr
) -> None:
    values = normalize(acc, by_row(dequantized(job, factors), acc)[:, None])
    if out.dtype.element_ty != gl.float32:
        values = gl.convert_layout(values.to(out.dtype.element_ty), _traded(acc.shape[1]))
    rows, dims = _axes(job, values, FIRST)
    shape, sequence, origin = place_of(job.lists, job.shape, sequence)
    store_acc(out, row_index(shape, sequence, origin + rows), origin + rows < shape.count, dims, values, LATENT)
