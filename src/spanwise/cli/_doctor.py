"""`spanwise doctor`: what is installed, what serves each operation, and whether it gives the right numbers."""

import contextlib
import dataclasses
import json
import platform
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

import spanwise as sw
from spanwise._runtime.versions import triton_version
from spanwise.cli._self_check import CHECKS, allowed_error, measure_error
from spanwise.platform import _devices, _toolchain
from spanwise.platform._failures import as_build_failure, summary
from spanwise.platform._target import find_target

_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def doctor(as_json: bool) -> int:
    """Returns the exit status."""
    # Triton prints a kernel that its assembler refuses.
    with contextlib.redirect_stdout(sys.stderr):
        report = _examine()
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _examine() -> dict[str, Any]:
    problems, notes = _hidden_gpu(), list(filter(None, [_toolchain.triton_caution()]))
    devices = [_examine_device(device, problems, notes) for device in _find_devices(problems)]
    assembler = _toolchain.find_assembler(80) if not _toolchain.triton_fault() else None
    versions = {
        "spanwise": sw.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "triton": triton_version(),
        "ptxas": next(
            (each["toolchain"]["ptxas"] for each in devices if each["arch"]), assembler and assembler.version
        ),
    }
    problems, notes = (list(dict.fromkeys(each)) for each in (problems, notes))
    return {"ok": not problems, "versions": versions, "devices": devices, "problems": problems, "notes": notes}


def _hidden_gpu() -> list[str]:
    """A driver with no usable GPU. Hiding them all with CUDA_VISIBLE_DEVICES is no fault."""
    if torch.cuda.is_available() or not _NVIDIA_DRIVER.exists() or _devices.are_gpus_hidden():
        return []
    if torch.version.cuda is None:
        return ["There is an NVIDIA driver, but this PyTorch is built without CUDA; install a CUDA build"]
    return [f"PyTorch cannot use the NVIDIA driver; install a driver for CUDA {torch.version.cuda}, or an older build"]


def _find_devices(problems: list[str]) -> list[torch.device]:
    """The CPU, and the first accelerator of each model."""
    found = {"cpu": torch.device("cpu")}
    for kind in _devices.default_device_types():
        try:
            if _devices.platform_of(kind).kernels:
                module = torch.get_device_module(kind)
                for index in range(module.device_count()):
                    found.setdefault(module.get_device_name(index), torch.device(kind, index))
            else:
                found.setdefault(kind, _devices.as_device(kind))
        except (RuntimeError, ValueError) as error:
            problems.append(f"{kind} cannot be opened ({summary(error)}); check its driver and its PyTorch plug-in")
    return list(found.values())


def _examine_device(device: torch.device, problems: list[str], notes: list[str]) -> dict[str, Any]:
    has_kernels = _devices.platform_of(device.type).kernels is not None
    dtype = torch.bfloat16 if has_kernels else torch.float32
    if has_kernels and isinstance(reason := find_target(device), str):
        problems.append(f"{device} can use only the slow 'torch' back end: {reason}")
    if has_kernels and _toolchain.is_set("TRITON_INTERPRET"):
        problems.append(f"{device} runs no kernels while TRITON_INTERPRET is set; unset it")
    checks = {}
    for operation in CHECKS:
        backend = sw.platform.describe(device, dtype=dtype).operations[operation].backend
        # Off the CPU, this one operation has nothing but its kernel.
        if not (operation == "workspace_exchange" and backend == "torch" and device.type != "cpu"):
            checks[operation] = _check(operation, device, dtype, backend, problems, notes)
    # Described after the checks, since a kernel that failed to build changes the choice.
    description = dataclasses.asdict(sw.platform.describe(device, dtype=dtype))
    return description | {"dtype": str(dtype).removeprefix("torch."), "checks": checks}


def _check(
    operation: str, device: torch.device, dtype: torch.dtype, backend: str, problems: list[str], notes: list[str]
) -> dict[str, Any]:
    where = f"{operation} on {device} with {backend!r}"
    advice = "upgrade the driver and PyTorch, and report this output" + "; backend='torch' avoids the kernels" * (
        backend != "torch"
    )
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.filterwarnings("always", "spanwise is using")
            error = measure_error(operation, device, dtype, backend)
    except Exception as fault:
        failure = as_build_failure(fault)
        is_explained = failure is not None and failure.stops_every_kernel
        problems.append(failure.reason if failure and is_explained else f"{where} failed ({summary(fault)}); {advice}")
        return {"ok": False, "error": None}
    warned = [str(each.message) for each in seen if str(each.message).startswith("spanwise is using")]
    fallbacks = [text for text in warned if "cannot be built" in text]
    problems += fallbacks
    notes += [text for text in warned if not text.startswith((*fallbacks, *notes))]
    if not (is_right := error <= allowed_error(dtype)):
        problems.append(f"{where} is wrong by {error:.1e}, where {allowed_error(dtype):.1e} is allowed; {advice}")
    # JSON has no NaN.
    return {"ok": is_right and not fallbacks, "error": error if error < float("inf") else None}


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)]
    for device in report["devices"]:
        facts = ", ".join(filter(None, (device["platform"], device["name"], device["arch"])))
        lines += ["", f"{device['device']} ({facts}), in {device['dtype']} at head dim 128"]
        if device["arch"]:
            lines += [f"  {name}: {value or 'none'}" for name, value in device["toolchain"].items()]
        for operation, choice in device["operations"].items():
            verdict = ""
            if check := device["checks"].get(operation):
                verdict = ("ok" if check["ok"] else "FAILED") + (
                    "" if check["error"] is None else f" {check['error']:.0e}"
                )
            lines.append(f"  {operation:<20}{choice['backend']:<8}{verdict:<14}{choice['reason']}")
    lines += ["", *(f"Note: {note}" for note in report["notes"])]
    return [*lines, *([f"Problem: {problem}" for problem in report["problems"]] or ["No problem was found."])]
