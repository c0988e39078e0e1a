"""Masks as words of bits, so that hiding a score costs one select."""

from spanwise._runtime.triton_private import gl, gluon


@gluon.jit
def bits_between(start: gl.tensor, end: gl.tensor, first: gl.tensor) -> gl.tensor:
    """Bit r is set if start <= first + r < end. PTX defines a shift by 32 or more, as Triton's << does not."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 a, b; shl.b32 a, -1, $1; shl.b32 b, -1, $2; not.b32 b, b; and.b32 $0, a, b; }",
        "=r,r,r",
        [gl.maximum(start - first, 0), gl.maximum(end - first, 0)],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def select(x: gl.tensor, word: gl.tensor, bit: gl.tensor, otherwise: gl.tensor) -> gl.tensor:
    """x where `word` has `bit`. Given a plain `where`, LLVM computes every predicate first and runs out of them."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, $4, p; }",
        "=f,f,r,r,f",
        [x, word, bit, otherwise],
        gl.float32,
        is_pure=True,
        pack=1,
    )
