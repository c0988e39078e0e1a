"""Paged caches that are hostile wherever they may be, and MLA's accuracy contract as an assertion."""

from typing import NamedTuple

import torch

import spanwise as sw
from spanwise.testing._reference import dense_attention
from tests.helpers import Setup, assert_accurate, over, poisoned_allocations

TORCH = Setup("torch", torch.float32, 576, 512)
TRITON = Setup("triton", torch.float16, 576, 512)
TRITON_BF16 = TRITON._replace(dtype=torch.bfloat16)
HOPPER = TRITON_BF16._replace(backend="hopper")
HOPPER_FP16 = HOPPER._replace(dtype=torch.float16)
every_backend = over(TORCH, TRITON, TRITON_BF16, HOPPER)
SCALE, KV_SCALE, E4M3 = 0.06, 0.037, torch.float8_e4m3fn


def for_form(setup, form):
    """With the dim of a cache's form, which is as `paged` takes it."""
    return setup._replace(dim=512) if form in (584, 528) else setup


def narrow(setup):
    return setup._replace(dim=48, v_dim=32)


at_small_dims = over(narrow(TORCH), narrow(TRITON), HOPPER)
"""As small as each back end takes."""


class Paged(NamedTuple):
    cache: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor
    keys: torch.Tensor
    """[B, longest, dim]: what each sequence holds, then zeros."""


def paged(setup, lengths, page_size=16, *, fp8=False, keys=None):
    """The pages are shuffled. Unused slots hold NaN, and unused table entries wild numbers.

    `fp8` is the bytes of a token in a grouped form, True for 656, or "plain" for e4m3 under KV_SCALE.
    """
    lengths, width = torch.tensor(lengths), -(-max(lengths) // page_size) + 1
    keys = setup.randn(len(lengths), int(lengths.max()), setup.dim) if keys is None else keys
    is_used = torch.arange(width) * page_size < lengths[:, None]
    table = torch.where(torch.arange(width) % 2 == 0, -1, 2**31 - 1).repeat(len(lengths), 1)
    table[is_used] = torch.randperm(int(is_used.sum()) + 2)[2:]
    cache = keys.new_full((int(is_used.sum()) + 2, page_size, 1, setup.dim), torch.nan)
    is_held = torch.arange(keys.shape[1]) < lengths[:, None]
    entry, token = is_held.nonzero().T
    cache[table[entry, token // page_size], token % page_size, 0] = keys[entry, token]
    if fp8 == "plain":
        cache, keys = (cache / KV_SCALE).to(E4M3), (keys / KV_SCALE).to(E4M3).double() * KV_SCALE
    elif fp8:
        cache, keys = (
            sw.quantize_mla_cache(x, token_bytes=656 if fp8 is True else fp8) for x in (cache, keys[:, :, None])
        )
        keys = sw.dequantize_mla_cache(keys, dtype=torch.float32)[:, :, 0]
    keys = keys * is_held[..., None].to(keys.device)
    return Paged(cache, table.int().to(setup.device), lengths.int().to(setup.device), keys)


def visibility(lengths, tokens, width, causal=True, draft_mask=None):
    """bool [B, tokens, width], written out row by row."""
    visible = torch.zeros(len(lengths), tokens, width, dtype=torch.bool)
    for entry, length in enumerate(lengths.tolist()):
        visible[entry, :, :length] = True
        for token in range(tokens):
            for new in range(max(tokens - length, 0), tokens):
                is_seen = (
                    new <= token or not causal
                    if draft_mask is None
                    else draft_mask[entry % len(draft_mask), token, new]
                )
                visible[entry, token, length - tokens + new] = is_seen
    return visible


def reference(q, keys, visible, scale, v_dim, sinks=None):
    """Heads are folded into rows, so that the keys are not repeated."""
    (batch, tokens, heads, _), keys = q.shape, torch.nn.functional.pad(keys, (0, 0, 0, 1))[:, :, None]
    visible = torch.nn.functional.pad(visible.to(q.device), (0, 1)).repeat_interleave(heads, 1)[:, None]
    out, lse = dense_attention(q.flatten(1, 2)[:, :, None], keys, keys[..., :v_dim], visible, scale=scale)
    out, lse = out.view(batch, tokens, heads, v_dim), lse.view(batch, tokens, heads)
    if sinks is not None:
        out = out * torch.where(lse == -torch.inf, 0, lse - sinks.to(lse.dtype)).sigmoid()[..., None]
    return out, lse.mT


def assert_attends(got, q, keys, visible, scale=SCALE, sinks=None):
    out, lse = got
    assert_accurate(
        {"out": out, "lse": lse},
        lambda q, keys: reference(q, keys, visible, scale, out.shape[3], sinks),
        {"q": q, "keys": keys},
        None,
    )


def decode(setup, q, pages, scale=SCALE, **options):
    if pages[0].dtype == E4M3 and pages[0].shape[3] == q.shape[-1]:
        options = {"kv_scale": KV_SCALE} | options
    with poisoned_allocations():
        return sw.mla_decode(q, *pages[:3], scale=scale, v_dim=setup.v_dim, backend=setup.backend, **options)


def check_decode(setup, q, pages, scale=SCALE, causal=True, draft_mask=None, sinks=None, **options):
    got = decode(setup, q, pages, scale, causal=causal, draft_mask=draft_mask, sinks=sinks, **options)
    assert got[0].dtype == q.dtype and got[0].shape == (*q.shape[:3], setup.v_dim)
    visible = visibility(pages.lengths, q.shape[1], pages.keys.shape[1], causal, draft_mask)
    assert_attends(got, q, pages.keys, visible, scale, sinks)
    return got


def raw_decode(setup, q, cache, table, lengths, *, draft_mask=None, dealing=(0, 1, 1), boundaries=None):
    """The registered op, which checks no value even on the host, and can serve one rank of several."""
    options = (None, SCALE, False, setup.v_dim, torch.float32, setup.backend)
    options += (boundaries, None, KV_SCALE if cache.dtype == E4M3 else 1.0)
    cache = cache.view(torch.uint8) if cache.dtype == E4M3 else cache
    with poisoned_allocations():
        return torch.ops.spanwise.mla_decode(q, cache, table, lengths, draft_mask, True, list(dealing), *options)[:2]


def gathered(cache, indices, counts=None):
    """(keys, visible) for `reference`, with each token as a batch entry."""
    slots = sw.dequantize_mla_cache(cache, dtype=torch.float32) if cache.dtype == torch.uint8 else cache
    slots = (slots.double() * KV_SCALE if cache.dtype == E4M3 else slots).flatten(0, 2)
    if counts is not None:
        indices = torch.where(
            torch.arange(indices.shape[2], device=indices.device) < counts[:, None, None], indices, -1
        )
    indices = indices.flatten(0, 1)
    exists = (indices >= 0) & (indices < len(slots))
    return torch.where(exists[..., None], slots[indices * exists], 0), exists[:, None]
