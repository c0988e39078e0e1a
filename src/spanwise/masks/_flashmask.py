"""FlashMask's `startend_row_indices`, which name the hidden rows, as spans of the visible ones."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def flashmask_span_count(causal: bool, columns: int) -> int:
    counts = {(True, 1): 1, (True, 2): 2, (False, 2): 1, (False, 4): 3}
    if (causal, columns) not in counts:
        raise ValueError(
            f"startend_row_indices has {columns} values for each key, "
            f"but causal={causal} takes {'1 or 2' if causal else '2 or 4'}"
        )
    return counts[causal, columns]


def flashmask_spans(indices: Tensor, span_count: int, q_len: int) -> Tensor:
    """[B, Hm, Sk, 1|2|4] -> [B, Hm, Sk, n, 2]. The causal rule itself is left to the plan."""
    if span_count == 1:
        edges = pad(indices, (0, 2 - indices.shape[3])).flip(3)
    else:
        holes = indices.unflatten(3, (span_count - 1, 2))
        holes = torch.where(holes[..., :1] < holes[..., 1:], holes, q_len)
        # Starts and ends are sorted apart, so the span between two holes that overlap comes out empty.
        edges = pad(pad(holes.sort(3).values.flatten(3), (1, 0)), (0, 1), value=q_len)
    return edges.unflatten(3, (span_count, 2))
