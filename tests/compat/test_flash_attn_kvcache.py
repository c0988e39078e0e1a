"""FlashAttention 2's and 3's calls on a cache."""

import contextlib
import functools

import pytest
import torch

from spanwise.compat import _flash_cache
from spanwise.compat import flash_attn as fa2
from spanwise.compat import flash_attn_3 as fa3
from tests.compat.flash_problems import CHUNKED, E4M3, RULES, Case, Step, boundaries, from_version_2, ints
from tests.helpers import DEVICES, KERNEL_DEVICE, alibi_slopes

BOTH = {
    "append": Case(),
    "read": Case(new=None, cached=(17, 0, 4)),
    "decode": Case(1, 1, cached=(17, 0, 31), rotary_dim=32),
    "fewer-keys": Case(new=2, rotary_dim=16, interleaved=False),
    "paged": Case(page_size=4, rotary_dim=16),
    "batch-idx": Case(has_batch_idx=True),
    "leftpad": Case(leftpad=(5, 0, 26), has_batch_idx=True, rotary_dim=32, interleaved=False),
    "leftpad-heads-first": Case(leftpad=(5, 0, 20), heads_first=True),
}
EVERYTHING = Case((9, 3, 0), (7, 0, 2), (17, 2, 26), 8, True, (9, 1, 3), 16, False, (3, 20, 0), True, 16)
ONLY_3 = {
    "ragged": Case((9, 0, 4), (9, 0, 4), (17, 3, 0), rotary_dim=32),
    "ragged-queries": Case((9, 1, 4), 2, page_size=1),
    "ragged-keys": Case(3, (3, 0, 2), v_dim=16),
    "everything": EVERYTHING,
    "fp8": Case(page_size=8, dtype=E4M3),
    "fp8-everything": EVERYTHING._replace(dtype=E4M3),
}
CASES = BOTH | ONLY_3


def check_3(step, function=fa3.flash_attn_with_kvcache):
    out, lse, *partials = function(**step.arguments)
    assert [x.numel() for x in partials] == [0, 0]
    step.check(out, lse)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("case", BOTH)
def test_version_2_appends_and_attends(case, rule):
    step = Step(BOTH[case], RULES[rule])
    out, lse = fa2.flash_attn_with_kvcache(**step.in_version_2())
    step.check(out, from_version_2(lse))


@pytest.mark.parametrize("rule", ["full", "causal", "both"])
@pytest.mark.parametrize("case", BOTH)
def test_version_2_has_alibi_slopes_for_each_request(case, rule):
    step = Step(BOTH[case], RULES[rule] | {"alibi_slopes": alibi_slopes(3, 4)})
    out, lse = fa2.flash_attn_with_kvcache(**step.in_version_2())
    step.check(out, from_version_2(lse))


@pytest.mark.parametrize("rule", ["full", "causal", "both", *CHUNKED])
@pytest.mark.parametrize("case", CASES)
def test_version_3_appends_and_attends(case, rule):
    check_3(Step(CASES[case], (RULES | CHUNKED)[rule]))


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", ["causal", "window-chunk"])
@pytest.mark.parametrize("case", ["append", "paged", "leftpad", "everything", "fp8"])
def test_16_bits_without_a_wait(case, rule, device):
    case = CASES[case] if case == "fp8" else CASES[case]._replace(dtype=torch.bfloat16)
    step = Step(case, (RULES | CHUNKED)[rule], device)
    # The first call may build kernels, and the second writes the same tokens again.
    fa3.flash_attn_with_kvcache(**step.arguments)
    with never_waiting(device):
        out, lse, *_ = fa3.flash_attn_with_kvcache(**step.arguments)
    step.check(out, lse)


@pytest.mark.parametrize("backend", ["triton", pytest.param("hopper", marks=[pytest.mark.gpu, pytest.mark.hopper])])
@pytest.mark.parametrize(("case", "rule"), [("decode", "causal"), ("everything", "window-chunk")])
@pytest.mark.slow
def test_the_kernels_take_the_views_and_tables(case, rule, backend, monkeypatch):
    for name in ("paged_append", "paged_attention"):
        monkeypatch.setattr(_flash_cache, name, functools.partial(getattr(_flash_cache, name), backend=backend))
    check_3(Step(CASES[case]._replace(dtype=torch.float16), (RULES | CHUNKED)[rule], KERNEL_DEVICE))


