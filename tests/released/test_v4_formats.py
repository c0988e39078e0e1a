"""The bytes of DeepSeek V4's and V4.1's caches, one by one. Users keep them, and other libraries read them."""

import pytest
import torch

import spanwise as sw
from tests.decoding import TORCH, TRITON
from tests.helpers import over

ZEROS = 1
"""The scale of a group of zeros, 2**-126."""


def laid_out(size, found):
    return bytes(found.get(at, 0) for at in range(size))


def page():
    """Two tokens, and what is read back: 449 takes a scale of 2, and is rounded."""
    kv = torch.zeros(1, 2, 1, 512)
    kv[0, 0, 0, [0, 1, 32, 64, 65, 447, 448, 511]] = torch.tensor([448, -1, 7, 449, 3, 2**-20, 1.5, -2])
    kv[0, 1, 0, [130, 449]] = torch.tensor([-0.5, 1])
    return kv, torch.where(kv == 449, 448, kv)


PAGES = {
    584: (
        laid_out(576, {0: 0x7E, 1: 0xB8, 32: 0x4E, 64: 0x76, 65: 0x3C, 447: 0x78, 448: 0xC0, 449: 0x3F, 575: 0xC0})
        + laid_out(576, {130: 0xF8, 450: 0x80, 451: 0x3F})
        + bytes([127, 128, *[ZEROS] * 4, 99, 0])
        + bytes([ZEROS, ZEROS, 118, *[ZEROS] * 4, 0])
    ),
    528: (
        laid_out(512, {0: 0x7E, 1: 0xB8, 32: 0x7E, 64: 0x76, 65: 0x3C, 447: 0x78, 448: 0x7C, 511: 0xF8})
        + bytes([127, 121, 128, *[ZEROS] * 10, 99, 119, 120])
        + laid_out(512, {130: 0xF8, 449: 0x78})
        + bytes([*[ZEROS] * 4, 118, *[ZEROS] * 9, 119, ZEROS])
    ),
}
every_size = pytest.mark.parametrize("size", PAGES)


@every_size
def test_a_page_is_made_and_read_as_these_bytes(size):
    kv, read = page()
    assert bytes(sw.quantize_mla_cache(kv, token_bytes=size).flatten().tolist()) == PAGES[size]
    raw = torch.tensor(list(PAGES[size]), dtype=torch.uint8).view(1, 2, 1, size)
    assert torch.equal(sw.dequantize_mla_cache(raw, dtype=torch.float32), read)


@over(TORCH, TRITON._replace(dtype=torch.float32))
@every_size
def test_append_writes_these_bytes(setup, size):
    cache = torch.full((1, 2, 1, size), 255, dtype=torch.uint8, device=setup.device)
    positions = torch.arange(2, device=setup.device)[None]
    sw.mla_append(cache, page()[0].to(setup.device), positions[:, :1], positions, backend=setup.backend)
    assert bytes(cache.flatten().tolist()) == PAGES[size]


@every_size
def test_a_group_that_is_not_finite_is_zeros_under_a_scale_of_255(size):
    kv = torch.ones(1, 1, 1, 512)
    kv[..., 3] = torch.inf
    raw, group = sw.quantize_mla_cache(kv, token_bytes=size), 64 if size == 584 else 32
    assert not raw[..., :group].any() and raw.flatten()[size - 512 // group :][:2].tolist() == [255, 119]
    assert sw.dequantize_mla_cache(raw).isnan().flatten().tolist() == [True] * group + [False] * (512 - group)


@pytest.mark.parametrize(("page_size", "stride"), [(1, 1152), (64, 37_440), (72, 42_048)])
def test_pages_of_584_bytes_a_token_are_a_multiple_of_576_apart(page_size, stride):
    assert sw.quantize_mla_cache(torch.zeros(2, page_size, 1, 512), token_bytes=584).stride(0) == stride
