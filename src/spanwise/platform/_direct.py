"""Says when a call may skip its registered op, whose dispatch costs more than all the rest of a small call."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# These names of PyTorch's are private. `_unstable` cannot hold them, as it imports Triton.
_keys_of = torch._C._dispatch_keys
_thread_keys = torch._C._dispatch_tls_local_include_set
_frame_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback
EMPTY = {kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")}
"""From (shape, strides, dtype) to a tensor on the current device, past the dispatcher, as Inductor's code does it."""
_is_profiling = torch._C._autograd._profiler_enabled


def _bits(*names: str) -> int:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    for name in names:
        keys = keys.add(getattr(torch._C.DispatchKey, name))
    return keys.raw_repr()


_PLAIN = _bits("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether no compiler, mode, transform, profiler, subclass or lazy view would act on an op with these inputs."""
    if torch.compiler.is_compiling() or _frame_hook() or _is_profiling():
        return False
    keys = _thread_keys().raw_repr()
    for x in tensors:
        if x is not None:
            keys |= _keys_of(x).raw_repr()
    return not (keys & ~_PLAIN or torch.overrides.has_torch_function(tensors))


def is_plain(*arguments: Any) -> bool:
    """Whether these are unobserved tensors or None, and neither autocast nor autograd has work to do on them."""
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return False
    for x in arguments:
        if x is not None and (not isinstance(x, Tensor) or (x.requires_grad and torch.is_grad_enabled())):
            return False
    return is_unobserved(*arguments)
