"""`_norm.fill` inside a kernel, for a tile of whole tokens."""

import triton
import triton.language as tl

from spanwise._kernels.fp8 import quantize, quantize_rows


@triton.jit
def store_normed(
    total: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor | None,
    results: tl.tuple,
    first_token: tl.tensor,
    index: tl.tensor,
    is_token: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    HAS_CVT: tl.constexpr,
) -> None:
    """`total` is [tokens, columns], with 0 beyond `width`. `index` counts elements from `first_token`'s first."""
    out, residual_out, values, scales = results
    start, exists = first_token * width, is_token & (tl.arange(0, total.shape[1])[None, :] < width)
    hidden = total.to(tl.float32) + tl.load(residual + start + index, exists, 0.0, eviction_policy="evict_first").to(
        tl.float32
    )
    hidden = hidden.to(residual.dtype.element_ty)
    if residual_out is not None:
        tl.store(residual_out + start + index, hidden, exists)
    wide = hidden.to(tl.float32)
    mean = tl.div_rn(tl.sum(wide * wide, 1, keep_dims=True), width.to(tl.float32))
    normed = (wide * tl.div_rn(1.0, tl.sqrt_rn(mean + eps)) * weights).to(total.dtype)
    if out is not None:
        tl.store(out + start + index, normed, exists)
    if values is not None:
        if scale is None:
            codes, steps = quantize_rows(normed.to(tl.float32), HAS_CVT)
            if scales is not None:
                tl.store(scales + first_token + tl.arange(0, total.shape[0])[:, None], steps[:, None], is_token)
        else:
            codes = quantize(normed, tl.load(scale), HAS_CVT)
        tl.store(values + start + index, codes, exists)
