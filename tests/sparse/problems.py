"""Layers of sparse attention, problems drawn for them, and a dense reference that shares no code with a back end.

On a GPU each distinct dtype, dims, group size and route is a compile of several seconds, so tests share these layers.
"""

from typing import NamedTuple

import pytest
import torch

import spanwise as sw
from tests.helpers import KERNEL_DEVICE, assert_accurate, differentiate, over, poisoned_allocations


def times_seen(indices, block, k_len, mask):
    """int64 [B, planes, Sq, Sk]: how often each row attends to each key."""
    entries = (indices if indices.ndim == 4 else indices[:, :, None]).long().transpose(1, 2)
    blocks = -(-k_len // block)
    bins = torch.where((entries >= 0) & (entries < blocks), entries, blocks)
    counts = bins.new_zeros(*bins.shape[:3], blocks + 1).scatter_add_(3, bins, torch.ones_like(bins))
    counts = counts[..., torch.arange(k_len, device=bins.device) // block]
    if mask is None:
        return counts
    visible = mask.to_dense().to(bins.device)
    planes = max(counts.shape[1], visible.shape[1])
    counts, visible = (x.repeat_interleave(planes // x.shape[1], 1) for x in (counts, visible))
    return counts * visible


def dense_reference(q, k, v, counts, scale=None, sinks=None):
    """(out, lse), with products in q's dtype and the softmax in at least float32, as a model's eager layer has them."""
    (_, _, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    counts = counts.repeat_interleave(heads // counts.shape[1], 1)
    scores = torch.einsum("bihgd,bjhd->bhgij", q.unflatten(2, (kv_heads, -1)), k).flatten(1, 2)
    scores = (scores * (dim**-0.5 if scale is None else scale)).to(torch.promote_types(q.dtype, torch.float32))
    # An empty row is computed as if it saw every key and then cleared, which keeps NaN out of its gradient.
    is_empty = ~counts.any(3, keepdim=True)
    scores = scores + (counts + is_empty).to(scores.dtype).log()
    lse = scores.logsumexp(3).masked_fill(is_empty[..., 0], -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)), 3)
    weights = scores.softmax(3)[..., :k_len].masked_fill(is_empty, 0).to(q.dtype)
    return torch.einsum("bhgij,bjhd->bihgd", weights.unflatten(1, (kv_heads, -1)), v).flatten(2, 3), lse


def random_planes(batch, planes, q_len, k_len):
    """Each key has up to 3 spans, which differ in every plane."""
    return sw.Mask.from_spans(torch.randint(q_len + 1, (batch, planes, k_len, 6)).sort()[0].unflatten(3, (3, 2)), q_len)


def random_entries(shape, blocks):
    """In any order and with repeats. A fifth are holes, on either side of the range, and so is all of row 1."""
    holes = torch.tensor([-1, -1, -2, blocks])[torch.randint(4, shape)]
    entries = torch.where(torch.rand(shape) < 0.2, holes, torch.randint(max(blocks, 1), shape))
    entries[:, 1:2] = -1
    return entries.int()


class Layer(NamedTuple):
    """A back end, and a shape that it serves. Tests always name the back end, so no fallback can stand in."""

    backend: str
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    latent: bool = False
    block: int = 1
    per_head: bool = False
    """Whether each KV head has its own selection."""
    deterministic: bool = False
    on: str | None = None

    @property
    def device(self):
        return self.on or ("cpu" if self.backend == "torch" else KERNEL_DEVICE)

    @property
    def options(self):
        return {"v_dim": self.v_dim, "block": self.block, "deterministic": self.deterministic, "backend": self.backend}

    def param(self):
        needs_gpu = self.backend == "hopper" or self.on or (self.backend == "triton" and self.dtype == torch.bfloat16)
        marks = [pytest.mark.gpu, pytest.mark.hardware] * bool(needs_gpu)
        marks += [pytest.mark.hopper] * (self.backend == "hopper")
        kind = "latent" if self.latent else "gqa" if self.block == 1 else "blocks"
        parts = [self.backend, kind, str(self.dtype).removeprefix("torch.")]
        parts += [f"{self.heads}on{self.kv_heads}x{self.dim}x{self.v_dim}", self.block > 1 and f"by{self.block}"]
        parts += [self.per_head and "per_head", self.deterministic and "deterministic", self.on]
        return pytest.param(self, id="-".join(filter(None, parts)), marks=marks)

    def rows(self, on_a_gpu=70, elsewhere=3):
        """A count of queries. Triton's interpreter takes them one by one."""
        return on_a_gpu if self.device == "cuda" else elsewhere

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def select(self, q_len, k_len, n, batch=1):
        shape, blocks = (batch, q_len, *[self.kv_heads] * self.per_head, n), -(-k_len // self.block)
        return random_entries(shape, blocks).to(self.device)

    def draw(self, q_len, k_len, n=None, mask=None, *, batch=1, sinks=False, lse_loss=False, **options):
        """By default a row has entries for about 80 keys, and at least 4."""
        return Problem(
            self,
            self.randn(batch, q_len, self.heads, self.dim),
            self.randn(batch, k_len, self.kv_heads, self.dim),
            None if self.latent else self.randn(batch, k_len, self.kv_heads, self.v_dim),
            self.select(q_len, k_len, max(80 // self.block, 4) if n is None else n, batch),
            mask,
            self.randn(self.heads) + 2 if sinks else None,
            self.randn(batch, q_len, self.heads, self.v_dim),
            self.randn(batch, self.heads, q_len) if lse_loss else None,
            options,
        )


class Problem(NamedTuple):
    """One call's arguments, and its results' gradients."""

    layer: Layer
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    indices: torch.Tensor
    mask: sw.Mask | None
    sinks: torch.Tensor | None
    dout: torch.Tensor | None
    dlse: torch.Tensor | None
    options: dict

    @property
    def tensors(self):
        """Those that have gradients."""
        return {name: x for name in ("q", "k", "v", "sinks") if (x := getattr(self, name)) is not None}

    @property
    def counts(self):
        return times_seen(self.indices, self.layer.block, self.k.shape[1], self.mask)

    def attend(self, q, k, v=None, sinks=None):
        """The LSE is left out with sinks, unless it has a gradient, since asking for it moves the sinks to a merge."""
        return_lse, options = sinks is None or self.dlse is not None, self.layer.options | self.options
        result = sw.sparse_attention(q, k, v, self.indices, self.mask, sinks=sinks, return_lse=return_lse, **options)
        return result if return_lse else (result, None)

    def run(self):
        with poisoned_allocations():
            return differentiate(self.attend, self.tensors, self.dout, self.dlse)

    def judge(self, got, pool=None):
        """Holds `got` to the accuracy contract. A key that no row sees must have a gradient of exactly 0."""
        counts, scale = self.counts, self.options.get("scale")

        def reference(q, k, v=None, sinks=None):
            return dense_reference(q, k, k[..., : self.layer.v_dim] if v is None else v, counts, scale, sinks)

        assert got["out"].dtype == self.options.get("out_dtype", self.q.dtype)
        assert_accurate(got, reference, self.tensors, self.dout, self.dlse, pool)
        for name in got.keys() & {"dk", "dv"}:
            assert not got[name][~counts.any(2).any(1)].any(), f"{name} is not 0 for a key that no row sees"
        return got

    def check(self, pool=None):
        return self.judge(self.run(), pool)


TORCH_GQA = Layer("torch", torch.float32, 6, 2, 24, 16)
TORCH_BLOCKS = TORCH_GQA._replace(block=32, per_head=True)
TORCH_LATENT = Layer("torch", torch.float32, 4, 1, 40, 32, latent=True)
TRITON_GQA = Layer("triton", torch.float16, 16, 2, 64, 64)
TRITON_BLOCKS = TRITON_GQA._replace(block=32, per_head=True)
"""Its key gradients are taken block by block."""
TRITON_SMALL_BLOCKS = TRITON_GQA._replace(block=4)
"""So are these, but dQ has a pass of its own."""
TRITON_LATENT = Layer("triton", torch.float16, 16, 1, 576, 512, latent=True)
HOPPER = Layer("hopper", torch.bfloat16, 64, 1, 576, 512, latent=True)
HOPPER_512 = Layer("hopper", torch.float16, 64, 1, 512, 512, latent=True)

ON_TORCH, ON_TRITON = (
    (TORCH_GQA, TORCH_BLOCKS, TORCH_LATENT),
    (TRITON_GQA, TRITON_BLOCKS, TRITON_SMALL_BLOCKS, TRITON_LATENT),
)
KERNELS = (*ON_TRITON, HOPPER, HOPPER_512)
DETERMINISTIC = tuple(layer._replace(deterministic=True) for layer in KERNELS)

every_layer = over(*ON_TORCH, *KERNELS)
every_route = over(*ON_TORCH, *KERNELS, *DETERMINISTIC)
quick_on_torch = pytest.mark.slow_except("torch-")
