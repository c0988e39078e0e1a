"""Block sizes: a pure function of the target, the dtype, the head dims and the group's size, tuned offline."""

from typing import Literal, NamedTuple

from spanwise.platform._target import Target

Pass = Literal["forward", "dq", "rows", "blocks"]


class Blocks(NamedTuple):
    rows: int
    """Heads of a token, or in the pass by blocks, of several."""
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# Largest first. Only those that MiniMax's and Qwen4's shapes take were tuned, on Hopper.
_CANDIDATES = {
    "forward": [
        Blocks(64, 64, 4, 3),
        Blocks(64, 32, 8, 2),
        Blocks(32, 32, 4, 3),
        Blocks(16, 32, 1, 3),
        Blocks(16, 32, 2, 3),
        Blocks(16, 32, 4, 3),
    ],
    "dq": [
        Blocks(64, 64, 4, 3),
        Blocks(32, 32, 4, 3),
        Blocks(16, 32, 1, 3),
        Blocks(16, 32, 2, 3),
        Blocks(16, 32, 4, 3),
    ],
    "rows": [Blocks(64, 32, 8, 2), Blocks(32, 32, 8, 2), Blocks(16, 32, 4, 2), Blocks(16, 16, 8, 2)],
    "blocks": [
        Blocks(64, 128, 8, 1),
        Blocks(32, 64, 4, 2),
        Blocks(32, 64, 8, 2),
        Blocks(32, 32, 4, 2),
        Blocks(32, 32, 8, 1),
        Blocks(64, 16, 4, 2),
        Blocks(32, 16, 4, 2),
    ],
}
_SMALLEST = Blocks(16, 16, 8, 1)


class Shape(NamedTuple):
    """Its dims are padded ones."""

    element_bytes: int
    dim: int
    v_dim: int
    loaded: int
    """The channels of a key with its value."""
    most: int
    """The heads of a group, or in the pass by blocks the keys of a block."""


def _held(step: Pass, blocks: Blocks, shape: Shape) -> tuple[int, int]:
    """About what a CTA holds: (floats in registers, elements in shared memory)."""
    (rows, keys, _, stages), (_, dim, v_dim, loaded, _) = blocks, shape
    if step == "blocks":
        return keys * (dim + v_dim), (keys + stages * rows) * loaded + 2 * rows * (keys + dim)
    operands = rows * (dim if step == "forward" else dim + v_dim)
    sums, terms = rows * (v_dim if step == "forward" else dim), keys * dim if step == "rows" else 0
    # With one or two warps, each keeps q and dout in its registers.
    return sums + terms + operands // 2 * (blocks.warps < 4), operands + keys * (rows + stages * loaded) + 2 * terms


def choose_blocks(target: Target, step: Pass, shape: Shape) -> Blocks:
    """The first candidate that fits the target's shared memory and registers, and is not mostly padding."""
    if target.kind == "interpreter":
        return Blocks(64, 64, 4, 1) if step == "blocks" else Blocks(16, 128, 4, 1)
    # ptxas 12.8 can miscompile a wgmma whose buffer serves two swizzles. Under 64 rows and keys there is no wgmma.
    widest = 32 if target.is_hopper and min(shape.dim, 64) != min(shape.v_dim, 64) else 128
    if target.kind == "cuda" and target.arch in range(100, 120):
        # Those products keep their sums in tensor memory, which five at once outgrow.
        widest = 32 if step in ("rows", "blocks") or shape.dim > 256 else widest
    # float32 products do not run on tensor cores, and large blocks of them only spill.
    for blocks in _CANDIDATES[step] if shape.element_bytes == 2 else []:
        floats, elements = _held(step, blocks, shape)
        fits = elements * shape.element_bytes + 4096 <= target.shared_bytes and floats <= 128 * 32 * blocks.warps
        size = blocks.keys if step == "blocks" else blocks.rows
        if fits and size < 2 * max(shape.most, 16) and max(blocks.rows, blocks.keys) <= widest:
            return blocks
    return _SMALLEST
