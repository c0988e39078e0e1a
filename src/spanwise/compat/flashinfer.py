"""The collectives of `flashinfer.comm`: the fused all-reduce, the all-gather matmul and the all-to-all for decode."""

from typing import Any

from torch import Tensor

from spanwise._core.checks import check_layout, check_on_one_device
from spanwise._core.dtypes import FLOATS
from spanwise.collectives import _matmul
from spanwise.compat._flashinfer_decode import (
    decode_cp_a2a_allocate_mnnvl_workspace,
    decode_cp_a2a_alltoall,
    decode_cp_a2a_init_workspace,
    decode_cp_a2a_lse_reduce,
    decode_cp_a2a_lse_reduce_create_workspace,
    decode_cp_a2a_workspace_size,
)
from spanwise.compat._flashinfer_fusion import allreduce_fusion
from spanwise.compat._flashinfer_patterns import AllReduceFusionPattern
from spanwise.compat._flashinfer_scales import QuantizationSFLayout
from spanwise.compat._flashinfer_workspace import (
    AllReduceFusionWorkspace,
    TorchDistBackend,
    create_allreduce_fusion_workspace,
)
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.compat._paddle_groups import as_torch_group

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "QuantizationSFLayout",
    "TorchDistBackend",
    "all_gather_matmul",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "decode_cp_a2a_allocate_mnnvl_workspace",
    "decode_cp_a2a_alltoall",
    "decode_cp_a2a_init_workspace",
    "decode_cp_a2a_lse_reduce",
    "decode_cp_a2a_lse_reduce_create_workspace",
    "decode_cp_a2a_workspace_size",
]


@takes_paddle
def all_gather_matmul(inp: Tensor, w: Tensor, group: Any, *, backend: str = "auto", verbose: bool = False) -> Tensor:
    """Joins the ranks' `inp` [M, K], and multiplies that by this rank's `w` [K, N]. The result is [ranks * M, N].

    Args:
        group: a process group, or a Paddle group.
        backend: "auto" or "cake", which are the same here.
        verbose: ignored.
    """
    if backend not in ("auto", "cake"):
        raise ValueError(f"backend is {backend!r}, and must be 'auto' or 'cake'")
    check_on_one_device(inp=inp, w=w)
    check_layout("inp", inp, FLOATS, M=None, K=None)
    check_layout("w", w, FLOATS, K=inp.shape[1], N=None)
    return _matmul.all_gather_matmul(inp, w, as_torch_group(group))
