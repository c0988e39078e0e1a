"""What a public call does with `placement=`, before and after its op."""

from typing import Any

import torch
from torch import Tensor

from spanwise._comm.link import is_checking, values_of
from spanwise._core.checks import refuse_dtensor
from spanwise.attention._checks import check_shards
from spanwise.attention._options import shared_by_ranks
from spanwise.context_parallel._ops import compare_calls
from spanwise.context_parallel._placement import Placement
from spanwise.context_parallel._state import unbound
from spanwise.masks._mask import Mask


def check_placement(placement: Any) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a Placement, as sw.place returns, not {type(placement).__name__}")


def padded_shards(
    call: str, placement: Any, mask: Any, options: Any, shards: dict[str, Any], **shared: Any
) -> list[Any]:
    """The ranks compare their calls before any other check, so that one which fails leaves none waiting."""
    check_placement(placement)
    for name, x in (shards | shared).items():
        refuse_dtensor(name, x)
    axes = {name: 2 if name.endswith("lse") else 1 for name in shards}
    padded = {name: placement._padded(x, axes[name]) for name, x in shards.items()}
    if not torch.compiler.is_compiling() and is_checking():
        arguments = padded | shared
        backward = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments.values())
        facts = {"masked": mask is not None, "backward": backward} | arguments | shared_by_ranks(options)
        if "alibi_slopes" in facts:
            facts["alibi_slopes"] = values_of(facts["alibi_slopes"])
        compare_calls(placement._handle, call, getattr(mask, "_handle", None), **facts)
    for name, x in shards.items():
        placement._check_given(name, x, axes[name])
    return list(padded.values())


def check_own_tokens(q: Tensor, k: Tensor, placement: Placement, k_name: str = "k") -> None:
    """For the calls that select keys, which some models take from a shorter sequence."""
    shard = len(placement._positions)
    if q.shape[1] == shard and k.shape[1] != shard:
        raise ValueError(
            f"{k_name} has {k.shape[1]} tokens, and needs the {shard} that placement.shard gives each rank of "
            f"{placement.length}. For keys that are not the placement's tokens, such as compressed ones, leave "
            "placement out and pass all the keys, from an all-gather whose backward sums over the ranks"
        )
    check_shards(q, k, shard, placement.length)


def handle_of(mask: Mask | None) -> Tensor | None:
    if mask is not None and mask._handle is None:
        raise unbound()
    return None if mask is None else mask._handle


def as_given(placement: Placement, out: Tensor, lse: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """With the tokens of the `q` that the caller gave."""
    return placement._as_given(out, 1, 0, q.shape[1]), placement._as_given(lse, 2, -torch.inf, q.shape[1])
