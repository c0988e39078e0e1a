"""Indexers, searches drawn for them, and a reference that sorts all the scores and shares no code with a back end.

On a GPU each distinct dtype, dim and head count is a compile of several seconds, so tests share these indexers.
"""

from typing import NamedTuple

import pytest
import torch

import spanwise as sw
from tests.helpers import KERNEL_DEVICE, over, poisoned_allocations

E4M3 = torch.float8_e4m3fn


def name_of(dtype):
    return "e4m3" if dtype == E4M3 else str(dtype).removeprefix("torch.")


def marks_of(backend, on, *dtypes):
    """The emulator runs `hopper`, unless a setup asks for a GPU by name."""
    needs_gpu = backend == "hopper" or on or (backend == "triton" and torch.bfloat16 in dtypes)
    marks = [pytest.mark.gpu] * bool(needs_gpu) + [pytest.mark.hardware] * bool(on)
    return marks + [pytest.mark.hopper] * (backend == "hopper")


def visibility(mask, q, k):
    """bool [B, Sq, Sk]."""
    shape = (*q.shape[:2], k.shape[1])
    return (torch.ones(shape, dtype=torch.bool) if mask is None else mask.to_dense()[:, 0]).to(q.device).expand(shape)


def exact_scores(q, k, weights, k_scale=None):
    """float64 [B, Sq, Sk]."""
    k, scores = k.double(), 0
    for head, weight in zip(q.double().unbind(2), weights.double().unbind(2), strict=True):
        scores = scores + weight[..., None] * (head @ k.mT).relu()
    return scores if k_scale is None else scores * k_scale.double().view(*k.shape[:2])[:, None]


def best_keys(scores, visible, topk):
    ranks = (scores + 0.0).nan_to_num(nan=torch.inf, posinf=1e300, neginf=-1e300).masked_fill(~visible, -torch.inf)
    ranks, keys = (x[..., :topk] for x in ranks.sort(descending=True, stable=True))
    keys = keys.masked_fill(ranks == -torch.inf, scores.shape[2]).sort()[0]
    keys = keys.masked_fill(keys == scores.shape[2], -1)
    return torch.nn.functional.pad(keys, (0, topk - keys.shape[2]), value=-1).int()


def scrambled(x):
    """The same values, with the axes in reverse order in memory, gaps between them, and an odd start."""
    filler = torch.nan if x.is_floating_point() else -9
    wider = torch.full([2 * size + 1 for size in reversed(x.shape)], filler, device=x.device).to(x.dtype)
    return wider.permute(*reversed(range(x.ndim)))[(slice(1, None, 2),) * x.ndim].copy_(x)


def with_gaps(x):
    """The same values, as the last part of a fused projection."""
    filler = torch.nan if x.is_floating_point() else -9
    return torch.full((*x.shape[:-1], x.shape[-1] + 16), filler, device=x.device).to(x.dtype)[..., 16:].copy_(x)


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


class Indexer(NamedTuple):
    """A back end, and a shape that it serves. Tests always name the back end, so no fallback can stand in."""

    backend: str
    dtype: torch.dtype
    heads: int = 64
    dim: int = 128
    k_dtype: torch.dtype | None = None
    on: str | None = None

    @property
    def device(self):
        return self.on or ("cpu" if self.backend == "torch" else KERNEL_DEVICE)

    def param(self):
        parts = [self.backend, name_of(self.dtype), self.k_dtype and f"on_{name_of(self.k_dtype)}"]
        name = "-".join(filter(None, [*parts, f"{self.heads}x{self.dim}", self.on]))
        return pytest.param(self, id=name, marks=marks_of(self.backend, self.on, self.dtype, self.k_dtype))

    def rows(self, on_a_gpu=70, elsewhere=5):
        """A count of queries. The interpreter and the emulator take them a few at a time."""
        return on_a_gpu if self.device == "cuda" or self.backend == "torch" else elsewhere

    def draw(self, q_len, k_len, topk, mask=None, *, batch=1):
        """Of small integers and powers of two, so that every score is exact, whatever the order of its sums."""

        def integers(*shape):
            return torch.randint(-2, 3, (batch, *shape), device=self.device).float()

        q, k = integers(q_len, self.heads, self.dim), integers(k_len, self.dim)
        weights, k_scale = integers(q_len, self.heads), 2 ** integers(k_len).sign()
        return Search(self, q.to(self.dtype), k.to(self.k_dtype or self.dtype), weights, k_scale, topk, mask)

    def draw_normal(self, q_len, k_len, topk, mask=None, *, batch=1):
        """Its scores are rounded."""
        search = self.draw(q_len, k_len, topk, mask, batch=batch)
        q, k, weights = (torch.randn_like(x, dtype=torch.float32).to(x.dtype) for x in search[1:4])
        return search._replace(q=q, k=k, weights=weights, k_scale=torch.rand_like(search.k_scale) / 4 + 1)

    def draw_close(self, q_len, k_len, topk, mask=None, *, batch=1):
        """Each odd key's score differs from its neighbour's only by the order of a sum, so any other rounding shows.

        Both halves of a query are the same, and the two keys have theirs swapped. Give an odd `topk`, to part a pair.
        """
        search, half = self.draw_normal(q_len, k_len, topk, mask, batch=batch), self.dim // 2
        search.q[..., half:] = search.q[..., :half]
        search.k[:, 1::2, :half], search.k[:, 1::2, half:] = search.k[:, :-1:2, half:], search.k[:, :-1:2, :half]
        search.k_scale[:, 1::2] = search.k_scale[:, :-1:2]
        return search


