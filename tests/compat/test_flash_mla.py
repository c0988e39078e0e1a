from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.compat.flash_mla import FlashMLASchedMeta, flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from tests.decoding import for_form, gathered, paged, reference, visibility
from tests.helpers import Setup, over

SCALE = 576**-0.5
# These calls take no back end, and get the device's default: `hopper` on sm_90, and `triton` on other GPUs.
on_each_device = over(Setup("torch", torch.bfloat16, 576, 512), Setup("default", torch.bfloat16, 576, 512, "cuda"))


def assert_passes(got, expected):
    """By FlashMLA's own rule: each element is within the absolute tolerance or the relative one."""
    (out, lse), (true_out, true_lse) = got, expected
    error, is_empty = (out - true_out).abs(), true_lse == -torch.inf
    assert out.shape == true_out.shape and ((error <= 8e-4) | (error <= 2.01 / 128 * true_out.abs())).all()
    torch.testing.assert_close(lse, true_lse.float().masked_fill(is_empty, torch.inf), atol=1e-5, rtol=1e-5)


def small(setup, *shape):
    return setup.randn(*shape) / 10


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "kv_heads"),
    [(1, 1, 1, 1), (2, 2, 3, 3), (6, 4, 9, 1), (6, 1, 63, 3), (2, 2, 64, 8), (1, 4, 126, 2), (128, 1, 128, 1)],
)
def test_the_dense_grid(setup, causal, batch, tokens, heads, kv_heads):
    lengths = [140, 0, *torch.randint(300, (batch,)).tolist()][:batch]
    keys = small(setup, batch, max(lengths), kv_heads * 576)
    pages, q = (
        paged(setup._replace(dim=kv_heads * 576), lengths, 64, keys=keys),
        small(setup, batch, tokens, heads, 576),
    )
    cache, metadata = pages.cache.view(-1, 64, kv_heads, 576), get_mla_metadata(pages.lengths, tokens * heads, kv_heads)
    got = flash_mla_with_kvcache(q, cache, pages.table, pages.lengths, 512, *metadata, causal=causal)
    visible = visibility(pages.lengths, tokens, max(lengths), causal)
    groups = zip(q.double().chunk(kv_heads, 2), pages.keys.double().chunk(kv_heads, 2), strict=True)
    outs, lses = zip(*(reference(*group, visible, SCALE, 512) for group in groups), strict=True)
    assert_passes(got, (torch.cat(outs, 2), torch.cat(lses, 1)))


@on_each_device
@pytest.mark.parametrize("forms", [(656,), (656, 656), (584,), (584, 584), (528, 528), (584, 528)], ids=str)
def test_sparse_decode_with_counts_sinks_and_an_extra_cache(setup, forms):
    dim, has_extra = for_form(setup, forms[0]).dim, len(forms) == 2
    caches = [
        sw.quantize_mla_cache(small(setup, 4, size, 1, dim), token_bytes=form)
        for size, form in zip((64, 2), forms, strict=False)
    ]
    indices = [torch.randint(-1, size, (3, 1, 40), device=setup.device).int() for size in (256, 8)]
    counts = torch.tensor([[40, 0, 17], [3, 0, 0]], device=setup.device).int()
    q, sinks = small(setup, 3, 1, 4, dim), torch.tensor([torch.inf, -torch.inf, 3, 0], device=setup.device)
    options = {"is_fp8_kvcache": True, "indices": indices[0], "attn_sink": sinks, "topk_length": counts[0]}
    if has_extra:
        options |= {"extra_k_cache": caches[1], "extra_indices_in_kvcache": indices[1], "extra_topk_length": counts[1]}
    got = flash_mla_with_kvcache(
        q, caches[0].view(torch.float8_e4m3fn), None, None, 512, *get_mla_metadata(), **options
    )
    keys, visible = zip(*map(gathered, caches, indices, counts), strict=True)
    assert_passes(got, reference(q.double(), torch.cat(keys, 1).double(), torch.cat(visible, 2), dim**-0.5, 512, sinks))


@on_each_device
def test_sparse_prefill(setup):
    q, kv = small(setup, 9, 4, 576), small(setup, 50, 1, 576)
    indices, sinks = torch.randint(-5, 60, (9, 1, 32), device=setup.device).int(), setup.randn(4).float()
    counts = torch.arange(9, device=setup.device).int() * 4
    out, top, lse = flash_mla_sparse_fwd(q, kv, indices, 0.5, attn_sink=sinks, topk_length=counts)
    keys, visible = gathered(kv[:, None].double(), indices)
    visible &= torch.arange(32, device=setup.device) < counts[:, None, None]
    assert_passes((out[:, None], lse[..., None]), reference(q[:, None].double(), keys, visible, 0.5, 512, sinks))
    torch.testing.assert_close(top, (0.5 * q.double() @ keys.mT).masked_fill(~visible, -torch.inf).amax(2).float())


