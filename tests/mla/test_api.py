"""The MLA calls' errors, and the calls under PyTorch's tools."""

import pytest
import torch
import triton

import spanwise as sw
from tests.decoding import HOPPER, SCALE, TORCH, TRITON_BF16, assert_attends, decode, narrow, paged, visibility
from tests.helpers import over

TABLE, LENGTHS = torch.tensor([[0, 1], [2, -1]]), torch.tensor([7, 4])
SLOT = torch.zeros(1, 1, 1).int()
ASKEW = torch.frombuffer(bytearray(12 * 656 + 1), dtype=torch.uint8, offset=1).view(3, 4, 1, 656)
GOOD = {"q": torch.zeros(2, 3, 4, 576), "cache": torch.zeros(3, 4, 1, 576), "block_table": TABLE, "lengths": LENGTHS}
V4 = torch.zeros(3, 4, 1, 584, dtype=torch.uint8)
RAGGED = {"q": torch.zeros(6, 4, 576)}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"q": torch.zeros(2, 4, 576)}, ValueError, r"q has shape \[2, 4, 576\], and must be \[batch, tokens"),
        ({"q": GOOD["q"].clone().requires_grad_()}, ValueError, "q requires a gradient"),
        ({"q": torch.zeros(2, 3, 4, 640)}, ValueError, "from 1 to 576"),
        ({"q": GOOD["q"].half()}, TypeError, "cache is torch.float32, and must match q's torch.float16"),
        ({"cache": torch.zeros(3, 4, 2, 576)}, ValueError, "heads 1, dim 576"),
        ({"cache": torch.zeros(3, 0, 1, 576)}, ValueError, "page size of at least 1"),
        (
            {"cache": torch.zeros(3, 4, 1, 584).byte()},
            ValueError,
            "584 bytes a token, and must have q's dim, 576, or 656",
        ),
        ({"kv_scale": 0.5}, ValueError, "kv_scale is for an FP8 cache"),
        ({"kv_scale": 0.5, "cache": torch.zeros(3, 4, 1, 656).byte()}, ValueError, "holds its own scales"),
        ({"kv_scale": 0, "cache": GOOD["cache"].byte()}, ValueError, "kv_scale is 0, and must be positive"),
        ({"kv_scale": torch.ones(2), "cache": GOOD["cache"].byte()}, ValueError, r"kv_scale has shape \[2\]"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 6])}, ValueError, r"with cu_seqlens_q \[tokens, heads, dim\]"),
        (RAGGED | {"cu_seqlens_q": torch.tensor([0, 3])}, ValueError, "boundaries 3"),
        (RAGGED | {"cu_seqlens_q": torch.tensor([0, 3, 7])}, ValueError, r"cu_seqlens_q\[2\] is 7"),
        ({"out": torch.zeros(2, 3, 4, 576)}, ValueError, r"must be \[2, 3, 4, 512\]"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
        ({"cache": torch.zeros(3, 4, 1, 657).byte()[..., 1:]}, ValueError, "multiple of 4 bytes"),
        ({"cache": GOOD["cache"].to("meta")}, ValueError, "cache is on meta"),
        ({"block_table": TABLE.float()}, TypeError, "block_table is torch.float32"),
        ({"block_table": TABLE[:1]}, ValueError, "batch 2, pages"),
        ({"block_table": TABLE + 1}, ValueError, r"block_table\[1, 0\] is 3, but a page in use"),
        ({"lengths": [7, 4]}, TypeError, "lengths must be a tensor"),
        ({"lengths": torch.tensor([9, 4])}, ValueError, r"lengths\[0\] is 9, but it must be from 0 to 8"),
        ({"lengths": torch.tensor([7, 5])}, ValueError, r"block_table\[1, 1\] is -1"),
        ({"draft_mask": torch.ones(2, 3, 2).bool()}, ValueError, "queries 3, keys 3"),
        ({"sinks": torch.zeros(3)}, ValueError, "one logit for each head"),
        ({"block_table": torch.zeros(2, 2**22 + 1).int()}, ValueError, "block_table lists 16,777,220 tokens"),
        ({"interleave": 0}, ValueError, "interleave is 0"),
        ({"group": "world"}, TypeError, "group must be"),
        ({"v_dim": 576}, ValueError, "v_dim is 576"),
        ({"scale": None}, TypeError, "scale must be"),
        ({"backend": "hopper"}, ValueError, "backend='hopper' cannot serve"),
    ],
)
def test_bad_decode_arguments_are_named(change, error, cause):
    with pytest.raises(error, match=cause):
        sw.mla_decode(**GOOD | {"scale": 1.0} | change)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda c: sw.mla_sparse(GOOD["q"], c, torch.zeros(2, 1, 5).int(), scale=1), ValueError, "tokens 3, topk"),
        (lambda c: sw.mla_sparse(GOOD["q"], c, SLOT.expand(2, 3, 2**24 + 1), scale=1), ValueError, "indices lists"),
        (lambda c: sw.mla_append(c, torch.ones(2, 1, 576), TABLE, LENGTHS), ValueError, "positions has shape"),
        (lambda c: sw.mla_append(c, torch.ones(2, 1, 576), TABLE, torch.tensor([[8], [0]])), ValueError, "below 8"),
        (lambda c: sw.mla_append(c, torch.ones(2, 1, 576), TABLE, LENGTHS[:, None]), ValueError, r"\[1, 1\] is -1"),
        (lambda c: sw.mla_append(c, torch.ones(2, 1, 512), TABLE, TABLE[:, :1]), ValueError, "dim 512"),
        (lambda c: sw.mla_append(ASKEW, torch.ones(2, 1, 576), TABLE, TABLE[:, :1]), ValueError, "multiple of 4"),
        (lambda c: sw.quantize_mla_cache(c[..., :512]), ValueError, r"\[..., 576\]"),
        (lambda c: sw.quantize_mla_cache(c, token_bytes=584), ValueError, r"\[..., 512\] for 584 token_bytes"),
        (lambda c: sw.quantize_mla_cache(c, token_bytes=288), ValueError, "token_bytes is 288"),
        (lambda c: sw.quantize_mla_cache(c, token_bytes="v4"), TypeError, "token_bytes"),
        (lambda c: sw.quantize_mla_cache(c[0, ..., :512], token_bytes=584), ValueError, "page_size, 1, 512"),
        (lambda c: sw.dequantize_mla_cache(V4[0]), ValueError, "page_size, 1, 584"),
        (lambda c: sw.dequantize_mla_cache(V4[:, ::2]), ValueError, "each page must be in one piece"),
        (lambda c: sw.mla_append(V4[:, ::2], c[:1, :1, :, :512], SLOT[0], SLOT[0]), ValueError, "each page must"),
        (lambda c: sw.dequantize_mla_cache(c), TypeError, "raw is torch.float32"),
    ],
)
def test_other_bad_arguments_are_named_and_nothing_is_written(call, error, cause):
    cache = torch.zeros(3, 4, 1, 576)
    with pytest.raises(error, match=cause):
        call(cache)
    assert not cache.any()


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"cache": V4[..., :288]}, ValueError, "288 bytes a token.*584 or 528 at dim 512"),
        ({"cache": torch.zeros(3, 4, 1, 656).byte()}, ValueError, "656 at dim 576.*q has dim 512"),
        ({"kv_scale": 2.0}, ValueError, "584 bytes a token holds its own scales"),
        ({"topk_length": LENGTHS}, ValueError, "topk_length has shape"),
        ({"topk_length": torch.ones(1)}, TypeError, "topk_length is torch.float32"),
        ({"topk_length": 5}, TypeError, "topk_length must be a tensor"),
        ({"extra_cache": V4}, ValueError, "extra_cache and extra_indices must be given together"),
        ({"extra_indices": SLOT}, ValueError, "must be given together"),
        ({"extra_topk_length": LENGTHS[:1]}, ValueError, "extra_topk_length needs extra_cache"),
        ({"extra_cache": V4[..., :528], "extra_indices": SLOT}, ValueError, "must have the form of cache"),
        ({"extra_cache": V4[:, ::2], "extra_indices": SLOT}, ValueError, "extra_cache has strides"),
        ({"extra_cache": V4.to("meta"), "extra_indices": SLOT}, ValueError, "extra_cache is on meta"),
        ({"extra_cache": V4, "extra_indices": SLOT[0]}, ValueError, "extra_indices has shape"),
        ({"extra_cache": V4, "extra_indices": SLOT.expand(1, 1, 2**24 + 1)}, ValueError, "extra_indices lists"),
    ],
)
def test_bad_sparse_arguments_are_named(change, error, cause):
    with pytest.raises(error, match=cause):
        sw.mla_sparse(**{"q": torch.zeros(1, 1, 2, 512), "cache": V4, "indices": SLOT, "scale": 1.0} | change)


