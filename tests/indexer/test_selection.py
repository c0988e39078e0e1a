"""`select_keys` under every mask, shape, dtype and layout."""

import pytest
import torch

import spanwise as sw
from spanwise.testing._families import FAMILIES, sample
from tests.helpers import over
from tests.indexer.searches import (
    E4M3,
    HOPPER,
    HOPPER_FP8,
    KERNELS,
    ON_A_GPU,
    TORCH,
    TORCH_FP8,
    TRITON,
    TRITON_FP8,
    assert_same_bits,
    every_backend,
    every_indexer,
    quick_on_torch,
    scrambled,
    with_gaps,
)
from tests.sparse.problems import random_planes


def test_a_selection_worked_by_hand():
    """The scores are 2, -3, 0, 2 and 1."""
    q, weights = torch.eye(2).view(1, 1, 2, 2), torch.tensor([[[1.0, -1.0]]])
    k = torch.tensor([[[2.0, -5.0], [0.0, 3.0], [-4.0, -4.0], [5.0, 1.0], [1.0, 0.0]]])
    k_scale = torch.tensor([[1, 1, 1, 0.5, 1]])
    got = [
        sw.select_keys(q, k, weights, topk, k_scale=k_scale, backend="torch")[0, 0].tolist() for topk in (1, 3, 4, 6)
    ]
    assert got == [[0], [0, 3, 4], [0, 2, 3, 4], [0, 1, 2, 3, 4, -1]]


@over(TORCH, TORCH_FP8, TORCH_FP8._replace(on="cuda"), *KERNELS)
def test_the_best_keys_are_found_exactly(setup):
    setup.draw(setup.rows(), 300, 33, sw.masks.causal(setup.rows(), 300), batch=2).check()


@quick_on_torch
@every_indexer
def test_neither_a_mask_nor_scales_are_needed(setup):
    setup.draw(setup.rows(), 200, 16)._replace(k_scale=None).check()


@quick_on_torch
@every_indexer
def test_rounding_decides_only_between_keys_at_the_threshold(setup):
    search = setup.draw_normal(setup.rows(), 1500, 200, sw.masks.causal(setup.rows(), 1500))
    search.judge_rounded(search.run())


@pytest.mark.slow_except("torch-")
@over(TORCH, TRITON, HOPPER_FP8)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_masks(setup, family):
    length = setup.rows(400, 24)
    search = setup.draw(length, length, length // 20 + 1, sample(family, length, device=setup.device).mask())
    search.check()


@quick_on_torch
@every_backend
def test_each_batch_entry_has_its_own_spans_and_hidden_rows(setup):
    rows = setup.rows()
    is_kept = torch.ones(3, 1, rows, 1, dtype=torch.bool)
    is_kept[1, :, 2] = False
    mask = random_planes(3, 1, rows, 300) & sw.Mask.from_dense(is_kept.expand(-1, -1, -1, 300))
    assert (setup.draw(rows, 300, 20, mask, batch=3).check()[1, 2] == -1).all()


@quick_on_torch
@every_backend
def test_keys_far_apart_and_late_in_a_row_are_seen(setup):
    """Whole tiles between them are hidden, and so is the first."""
    keys, rows = torch.arange(1300), torch.arange(setup.rows())[:, None]
    visible = ((keys >= 290 + rows) & (keys < 400)) | (keys == 777) | (keys >= 1250 - rows)
    setup.draw(len(rows), 1300, 64, sw.Mask.from_dense(visible)).check()


@quick_on_torch
@every_backend
def test_rows_with_few_keys_or_none_end_in_minus_one(setup):
    """Under the causal rule the first two rows see nothing, and the others from 1 key to `topk + 1`."""
    got = setup.draw(7, 5, 4, sw.masks.causal(7, 5)).check()
    assert (got >= 0).sum(2).tolist() == [[0, 0, 1, 2, 3, 4, 4]]


@quick_on_torch
@every_backend
@pytest.mark.parametrize(
    ("k_len", "topk"), [(1, 1), (1, 9), (129, 1), (129, 128), (129, 129), (130, 2048), (2100, 2048)]
)
def test_topk_may_be_one_or_over_the_length(setup, k_len, topk):
    setup.draw(setup.rows(9, 2), k_len, topk).check()


@every_backend
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 3, 5), (1, 0, 5), (1, 3, 0)])
def test_empty_tensors(setup, batch, q_len, k_len):
    got = setup.draw(q_len, k_len, 4, sw.masks.causal(q_len, k_len), batch=batch).run()
    assert_same_bits(got, torch.full((batch, q_len, 4), -1, dtype=torch.int32, device=setup.device))


