"""Chunks of queries, and the memory that they bound."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise._selections.chunks import chunks
from spanwise.sparse._backends import load
from tests.helpers import over
from tests.sparse.problems import (
    HOPPER,
    ON_TORCH,
    TRITON_BLOCKS,
    TRITON_GQA,
    every_layer,
    every_route,
    quick_on_torch,
    random_planes,
)


@pytest.mark.parametrize("most_rows", [-1, 0, 1, 4, 5, 6, 10, 14, 15, 99])
def test_chunks_are_views_that_hold_each_row_once(most_rows):
    rows = torch.arange(15).view(3, 5)
    parts = [chunk.of(rows) for chunk in chunks(rows, most_rows)]
    assert torch.equal(torch.cat(parts), rows.flatten())
    assert max(map(len, parts)) <= max(most_rows, 1)
    assert {part.untyped_storage().data_ptr() for part in parts} == {rows.untyped_storage().data_ptr()}


@pytest.mark.slow_except("torch-", "parts-triton-blocks")
@every_route
@pytest.mark.parametrize("kind", ["parts", "whole entries"])
def test_several_chunks_give_the_same_answer(setup, kind, untraced):
    """Of 3 batch entries, so that either way the last chunk is a short one."""
    rows, made = setup.rows(37), []

    def small_chunks(q, most_rows):
        made.append(list(chunks(q, rows // 2 + 1 if kind == "parts" else 2 * rows)))
        return iter(made[-1])

    mask = random_planes(3, 1, rows, 100)
    problem = setup.draw(rows, 100, mask=mask.to(setup.device), batch=3, lse_loss=True, sinks=kind == "parts")
    with mock.patch.object(load(setup.backend), "chunks", small_chunks):
        got = problem.run()
    problem.judge({name: x for name, x in got.items() if name != "dsinks"})
    assert len(made) >= 2 and all(len(each) > 1 for each in made)


@quick_on_torch
@every_layer
def test_the_backward_keeps_only_the_inputs_the_output_and_the_lse(setup):
    problem, saved = setup.draw(3, 100, mask=sw.masks.causal(3, 100, device=setup.device)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = problem.attend(**{name: x.requires_grad_() for name, x in problem.tensors.items()})
    own = (*problem.tensors.values(), problem.indices, problem.mask._plan.data, *results)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in own}


@over(*ON_TORCH)
def test_torchs_largest_buffer_does_not_grow_with_the_queries(setup):
    def largest(q_len):
        problem = setup.draw(q_len, 64, 2048 // setup.block)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            problem.run()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 2**20 < largest(100) <= largest(25)


def test_the_gradient_of_a_float32_output_is_not_copied_whole():
    q, k = (torch.randn(1, length, heads, 64).half().requires_grad_() for length, heads in ((2**13, 16), (8, 1)))
    out = sw.sparse_attention(q, k, None, torch.zeros(1, 2**13, 1).int(), out_dtype=torch.float32)
    dout = torch.randn_like(out)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        out.backward(dout)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert [size for size in sizes if size >= q.nbytes] == [q.grad.nbytes]


@over(
    *(
        layer._replace(on="cuda", deterministic=each)
        for layer in (TRITON_GQA, TRITON_BLOCKS, HOPPER)
        for each in (False, True)
    )
)
@pytest.mark.xdist_group("large")
def test_scratch_on_a_gpu_is_bounded(setup):
    """A float32 for each token, head and selected key would take 8 GiB."""
    length = 2**20 // setup.heads
    problem = setup.draw(length, length, 1)
    shape = (*problem.indices.shape[:-1], 2048 // setup.block)
    problem = problem._replace(indices=torch.randint(length // setup.block, shape, dtype=torch.int32, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    got = problem.run()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 4 * 2**30
    assert all(x.isfinite().all() for x in got.values())
