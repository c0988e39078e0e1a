"""Checks a pickled mask. A file may be damaged, and the kernels that plan it trust its shapes."""

import inspect
import traceback
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import is_readable, refuse, token_count
from spanwise._runtime import torch_private
from spanwise.masks import _checks
from spanwise.masks._spans import merged


def _check_format() -> None:
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if (absent := torch_private.lacking(torch_private.is_legacy_load)) is not None:
        if any(frame.f_globals.get("__name__") == torch.load.__module__ for frame in frames):
            absent.warn("a stored Mask without checking that its file is not in torch's legacy format")
    elif any(map(torch_private.is_legacy_load, frames)):
        raise ValueError(
            "a Mask cannot be loaded from torch's legacy format, which reads its tensors too late; "
            "save it without _use_new_zipfile_serialization=False"
        )


def read_state(state: Any) -> tuple[Tensor, Tensor | None, int]:
    """(spans, keep, q_len), from what `Mask.__getstate__` returned."""
    _check_format()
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