SLOT = torch.zeros(1, 1, 1).int()
EXTRA = {"indices": SLOT, "extra_k_cache": torch.zeros(1, 1, 1, 576), "extra_indices_in_kvcache": SLOT}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"is_fp8_kvcache": True}, TypeError, "quantize_mla_cache"),
        ({"indices": torch.zeros(1, 1, 2).int(), "causal": True}, ValueError, "causal must be False"),
        ({"topk_length": torch.zeros(1).int()}, ValueError, "no topk_length"),
        ({"extra_k_cache": torch.zeros(1, 1, 1, 576)}, ValueError, "given together"),
        ({"attn_sink": torch.zeros(1, requires_grad=True)}, ValueError, "attn_sink requires a gradient"),
        (EXTRA | {"extra_topk_length": torch.zeros(2).int()}, ValueError, "extra_topk_length has shape"),
        (EXTRA | {"extra_k_cache": torch.zeros(1, 1, 2, 576)}, ValueError, "extra_k_cache has shape"),
    ],
)
def test_what_cannot_be_honoured_raises(options, error, cause):
    x = torch.zeros(1, 1, 1, 576)
    with pytest.raises(error, match=cause):
        flash_mla_with_kvcache(x, x, torch.zeros(1, 1).int(), torch.ones(1).int(), 512, None, **options)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_values_of_flashmla_itself(is_sparse):
    """It needs `pip install --no-deps sgl-flash-mla==1.0.0`."""
    peer, setup = pytest.importorskip("flash_mla"), Setup("hopper", torch.bfloat16, 576, 512)
    pages = paged(setup, [4000, 130, 2], 64, fp8=is_sparse, keys=small(setup, 3, 4000, 576))
    arguments, options = (small(setup, 3, 2, 64, 576), *pages[:3], 512), {"causal": True}
    if is_sparse:
        slots = pages.table[0, :62, None] * 64 + torch.arange(64, device="cuda").int()
        options = {"is_fp8_kvcache": True, "indices": slots.flatten()[torch.randint(slots.numel(), (3, 2, 256))]}
    expected = peer.flash_mla_with_kvcache(*arguments, *peer.get_mla_metadata(), use_legacy=True, **options)
    assert_passes(flash_mla_with_kvcache(*arguments, *get_mla_metadata(), **options), expected)


@pytest.mark.gpu
@pytest.mark.hopper
def test_flashmla_itself_reads_our_584_byte_caches_alike():
    peer, setup = pytest.importorskip("flash_mla"), Setup("hopper", torch.bfloat16, 512, 512)
    cache, extra = (sw.quantize_mla_cache(small(setup, 90, size, 1, 512), token_bytes=584) for size in (64, 5))
    indices, counts = (
        torch.randint(-1, 450, (2, 3, 2, 128), device="cuda").int(),
        torch.randint(129, (2, 3)).int().cuda(),
    )
    arguments = (small(setup, 3, 2, 64, 512), cache, None, None, 512)
    options = {
        "is_fp8_kvcache": True,
        "indices": indices[0],
        "topk_length": counts[0],
        "attn_sink": setup.randn(64).float(),
    }
    options |= {"extra_k_cache": extra, "extra_indices_in_kvcache": indices[1], "extra_topk_length": counts[1]}
    expected = peer.flash_mla_with_kvcache(*arguments, *peer.get_mla_metadata(), use_legacy=True, **options)
    assert_passes(flash_mla_with_kvcache(*arguments, *get_mla_metadata(), **options), expected)


@on_each_device
@pytest.mark.parametrize("call", ["dense", "two heads", "sparse", "prefill"])
def test_out_is_filled_and_returned(setup, call):
    q, cache = small(setup, 2, 1, 4, 576), small(setup, 2, 64, 1 + (call == "two heads"), 576)
    table = torch.tensor([[1], [0]], device=setup.device).int()
    keys = (cache, table, table[:, 0] + 9, 512, None)

    def attend(**options):
        if call == "prefill":
            return flash_mla_sparse_fwd(q[:, 0], cache[0], table[..., None], SCALE, **options)
        return flash_mla_with_kvcache(q, *keys, indices=table[..., None] if call == "sparse" else None, **options)

    expected = attend()
    got = attend(out=(out := torch.full_like(expected[0], torch.nan)))
    assert got[0] is out and all(map(torch.equal, got, expected))
    with pytest.raises(ValueError, match="out has shape"):
        attend(out=out[:1])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_batch_invariance_is_passed_on_and_the_metadata_can_be_filled_in(is_sparse):
    metadata, splits = get_mla_metadata()
    metadata.tile_scheduler_metadata = metadata.num_splits = table = torch.zeros(1, 1, dtype=torch.int32)
    assert isinstance(metadata, FlashMLASchedMeta) and get_mla_metadata()[0].num_splits is splits is None
    q, options = torch.zeros(1, 1, 1, 576), {"indices": table[None] if is_sparse else None}
    with mock.patch("spanwise.mla._torch.attend") as attend:
        flash_mla_with_kvcache(q, q, table, table[0], 512, metadata, enable_batch_invariant=True, **options)
    assert attend.call_args.args[0].batch_invariant
