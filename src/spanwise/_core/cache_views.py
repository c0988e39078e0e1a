"""A paged cache of any strides, seen as one run of tokens."""

import math
import operator

from torch import Tensor


def single_tokens(cache: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """A view with pages of one token, and how many of those lie between two of the cache's pages, and two tokens."""
    (pages, page_size, *sizes), (page_stride, token_stride, *strides) = cache.shape, cache.stride()
    if pages <= 1 or page_size == 1 or page_stride == page_size * token_stride:
        return cache.flatten(0, 1)[:, None], (page_size, 1)
    # `torch.compile` cannot trace the gcd of symbolic strides, and `index` makes them constants.
    unit = math.gcd(operator.index(page_stride), operator.index(token_stride))
    page_step, token_step = page_stride // unit, token_stride // unit
    last = (pages - 1) * page_step + (page_size - 1) * token_step
    # Some of this view's pages fall between the real tokens. No table names them.
    return cache.as_strided((last + 1, 1, *sizes), (unit, unit, *strides)), (page_step, token_step)
