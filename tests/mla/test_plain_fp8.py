"""The FP8 cache that has one e4m3 for each channel, and one scale."""

import pytest
import torch

import spanwise as sw
from spanwise.compat import flash_mla
from tests.decoding import (
    E4M3,
    HOPPER,
    HOPPER_FP16,
    KV_SCALE,
    SCALE,
    TORCH,
    TRITON,
    TRITON_BF16,
    assert_attends,
    at_small_dims,
    check_decode,
    decode,
    narrow,
    paged,
)
from tests.helpers import over


@pytest.mark.slow_except("torch-", "48-32")
@over(TORCH, narrow(TRITON), TRITON_BF16, HOPPER)
@pytest.mark.parametrize("heads", [3, 20])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_accuracy_is_against_the_values_that_it_holds(setup, heads, is_tensor):
    """The scale is no power of two, so keys that were scaled and then rounded would fail on the LSE."""
    kv_scale = torch.tensor([KV_SCALE], device=setup.device) if is_tensor else KV_SCALE
    pages = paged(setup, [1, 700, 0, 65], fp8="plain")
    check_decode(setup, setup.randn(4, 2, heads, setup.dim), pages, kv_scale=kv_scale)


@pytest.mark.hardware
@at_small_dims
def test_sparse_attention_reads_it(setup):
    pages, q = paged(setup, [128], 128, fp8="plain"), setup.randn(1, 2, 3, setup.dim)
    chosen = torch.randperm(128, device=setup.device)[:70]
    options = {"scale": SCALE, "v_dim": setup.v_dim, "kv_scale": KV_SCALE, "backend": setup.backend}
    got = sw.mla_sparse(q, pages.cache, (pages.table[0, 0] * 128 + chosen).expand(1, 2, -1), **options)
    assert_attends(got, q, pages.keys[:, chosen], torch.ones(1, 2, 70, dtype=torch.bool))


@over(TORCH, TRITON, HOPPER, HOPPER_FP16)
@pytest.mark.parametrize("label", [torch.uint8, torch.int8, E4M3], ids=str)
def test_every_code_is_read_exactly_and_the_scale_defaults_to_one(setup, label):
    """A lone key's value is the output, and with a row of the identity for q, one of its channels is the LSE."""
    codes = (torch.arange(576) * 7 + torch.arange(576) // 256).byte()
    codes[codes & 0x7F == 0x7F] = 0
    raw = codes.repeat(2, 1)
    raw[1, 570] = 0xFF
    pages = (raw.view(label).view(2, 1, 1, 576), torch.tensor([[0], [1]]), torch.tensor([1, 1]))
    q = torch.eye(576)[512:].expand(2, 1, -1, -1).to(setup.device, setup.dtype)
    out, lse = decode(setup, q, [x.to(setup.device) for x in pages], 1, kv_scale=None)
    expected = codes.view(E4M3).float().to(setup.device)
    assert torch.equal(out[0, 0].float(), expected[:512].expand(64, -1)) and out[1].isnan().all()
    torch.testing.assert_close(lse[0, :, 0], expected[512:], atol=1e-6, rtol=1e-6)


@over(TORCH, TRITON, TRITON_BF16)
@pytest.mark.parametrize("is_tensor", [False, True])
def test_append_stores_these_bytes(setup, is_tensor):
    """Users keep them, and other libraries read them."""
    kv, places = setup.randn(1, 1, 576).zero_(), [0, 1, 2, 511, 512, 574, 575]
    kv[0, 0, places] = kv.new_tensor([0.25, -0.75, 2**-11, 112, 5000, torch.inf, -1e4])
    cache, zero = torch.ones(1, 2, 1, 576, device=setup.device).to(E4M3), torch.zeros(1, 1, device=setup.device).int()
    kv_scale = torch.tensor(0.25, device=setup.device) if is_tensor else 0.25
    sw.mla_append(cache, kv, zero, zero + 1, kv_scale=kv_scale, backend=setup.backend)
    expected = torch.zeros(576, dtype=torch.uint8)
    expected[places] = torch.tensor([0x38, 0xC4, 0x01, 0x7E, 0x7E, 0x7F, 0xFE], dtype=torch.uint8)
    untouched, stored = cache.view(torch.uint8)[0, :, 0].cpu()
    assert torch.equal(stored, expected)
    assert (untouched == 0x38).all()


def test_flashmlas_call_refuses_it_for_want_of_a_scale():
    cache, table, lengths, _ = paged(TORCH, [9], fp8="plain")
    with pytest.raises(ValueError, match="must have 656 at dim 576"):
        flash_mla.flash_mla_with_kvcache(TORCH.randn(1, 1, 2, 576), cache, table, lengths, 512, None)
