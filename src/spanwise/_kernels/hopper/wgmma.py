"""A warpgroup's matrix products (wgmma), and the layouts of their accumulators."""

from spanwise._runtime.triton_private import gl, gluon, warpgroup_mma

PART = gl.constexpr(64)
"""The rows or keys of a tile that one worker owns."""


@gluon.constexpr_function
def accumulator(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """Each warp has 16 rows."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def by_warp(registers: list[list[int]], lanes: list[list[int]], warps: int, columns: int) -> gl.DistributedLinearLayout:
    """Another layout in which each warp has 16 rows."""
    down = [[rows, 0] for rows in (16, 32, 64) if rows < 16 * warps]
    return gl.DistributedLinearLayout(registers, lanes, down, [], [16 * warps, columns])


@gluon.constexpr_function
def by_lane(warps: int) -> gl.DistributedLinearLayout:
    """Of [rows, 4]: one value for each of the four lanes that hold a row of an accumulator."""
    return by_warp([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], warps, 4)


BY_LANE = gl.constexpr(by_lane(4))


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    """An accumulator of all the warps of the caller's partition."""
    return gl.zeros([16 * gl.num_warps(), COLUMNS], gl.float32, accumulator(COLUMNS, gl.num_warps()))


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each row, in the lanes that hold that row of `like`. No data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def scale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * by_row(factors, x)[:, None]


@gluon.constexpr_function
def _rescaling(count: int) -> str:
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + (i & 2)}; " for i in range(count))
    return f"""{{
        .reg .pred p, q;
        setp.eq.f32 p, ${2 * count}, 0f3F800000;
        setp.eq.f32 q, ${2 * count + 2}, 0f3F800000;
        and.pred p, p, q;
        vote.sync.all.pred p, p, -1;
        @p bra.uni done;
        {products}
        done:
    }}"""


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def rescale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """`scale_rows` for an accumulator. A warp whose factors are all 1 skips the work; Gluon has no such branch."""
    COUNT: gl.constexpr = x.shape[1] // 2
    operands = [x, by_row(factors, x)[:, None]]
    return gl.inline_asm_elementwise(_rescaling(COUNT), _in_place(COUNT), operands, gl.float32, False, COUNT)


@gluon.jit
def narrow(x: gl.tensor, DTYPE: gl.constexpr, IS_PINNED: gl.constexpr = False) -> gl.tensor:
    """Rounds an accumulator to 16 bits, two columns to a word; the odd columns' words are unused.

    A loop can carry this as it is. It would split a 16-bit tensor into halves of registers, and join them each turn.
    With IS_PINNED the compiler may not move the work into a later branch.
    """
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(
        CONVERT + " $0, $3, $2; mov.b32 $1, 0;", "=r,=r,f,f", [x], gl.int32, is_pure=not IS_PINNED, pack=2
    )


@gluon.jit
def as_words(x: gl.tensor) -> gl.tensor:
    """A 16-bit operand in the form that `narrow` returns."""
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_operand(words: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """What `narrow` returned, as the left operand of a product with `right`. No data moves."""
    x = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], right.dtype, is_pure=True, pack=2)
    SUMS: gl.constexpr = accumulator(right.shape[1], gl.num_warps())
    return gl.convert_layout(x, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts `left @ right`, for a worker's 64 rows. `left` may be in shared memory too."""
    COLUMNS: gl.constexpr = right.shape[1]
    unused = gl.zeros([PART, COLUMNS], gl.float32, accumulator(COLUMNS))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def only_tile(tiles: gl.shared_memory_descriptor, step: gl.tensor, slot: gl.tensor = 0) -> gl.shared_memory_descriptor:
    """A loop's one tile, by an index that seems to vary. Otherwise its wgmma descriptors are hoisted, and spill."""
    return tiles.index(slot + (step >> 31))


@gluon.jit
def unknown_zero() -> gl.tensor:
    """An index that does the same, where the compiler knows the step's sign or there is no step."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)
