"""FlashAttention's options, checked under their own names."""

import math
import operator
from typing import Any, NamedTuple

import torch

from spanwise._core.checks import MAX_TOKENS, check_number, count


class Options(NamedTuple):
    """A query's position counts from the end: the last query of a request is at its last key."""

    scale: float | None
    softcap: float | None
    left: int | None
    right: int | None
    """How many keys a query sees before and after its position. None is all of them, and causal is a `right` of 0."""
    chunk: int | None
    """A query sees only the keys whose position, divided by this and rounded down, equals its own."""
    dropout: float
    deterministic: bool
    slopes: Any
    """ALiBi's, unchecked."""

    @property
    def hides_keys(self) -> bool:
        return self.left is not None or self.right is not None or self.chunk is not None


def read_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    *,
    attention_chunk: int = 0,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    alibi_slopes: Any = None,
) -> Options:
    if softmax_scale is not None and not -math.inf < check_number("softmax_scale", softmax_scale) < math.inf:
        raise ValueError(f"softmax_scale is {softmax_scale}, and must be finite")
    if not check_number("softcap", softcap) < math.inf:
        raise ValueError(f"softcap is {softcap}, and must be finite, or 0 for no cap")
    if not 0 <= check_number("dropout_p", dropout_p) < 1:
        raise ValueError(f"dropout_p is {dropout_p}, and must be at least 0 and below 1")
    left, right = (None if side < 0 else min(side, MAX_TOKENS) for side in _sides(window_size))
    chunk = min(count("attention_chunk", attention_chunk), MAX_TOKENS) or None
    cap = softcap if softcap > 0 else None
    # FlashAttention gives the slopes no gradient, and says nothing.
    slopes = alibi_slopes.detach() if isinstance(alibi_slopes, torch.Tensor) else alibi_slopes
    return Options(softmax_scale, cap, left, 0 if causal else right, chunk, dropout_p, deterministic, slopes)


def _sides(window_size: Any) -> list[Any]:
    try:
        sides = [side if isinstance(side, (int, torch.SymInt)) else operator.index(side) for side in window_size]
    except TypeError:
        sides = []
    if len(sides) != 2:
        raise TypeError(f"window_size is {window_size!r}, and must be two ints, (left, right), with -1 for no limit")
    return sides
