"""Masks of packed documents, from each of the ways in which a data pipeline describes them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise.masks import _checks
from spanwise.masks._checks import Device, Integers
from spanwise.masks._mask import Mask, assemble
from spanwise.masks._spans import pair


def documents(
    lengths: Integers | None = None,
    *,
    causal: bool = True,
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
        position_ids: [B, S] or [S]. A document starts wherever a position is not one more than the last.
        ids: [B, S] or [S]. Equal ids share a document, adjacent or not; below 0 is padding. Waits for the device.
        cu_seqlens: [documents + 1], rising from 0. Tokens after its last value are padding.
        length: the number of tokens, padding included. Needed if `lengths` or `cu_seqlens` is on a device.
        cu_seqlens_k: the keys' own boundaries, for ragged prefill. Each document is aligned bottom-right.
        k_len: as `length`, for `cu_seqlens_k`.
        device: where to build the mask; by default, where the description is.
    """
    sources = {"lengths": lengths, "position_ids": position_ids, "ids": ids, "cu_seqlens": cu_seqlens}
    given = [name for name, value in sources.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"documents takes exactly one of {', '.join(sources)}, but got {' and '.join(given) or 'none'}"
        )
    if cu_seqlens_k is not None and cu_seqlens is None:
        raise ValueError("cu_seqlens_k needs cu_seqlens, the boundaries of the queries")
    if k_len is not None and cu_seqlens_k is None:
        raise ValueError("k_len needs cu_seqlens_k, the boundaries of the keys")

    if lengths is not None:
        cuts, length = _cuts_from_lengths(lengths, length, device)
        return assemble("lengths", _spans_between(cuts, cuts, length, causal), length)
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
        return assemble("cu_seqlens", _spans_between(cuts, key_cuts, k_len, causal), length)

    name = given[0]
    labels = torch.atleast_2d(_checks.integers(name, sources[name], (1, 2), "[batch, tokens] or [tokens]"))
    if length is not None and length != labels.shape[1]:
        raise ValueError(f"length is {length}, but {name} has {labels.shape[1]} tokens")
    spans = _spans_of_positions(_checks.send(labels, device)) if ids is None else _spans_of_ids(labels)
    return assemble(name, spans, labels.shape[1], causal=bool(causal), device=device)


def blockwise(lengths: Integers, *, length: int | None = None, device: Device = None) -> Mask:
    """Causal blocks that see only themselves, except the last, which sees them all: examples, then a question."""
    cuts, length = _cuts_from_lengths(lengths, length, device)
    own = _spans_between(cuts, cuts, length, causal=True)
    total = cuts[:, -1:]
    last_block = torch.where(cuts < total, cuts, 0).amax(1, keepdim=True)
    shared = pair(last_block, torch.where(torch.arange(length, device=cuts.device) < last_block, total, 0))
    return assemble("lengths", torch.cat((own, shared[:, None, :, None]), 3), length)


def _is_row(value: object) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _cuts_from_lengths(lengths: Integers, length: int | None, device: Device) -> tuple[Tensor, int]:
    """([B, documents + 1] boundaries, the number of tokens)."""
    if isinstance(lengths, (list, tuple)) and lengths and all(map(_is_row, lengths)):
        rows = [_checks.integers("lengths", row, (1,), "[documents]").long() for row in lengths]
        most = max(len(row) for row in rows)
        lengths = torch.stack([pad(row, (0, most - len(row))) for row in rows])
    sizes = _checks.integers("lengths", lengths, (1, 2), "[documents] or [batch, documents]")
    _checks.check_range("lengths", sizes, _checks.MAX_TOKENS, "the limit")
    cuts = pad(torch.atleast_2d(sizes).clamp(0, _checks.MAX_TOKENS).cumsum(1), (1, 0))
    return _fit("the sum of lengths", cuts, "length", length, device)


def _checked_cuts(
    name: str, values: Integers, length_name: str, length: int | None, device: Device
) -> tuple[Tensor, int]:
    cuts = _checks.integers(name, values, (1,), "[documents + 1]").long()
    if not cuts.shape[0]:
        raise ValueError(f"{name} is empty, and must start with 0")
    if _checks.is_readable(cuts):
        _checks.refuse(name, cuts, cuts[:1] != 0, "it must start with 0")
        _checks.refuse(name, cuts, cuts.diff(prepend=cuts[:1]) < 0, "its values cannot fall")
    return _fit(f"the end of {name}", cuts[None], length_name, length, device)


def _fit(name: str, cuts: Tensor, length_name: str, length: int | None, device: Device) -> tuple[Tensor, int]:
    needed = max(cuts[:, -1].tolist(), default=0) if _checks.is_readable(cuts) else None
    if length is not None:
        length = _checks.token_count(length_name, length)
        if needed is not None and needed > length:
            raise ValueError(f"{name} is {needed}, but it must be at most {length_name}, which is {length}")
    elif needed is None:
        raise ValueError(f"{length_name}= is needed, since {name} cannot be read on a device or under torch.compile")
    else:
        length = _checks.token_count(name, needed)
    return _checks.send(cuts, device).clamp(0, length), length


def _spans_between(cuts: Tensor, key_cuts: Tensor, k_len: int, causal: bool) -> Tensor:
    keys = torch.arange(k_len, dtype=torch.int32, device=cuts.device).repeat(cuts.shape[0], 1)
    following = torch.searchsorted(key_cuts.int(), keys, right=True)
    # A key outside every document gets the same boundary twice: an empty span.
    start = torch.cat((cuts[:, :1], cuts), 1).int().gather(1, following)
    end = torch.cat((cuts, cuts[:, -1:]), 1).int().gather(1, following)
    if causal:
        start = torch.maximum(start, keys + pad(cuts - key_cuts, (0, 1)).int().gather(1, following))
    return pair(start, end)[:, None, :, None]


def _run_edges(is_new: Tensor) -> Tensor:
    """[B, S] flags, set where a run starts -> [B, S, 2]: the (start, end) of each token's run."""
    run = is_new.cumsum(1)
    return pair(torch.searchsorted(run, run), torch.searchsorted(run, run, right=True))


def _spans_of_positions(positions: Tensor) -> Tensor:
    return _run_edges(positions != positions.roll(1, 1) + 1)[:, None, :, None]


def _spans_of_ids(ids: Tensor) -> Tensor:
    _checks.check_can_wait("documents(ids=)")
    length = ids.shape[1]
    # Sorted by id, a document's tokens are adjacent, and each of its spans is a run of consecutive tokens.
    sorted_ids, tokens = ids.sort(dim=1, stable=True)
    is_new_document = sorted_ids != sorted_ids.roll(1, 1)
    is_new_span = is_new_document | (tokens != tokens.roll(1, 1) + 1)
    span = is_new_span.cumsum(1)
    first, end = _run_edges(is_new_document).unbind(2)
    first_span = span.gather(1, first)
    counts = torch.where(sorted_ids < 0, 0, span.gather(1, end - 1) - first_span + 1)
    span_count = max(int(counts.max()) if counts.numel() else 0, 1)
    _checks.check_span_count("ids", span_count)

    slots = torch.arange(span_count, device=ids.device)
    wanted = (first_span[..., None] + slots).flatten(1)
    start = tokens.gather(1, torch.searchsorted(span, wanted).clamp(max=length - 1))
    end = tokens.gather(1, torch.searchsorted(span, wanted, right=True) - 1) + 1
    spans = pair(start, end).view(*ids.shape, span_count, 2) * (slots < counts[..., None])[..., None]
    return torch.empty_like(spans).scatter_(1, tokens[..., None, None].expand_as(spans), spans)[:, None]