@pytest.mark.parametrize("case", ["decode", "fp8-everything"])
def test_no_value_is_read_from_a_device(case, monkeypatch):
    """A meta tensor has no values, so reading one raises."""

    def attend(q, k_cache, v_cache, *tables, **options):
        return q.new_empty(*q.shape[:-1], v_cache.shape[3]), q.new_empty(q.shape[1], q.shape[0])

    monkeypatch.setattr(_flash_cache, "paged_append", lambda *tensors: None)
    monkeypatch.setattr(_flash_cache, "paged_attention", attend)
    step = Step(CASES[case], CHUNKED["window-chunk"], "meta")
    assert fa3.flash_attn_with_kvcache(**step.arguments)[0].shape[:-1] == step.arguments["q"].shape[:-1]


@pytest.mark.parametrize("case", ["append", "leftpad", "everything"])
def test_the_caches_are_read_in_place(case, monkeypatch):
    step, attend, seen = Step(CASES[case], {}), _flash_cache.paged_attention, []
    monkeypatch.setattr(_flash_cache, "paged_attention", lambda *x, **more: seen.extend(x[1:3]) or attend(*x, **more))
    check_3(step)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in step.caches()]


@pytest.mark.parametrize("rule", ["causal", "both"])
def test_version_2s_ragged_call_reads_pages(rule):
    step = Step(Case((9, 0, 4), None, (17, 3, 2), page_size=4), RULES[rule])
    q, k, v, table, cuts = (step.arguments[x] for x in ("q", "k_cache", "v_cache", "page_table", "cu_seqlens_q"))
    out, lse, _ = fa2.flash_attn_varlen_func(
        q, k, v, cuts, boundaries((17, 3, 2)), 9, 17, block_table=table, return_attn_probs=True, **RULES[rule]
    )
    step.check(out, from_version_2(lse))


@pytest.mark.parametrize(("case", "given"), [(Case(cached=(9, 9, 9)), 9), (Case(new=None, cached=(32, 32, 32)), None)])
def test_cache_seqlens_may_be_an_int_or_the_whole_cache(case, given):
    step = Step(case, RULES["causal"])
    step.arguments["cache_seqlens"] = given
    check_3(step)


@pytest.mark.parametrize("rule", [{"window_size": (3, 0)}, {"attention_chunk": 8}])
def test_pages_that_no_query_sees_may_be_stale(rule):
    step = Step(Case(cached=(17, 16, 26), page_size=4), rule)
    step.arguments["page_table"][:, :3] = -1
    check_3(step)


def test_the_output_comes_alone_by_default():
    arguments = Step(Case(), {}).arguments
    expected = fa3.flash_attn_with_kvcache(**arguments, scheduler_metadata=fa3.get_scheduler_metadata(3, 6, 32))[0]
    del arguments["return_softmax_lse"]
    assert all(torch.equal(version.flash_attn_with_kvcache(**arguments), expected) for version in (fa2, fa3))


def test_autocast_casts_to_the_caches_dtype():
    step = Step(Case(dtype=torch.float16), RULES["causal"])
    step.arguments |= {name: step.arguments[name].float() for name in "qkv"}
    with torch.autocast("cpu", torch.bfloat16):
        out, lse, *_ = fa3.flash_attn_with_kvcache(**step.arguments)
    step.check(out, lse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "rule", "backend"),
    [
        ("decode", "causal", "aot_eager"),
        ("fp8-everything", "window-chunk", "aot_eager"),
        ("leftpad-heads-first", "both", "inductor"),
    ],
)
def test_it_compiles_whole(case, rule, backend):
    compiled = torch.compile(
        fa3.flash_attn_with_kvcache, fullgraph=True, dynamic=backend != "inductor", backend=backend
    )
    check_3(Step(CASES[case], (RULES | CHUNKED)[rule]), compiled)


