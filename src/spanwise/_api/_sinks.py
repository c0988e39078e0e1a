"""Whether an op adds a call's sinks, or a merge after it does."""

from typing import TypeVar

import torch
from torch import Tensor

from spanwise._core.checks import check_sinks
from spanwise._core.dtypes import wide_dtype
from spanwise.attention import _options as dense
from spanwise.attention._merge import merge
from spanwise.sparse import _options as sparse

_Options = TypeVar("_Options", dense.Options, sparse.Options)


def route_sinks(
    sinks: Tensor | None, q: Tensor, options: _Options, return_lse: bool
) -> tuple[Tensor | None, bool, _Options]:
    """(the op's sinks, whether `merge_sinks` must add them instead, the op's options).

    An op's LSE includes its sinks. A merge adds them where the plain LSE is needed: by the caller, or by the backward
    of a wider output, which finds the empty rows by it.
    """
    if sinks is None:
        return None, False, options
    check_sinks(sinks, q)
    if return_lse or options.out_dtype != q.dtype:
        return None, True, options._replace(out_dtype=wide_dtype(q.dtype))
    return sinks.to(wide_dtype(q.dtype)), False, options


def merge_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    return merge([out], [lse], sinks=sinks)[0].to(out_dtype)
