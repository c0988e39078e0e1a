"""Which back end serves a call, and why. It depends on the device, the arguments, and what has failed to build."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar, cast

import torch

from spanwise.platform._devices import platform_of
from spanwise.platform._failures import BuildFailure, as_build_failure
from spanwise.platform._target import Target, find_target
from spanwise.platform._warn import warn_once

_Result = TypeVar("_Result")

BackendName = Literal["hopper", "triton", "torch"]
BACKENDS: tuple[BackendName, ...] = ("hopper", "triton", "torch")
"""Fastest first."""

MAX_DIM = 256
"""The widest head of attention that any of them takes."""

OPERATIONS: dict[str, tuple[BackendName, ...]] = {
    "masks": ("triton", "torch"),
    "attention": BACKENDS,
    "key_transfer": ("triton", "torch"),
    "mla": BACKENDS,
    "collectives": ("triton", "torch"),
    "workspace_exchange": ("triton", "torch"),
    "hadamard": ("triton", "torch"),
}


class Needs(NamedTuple):
    device: torch.device
    dtype: torch.dtype = torch.float32
    dim: int = 0
    v_dim: int = 0
    softcap: bool = False
    dropout: bool = False
    deterministic: bool = False
    is_aligned: bool = True
    """Of an MLA cache, which is too large to copy."""
    operation: str = "attention"


_failures: dict[tuple[str, Needs] | None, str] = {}
"""What could not be built, and why. None stands for every kernel."""


def refusal(backend: str, needs: Needs) -> str | None:
    """Why one of an operation's back ends cannot serve a call, or None if it can."""
    if backend == "torch":
        return None
    target = find_target(needs.device)
    if not isinstance(target, Target):
        return target
    if failure := _failures.get(None) or _failures.get((backend, needs)):
        return failure
    return _hopper_refusal(target, needs) if backend == "hopper" else _triton_refusal(target, needs)


def _triton_refusal(target: Target, needs: Needs) -> str | None:
    if needs.dtype == torch.float64:
        return "it takes bfloat16, float16 and float32, not float64"
    if target.kind == "interpreter" and needs.dtype == torch.bfloat16:
        return "Triton's interpreter gets bfloat16 wrong"
    if needs.operation == "collectives":
        # The interpreter works on copies of a GPU's tensors, which no peer would see.
        if target.kind != "cuda" and (target.kind, needs.device.type) != ("interpreter", "cpu"):
            return f"the kernels over peer memory need an NVIDIA GPU, not {target.kind}"
        if needs.dtype == torch.float8_e4m3fn and target.kind == "cuda" and int(target.arch) < 89:
            return f"sm_{target.arch} cannot multiply {needs.dtype}"
    return None


def _hopper_refusal(target: Target, needs: Needs) -> str | None:
    if not target.is_hopper:
        return f"it needs an sm_90 GPU, such as an H100, not {target.kind} {target.arch or ''}".rstrip()
    if needs.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, not {needs.dtype}"
    if needs.operation == "mla":
        if (needs.dim, needs.v_dim) != (576, 512):
            return f"it takes dim 576 with v_dim 512, not {needs.dim} with {needs.v_dim}"
        return None if needs.is_aligned else "it needs each token of the cache in one piece, at a multiple of 16 bytes"
    if needs.dim % 8 or needs.v_dim % 8:
        return f"it takes head dims that are multiples of 8, not {needs.dim} with {needs.v_dim} for v"
    return "it does not support dropout" if needs.dropout else None


def decide(needs: Needs) -> tuple[BackendName, dict[str, str]]:
    """The default back end, and why each faster one was passed over."""
    target, reasons = find_target(needs.device), dict[str, str]()
    for backend in OPERATIONS[needs.operation][:-1]:
        if isinstance(target, Target) and target.kind == "interpreter":
            reasons[backend] = "Triton's interpreter serves only when named"
        elif reason := refusal(backend, needs):
            reasons[backend] = reason
        else:
            return backend, reasons
    return "torch", reasons


@functools.cache
def choose(needs: Needs, requested: str | None = None) -> BackendName:
    if requested is not None:
        if reason := refusal(requested, needs):
            raise ValueError(f"backend={requested!r} cannot serve this call: {reason}")
        return cast(BackendName, requested)
    if platform_of(needs.device.type).kernels and isinstance(fault := find_target(needs.device), str):
        warn_once(f"spanwise is using its slower 'torch' back end, as its GPU kernels cannot run: {fault}")
    return decide(needs)[0]


def target_for(backend: BackendName, device: torch.device) -> Target | None:
    """For a back end that `choose` returned. `torch` has none."""
    target = None if backend == "torch" else find_target(device)
    assert not isinstance(target, str)
    return target


def serve(needs: Needs, requested: str | None, work: Callable[[BackendName], _Result]) -> _Result:
    """Runs `work` on the chosen back end. Unless that was named, a failure to build starts it on the next."""
    while True:
        backend = choose(needs, requested)
        try:
            return work(backend)
        except Exception as error:
            if requested is not None or backend == "torch" or (failure := as_build_failure(error)) is None:
                raise
        _give_up(backend, needs, failure)


def _give_up(backend: BackendName, needs: Needs, failure: BuildFailure) -> None:
    _failures[None if failure.stops_every_kernel else (backend, needs)] = failure.reason
    choose.cache_clear()
    what = "its GPU kernels" if failure.stops_every_kernel else f"a {backend!r} kernel for {needs.operation}"
    warn_once(f"spanwise is using a slower back end, as {what} cannot be built: {failure.reason}")
