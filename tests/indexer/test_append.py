"""`indexer_append`, and the format that it stores. vLLM writes the same pages, and DeepGEMM reads them."""

import pytest
import torch

import spanwise as sw
from tests.helpers import over
from tests.indexer.caches import UNUSED, WILD, new_cache, random_table, slots_of, store
from tests.indexer.searches import E4M3, HOPPER, TORCH, TRITON, scrambled, with_gaps

FLOATS = (
    *(TORCH._replace(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)),
    *(TRITON._replace(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)),
    TORCH._replace(on="cuda"),
    HOPPER,
)
# `hopper` has the portable kernel, whose 64-bit division parts a warp's lanes further than the emulator follows.
every_backend = over(TORCH, TRITON, HOPPER._replace(on="cuda"))


def quantized(k):
    """The documented rule, on the host."""
    k = k.cpu().float()
    largest = k.abs().amax(-1, keepdim=True)
    scales = (largest.clamp(min=1e-4).double() / 448).float()
    values = torch.where(largest.isfinite(), (k / scales).clamp(-448, 448), 0)
    return values.to(E4M3), torch.where(largest.isfinite(), scales, torch.nan)[..., 0]


def check(setup, k, positions, page_size=16, padding=0, layout=torch.clone, k_scale=None):
    """Compares every byte of the cache's memory, those between its pages too."""
    table = random_table(len(k), int(positions.max()) // page_size + 2, "cpu").to(positions.dtype)
    got, expected = (new_cache(table.numel() + 2, page_size, k.shape[2], on, padding) for on in (setup.device, "cpu"))
    there = [x if x is None else layout(x.to(setup.device)) for x in (k, table, positions, k_scale)]
    sw.indexer_append(got, *there[:3], k_scale=there[3], backend=setup.backend)
    (values, scales), is_stored = quantized(k) if k_scale is None else (k, k_scale), positions >= 0
    store(
        expected,
        slots_of(table, page_size, positions)[is_stored],
        values.view(torch.uint8)[is_stored],
        scales[is_stored],
    )
    assert torch.equal(got._base.cpu(), expected._base)


@over(TORCH, TRITON)
def test_a_page_holds_its_values_and_then_its_scales(setup):
    k = torch.tensor([[[448, -448, 1, 0], [0.875, 0.4375, -(2**-9), 2**-18]]], dtype=setup.dtype, device=setup.device)
    cache = torch.full((2, 3, 1, 8), 0xAA, dtype=torch.uint8, device=setup.device)
    table, positions = (torch.tensor(x, device=setup.device) for x in ([[1]], [[2, 0]]))
    sw.indexer_append(cache, k, table, positions, backend=setup.backend)
    pages = [page.cpu().numpy().tobytes().hex(" ", 4) for page in cache]
    assert pages == [" ".join(["aaaaaaaa"] * 6), "7e76b801 aaaaaaaa 7efe3800 0000003b aaaaaaaa 0000803f"]


@over(*FLOATS)
def test_every_back_end_stores_the_same_bytes(setup):
    """Among the tokens are zeros, tiny and huge values, ties between two e4m3 values, infinities and NaN."""
    k = torch.randn(2, 12, setup.dim) * 10 ** torch.linspace(-7, 4, 12)[:, None]
    k[0, 0], k[0, 1, 2], k[0, 2, -1], k[0, 3, 0] = 0, torch.inf, -torch.inf, torch.nan
    k[0, 4, :9], k[0, 4, 9:] = torch.tensor([448, 17, 19, -17, 432, 2**-10, 3 * 2**-10, 15.5, -0.0]), 0
    k[0, 5, 0] = min(torch.finfo(setup.dtype).max, 3e38)
    check(setup, k.to(setup.dtype), torch.randperm(40)[:24].view(2, 12).int())


@over(TORCH._replace(dim=128), TRITON._replace(dtype=torch.float32, dim=128))
def test_the_rule_is_that_of_hadamard_quantize(setup):
    """The rotation of small integers is exact, so both round the same numbers."""
    x = (
        torch.randint(-99, 100, (1, 16, 128), device=setup.device)
        * 2.0 ** torch.arange(-30, 2, 2, device=setup.device)[:, None]
    )
    caches, positions = (
        [new_cache(1, 16, 128, setup.device) for _ in range(2)],
        torch.arange(16, device=setup.device)[None],
    )
    values, scales = sw.hadamard_quantize(x, 1.0, backend="torch")
    sw.indexer_append(
        caches[0], sw.hadamard(x, 1.0, backend="torch"), positions[:, :1], positions, backend=setup.backend
    )
    sw.indexer_append(caches[1], values, positions[:, :1], positions, k_scale=scales, backend=setup.backend)
    assert torch.equal(*caches) and (caches[0] != UNUSED).any()


@every_backend
def test_fp8_is_stored_as_it_is(setup):
    k = (torch.arange(12 * setup.dim) % 256).to(torch.uint8).view(2, 6, -1).view(E4M3)
    check(setup, k, torch.randperm(40)[:12].view(2, 6).int(), k_scale=torch.randn(2, 6))


@every_backend
@pytest.mark.parametrize(("page_size", "padding"), [(1, 0), (1, 4), (48, 12), (64, 256), (256, 0)])
def test_any_page_size_and_stride_and_a_negative_position_is_skipped(setup, page_size, padding):
    positions = torch.tensor([[0, -1, 47, 48, 300], [-(2**31), 255, 256, -2, 1]], dtype=torch.int32)
    check(setup, torch.randn(2, 5, setup.dim).to(setup.dtype), positions, page_size, padding)


@every_backend
@pytest.mark.parametrize(("layout", "dtype"), [(scrambled, torch.int32), (with_gaps, torch.int64)])
def test_any_strides_and_either_integer_dtype(setup, layout, dtype):
    k, positions = torch.randn(2, 3, setup.dim), torch.randperm(40)[:6].view(2, 3).to(dtype)
    check(setup, k.to(setup.dtype), positions, layout=layout)
    check(setup, k.to(E4M3), positions, layout=layout, k_scale=torch.randn(2, 3))


@every_backend
def test_a_wild_position_or_page_writes_nothing(setup):
    """The public call refuses them where it can read them, so this takes the op, as a GPU's call would."""
    memory, k = new_cache(5, 16, setup.dim, setup.device), torch.randn(2, 4, setup.dim, device=setup.device)
    table = torch.tensor([[0, 1, 2, 0, 1], [*WILD, 3]], device=setup.device)
    positions = torch.tensor([[80, 2**31 - 1, 2**32, 2**40 + 1], [0, 16, 48, 64]], device=setup.device)
    torch.ops.spanwise.indexer_append(memory[1:4], k.to(setup.dtype), None, table, positions, setup.backend)
    assert (memory == UNUSED).all()


@every_backend
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_no_tokens_write_nothing(setup, batch, tokens):
    cache, positions = new_cache(1, 16, setup.dim, setup.device), torch.zeros(batch, tokens, device=setup.device).int()
    k = torch.zeros(batch, tokens, setup.dim, dtype=setup.dtype, device=setup.device)
    sw.indexer_append(cache, k, positions.new_zeros(batch, 1), positions, backend=setup.backend)
    assert (cache == UNUSED).all()
