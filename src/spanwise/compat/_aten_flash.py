"""Spanwise as the kernels of PyTorch's flash operators, which serve SDPA and `varlen_attn`.

These run below autograd, so each pass is a call of its own. Compiled code takes a result to be laid out like its input.
"""

from typing import Any

import torch
from torch import Tensor

from spanwise._core.dtypes import without_autocast
from spanwise._runtime.torch_private import flash_operators
from spanwise.compat._flash_cache import Names, attend_to_cache
from spanwise.compat._flash_dense import attend, differentiate
from spanwise.compat._flash_options import Options, read_options

_PAGED = Names("block_table", "key", "value", "seqused_k")


def _options(dropout_p: float, is_causal: bool, scale: float | None, *sides: int | None) -> Options:
    window = [-1 if side is None else side for side in sides]
    return read_options(scale, is_causal, window, 0.0, dropout_p=dropout_p)


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    return result if result.stride() == like.stride() else torch.empty_like(like).copy_(result)


def _swap_heads(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Any = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(out, lse, the dropout's seed and a spare word, a word that PyTorch does not use, an empty debug mask)."""
    options = _options(dropout_p, is_causal, scale, window_size_left, window_size_right)
    if alibi_slopes is not None:
        raise NotImplementedError(
            "alibi_slopes is refused, as PyTorch's backward operator has none; call spanwise.attention with them"
        )
    if dropout_p and (return_debug_mask or block_table is not None):
        other = "return_debug_mask" if return_debug_mask else "block_table"
        raise NotImplementedError(f"dropout_p is {dropout_p}, and Spanwise has no dropout with {other}")
    if v.shape[-1] != q.shape[-1]:
        raise ValueError(f"value has head dim {v.shape[-1]}, and PyTorch's flash operators need query's {q.shape[-1]}")
    state = torch.empty(2, dtype=torch.int64, device=q.device)
    with torch.no_grad(), without_autocast(q.device):
        if block_table is None:
            seed = state.random_()[0] if dropout_p else None
            out, lse = attend(
                q,
                k,
                v,
                options,
                True,
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_k=cu_seqlens_k,
                seqused_k=seqused_k,
                seed=seed,
            )
        else:
            lengths = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
            out, lse = attend_to_cache(
                q, k, v, block_table, lengths, options, _PAGED, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_q
            )
        return _laid_out(out, q), lse, state.view(torch.uint64), state.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    result, lse, *_ = _forward(*arguments, **keywords)
    out.copy_(result)
    return lse


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    options = _options(dropout_p, is_causal, scale, window_size_left, window_size_right)
    seed = state.view(torch.int64)[0] if dropout_p else None
    with torch.no_grad(), without_autocast(q.device):
        gradients = differentiate(q, k, v, out, lse, dout, options, cu_seqlens_q, cu_seqlens_k, seed)
        return tuple(map(_laid_out, gradients, (q, k, v)))


def _sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = _swap_heads(q, k, v)
    sizes = (None, None, q.shape[1], k.shape[1])
    out, lse, *others = _forward(q, k, v, *sizes, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, *sizes, *others


def _sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """It takes what `_backward` does. The first five have their heads before their tokens."""
    swapped: list[Any] = [*_swap_heads(*arguments[:5]), *arguments[5:]]
    return tuple(_swap_heads(*_backward(*swapped, scale=scale)))


class _Activation:
    """PyTorch holds this for as long as Spanwise is its choice."""

    def __init__(self) -> None:
        kernels: list[Any] = [_forward, _forward_into, _backward, _sdpa_forward, _sdpa_backward]
        library = torch.library.Library("aten", "IMPL")
        for operator, kernel in zip(flash_operators(), kernels, strict=True):
            for device in ("CUDA", "CPU") if operator else ():
                library.impl(operator, kernel, device)
        self._library: torch.library.Library | None = library
        # On some GPUs SDPA tries cuDNN first, and would never reach these operators.
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        """A library's kernels leave the dispatcher with its last reference."""
        self._library = None
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)


def register() -> None:
    """Offers the name "SPANWISE". Nothing else changes until a user activates it."""
    if offer := getattr(torch.nn.attention, "register_flash_attention_impl", None):
        offer("SPANWISE", register_fn=_Activation)
