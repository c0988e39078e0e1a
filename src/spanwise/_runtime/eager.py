"""Says when a call may skip its registered op, whose dispatch costs more than all the rest of a small call."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from spanwise._runtime import torch_private
from spanwise._runtime.symbolic import StandIn
from spanwise._runtime.torch_private import dispatch_keys, frame_callback, is_profiling, thread_dispatch_keys
from spanwise._runtime.warn import warn_once

_NOT_PLAIN = ~torch_private.key_bits(
    "BackendSelect", "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
)
is_on = os.environ.get("SPANWISE_FAST_PATH") != "0" and not torch_private.missing
"""Without it every call takes its registered op, runs its host code, and launches through Triton."""


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether no compiler, mode, transform, profiler, subclass or lazy view would act on an op with these inputs."""
    if is_compiling():
        return False
    if not is_on:
        if torch_private.missing:
            warn_once(
                f"spanwise is using its slower eager path, as torch {torch.__version__} lacks "
                f"{', '.join(torch_private.missing)}; upgrade Spanwise"
            )
        return False
    if has_torch_function(tensors):
        return isinstance(tensors[0], StandIn)
    keys = thread_dispatch_keys().raw_repr()
    for x in tensors:
        if x is not None:
            keys |= dispatch_keys(x).raw_repr()
    return not (keys & _NOT_PLAIN or frame_callback() or is_profiling())


def is_plain(*arguments: Any) -> bool:
    """Whether these are unobserved tensors or None, and neither autocast nor autograd has work to do on them."""
    if is_compiling() or torch_private.may_autocast() or torch_private.may_have_tangents():
        return False
    for x in arguments:
        if x is not None and (not isinstance(x, Tensor) or (x.requires_grad and torch.is_grad_enabled())):
            return False
    return is_unobserved(*arguments)
