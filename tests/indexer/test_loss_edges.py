"""Inputs that break other kernels for the indexer's loss."""

import pytest
import torch

import spanwise as sw
from tests.helpers import over
from tests.indexer.losses import HOPPER, HOPPER_512, TORCH, TRAINED, TRITON, and_dense, every_route, every_selected
from tests.indexer.searches import assert_same_bits, quick_on_torch, scrambled, with_gaps


def filled(problem, where, filler, *names):
    copies = {name: getattr(problem, name).clone() for name in names}
    for x in copies.values():
        x[where] = filler
    return problem._replace(**copies)


@every_route
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 3, 5), (1, 0, 5), (1, 3, 0)])
def test_empty_tensors(setup, batch, q_len, k_len):
    problem = setup.draw(q_len, k_len, 2, sw.masks.causal(q_len, k_len), batch=batch)
    assert_same_bits(list(problem.run().values()), [torch.zeros_like(x) for x in (problem.dlosses, *problem.trained)])


@quick_on_torch
@every_selected
@pytest.mark.parametrize("n", [0, 1, 63, 64, 65, 300])
def test_any_count_of_entries(setup, n):
    setup.draw(setup.rows(), 100, n).check()


@quick_on_torch
@every_route
@pytest.mark.parametrize("given", [(), ("lse", "window_lse", "sinks")], ids=["alone", "with LSEs"])
def test_a_row_that_sees_no_key_gives_zero(setup, given):
    """The first three see none, and their LSE is -inf. The next sees one."""
    problem = setup.draw(7, 4, 6, sw.masks.causal(7, 4)).sharing_its_softmax(*given)
    assert not problem.check()["losses"][0, :3].any()


@quick_on_torch
@every_selected
def test_a_key_named_twice_counts_twice(setup):
    problem = setup.draw(3, 100, 70)
    problem.indices[:, :, 3:], problem.indices[:, 1] = 5, 99
    problem.check()


@quick_on_torch
@every_selected
def test_wild_entries_are_holes(setup):
    problem = setup.draw(3, 100, 70)
    for dtype, wild in ((torch.int32, [2**31 - 1, -(2**31)]), (torch.int64, [2**32 + 5, -(2**32) + 5])):
        indices = problem.indices.to(dtype, copy=True)
        indices[:, :, [0, 64]] = indices.new_tensor(wild)
        problem._replace(indices=indices).check()


@pytest.mark.slow_except("torch-", "nan-triton-selected")
@every_route
@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_keys_that_no_row_counts_may_hold_anything(setup, filler):
    """The first and the last are among them, since a kernel that clamps a hole would read those."""
    rows, is_even = setup.rows(), torch.arange(101) % 2 == 0
    problem = setup.draw(rows, 101, mask=sw.Mask.from_dense(~is_even.expand(rows, -1)), batch=2)
    if not setup.dense:
        problem.indices[:, :, ::2] |= 1
    is_unused = ~problem.counts.any(1)
    problem.judge(filled(problem, is_unused, filler, "index_k", "k").run())


@quick_on_torch
@every_route
def test_nan_in_another_batch_entry_reaches_nothing(setup):
    problem = setup.draw(setup.rows(), 100, batch=3)
    got = filled(problem, slice(None, None, 2), torch.nan, *TRAINED, "q", "k", "dlosses").run()
    middle = problem._make(x[1:2] if isinstance(x, torch.Tensor) else x for x in problem)
    middle.judge({name: x[1:2] for name, x in got.items()})


@quick_on_torch
@every_route
@pytest.mark.parametrize("name", [*TRAINED, "q", "k"])
def test_a_real_nan_reaches_the_loss_of_its_rows_and_no_others(setup, name):
    """Only the last row sees the last key."""
    problem = setup.draw(3, 100, mask=sw.masks.causal(3, 100))
    if not setup.dense:
        problem.indices[:, :, 0] = 99
    where = (0, -1, *[0] * (getattr(problem, name).ndim - 2))
    got = filled(problem, where, torch.nan, name).run()
    assert got["losses"].isnan().tolist() == [[False, False, True]]
    assert got["weights"][0, 2].isnan().any() and not got["weights"][0, :2].isnan().any()


@quick_on_torch
@over(*(layer._replace(dense=True) for layer in (TORCH, TRITON, HOPPER)))
@pytest.mark.parametrize("name", ["index_q", "index_k"])
def test_a_nan_reaches_no_gradient_of_another_document(setup, name):
    problem = setup.draw(4, 4, mask=sw.masks.documents([2, 2]))
    got, clean = filled(problem, (0, 1), torch.nan, name).run(), problem.run()
    assert got["losses"][0, 1].isnan()
    for result, x in got.items():
        torch.testing.assert_close(x[:, 2:], clean[result][:, 2:])


