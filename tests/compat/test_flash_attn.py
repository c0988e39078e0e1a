"""FlashAttention 2's and 3's calls without a cache, and the signatures of all."""

import inspect

import pytest
import torch

import spanwise as sw
from spanwise.compat import flash_attn as fa2
from spanwise.compat import flash_attn_3 as fa3
from tests.compat.flash_problems import (
    CHUNKED,
    DIM,
    E4M3,
    HEADS,
    KV_HEADS,
    RULES,
    assert_attends,
    attend_densely,
    boundaries,
    from_version_2,
    ints,
    visibility,
    with_bias,
)
from tests.helpers import DEVICES, alibi_bias, alibi_slopes, assert_accurate, differentiate

Q_COUNTS, K_COUNTS = (9, 0, 12, 3, 5), (20, 4, 7, 0, 5)
VERSIONS_AND_RULES = [pytest.param(fa2, rule, id=f"2-{name}") for name, rule in RULES.items()]
VERSIONS_AND_RULES += [pytest.param(fa3, rule, id=f"3-{name}") for name, rule in (RULES | CHUNKED).items()]

TAIL_2 = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
DESCALES = "q_descale=None k_descale=None v_descale=None"
LOCAL = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL_3 = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {LOCAL} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHED = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {TAIL_2}",
    fa2.flash_attn_qkvpacked_func: f"qkv {TAIL_2}",
    fa2.flash_attn_kvpacked_func: f"q kv {TAIL_2}",
    fa2.flash_attn_varlen_func: f"q k v {RAGGED} {TAIL_2} block_table=None",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL_2}",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {RAGGED} {TAIL_2}",
    fa2.flash_attn_with_kvcache: (
        f"q k_cache v_cache k=None v=None {CACHED} block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    ),
    fa3.flash_attn_func: f"q k v {TAIL_3}",
    fa3.flash_attn_qkvpacked_func: (
        f"qkv softmax_scale=None causal=False {DESCALES} {LOCAL} deterministic=False num_heads_q=None sm_margin=0 "
        "return_attn_probs=False"
    ),
    fa3.flash_attn_varlen_func: f"q k v {RAGGED} seqused_q=None seqused_k=None {TAIL_3}",
    fa3.flash_attn_with_kvcache: (
        f"q k_cache v_cache k=None v=None qv=None {CACHED} page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {LOCAL} "
        "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False"
    ),
    fa3.flash_attn_combine: "out_partial lse_partial out=None out_dtype=None",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda f: f"{f.__module__[16:]}.{f.__name__}")
def test_the_order_and_the_defaults_are_the_originals(function):
    parameters = inspect.signature(function).parameters.values()
    assert [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters] == SIGNATURES[function].split()


def inputs(batch, q_len, k_len, dtype=torch.float32, device="cpu", v_dim=DIM):
    shapes = {"q": (q_len, HEADS, DIM), "k": (k_len, KV_HEADS, DIM), "v": (k_len, KV_HEADS, v_dim)}
    return {name: torch.randn(batch, *shape, device=device).to(dtype) for name, shape in shapes.items()}


def normalized(version, results):
    if version is fa3:
        out, lse = results
        return out, lse
    out, lse, dropout_mask = results
    assert dropout_mask.shape == (0,)
    return out, from_version_2(lse)


def check(call, tensors, visible, rule):
    dout = torch.randn(*tensors["q"].shape[:-1], tensors["v"].shape[-1]).to(tensors["q"])
    got = differentiate(call, tensors, dout)
    assert_accurate(got, lambda q, k, v: attend_densely(q, k, v, visible, **rule), tensors, dout)


