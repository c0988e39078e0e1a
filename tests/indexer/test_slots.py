"""`select_slots`. Every cache here has NaN in its unused slots, and every table wild entries past its lengths."""

import pytest
import torch

import spanwise as sw
from tests.helpers import over
from tests.indexer.caches import UNUSED, WILD, draw_paged, new_cache, paged, random_table
from tests.indexer.searches import (
    E4M3,
    HOPPER_FP8,
    KERNELS,
    ON_A_GPU,
    TORCH,
    TORCH_FP8,
    TRITON,
    TRITON_FP8,
    assert_same_bits,
    best_keys,
    every_backend,
    every_indexer,
    quick_on_torch,
    scrambled,
    with_gaps,
)


@over(TORCH, TORCH_FP8, TORCH_FP8._replace(on="cuda"), *KERNELS)
def test_each_new_token_selects_among_itself_and_what_came_before(setup):
    """The sequences are longer than topk, shorter, shorter than their new tokens, and empty."""
    draw_paged(setup, 3, [300, 20, 2, 0], 33).check()


@quick_on_torch
@every_backend
@pytest.mark.parametrize("page_size", [1, 16, 48, 64, 256])
@pytest.mark.parametrize("padding", [0, 4, 512])
def test_any_page_size_and_page_stride(setup, page_size, padding):
    draw_paged(setup, 1, [513, 256, 47], 40, page_size, padding).check()


@quick_on_torch
@every_backend
def test_each_token_may_have_its_own_length(setup):
    draw_paged(setup, 3, [[200, 0, 201], [5, 130, 64]], 33).check()


@quick_on_torch
@every_backend
def test_many_new_tokens(setup):
    draw_paged(setup, setup.rows(150, 9), [200, 131], 33).check()


@quick_on_torch
@every_indexer
def test_its_keys_are_those_of_select_keys_to_the_last_bit(setup):
    problem = paged(setup._replace(k_dtype=E4M3).draw_close(2, 400, 51, batch=2), [400, 333])
    keys = problem.search._replace(mask=sw.Mask.from_dense(problem.visible[:, None])).run()
    assert_same_bits(problem.run(), problem.as_slots(keys))


@quick_on_torch
@every_backend
def test_ties_go_to_the_earlier_token_whatever_its_slot_and_nan_is_first(setup):
    scores = torch.zeros(300).index_fill_(0, torch.tensor([250]), torch.nan)
    problem = paged(setup.draw(1, 300, 70).with_scores(scores), [300], 16)
    assert_same_bits(problem.run(), problem.as_slots(torch.tensor([[[*range(69), 250]]], device=setup.device)))


@quick_on_torch
@over(TORCH._replace(heads=1, dim=4), TRITON._replace(heads=4, dim=36), HOPPER_FP8._replace(heads=24))
def test_other_counts_of_heads_and_dims(setup):
    draw_paged(setup, 2, [150, 70], 33, 16).check()


@quick_on_torch
@every_backend
@pytest.mark.parametrize(("layout", "dtype"), [(scrambled, torch.int32), (with_gaps, torch.int64)])
def test_any_strides_and_either_integer_dtype(setup, layout, dtype):
    for lengths in ([150, 70], [[150, 3], [70, 71]]):
        problem = draw_paged(setup, 2, lengths, 33)
        search = problem.search._replace(q=layout(problem.search.q), weights=layout(problem.search.weights))
        table, lengths = (layout(x.to(dtype)) for x in (problem.table, problem.lengths))
        problem._replace(search=search, table=table, lengths=lengths).check()


@pytest.mark.parametrize("dtype", [torch.int8, E4M3])
def test_the_cache_may_lack_its_axis_of_heads_and_have_another_dtype_of_one_byte(dtype):
    problem = draw_paged(TORCH, 1, [100], 9, 16)
    problem._replace(cache=problem.cache[:, :, 0].view(dtype)).check()


@every_backend
@pytest.mark.parametrize(
    ("batch", "tokens", "pages", "width"), [(0, 1, 2, 2), (2, 0, 2, 2), (2, 1, 0, 2), (2, 1, 2, 0)]
)
def test_empty_tensors(setup, batch, tokens, pages, width):
    _, q, _, weights, *_ = setup.draw(tokens, 1, 4, batch=batch)
    cache, table = new_cache(pages, 16, setup.dim, q.device), weights.new_zeros(batch, width, dtype=torch.int32)
    got = sw.select_slots(q, cache, weights, table, table.new_zeros(batch), 4, backend=setup.backend)
    assert_same_bits(got, table.new_full((batch, tokens, 4), -1))


