"""The workloads of the calls on a paged cache."""

from functools import partial
from itertools import product
from typing import Any

import torch

import spanwise as sw
from spanwise.mla._format import DIM, FORMS, LATENT
from spanwise.platform._choice import Needs, choose

_HOST = torch.device("cpu")
MLA_CACHES = {
    "pages of 64": (64, 0),
    "pages of 16": (16, 0),
    "other pages": (1, 0),
    **{f"FP8 in {size} bytes": (64, size) for size in FORMS},
}
"""The page size, and the bytes of a token in a grouped cache."""


def _options(q: torch.Tensor, chosen: tuple[str, ...]) -> dict[str, Any]:
    # A rank's partial result is float32, and its sinks are left to the merge.
    has_sinks = "sinks" in chosen and "ranks" not in chosen
    return {
        "sinks": torch.zeros(q.shape[-2]) if has_sinks else None,
        "draft_mask": torch.ones(1, 1, 1, dtype=torch.bool) if "draft-mask" in chosen else None,
        "out_dtype": torch.float32 if "ranks" in chosen else None,
    }


def _scales(chosen: tuple[str, ...]) -> tuple[torch.Tensor | None, ...]:
    """A number takes the kernel of no scale."""
    return (None, torch.ones(1)) if "fp8" in chosen else (None,)


def serve(dtype: torch.dtype, dim: int, v_dim: int, chosen: tuple[str, ...]) -> None:
    """Ragged queries are on both lists of blocks. The others skip the scheduler, unless there is a window."""
    features, stored = (("fp8",), torch.uint8) if "fp8" in chosen else ((), dtype)
    backend, table = choose(Needs("paged", _HOST, dtype, dim, v_dim, features)), torch.zeros(2, 1, dtype=torch.int32)
    q, lengths = torch.zeros(64, 16, dim, dtype=dtype), torch.zeros(2, dtype=torch.int32)
    options = _options(q, chosen)
    options |= {"softcap": 30.0 if "softcap" in chosen else None}
    # A rank's slice of the slopes may be at any address, and Triton compiles for the aligned ones apart.
    slopes = (torch.zeros(16), torch.zeros(17)[1:]) if "alibi" in chosen else (None,)
    # Hopper has a loader for pages of whole boxes, and one for the rest.
    for scale, page_size, own_slopes in product(_scales(chosen), (16, 1), slopes):
        options["alibi_slopes"] = own_slopes
        k_cache, v_cache = (torch.zeros(2, page_size, 2, size, dtype=stored) for size in (dim, v_dim))
        shared: dict[str, Any] = {"k_scale": scale, "v_scale": scale, "backend": backend}
        attend = partial(sw.paged_attention, k_cache=k_cache, v_cache=v_cache, block_table=table, lengths=lengths)
        attend(q, cu_seqlens_q=lengths.new_zeros(3), **options, **shared)
        for window in (None, 1):
            attend(q[:2, None], window=window, **options, **shared)
        for slots in (lengths, lengths.long()):
            sw.paged_append(k_cache, v_cache, q.new_zeros(2, 2, dim), q.new_zeros(2, 2, v_dim), slots, **shared)


def decode(dtype: torch.dtype, kind: str, heads: int, chosen: tuple[str, ...]) -> None:
    """With "fp8" the cache is a plain one, unless its kind is grouped."""
    page_size, grouped = MLA_CACHES[kind]
    dim, table = FORMS[grouped].dim if grouped else DIM, torch.zeros(2, 1, dtype=torch.int32)
    backend, q = choose(Needs("mla", _HOST, dtype, dim, LATENT)), torch.zeros(2, 1, heads, dim, dtype=dtype)
    cache = torch.zeros(2, page_size, 1, grouped or dim, dtype=torch.uint8 if grouped or "fp8" in chosen else dtype)
    options, boundaries = _options(q, chosen), torch.zeros(3, dtype=torch.int32) if "ragged" in chosen else None
    for scale in _scales(() if grouped else chosen):
        shared: dict[str, Any] = {"kv_scale": scale, "backend": backend}
        queries = q if boundaries is None else q[:, 0]
        sw.mla_decode(queries, cache, table, table[:, 0], scale=1.0, cu_seqlens_q=boundaries, **options, **shared)
        # Counts take the same kernel as an extra cache does.
        for counts in (None, table[:, 0]):
            sw.mla_sparse(q, cache, table[..., None], scale=1.0, topk_length=counts, sinks=options["sinks"], **shared)
        for positions in (table, table.long()):
            sw.mla_append(cache, torch.zeros(2, 1, 1, dim, dtype=dtype), table, positions, **shared)
