"""Paddle's `flashmask_attention`, for torch tensors and Paddle's. Paddle is imported only if its objects are passed."""

from typing import Any, Literal

import torch
from torch import Tensor

from spanwise._api import attention
from spanwise._comm.group import ranks_of
from spanwise._core.checks import check_are_tensors, check_layout, is_readable, refuse
from spanwise._core.dtypes import autocast
from spanwise._runtime.torch_private import assume_constant_result
from spanwise._runtime.warn import warn_once
from spanwise.attention import _checks
from spanwise.attention._options import Options, resolved
from spanwise.compat._paddle_bridge import is_from_paddle, takes_paddle
from spanwise.compat._paddle_groups import as_torch_group, is_paddle_group, rank_and_size
from spanwise.context_parallel._gathered import attend_gathered
from spanwise.masks import _patterns
from spanwise.masks._checks import window_sides
from spanwise.masks._mask import Mask, assemble, complete
from spanwise.masks._spans import from_runs

__all__ = ["flashmask_attention"]

_BLOCK = 128
_INTEGERS = (torch.int32, torch.int64)
_SEED_STRIDE = 0x2545F4914F6CDD1D
"""Odd and large, so that nearby pairs of a seed and an offset give different seeds."""


@takes_paddle
def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    key_order: Literal["rank", "local_last"] | None = None,
    group: Any = None,
) -> Any:
    """Attention under a FlashMask. Tensors are [batch, tokens, heads, dim], and all torch's or all Paddle's.

    Args:
        startend_row_indices: integers [B|1, Hm, Sk, 1|2|4], as `Mask.from_flashmask` reads them.
        window_size: w or (left, right), in place of the indices. With `causal`, right is 0.
        fixed_seed_offset: integers [2], which decide what dropout drops. By default they are drawn from the tensors'
            framework: from its generator, or from the one that Paddle knows as `rng_name`.
        training: False turns dropout off.
        name: ignored.
        block_mask: integers [B|1, Hm, ceil(Sq / 128), ceil(Sk / 128)]. 0 hides a block. Waits for the device.
        key_order: the order of the ranks' keys in the indices and `block_mask`: "rank", the default, or "local_last",
            which is that rolled by `-S_local * (rank + 1)`, as Paddle's kernel takes it. Name it with a Paddle group.
        group: torch's or Paddle's. The tensors are then equal shards in rank order, and the masks have this rank's
            rows and all the ranks' keys. `causal` and `window_size` compare positions in the whole sequence.

    Returns:
        The output, or a list of it and what was asked for: the LSE, float32 [B, H, Sq], then the seed and offset.
    """
    check_are_tensors(query=query, key=key, value=value)
    q, k, v = autocast(query), autocast(key), autocast(value)
    _checks.check_inputs(q, k, v)
    given: Any = (softmax_scale, None, dropout, None, _is_deterministic(), None)
    q, options = resolved(Options(*given), q)
    rank, ranks = rank_and_size(group)
    if key_order not in (None, "rank", "local_last"):
        raise ValueError(f"key_order is {key_order!r}, and must be 'rank' or 'local_last'")
    # Rolling by this puts the masks' keys in rank order.
    shift = (rank + 1) % ranks * k.shape[1] if key_order == "local_last" else 0
    mask = _mask(q, k, startend_row_indices, bool(causal), window_size, rank, ranks, shift)
    if block_mask is not None:
        mask = mask & _blocks(q, k, block_mask, ranks, shift)
    has_key_axis = startend_row_indices is not None or block_mask is not None
    if key_order is None and has_key_axis and ranks > 1 and is_paddle_group(group):
        _warn_of_unnamed_order()

    dropout, seed_offset, seed = dropout if training else 0.0, fixed_seed_offset, None
    if seed_offset is not None:
        check_are_tensors(fixed_seed_offset=seed_offset)
        check_layout("fixed_seed_offset", seed_offset, _INTEGERS, seed_and_offset=2)
    elif dropout or return_seed_offset:
        seed_offset = _draw_seed_offset(q.device, rng_name)
    if dropout:
        seed = (seed_offset[0].long() * _SEED_STRIDE + seed_offset[1]).to(q.device)

    if ranks == 1:
        chosen: Any = {"scale": options.scale, "dropout": dropout, "deterministic": options.deterministic}
        out, lse = attention(q, k, v, mask, seed=seed, return_lse=True, **chosen)
    else:
        name, options = ranks_of(as_torch_group(group)).name, options._replace(dropout=float(dropout))
        out, lse = attend_gathered(q, k, v, mask._plan.data, seed, name, mask._plan.span_count, options)
        lse = lse.float()
    results = [out] + [lse] * bool(return_softmax_lse) + [seed_offset] * bool(return_seed_offset)
    return results if len(results) > 1 else out


