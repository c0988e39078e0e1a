"""Chunks of queries, and the memory that they bound."""

import contextlib
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise._selections.chunks import chunks
from tests.helpers import over
from tests.indexer import losses, searches
from tests.indexer.caches import draw_paged
from tests.indexer.losses import and_dense
from tests.indexer.searches import assert_same_bits
from tests.sparse.problems import random_planes

either_kind_of_chunk = pytest.mark.parametrize("kind", ["parts", "whole entries"])


@contextlib.contextmanager
def small_chunks(setup, module, kind, rows):
    """For 3 batch entries of `rows` each, so that either way the last chunk is a short one."""
    made = []

    def cut(q, most_rows):
        made.append(list(chunks(q, rows // 2 + 1 if kind == "parts" else 2 * rows)))
        return iter(made[-1])

    with mock.patch(f"spanwise.indexer.{'_torch' if setup.backend == 'torch' else '_triton'}.{module}.chunks", cut):
        yield
    assert sum(map(len, made)) >= 2


@pytest.mark.slow_except("torch-", "parts-triton-float16")
@searches.every_indexer
@either_kind_of_chunk
def test_several_chunks_select_the_same_keys(setup, kind):
    rows = setup.rows(75, 3)
    search = setup.draw_close(rows, 200, 21, random_planes(3, 1, rows, 200), batch=3)
    with small_chunks(setup, "_select", kind, rows):
        got = search.run()
    assert_same_bits(search.judge_rounded(got), search.run())


@searches.quick_on_torch
@searches.every_backend
@either_kind_of_chunk
def test_several_chunks_select_the_same_slots(setup, kind):
    with small_chunks(setup, "_select", kind, 3):
        draw_paged(setup, 3, [150, 70, 20], 21).check()


@pytest.mark.slow_except("torch-", "parts-triton-selected")
@over(*and_dense(losses.TORCH), *losses.KERNELS, losses.HOPPER._replace(deterministic=True))
@either_kind_of_chunk
def test_several_chunks_give_the_same_loss(setup, kind):
    rows = setup.rows(37, 3)
    problem = setup.draw(rows, 100, mask=random_planes(3, 1, rows, 100), batch=3).sharing_its_softmax("lse", "sinks")
    with small_chunks(setup, "_loss", kind, rows):
        problem.check()


@over(*and_dense(losses.TORCH))
def test_the_backward_keeps_the_inputs_and_one_number_for_each_entry(setup):
    problem, saved = setup.draw(3, 100, 7, sw.masks.causal(3, 100)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = problem.loss(*(x.requires_grad_() for x in problem.trained))
    own = (*problem.trained, problem.q, problem.k, problem.indices, problem.mask._plan.data, found)
    addresses = {x.data_ptr() for x in own if x is not None}
    assert [x.shape for x in saved if x.data_ptr() not in addresses] == [(1, 3, 0 if setup.dense else 7)]


@over(searches.TORCH, *and_dense(losses.TORCH))
def test_torchs_largest_buffer_does_not_grow_with_the_queries(setup):
    def largest(q_len):
        problem = setup.draw(q_len, 4096, 256)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            problem.run()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 2**20 < largest(400) <= largest(130)


def scratch_of(call):
    """(bytes beyond the inputs and the results, the results)."""
    torch.cuda.reset_peak_memory_stats()
    got = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), got


@over(searches.ON_A_GPU[1], searches.ON_A_GPU[3])
@pytest.mark.xdist_group("large")
def test_selection_at_128k_tokens_takes_under_2_gib(setup):
    """All the scores would take 64 GiB. The rows repeat, so that the inputs are small."""
    length, few = 2**17, setup.draw(1, 2**17, 256)
    q, weights = few.q.expand(-1, length, -1, -1), few.weights.expand(-1, length, -1)
    scratch, got = scratch_of(few._replace(q=q, weights=weights, mask=sw.masks.causal(length, device="cuda")).select)
    assert scratch < 2 * 2**30
    for row in (0, 255, 256, 70_000, length - 1):
        few._replace(k=few.k[:, : row + 1], k_scale=few.k_scale[:, : row + 1]).judge(got[:, row : row + 1])


@over(*losses.ON_A_GPU[2:], losses.ON_A_GPU[2]._replace(deterministic=True))
@pytest.mark.xdist_group("large")
def test_scratch_for_the_loss_on_a_gpu_is_bounded(setup):
    """A float32 for each token, head and key would take 8 GiB, or 16 for the dense loss."""
    length = 2**13 if setup.dense else 2**14
    problem, one = setup._replace(heads=1).draw(length, length, 1), setup.randn(1, 1, setup.heads, setup.dim)
    indices = None if setup.dense else torch.randint(length, (1, length, 2048), dtype=torch.int32, device="cuda")
    scratch, got = scratch_of(problem._replace(q=one.expand(-1, length, -1, -1), indices=indices).run)
    assert scratch < 4 * 2**30 and all(x.isfinite().all() for x in got.values())
