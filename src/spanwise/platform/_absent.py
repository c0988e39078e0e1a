"""Compiling for a GPU that need not be there. It changes Triton for the whole process, so give it one of its own."""

from collections.abc import Callable
from typing import Any

from triton import JITFunction

from spanwise._runtime.triton_private import GPUTarget, driver
from spanwise.platform._target import Target, pretend
from spanwise.platform._toolchain import ARCHITECTURES

_SM_COUNT = 128
"""It decides grids and counts, on which no kernel is specialised."""


class _Driver:
    def __init__(self, target: Target) -> None:
        self.get_current_target = lambda: GPUTarget(target.kind, target.arch, 64 if target.kind == "hip" else 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(arch: int | str, report: Callable[[Any], None]) -> Target:
    """From now on host tensors count as being on such a GPU, and a launch only gives its kernel to `report`."""
    target = Target("cuda" if isinstance(arch, int) else "hip", arch, _SM_COUNT, 1024 * ARCHITECTURES[arch].shared_kib)
    driver.set_active(_Driver(target))
    pretend(target)
    run = JITFunction.run

    def compile_only(self: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> None:
        report(run(self, *args, warmup=True, **kwargs))

    JITFunction.run = compile_only
    return target