@pytest.mark.slow
def test_unchecked_values_write_into_no_other_request():
    """Compiled code reads no value, as on a device."""
    step = Step(Case(cached=(3, 3, 3)), {})
    step.arguments |= {"cache_seqlens": ints([32, -6, 3]), "cache_batch_idx": ints([0, 1, 3])}
    torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="eager")(**step.arguments)
    step.assert_untouched()


def heads_last(given):
    return given["v_cache"].contiguous()


@pytest.mark.parametrize(
    ("error", "message", "name", "value"),
    [
        (NotImplementedError, "qv", "qv", lambda given: given["q"]),
        (NotImplementedError, "attention_chunk needs k_cache and v_cache in one layout", "v_cache", heads_last),
        (ValueError, r"cache_seqlens\[0\] is 26", "cache_seqlens", ints([26, 2, 26])),
        (ValueError, "cache_seqlens is 33", "cache_seqlens", 33),
        (ValueError, "give k, v and cache_seqlens", "cache_seqlens", None),
        (ValueError, "give k, v and cache_seqlens", "v", None),
        (TypeError, "cache_seqlens is torch.float32", "cache_seqlens", torch.zeros(3)),
        (ValueError, r"cache_batch_idx\[1\] is 5", "cache_batch_idx", ints([0, 5, 1])),
        (ValueError, r"cache_leftpad\[1\] is 3", "cache_leftpad", ints([0, 3, 0])),
        (ValueError, r"page_table\[\d, \d\] is 99", "page_table", torch.full((5, 4), 99)),
        (ValueError, r"cu_seqlens_q\[2\] is 4", "cu_seqlens_q", ints([0, 9, 4, 12])),
        (ValueError, "cu_seqlens_k_new has shape", "cu_seqlens_k_new", ints([0, 9])),
        (ValueError, "max_seqlen_q is 8", "max_seqlen_q", 8),
        (ValueError, r"rotary_seqlens\[0\] is 30", "rotary_seqlens", ints([30, 0, 0])),
        (TypeError, "rotary_sin must be a tensor", "rotary_sin", None),
        (ValueError, "rotary_sin has shape", "rotary_sin", torch.zeros(32, 4)),
        (ValueError, "k_cache has 2 heads", "q", lambda given: given["q"][:, :3]),
        (ValueError, "q requires a gradient", "q", lambda given: given["q"].requires_grad_()),
        (TypeError, "k_cache is torch.float32", "q", lambda given: given["q"].half()),
        (ValueError, "v has shape", "v", lambda given: given["k"]),
        (TypeError, "k is torch.float16", "k", lambda given: given["k"].half()),
        (ValueError, "softmax_scale is inf", "softmax_scale", torch.inf),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(error, message, name, value):
    step = Step(EVERYTHING, CHUNKED["window-chunk"])
    step.arguments[name] = value(step.arguments) if callable(value) else value
    with pytest.raises(error, match=message):
        fa3.flash_attn_with_kvcache(**step.arguments)
    step.assert_untouched()


def test_what_a_cache_cannot_do_raises():
    step = Step(Case(page_size=4, rotary_dim=16), {})
    given = step.in_version_2()
    with pytest.raises(ValueError, match="alibi_slopes has shape"):
        fa2.flash_attn_with_kvcache(**given, alibi_slopes=torch.ones(3))
    with pytest.raises(ValueError, match="rotary_cos and rotary_sin need k and v"):
        fa2.flash_attn_with_kvcache(**given | {"k": None, "v": None})
    paged = (given["q"].flatten(0, 1), given["k_cache"], given["v_cache"], boundaries((6, 6, 6)))
    with pytest.raises(NotImplementedError, match="dropout_p"):
        fa2.flash_attn_varlen_func(*paged, boundaries((6, 0, 6)), 6, 6, 0.1, block_table=given["block_table"])
    with pytest.raises(ValueError, match=r"cu_seqlens_k.diff\(\)\[1\] is 33"):
        fa2.flash_attn_varlen_func(*paged, boundaries((6, 33, 6)), 6, 33, block_table=given["block_table"])
    step.assert_untouched()
