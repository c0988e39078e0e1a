import struct

import pytest
import torch

import spanwise as sw
from tests.decoding import (
    HOPPER,
    HOPPER_FP16,
    TORCH,
    TRITON,
    TRITON_BF16,
    check_decode,
    decode,
    every_backend,
    for_form,
    paged,
)
from tests.helpers import DEVICES, over


@pytest.mark.parametrize("device", DEVICES)
def test_the_stored_format_is_pinned(device):
    """Users keep these bytes, and other libraries read them."""
    kv = torch.zeros(576)
    kv[[0, 1, 128, 129, 384, 512, 575]] = torch.tensor([448, -1, 449, 3, 2**-20, 1.5, -2])
    values = bytearray(512)
    values[0], values[1], values[128], values[129], values[384] = 0x7E, 0xB8, 0x76, 0x3C, 0x78
    expected = bytes(values) + struct.pack("<4f", 1, 2, 2**-126, 2**-28) + b"\xc0\x3f" + bytes(124) + b"\x00\xc0"
    raw = sw.quantize_mla_cache(kv.to(device))
    assert bytes(raw.tolist()) == expected
    kv[128] = 448
    assert torch.equal(sw.dequantize_mla_cache(raw).cpu(), kv.bfloat16())


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1, 1e30])
def test_a_round_trip_errs_by_half_a_step_and_then_holds(size):
    kv = torch.randn(576, 3, 50).permute(1, 2, 0) * size
    back = sw.dequantize_mla_cache(sw.quantize_mla_cache(kv), dtype=torch.float32)
    assert ((back - kv).abs() <= kv.abs() / 16 + size * 2**-14).all()
    assert torch.equal(back[..., 512:], kv[..., 512:].bfloat16().float())
    assert torch.equal(sw.dequantize_mla_cache(sw.quantize_mla_cache(back)).float(), back)


def test_a_value_that_is_not_finite_spoils_its_group_alone():
    kv = torch.ones(576)
    kv[[5, 300]] = torch.tensor([torch.nan, -torch.inf])
    is_nan = sw.dequantize_mla_cache(sw.quantize_mla_cache(kv)).isnan()
    assert is_nan.tolist() == [True] * 128 + [False] * 128 + [True] * 128 + [False] * 192


