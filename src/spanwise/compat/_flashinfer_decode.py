"""FlashInfer's all-to-all for decode, alone and with the merge that follows. Bad arguments raise as it does."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spanwise._comm.group import find_group, ranks_of
from spanwise._core.checks import check_are_tensors, check_on_one_device
from spanwise.collectives._exchange import exchange, merge_across
from spanwise.collectives._fifo import fifo_exchange_op, open_fifos
from spanwise.collectives._fifo._protocol import WIDEST, row_words
from spanwise.compat._paddle_bridge import takes_paddle

_GROUP = "_spanwise_group"


def decode_cp_a2a_workspace_size(cp_size: int) -> int:
    """The bytes in each rank's row of the workspace."""
    if not isinstance(cp_size, int) or cp_size < 1:
        raise RuntimeError(f"cp_size is {cp_size!r}, and must be a positive int")
    return 8 * row_words(cp_size)


def decode_cp_a2a_allocate_mnnvl_workspace(mapping: Any, *, mnnvl_config: Any = None) -> Tensor:
    """A workspace for ranks that are processes of `torch.distributed`, which all call this. It only names their group.

    Args:
        mapping: FlashInfer's `Mapping`, or anything with its `cp_rank` and `cp_group`, a list of global ranks.
        mnnvl_config: FlashInfer's `MnnvlConfig`. If it has a `comm_backend`, the mapping's ranks are that one's.
    """
    members, group = list(mapping.cp_group), None
    if len(members) > 1:
        if not dist.is_initialized():
            raise RuntimeError(f"mapping has {len(members)} ranks, which need torch.distributed.init_process_group")
        if (backend := getattr(mnnvl_config, "comm_backend", None)) is not None:
            everyone = backend.allgather(dist.get_rank())
            members = [everyone[rank] for rank in members]
        if members != sorted(members) or members[mapping.cp_rank] != dist.get_rank():
            raise RuntimeError(
                f"mapping's context-parallel group is {members}, which must rise, and have this process's rank, "
                f"{dist.get_rank()}, at its cp_rank, {mapping.cp_rank}"
            )
        is_whole = len(members) == dist.get_world_size()
        group = dist.group.WORLD if is_whole else dist.new_group(members, use_local_synchronization=True)
    workspace = torch.zeros((), dtype=torch.int64, device="cpu").expand(len(members), row_words(len(members)))
    setattr(workspace, _GROUP, group)
    return workspace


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
    if not hasattr(workspace, _GROUP):
        open_fifos(workspace, cp_rank, timeout)


