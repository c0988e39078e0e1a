"""The attention calls that are compared. Each takes and returns [batch, tokens, heads, dim]."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import spanwise as sw
from spanwise.testing._families import Sample

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def heads_first(call: Attend) -> Attend:
    return lambda *qkv: call(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def spanwise(backend: str, mask: sw.Mask | None, causal: bool = False, **options: Any) -> Attend:
    return functools.partial(sw.attention, mask=mask, causal=causal, backend=backend, **options)


def sdpa() -> Attend:
    """With no mask, on the kernel that PyTorch chooses."""
    return heads_first(functools.partial(scaled_dot_product_attention, enable_gqa=True))


def cudnn(causal: bool, dropout: float = 0.0) -> Attend:
    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, None, dropout, causal, enable_gqa=q.shape[1] != k.shape[1])

    return heads_first(call)


def dense_sdpa(mask: sw.Mask) -> Attend:
    return heads_first(functools.partial(scaled_dot_product_attention, attn_mask=mask.to_dense()))


def flex(sample: Sample) -> Attend:
    """Compiled for this one shape, with its block mask built beforehand."""
    torch.compiler.reset()
    _, heads, length, _ = sample.indices.shape
    rule = sample.rule

    def blocks_of(head: int) -> BlockMask:
        return create_block_mask(lambda b, h, i, j: rule(h + head, i, j), 1, 1, length, length, sample.indices.device)

    # One head at a time, since each goes through a dense mask.
    parts = [blocks_of(head) for head in range(heads)]
    tables = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    blocks = BlockMask.from_kv_blocks(
        *(torch.cat([getattr(part, table) for part in parts], 1) for table in tables),
        mask_mod=lambda b, h, i, j: rule(h, i, j),
    )
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return heads_first(functools.partial(compiled, block_mask=blocks))