def test_528_bytes_at_dim_528_are_a_plain_cache():
    cache = torch.full((1, 1, 1, 528), 2.0).to(torch.float8_e4m3fn)
    assert (sw.mla_sparse(torch.zeros(1, 1, 1, 528), cache, SLOT, scale=1, kv_scale=3.0)[0] == 6).all()


def test_a_weight_that_needs_a_gradient_is_fine_without_grad_mode():
    with torch.no_grad():
        out, _ = sw.mla_decode(**GOOD, scale=1, sinks=torch.zeros(4, requires_grad=True))
    assert out.shape == (2, 3, 4, 512)


@over(TORCH, TRITON_BF16, HOPPER)
def test_opcheck(setup):
    (cache, table, lengths, _), q = paged(setup, [20, 5], fp8=True), setup.randn(2, 2, 3, 576)
    ops, options = torch.ops.spanwise, (None, SCALE, False, 512, q.dtype, setup.backend)
    cache, positions = cache.zero_(), torch.tensor([[0, 1]] * 2, device=setup.device)
    torch.library.opcheck(ops.mla_decode, (q, cache, table, lengths, None, True, [0, 1, 1], *options))
    plain, scale = cache[..., :576], torch.tensor([0.5], device=setup.device)
    ragged = (q[0], plain, table, lengths, None, True, [0, 1, 1], *options, lengths.new_tensor([0, 1, 1]), scale)
    torch.library.opcheck(ops.mla_decode, ragged)
    torch.library.opcheck(ops.mla_sparse, (q, cache, positions[..., None], *options))
    torch.library.opcheck(ops.mla_append, (cache, q[:, :, :1], table, positions, [0, 1, 1], setup.backend))
    torch.library.opcheck(ops.mla_quantize, (q.transpose(0, 2),))
    torch.library.opcheck(ops.mla_dequantize, (cache.transpose(0, 1), torch.float32))


