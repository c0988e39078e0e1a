"""The options of attention, in one record. Schemas, saved state, back-end choice and rank checks follow from it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanwise._core.checks import cap_in_range, check_number, check_out_dtype, scale_or_default, with_positive_scale
from spanwise.platform._choice import Needs, check_backend

VARIANTS: dict[str, Any] = {"softcap": 30.0, "dropout": 0.1, "deterministic": True}
"""The options that take kernels of their own when they are set, each with a value for `precompile` to set."""
_UNSHARED = ("deterministic", "backend")
"""The options in which the ranks of one call may differ."""


class Options(NamedTuple):
    """As the user gave them, or in the form below once they are `resolved`. A new field needs a default."""

    scale: float
    """Positive."""
    softcap: float | None
    dropout: float
    out_dtype: torch.dtype
    deterministic: bool
    backend: str | None


def resolved(options: Options, q: Tensor) -> tuple[Tensor, Options]:
    """Checks what the user gave, and returns it as the ops take it, with a q that makes up for the scale's sign."""
    scale, softcap, dropout, out_dtype, deterministic, backend = options
    dtype = q.dtype
    if softcap is not None:
        softcap = cap_in_range(softcap, dtype)
    if not 0 <= check_number("dropout", dropout) < 1:
        raise ValueError(f"dropout is {dropout}, and must be at least 0 and below 1")
    check_out_dtype(out_dtype, dtype)
    if backend is not None:
        check_backend(backend, "attention")
    q, scale = with_positive_scale(q, scale_or_default(scale, q))
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    return q, Options(scale, softcap, float(dropout), out_dtype or dtype, deterministic, backend)


def needs_of(options: Options, q: Tensor, v: Tensor) -> Needs:
    features = tuple(name for name in VARIANTS if getattr(options, name))
    return Needs("attention", q.device, q.dtype, int(q.shape[3]), int(v.shape[3]), features)


def shared_by_ranks(options: NamedTuple) -> dict[str, Any]:
    return {name: value for name, value in options._asdict().items() if name not in _UNSHARED}
