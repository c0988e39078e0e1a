"""Masks of sequences that share their beginnings: answers to one prompt, and draft trees."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanwise._core.checks import MAX_TOKENS, count, refuse, token_count
from spanwise._runtime.device import check_can_wait
from spanwise.masks import _checks
from spanwise.masks._checks import Device, Integers
from spanwise.masks._forms import as_lists
from spanwise.masks._mask import Mask, assemble
from spanwise.masks._spans import pair

Group = tuple[int, Sequence[int]]


def shared_prompt(
    groups: Sequence[Group] | Sequence[Sequence[Group]],
    *,
    window: int | None = None,
    length: int | None = None,
    device: Device = None,
) -> Mask:
    """Each group is a prompt followed by its answers. An answer sees the prompt and itself, causally.

    Args:
        groups: `[(prompt_len, [answer_len, ...]), ...]`, or a list of such lists for a batch.
        window: a token sees at most this many earlier ones, counted as if its answer came right after the prompt.
        length: the number of tokens. Shorter rows end in padding.
        device: where to put the mask.
    """
    groups = as_lists(groups)
    if not isinstance(groups, list):
        raise TypeError(f"groups must be a list of (prompt_len, [answer_len, ...]), not {groups!r}")
    window = None if window is None else min(count("window", window), MAX_TOKENS)
    is_batch = bool(groups) and all(isinstance(row, list) and not _is_group(row) for row in groups)
    batch: Sequence[Any] = groups if is_batch else [groups]
    rows = [[_checked_group(group) for group in row] for row in batch]
    needed = max(sum(prompt + sum(answers) for prompt, answers in row) for row in rows)
    length = token_count("the sum of groups", needed) if length is None else token_count("length", length)
    if needed > length:
        raise ValueError(f"groups hold {needed} tokens, but length is {length}")
    span_count = 1 if window is None else max([1, *(len(answers) for row in rows for _, answers in row)])
    _checks.check_span_count("groups, with a window,", span_count)

    spans = torch.zeros(len(rows), 1, length, span_count, 2, dtype=torch.int32, device="cpu")
    for row, row_spans in zip(rows, spans[:, 0], strict=True):
        at = 0
        for prompt, answers in row:
            size = prompt + sum(answers)
            _fill_group(row_spans[at : at + size], prompt, answers, window)
            row_spans[at : at + size] += at
            at += size
    return assemble("groups", spans, length, device=device)


def _is_group(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def _checked_group(group: Any) -> Group:
    if not (_is_group(group) and isinstance(group[1], list)):
        raise TypeError(f"each of groups must be (prompt_len, [answer_len, ...]), not {group!r}")
    answers = [count("an answer's length in groups", answer) for answer in group[1]]
    return count("a prompt's length in groups", group[0]), answers


def _fill_group(spans: Tensor, prompt: int, answers: Sequence[int], window: int | None) -> None:
    """Writes one group's spans, [tokens, n, 2], with rows counted from its first token."""
    keys = torch.arange(len(spans), device="cpu")
    reach = keys + (len(spans) if window is None else window + 1)
    # The first answer lies right after the prompt, so one span serves both. With no window it serves all.
    first_end = len(spans) if window is None else prompt + sum(answers[:1])
    spans[:prompt, 0] = pair(keys[:prompt], reach[:prompt].clamp(max=first_end))
    at = prompt
    for slot, answer in enumerate(answers):
        spans[at : at + answer, 0] = pair(keys[at : at + answer], reach[at : at + answer].clamp(max=at + answer))
        if slot and window is not None:
            spans[:prompt, slot] = at
            spans[:prompt, slot, 1] += (reach[:prompt] - prompt).clamp(0, answer)
        at += answer


def tree(parents: Integers, *, device: Device = None) -> Mask:
    """A token sees itself and its ancestors. `parents` is [S] or [B, S], with -1 for a root. Waits for the device.

    In depth-first order a key needs one span; in breadth-first order, one for each level below it.
    """
    links = _checks.integers("parents", parents, (1, 2), "[tokens] or [batch, tokens]")
    check_can_wait("tree")
    host, length = links.cpu(), links.shape[-1]
    refuse("parents", host, (host < -1) | (host >= length), f"it must be -1 or one of the {length} tokens")
    rows = [_subtree_edges(row) for row in torch.atleast_2d(host).tolist()]
    width = max([2, *(len(edges) for row in rows for edges in row)])
    spans = torch.tensor([[edges + [0] * (width - len(edges)) for edges in row] for row in rows], device="cpu")
    spans = spans.view(len(rows), 1, length, width // 2, 2)
    return assemble("parents", spans, length, device=links.device if device is None else device)


def _depths(parents: list[int]) -> list[int]:
    """Each token's depth, with a last entry of 0 for the index -1."""
    depths = [-1] * len(parents) + [0]
    for token in range(len(parents)):
        path = [token]
        while depths[path[-1]] < 0:
            path.append(parents[path[-1]])
            if len(path) > len(depths):
                raise ValueError(f"parents has a cycle above token {token}; every token must descend from a root")
        for height, descendant in enumerate(reversed(path)):
            depths[descendant] = depths[path[-1]] + height
    return depths


def _subtree_edges(parents: list[int]) -> list[list[int]]:
    """For each key, the rows at which it comes into view and goes out of it, in turn."""
    depths = _depths(parents)
    edges: list[list[int]] = [[] for _ in parents]
    for row in range(len(parents) + 1):
        # From one row to the next, just the keys on the path between the two tokens change.
        a, b = row - 1, row if row < len(parents) else -1
        while a != b:
            a, b = (a, b) if depths[a] >= depths[b] else (b, a)
            edges[a].append(row)
            _checks.check_span_count("parents", len(edges[a]) // 2)
            a = parents[a]
    return edges