def check_ragged(version, rule, dtype=torch.float32, device="cpu", used=(None, None), wrap=lambda call: call):
    """Both sides end in padding."""
    tensors = inputs(1, sum(Q_COUNTS) + 2, sum(K_COUNTS) + 3, dtype, device)
    cuts = boundaries(Q_COUNTS, device), boundaries(K_COUNTS, device)
    visible = torch.zeros(tensors["q"].shape[1], tensors["k"].shape[1], dtype=torch.bool)
    for row, key, queries, keys in zip(*cuts, used[0] or Q_COUNTS, used[1] or K_COUNTS, strict=False):
        visible[row : row + queries, key : key + keys] = visibility(queries, keys, **rule)
    more = {f"seqused_{side}": ints(counts, device) for side, counts in zip("qk", used, strict=True) if counts}
    function = wrap(version.flash_attn_varlen_func)

    def call(q, k, v):
        out, lse = normalized(
            version, function(q[0], k[0], v[0], *cuts, 12, 20, return_attn_probs=True, **more, **rule)
        )
        return out[None], lse[None]

    check(call, tensors, visible, with_bias(rule, Q_COUNTS, K_COUNTS, (2, 3)))


@pytest.mark.parametrize(("q_len", "k_len"), [(11, 23), (23, 11)])
@pytest.mark.parametrize(("version", "rule"), VERSIONS_AND_RULES)
def test_a_batch_aligns_bottom_right(version, rule, q_len, k_len):
    def call(q, k, v):
        return normalized(version, version.flash_attn_func(q, k, v, return_attn_probs=True, **rule))

    check(call, inputs(2, q_len, k_len, v_dim=24), visibility(q_len, k_len, **rule), rule)


@pytest.mark.parametrize(("version", "rule"), VERSIONS_AND_RULES)
def test_each_ragged_request_aligns_bottom_right(version, rule):
    check_ragged(version, rule)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("version", "rule"), [(fa2, RULES["both"]), (fa3, CHUNKED["causal-chunk"])], ids=["2", "3"])
def test_ragged_requests_in_16_bits(version, rule, device):
    check_ragged(version, rule, torch.bfloat16, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", ["full", "causal-window"])
@pytest.mark.parametrize("shape", [(HEADS,), (len(Q_COUNTS), HEADS)], ids=["by-head", "by-request"])
def test_alibi_counts_inside_each_request(shape, rule, device):
    rule = RULES[rule] | {"alibi_slopes": alibi_slopes(*shape, device=device)}
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    check_ragged(fa2, rule, dtype, device)

    def call(q, k, v):
        return normalized(fa2, fa2.flash_attn_func(q, k, v, return_attn_probs=True, **rule))

    bias = {"bias": alibi_bias(rule["alibi_slopes"], 11, 23)}
    check(call, inputs(len(Q_COUNTS), 11, 23, dtype, device), visibility(11, 23, **rule), rule | bias)


@pytest.mark.slow
def test_ragged_alibi_compiles_whole():
    compile_whole = torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    check_ragged(fa2, {"alibi_slopes": alibi_slopes(len(Q_COUNTS), HEADS)}, wrap=compile_whole)


@pytest.mark.parametrize("rule", ["full", "causal", "both", "window-chunk"])
@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_seqused_keeps_each_requests_first_tokens(sides, rule):
    used = [(6, 0, 12, 1, 0) if "q" in sides else None, (13, 4, 2, 0, 5) if "k" in sides else None]
    check_ragged(fa3, (RULES | CHUNKED)[rule], used=used)


def test_seqused_without_boundaries_takes_a_padded_batch():
    q, k, v = inputs(2, 6, 9, torch.float64).values()
    out, lse = fa3.flash_attn_varlen_func(
        q, k, v, None, None, None, None, ints([6, 4]), ints([7, 9]), causal=True, return_attn_probs=True
    )
    for entry, (queries, keys) in enumerate([(6, 7), (4, 9)]):
        own = q[entry, None, :queries], k[entry, None, :keys], v[entry, None, :keys]
        expected = attend_densely(*own, visibility(queries, keys, causal=True))
        torch.testing.assert_close(out[entry, :queries], expected[0][0])
        torch.testing.assert_close(lse[entry, :, :queries], expected[1][0].float())
    assert not out[1, 4:].any()


CUTS = boundaries((5, 7))
PACKED = {
    "qkv": lambda x, **rule: fa2.flash_attn_qkvpacked_func(x, **rule),
    "kv": lambda x, **rule: fa2.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], **rule),
    "varlen-qkv": lambda x, **rule: fa2.flash_attn_varlen_qkvpacked_func(x[0], CUTS, 7, **rule)[None],
    "varlen-kv": lambda x, **r: fa2.flash_attn_varlen_kvpacked_func(x[0, :, 0], x[0, :, 1:], CUTS, CUTS, 7, 7, **r)[
        None
    ],
    "3-qkv": lambda x, **rule: fa3.flash_attn_qkvpacked_func(x, **rule),
    "3-heads": lambda x, **rule: fa3.flash_attn_qkvpacked_func(x.flatten(2, 3), num_heads_q=HEADS, **rule),
}


