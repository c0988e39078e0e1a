"""The registered ops that build a plan, and their implementation in plain PyTorch."""

import torch
from torch import Tensor

from spanwise._runtime.device import made_current
from spanwise.masks._flashmask import flashmask_span_count, flashmask_spans
from spanwise.masks._plan import COARSENESS, FEW_LINES, TILE, Plan, plane_size, tile_count
from spanwise.platform._choice import BackendName, Needs, portable_refusal, register, serve

register("masks", {"triton": portable_refusal})


def build_plan(
    source: Tensor | None, kept: Tensor | None, q_len: int, k_len: int, causal: bool, device: torch.device
) -> Plan:
    """Plans a mask.

    Args:
        source: int32, and clamped here. Either spans, [B|1, Hm, Sk, n, 2], that do not overlap, or FlashMask's
            indices, [B|1, Hm, Sk, 1|2|4]. None lets every row see every key.
        kept: the words of `Plan.kept`, with the same leading shape as `source`; None keeps every row.
        causal: also hide the keys after each row, aligned bottom-right.
    """
    span_count = _span_count(source, causal)
    data = torch.ops.spanwise.plan.default(source, kept, q_len, k_len, causal, device)
    return Plan(data, q_len, k_len, span_count)


def _span_count(source: Tensor | None, causal: bool) -> int:
    if source is None:
        return 1
    return source.shape[3] if source.ndim == 5 else flashmask_span_count(causal, int(source.shape[3]))


def allocate(source: Tensor | None, q_len: int, k_len: int, causal: bool, device: torch.device) -> Plan:
    span_count = _span_count(source, causal)
    planes = (1, 1) if source is None else source.shape[:2]
    data = torch.empty(*planes, plane_size(q_len, k_len, span_count), dtype=torch.int32, device=device)
    return Plan(data, q_len, k_len, span_count)


# A small plan's cost is all on the host, so this op does without `custom_op`'s wrappers for autograd.
torch.library.define(
    "spanwise::plan",
    "(Tensor? source, Tensor? kept, SymInt q_len, SymInt k_len, bool causal, Device device) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def _plan(
    source: Tensor | None, kept: Tensor | None, q_len: int, k_len: int, causal: bool, device: torch.device
) -> Tensor:
    # A backward saves the plan, which it could not do with an inference tensor.
    with torch.inference_mode(False):
        plan = allocate(source, q_len, k_len, causal, device)
    _write(plan, source, kept, causal)
    return plan.data


def _write(plan: Plan, source: Tensor | None, kept: Tensor | None, causal: bool) -> None:
    q_len, k_len, device = plan.q_len, plan.k_len, plan.data.device
    # Key j is hidden from the rows before j - lead.
    lead = k_len - q_len if causal else k_len
    if not (q_len and k_len and plan.data.numel()):
        plan.data.zero_()
        plan.kept[:] = -1 if kept is None else kept
    elif device.type == "cpu":
        # Asking for its back end would import Triton.
        _fill("torch", plan, source, kept, lead)
    else:
        serve(Needs("masks", device), None, lambda backend: _fill(backend, plan, source, kept, lead))


def _fill(backend: BackendName, plan: Plan, source: Tensor | None, kept: Tensor | None, lead: int) -> None:
    if backend == "triton":
        from spanwise.masks._plan_kernels import fill_with_kernels

        with made_current(plan.data.device):
            fill_with_kernels(plan, source, kept, lead)
    else:
        if source is not None and source.ndim == 4:
            source = flashmask_spans(source, plan.span_count, plan.q_len)
        fill_with_torch(plan, source, kept, lead)


torch.library.impl("spanwise::plan", "default", _plan)


@torch.library.register_fake("spanwise::plan")
def _(source: Tensor | None, kept: Tensor | None, q_len: int, k_len: int, causal: bool, device: torch.device) -> Tensor:
    return allocate(source, q_len, k_len, causal, device).data


def finish_plan(plan: Plan) -> None:
    """Plans the spans that are in `plan.spans` already, in their final form. That saves holding them twice."""
    torch.ops.spanwise.finish_plan.default(plan.data, plan.q_len, plan.k_len, plan.span_count)


def _finish_plan(data: Tensor, q_len: int, k_len: int, span_count: int) -> None:
    plan = Plan(data, q_len, k_len, span_count)
    _write(plan, plan.spans, None, False)


torch.library.define("spanwise::finish_plan", "(Tensor(a!) data, SymInt q_len, SymInt k_len, SymInt span_count) -> ()")
torch.library.impl("spanwise::finish_plan", "default", _finish_plan)
torch.library.register_fake("spanwise::finish_plan", lambda *arguments: None)


def fill_with_torch(plan: Plan, spans: Tensor | None, kept: Tensor | None, lead: int) -> None:
    q_len, k_len = plan.q_len, plan.k_len
    plan.kept[:] = -1 if kept is None else kept
    plan.padded_spans[:, :, :, k_len:] = 0
    # The spans are nearly all of a plan, so they are worked on where they lie.
    if spans is None:
        plan.spans[..., 0], plan.spans[..., 1] = 0, q_len
    else:
        plan.spans[:] = spans
    earliest = (torch.arange(k_len, dtype=torch.int32, device=plan.data.device) - lead).clamp(min=0)
    plan.spans[..., 0].clamp_(min=earliest[:, None])
    start, end = plan.padded_spans.unflatten(3, (-1, TILE)).unbind(-1)
    is_empty = start >= end.clamp_(max=q_len)
    some_start, some_end = start.masked_fill_(is_empty, q_len).amin(-1), end.masked_fill_(is_empty, 0).amax(-1)
    start.masked_fill_(is_empty, 0)
    plan.bounds[:] = torch.stack((some_start, some_end, start.amax(-1), end.amin(-1)), -1)

    # Each of a key tile's spans meets the row tiles in [enters, leaves).
    leaves = (some_end + TILE - 1) // TILE
    enters = torch.minimum(some_start // TILE, leaves)
    first_row, end_row = some_start.amin(2), some_end.amax(2)
    plan.key_lines[:] = _heaviest_first(first_row, end_row, (leaves - enters).sum(2))

    row_tiles = tile_count(q_len)
    changes = first_row.new_zeros(*first_row.shape[:2], row_tiles + 1)
    for edge, change in ((enters.flatten(2), 1), (leaves.flatten(2), -1)):
        changes.scatter_add_(2, edge.long(), torch.full_like(edge, change))
    tile_starts = torch.arange(0, q_len, TILE, dtype=torch.int32, device=changes.device).repeat(*changes.shape[:2], 1)
    first_tile = torch.searchsorted(end_row.cummax(2).values, tile_starts, right=True)
    end_tile = torch.searchsorted(first_row.flip(2).cummin(2).values.flip(2), (tile_starts + TILE).clamp(max=q_len))
    plan.row_lines[:] = _heaviest_first(first_tile * TILE, end_tile * TILE, changes.cumsum(2)[..., :row_tiles])


def _heaviest_first(first: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    tile = (weight >> COARSENESS * (weight.shape[2] > FEW_LINES)).argsort(dim=2, descending=True, stable=True)
    return torch.stack((tile, *(x.gather(2, tile).long() for x in (first, end, weight))), -1)
