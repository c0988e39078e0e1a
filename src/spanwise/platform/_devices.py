"""The kinds of device: how each shows itself, and which of PyTorch's fused attentions it has."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

FEATURES = ("flash_attention", "mem_efficient_attention", "fused_attention")
_ROCM_ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_ONLY_FOR = "PYTORCH_TESTING_DEVICE_ONLY_FOR"
_INHERITED = "SPANWISE_PRIVATEUSE1"

_Rule = Callable[[str], str | None]
"""Why a device lacks a feature, or None if it has it."""


def _always(device: str) -> None:
    return None


def _never(device: str) -> str:
    return "PyTorch has no such kernel for it"


def _cuda_flash(device: str) -> str | None:
    if sys.platform == "win32":
        return "PyTorch does not build it for Windows"
    return None if (arch := cuda_arch(device)) >= 80 else f"it is sm_{arch}, and needs sm_80 or newer"


def _rocm_either(device: str) -> str | None:
    return None if (arch := rocm_arch(device)) in _ROCM_ARCHS else f"it is {arch}, and needs {', '.join(_ROCM_ARCHS)}"


class Platform(NamedTuple):
    name: str
    device_type: str
    kernels: Literal["cuda", "hip", "xpu"] | None = None
    """Triton's name for it, if Triton has kernels for it."""
    flash: _Rule = _never
    mem_efficient: _Rule = _never


PLATFORMS = (
    Platform("cpu", "cpu"),
    Platform("cuda", "cuda", "cuda", _cuda_flash, _always),
    Platform("rocm", "cuda", "hip", _rocm_either, _rocm_either),
    Platform("xpu", "xpu", "xpu", _always, _always),
    Platform("mps", "mps"),
    Platform("neuron", "neuron", flash=_always),
    Platform("ascend", "npu"),
)
_BY_NAME = {platform.name: platform for platform in PLATFORMS}


def platform_of(device_type: str) -> Platform:
    """A type that the table lacks, such as another PrivateUse1 device, has nothing but plain PyTorch."""
    if device_type == "cuda" and torch.version.hip:
        return _BY_NAME["rocm"]
    return next((each for each in PLATFORMS if each.device_type == device_type), Platform(device_type, device_type))


def cuda_arch(device: torch.device | str) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def rocm_arch(device: torch.device | str) -> str:
    card: Any = torch.cuda.get_device_properties(device)
    return str(card.gcnArchName).split(":")[0]


def private_device_type() -> str | None:
    """PrivateUse1's name. It is left in the environment, for a spawned child that has not registered it yet."""
    # The default name stays valid after a plug-in has renamed the device, and gives the new one.
    name = torch.device("privateuseone").type
    if name == "privateuseone":
        return os.environ.get(_INHERITED) or None
    os.environ[_INHERITED] = name
    return name


def _under_test() -> list[str]:
    names = (name.strip() for name in os.environ.get(_ONLY_FOR, "").split(","))
    return [(private_device_type() or name) if name == "privateuse1" else name for name in names if name]


def is_present(device_type: str) -> bool:
    # Neuron's plug-in may register its device only once a worker has started, so being listed is enough.
    if device_type in ("cpu", private_device_type()) or (device_type == "neuron" and "neuron" in _under_test()):
        return True
    return device_type in ("cuda", "xpu", "mps") and bool(getattr(torch, device_type).is_available())


def are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def default_device_types() -> list[str]:
    """The accelerators that are here, or else the CPU. PyTorch's variable for tests may narrow them."""
    private = private_device_type()
    candidates = _under_test() or [*([private] if private else []), "cuda", "xpu", "mps"]
    return [name for name in candidates if name != "cpu" and is_present(name)] or ["cpu"]


def _name_of(device: torch.device | str) -> str:
    # torch.device refuses a PrivateUse1 name that this process has not registered.
    known = (private_device_type(), *(platform.device_type for platform in PLATFORMS))
    if isinstance(device, str) and re.sub(r":\d+$", "", device) in known:
        return device
    return str(as_device(device))


def as_device(device: Any) -> torch.device:
    if not isinstance(device, (torch.device, str)):
        raise TypeError(f"device must be a torch.device, its name or None, not {type(device).__name__}")
    try:
        return torch.device(device)
    except RuntimeError:
        raise ValueError(f"device is {device!r}, which PyTorch does not know in this process") from None


def check_feature(feature: str) -> None:
    if feature not in FEATURES:
        raise ValueError(f"feature is {feature!r}, and must be one of {', '.join(map(repr, FEATURES))}")


def why_unsupported(feature: str, device: torch.device | str | None) -> str | None:
    """Nothing is cached, so the answer follows the environment, which is what a spawned process inherits."""
    check_feature(feature)
    reasons = []
    for name in default_device_types() if device is None else [_name_of(device)]:
        platform = platform_of(name.partition(":")[0])
        rules = {"flash_attention": [platform.flash], "mem_efficient_attention": [platform.mem_efficient]}
        for rule in rules.get(feature, [platform.flash, platform.mem_efficient]):
            if (reason := rule(name) if is_present(platform.device_type) else "there is no such device here") is None:
                return None
            reasons.append(f"{name}: {reason}")
    return f"{feature} is not supported on {'; '.join(dict.fromkeys(reasons))}"