@quick_on_torch
@over(
    *(TORCH._replace(heads=heads, dim=dim) for heads, dim in ((1, 1), (24, 33), (129, 512))),
    *(TRITON._replace(heads=heads, dim=dim) for heads, dim in ((1, 7), (4, 33), (128, 128), (64, 256))),
    TRITON_FP8._replace(heads=3, dim=20),
    *(HOPPER_FP8._replace(heads=heads) for heads in (1, 4, 24, 32, 128)),
    *(HOPPER._replace(heads=heads) for heads in (24, 64, 128)),
)
def test_any_count_of_heads_and_any_dim(setup):
    setup.draw(setup.rows(), 200, 33, sw.masks.causal(setup.rows(), 200), batch=2).check()


@quick_on_torch
@over(
    *(TORCH._replace(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
    *(TRITON._replace(dtype=dtype) for dtype in (torch.bfloat16, torch.float32)),
    HOPPER._replace(dtype=torch.float16),
    *(each._replace(k_dtype=E4M3) for each in (TORCH, TRITON, HOPPER)),
    *(each._replace(dtype=E4M3, k_dtype=each.dtype) for each in (TORCH, TRITON, HOPPER)),
)
def test_every_dtype_and_fp8_on_either_side(setup):
    search = setup.draw_normal(setup.rows(), 200, 33, sw.masks.causal(setup.rows(), 200))
    search.judge_rounded(search.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_and_scales_may_have_any_float_dtype(dtype):
    search = TORCH.draw(9, 100, 10)
    search._replace(weights=search.weights.to(dtype), k_scale=search.k_scale.to(dtype)).check()


@quick_on_torch
@over(TORCH_FP8._replace(dim=128), TRITON_FP8, HOPPER_FP8)
def test_it_takes_what_hadamard_quantize_makes(setup):
    """The rotation keeps products, so the keys are mostly those of the unrounded inputs."""
    plain = setup._replace(dtype=torch.float32).draw_normal(setup.rows(), 600, 100)._replace(k_scale=None)
    (q, q_scale), (k, k_scale) = (sw.hadamard_quantize(x, backend="torch") for x in (plain.q, plain.k))
    search = plain._replace(indexer=setup, q=q, k=k, weights=plain.weights * q_scale[..., 0], k_scale=k_scale)
    got, unrounded = search.judge_rounded(search.run()), plain.scores.topk(100).indices
    assert (got[..., None] == unrounded[:, :, None]).any(3).float().mean() > 0.9


@quick_on_torch
@every_indexer
@pytest.mark.parametrize(
    "layout", [scrambled, with_gaps, lambda x: x[:1].expand_as(x)], ids=["scrambled", "gaps", "shared"]
)
def test_any_strides(setup, layout):
    search = setup.draw(setup.rows(), 150, 20, sw.masks.causal(setup.rows(), 150), batch=2)
    search._replace(**{name: layout(getattr(search, name)) for name in ("q", "k", "weights", "k_scale")}).check()


@quick_on_torch
@every_indexer
def test_a_row_gets_the_same_keys_whatever_is_around_it(setup):
    search = setup.draw_close(setup.rows(), 300, 51, batch=2)
    expected = search.judge_rounded(search.run())
    for entry, rows in ((1, slice(None)), (0, slice(3, 4)), (1, slice(1, None))):
        q, k, weights, k_scale = (x[entry : entry + 1] for x in search[1:5])
        alone = search._replace(q=q[:, rows], k=k, weights=weights[:, rows], k_scale=k_scale)
        assert_same_bits(alone.run()[0], expected[entry, rows])


@quick_on_torch
@every_indexer
def test_a_document_gets_the_same_keys_wherever_it_is_packed(setup):
    """Its keys start at 37, in the middle of a tile."""
    rows = setup.rows()
    search = setup.draw_close(rows, 337, 51)
    keys = torch.arange(337)
    packed = search._replace(mask=sw.Mask.from_dense(((keys >= 37) & (keys < 300)).expand(rows, -1)))
    alone = search._replace(k=search.k[:, 37:300], k_scale=search.k_scale[:, 37:300])
    assert_same_bits(packed.run(), alone.run() + 37)


@over(*ON_A_GPU)
def test_long_rows(setup):
    setup.draw(9, 300_001, 2048, sw.masks.causal(9, 300_001, device="cuda")).check()


@over(*ON_A_GPU)
def test_many_rows(setup):
    setup.draw(3000, 3000, 512, sw.masks.documents([2100, 1, 899], device="cuda"), batch=2).check()
    setup.draw(1, 3, 2, batch=2**16 + 1).check()


@over(ON_A_GPU[1], ON_A_GPU[3])
@pytest.mark.xdist_group("large")
def test_offsets_past_32_bits(setup):
    search = setup.draw(5, 300, 20)
    memory = torch.empty(300, 2**23, dtype=E4M3, device="cuda")
    q = memory[::70, 128 : 128 * (1 + setup.heads)].unflatten(1, (-1, 128))[None].copy_(search.q)
    search.judge(search._replace(q=q, k=memory[None, :, :128].copy_(search.k)).run())
