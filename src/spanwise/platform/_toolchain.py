"""Triton, its assembler and its C compiler: what is installed, and what each architecture needs of them."""

import os
import shutil
from typing import NamedTuple

from spanwise._runtime import triton_private
from spanwise._runtime.versions import (
    NEWEST_TRITON,
    OLDEST_TRITON,
    triton_is_untested,
    triton_version,
    version_numbers,
)
from spanwise._runtime.warn import warn_once

ANY_TRITON = "SPANWISE_ANY_TRITON"
_TESTED = "{}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)


class Architecture(NamedTuple):
    first_toolkit: str | None
    """The first CUDA release whose assembler knows it. None for AMD's, which Triton assembles itself."""
    shared_kib: int
    """What one CTA may use."""


ARCHITECTURES: dict[int | str, Architecture] = {
    80: Architecture("11.0", 163),
    86: Architecture("11.1", 99),
    87: Architecture("11.4", 163),
    89: Architecture("11.8", 99),
    90: Architecture("12.0", 227),
    100: Architecture("12.8", 227),
    103: Architecture("12.9", 227),
    110: Architecture("13.0", 227),
    120: Architecture("12.8", 99),
    121: Architecture("12.9", 99),
    "gfx942": Architecture(None, 64),
}


class Assembler(NamedTuple):
    path: str
    version: str


def arch_name(arch: int | str) -> str:
    return f"sm_{arch}" if isinstance(arch, int) else arch


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "y", "yes")


def triton_fault() -> str | None:
    try:
        import triton

        version = triton.__version__
    except Exception as error:
        return f"Triton cannot be imported ({error}); install the release that your PyTorch asks for"
    if version_numbers(version) < OLDEST_TRITON:
        return f"Triton {version} is installed, and the kernels need {_TESTED}; upgrade PyTorch, which brings it"
    return None


def triton_caution() -> str | None:
    """What to say of a Triton that is newer than the tested ones."""
    if not triton_is_untested():
        return None
    return (
        f"spanwise is using Triton {triton_version()}, but is tested with {_TESTED}. Launches take Triton's slower "
        "path, and a kernel that fails to build gives the next back end; upgrade Spanwise"
    )


def warn_of_untested_triton() -> None:
    if (caution := triton_caution()) and not is_set(ANY_TRITON):
        warn_once(f"{caution}, or set {ANY_TRITON}=1 to silence this")


def _look_up_assembler(arch: int) -> Assembler:
    tool = triton_private.get_ptxas(arch)
    return Assembler(tool.path, tool.version)


def find_assembler(arch: int) -> Assembler | None:
    """The ptxas that Triton will use. It has two, and its releases divide the architectures differently."""
    try:
        return _look_up_assembler(arch)
    except (ImportError, AttributeError, TypeError, OSError, RuntimeError):
        return None


def assembler_fault(arch: int | str) -> str | None:
    if not isinstance(arch, int):
        return None
    try:
        assembler = _look_up_assembler(arch)
    except (OSError, RuntimeError):
        return "Triton finds no ptxas; reinstall Triton"
    except (ImportError, AttributeError, TypeError) as error:
        # One that is too old will show itself when a kernel is built.
        warn_once(f"spanwise is using ptxas without checking its version, as {error}; upgrade Spanwise")
        return None
    needed = ARCHITECTURES[arch].first_toolkit if arch in ARCHITECTURES else None
    if needed is None or version_numbers(assembler.version) >= version_numbers(needed):
        return None
    variables = ("TRITON_PTXAS_BLACKWELL_PATH", "TRITON_PTXAS_PATH")[:: 1 if arch >= 100 else -1]
    culprit = next((name for name in variables if os.environ.get(name) == assembler.path), None)
    remedy = f"unset {culprit}, or point it at a newer one" if culprit else f"point {variables[0]} at a newer one"
    return f"ptxas is {assembler.version}, and sm_{arch} needs {needed} or newer; {remedy}"


def find_c_compiler() -> str | None:
    """Triton builds its launcher with it."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def cache_folder() -> str:
    import triton

    return str(triton.knobs.cache.dir)
