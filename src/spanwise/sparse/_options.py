"""The options of sparse attention, in one record. Schemas and saved state follow from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.checks import (
    MAX_DIM,
    check_out_dtype,
    positive_count,
    scale_or_default,
    token_count,
    with_positive_scale,
)
from spanwise.platform._choice import check_backend


class Options(NamedTuple):
    """As the user gave them, or in the form below once they are `resolved`. A new field needs a default."""

    scale: float
    """Positive."""
    v_dim: int
    block: int
    out_dtype: torch.dtype
    deterministic: bool
    backend: str | None


def _value_dim(v_dim: int | None, k: Tensor, v: Tensor | None) -> int:
    most = min(int(k.shape[3]), MAX_DIM) if v is None else int(v.shape[3])
    if v_dim is None:
        return most
    v_dim = positive_count("v_dim", v_dim)
    if v is not None and v_dim != most:
        raise ValueError(f"v_dim is {v_dim}, but v has head dim {most}; leave v_dim out, or pass v=None for a latent")
    if v_dim > most:
        raise ValueError(f"v_dim is {v_dim}, and must be from 1 to {MAX_DIM}, and at most k's dim, {k.shape[3]}")
    return v_dim


def resolved(options: Options, q: Tensor, k: Tensor, v: Tensor | None) -> tuple[Tensor, Options]:
    """Checks what the user gave, and returns it as the ops take it, with a q that makes up for the scale's sign."""
    scale, v_dim, block, out_dtype, deterministic, backend = options
    block = token_count("block", positive_count("block", block))
    check_out_dtype(out_dtype, q.dtype)
    check_backend(backend, "sparse_attention")
    q, scale = with_positive_scale(q, scale_or_default(scale, q))
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    return q, Options(scale, _value_dim(v_dim, k, v), block, out_dtype or q.dtype, deterministic, backend)
