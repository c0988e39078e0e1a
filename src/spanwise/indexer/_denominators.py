"""What each head's attention weights are divided by, in the loss's target."""

import torch
from torch import Tensor


def log_denominators(lse: Tensor, other_lse: Tensor | None) -> Tensor:
    """All are [..., heads]. The target is scaled to sum to 1, so a row's heads may share any factor.

    This one makes the head with the most say sum to 1, so that a dominant sink or window underflows nothing.
    """
    if other_lse is None:
        return lse
    total = torch.logaddexp(lse, other_lse)
    most = (lse - total).nan_to_num(nan=-torch.inf, neginf=-torch.inf).amax(-1, keepdim=True)
    return total + most.nan_to_num(neginf=0.0)
