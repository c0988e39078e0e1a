"""Checks a pickled mask. A file may be damaged, and the kernels that plan it trust its shapes."""

import inspect
import traceback
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import is_readable, refuse, token_count
from spanwise.masks import _checks
from spanwise.masks._spans import merged


def read_state(state: Any) -> tuple[Tensor, Tensor | None, int]:
    """(spans, keep, q_len), from what `Mask.__getstate__` returned."""
    if any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(inspect.currentframe())):
        raise ValueError(
            "a Mask cannot be loaded from torch's legacy format, which reads its tensors too late; "
            "save it without _use_new_zipfile_serialization=False"
        )
    if not (isinstance(state, dict) and {"spans", "keep", "q_len"} <= state.keys()):
        raise ValueError("a stored mask must be a dict of spans, keep and q_len")
    q_len = token_count("a stored mask's q_len", state["q_len"])
    spans = _checks.spans("a stored mask's spans", state["spans"], q_len)
    if spans.shape[3] > 1 and is_readable(spans):
        rows, distinct_rows = (each.diff().sum((3, 4)) for each in (spans, merged(spans, q_len)))
        refuse("a stored mask's spans", spans, rows != distinct_rows, "a key's spans cannot overlap")
    if (keep := state["keep"]) is None:
        return spans, None, q_len
    shape = (*spans.shape[:2], q_len)
    if not (isinstance(keep, Tensor) and keep.dtype == torch.bool and keep.shape == shape):
        raise ValueError(f"a stored mask's keep must be None or a bool tensor of shape {list(shape)}")
    return spans, keep.to(spans.device), q_len