@quick_on_torch
@every_backend
def test_wild_lengths_and_pages_in_use_stay_inside_their_own_sequence(setup):
    """The public call refuses them where it can read them, so this takes the op, as a GPU's call would."""
    problem = draw_paged(setup, 2, [150] * 6, 33, 16)
    (_, q, _, weights, *_), cache, table, lengths = problem
    expected, lengths = problem.check(), lengths.new_tensor([150, 150, *WILD])
    table[1, 2:6] = table.new_tensor(WILD)
    got = torch.ops.spanwise.select_slots(q, cache, weights, table, lengths, 33, setup.backend)
    assert torch.equal(got[0], expected[0]) and (got[2:][lengths[2:] < 0] == -1).all()
    assert ((got >= -1) & (got < cache.shape[:2].numel())).all()


@quick_on_torch
@over(TORCH_FP8, TRITON_FP8, HOPPER_FP8)
def test_its_slots_feed_mla_sparse(setup):
    search, table = setup.draw(2, 100, 30, batch=2), random_table(2, 7, setup.device)
    q, latents = (torch.randn(2, *shape, 40, device=setup.device) for shape in ((2, 4), (100, 1)))
    index_cache, cache = new_cache(16, 16, setup.dim, setup.device), latents.new_full((16, 16, 1, 40), torch.nan)
    positions = torch.arange(100, device=setup.device).expand(2, -1)
    sw.indexer_append(index_cache, search.k, table, positions, k_scale=search.k_scale, backend=setup.backend)
    sw.mla_append(cache, latents, table, positions, backend="torch")
    slots = sw.select_slots(
        search.q, index_cache, search.weights, table, positions[:, -1] + 1, 30, backend=setup.backend
    )
    got, _ = sw.mla_sparse(q, cache, slots, scale=0.2, v_dim=32, backend="torch")
    keys = best_keys(search.scores, search._replace(mask=sw.masks.causal(2, 100)).visible, 30)
    torch.testing.assert_close(got, sw.sparse_attention(q, latents, None, keys, v_dim=32, scale=0.2, backend="torch"))


@over(*ON_A_GPU)
def test_long_sequences_beside_short_ones(setup):
    draw_paged(setup, 2, [150_001, 1, 2048, 2049, 40_000], 2048).check()
    draw_paged(setup, 1, torch.randint(3000, (150,)).tolist(), 512).check()


@over(ON_A_GPU[1], ON_A_GPU[3])
@pytest.mark.xdist_group("large")
def test_pages_past_32_bits(setup):
    problem = draw_paged(setup, 1, [1000], 33)
    far = new_cache(len(problem.cache), 64, setup.dim, "cuda", 2**31 // (len(problem.cache) - 4) // 16 * 16)
    positions = torch.arange(1000, device="cuda")[None]
    sw.indexer_append(
        far, problem.search.k, problem.table, positions, k_scale=problem.search.k_scale, backend=setup.backend
    )
    assert torch.equal(far, problem.cache)
    problem._replace(cache=far).check()


@over(*ON_A_GPU)
def test_a_captured_step_follows_a_growing_cache(setup):
    whole = draw_paged(setup, 1, [5000, 5000], 100)
    (_, q, k, weights, k_scale, *_), table = whole.search, whole.table
    cache, lengths = torch.full_like(whole.cache, UNUSED), torch.ones_like(whole.lengths)
    entries, every = torch.arange(2, device="cuda")[:, None], torch.arange(5000, device="cuda")

    def step():
        last = lengths[:, None] - 1
        new = k.view(torch.uint8)[entries, last].view(E4M3)
        sw.indexer_append(cache, new, table, last, k_scale=k_scale[entries, last], backend=setup.backend)
        return sw.select_slots(q, cache, weights, table, lengths, 100, backend=setup.backend)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for length in (2, 64, 65, 100, 101, 102, 4097, 5000):
        lengths.copy_(torch.tensor([length, length // 2]))
        earlier = torch.where(every < lengths[:, None] - 1, every, -1)
        sw.indexer_append(cache, k, table, earlier, k_scale=k_scale, backend=setup.backend)
        graph.replay()
        whole._replace(lengths=lengths).judge(captured)
