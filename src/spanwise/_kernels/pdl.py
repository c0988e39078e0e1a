"""Programmatic dependent launch (PDL): an sm_90 kernel with `launch_pdl` may start before the one ahead has ended."""

import ctypes
import functools
from typing import Any

import triton
import triton.language as tl

from spanwise.platform._target import Target

_PREFERRED_CARVEOUT, _ALL_OF_IT = 9, 100


def pdl_options(target: Target) -> dict[str, bool]:
    return {"launch_pdl": True} if target.is_hopper else {}


@triton.jit
def pdl_wait() -> None:
    """It must come before any access to global memory that the earlier kernel may use, unless flags order the two."""
    tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def pdl_launch_dependents() -> None:
    """Without this, the next may start as this one's last CTA ends."""
    ALLOW: tl.constexpr = "griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(ALLOW, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def pdl_acquire() -> None:
    """In place of `pdl_wait`, to run beside the kernel ahead. That one must wait before it lets this one start."""
    tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@functools.cache
def leave_shared_memory(compiled: Any) -> None:
    """Lets a small kernel's later launches share an SM with one that needs nearly all its shared memory.

    Else the driver turns that memory into L1, and cannot turn it back until the SM is idle. Triton has no
    option for this. `compiled` is what a launch returns, which is None in a process that only compiles.
    """
    if compiled is not None:
        # It is only a preference, so a refusal costs time and nothing else.
        handle = ctypes.c_void_p(compiled.function)
        ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(handle, _PREFERRED_CARVEOUT, _ALL_OF_IT)