@assume_constant_result
def _warn_of_unnamed_order() -> None:
    """A compile warns as it traces, with no graph break."""
    warn_once(
        "flashmask_attention reads the mask's keys in rank order, but Paddle's own kernel puts each rank's shard last; "
        "pass key_order='local_last' if the mask is rolled by -S_local * (rank + 1) for it, or else key_order='rank'"
    )


def _draw_seed_offset(device: torch.device, rng_name: str) -> Tensor:
    if is_from_paddle():
        from spanwise.compat._paddle_tensors import draw_seed_offset

        return draw_seed_offset(rng_name)
    if rng_name:
        raise ValueError(f"rng_name is {rng_name!r}, but torch has no named generators; pass fixed_seed_offset")
    return torch.randint(2**62, (2,), device=device)


def _is_deterministic() -> bool:
    if is_from_paddle():
        from spanwise.compat._paddle_tensors import wants_determinism

        if wants_determinism():
            return True
    return torch.are_deterministic_algorithms_enabled()


def _mask(
    q: Tensor, k: Tensor, indices: Any, causal: bool, window_size: Any, rank: int, ranks: int, shift: int
) -> Mask:
    # Masks align their last row with the last key, so this one runs from this rank's first row to the sequence's end.
    rows, keys = (ranks - rank) * q.shape[1], ranks * k.shape[1]
    if indices is not None:
        if window_size is not None:
            raise ValueError("window_size and startend_row_indices were both given; put the window in the indices")
        _check_mask("startend_row_indices", indices, q, k, keys=None, n=None)
        if indices.shape[2] != keys:
            whole = (
                f"{keys}: key's {k.shape[1]} tokens times the group's {ranks} ranks" if ranks > 1 else f"key's {keys}"
            )
            raise ValueError(f"startend_row_indices has {indices.shape[2]} keys on axis 2, and needs {whole}")
        mask = Mask.from_flashmask(_rolled(indices, shift), causal=causal, q_len=rows).to(q.device)
    elif window_size is not None:
        left, right = window_sides("window_size", window_size)
        right = left if right is None else right
        mask = _patterns.window(rows, left, 0 if causal else right, k_len=keys, device=q.device)
    else:
        mask = complete(None, causal, rows, keys, q.device)
    return mask if rank == ranks - 1 else mask.rows(0, q.shape[1])


def _rolled(by_key: Tensor, shift: int) -> Tensor:
    return by_key.roll(shift, 2) if shift else by_key


def _blocks(q: Tensor, k: Tensor, kept: Any, ranks: int, shift: int) -> Mask:
    q_len, k_len = q.shape[1], ranks * k.shape[1]
    _check_mask("block_mask", kept, q, k, query_blocks=-(-q_len // _BLOCK), key_blocks=-(-k_len // _BLOCK))
    if is_readable(kept):
        refuse("block_mask", kept, (kept != 0) & (kept != 1), "it must be 1 to keep a block, or 0 to hide it")
    spans = (from_runs(kept.mT != 0, "block_mask") * _BLOCK).to(q.device)
    return assemble("block_mask", _rolled(spans.repeat_interleave(_BLOCK, 2)[:, :, :k_len], shift), q_len)


def _check_mask(name: str, x: Any, q: Tensor, k: Tensor, **last_axes: int | None) -> None:
    check_are_tensors(**{name: x})
    check_layout(name, x, _INTEGERS, batch=None, heads=None, **last_axes)
    if x.shape[0] != 1 and x.shape[0] != q.shape[0]:
        raise ValueError(f"{name} has batch size {x.shape[0]}, and needs 1 or query's {q.shape[0]}")
    if x.shape[1] != 1 and x.shape[1] != k.shape[2] and x.shape[1] != q.shape[2]:
        raise ValueError(f"{name} has {x.shape[1]} heads, and needs 1, key's {k.shape[2]} or query's {q.shape[2]}")