class Search(NamedTuple):
    """One call's arguments."""

    indexer: Indexer
    q: torch.Tensor
    k: torch.Tensor
    weights: torch.Tensor
    k_scale: torch.Tensor | None
    topk: int
    mask: sw.Mask | None

    @property
    def scores(self):
        return exact_scores(self.q, self.k, self.weights, self.k_scale)

    @property
    def visible(self):
        return visibility(self.mask, self.q, self.k)

    def edited(self, **edits):
        """A copy with each named tensor passed through its function in float64, since e4m3 has few operations."""
        given = {name: getattr(self, name) for name in edits}
        return self._replace(
            **{name: edits[name](x.to(torch.float64, copy=True)).to(x.dtype) for name, x in given.items()}
        )

    def with_scores(self, scores):
        """Every row gives its keys these scores, [Sk]. Each product is 1, so a key's scale is its score."""
        weights = torch.zeros_like(self.weights)
        weights[:, :, 0] = 1
        k_scale = scores.to(self.k_scale).expand_as(self.k_scale).contiguous()
        first = torch.eye(self.indexer.dim, device=self.q.device)[0]
        return self.edited(q=lambda x: x.copy_(first), k=lambda x: x.copy_(first))._replace(
            weights=weights, k_scale=k_scale
        )

    def select(self, **options):
        options = {"k_scale": self.k_scale, "backend": self.indexer.backend} | options
        return sw.select_keys(self.q, self.k, self.weights, self.topk, self.mask, **options)

    def run(self, **options):
        with poisoned_allocations(integers=-7):
            return self.select(**options)

    def judge(self, got):
        assert_same_bits(got, best_keys(self.scores, self.visible, self.topk))
        return got

    def check(self):
        return self.judge(self.run())

    def judge_rounded(self, got):
        """A key that is left out may beat one that is taken by no more than rounding can move their two scores.

        That is a share of the sum of a score's terms' magnitudes: 2 ** -22 for sums in float32, and 2 ** -13 for
        those of FP8 tensor cores, which keep 14 bits.
        """
        (batch, q_len, _, _), k_len, visible = self.q.shape, self.k.shape[1], self.visible
        is_narrow = self.q.is_cuda and self.indexer.backend != "torch" and self.q.dtype == self.k.dtype == E4M3
        sizes = exact_scores(*(x if x is None else x.double().abs() for x in self[1:5]))
        scores, margins = self.scores, sizes * 2.0 ** (-13 if is_narrow else -22)
        is_taken = visible.new_zeros(batch, q_len, k_len + 1).scatter_(2, got.long() % (k_len + 1), True)[..., :k_len]
        assert_same_bits(got, best_keys(scores, is_taken & visible, self.topk))
        assert torch.equal(is_taken.sum(2), visible.sum(2).clamp(max=self.topk))
        worst_taken = (scores + margins).masked_fill(~is_taken, torch.inf).amin(2)
        best_left = (scores - margins).masked_fill(is_taken | ~visible, -torch.inf).amax(2)
        assert (worst_taken >= best_left).all()
        return got


TORCH = Indexer("torch", torch.float32, 4, 24)
TORCH_FP8 = TORCH._replace(dtype=E4M3)
TRITON = Indexer("triton", torch.float16, 24, 40)
TRITON_FP8 = Indexer("triton", E4M3, 32)
HOPPER = Indexer("hopper", torch.bfloat16, 32)
HOPPER_FP8 = Indexer("hopper", E4M3)

KERNELS = (TRITON, TRITON_FP8, HOPPER, HOPPER_FP8)
ON_A_GPU = tuple(indexer._replace(on="cuda") for indexer in KERNELS)

every_backend = over(TORCH, TRITON, HOPPER_FP8)
every_indexer = over(TORCH, TORCH_FP8, *KERNELS)
quick_on_torch = pytest.mark.slow_except("torch-")