@quick_on_torch
@every_selected
@pytest.mark.parametrize("sink", [90.0, 300.0])
def test_a_sink_that_outweighs_every_key_underflows_nothing(setup, sink):
    """Such sinks are all of each head's denominator, so equal ones weigh the heads alike, whatever their size."""
    problem = setup.draw(setup.rows(), 100)
    others = torch.full((1, setup.heads, setup.rows(), 1), 40.0, device=setup.device)
    got = problem.with_options(sinks=torch.full((setup.heads,), sink, device=setup.device)).run()
    torch.testing.assert_close(
        got["losses"].double(), problem._replace(others=others).reference(torch.float64)["losses"], rtol=1e-4, atol=0
    )


@quick_on_torch
@over(TORCH, TRITON._replace(heads=6), HOPPER._replace(heads=24, index_heads=24))
@pytest.mark.parametrize("name", ["index_k", "k"])
def test_a_product_of_minus_infinity_is_no_nan_in_the_heads_that_pad_a_block(setup, name):
    """Each row has other keys too: alone, a very low score takes all the weight, and -inf takes none."""
    problem = setup.draw(2, 20, 20)
    problem.index_q[..., 0], problem.q[..., 0] = 1, 1
    problem.indices[:, :, :3] = problem.indices.new_tensor([7, 2, 11])
    infinite, large = (filled(problem, (0, 7, ..., 0), x, name).run()["losses"] for x in (-torch.inf, -30_000))
    assert torch.equal(infinite, large)


@quick_on_torch
@over(TORCH._replace(dtype=torch.float16), TRITON, HOPPER_512)
def test_one_heads_large_weight_costs_the_others_no_precision(setup):
    """As when q's scales are folded into the weights. That head's q is 0, so nothing else changes."""
    problem = filled(setup.draw(setup.rows(9), 100, 12), (0, slice(None), 0), 0, "index_q", "weights")
    got = filled(problem, (0, slice(None), 0), 2.0**16, "weights").run()
    problem.judge({name: got[name] for name in ("losses", "index_k")})


@quick_on_torch
@every_route
def test_sharp_attention_and_sharp_scores(setup):
    """Most keys' weights, and most of the indexer's, are 0 in float32."""
    problem = setup.draw(setup.rows(), 100)
    problem._replace(q=problem.q * 32, weights=problem.weights * 256).check()


@quick_on_torch
@over(*and_dense(TORCH._replace(dtype=torch.float16), TRITON, HOPPER_512))
@pytest.mark.parametrize(
    ("size", "loss_scale"),
    [(1, 2**13), (2**7, 2**5), (2**-7, 2**7)],
    ids=["a loss scale", "tiny weights", "large weights"],
)
def test_nothing_on_the_way_to_a_gradient_leaves_float16s_range(setup, size, loss_scale):
    """Powers of two move between q, k and the weights, which changes no score. Each gradient then fits float16."""
    problem = setup.draw(setup.rows(9), 100, 12)
    index_q, index_k, weights = problem.trained
    scaled = {"index_q": index_q * size, "index_k": index_k * size, "weights": weights / size**2}
    got = problem._replace(**scaled, dlosses=problem.dlosses * loss_scale).run()
    factors = {"losses": 1, "weights": loss_scale * size**2} | dict.fromkeys(TRAINED[:2], loss_scale / size)
    problem.judge({name: (x.double() / factors[name]).to(x.dtype) for name, x in got.items()})


@quick_on_torch
@every_route
@pytest.mark.parametrize(
    "layout", [scrambled, with_gaps, lambda x: x[:1].expand_as(x)], ids=["scrambled", "gaps", "shared"]
)
def test_any_strides(setup, layout):
    problem = setup.draw(setup.rows(), 100, batch=2)
    problem = problem._make(layout(x) if isinstance(x, torch.Tensor) else x for x in problem)
    problem = problem.sharing_its_softmax("lse", "window_lse")
    if layout in (scrambled, with_gaps):
        problem = problem.with_options(**{name: layout(x) for name, x in problem.options.items()})
    problem.check()


@over(TORCH._replace(dtype=torch.bfloat16), HOPPER._replace(on="cuda"))
def test_weights_may_have_qs_dtype(setup):
    problem = setup.draw(9, 100)
    problem._replace(weights=problem.weights.to(setup.dtype)).check()
