"""Block sizes: a pure function of the target, the dtype and the head dims, tuned offline."""

from typing import Literal, NamedTuple

from spanwise.platform._target import Target

Pass = Literal["forward", "dq", "dkv"]


class Blocks(NamedTuple):
    held: int
    """The tokens that a CTA owns: rows, or keys in the dK and dV pass."""
    streamed: int
    """The tokens of the other kind in one step."""
    warps: int
    stages: int


# Fastest first, as measured on an H200 at head dim 128.
_CANDIDATES = {
    "forward": [Blocks(128, 64, 8, 3), Blocks(64, 64, 4, 3), Blocks(64, 32, 4, 3), Blocks(64, 32, 4, 2)],
    "dq": [Blocks(128, 64, 8, 3), Blocks(64, 32, 4, 3), Blocks(64, 32, 4, 2)],
    "dkv": [Blocks(64, 32, 4, 3), Blocks(64, 32, 4, 2), Blocks(64, 32, 8, 2)],
}
# The same at head dim 512, for heads over 256.
_FOR_WIDE_HEADS = {
    "forward": [Blocks(64, 32, 8, 2)],
    "dq": [Blocks(32, 64, 8, 1)],
    "dkv": [Blocks(32, 32, 8, 2), Blocks(32, 32, 8, 1), Blocks(16, 16, 8, 1)],
}
_SMALL = [Blocks(32, 32, 4, 2), Blocks(32, 16, 4, 1), Blocks(16, 16, 4, 1)]


def _is_miscompiled(blocks: Blocks, dims: tuple[int, int], are_transposed: tuple[bool, bool]) -> bool:
    """Whether a forward on sm_90 could give K and V one buffer, under two swizzles.

    ptxas 12.8, which Triton 3.6 and 3.7 ship, then builds a wgmma's descriptor from a register that it never set.
    Blocks of under 64 rows use no wgmma.
    """
    k, v = (min(blocks.streamed if flag else dim, 64) for dim, flag in zip(dims, are_transposed, strict=True))
    return k != v and blocks.held >= 64


def choose_blocks(
    target: Target, step: Pass, element_bytes: int, dim: int, v_dim: int, are_transposed: tuple[bool, bool]
) -> Blocks:
    """The first candidate that fits the target's shared memory and registers.

    The dims are padded ones. `are_transposed` says whether K's tokens, and V's, lie side by side in memory.
    """
    if target.kind == "interpreter":
        # It pays for each operation, not each element. float32 keeps blocks that are smaller than a tile, as on a GPU.
        return Blocks(128, 128, 4, 1) if element_bytes == 2 else Blocks(64, 64, 4, 1)
    sums = {"forward": v_dim, "dq": dim, "dkv": dim + v_dim}[step]
    held_dims = dim if step == "forward" else dim + v_dim
    candidates = (_FOR_WIDE_HEADS if max(dim, v_dim) > 256 else _CANDIDATES)[step]
    # float32 products do not run on tensor cores, and large blocks of them only spill.
    for blocks in candidates + _SMALL if element_bytes == 2 else _SMALL:
        if target.is_hopper and step == "forward" and _is_miscompiled(blocks, (dim, v_dim), are_transposed):
            continue
        elements = blocks.held * (held_dims + blocks.streamed) + blocks.stages * blocks.streamed * (dim + v_dim)
        if elements * element_bytes + 4096 <= target.shared_bytes and blocks.held * sums <= 128 * 32 * blocks.warps:
            return blocks
    return _SMALL[-1]
