"""The facts about a device that decide which kernels serve it, and with which tile sizes."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

_OLDEST_TRITON = (3, 6)


@dataclass(frozen=True)
class Target:
    """A device that Triton's kernels can run on, or be compiled for."""

    kind: Literal["cuda", "hip", "xpu", "interpreter"]
    arch: int | str = 0
    """A compute capability such as 90, or a name such as "gfx942"."""
    processors: int = 1
    shared_bytes: int = 64 * 1024
    """The shared memory that one thread block may use."""

    @property
    def is_hopper(self) -> bool:
        return self.kind == "cuda" and self.arch == 90


@functools.cache
def find_target(device: torch.device) -> Target | str:
    """Returns the device's target, or the reason why no kernel can run there."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is installed, and the kernels need 3.6 or newer"
    if triton.knobs.runtime.interpret:
        return Target("interpreter")
    if device.type == "xpu":
        return Target("xpu")
    if device.type != "cuda":
        return f"the tensors are on {device}, and it needs a GPU"
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("hip", card.gcnArchName.split(":")[0], card.multi_processor_count)
    arch = 10 * card.major + card.minor
    if arch < 80:
        return f"{card.name} is sm_{arch}, and it needs sm_80 or newer"
    return Target("cuda", arch, card.multi_processor_count, card.shared_memory_per_block_optin)


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments live."""
    if device.type in ("cuda", "xpu") and device.index != torch.get_device_module(device).current_device():
        return torch.get_device_module(device).device(device)
    return contextlib.nullcontext()
