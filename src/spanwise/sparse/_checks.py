"""Checks of `sparse_attention`'s tensors. They never read values."""

import torch
from torch import Tensor

from spanwise._core.checks import (
    MAX_DIM,
    MAX_LATENT_DIM,
    MAX_TOKENS,
    check_dtype,
    check_layout,
    check_on_one_device,
    check_slot_count,
    token_count,
)
from spanwise._core.dtypes import FLOATS


def check_inputs(q: Tensor, k: Tensor, v: Tensor | None) -> None:
    keys = {"k": k} if v is None else {"k": k, "v": v}
    check_on_one_device(q=q, **keys)
    check_layout("q", q, FLOATS, batch=None, queries=None, heads=None, dim=None)
    for name, x in keys.items():
        if x.dtype != q.dtype:
            raise TypeError(f"{name} is {x.dtype}, and must match q's {q.dtype}")
    check_layout("k", k, FLOATS, batch=q.shape[0], keys=None, kv_heads=None, dim=q.shape[3])
    if v is not None:
        check_layout("v", v, FLOATS, batch=k.shape[0], keys=k.shape[1], kv_heads=k.shape[2], v_dim=None)
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"k has {k.shape[2]} heads, which does not divide q's {q.shape[2]}")
    most = MAX_LATENT_DIM if v is None else MAX_DIM
    for name, x in ({"q": q} | keys).items():
        if not 1 <= x.shape[3] <= most:
            raise ValueError(
                f"{name} has head dim {x.shape[3]}, and it must be from 1 to {MAX_DIM}, "
                f"or to {MAX_LATENT_DIM} for a latent, with v=None"
            )
        if x.shape[1] > MAX_TOKENS:
            token_count(f"{name}'s length", x.shape[1])
    check_slot_count("k", k)


def check_indices(indices: Tensor, q: Tensor, k: Tensor) -> None:
    check_on_one_device(q=q, indices=indices)
    check_dtype("indices", indices, (torch.int32, torch.int64))
    shape, kv_heads = indices.shape, k.shape[2]
    has_planes = len(shape) == 4 and (shape[2] == 1 or shape[2] == kv_heads)
    if not (len(shape) == 3 or has_planes) or shape[0] != q.shape[0] or shape[1] != q.shape[1]:
        rows = f"batch {q.shape[0]}, queries {q.shape[1]}"
        raise ValueError(
            f"indices has shape {list(shape)}, and must be [{rows}, n] or [{rows}, kv_heads {kv_heads}, n]"
        )
