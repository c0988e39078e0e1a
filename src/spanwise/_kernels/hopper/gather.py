"""How a warpgroup reads tokens that lie anywhere, each through its own pointer."""

from spanwise._runtime.triton_private import copy_async, gl, gluon


@gluon.constexpr_function
def _spread(tokens: int, count: int, element_bits: int) -> gl.DistributedLinearLayout:
    """Of [tokens, count] elements. A warp has 16 tokens, alone if there are 64, and a lane reads 16 bytes at once.

    Eight neighbouring lanes store to all the banks: 16-bit values as they are, and FP8 words once they are converted.
    """
    run, lanes = (3, 3) if element_bits == 16 else (2, 2)
    columns = [[0, 1 << bit] for bit in range(count.bit_length() - 1)]
    rows = [[(1 << bit) % tokens, 0] for bit in range(6)]
    in_lane = columns[:run] + columns[run + lanes :] + rows[5 - lanes : 4]
    in_warp = columns[run : run + lanes] + rows[: 5 - lanes]
    return gl.DistributedLinearLayout(in_lane, in_warp, rows[4:], [], [tokens, count])


@gluon.jit
def count_tokens(TOKENS: gl.constexpr, ELEMENT_BITS: gl.constexpr) -> gl.tensor:
    """Each is in the lanes that will read it."""
    return gl.arange(0, TOKENS, gl.SliceLayout(1, _spread(TOKENS, 64, ELEMENT_BITS)))


@gluon.jit
def elements(tokens: gl.tensor, exists: gl.tensor, COUNT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Pointers to the COUNT elements from each of `tokens`, and which of them exist."""
    LAYOUT: gl.constexpr = _spread(tokens.shape[0], COUNT, tokens.dtype.element_ty.primitive_bitwidth)
    at = gl.convert_layout(tokens, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    exists = gl.convert_layout(exists, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    return at + gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :], exists


@gluon.jit
def copy_tokens(to: gl.shared_memory_descriptor, tokens: gl.tensor, exists: gl.tensor) -> None:
    """Starts `cp.async`. What does not exist is never read, and becomes zeros."""
    at, inside = elements(tokens, exists, to.shape[1])
    copy_async(to, at, inside)
