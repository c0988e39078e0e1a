"""FlashAttention 3's e4m3 inputs. They are attended in bfloat16, which holds every e4m3 value."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._core.checks import check_layout, check_on_one_device
from spanwise._kernels.cache_calls import given
from spanwise._kernels.torch_fp8 import E4M3
from spanwise.compat._flash_tokens import Tokens


class Descales(NamedTuple):
    """float32 [batch, kv_heads]. A stored value times its descale is the real one."""

    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None

    def checked(self, q: Tensor, batch: int, kv_heads: int) -> "Descales":
        """Those that count. FlashAttention 3 reads none for other dtypes, and engines pass them regardless."""
        if q.dtype != E4M3:
            return NO_DESCALES
        for name, x in given(q_descale=self.q_descale, k_descale=self.k_descale, v_descale=self.v_descale).items():
            check_on_one_device(**{"q": q, name: x})
            check_layout(name, x, (torch.float32,), batch=batch, kv_heads=kv_heads)
        return self

    @property
    def out_dtype(self) -> torch.dtype | None:
        """The output is rounded only once, after its descale."""
        return None if self.v_descale is None else torch.float32

    def fold_into(self, q: Tensor, queries: Tokens) -> Tensor:
        """K's descale goes into q too, since the kernels take no scale for each request."""
        factors = [x for x in (self.q_descale, self.k_descale) if x is not None]
        if not factors:
            return q
        return _times(q, factors[0] * factors[1] if len(factors) == 2 else factors[0], queries)

    def apply_to(self, out: Tensor, queries: Tokens) -> Tensor:
        return out if self.v_descale is None else _times(out, self.v_descale, queries)


NO_DESCALES = Descales()


def widened(x: Tensor) -> Tensor:
    return x.bfloat16() if x.dtype == E4M3 else x


def _times(x: Tensor, factors: Tensor, queries: Tokens) -> Tensor:
    groups = x.unflatten(-2, (factors.shape[1], x.shape[-2] // factors.shape[1]))
    return (groups * factors[queries.locate()[0]][..., None, None]).flatten(-3, -2).bfloat16()
