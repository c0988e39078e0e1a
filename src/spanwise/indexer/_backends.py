"""The back ends of the indexer's calls, and what each refuses."""

import functools
import importlib
from collections.abc import Callable
from typing import cast

import torch

from spanwise._kernels.torch_fp8 import E4M3
from spanwise._runtime.device import made_current
from spanwise._runtime.warn import warn_once
from spanwise.indexer._problem import Backend, Loss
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

_MOST_HEADS, _WIDEST, _MOST_BYTES, _HOPPER_DIM = 128, 256, 2**15, 128
_HOPPER_LATENTS = (576, 512)
_LARGE, _GQA = "large indexer", "several KV heads"


def _size_refusal(needs: Needs) -> str | None:
    limits = f"{_MOST_HEADS} heads and dim {_WIDEST}, where a token's q, padded to powers of two, takes up to 32 KiB"
    return f"it takes an indexer of up to {limits}" if _LARGE in needs.features else None


def _triton_refusal(target: Target, needs: Needs) -> str | None:
    return _size_refusal(needs) or portable_refusal(target, needs)


def _hopper_refusal(target: Target, needs: Needs) -> str | None:
    if reason := wgmma_refusal(target, needs._replace(dtype=torch.float16) if needs.dtype == E4M3 else needs):
        return reason
    if needs.dim != _HOPPER_DIM:
        return f"it takes an indexer of dim {_HOPPER_DIM}, not {needs.dim}"
    return _size_refusal(needs)


def _hopper_loss_refusal(target: Target, needs: Needs) -> str | None:
    if reason := _hopper_refusal(target, needs):
        return reason
    if needs.v_dim not in _HOPPER_LATENTS or _GQA in needs.features:
        return "it takes attention on one latent, of 576 or 512"
    return None


register(
    "indexer",
    {"hopper": _hopper_refusal, "triton": _triton_refusal},
    lambda device, dtype, head_dim: Needs("indexer", device, dtype, _HOPPER_DIM),
)
register(
    "indexer_loss",
    {"hopper": _hopper_loss_refusal, "triton": _triton_refusal},
    lambda device, dtype, head_dim: Needs("indexer_loss", device, dtype, _HOPPER_DIM, _HOPPER_LATENTS[0]),
)


def search_needs(q: torch.Tensor, dtype: torch.dtype) -> Needs:
    """`dtype` is that of the products."""
    heads, dim = int(q.shape[2]), int(q.shape[3])
    size = max(dtype.itemsize, 2) << (heads - 1).bit_length() + (dim - 1).bit_length()
    is_large = heads > _MOST_HEADS or dim > _WIDEST or size > _MOST_BYTES
    return Needs("indexer", q.device, dtype, dim, 0, (_LARGE,) * is_large)


def loss_needs(problem: Loss) -> Needs:
    """`v_dim` holds the attention's dim."""
    needs = search_needs(problem.index_q, problem.q.dtype)
    features = needs.features + (_GQA,) * (problem.k.shape[2] > 1)
    return needs._replace(operation="indexer_loss", v_dim=int(problem.q.shape[3]), features=features)


@functools.cache
def load(backend: BackendName) -> Backend:
    """Imported on first use, since two of them need Triton."""
    return cast(Backend, importlib.import_module(f"spanwise.indexer._{backend}._passes"))


def run(needs: Needs, requested: str | None, work: Callable[[Backend, Target | None], None]) -> None:
    is_too_large = requested is None and choose(needs) == "torch" and _size_refusal(needs)
    if is_too_large and needs.device.type != "cpu" and not refusal("triton", needs._replace(features=())):
        warn_once(f"spanwise is using its slower 'torch' back end for the indexer. Of 'triton': {is_too_large}")
    with made_current(needs.device):
        serve(needs, requested, lambda name: work(load(name), target_for(name, needs.device)))
