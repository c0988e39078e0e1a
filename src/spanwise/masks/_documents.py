"""Masks of packed documents, from each of the ways in which a data pipeline describes them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise._core.checks import MAX_TOKENS, is_readable, refuse, token_count
from spanwise.masks import _checks
from spanwise.masks._checks import Device, Integers
from spanwise.masks._forms import as_lists, is_row
from spanwise.masks._ids import plan_ids
from spanwise.masks._mask import Mask, assemble, wrap
from spanwise.masks._spans import pair, run_edges


def documents(
    lengths: Integers | None = None,
    *,
    causal: bool = True,
    window: int | tuple[int, int] | None = None,
    position_ids: Integers | None = None,
    ids: Integers | None = None,
    cu_seqlens: Integers | None = None,
    length: int | None = None,
    cu_seqlens_k: Integers | None = None,
    k_len: int | None = None,
    device: Device = None,
) -> Mask:
    """A token sees only its own document. Give exactly one of `lengths`, `position_ids`, `ids` and `cu_seqlens`.

    Args:
        lengths: the documents' lengths, or a list of such lists for a batch. Shorter rows end in padding.
        causal: whether a token sees only itself and what comes before it.
        window: left, or (left, right): how many of its document's earlier and later tokens a token sees at most.
            One number leaves the later ones to `causal`.
        position_ids: [B, S] or [S]. A document starts wherever a position is not one more than the last.
        ids: [B, S] or [S]. Equal ids share a document, adjacent or not; below 0 is padding. Waits for the device.
        cu_seqlens: [documents + 1], rising from 0. Tokens after its last value are padding.
        length: the number of tokens, padding included. Needed if `lengths` or `cu_seqlens` is on a device.
        cu_seqlens_k: the keys' own boundaries, for ragged prefill. `causal` and `window` align bottom-right in each
            document.
        k_len: as `length`, for `cu_seqlens_k`.
        device: where to build the mask; by default, where the description is.
    """
    sources = {"lengths": lengths, "position_ids": position_ids, "ids": ids, "cu_seqlens": cu_seqlens}
    name = _checks.only_given("documents", **sources)
    if cu_seqlens_k is not None and cu_seqlens is None:
        raise ValueError("cu_seqlens_k needs cu_seqlens, the boundaries of the queries")
    if k_len is not None and cu_seqlens_k is None:
        raise ValueError("k_len needs cu_seqlens_k, the boundaries of the keys")
    left, right = (None, None) if window is None else _checks.window_sides("window", window)
    right = 0 if causal else right

    if lengths is not None:
        cuts, length = _cuts_from_lengths(lengths, length, device)
        return assemble("lengths", _spans_between(cuts, cuts, length, left, right), length)
    if cu_seqlens is not None:
        cuts, length = _checked_cuts("cu_seqlens", cu_seqlens, "length", length, device)
        key_cuts, k_len = cuts, k_len if cu_seqlens_k is not None else length
        if cu_seqlens_k is not None:
            key_cuts, k_len = _checked_cuts("cu_seqlens_k", cu_seqlens_k, "k_len", k_len, cuts.device)
        if key_cuts.shape != cuts.shape:
            raise ValueError(
                f"cu_seqlens has {cuts.shape[1]} values and cu_seqlens_k {key_cuts.shape[1]}; they must match"
            )
        assert k_len is not None
        return assemble("cu_seqlens", _spans_between(cuts, key_cuts, k_len, left, right), length)

    given_labels = _checks.as_tensor(name, sources[name], (1, 2), "[batch, tokens] or [tokens]")
    labels = torch.atleast_2d(_checks.as_integers(name, given_labels))
    if length is not None and length != labels.shape[1]:
        raise ValueError(f"length is {length}, but {name} has {labels.shape[1]} tokens")
    if ids is None:
        return assemble(name, _spans_of_positions(_checks.send(labels, device), left, right), labels.shape[1])
    # An unsigned hash may turn negative as an int64, and is no padding for that.
    return wrap(plan_ids(labels, given_labels.dtype.is_signed, left, right, device), False)


def blockwise(lengths: Integers, *, length: int | None = None, device: Device = None) -> Mask:
    """Causal blocks that see only themselves, except the last, which sees them all: examples, then a question."""
    cuts, length = _cuts_from_lengths(lengths, length, device)
    own = _spans_between(cuts, cuts, length, None, 0)
    total = cuts[:, -1:]
    last_block = torch.where(cuts < total, cuts, 0).amax(1, keepdim=True)
    shared = pair(last_block, torch.where(torch.arange(length, device=cuts.device) < last_block, total, 0))
    return assemble("lengths", torch.cat((own, shared[:, None, :, None]), 3), length)


def _cuts_from_lengths(lengths: Integers, length: int | None, device: Device) -> tuple[Tensor, int]:
    """([B, documents + 1] boundaries, the number of tokens)."""
    if not (isinstance(lengths, (Tensor, list, tuple)) or torch.compiler.is_dynamo_compiling()):
        lengths = as_lists(lengths)
    if isinstance(lengths, (list, tuple)) and lengths and all(map(is_row, lengths)):
        rows = [_checks.integers("lengths", row, (1,), "[documents]").long() for row in lengths]
        most = max(len(row) for row in rows)
        lengths = torch.stack([pad(row, (0, most - len(row))) for row in rows])
    sizes = _checks.integers("lengths", lengths, (1, 2), "[documents] or [batch, documents]")
    _checks.check_range("lengths", sizes, MAX_TOKENS, "the limit")
    cuts = pad(torch.atleast_2d(sizes).clamp(0, MAX_TOKENS).cumsum(1), (1, 0))
    return _fit("the sum of lengths", cuts, "length", length, device)


def _checked_cuts(
    name: str, values: Integers, length_name: str, length: int | None, device: Device
) -> tuple[Tensor, int]:
    cuts = _checks.integers(name, values, (1,), "[documents + 1]").long()
    if not cuts.shape[0]:
        raise ValueError(f"{name} is empty, and must start with 0")
    if is_readable(cuts):
        refuse(name, cuts, cuts[:1] != 0, "it must start with 0")
        refuse(name, cuts, cuts.diff(prepend=cuts[:1]) < 0, "its values cannot fall")
    return _fit(f"the end of {name}", cuts[None], length_name, length, device)


def _fit(name: str, cuts: Tensor, length_name: str, length: int | None, device: Device) -> tuple[Tensor, int]:
    needed = max(cuts[:, -1].tolist(), default=0) if is_readable(cuts) else None
    if length is not None:
        length = token_count(length_name, length)
        if needed is not None and needed > length:
            raise ValueError(f"{name} is {needed}, but it must be at most {length_name}, which is {length}")
    elif needed is None:
        raise ValueError(f"{length_name}= is needed, since {name} cannot be read on a device or under torch.compile")
    else:
        length = token_count(name, needed)
    return _checks.send(cuts, device).clamp(0, length), length


def _spans_between(cuts: Tensor, key_cuts: Tensor, k_len: int, left: int | None, right: int | None) -> Tensor:
    keys = torch.arange(k_len, dtype=torch.int32, device=cuts.device).repeat(cuts.shape[0], 1)
    following = torch.searchsorted(key_cuts.int(), keys, right=True)
    # A key outside every document gets the same boundary twice: an empty span.
    start = torch.cat((cuts[:, :1], cuts), 1).int().gather(1, following)
    end = torch.cat((cuts, cuts[:, -1:]), 1).int().gather(1, following)
    own_row = keys + pad(cuts - key_cuts, (0, 1)).int().gather(1, following)
    return _near(own_row, start, end, left, right)


def _spans_of_positions(positions: Tensor, left: int | None, right: int | None) -> Tensor:
    start, end = run_edges(positions != positions.roll(1, 1) + 1).unbind(2)
    return _near(torch.arange(positions.shape[1], device=positions.device), start, end, left, right)


def _near(own_row: Tensor, start: Tensor, end: Tensor, left: int | None, right: int | None) -> Tensor:
    """[B, 1, Sk, 1, 2]: those of each key's rows that have it in their window. None is no limit on that side."""
    start = start if right is None else torch.maximum(start, own_row - right)
    end = end if left is None else torch.minimum(end, own_row + (left + 1))
    return pair(start, end)[:, None, :, None]
