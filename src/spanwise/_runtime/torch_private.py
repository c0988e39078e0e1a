"""Every private name of PyTorch's that Spanwise uses. Any release may move one, so none is needed for the import."""

import pkgutil
from typing import Any

from torch.autograd import forward_ad

missing: list[str] = []
"""The names that the eager fast path needs, and this PyTorch lacks."""


def _for_fast_path(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name.replace(":", "."))
        return None


dispatch_keys = _for_fast_path("torch._C:_dispatch_keys")
thread_dispatch_keys = _for_fast_path("torch._C:_dispatch_tls_local_include_set")
frame_callback = _for_fast_path("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
is_profiling = _for_fast_path("torch._C:_autograd._profiler_enabled")
may_autocast = _for_fast_path("torch._C:_is_any_autocast_enabled") or (lambda: True)
"""For a CPU or a CUDA device."""
empty_strided = {kind: _for_fast_path(f"torch._C:_dynamo.guards._empty_strided_{kind}") for kind in ("cpu", "cuda")}
"""From (shape, strides, dtype) to a tensor on the current device, past the dispatcher, as Inductor's code does it."""
_for_fast_path("torch.autograd.forward_ad:_current_level")


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def key_bits(*names: str) -> int:
    """Those dispatch keys, as `dispatch_keys(x).raw_repr()` would give them."""
    key_set, bits = _for_fast_path("torch._C:DispatchKeySet"), 0
    keys = [_for_fast_path(f"torch._C:DispatchKey.{name}") for name in names]
    _for_fast_path("torch._C:DispatchKeySet.raw_repr")
    for key in () if missing else keys:
        bits |= key_set(key).raw_repr()
    return bits
