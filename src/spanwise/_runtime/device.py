"""The current device and stream."""

import contextlib
import functools
import threading
from typing import Any

import torch


class _Thread(threading.local):
    has_context = False


_AS_IT_IS, _thread = contextlib.nullcontext(), _Thread()


@functools.cache
def _switcher(device: torch.device) -> Any:
    return torch.get_device_module(device) if device.type in ("cuda", "xpu") else None


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments live."""
    module = _switcher(device)
    if module is None:
        return _AS_IT_IS
    if device.index != module.current_device():
        return module.device(device)
    if not _thread.has_context:
        # A new thread has no context before its first launch, and the driver needs one to make a tensor map.
        module.set_device(device)
        _thread.has_context = True
    return _AS_IT_IS


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_can_wait(what: str) -> None:
    if not torch.compiler.is_compiling() and is_capturing():
        raise ValueError(f"{what} waits for the device, so it cannot be captured in a CUDA graph; build it beforehand")
