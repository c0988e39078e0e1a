"""Block sizes: a pure function of the target, the dtype and the head dims, tuned offline."""

from typing import Literal, NamedTuple

from spanwise.platform._target import Target

Pass = Literal["forward", "dq", "dkv"]


class Blocks(NamedTuple):
    held: int
    """The tokens that a program owns: rows, or keys in the dK and dV pass."""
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
_SMALL = [Blocks(32, 32, 4, 2), Blocks(32, 16, 4, 1), Blocks(16, 16, 4, 1)]


def choose_blocks(target: Target, step: Pass, element_bytes: int, dim: int, v_dim: int) -> Blocks:
    """The first candidate that fits the target's shared memory and registers. The dims are padded ones."""
    if target.kind == "interpreter":
        # It pays for each operation, not each element. float32 keeps blocks that are smaller than a tile, as on a GPU.
        return Blocks(128, 128, 4, 1) if element_bytes == 2 else Blocks(64, 64, 4, 1)
    sums = {"forward": v_dim, "dq": dim, "dkv": dim + v_dim}[step]
    held_dims = dim if step == "forward" else dim + v_dim
    # float32 products do not run on tensor cores, and large blocks of them only spill.
    for blocks in _CANDIDATES[step] + _SMALL if element_bytes == 2 else _SMALL:
        elements = blocks.held * (held_dims + blocks.streamed) + blocks.stages * blocks.streamed * (dim + v_dim)
        if elements * element_bytes + 4096 <= target.shared_bytes and blocks.held * sums <= 128 * 32 * blocks.warps:
            return blocks
    return _SMALL[-1]
