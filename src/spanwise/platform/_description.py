"""All that is known of one device, in one value."""

from dataclasses import dataclass

import torch

from spanwise._core.checks import MAX_DIM
from spanwise._runtime.versions import triton_version
from spanwise.platform import _devices, _toolchain
from spanwise.platform._choice import OPERATIONS, Needs, decide


@dataclass(frozen=True)
class Choice:
    backend: str
    """One of "hopper", "triton" and "torch"."""
    reason: str


@dataclass(frozen=True)
class Description:
    device: str
    platform: str
    """One of "cpu", "cuda", "rocm", "xpu", "mps", "neuron", "ascend", or else the device type."""
    name: str | None
    """A GPU's, as its maker gives it."""
    arch: str | None
    """Such as "sm_90" or "gfx942"."""
    features: dict[str, bool]
    """What `supports` says."""
    toolchain: dict[str, str | None]
    """The versions of "triton" and "ptxas", and the paths "ptxas_path" and "c_compiler". None is absent or unused."""
    operations: dict[str, Choice]


def supports(feature: str, device: torch.device | str | None = None) -> bool:
    """Whether PyTorch has a fused attention for a device, as its own test guards decide. Spanwise needs none.

    Args:
        feature: "flash_attention", "mem_efficient_attention", or "fused_attention" for either.
        device: by default, any accelerator that is here, or any in `PYTORCH_TESTING_DEVICE_ONLY_FOR` if that is set.
    """
    return _devices.why_unsupported(feature, device) is None


def describe(
    device: torch.device | str | None = None, *, dtype: torch.dtype = torch.bfloat16, head_dim: int = 128
) -> Description:
    """A device, its toolchain, and the back end that each operation gets there, for this dtype and head dim."""
    device = _devices.as_device(_devices.default_device_types()[0] if device is None else device)
    if not _devices.is_present(device.type):
        raise ValueError(f"device is {str(device)!r}, and PyTorch finds no such device here")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if not isinstance(head_dim, int) or not 1 <= head_dim <= MAX_DIM:
        raise ValueError(f"head_dim is {head_dim!r}, and must be an int from 1 to {MAX_DIM}")
    platform, name, arch, assembler = _devices.platform_of(device.type), None, None, None
    if platform.kernels:
        module = torch.get_device_module(device)
        device = torch.device(device.type, module.current_device() if device.index is None else device.index)
        name = module.get_device_name(device)
    if platform.kernels == "cuda":
        arch, assembler = f"sm_{_devices.cuda_arch(device)}", _toolchain.find_assembler(_devices.cuda_arch(device))
    elif platform.kernels == "hip":
        arch = _devices.rocm_arch(device)
    toolchain = {
        "triton": triton_version(),
        "ptxas": assembler.version if assembler else None,
        "ptxas_path": assembler.path if assembler else None,
        "c_compiler": _toolchain.find_c_compiler(),
    }
    operations = {
        each: _choice(typical(device, dtype, head_dim) if typical else Needs(each, device))
        for each, (_, typical) in OPERATIONS.items()
    }
    features = {feature: supports(feature, device) for feature in _devices.FEATURES}
    return Description(str(device), platform.name, name, arch, features, toolchain, operations)


def _choice(needs: Needs) -> Choice:
    backend, reasons = decide(needs)
    if not reasons:
        return Choice(backend, "its fastest back end")
    if len(set(reasons.values())) == 1:
        reasons = {" or ".join(reasons): next(iter(reasons.values()))}
    return Choice(backend, ". ".join(f"not {name}: {reason}" for name, reason in reasons.items()))