@over(TORCH, HOPPER)
@pytest.mark.parametrize("size", [584, 528])
def test_opcheck_and_a_whole_compiled_step_with_an_extra_cache(setup, size):
    ops, kv, q = torch.ops.spanwise, setup.randn(3, 4, 1, 512), setup.randn(2, 1, 3, 512)
    table = torch.tensor([[1], [2]], device=setup.device).int()
    indices = torch.randint(12, (2, 1, 9), device=setup.device).int()

    def sparse_step(kv):
        cache, extra = (sw.quantize_mla_cache(x, token_bytes=size) for x in (kv, -kv))
        sw.mla_append(cache, q[:, :, :1], table, table, backend=setup.backend)
        keys = {"extra_cache": extra, "extra_indices": indices, "extra_topk_length": table[:, 0]}
        return *sw.mla_sparse(q, cache, indices, scale=SCALE, backend=setup.backend, **keys), sw.dequantize_mla_cache(
            cache
        )

    torch.compiler.reset()
    got = torch.compile(sparse_step, fullgraph=True, backend="aot_eager")(kv)
    torch.testing.assert_close(got, sparse_step(kv), atol=0, rtol=0)
    cache, options = sw.quantize_mla_cache(kv, token_bytes=size), (None, SCALE, False, 512, q.dtype, setup.backend)
    torch.library.opcheck(ops.mla_sparse, (q, cache, indices, *options, None, 1.0, table[:, 0], cache, indices))
    torch.library.opcheck(ops.mla_quantize, (kv, size))
    torch.library.opcheck(ops.mla_dequantize, (cache, torch.float32))


