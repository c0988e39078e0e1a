"""Copies of scattered tokens into a tile, with `cp.async`."""

from spanwise._runtime.triton_private import copy_async, gl, gluon


@gluon.constexpr_function
def _by_line(width: int, warps: int) -> gl.BlockedLayout:
    """A lane copies 16 bytes at once, and up to eight lanes a token's line of 128."""
    lanes = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def by_thread(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def spread(tokens: gl.tensor, exists: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """One thread finds a token, and hands its address to those that copy it. It is 0 for one that does not exist."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, _by_line(WIDTH, gl.num_warps()))
    return gl.convert_layout(gl.where(exists, tokens.to(gl.int64), 0), LAYOUT)


@gluon.jit
def copy_tokens(to: gl.shared_memory_descriptor, addresses: gl.tensor, WORDS: gl.constexpr) -> None:
    words = gl.arange(0, to.shape[1], gl.SliceLayout(0, _by_line(to.shape[1], gl.num_warps())))[None, :]
    starts = gl.multiple_of(addresses.to(gl.pointer_type(to.dtype)), 16)
    copy_async(to, starts[:, None] + words, (addresses != 0)[:, None] & (words < WORDS))
