"""The host's part of split-KV: the grids, and scratch for the partials."""

from typing import Any, NamedTuple

import torch

from spanwise._kernels.split_kv.combine import COMBINE_ROWS
from spanwise._kernels.split_kv.partials import INVARIANT_OFFSET, METADATA_WORDS, STATS_WORDS, Outputs, Partials, Rows
from spanwise.platform._target import Target

SPLIT_ARGUMENTS = ["tokens", "heads", "row_count", "max_partials", "metadata_offset", "sequences", "ctas"]
"""The integers that the attention kernel takes after `Outputs` and `Partials`. It should specialise on none."""

_COMBINE_CTAS = 3
"""For each partial and block of rows."""
_INVARIANT_ROWS, _MAX_INVARIANT_SPLITS = 256, 16


class Launch(NamedTuple):
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


def invariant_splits(rows: int) -> int:
    """The splits of a sequence under batch invariance. Their rows in all are bounded, and so is their memory."""
    return min(max(_INVARIANT_ROWS // rows, 1), _MAX_INVARIANT_SPLITS)


def split_launches(
    target: Target,
    outputs: Outputs,
    shape: Rows,
    sequences: int,
    *,
    row_blocks: int,
    resident_ctas: int,
    fixed_splits: int | None,
) -> tuple[Launch, Launch | None]:
    """For the attention kernel, and for the combine kernel if one may be needed.

    Args:
        row_blocks: the blocks of a sequence's rows. A CTA takes one, and each has `ctas` CTAs, which divide the keys.
        resident_ctas: how many CTAs of the attention kernel can run at once.
        fixed_splits: for batch invariance, the CTAs of each sequence. None balances the whole batch.
    """
    out, rows = outputs.out, shape.count
    if fixed_splits is None:
        ctas = metadata_offset = max(resident_ctas // row_blocks, 1)
        max_partials = 2 * ctas if ctas > 1 else 0
    else:
        ctas, metadata_offset = sequences * fixed_splits, INVARIANT_OFFSET.value
        max_partials = ctas if fixed_splits > 1 else 0
    partials = Partials(
        out.new_empty(rows, max_partials, out.shape[-1], dtype=torch.float32),
        out.new_empty(rows, max_partials, STATS_WORDS.value, dtype=torch.float32),
        out.new_empty(metadata_offset + ctas, METADATA_WORDS.value, dtype=torch.int32),
    )
    common = (outputs, partials, *shape, max_partials)
    attend = Launch((ctas * row_blocks,), (*common, metadata_offset, sequences, ctas))
    if not max_partials:
        return attend, None
    combine_ctas = 1 if target.kind == "interpreter" else _COMBINE_CTAS
    return attend, Launch((max_partials, -(-rows // COMBINE_ROWS.value), combine_ctas), common)
