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


# Fastest first, as measured on an H100.
_CANDIDATES = {
    "forward": [
        Blocks(64, 64, 4, 3),
        Blocks(64, 32, 8, 2),
        Blocks(32, 32, 4, 3),
        Blocks(16, 32, 1, 3),
        Blocks(16, 32, 4, 3),
    ],
    "dq": [Blocks(64, 64, 4, 3), Blocks(32, 32, 4, 3), Blocks(16, 32, 1, 3), Blocks(16, 32, 4, 3)],
    "rows": [Blocks(64, 32, 8, 2), Blocks(32, 32, 8, 2), Blocks(16, 32, 4, 2), Blocks(16, 16, 8, 2)],
    "blocks": [
        Blocks(64, 128, 8, 2),
        Blocks(32, 64, 4, 2),
        Blocks(32, 64, 8, 2),
        Blocks(32, 32, 4, 2),
        Blocks(32, 32, 8, 1),
    ],
}
_SMALLEST = Blocks(16, 16, 8, 1)


def choose_blocks(
    target: Target, step: Pass, element_bytes: int, dim: int, v_dim: int, loaded: int, most: int
) -> Blocks:
    """The first candidate that fits the target's shared memory and registers, and is not mostly padding.

    The dims are padded ones, and `loaded` is what a key takes with its value. `most` is the heads of a group, or in
    the pass by blocks the keys of a block.
    """
    if target.kind == "interpreter":
        return Blocks(64, 64, 4, 1) if step == "blocks" else Blocks(16, 128, 4, 1)
    # float32 products do not run on tensor cores, and large blocks of them only spill.
    for blocks in _CANDIDATES[step] if element_bytes == 2 else []:
        rows, keys, warps, stages = blocks
        if step == "blocks":
            size, sums, elements = keys, keys * (dim + v_dim), (keys + stages * rows) * loaded + 2 * rows * (keys + dim)
        else:
            size, sums = rows, rows * v_dim if step == "forward" else rows * dim + (step == "rows") * keys * dim
            elements = rows * (dim + keys) + stages * keys * loaded + (step != "forward") * rows * v_dim
            elements += (step == "rows") * 2 * keys * dim
        fits = elements * element_bytes + 4096 <= target.shared_bytes and sums <= 128 * 32 * warps
        if fits and size < 2 * max(most, 16):
            return blocks
    return _SMALLEST
