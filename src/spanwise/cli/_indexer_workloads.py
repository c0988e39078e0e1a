"""The workloads of the indexer's calls."""

from itertools import product

import torch

import spanwise as sw
from spanwise._kernels.torch_fp8 import E4M3
from spanwise.indexer._backends import search_needs
from spanwise.indexer._format import SCALE_BYTES
from spanwise.platform._choice import Needs, choose

LATENT_HEADS = (8, 16, 24, 32, 48, 64, 128)
"""The loss takes the attention's heads in blocks of a few sizes, and a padded block has a kernel of its own."""
_DIM, _TOKENS = 128, 32
_PAGE_SIZES = (64, 16)
"""A block of keys lies within one page, or it does not."""


def _masks_and_placement(chosen: tuple[str, ...]) -> tuple[tuple[sw.Mask | None, ...], sw.Placement | None]:
    causal = sw.masks.causal(_TOKENS)
    # One rank takes the same kernels as many.
    return (None, causal), sw.place(causal, None) if "ranks" in chosen else None


def select(dtype: torch.dtype, heads: int, chosen: tuple[str, ...]) -> None:
    q, weights = torch.zeros(1, _TOKENS, heads, _DIM, dtype=dtype), torch.zeros(1, _TOKENS, heads)
    # Naming the back end makes a failure to build an error, not a warning.
    backend, (masks, placement) = choose(search_needs(q, dtype)), _masks_and_placement(chosen)
    k, scales = q.new_zeros(1, _TOKENS, _DIM), torch.ones(1, _TOKENS)
    for mask, k_scale in product(masks, (None, scales)):
        sw.select_keys(q, k, weights, 2, mask, k_scale=k_scale, placement=placement, backend=backend)
    table, positions = torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1, _TOKENS, dtype=torch.int32)
    for page_size in _PAGE_SIZES:
        cache = torch.zeros(2, page_size, 1, _DIM + SCALE_BYTES, dtype=torch.uint8)
        sw.select_slots(q, cache, weights, table, table[0], 2, backend=backend)
    for own in (positions, positions.long()):
        sw.indexer_append(cache, k, table, own, k_scale=scales if dtype == E4M3 else None, backend=backend)


def train(dtype: torch.dtype, index_heads: int, dim: int, group: int, kv_heads: int, chosen: tuple[str, ...]) -> None:
    def zeros(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.zeros(1, _TOKENS, *shape, dtype=dtype, requires_grad=dtype.is_floating_point)

    indexer = zeros(index_heads, _DIM), zeros(_DIM), zeros(index_heads, dtype=torch.float32)
    q, k, (masks, placement) = zeros(kv_heads * group, dim), zeros(kv_heads, dim), _masks_and_placement(chosen)
    features, deterministic = ("several KV heads",) * (kv_heads > 1), "deterministic" in chosen
    backend = choose(Needs("indexer_loss", q.device, dtype, _DIM, dim, features))
    for mask, indices in product(masks, (None, zeros(2, dtype=torch.int32), zeros(2, dtype=torch.int64))):
        for is_training in (False, True):
            with torch.set_grad_enabled(is_training):
                losses = sw.indexer_loss(
                    *indexer, q, k, indices, mask, deterministic=deterministic, placement=placement, backend=backend
                )
        losses.backward(torch.zeros_like(losses))
