"""The back end in plain PyTorch: one matrix product for the factor, then butterflies for the power of two.

Its calls take `rows`, [count, width] with any strides, and fill contiguous results.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from spanwise._kernels.torch_fp8 import scale_blocks
from spanwise.hadamard._matrices import factor
from spanwise.hadamard._problem import Rotation

# Elements at a time. A CPU's stay in its cache through every butterfly; other devices want few launches.
_CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**24
_SHORTEST_RUN = 128
"""PyTorch's loops are slow over fewer adjacent elements."""
_BFLOAT16_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def transform(rows: Tensor, rotation: Rotation, out: Tensor) -> None:
    for chunk, sums in _rotated_chunks(rows, rotation):
        out[chunk].view(sums.shape).copy_(sums)


def quantize(rows: Tensor, rotation: Rotation, power_of_two: bool, values: Tensor, scales: Tensor) -> None:
    """`values` is [count, width], and `scales` is [count, blocks]."""
    for chunk, sums in _rotated_chunks(rows, rotation):
        quantize_sums(sums, rows.dtype, power_of_two, values[chunk], scales[chunk])


def quantize_sums(sums: Tensor, dtype: torch.dtype, power_of_two: bool, values: Tensor, scales: Tensor) -> None:
    """`sums` are rotated rows, of an input in `dtype`."""
    # Rounding to the input's dtype gives the bits of a transform and a separate quantiser.
    rounded = sums.to(dtype).float()
    if dtype == torch.float16:
        rounded = torch.where(rounded.isinf(), sums, rounded)
    blocks = rounded.reshape(len(sums), scales.shape[1], -1)
    scaled, steps = scale_blocks(blocks, power_of_two)
    values.view(blocks.shape).copy_(scaled)
    scales.copy_(steps)


def _rotated_chunks(rows: Tensor, rotation: Rotation) -> Iterator[tuple[slice, Tensor]]:
    """Some rows, and their results as [rows, order, width / order] in the sums' dtype. The next chunk overwrites it."""
    (count, width), order = rows.shape, rotation.order
    size, dtype = width // order, torch.promote_types(rows.dtype, torch.float32)
    step = (_CPU_CHUNK if rows.is_cpu else DEVICE_CHUNK) // width
    scratch = rows.new_empty(2, min(step, count) * width, dtype=dtype)
    matrix = None
    if order > 1:
        matrix = _host_factor(order, rows.is_cuda).to(rows.device, non_blocking=rows.is_cuda).to(dtype)
        matrix = matrix.T if rotation.transposed else matrix

    for start in range(0, count, step):
        chunk = slice(start, start + step)
        # With the factor's axis first, one product serves all the rows.
        source = rows[chunk].unflatten(1, (order, size)).transpose(0, 1)
        data, spare = scratch[:, : source.numel()]
        data.view(source.shape).copy_(source)
        if matrix is not None:
            _multiply(matrix, data.view(order, -1), _BFLOAT16_PARTS.get(rows.dtype, 1), spare.view(order, -1))
            data, spare = spare, data
        yield chunk, _sylvester(data, spare, size).mul_(rotation.scale).view(source.shape).transpose(0, 1)


@functools.cache
def _host_factor(order: int, is_pinned: bool) -> Tensor:
    """Kept on the host: a copy kept on a GPU would belong to the stream, or the graph's pool, of its first call."""
    matrix = torch.from_numpy(factor(order)).float()
    return matrix.pin_memory() if is_pinned else matrix


def _multiply(matrix: Tensor, columns: Tensor, part_count: int, out: Tensor) -> None:
    """`out = matrix @ columns`, which it overwrites.

    A process may let float32 products round their operands to TF32 or bfloat16, so the columns go in as a sum of parts
    that bfloat16 holds exactly. Autocast skips calls that are given their output.
    """
    heads = []
    for _ in range(part_count - 1):
        heads.append((columns.view(torch.int32) & -(2**16)).view(torch.float32))
        columns.sub_(heads[-1])
    torch.mm(matrix, columns, out=out)
    for head in reversed(heads):
        out.addmm_(matrix, head)


def _sylvester(data: Tensor, spare: Tensor, size: int) -> Tensor:
    """Transforms each run of `size` elements. Both flat buffers are overwritten, and one is returned."""
    if size == 1:
        return data
    # Close pairs are added in a transposed copy, where they are far apart.
    near = min(size, _SHORTEST_RUN)
    spare.view(near, -1).copy_(data.view(-1, near).T)
    spare, data = _butterflies(spare, data, near, len(data) // near)
    data.view(-1, near).copy_(spare.view(near, -1).T)
    return _butterflies(data, spare, size // near, near)[0]


def _butterflies(data: Tensor, spare: Tensor, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """Transforms the middle axis of [-1, size, stride]. Returns the buffer with the result, then the other."""
    for stage in range(size.bit_length() - 1):
        first, second = data.view(-1, 2, stride << stage).unbind(1)
        sums, differences = spare.view(-1, 2, stride << stage).unbind(1)
        torch.add(first, second, out=sums)
        torch.sub(first, second, out=differences)
        data, spare = spare, data
    return data, spare