@pytest.mark.parametrize("form", PACKED)
def test_packed_forms_and_their_gradients(form):
    rule = RULES["causal-window"] | {"softmax_scale": 0.4}
    visible = torch.block_diag(*(visibility(n, n, **rule) for n in ((5, 7) if "varlen" in form else (12,))))
    tensors = {name: torch.randn(1, 12, HEADS, DIM) for name in "qkv"}
    check(lambda q, k, v: (PACKED[form](torch.stack((q, k, v), 2), **rule), None), tensors, visible, rule)


def test_packed_heads_may_be_grouped():
    q, k, v = inputs(2, 8, 8).values()
    assert torch.allclose(
        fa3.flash_attn_qkvpacked_func(torch.cat((q, k, v), 2), num_heads_q=HEADS), sw.attention(q, k, v)
    )


def test_dropout_follows_torchs_generator():
    q, k, v = inputs(2, 8, 8).values()
    torch.manual_seed(1)
    expected = sw.attention(q, k, v, dropout=0.4)
    torch.manual_seed(1)
    assert torch.equal(fa2.flash_attn_func(q, k, v, 0.4), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_inputs_take_a_descale_for_each_request_and_kv_head(device):
    rule, tensors = RULES["causal-window"], inputs(1, sum(Q_COUNTS), sum(K_COUNTS), E4M3, device)
    descales = list(torch.rand(3, len(Q_COUNTS), KV_HEADS, device=device) + 0.5)
    named = {f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}
    cuts = boundaries(Q_COUNTS, device), boundaries(K_COUNTS, device)
    out, lse = fa3.flash_attn_varlen_func(
        *(x[0] for x in tensors.values()), *cuts, 12, 20, return_attn_probs=True, **named, **rule
    )
    assert out.dtype == torch.bfloat16
    visible = torch.block_diag(*(visibility(*n, **rule) for n in zip(Q_COUNTS, K_COUNTS, strict=True)))
    wide = [x.bfloat16() for x in tensors.values()]
    assert_attends({"out": out[None], "lse": lse[None]}, *wide, visible, rule, descales, Q_COUNTS, K_COUNTS)


def test_tuning_arguments_and_descales_of_16_bit_inputs_change_nothing():
    q, k, v = inputs(2, 8, 8, torch.bfloat16).values()
    ignored = {"num_splits": 4, "pack_gqa": True, "sm_margin": 8, "v_descale": torch.full((2, KV_HEADS), 3.0)}
    assert torch.equal(fa3.flash_attn_func(q, k, v, **ignored), sw.attention(q, k, v))


def test_combine_merges_partials_with_the_heads_last():
    q, k, v = inputs(2, 5, 12).values()
    parts = [fa3.flash_attn_func(q, k[:, n : n + 4], v[:, n : n + 4], return_attn_probs=True) for n in (0, 4, 8, 12)]
    outs, lses = torch.stack([out for out, _ in parts]), torch.stack([lse.mT for _, lse in parts])
    out, lse = fa3.flash_attn_combine(outs, lses)
    visible = visibility(5, 12)
    assert_accurate(
        {"out": out, "lse": lse.mT}, lambda **x: attend_densely(**x, visible=visible), dict(q=q, k=k, v=v), None
    )
    into = torch.empty_like(out, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses, into, torch.float16)[0] is into and torch.equal(into, out.half())


@pytest.mark.parametrize(
    ("version", "rule", "used"),
    [
        pytest.param(fa2, RULES["both"], (None, None), id="2"),
        pytest.param(fa3, CHUNKED["window-chunk"], (None, (13, 4, 2, 0, 5)), id="3"),
    ],
)
@pytest.mark.slow
def test_ragged_calls_compile_whole(version, rule, used):
    check_ragged(version, rule, used=used, wrap=torch.compile(fullgraph=True, dynamic=True, backend="aot_eager"))


X, ROW = torch.zeros(2, 6, 4, 16), torch.zeros(12, 4, 16)
FP8 = X.to(E4M3)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "alibi_slopes has", lambda: fa2.flash_attn_func(X, X, X, alibi_slopes=torch.ones(3))),
        (NotImplementedError, "S_dmask", lambda: fa2.flash_attn_func(X, X, X, 0.1, return_attn_probs=True)),
        (NotImplementedError, "qv", lambda: fa3.flash_attn_func(X, X, X, qv=X)),
        (ValueError, "dropout_p is 1", lambda: fa2.flash_attn_func(X, X, X, 1.0)),
        (ValueError, "softmax_scale is nan", lambda: fa3.flash_attn_func(X, X, X, torch.nan)),
        (ValueError, "softcap is nan", lambda: fa3.flash_attn_func(X, X, X, softcap=torch.nan)),
        (TypeError, "window_size is 3", lambda: fa2.flash_attn_func(X, X, X, window_size=3)),
        (ValueError, "attention_chunk is -1", lambda: fa3.flash_attn_func(X, X, X, attention_chunk=-1)),
        (ValueError, "k has 3 heads", lambda: fa2.flash_attn_func(X, X[:, :, :3], X[:, :, :3])),
        (ValueError, r"qkv has shape \[2, 6, 4, 16\]", lambda: fa2.flash_attn_qkvpacked_func(X)),
        (TypeError, "num_heads_q must be an int", lambda: fa3.flash_attn_qkvpacked_func(X)),
        (ValueError, "num_heads_q is 1", lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=1)),
        (ValueError, r"q has shape .*total_tokens", lambda: fa2.flash_attn_varlen_func(X, X, X, CUTS, CUTS, 7, 7)),
        (TypeError, "cu_seqlens_k must be", lambda: fa2.flash_attn_varlen_func(ROW, ROW, ROW, CUTS, None, 7, 7)),
        (ValueError, "cu_seqlens_k has shape", lambda: fa2.flash_attn_varlen_func(ROW, ROW, ROW, CUTS, CUTS[:2], 7, 7)),
        (
            ValueError,
            r"cu_seqlens_q\[2\] is 12",
            lambda: fa2.flash_attn_varlen_func(ROW[1:], ROW, ROW, CUTS, CUTS, 7, 7),
        ),
        (
            ValueError,
            r"seqused_k\[0\] is 6",
            lambda: fa3.flash_attn_varlen_func(ROW, ROW, ROW, CUTS, CUTS, 7, 7, seqused_k=ints([6, 6])),
        ),
        (TypeError, "k is torch.bfloat16", lambda: fa3.flash_attn_func(FP8, X.bfloat16(), FP8)),
        (ValueError, "k_descale has shape", lambda: fa3.flash_attn_func(FP8, FP8, FP8, k_descale=torch.ones(4))),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
