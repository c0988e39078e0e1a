"""Where a packed row's documents start, from each of the ways in which a collator tells a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise._runtime.device import is_capturing
from spanwise._runtime.torch_private import assert_async
from spanwise.integrations.transformers._rules import Keys
from spanwise.masks import _checks
from spanwise.masks._spans import pair


class Packing(NamedTuple):
    """The keywords that describe documents. Any may be None."""

    position_ids: Any
    seq_idx: Any
    cu_seq_lens_q: Any
    cu_seq_lens_k: Any
    numbered_mask: Any
    """[B, tokens]: an `attention_mask` that is not bool, so it may number the documents from 1."""

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Packing":
        get = keywords.get
        return Packing(
            get("position_ids"), get("seq_idx"), get("cu_seq_lens_q"), get("cu_seq_lens_k"), get("numbered_mask")
        )

    def is_explicit(self) -> bool:
        """Positions and `attention_mask` come with every call, but the others only when a caller means to pack."""
        return self.seq_idx is not None or self.cu_seq_lens_q is not None or self.cu_seq_lens_k is not None

    def is_empty(self) -> bool:
        return self.position_ids is None and self.numbered_mask is None and not self.is_explicit()


def find_starts(packing: Packing, keep: Tensor | None, batch: int, length: int, device: torch.device) -> Tensor:
    """bool [B|1, length]: the tokens, other than the first, that start a document. `keep` is False for padding."""
    starts = torch.zeros(1, length, dtype=torch.bool, device=device)
    if packing.position_ids is not None:
        positions = packing.position_ids.to(device)
        starts = _restarts(positions, keep) if positions.ndim == 2 else _origins(positions, keep)
    if packing.numbered_mask is not None:
        numbers = packing.numbered_mask.to(device)
        # A fraction is a weight, and no document's number.
        numbers, is_kept = numbers.long().clamp(min=1), numbers != 0
        last = last_kept(is_kept)
        starts = starts | (is_kept & (last >= 0) & (numbers != numbers.gather(1, last.clamp(min=0))))
    if packing.seq_idx is not None:
        ids = _checks.integers("seq_idx", packing.seq_idx, (2,), "[batch, tokens]").to(device)
        if ids.shape != (batch, length):
            raise ValueError(f"seq_idx has shape {list(ids.shape)}, and must be the tokens' [{batch}, {length}]")
        starts = starts | pad(ids.diff() != 0, (1, 0))
    if packing.cu_seq_lens_q is not None or packing.cu_seq_lens_k is not None:
        starts = starts | pad(_boundaries(packing, batch, length, device)[:, 1:], (1, 0))
    return starts


def last_kept(keep: Tensor) -> Tensor:
    """[B, length]: the nearest earlier token that is not padding, or -1."""
    tokens = torch.arange(keep.shape[1], device=keep.device)
    return pad(torch.where(keep, tokens, -1).cummax(1).values[:, :-1], (1, 0), value=-1)


def _restarts(positions: Tensor, keep: Tensor | None) -> Tensor:
    """Where a position falls, or repeats the row's lowest, as after a document of one token.

    A jump forward or any other repeat starts nothing: padding, skipped positions and an image's tokens make those.
    """
    positions, keep = torch.broadcast_tensors(
        positions, positions.new_ones((), dtype=torch.bool) if keep is None else keep
    )
    last = last_kept(keep)
    lowest = torch.where(keep, positions, positions.amax()).amin(1, keepdim=True)
    return keep & (last >= 0) & ((positions < positions.gather(1, last.clamp(min=0))) | (positions == lowest))


def _origins(positions: Tensor, keep: Tensor | None) -> Tensor:
    """Where multimodal RoPE's positions, [axes, B, length], are 0 on every axis. Inside an image they may fall."""
    is_origin = (positions == 0).all(0)
    return pad(is_origin[:, 1:], (1, 0)) if keep is None else is_origin & keep & (last_kept(keep) >= 0)


def _boundaries(packing: Packing, batch: int, length: int, device: torch.device) -> Tensor:
    """bool [B, length]: the tokens that `cu_seq_lens_q` names. It runs over the rows laid end to end.

    Reads one flag back: boundaries that were meant for other tokens would give a wrong answer silently.
    """
    if packing.cu_seq_lens_q is None or packing.cu_seq_lens_k is None:
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k was given; pass both")
    cuts = _checks.integers("cu_seq_lens_q", packing.cu_seq_lens_q, (1,), "[documents + 1]")
    key_cuts = _checks.integers("cu_seq_lens_k", packing.cu_seq_lens_k, (1,), "[documents + 1]").to(cuts.device)
    rule = (
        "cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to the number of tokens in all the rows, "
        "padding included, with a value at each row's start"
    )
    if cuts.shape != key_cuts.shape or len(cuts) < 2:
        raise ValueError(f"{rule}, but they have {len(cuts)} and {len(key_cuts)} values")
    total = batch * length
    is_cut = cuts.new_zeros(total + 1, dtype=torch.bool).index_fill(0, cuts.long().clamp(0, total), True)
    is_cut = is_cut[:-1].view(batch, length)
    is_right = (cuts == key_cuts).all() & (cuts.diff() >= 0).all() & (cuts[0] == 0) & (cuts[-1] == total)
    is_right = is_right & is_cut[:, 0].all()
    if torch.compiler.is_compiling() or is_capturing():
        assert_async(is_right, rule)
    elif not is_right:
        raise ValueError(
            f"{rule}; the tokens are [{batch}, {length}], and they are {cuts.cpu().numpy()} and "
            f"{key_cuts.cpu().numpy()}"
        )
    return _checks.send(is_cut, device)


def document_spans(runs: Tensor, keys: Keys) -> Tensor:
    """[B|1, Sk, 1, 2]: the rows of each key's document. `runs` numbers the rows' documents; a cache joins the first."""
    own = runs[:, keys.row[0].clamp(0, keys.q_len - 1)].contiguous()
    runs = runs.contiguous()
    return pair(torch.searchsorted(runs, own), torch.searchsorted(runs, own, right=True))[:, :, None]
