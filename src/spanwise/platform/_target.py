"""The facts about a device that decide which kernels serve it, and with which tile sizes."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

from spanwise.platform._devices import cuda_arch, platform_of, rocm_arch
from spanwise.platform._toolchain import assembler_fault, triton_fault


@dataclass(frozen=True)
class Target:
    """A device that Triton's kernels can run on, or be compiled for."""

    kind: Literal["cuda", "hip", "xpu", "interpreter"]
    arch: int | str = 0
    """A compute capability such as 90, or a name such as "gfx942"."""
    sm_count: int = 1
    shared_bytes: int = 64 * 1024
    """The shared memory that one CTA may use."""

    @property
    def is_hopper(self) -> bool:
        return self.kind == "cuda" and self.arch == 90


_pretended: list[Target] = []


def pretend(target: Target) -> None:
    """From now on, in a process that only compiles, every tensor counts as being on this target."""
    _pretended[:] = [target]
    find_target.cache_clear()


@functools.cache
def find_target(device: torch.device) -> Target | str:
    """Returns the device's target, or the reason why no kernel can run there."""
    if _pretended:
        return _pretended[0]
    kind = platform_of(device.type).kernels
    if kind is None and device.type != "cpu":
        return f"Triton has no kernels for {device.type}"
    if fault := triton_fault():
        # On a CPU the remedy, which comes last, would be of no use.
        return fault if kind else f"{fault.rpartition(';')[0]}, and the tensors are not on a GPU"
    import triton

    if triton.knobs.runtime.interpret:
        return Target("interpreter")
    if kind is None:
        return "the kernels need a GPU"
    if kind == "xpu":
        return Target("xpu")
    card: Any = torch.cuda.get_device_properties(device)
    if kind == "hip":
        return Target("hip", rocm_arch(device), card.multi_processor_count)
    if (arch := cuda_arch(device)) < 80:
        return f"{card.name} is sm_{arch}, and the kernels need sm_80 or newer"
    return assembler_fault(arch) or Target("cuda", arch, card.multi_processor_count, card.shared_memory_per_block_optin)
