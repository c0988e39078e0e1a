"""The back ends of sparse attention, and what each refuses."""

import functools
import importlib
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from spanwise._runtime.device import made_current
from spanwise._runtime.warn import warn_once
from spanwise.platform._choice import (
    BackendName,
    Needs,
    choose,
    portable_refusal,
    refusal,
    register,
    serve,
    target_for,
    wgmma_refusal,
)
from spanwise.platform._target import Target
from spanwise.sparse._problem import Backend, Problem

_Result = TypeVar("_Result")

_LATENT, _GROUPS = "latent", "several groups of heads"
_HOPPER_DIMS = ((576, 512), (512, 512))
_WIDEST_HEAD, _FLOAT32_LATENT_BYTES = 256, 128 * 1024


def _hopper_refusal(target: Target, needs: Needs) -> str | None:
    if reason := wgmma_refusal(target, needs):
        return reason
    if _LATENT not in needs.features:
        return "it takes latents, with v=None"
    if (needs.dim, needs.v_dim) not in _HOPPER_DIMS:
        return f"it takes latents of 576 or 512 with v_dim 512, not {needs.dim} with {needs.v_dim}"
    if _GROUPS in needs.features:
        return "it takes one KV head, and one mask for all heads"
    return None


def _triton_refusal(target: Target, needs: Needs) -> str | None:
    if _LATENT not in needs.features and max(needs.dim, needs.v_dim) > _WIDEST_HEAD:
        return f"with a separate v it takes head dims up to {_WIDEST_HEAD}, not {needs.dim} with {needs.v_dim} for v"
    is_cramped = target.kind == "cuda" and target.shared_bytes < _FLOAT32_LATENT_BYTES
    if is_cramped and needs.dtype == torch.float32 and needs.dim > _WIDEST_HEAD:
        return f"in float32, a latent of {needs.dim} needs more shared memory than this GPU has"
    return portable_refusal(target, needs)


register(
    "sparse_attention",
    {"hopper": _hopper_refusal, "triton": _triton_refusal},
    lambda device, dtype, head_dim: Needs("sparse_attention", device, dtype, *_HOPPER_DIMS[0], (_LATENT,)),
)


def needs_of(problem: Problem) -> Needs:
    q, has = problem.q, {_LATENT: problem.v is None, _GROUPS: problem.groups > 1}
    features = tuple(name for name, is_so in has.items() if is_so)
    return Needs("sparse_attention", q.device, q.dtype, int(q.shape[3]), problem.options.v_dim, features)


@functools.cache
def load(backend: BackendName) -> Backend:
    """Imported on first use, since two of them need Triton."""
    module = "_torch" if backend == "torch" else f"_{backend}._passes"
    return cast(Backend, importlib.import_module(f"spanwise.sparse.{module}"))


def _warn_if_slower(needs: Needs, chosen: BackendName) -> None:
    """Of a call that is nearly one that a faster back end serves."""
    nearest: dict[BackendName, Needs] = {
        "hopper": needs._replace(features=tuple(name for name in needs.features if name != _GROUPS)),
        "triton": needs._replace(dim=_WIDEST_HEAD, v_dim=_WIDEST_HEAD),
    }
    for backend, near in nearest.items():
        if backend == chosen:
            return
        if (reason := refusal(backend, needs)) and refusal(backend, near) is None:
            warn_once(
                f"spanwise is using its slower {chosen!r} back end for sparse attention. Of {backend!r}: {reason}"
            )


def run(problem: Problem, work: Callable[[Backend, Problem], _Result]) -> _Result:
    """On the back end that serves the problem, which is handed over with its target."""
    needs, requested, device = needs_of(problem), problem.options.backend, problem.q.device
    if requested is None:
        _warn_if_slower(needs, choose(needs))
    with made_current(device):
        return serve(needs, requested, lambda name: work(load(name), problem._replace(target=target_for(name, device))))
