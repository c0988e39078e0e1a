"""PyTorch's own calls, once Spanwise is activated as its flash kernel."""

import pytest
import torch
from torch.nn import attention as choices
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import spanwise as sw
from spanwise.compat import _aten_flash
from tests.compat.flash_problems import DIM, HEADS, KV_HEADS, attend_densely, boundaries, ints, visibility
from tests.helpers import assert_accurate, differentiate, with_gradients
from tests.platform.toolchains import run_python

pytestmark = [
    pytest.mark.skipif(not hasattr(choices, "restore_flash_attention_impl"), reason="this torch cannot undo it"),
    pytest.mark.filterwarnings("ignore:Warning only once for all operators"),
]
aten = torch.ops.aten
Q_COUNTS, K_COUNTS = (9, 0, 12, 3, 5), (20, 4, 7, 0, 5)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
needs_newer_varlen = pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="an older varlen_attn")


@pytest.fixture
def served(monkeypatch):
    """The passes that Spanwise has run, so that PyTorch's own kernels cannot pass for it."""
    passes = []

    def noting(name, function):
        return lambda *arguments, **keywords: passes.append(name) or function(*arguments, **keywords)

    for name in ("attend", "attend_to_cache", "differentiate"):
        monkeypatch.setattr(_aten_flash, name, noting(name, getattr(_aten_flash, name)))
    choices.activate_flash_attention_impl("SPANWISE")
    yield passes
    choices.restore_flash_attention_impl()


def draw(device, q_shape, k_shape, kv_heads=KV_HEADS):
    """(q, k and v by name, dout)."""
    shapes = (*q_shape, HEADS, DIM), (*k_shape, kv_heads, DIM)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v, dout = (torch.randn(shapes[side], device=device, dtype=dtype) for side in (0, 1, 1, 0))
    return {"q": q, "k": k, "v": v}, dout


def ragged_visibility(**rule):
    return torch.block_diag(*(visibility(*counts, **rule) for counts in zip(Q_COUNTS, K_COUNTS, strict=True)))


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def test_importing_spanwise_offers_it_and_changes_nothing():
    code = """
import spanwise, torch
choices = torch.nn.attention
print("SPANWISE" in choices.list_flash_attention_impls(), choices.current_flash_attention_impl())
print(torch.backends.cuda.cudnn_sdp_enabled())
"""
    result = run_python("-c", code)
    assert result.stdout.split() == ["True", "None", "True"], result.stderr


def test_restoring_gives_pytorch_its_kernels_and_cudnn_back():
    x, cuts = torch.randn(3, 1, 8), ints([0, 3])
    choices.activate_flash_attention_impl("SPANWISE")
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    varlen.varlen_attn(x, x, x, cuts, cuts, 3, 3)
    choices.restore_flash_attention_impl()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        varlen.varlen_attn(x, x, x, cuts, cuts, 3, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("queries", "causal"), [(70, False), (200, True), (70, True)])
def test_unmodified_sdpa(served, queries, causal, is_compiled):
    tensors, dout = draw("cuda", (2, queries), (2, 200), HEADS)
    rule = {"attn_mask": causal_lower_right(70, 200)} if causal and queries == 70 else {"is_causal": causal}

    def call(q, k, v):
        q, k, v = (x.contiguous() for x in heads_first(q, k, v))
        return scaled_dot_product_attention(q, k, v, **rule).transpose(1, 2), None

    got = differentiate(torch.compile(call) if is_compiled else call, tensors, dout)
    assert served == ["attend", "differentiate"]
    assert_accurate(got, lambda **x: attend_densely(*x.values(), visibility(queries, 200, causal)), tensors, dout)


@on_each_device
@pytest.mark.parametrize("scale", [None, 0.3, -0.3, 0.0])
@pytest.mark.parametrize("causal", [False, True])
def test_the_operator_behind_sdpa(served, device, causal, scale):
    tensors, dout = draw(device, (2, 19), (2, 15))

    def call(**x):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*heads_first(*x.values()), 0.0, causal, scale=scale)
        return out.transpose(1, 2), lse

    got = differentiate(call, tensors, dout)
    assert served == ["attend", "differentiate"]
    assert_accurate(got, lambda **x: attend_densely(*x.values(), visibility(19, 15, causal), scale), tensors, dout)