def step(setup, q, kv, cache, table, lengths):
    sw.mla_append(cache, kv, table, lengths[:, None] - 1, backend=setup.backend)
    return sw.mla_decode(q, cache, table, lengths, scale=SCALE, v_dim=setup.v_dim, backend=setup.backend)


@over(TORCH, TRITON_BF16, HOPPER)
@pytest.mark.parametrize("fp8", [False, True])
def test_a_step_compiles_whole_and_new_batches_compile_nothing(setup, fp8):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for turn, lengths in enumerate(([20, 5], [70, 1, 9], [33, 140, 2, 8, 60])):
        (cache, *rest, _), q = paged(setup, lengths, fp8=fp8), setup.randn(len(lengths), 1, 4, 576)
        kv, other = setup.randn(len(lengths), 1, 576), cache.clone()
        with torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            got = compiled(setup, q, kv, cache, *rest)
        torch.testing.assert_close(
            (got, cache), (step(setup, q, kv, other, *rest), other), atol=0, rtol=0, equal_nan=True
        )


@over(TORCH._replace(dtype=torch.bfloat16), TRITON_BF16)
@pytest.mark.parametrize("fp8", [False, True])
def test_autocast_casts_the_inputs_and_not_the_cache(setup, fp8):
    pages, q, kv = paged(setup, [40], fp8=fp8), setup.randn(1, 1, 4, 576), setup.randn(1, 1, 576)
    with torch.autocast(setup.device, torch.bfloat16):
        got = step(setup, q.float(), kv.float(), *pages[:3])
    torch.testing.assert_close(got, step(setup, q, kv, *pages[:3]), atol=0, rtol=0)


@over(TRITON_BF16, HOPPER)
def test_a_captured_graph_follows_the_lengths(setup):
    pages, q = paged(setup, [3000] * 4), setup.randn(4, 2, 16, 576)
    decode(setup, q, pages)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = decode(setup, q, pages)
    for lengths in ([3000, 0, 1, 70], [5, 5, 5, 5], [0, 0, 0, 2999]):
        pages.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert_attends(captured, q, pages.keys, visibility(pages.lengths, 2, 3000))


@over(narrow(TRITON_BF16), HOPPER)
def test_new_lengths_batches_and_page_sizes_compile_nothing_and_never_wait(setup, monkeypatch):
    """`hopper` has a kernel for pages that TMA can copy, and one for the rest."""
    sizes = (16, 48, 32, 80) if setup.backend == "hopper" else (16, 1, 64, 5)
    cases = [
        (
            setup.randn(len(lengths), 1, 16, setup.dim),
            setup.randn(len(lengths), 1, setup.dim),
            *paged(setup, lengths, size)[:3],
        )
        for lengths, size in zip(([40, 9], [1], [900] * 16, [7, 1, 300]), sizes, strict=True)
    ]
    step(setup, *cases[0])
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for case in cases:
            step(setup, *case)
        q, kv, cache, table, lengths = cases[-1]
        step(setup, q[1:], kv[1:], cache, table[1:], lengths[1:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
