"""How a model's tokens meet, other than in plain self-attention."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import import_utils

from spanwise._runtime.warn import warn_once
from spanwise.integrations.transformers._documents import Packing

_PLAIN_LAYERS = ("attention", "full_attention", "sliding_attention", "chunked_attention", "mlp", "moe")
_DENSELY_INDEXED = "deepseek_sparse_attention"
INDEXED = ("indexed_attention", _DENSELY_INDEXED, "minimax_m3_sparse")
"""Layers with an indexer. The last two names are those of Transformers 5.17."""
_KERNELS = {
    "causal-conv1d": import_utils.is_causal_conv1d_available,
    "flash-linear-attention": import_utils.is_flash_linear_attention_available,
    "mamba-ssm": import_utils.is_mamba_2_ssm_available,
}
_VARLEN_SCANS = {"torch_chunk_gated_delta_rule": "flash-linear-attention", "mamba2_chunk_scan": "mamba-ssm"}
"""Transformers' recurrences that restart at a document, each with the package whose kernel does so."""


def has_cross_attention(module: nn.Module) -> bool:
    """Of the whole model. Its keywords reach every layer alike, and nothing tells which sequence they describe."""
    config = getattr(module, "config", None)
    flags = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")
    return any(getattr(config, flag, False) for flag in flags) or bool(getattr(module, "is_cross_attention", False))


def packs_by_position(config: Any) -> bool:
    """Whether positions that restart mean documents. To an encoder such as CLIP's, they may only pick embeddings."""
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or bool(getattr(config, "rope_parameters", None))


def indexes_a_dense_mask(config: Any) -> bool:
    """Whether the model's indexers add its mask to their own scores."""
    return _DENSELY_INDEXED in (getattr(config, "layer_types", None) or ())


def other_layer_type(config: Any, ignored: tuple[str, ...] = ()) -> str | None:
    """A kind of layer through which tokens meet without plain attention, such as a recurrent one."""
    for kind in getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ():
        if kind not in _PLAIN_LAYERS and kind not in ignored:
            return kind
    return None


def leaking_layer_type(
    model: nn.Module, config: Any, packing: Packing, device: torch.device, ignored: tuple[str, ...] = ()
) -> str | None:
    """A kind of layer that would carry one packed document into the next, in this call."""
    kind = other_layer_type(config, ignored)
    if kind is None or packing.seq_idx is None or packing.cu_seq_lens_q is None or device.type != "cuda":
        return kind
    packages = _varlen_packages(model, kind)
    return None if packages and all(_KERNELS[package]() for package in packages) else kind


def cure_for_packing(model: nn.Module, kind: str) -> str:
    cure = "give each document a row"
    if packages := _varlen_packages(model, kind):
        cure += f", or pass seq_idx, cu_seq_lens_q and cu_seq_lens_k, on a GPU with {' and '.join(packages)} installed"
    return cure


def warn_of_leak(model: nn.Module, kind: str) -> None:
    warn_once(
        f"packed documents are kept apart in attention, but reach each other through this model's {kind} layers; "
        f"{cure_for_packing(model, kind)}"
    )


def _varlen_packages(model: nn.Module, kind: str) -> list[str]:
    """Those with which the model's other layers keep documents apart. It is empty if none are known to."""
    functions = inspect.unwrap(type(model).forward).__globals__
    scans = [package for name, package in _VARLEN_SCANS.items() if name in functions]
    return ["causal-conv1d", *scans] if "causal_conv1d_fn" in functions and (scans or kind == "conv") else []
