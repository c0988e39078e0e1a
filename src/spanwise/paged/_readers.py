"""How the `torch` back end gathers tokens from a cache."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from spanwise._core.cache_views import single_tokens
from spanwise._kernels.torch_fp8 import E4M3

MOST_TOKENS = 2048

Reader = Callable[[Tensor, Tensor, list[int]], Iterator[Tensor]]
"""From tokens' pages and offsets to [kv_heads, tokens, dim], in pieces of these sizes. Each may overwrite the last."""


def _labelled(stored: Tensor) -> Tensor:
    return stored.view(E4M3) if stored.dtype == torch.uint8 else stored


def _read_on_device(
    cache: Tensor, dtype: torch.dtype, pages: Tensor, offsets: Tensor, sizes: list[int]
) -> Iterator[Tensor]:
    for places in zip(pages.split(sizes), offsets.split(sizes), strict=True):
        yield _labelled(cache[places]).to(dtype).transpose(0, 1)


def reader_of(cache: Tensor, dtype: torch.dtype) -> Reader:
    if cache.device.type != "cpu":
        return partial(_read_on_device, cache, dtype)
    one_to_a_page, (page_step, token_step) = single_tokens(cache)
    all_tokens = one_to_a_page[:, 0]
    # A fresh buffer for each read would cost more in page faults than the copy does.
    raw = cache.new_empty(MOST_TOKENS, *cache.shape[2:])
    wide = raw if raw.dtype == dtype else torch.empty_like(raw, dtype=dtype)

    def read(pages: Tensor, offsets: Tensor, sizes: list[int]) -> Iterator[Tensor]:
        for rows in (pages * page_step).add_(offsets, alpha=token_step).split(sizes):
            tokens = torch.index_select(all_tokens, 0, rows, out=raw[: rows.numel()])
            yield (tokens if wide is raw else wide[: rows.numel()].copy_(_labelled(tokens))).transpose(0, 1)

    return read
