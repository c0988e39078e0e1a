"""Tells a kernel that could not be built from one that failed as it ran. Triton's exception types do not."""

import traceback
from types import ModuleType
from typing import NamedTuple

from spanwise._runtime.triton_private import BUILD_STEPS, LAUNCHER_MODULES, MissingNameError


class BuildFailure(NamedTuple):
    reason: str
    stops_every_kernel: bool


def summary(error: BaseException) -> str:
    """The root cause in one line. A compiler's message may hold pages of source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines() or [""]
    line = next((line for line in lines if "fatal" in line or "error  " in line), lines[0])
    return f"{type(error).__name__}: {line.strip()[:300]}"


def as_build_failure(error: Exception) -> BuildFailure | None:
    frames = traceback.walk_tb(error.__traceback__)
    steps = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in frames]
    if any(module in LAUNCHER_MODULES for module, _ in steps):
        remedy = "it needs a C compiler (gcc, clang or $CC), Python's headers and libcuda"
        return BuildFailure(f"Triton cannot build its launcher ({summary(error)}); {remedy}", True)
    # A module fails to import when Triton lacks a name that it uses.
    is_building = any(name == "<module>" or name in BUILD_STEPS.get(module, ()) for module, name in steps)
    return BuildFailure(summary(error), False) if is_building or _is_missing_from_triton(error) else None


def _is_missing_from_triton(error: Exception) -> bool:
    """Host code reads names too, such as those of layouts and descriptors."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return error.obj.__name__.partition(".")[0] == "triton"
    return isinstance(error, MissingNameError)
