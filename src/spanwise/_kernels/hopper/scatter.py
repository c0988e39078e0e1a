"""Shared memory by address, for histograms and compaction. Gluon has no such access before Triton 3.8.

Triton does not see these, so the caller orders them with barriers. No element may lie in two threads.
"""

from spanwise._runtime.triton_private import gl, gluon


@gluon.constexpr_function
def _reserving(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@gluon.jit
def reserve_words(COUNT: gl.constexpr) -> gl.tensor:
    """The address of that many 32-bit words, beside the memory that Triton allocates. They may take up to 48 KiB."""
    return gl.inline_asm_elementwise(_reserving(COUNT), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def exchange(ACT: gl.constexpr, at: gl.tensor, values: gl.tensor) -> gl.tensor:
    """An atomic, which returns what was there."""
    ASM: gl.constexpr = "atom.shared." + ACT + " $0, [$1], $2;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r,~{memory}", [at, values], gl.int32, is_pure=False, pack=1)


@gluon.jit
def increment(at: gl.tensor) -> None:
    ASM: gl.constexpr = "red.shared.add.u32 [$1], 1; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(ASM, "=r,r,~{memory}", [at], gl.int32, is_pure=False, pack=1)


@gluon.jit
def scatter(at: gl.tensor, values: gl.tensor, is_due: gl.tensor) -> None:
    ASM: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; mov.b32 $0, 0; }"
    operands = [at, values, is_due.to(gl.int32)]
    gl.inline_asm_elementwise(ASM, "=r,r,r,r,~{memory}", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def read_word(at: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r,~{memory}", [at], gl.int32, False, 1)


@gluon.jit
def read_fours(at: gl.tensor) -> gl.tensor:
    """Each thread's addresses are in aligned runs of four words."""
    ASM: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(ASM, "=r,=r,=r,=r,r,r,r,r,~{memory}", [at], gl.int32, is_pure=False, pack=4)


@gluon.jit
def clear_fours(at: gl.tensor) -> None:
    ASM: gl.constexpr = "mov.b32 $0, 0; st.shared.v4.b32 [$4], {$0, $0, $0, $0};"
    gl.inline_asm_elementwise(ASM, "=&r,=r,=r,=r,r,r,r,r,~{memory}", [at], gl.int32, is_pure=False, pack=4)
