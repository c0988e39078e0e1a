"""A mask at a glance: the fraction of visible pairs in each cell of a coarse grid. No dense tensor is made."""

from itertools import pairwise

import torch
from torch import Tensor

from spanwise.masks._plan import Plan, unpack_flags

SHADES = "·░▒▓█"
_TEXT_CELLS = 24


def _kept_before(plan: Plan) -> Tensor:
    """[B|1, Hm, Sq + 1]: how many kept rows come before each row."""
    return torch.nn.functional.pad(unpack_flags(plan.kept, plan.q_len).cumsum(2), (1, 0))


def visible_pairs(plan: Plan) -> int:
    """Summed over the planes."""
    edges = _kept_before(plan).gather(2, plan.spans.flatten(2).long())
    return int((edges[..., 1::2] - edges[..., ::2]).sum())


def coverage(plan: Plan, cells: int) -> Tensor:
    """float64 [rows, columns], for the first plane, with at most `cells` along each side."""
    plan = plan.with_data(plan.data[:1, :1].cpu())
    kept_before, spans = _kept_before(plan)[0, 0], plan.spans[0, 0].long()
    start, end = kept_before[spans].unbind(-1)
    row_cuts, key_cuts = (
        torch.arange(min(cells, n) + 1, device="cpu") * n // min(cells, n) for n in (plan.q_len, plan.k_len)
    )
    grid = []
    for first_row, end_row in pairwise(kept_before[row_cuts].tolist()):
        seen = (end.clamp(first_row, end_row) - start.clamp(first_row, end_row)).sum(1)
        grid.append(torch.nn.functional.pad(seen.cumsum(0), (1, 0))[key_cuts].diff())
    return torch.stack(grid).double() / (row_cuts.diff()[:, None] * key_cuts.diff())


def as_text(plan: Plan) -> str:
    """Only a wholly hidden cell is a dot, and only a wholly visible one is solid."""
    fraction = coverage(plan, _TEXT_CELLS)
    shades = torch.where(fraction == 1, 4, (fraction * 3).ceil()).long()
    return "\n".join("".join(2 * SHADES[shade] for shade in row) for row in shades.tolist())
