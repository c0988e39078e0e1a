"""Hypothesis strategies. A mask comes with its dense form, worked out with no help from the library."""

import torch
from hypothesis import strategies as st

import spanwise as sw


def lengths(most):
    edges = [n for n in (1, 31, 63, 64, 65, 127, 128, 129, 255, 256, 257, 384, 640) if n <= most]
    return st.sampled_from(edges) | st.integers(1, most)


@st.composite
def span_masks(draw, q_len, k_len, batch=1, heads=1):
    """Spans that are noise, that follow the diagonal, or that stay the same over stretches of keys."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    keys, slots = torch.arange(k_len), []
    for _ in range(draw(st.integers(1, 3))):
        edges = torch.randint(-q_len // 4, q_len + q_len // 4 + 1, (batch, heads, k_len, 2), generator=generator)
        stretch = draw(st.sampled_from([1, 50, 128, 200, k_len]))
        edges = edges[:, :, keys // stretch].sort(3).values
        if draw(st.booleans()):
            edges = edges + keys[:, None] - q_len // 2
        slots.append(edges.clamp(0, q_len))
    spans, rows = torch.stack(slots, 3), torch.arange(q_len)[:, None, None]
    dense = ((spans[:, :, None, ..., 0] <= rows) & (rows < spans[:, :, None, ..., 1])).any(4)
    return sw.Mask.from_spans(spans, q_len), dense


@st.composite
def padding_masks(draw, q_len, k_len, batch=1):
    """Needs q_len <= k_len. Tokens are dropped on the left, on the right and in between."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    tokens = torch.arange(k_len)
    keep = torch.rand(batch, k_len, generator=generator) >= draw(st.sampled_from([0, 0.01, 0.1]))
    left, right = torch.randint(k_len // 2 + 1, (2, batch, 1), generator=generator)
    keep &= (tokens >= left) & (tokens < k_len - right)
    return sw.masks.padding(keep).rows(k_len - q_len, k_len), (keep[:, -q_len:, None] & keep[:, None])[:, None]


@st.composite
def masks(draw, q_len, k_len, batch=1, head_counts=(1,)):
    def one():
        return draw(span_masks(q_len, k_len, draw(st.sampled_from([1, batch])), draw(st.sampled_from(head_counts))))

    mask, dense = one()
    if q_len <= k_len and draw(st.booleans()):
        padding, kept = draw(padding_masks(q_len, k_len, batch))
        mask, dense = mask & padding, dense & kept
    return mask, dense


def _transposed(x, order):
    inverse = [order.index(axis) for axis in range(4)]
    return x.permute(order).contiguous().permute(inverse)


def _inside_nans(x, margins):
    """A view into a larger tensor that is NaN everywhere else."""
    whole = x.new_full([size + 2 * margin for size, margin in zip(x.shape, margins, strict=True)], torch.nan)
    view = whole[tuple(slice(margin, margin + size) for size, margin in zip(x.shape, margins, strict=True))]
    return view.copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": lambda x: _transposed(x, (0, 2, 1, 3)),
    "tokens first": lambda x: _transposed(x, (1, 0, 2, 3)),
    "tokens last": lambda x: _transposed(x, (0, 2, 3, 1)),
    "inside NaNs": lambda x: _inside_nans(x, (1, 3, 1, 16)),
    "unaligned inside NaNs": lambda x: _inside_nans(x, (0, 1, 0, 1)),
    "broadcast batch": lambda x: x[:1].expand_as(x),
}
ALIGNED_LAYOUTS = ["contiguous", "heads first", "tokens first", "inside NaNs", "broadcast batch"]
