"""A model's first calls, unlike `spanwise precompile`'s in shapes and order. It prints each kernel that they compile.

    python -m tests.platform.first_calls ARCH PART...

ARCH is `here` for the GPU that is present. With a number, the kernels are looked up but not launched.
"""

import json
import sys

import torch
import triton

import spanwise as sw
from spanwise.platform._absent import compile_instead_of_launching


def attention(device):
    mask = sw.masks.documents([700, 333], device=device) & sw.masks.window(1033, 99, device=device)
    fused = torch.zeros(3, 1033, 12, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    sw.attention(*fused.split([8, 2, 2], 2), mask).sum().backward()
    q = torch.zeros(1, 1, 77, 128, dtype=torch.bfloat16, device=device, requires_grad=True).transpose(1, 2)
    sw.attention(q, q, q, causal=True).square().sum().backward()


def mla(device):
    table = torch.zeros(5, 9, dtype=torch.int32, device=device)
    for heads, tokens, page_size, is_fp8 in (
        (64, 2, 128, True),
        (8, 1, 64, False),
        (128, 3, 32, False),
        (3, 1, 5, False),
    ):
        q = torch.zeros(5, tokens, heads, 576, dtype=torch.bfloat16, device=device)
        cache = q.new_zeros(7, page_size, 1, 576)
        cache = sw.quantize_mla_cache(cache) if is_fp8 else cache
        sw.mla_sparse(q, cache, table[:, None].expand(-1, tokens, -1), scale=0.1)
        sw.mla_decode(q, cache, table, table[:, 0] + 4, scale=0.1)
        sw.mla_append(cache, q[:, :, :1].clone(), table, table[:, :tokens].long())


def sparse(device):
    mask, options = sw.masks.documents([70, 33], device=device), {"dtype": torch.bfloat16, "device": device}
    indices = torch.zeros(3, 103, 9, dtype=torch.int32, device=device)
    q, latent = (torch.zeros(3, 103, heads, 576, requires_grad=True, **options) for heads in (128, 1))
    sw.sparse_attention(q, latent, None, indices, mask).square().sum().backward()
    fused = torch.zeros(3, 103, 18, 64, requires_grad=True, **options)
    sw.sparse_attention(*fused.split([12, 3, 3], 2), indices, mask, block=64).square().sum().backward()


def main(arch, *parts):
    seen = {"cached": [], "compiled": []}

    def listen(*, src, cache_hit, **others):
        seen["cached" if cache_hit else "compiled"].append(src.name)

    triton.knobs.compilation.listener = listen
    if arch != "here":
        compile_instead_of_launching(int(arch), lambda kernel: None)
    for part in parts:
        {"attention": attention, "mla": mla, "sparse": sparse}[part]("cuda" if arch == "here" else "cpu")
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
