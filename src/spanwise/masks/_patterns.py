"""Masks that follow from a few numbers, or from one value for each token."""

import torch
from torch import Tensor

from spanwise._core.checks import count, is_readable, refuse, token_count
from spanwise.masks import _checks
from spanwise.masks._checks import Device, Integers
from spanwise.masks._mask import Mask, assemble, complete
from spanwise.masks._plan import pack_flags
from spanwise.masks._spans import merged, pair


def causal(q_len: int, k_len: int | None = None, *, device: Device = None) -> Mask:
    """Query i sees keys up to `i + k_len - q_len`: the last query sees them all."""
    q_len = token_count("q_len", q_len)
    k_len = q_len if k_len is None else token_count("k_len", k_len)
    return complete(None, True, q_len, k_len, torch.empty(0, device=device).device)


def _window_spans(length: int, left: int, right: int, k_len: int, device: Device) -> Tensor:
    reach = length + k_len
    left, right = min(count("left", left), reach), min(count("right", right), reach)
    own_row = torch.arange(length - k_len, length, dtype=torch.int32, device=device)
    return pair(own_row - right, own_row + (left + 1))


def window(length: int, left: int, right: int = 0, *, k_len: int | None = None, device: Device = None) -> Mask:
    """Query i sees keys `i - left` to `i + right`, both included. With `k_len`, the last query is at the last key.

    That aligns the whole row. `documents(window=)` aligns a window in each document.
    """
    length = token_count("length", length)
    k_len = length if k_len is None else token_count("k_len", k_len)
    return assemble("length", _window_spans(length, left, right, k_len, device)[None, None, :, None], length)


def global_window(length: int, global_len: int, left: int, right: int = 0, *, device: Device = None) -> Mask:
    """A window, plus `global_len` first tokens that see all and are seen by all. `& causal(length)` makes it causal."""
    length, global_len = token_count("length", length), count("global_len", global_len)
    if global_len > length:
        raise ValueError(f"global_len is {global_len}, but it must be at most length, which is {length}")
    near = _window_spans(length, left, right, length, device)
    keys = torch.arange(length, device=near.device)
    far = pair(torch.zeros_like(keys), torch.where(keys < global_len, length, global_len))
    return assemble("length", merged(torch.stack((far, near), 1), length)[None, None], length)


def prefix(length: int, prefix_len: int | Integers, *, device: Device = None) -> Mask:
    """Prefix-LM: every token sees the first `prefix_len`, and the rest is causal. One length, or [B] of them."""
    length = token_count("length", length)
    prefixes = _checks.integers("prefix_len", prefix_len, (0, 1), "[] or [batch]")
    _checks.check_range("prefix_len", prefixes, length)
    prefixes = _checks.send(prefixes, device)
    keys = torch.arange(length, device=prefixes.device)
    start = torch.where(keys < prefixes.reshape(-1, 1), 0, keys)
    return assemble("prefix_len", pair(start, torch.full_like(keys, length))[:, None, :, None], length)


def padding(keep: Tensor, *, device: Device = None) -> Mask:
    """A token whose `keep` is False, or 0, neither sees nor is seen. `keep` is [B, S] or [S]."""
    keep = _checks.as_tensor("keep", keep, (1, 2), "[batch, tokens]")
    if keep.is_floating_point() and keep.numel():
        raise TypeError(f"keep must be bool, or integers that are 0 or 1, not {keep.dtype}")
    if keep.dtype != torch.bool and is_readable(keep):
        refuse("keep", keep, (keep != 0) & (keep != 1), "it must be 0 or 1; for document ids use documents(ids=)")
    keep = torch.atleast_2d(_checks.send(keep, device)).bool()[:, None]
    end = keep.int() * keep.shape[2]
    return assemble("keep", pair(torch.zeros_like(end), end)[:, :, :, None], keep.shape[2], kept=pack_flags(keep))


def bidirectional_spans(length: int, spans: Integers, *, device: Device = None) -> Mask:
    """Causal, except that the tokens inside each (start, end), such as an image's, all see each other.

    `spans` is [n, 2] or [B, n, 2]; fill a batch with (0, 0).
    """
    length = token_count("length", length)
    edges = _checks.integers("spans", spans, (1, 2, 3), "[n, 2] or [batch, n, 2]")
    if edges.shape[-1] == 0 and edges.ndim < 3:
        # An empty list has no pairs to show its last axis.
        edges = edges.new_empty(*edges.shape, 2)
    if edges.ndim == 1 or edges.shape[-1] != 2:
        raise ValueError(f"spans has shape {list(edges.shape)}, and must be [n, 2] or [batch, n, 2]")
    _checks.check_range("spans", edges, length)
    if is_readable(edges):
        refuse("spans", edges, edges[..., 0] > edges[..., 1], "a span's start cannot be after its end")
    first, end = _checks.send(edges if edges.ndim == 3 else edges[None], device).long().clamp(0, length).unbind(2)
    keys = torch.arange(length, device=first.device).repeat(len(first), 1)
    # The earliest span that holds a key starts where the farthest end so far first exceeds that key.
    farthest = first.new_zeros(len(first), length + 1).scatter_reduce(1, first, end, "amax").cummax(1).values
    start = torch.minimum(torch.searchsorted(farthest, keys, right=True), keys)
    return assemble("spans", pair(start, torch.full_like(keys, length))[:, None, :, None], length)


def eviction(expiry: Integers, *, device: Device = None) -> Mask:
    """Causal, with key j hidden from row `expiry[..., j]` on. `expiry` is [S], [B, S] or [B|1, Hm, S]."""
    end = _checks.integers("expiry", expiry, (1, 2, 3), "[tokens], [batch, tokens] or [batch, heads, tokens]")
    _checks.check_range("expiry", end)
    end = end if end.ndim == 3 else torch.atleast_2d(end)[:, None]
    return assemble("expiry", pair(torch.zeros_like(end), end)[:, :, :, None], end.shape[2], causal=True, device=device)
