"""Documents that are named by an id for each token, and so may lie in several runs."""

import torch
from torch import Tensor

from spanwise._core.checks import token_count
from spanwise._runtime.compiling import never_compiled
from spanwise._runtime.device import check_can_wait
from spanwise.masks import _checks
from spanwise.masks._checks import Device
from spanwise.masks._plan import Plan, plane_size
from spanwise.masks._plan_op import finish_plan
from spanwise.masks._spans import run_edges

_PASSES = 16
"""The spans are written in this many parts, so that the work on one is small beside the plan."""


@never_compiled
def plan_ids(ids: Tensor, has_padding: bool, left: int | None, right: int | None, device: Device) -> Plan:
    """Plans [B, S] ids. A window's sides count a document's own tokens, and None is no limit."""
    check_can_wait("documents(ids=)")
    batch, length = ids.shape[0], token_count("the length of ids", ids.shape[1])
    # Sorted by id, a document's tokens are adjacent, and each of its runs is a stretch of consecutive tokens.
    sorted_ids, tokens = ids.sort(dim=1, stable=True)
    is_new_document = sorted_ids != sorted_ids.roll(1, 1)
    is_new_run = is_new_document | (tokens != tokens.roll(1, 1) + 1)
    is_new_run[:, :1] = True
    run = is_new_run.cumsum(1) - 1

    # In that order, each key is seen by one range of tokens. It needs a span for each run that the range meets.
    places = torch.arange(length, device=ids.device)
    first, end = run_edges(is_new_document).unbind(2)
    documents_first_run = run.gather(1, first)
    if left is not None:
        end = end.minimum(places + (left + 1))
    if right is not None:
        first = first.maximum(places - right)
    first_run = run.gather(1, first)
    counts = torch.where((sorted_ids < 0) & has_padding, 0, run.gather(1, end - 1) - first_run + 1)
    span_count = max(int(counts.max()) if counts.numel() else 0, 1)
    _checks.check_span_count("ids", span_count)

    numbers = places.repeat(batch, 1)
    run_start = tokens.gather(1, torch.searchsorted(run, numbers).clamp(max=length - 1))
    run_end = tokens.gather(1, torch.searchsorted(run, numbers, right=True) - 1) + 1
    rows = (tokens.gather(1, first), tokens.gather(1, end - 1) + 1)
    by_place = torch.stack((first_run, first_run - documents_first_run, counts, *rows)).int()
    by_key = torch.empty_like(by_place).scatter_(2, tokens.expand_as(by_place), by_place)
    tables = _checks.send(torch.cat((by_key, torch.stack((run_start, run_end)).int())), device)

    # A backward saves the plan, which it could not do with an inference tensor.
    with torch.inference_mode(False):
        data = tables.new_empty(batch, 1, plane_size(length, length, span_count))
    plan = Plan(data, length, length, span_count)
    _write_spans(plan, tables)
    finish_plan(plan)
    return plan


def _write_spans(plan: Plan, tables: Tensor) -> None:
    """Cuts each key's rows `start <= i < end` to its runs. `tables` is [7, B, S]: five by key, then two by run."""
    first_run, skipped_runs, counts, start, end, run_start, run_end = tables[:, :, None]
    step = -(-plan.span_count // _PASSES)
    slots = torch.arange(plan.span_count, device=counts.device)[:, None]
    for some, target in zip(slots.split(step), plan.spans[:, 0].transpose(1, 2).split(step, 1), strict=True):
        # A run has the same slot for all of its document's keys, which keeps the bounds of a tile's spans tight.
        runs = (some - skipped_runs).remainder_(plan.span_count)
        is_unused = runs >= counts
        runs.add_(first_run).clamp_(max=plan.k_len - 1)
        target[..., 0] = run_start.expand_as(runs).gather(2, runs).clamp_(min=start)
        target[..., 1] = run_end.expand_as(runs).gather(2, runs).clamp_(max=end)
        target.masked_fill_(is_unused[..., None], 0)
