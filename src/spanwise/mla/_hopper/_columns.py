"""The order of channels in shared memory, where the FP8 loader permutes them.

Eight lanes read a token's 128 contiguous bytes at once, which L1 serves faster than two runs of 64. Each then stores 16
channels in two steps, and in their own order those would conflict on the banks. So of each 128 channels, the even runs
of 8 go to the first 64 columns, and the odd runs to the rest. q takes the same order, which leaves the scores as they
are, and the workers undo it in their results. The rotated key's own tile is never permuted.
"""

from spanwise._kernels.hopper.gather import elements
from spanwise._runtime.triton_private import copy_async, gl, gluon


@gluon.jit
def to_columns(x: gl.tensor) -> gl.tensor:
    """From [rows, channels]. No data moves."""
    return x.reshape(x.shape[0], x.shape[1] // 128, 8, 2, 8).permute(0, 1, 3, 2, 4).reshape(x.shape)


@gluon.jit
def to_channels(acc: gl.tensor) -> gl.tensor:
    """The way back, for an accumulator of [rows, columns]. Only its registers are renamed."""
    x = acc.reshape(acc.shape[0], acc.shape[1] // 128, 2, 8, 8).permute(0, 1, 3, 2, 4).reshape(acc.shape)
    return gl.convert_layout(x, acc.type.layout)


@gluon.jit
def channel_in(columns: gl.tensor) -> gl.tensor:
    """In this form the compiler sees that runs of 8 stay whole."""
    return columns // 128 * 128 + columns // 8 % 8 * 16 + columns // 64 % 2 * 8 + columns % 8


@gluon.jit
def copy_permuted(to: gl.shared_memory_descriptor, tokens: gl.tensor, exists: gl.tensor) -> None:
    """As `copy_tokens`."""
    # In this layout, eight lanes still read contiguous bytes.
    LAYOUT: gl.constexpr = to_columns(elements(tokens, exists, to.shape[1])[0]).type.layout
    at = gl.convert_layout(tokens, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    inside = gl.convert_layout(exists, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    copy_async(to, at + channel_in(gl.arange(0, to.shape[1], gl.SliceLayout(0, LAYOUT)))[None, :], inside)