@on_each_device
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["BHSD", "BSHD", "SBHD"])
@pytest.mark.parametrize("parts", [1, 3], ids=["alone", "of a fused projection"])
def test_results_are_laid_out_as_compiled_code_expects(served, device, order, parts):
    def run(device):
        x = torch.empty_permuted((2, 3, 5, parts * 8), order, device=device, dtype=torch.float16).normal_()[..., :8]
        out, lse, *sizes, state, unused, _ = aten._scaled_dot_product_flash_attention(x, x, x)
        grads = aten._scaled_dot_product_flash_attention_backward(
            x, x, x, x, out, lse, *sizes, 0.0, False, state, unused
        )
        return [(y.shape, y.stride(), y.dtype) for y in (out, lse, state, unused, *grads)]

    assert run(device) == run("meta") and served == ["attend", "differentiate"]


@on_each_device
def test_dropout_is_the_same_in_both_passes_and_new_in_each_call(served, device):
    tensors, dout = draw(device, (2, 19), (2, 15))
    states = []

    def call(**x):
        out, lse, state, *_ = aten._flash_attention_forward(*x.values(), None, None, 19, 15, 0.4, False, False)
        states.append(state.view(torch.int64)[0])
        return out, lse

    got, _ = (differentiate(call, tensors, dout) for _ in range(2))
    own = differentiate(lambda **x: sw.attention(**x, dropout=0.4, seed=states[0], return_lse=True), tensors, dout)
    assert states[0] != states[1]
    torch.testing.assert_close(got, own, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (4, 1)])
def test_varlen_attn(served, device, window):
    tensors, dout = draw(device, (1, sum(Q_COUNTS)), (1, sum(K_COUNTS)), HEADS)
    sizes = (boundaries(Q_COUNTS, device), boundaries(K_COUNTS, device), 12, 20)

    def call(q, k, v):
        out, lse = varlen.varlen_attn(q[0], k[0], v[0], *sizes, return_aux=varlen.AuxRequest(True), window_size=window)
        return out[None], lse[None]

    got = differentiate(call, tensors, dout)
    assert served == ["attend", "differentiate"]
    assert_accurate(got, lambda **x: attend_densely(*x.values(), ragged_visibility(window_size=window)), tensors, dout)


@needs_newer_varlen
@on_each_device
@pytest.mark.parametrize("is_paged", [False, True])
def test_varlen_attn_on_a_cache_into_a_given_output(served, device, is_paged):
    cache, out = draw(device, (sum(Q_COUNTS),), (5, 20))
    q, keywords = cache.pop("q"), {"seqused_k": ints(K_COUNTS, device), "window_size": (-1, 0), "enable_gqa": True}
    if is_paged:
        keywords["block_table"] = ints(range(24, -1, -1), device).view(5, 5)
    k, v = (x.view(25, 4, KV_HEADS, DIM).flip(0) if is_paged else x.flatten(0, 1) for x in cache.values())
    cuts = boundaries(Q_COUNTS, device), None if is_paged else boundaries([20] * 5, device)
    varlen.varlen_attn_out(out, q, k, v, *cuts, 12, 20, **keywords)
    assert served == ["attend_to_cache" if is_paged else "attend"]
    used = {name: torch.cat([row[:n] for row, n in zip(x, K_COUNTS, strict=True)])[None] for name, x in cache.items()}
    visible = ragged_visibility(causal=True)
    assert_accurate({"out": out[None]}, lambda **x: attend_densely(*x.values(), visible), {"q": q[None]} | used, None)


@pytest.mark.parametrize("mode", ["compiled", "autocast"])
def test_another_mode_gives_the_same_result(served, mode):
    cuts, tensors = ints([0, 4, 9]), [torch.randn(9, 2, 8, requires_grad=True) for _ in "qkv"]

    def call(q, k, v):
        return varlen.varlen_attn(q, k, v, cuts, cuts, 5, 5)

    other = torch.compile(call, backend="aot_eager", fullgraph=True) if mode == "compiled" else call
    with torch.autocast("cpu", enabled=mode == "autocast"):
        got = with_gradients(other, tensors)
    torch.testing.assert_close(got, with_gradients(call, tensors), rtol=0, atol=0)


def test_what_it_cannot_serve_raises(served):
    x = torch.randn(1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        aten._flash_attention_forward(x, x, x, None, None, 4, 4, 0.0, False, False, alibi_slopes=torch.ones(2))
    with pytest.raises(NotImplementedError, match="no dropout with return_debug_mask"):
        aten._flash_attention_forward(x, x, x, None, None, 4, 4, 0.1, False, True)
    with pytest.raises(ValueError, match="value has head dim 4"):
        aten._flash_attention_forward(x, x, x[..., :4], None, None, 4, 4, 0.0, False, False)
