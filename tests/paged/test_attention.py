"""Accuracy over requests, heads, dims and the rules of what a query sees."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import over
from tests.paging import (
    DRAFT_SIZE,
    HOPPER,
    SETUPS,
    TORCH,
    TRITON,
    TRITON_BF16,
    attend,
    check,
    every_backend,
    every_kind,
    make_step,
    none_and_all,
    paginated,
)

MIXED = [(1, 200), (0, 40), (4, 67), (DRAFT_SIZE, DRAFT_SIZE), (3, 0), (DRAFT_SIZE + 1, 30), (40, 90), (0, 0), (5, 2)]


@pytest.mark.slow_except("torch-", "plain", "fp8+options")
@over(*SETUPS, TORCH._replace(dtype=torch.bfloat16))
@every_kind
def test_a_mixed_batch_with_empty_requests_and_padding(setup, kind):
    check(make_step(setup, MIXED, kind, padding=19))


@pytest.mark.slow_except("torch-")
@every_backend
@every_kind
@settings(max_examples=12)
@given(data=st.data())
def test_any_requests_pages_heads_and_rule(setup, kind, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    counts, ragged = st.one_of(st.integers(0, 9), st.integers(0, 40)), one_of(True, True, False)
    counts = counts if ragged else st.just(one_of(1, 2, 5, 19))
    lengths = st.one_of(st.integers(1, 70), st.integers(0, 300))
    requests = data.draw(st.lists(st.tuples(counts, lengths), min_size=1, max_size=4))
    torch.manual_seed(sum(map(sum, requests)))
    heads, kv_heads = one_of((2, 2), (3, 1), (6, 2), (8, 1))
    shapes = {"heads": heads, "kv_heads": kv_heads, "page_size": one_of(1, 3, 16, 64), "padding": one_of(1, 3)}
    rule = {"causal": one_of(True, False), "window": one_of(None, None, 0, 3, 64, 100)}
    check(make_step(setup, requests, kind, ragged=ragged, **shapes, **rule), batch_invariant=one_of(False, True))


@pytest.mark.slow_except("torch-")
@every_backend
@none_and_all
@pytest.mark.parametrize("rule", [{}, {"window": 70}, {"causal": False}], ids=["causal", "window", "bidirectional"])
def test_prefill_chunks_of_several_blocks(setup, kind, rule):
    check(make_step(setup, [(270, 333), (1, 70), (129, 129)], kind, heads=2, kv_heads=1, **rule))


@pytest.mark.slow_except("torch-", "3-")
@every_backend
@pytest.mark.parametrize("queries", [1, 3, 35])
def test_queries_that_are_not_ragged(setup, queries):
    check(make_step(setup, [(queries, length) for length in (130, 0, 2)], "options", ragged=False))


@every_backend
@pytest.mark.parametrize("page_size", [1, 3, 64])
def test_page_sizes(setup, page_size):
    check(make_step(setup, [(1, 193), (20, 64)], heads=2, kv_heads=1, page_size=page_size))


@pytest.mark.slow_except("torch-", "40-2-")
@every_backend
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (16, 2), (40, 2), (136, 1)])
def test_any_gqa_ratio(setup, heads, kv_heads):
    requests = [(1, 140), (2, 9), (3 if heads > 16 else 23, 30)]
    check(make_step(setup, requests, "fp8+options", heads=heads, kv_heads=kv_heads, padding=1))


@pytest.mark.slow_except("torch-", "33-7")
@pytest.mark.parametrize("base", [TORCH.param(), TRITON.param()])
@pytest.mark.parametrize(
    ("dim", "v_dim", "kind"),
    [(1, 1, "plain"), (33, 7, "fp8+options"), (192, 128, "options"), (256, 256, "plain"), (80, 256, "fp8")],
)
def test_other_dims(base, dim, v_dim, kind):
    check(make_step(base._replace(dim=dim, v_dim=v_dim), [(1, 200), (20, 33)], kind, padding=2))


@pytest.mark.slow
@over(HOPPER._replace(dtype=torch.float16))
@pytest.mark.parametrize(
    ("dim", "v_dim", "kind", "page_size"),
    [
        (64, 64, "options", 32),
        (64, 48, "fp8", 16),
        (8, 72, "plain", 16),
        (192, 128, "plain", 5),
        (256, 256, "plain", 16),
        (256, 256, "fp8+options", 16),
    ],
)
def test_hoppers_other_dims(setup, dim, v_dim, kind, page_size):
    requests = [(1, 700), (150, 333), (2, 3), (9, 9)]
    step = make_step(setup._replace(dim=dim, v_dim=v_dim), requests, kind, page_size=page_size, padding=2, window=500)
    check(step)


@pytest.mark.slow_except("torch-")
@every_backend
@none_and_all
@pytest.mark.parametrize("window", [None, 200])
def test_a_long_prefill_beside_long_decodes(setup, kind, window):
    """On a GPU the queue has both whole blocks and ranges, and the two lists are so even that they share the SMs."""
    size = 1 if setup.device == "cpu" else 6
    requests = [(1, 900 * size)] * size + [(50 * size + 7, 90 * size), (2, 1500), (40 * size, 40 * size)]
    check(make_step(setup, requests, kind, heads=16 * size, kv_heads=size, window=window))


@pytest.mark.slow_except("torch-")
@over(TRITON._replace(dtype=torch.float32), TORCH._replace(dtype=torch.float64), TORCH._replace(dtype=torch.float16))
@none_and_all
def test_other_dtypes(setup, kind):
    check(make_step(setup, [(1, 200), (20, 33)], kind, padding=2))


@pytest.mark.slow_except("torch-", "True-17-")
@every_backend
@pytest.mark.parametrize("window", [0, 1, 17, 64, 2**40])
@pytest.mark.parametrize("causal", [True, False])
def test_a_window_reads_nothing_before_it(setup, window, causal):
    requests = [(1, 300), (4, 132), (40, 200), (3, 10)]
    check(make_step(setup, requests, "options", heads=2, kv_heads=1, window=window, causal=causal))


@every_backend
def test_one_draft_mask_serves_the_whole_batch(setup):
    step = make_step(setup, [(DRAFT_SIZE, 66), (2, 9), (DRAFT_SIZE + 1, 20)], "options", heads=2, kv_heads=1)
    check(step.using(draft_mask=step.options["draft_mask"][:1].mT))


@pytest.mark.slow_except("torch-")
@every_backend
def test_a_draft_mask_larger_than_a_block(setup):
    draft_mask = setup.randn(2, 70, 70) < 0
    check(make_step(setup, [(70, 100), (50, 50)], "options", kv_heads=1, draft_mask=draft_mask))


@pytest.mark.slow_except("torch-", "plain")
@every_backend
@none_and_all
@pytest.mark.parametrize("scale", [0, -0.3])
def test_zero_and_negative_scales(setup, kind, scale):
    check(make_step(setup, [(2, 200), (12, 20)], kind, heads=2, kv_heads=1, scale=scale))


@every_backend
def test_infinite_and_huge_sinks(setup):
    sinks = torch.tensor([-torch.inf, torch.inf, 200, 0.5], device=setup.device)
    check(make_step(setup, [(2, 400), (2, 0), (9, 9)], "options", kv_heads=1, sinks=sinks))


@every_backend
def test_scores_with_a_wide_spread(setup):
    check(make_step(setup, [(1, 700), (9, 100)], kv_heads=1, scale=1.5))


@pytest.mark.slow_except("torch-")
@every_backend
@none_and_all
def test_one_request_in_any_count_of_splits(setup, kind):
    for length in (100, 700, 2100, *(6000, 16_700, 50_000) * (setup.device != "cpu")):
        check(make_step(setup, [(2, length)], kind, heads=3, kv_heads=1))


@pytest.mark.slow_except("torch-")
@every_backend
def test_more_requests_than_one_scan(setup):
    is_interpreted = setup.backend != "torch" and setup.device == "cpu"
    requests = [(int(not is_interpreted or at % 9 > 0), at % 3) for at in range(300)]
    requests[5], requests[255], requests[256], requests[299] = (20, 30), (2, 200), (18, 70), (1, 150)
    check(make_step(setup, requests, heads=1, kv_heads=1, padding=2))


@every_backend
@pytest.mark.parametrize("shape", [(0, 1, 2), (2, 0, 2), (2, 1, 0), (2, 1, 2), (0, 2), (3, 2)])
def test_empty_queries_tables_and_caches(setup, shape):
    step, batch = make_step(setup, [(1, 1)] * 2, ragged=len(shape) == 2), shape[0] if len(shape) == 3 else 0
    empty = {"k_cache": step.k_cache[:0], "v_cache": step.v_cache[:0], "table": step.table[:batch, :0]}
    empty |= {"lengths": step.lengths[:batch] * 0, "boundaries": None if len(shape) == 3 else step.boundaries[:1]}
    out, lse = attend(step._replace(q=setup.randn(*shape, setup.dim), **empty))
    assert torch.equal(out, out.new_zeros(*shape, setup.v_dim))
    assert torch.equal(lse, lse.new_full(shape, -torch.inf).mT)


@pytest.mark.slow_except("torch-", "keys-plain")
@every_backend
@none_and_all
@pytest.mark.parametrize("where", ["q", "keys", "values"])
def test_a_visible_nan_stays_nan_and_in_its_request_and_head(setup, kind, where):
    step = make_step(setup, [(1, 400), (10, 30), (1, 20)], kind)
    if where == "q":
        step.q[:11, :2, 5] = torch.nan
    else:
        getattr(step, where)[:2, 11, 0, 5] = torch.nan
    out, lse = attend(paginated(step))
    is_nan = torch.zeros_like(out, dtype=torch.bool)
    is_nan[:11, :2, 5 if where == "values" else slice(None)] = True
    assert torch.equal(out.isnan(), is_nan) and torch.equal(lse.isnan(), is_nan.all(2).T)


@over(TORCH, TORCH._replace(dtype=torch.float64))
@pytest.mark.parametrize("length", [1, 3, 4097])
def test_a_nan_stays_nan_where_pytorchs_fused_kernel_would_give_zero(setup, length):
    """That is in a run of keys shorter than the CPU's vectors."""
    step = make_step(setup, [(1, length)])
    step.keys[0, -1, 0, 5] = torch.nan
    out, lse = attend(paginated(step))
    assert out[0, :2].isnan().all() and lse[:2].isnan().all() and out[0, 2:].isfinite().all()


@over(TORCH)
@pytest.mark.parametrize("kind", ["plain", "fp8"])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_decode_in_several_pieces_and_strips(monkeypatch, setup, kind, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check(make_step(setup, [(1, 3100), (1, 1025), (1, 131)], kind, heads=16, kv_heads=16, sinks=setup.randn(16)))


@pytest.mark.slow_except("torch-")
@over(
    *(setup._replace(dim=512, v_dim=512) for setup in (TORCH, TRITON, TRITON_BF16)), TRITON._replace(dim=320, v_dim=48)
)
@pytest.mark.parametrize("kind", ["plain", "fp8+options"])
def test_heads_up_to_512(setup, kind):
    check(make_step(setup, [(1, 300), (3, 9), (40, 70)], kind, heads=8, kv_heads=1, padding=2))
