"""The most memory that building a mask holds at once, by the allocator's own count."""

from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import spanwise as sw
from tests.helpers import DEVICES


def with_peak_bytes(build, device):
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return build(), torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        result = build()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return result, max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("run", [8192, 16], ids=["one span", "256 spans"])
def test_from_dense_needs_less_than_its_input_again(device, run):
    is_seeing = torch.arange(8192, device=device) // run % 2 == 0
    visible = is_seeing[:, None].expand(-1, 8192).tril()
    mask, peak = with_peak_bytes(lambda: sw.Mask.from_dense(visible), device)
    assert mask._plan.data.nbytes < peak < visible.nbytes
    assert torch.equal(mask.rows(8160, 8192).to_dense()[0, 0], visible[8160:])


@pytest.mark.parametrize("device", DEVICES)
def test_a_document_in_many_runs_needs_less_than_its_plan_again(device):
    tokens = torch.arange(16_000, device=device)
    ids = torch.where(tokens // 40 % 2 == 0, 0, tokens // 40)
    mask, peak = with_peak_bytes(lambda: sw.masks.documents(ids=ids), device)
    assert mask._plan.span_count == 200
    assert mask._plan.data.nbytes < peak < 2 * mask._plan.data.nbytes
    expected = (ids[15_950:15_970, None] == ids) & (tokens[15_950:15_970, None] >= tokens)
    assert torch.equal(mask.rows(15_950, 15_970).to_dense()[0, 0], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_from_function_needs_less_than_the_dense_mask(device):
    def window(b, h, row, key):
        return (row - key).abs() < 100

    mask, peak = with_peak_bytes(lambda: sw.Mask.from_function(window, 12_288, device=device), device)
    assert torch.equal(mask._plan.data, sw.masks.window(12_288, 99, 99, device=device)._plan.data)
    assert peak < mask.shape.numel() // 2
