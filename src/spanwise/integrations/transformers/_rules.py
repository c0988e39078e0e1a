"""Reads Transformers' mask functions as rules, whose spans take linear time.

A mask function answers for one pair of tokens, so asking it about every pair is quadratic. But those that Transformers
builds are closures from a few public factories: the code tells which factory, and the closure holds its arguments.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from spanwise.masks import _spans, documents
from spanwise.masks._spans import pair

MaskFunction = Callable[..., Any]


class Rule(NamedTuple):
    """What a factory in `_FACTORIES` was called with. Any other function has the kind "unknown"."""

    kind: str
    parts: tuple["Rule", ...] = ()
    size: int = 0
    """Of a window or a chunk."""
    table: Any = None
    """A tensor: [B] of left padding, or [B, S] of positions or ids."""

    def kinds(self) -> dict[str, int]:
        """Each kind that occurs in this rule, with its size."""
        return {self.kind: self.size} | {kind: size for part in self.parts for kind, size in part.kinds().items()}


class Keys(NamedTuple):
    """The keys of one call. The cached ones come first, and a static cache's unused slots last."""

    token: Tensor
    """int64 [B|1, Sk]: what a mask function calls each."""
    row: Tensor
    """int64 [1, Sk]: the query row that is the same token. It is negative for a cached key."""
    q_len: int
    restart: Tensor | None = None
    """int64 [B|1, Sk]: each key's place in its document, or -1 in the first document."""


def keys_of(q_len: int, k_len: int, q_offset: int | Tensor, k_offset: int, device: torch.device | str) -> Keys:
    index = torch.arange(k_offset, k_offset + k_len, device=device)[None]
    return Keys(index, index - q_offset, q_len)


def spans_of(rule: Rule, keys: Keys) -> Tensor:
    """[B|1, Sk, n, 2], not yet clamped to the rows. Only "blocks" waits for the device."""
    if rule.kind in ("and", "or"):
        combine = intersect if rule.kind == "and" else _spans.union
        return functools.reduce(lambda a, b: combine(a, b, keys.q_len), (spans_of(part, keys) for part in rule.parts))
    if rule.kind == "by position":
        return spans_of(rule.parts[0], keys._replace(token=rule.table))
    row, first, last = keys.row, torch.zeros_like(keys.row), torch.full_like(keys.row, keys.q_len)
    if rule.kind == "blocks":
        spans = documents(ids=rule.table.to(row.device), causal=False)._plan.spans[:, 0]
        return spans[:, keys.token[0]] + (row - keys.token)[..., None, None]
    if rule.kind == "chunk":
        place = keys.token - rule.table.to(row.device)[:, None]
        place = place if keys.restart is None else torch.where(keys.restart < 0, place, keys.restart)
        first = row - place % rule.size
        last = first + rule.size
    elif rule.kind == "causal":
        first = row
    elif rule.kind == "window":
        last = row + rule.size
    elif rule.kind == "near":
        first, last = row - rule.size, row + (rule.size + 1)
    else:
        assert rule.kind == "all"
    return pair(first, last)[:, :, None]


def hides_nothing(rule: Rule, query: int, first_key: int, last_key: int) -> bool:
    """Whether it is plain, from these token numbers alone, that one query sees all of those keys."""
    if rule.kind == "and":
        return all(hides_nothing(part, query, first_key, last_key) for part in rule.parts)
    if rule.kind == "window":
        return first_key > query - rule.size
    return rule.kind == "causal" and last_key <= query


def intersect(a: Tensor, b: Tensor, q_len: int) -> Tensor:
    return _spans.merged(_spans.intersection(a, b, q_len), q_len)


def read(function: MaskFunction, is_custom: bool) -> tuple[Rule, Tensor | None]:
    """(the rule within a document, the numbers of the documents if Transformers found a row packed: [B, S], rising).

    `is_custom` is whether the model added functions of its own.
    """
    rule, runs = _parse(function), None
    # Transformers applies the documents last. A model's own use of that factory might number them in any order.
    if (
        rule.kind == "and"
        and [part.kind for part in rule.parts[1:]] == ["packed"]
        and (not is_custom or "by position" in rule.parts[0].kinds())
    ):
        rule, runs = rule.parts[0], rule.parts[1].table
    return (rule if _has_spans(rule, runs is not None) else Rule("unknown")), runs


def _has_spans(rule: Rule, is_packed: bool) -> bool:
    if rule.kind == "by position":
        # Positions keep their distances only within a document, and cannot stand in for indices into a table.
        return is_packed and "blocks" not in rule.kinds() and _has_spans(rule.parts[0], False)
    return rule.kind not in ("unknown", "packed") and all(_has_spans(part, is_packed) for part in rule.parts)


def _parse(function: MaskFunction) -> Rule:
    kind = _KINDS.get(getattr(function, "__code__", None))
    return Rule("unknown") if kind is None else _as_rule(kind, function)


def _as_rule(kind: str, function: MaskFunction) -> Rule:
    fields: dict[str, Any] = {}
    for value in (cell.cell_contents for cell in function.__closure__ or ()):
        if isinstance(value, Tensor) and value.ndim:
            fields["table"] = value
        elif isinstance(value, int):
            fields["size"] = value
        elif callable(value) or (isinstance(value, tuple) and value):
            fields["parts"] = tuple(map(_parse, value if isinstance(value, tuple) else [value]))
        else:
            return Rule("unknown")
    return Rule(kind, **fields)


_FACTORIES = {
    "and_masks": "and",
    "or_masks": "or",
    "causal_mask_function": "causal",
    "bidirectional_mask_function": "all",
    "sliding_window_overlay": "window",
    "sliding_window_bidirectional_overlay": "near",
    "chunked_overlay": "chunk",
    "blockwise_overlay": "blocks",
    "packed_sequence_mask_function": "packed",
    "remap_positions_for_packed_sequence": "by position",
}


def _learn_kinds() -> dict[CodeType | None, str]:
    """Tries each factory on a sample. One that a release of Transformers lacks, or has changed, stays unknown."""
    causal, tokens = masking_utils.causal_mask_function, torch.arange(9, device="cpu")
    ids, shifts = tokens[None] // 3 - 1, tokens[2:3]
    samples: dict[str, tuple[Any, ...]] = {
        "and": (causal,),
        "or": (causal,),
        "window": (3,),
        "near": (3,),
        "chunk": (3, shifts),
        "blocks": (ids,),
        "packed": (ids,),
        "by position": (causal, tokens[None] + 5),
    }
    kinds: dict[CodeType | None, str] = {}
    for name, kind in _FACTORIES.items():
        try:
            function = getattr(masking_utils, name)
            function = function(*samples[kind]) if kind in samples else function
            rule = _as_rule(kind, function)
            rule = rule._replace(parts=(Rule("causal"),)) if rule.parts else rule
            rule = Rule("blocks", table=rule.table + 1) if kind == "packed" else rule
            ours = _spans.rows_inside(spans_of(rule, keys_of(9, 9, 0, 0, "cpu")), tokens)
            if (ours == function(tokens[0], tokens[0], tokens[:, None], tokens)).all():
                kinds[function.__code__] = kind
        except (AttributeError, TypeError, AssertionError):
            continue
    return kinds


_KINDS: dict[CodeType | None, str] = {}
_KINDS.update(_learn_kinds())