@over(TORCH, TRITON._replace(dtype=torch.float32), HOPPER, HOPPER_FP16)
@pytest.mark.parametrize("label", [torch.uint8, torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_code_is_read_under_any_scale(setup, label):
    """A lone key's value is the output. Other libraries' scales are not powers of two."""
    codes = torch.arange(256).repeat(2).byte()
    codes[codes & 0x7F == 0x7F] = 0
    raw = torch.cat((codes, torch.tensor([0.3, 7, 1e-3, 1.1]).view(torch.uint8), torch.zeros(128).byte())).repeat(2, 1)
    raw[1, 9] = 0xFF
    pages = (raw.view(label).view(2, 1, 1, 656), torch.tensor([[0], [1]]), torch.tensor([1, 1]))
    out, _ = decode(setup, setup.randn(2, 1, 1, 576) * 0, [x.to(setup.device) for x in pages])
    expected = codes.view(torch.float8_e4m3fn).float() * torch.tensor([0.3, 7, 1e-3, 1.1]).repeat_interleave(128)
    assert torch.equal(out[0].flatten().cpu(), expected.to(setup.dtype)) and out[1].isnan().all()


@over(TORCH, TRITON._replace(dtype=torch.float32), HOPPER)
@pytest.mark.parametrize(("size", "group"), [(584, 64), (528, 32)])
@pytest.mark.parametrize("heads", [1, 17])
def test_every_code_is_read_under_e8m0_scales_from_the_least_to_nan(setup, size, group, heads):
    codes, quantized = torch.arange(256).repeat(2).byte(), 448 if size == 584 else 512
    codes[codes & 0x7F == 0x7F] = 0
    scales = torch.tensor([127, 0, 246, 130, 100, 126, 3, 255, 200, 0, 50, 128, 129, 125, 1, 20]).byte()
    scales[7] = 255 if size == 584 else 140
    rope = torch.randn(512 - quantized).bfloat16()
    raw = torch.cat((codes[:quantized], rope.view(torch.uint8), scales[: 512 // group], torch.zeros(-size % 16).byte()))
    raw = raw.repeat(3, 1)
    raw[1, 9] = raw[2, size - 3] = 0xFF
    pages = (raw, torch.arange(3)[:, None], torch.ones(3).long())
    cache, *rest = (x.to(setup.device) for x in pages)
    out, _ = decode(setup, setup.randn(3, 1, heads, 512) * 0, [cache[:, None, None, :size], *rest])
    expected = codes.view(torch.float8_e4m3fn).double() * (scales.double() - 127).exp2().repeat_interleave(group)[:512]
    expected = torch.cat((expected[:quantized], rope))
    assert torch.equal(sw.dequantize_mla_cache(raw[:1, None, None, :size], dtype=torch.float64).flatten(), expected)
    torch.testing.assert_close(out[0, 0, -1].cpu(), expected.to(setup.dtype), rtol=0, atol=2**-126)
    assert out[1:].isnan().all()


@every_backend
@pytest.mark.parametrize("size", [584, 528])
def test_dense_decode_reads_the_forms_of_dim_512(setup, size):
    setup = for_form(setup, size)
    check_decode(setup, setup.randn(3, 2, 9, 512), paged(setup, [70, 2, 11], 5, fp8=size))


@over(TORCH, TRITON, TRITON_BF16, TRITON._replace(dtype=torch.float32))
@pytest.mark.parametrize(("size", "dim"), [(656, 576), (584, 512), (528, 512)])
def test_append_quantises_to_the_same_bits(setup, size, dim):
    kv = torch.randn(1, 40, dim) * torch.logspace(-6, 3, 40)[:, None] * torch.rand(dim) ** 8
    # Every tie between two codes, and both zeros. Each group holds 448, so that its scale is 1.
    steps = torch.arange(127).byte().view(torch.float8_e4m3fn).float()
    ties = torch.cat(((steps[1:] + steps[:-1]) / 2, torch.zeros(2))).outer(torch.tensor([1, -1])).flatten()
    kv[0, 0, :384] = torch.nn.functional.pad(ties.view(-1, 2), (0, 1), value=448).flatten()
    kv[0, 1, [3, 200]], kv[0, 2] = torch.tensor([torch.nan, torch.inf]), 0
    kv, positions = kv.to(setup.device, setup.dtype), torch.arange(40, device=setup.device)[None]
    memory = torch.full((8, 5 * size + 8), 77, dtype=torch.uint8, device=setup.device)
    cache = memory[:, :-8].view(8, 5, 1, size)
    for some in (slice(0, None, 2), slice(1, None, 2)):
        sw.mla_append(
            cache.view(torch.float8_e4m3fn), kv[:, some], positions[:, :8], positions[:, some], backend=setup.backend
        )
    assert torch.equal(cache, sw.quantize_mla_cache(kv.view(8, 5, 1, dim), token_bytes=size))
    assert (memory[:, -8:] == 77).all()


@over(TORCH, TRITON, TRITON_BF16)
@pytest.mark.parametrize("dim", [576, 40])
def test_append_writes_its_slots_and_no_others(setup, dim):
    layers, kv = setup.randn(5, 2, 3, 1, dim), setup.randn(2, 3, 1, 2 * dim)[..., ::2]
    table = torch.tensor([[4, 0], [-1, 2]], device=setup.device).int()
    positions = torch.tensor([[2, 3, -1], [-1, 5, 4]], device=setup.device)
    expected = layers.clone()
    expected[[4, 0, 2, 2], 1, [2, 0, 2, 1]] = kv[[0, 0, 1, 1], [0, 1, 1, 2]]
    sw.mla_append(layers[:, 1], kv, table, positions, backend=setup.backend)
    assert torch.equal(layers, expected)


@over(TORCH, TRITON, TRITON_BF16)
def test_append_skips_wild_pages_and_positions_on_a_device(setup):
    memory = setup.randn(6, 2, 1, 16)
    before, table = memory.clone(), torch.tensor([[-1, 2], [0, 1]], device=setup.device)
    positions = torch.tensor([[0, 2, 4], [2**32, 4, -(2**32)]], device=setup.device)
    torch.ops.spanwise.mla_append(memory[2:4], setup.randn(2, 3, 1, 16), table, positions, [0, 1, 1], setup.backend)
    assert torch.equal(memory, before)
