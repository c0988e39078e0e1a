"""`spanwise precompile`: fills Triton's cache for GPUs that need not be there."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from spanwise.cli import _workers
from spanwise.cli._corpus import InputError
from spanwise.cli._workloads import Workload
from spanwise.platform import _devices, _toolchain
from spanwise.platform._failures import summary
from spanwise.platform._toolchain import ARCHITECTURES, arch_name

Arch = int | str
_DISABLE = "SPANWISE_DISABLE_ARCH"
_FLASH_MLA_DISABLE = "FLASH_MLA_DISABLE_SM100"


class _Outcome(NamedTuple):
    kernels: frozenset[str] = frozenset()
    """Their keys in the cache."""
    fault: str | None = None


def parse_archs(text: str, source: str) -> list[Arch]:
    """Takes 90 also as sm_90, 90a and 9.0, as other builds' lists write it."""
    archs: list[Arch] = []
    for word in re.findall(r"[^,;\s]+", text.lower()):
        digits = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?(?:\+ptx)?", word)
        if (arch := int("".join(digits.groups())) if digits else word) not in ARCHITECTURES:
            raise InputError(f"{source} has {word!r}, and takes {', '.join(map(str, ARCHITECTURES))}")
        archs.append(arch)
    return list(dict.fromkeys(archs))


def _archs_here() -> str:
    find = _devices.rocm_arch if torch.version.hip else _devices.cuda_arch
    if not torch.cuda.is_available():
        raise InputError("there is no GPU here to build for; name some, as in --arch 80,90,100")
    return ",".join(str(find(f"cuda:{index}")) for index in range(torch.cuda.device_count()))


def _disabled() -> dict[Arch, str]:
    """Each architecture that is skipped by hand, and the variable that says so."""
    disabled = dict.fromkeys(parse_archs(os.environ.get(_DISABLE, ""), _DISABLE), _DISABLE)
    if _toolchain.is_set(_FLASH_MLA_DISABLE):
        disabled.setdefault(100, _FLASH_MLA_DISABLE)
    return disabled


def precompile(arch: str | None, work: Sequence[Workload], jobs: int, *, strict: bool, dry_run: bool) -> int:
    """Returns the exit status."""
    archs, disabled = parse_archs(_archs_here() if arch is None else arch, "--arch"), _disabled()
    if not archs:
        raise InputError("--arch is empty; name some, as in --arch 80,90,100")
    if fault := _toolchain.triton_fault():
        raise InputError(fault)
    _toolchain.warn_of_untested_triton()
    to_build, status = [], 0
    for each in archs:
        if each in disabled:
            print(f"{arch_name(each)}: skipped, as {disabled[each]} asks")
        elif fault := _toolchain.assembler_fault(each):
            print(f"{arch_name(each)}: skipped, as {fault}")
            status |= strict
        else:
            assembler = _toolchain.find_assembler(each) if isinstance(each, int) else None
            print(f"{arch_name(each)}: to build" + (f" with ptxas {assembler.version}" if assembler else ""))
            to_build.append(each)
    if dry_run or not to_build:
        return status
    with tqdm(total=len(to_build) * len(work), unit="call", leave=False, file=sys.stderr) as bar:
        kernels, faults = zip(*(_build(each, work, jobs, bar) for each in to_build), strict=True)
    if any(kernels):
        print(f"The kernels are in {_toolchain.cache_folder()}")
    return status | any(faults)


def _build(arch: Arch, work: Sequence[Workload], jobs: int, bar: Any) -> tuple[int, int]:
    """(the kernels that are ready, the calls that failed)."""
    bar.set_description(arch_name(arch))
    kernels, faults = set[str](), 0
    with _workers.started([partial(_run, each) for each in work], jobs, partial(_start_worker, arch)) as futures:
        labels = {future: workload.label for future, workload in zip(futures, work, strict=True)}
        for future in as_completed(labels):
            try:
                outcome = future.result()
            except BrokenProcessPool:
                outcome = _Outcome(fault="a compiler process died; if memory ran out, lower --jobs")
            kernels |= outcome.kernels
            if outcome.fault:
                faults += 1
                bar.write(f"{arch_name(arch)}: FAILED {labels[future]}: {outcome.fault}")
            bar.update()
    built = f"{len(kernels)} kernels are ready" if kernels else "nothing was built"
    bar.write(f"{arch_name(arch)}: {built}" + (f", and {faults} calls failed" if faults else ""))
    return len(kernels), faults


_compiled: set[str] = set()


def _start_worker(arch: Arch) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    # The command has warned already.
    os.environ[_toolchain.ANY_TRITON] = "1"
    torch.set_num_threads(1)
    from spanwise.platform._absent import compile_instead_of_launching

    compile_instead_of_launching(arch, lambda kernel: _compiled.add(kernel.hash))


def _run(workload: Workload) -> _Outcome:
    try:
        # Triton prints the whole of a kernel that its assembler refuses.
        with contextlib.redirect_stdout(io.StringIO()):
            workload.run()
    except Exception as error:
        return _Outcome(frozenset(_compiled), summary(error))
    return _Outcome(frozenset(_compiled))