@takes_paddle
def decode_cp_a2a_alltoall(
    partial_o: Tensor,
    softmax_stats: Tensor,
    workspace: Tensor,
    cp_rank: int,
    cp_size: int,
    enable_pdl: bool | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Rank r's `out[..., p, :]` is rank p's `in[..., r, :]`, bit for bit, for both tensors.

    Args:
        partial_o: [..., cp_size, D], in float16 or bfloat16.
        softmax_stats: [..., cp_size, S], in float32, with S even.
        enable_pdl: ignored.
        out: two tensors like the inputs, into which the results are copied.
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
    if out is not None:
        _check_out(out, partial_o, softmax_stats)
    messages = [partial_o.detach(), softmax_stats.detach()]
    if hasattr(workspace, _GROUP):
        values, stats = exchange(*messages, group=getattr(workspace, _GROUP))
    else:
        values, stats = fifo_exchange_op(messages, workspace, cp_rank)
    return (values, stats) if out is None else (out[0].copy_(values), out[1].copy_(stats))


def decode_cp_a2a_lse_reduce_create_workspace(
    max_tokens: int, local_heads: int, cp_size: int, head_dim: int, dtype: torch.dtype, group: Any
) -> Tensor:
    """An empty tensor that stands for the group, or for its name. Spanwise keeps its own memory, for any sizes."""
    group = find_group("group", group) if isinstance(group, str) else group
    if (size := ranks_of(group).size) != cp_size:
        raise ValueError(f"cp_size is {cp_size}, but the group has {size} rank(s)")
    workspace = torch.empty(0, dtype=torch.uint8)
    setattr(workspace, _GROUP, group)
    return workspace


def decode_cp_a2a_lse_reduce(
    partial_o: Tensor, partial_lse: Tensor, workspace: Tensor, cp_rank: int, cp_size: int, lse_mode: str = "base2"
) -> Tensor:
    """Rank r gets the merge of all the ranks' `partial_o[..., r, :]`, which is [..., D].

    Args:
        partial_lse: float32 [..., cp_size]. Where it is infinite or NaN, this rank saw no key.
        lse_mode: its base, "base2" or "basee".
    """
    if lse_mode not in ("base2", "basee"):
        raise ValueError(f"lse_mode is {lse_mode!r}, and must be 'base2' or 'basee'")
    if not hasattr(workspace, _GROUP):
        raise ValueError("workspace must be the tensor that decode_cp_a2a_lse_reduce_create_workspace returned")
    _check_place(group := getattr(workspace, _GROUP), cp_rank, cp_size)
    check_on_one_device(partial_o=partial_o, partial_lse=partial_lse)
    if partial_lse.shape != partial_o.shape[:-1] or partial_lse.shape[-1:] != (cp_size,):
        shapes = f"{list(partial_o.shape)} and {list(partial_lse.shape)}"
        raise RuntimeError(
            f"partial_o and partial_lse are {shapes}, and must be [..., {cp_size}, D] and [..., {cp_size}]"
        )
    rows, dim = math.prod(partial_lse.shape[:-1]), partial_o.shape[-1]
    lse = partial_lse.masked_fill(partial_lse.isnan(), -torch.inf) * (math.log(2) if lse_mode == "base2" else 1)
    merged, _ = merge_across(partial_o.reshape(rows, 1, cp_size, dim), lse.reshape(rows, cp_size, 1), group)
    return merged.view(*partial_lse.shape[:-1], dim)


def _check_place(group: Any, cp_rank: int, cp_size: int) -> None:
    ranks = ranks_of(group)
    if (cp_rank, cp_size) != (ranks.rank, ranks.size):
        raise RuntimeError(f"cp_rank is {cp_rank} of {cp_size}, but in the group it is {ranks.rank} of {ranks.size}")


def _check_out(out: Any, *inputs: Tensor) -> None:
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise RuntimeError("out must be a pair of tensors, like partial_o and softmax_stats")
    for index, (x, like) in enumerate(zip(out, inputs, strict=True)):
        check_are_tensors(**{f"out[{index}]": x})
        seen, needed = (f"{each.dtype} {list(each.shape)} on {each.device}" for each in (x, like))
        if seen != needed:
            raise RuntimeError(f"out[{index}] is {seen}, and must be {needed}")


def _check_workspace(workspace: Any, cp_rank: Any, cp_size: Any) -> None:
    check_are_tensors(workspace=workspace)
    words = decode_cp_a2a_workspace_size(cp_size) // 8
    if not isinstance(cp_rank, int) or not 0 <= cp_rank < cp_size:
        raise RuntimeError(f"cp_rank is {cp_rank!r}, and must be an int from 0 to {cp_size - 1}")
    if workspace.dtype != torch.int64 or workspace.ndim != 2 or len(workspace) != cp_size or workspace.shape[1] < words:
        raise RuntimeError(
            f"workspace is {workspace.dtype} {list(workspace.shape)}, and must be int64 [{cp_size}, at least {words}]"
        )
    if hasattr(workspace, _GROUP):
        _check_place(getattr(workspace, _GROUP), cp_rank, cp_size)
    elif workspace.stride(1) != 1 or (cp_size > 1 and workspace.stride(0) < words):
        raise RuntimeError(f"workspace has strides {workspace.stride()}, and needs contiguous rows that do not overlap")


def _check_message(name: str, x: Any, dtypes: tuple[torch.dtype, ...], workspace: Tensor) -> None:
    check_are_tensors(**{name: x})
    if x.dtype not in dtypes:
        raise RuntimeError(f"{name} is {x.dtype}, and must be {' or '.join(str(dtype) for dtype in dtypes)}")
    if x.ndim < 2 or x.shape[-2] != len(workspace) or x.shape[-1] > WIDEST:
        raise RuntimeError(f"{name} has shape {list(x.shape)}, and must be [..., {len(workspace)}, at most {WIDEST:,}]")
    if x.device != workspace.device and not hasattr(workspace, _GROUP):
        raise RuntimeError(f"{name} is on {x.device}, and must be on the workspace's device, {workspace.device}")
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires a gradient, which this call has not; spanwise.exchange is differentiable")
