"""FlashInfer's all-to-all for decode, through a workspace that all the ranks see. Bad arguments raise as it does."""

from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import check_are_tensors
from spanwise.collectives._fifo import fifo_exchange_op, open_fifos
from spanwise.collectives._fifo._protocol import WIDEST, row_words
from spanwise.compat._paddle_bridge import takes_paddle

__all__ = ["decode_cp_a2a_alltoall", "decode_cp_a2a_init_workspace", "decode_cp_a2a_workspace_size"]


def decode_cp_a2a_workspace_size(cp_size: int) -> int:
    """The bytes in each rank's row of the workspace."""
    if not isinstance(cp_size, int) or cp_size < 1:
        raise RuntimeError(f"cp_size is {cp_size!r}, and must be a positive int")
    return 8 * row_words(cp_size)


@takes_paddle
def decode_cp_a2a_init_workspace(workspace: Tensor, cp_rank: int, cp_size: int, *, timeout: float = 600.0) -> None:
    """Clears this rank's row. Every rank calls it once, and none exchanges until all have returned.

    Args:
        workspace: int64 [cp_size, n], whose rows every rank can read and write.
        timeout: the seconds that this rank's exchanges wait for a peer.
    """
    _check_workspace(workspace, cp_rank, cp_size)
    if not 0 < timeout <= 1e9:
        raise RuntimeError(f"timeout is {timeout}, and must be above 0 and at most 1e9 seconds")
    open_fifos(workspace, cp_rank, timeout)


@takes_paddle
def decode_cp_a2a_alltoall(
    partial_o: Tensor,
    softmax_stats: Tensor,
    workspace: Tensor,
    cp_rank: int,
    cp_size: int,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Rank r's `out[..., p, :]` is rank p's `in[..., r, :]`, bit for bit, for both tensors.

    Args:
        partial_o: [..., cp_size, D], in float16 or bfloat16.
        softmax_stats: [..., cp_size, S], in float32, with S even.
        enable_pdl: ignored.
    """
    _check_workspace(workspace, cp_rank, cp_size)
    _check_message("partial_o", partial_o, (torch.float16, torch.bfloat16), workspace)
    _check_message("softmax_stats", softmax_stats, (torch.float32,), workspace)
    shape = list(softmax_stats.shape)
    if shape[:-1] != list(partial_o.shape[:-1]) or shape[-1] < 2 or shape[-1] % 2:
        raise RuntimeError(
            f"softmax_stats has shape {shape}, and must have partial_o's {list(partial_o.shape[:-1])} "
            "before a last axis that is even and at least 2"
        )
    out, stats = fifo_exchange_op([partial_o.detach(), softmax_stats.detach()], workspace, cp_rank)
    return out, stats


def _check_workspace(workspace: Any, cp_rank: Any, cp_size: Any) -> None:
    check_are_tensors(workspace=workspace)
    words = decode_cp_a2a_workspace_size(cp_size) // 8
    if not isinstance(cp_rank, int) or not 0 <= cp_rank < cp_size:
        raise RuntimeError(f"cp_rank is {cp_rank!r}, and must be an int from 0 to {cp_size - 1}")
    if workspace.dtype != torch.int64 or workspace.ndim != 2 or len(workspace) != cp_size or workspace.shape[1] < words:
        raise RuntimeError(
            f"workspace is {workspace.dtype} {list(workspace.shape)}, and must be int64 [{cp_size}, at least {words}]"
        )
    if workspace.stride(1) != 1 or (cp_size > 1 and workspace.stride(0) < words):
        raise RuntimeError(f"workspace has strides {workspace.stride()}, and needs contiguous rows that do not overlap")


def _check_message(name: str, x: Any, dtypes: tuple[torch.dtype, ...], workspace: Tensor) -> None:
    check_are_tensors(**{name: x})
    if x.dtype not in dtypes:
        raise RuntimeError(f"{name} is {x.dtype}, and must be {' or '.join(str(dtype) for dtype in dtypes)}")
    if x.ndim < 2 or x.shape[-2] != len(workspace) or x.shape[-1] > WIDEST:
        raise RuntimeError(f"{name} has shape {list(x.shape)}, and must be [..., {len(workspace)}, at most {WIDEST:,}]")
    if x.device != workspace.device:
        raise RuntimeError(f"{name} is on {x.device}, and must be on the workspace's device, {workspace.device}")
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires a gradient, which this call has not; spanwise.exchange is differentiable")
