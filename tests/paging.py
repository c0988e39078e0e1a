"""An engine's step over hostile paged caches, and paged attention's accuracy contract as an assertion.

A GPU compiles kernels for each dtype, pair of dims and set of options, so tests take those from `SETUPS` and `KINDS`.
"""

from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

import spanwise as sw
from tests.helpers import Setup, alibi_bias, assert_accurate, over, poisoned_allocations

TORCH = Setup("torch", torch.float32, 64, 64)
TRITON = Setup("triton", torch.float16, 64, 64)
TRITON_BF16 = Setup("triton", torch.bfloat16, 128, 128)
HOPPER = TRITON_BF16._replace(backend="hopper")
SETUPS = (TORCH, TRITON, TRITON_BF16, HOPPER)
every_backend = over(*SETUPS)
on_a_gpu = over(TRITON_BF16, HOPPER)
portable = over(TORCH, TRITON)
"""These take any dims and strides."""

KINDS = ("plain", "options", "fp8", "fp8+options")
"""The options are sinks, a softcap and a draft mask. With them an FP8 cache's scales are tensors, and else numbers."""
every_kind = pytest.mark.parametrize("kind", KINDS)
none_and_all = pytest.mark.parametrize("kind", ["plain", "fp8+options"])

E4M3, DRAFT_SIZE = torch.float8_e4m3fn, 6


class Step(NamedTuple):
    setup: Setup
    requests: list
    """(queries, length) of each."""
    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    """[B, longest, kv_heads, dim] in q's dtype. For an FP8 cache, its numbers before their scale."""
    options: dict
    k_cache: torch.Tensor | None = None
    v_cache: torch.Tensor | None = None
    table: torch.Tensor | None = None
    lengths: torch.Tensor | None = None
    boundaries: torch.Tensor | None = None

    @property
    def tensors(self):
        return self.q, self.k_cache, self.v_cache, self.table, self.lengths

    def using(self, **options):
        return self._replace(options=self.options | options)


def _options(setup, kind, batch, heads, kv_heads, draft_size):
    options = {"k_scale": 0.023, "v_scale": 0.031} if "fp8" in kind else {}
    if "options" in kind:
        options = {name: x * (0.5 + torch.rand(kv_heads, device=setup.device)) for name, x in options.items()}
        draft_mask = torch.rand(batch, draft_size, draft_size, device=setup.device) < 0.6
        options |= {"sinks": setup.randn(heads).float(), "softcap": 2.5, "draft_mask": draft_mask}
    return options


def make_step(setup, requests, kind="plain", *, heads=4, kv_heads=2, page_size=16, padding=0, ragged=True, **options):
    """`padding` counts q's rows past the last boundary."""
    batch, counts, longest = len(requests), [n for n, _ in requests], max(length for _, length in requests)
    q = setup.randn(*((sum(counts) + padding,) if ragged else (batch, counts[0])), heads, setup.dim)
    keys, values = (setup.randn(batch, longest, kv_heads, dim) for dim in (setup.dim, setup.v_dim))
    if "fp8" in kind:
        keys, values = ((x * 40).to(E4M3).to(setup.dtype) for x in (keys, values))
    options = _options(setup, kind, batch, heads, kv_heads, DRAFT_SIZE if ragged else counts[0]) | options
    return paginated(Step(setup, requests, q, keys, values, options), page_size, E4M3 if "fp8" in kind else setup.dtype)


def paginated(step, page_size=None, dtype=None, sharding=(0, 1, 1)):
    """Lays out the step's keys and values, or those of one (rank, world size, interleave), in new shuffled pages.

    Every slot that no query can see holds NaN, and every table entry that leads only to such slots is wild.
    """
    page_size, dtype, device = page_size or step.k_cache.shape[1], dtype or step.k_cache.dtype, step.q.device
    (rank, size, interleave), window = sharding, step.options.get("window")
    counts, lengths = torch.tensor(step.requests).T
    own = torch.tensor([at for at in range(step.keys.shape[1]) if at // interleave % size == rank], dtype=torch.int64)
    is_seen = (own < lengths[:, None]) & (counts > 0)[:, None]
    if window is not None:
        is_seen &= own >= (lengths - counts - window)[:, None]
    request, local = is_seen.nonzero().T
    is_used = torch.zeros(len(lengths), len(own) // page_size + 2, dtype=torch.bool)
    is_used[request, local // page_size] = True
    pages = int(is_used.sum()) + 2
    # Page 0, with which engines pad their tables, is never in use.
    table = torch.tensor([-1, 2**31 - 1, 0, pages])[torch.randint(4, is_used.shape)]
    table[is_used] = torch.randperm(pages - 2) + 1
    caches = []
    for x in (step.keys, step.values):
        cache = x.new_full((pages, page_size, *x.shape[2:]), torch.nan)
        cache[table[request, local // page_size], local % page_size] = x[request, own[local]]
        caches.append(cache.to(dtype))
    table, lengths = table.int().to(device), lengths.int().to(device)
    boundaries = lengths.new_tensor([0, *accumulate(counts.tolist())]) if step.q.ndim == 3 else None
    return Step(*step[:6], *caches, table, lengths, boundaries)


def visibility(step, request):
    """bool [queries, length]."""
    (count, length), options = step.requests[request], step.options
    draft_mask, window = options.get("draft_mask"), options.get("window")
    own_place, place = torch.arange(length - count, length)[:, None], torch.arange(length)
    visible = place <= own_place if options.get("causal", True) else torch.ones(count, length, dtype=torch.bool)
    if draft_mask is not None and count <= draft_mask.shape[1]:
        held = min(count, length)
        visible[:, length - held :] = draft_mask[request % len(draft_mask), :count, count - held : count].cpu()
    return visible if window is None else visible & (place >= own_place - window)


def reference(step, q, keys, values, visible):
    """[1, T, H, v_dim] and [1, H, T], in the dtype of q, which is [T, H, dim]."""
    options, (tokens, heads, dim), kv_heads = step.options, q.shape, keys.shape[2]
    k_scale, v_scale = (
        torch.as_tensor(options.get(name, 1), dtype=torch.float64, device=q.device).reshape(-1, 1, 1, 1)
        for name in ("k_scale", "v_scale")
    )
    out, lse = q.new_zeros(tokens, heads, values.shape[3]), q.new_full((heads, tokens), -torch.inf)
    stop = 0
    for request, (count, length) in enumerate(step.requests):
        rows, stop = slice(stop, stop + count), stop + count
        if not count or not length:
            continue
        scores = torch.einsum("igrd,jgd->grij", q[rows].unflatten(1, (kv_heads, -1)), keys[request, :length])
        scores = (scores * (k_scale * options.get("scale", dim**-0.5))).to(q.dtype)
        if softcap := options.get("softcap"):
            scores = softcap * (scores / softcap).tanh()
        if (slopes := options.get("alibi_slopes")) is not None:
            bias = alibi_bias(slopes.expand(len(step.requests), -1)[request], count, length)
            scores = scores + bias.view(scores.shape).to(q.dtype)
        hidden = ~visible[request].to(q.device)
        scores = scores.masked_fill(hidden, -torch.inf)
        lse[:, rows] = scores.logsumexp(3).flatten(0, 1)
        weights = scores.softmax(3)
        if (sinks := options.get("sinks")) is not None:
            share = (lse[:, rows] - sinks.to(q.dtype)[:, None]).sigmoid()
            weights = weights * share.view(kv_heads, -1, count, 1)
        weights = weights.masked_fill(hidden.all(1, keepdim=True), 0)
        sums = torch.einsum("grij,jgd->grid", weights, values[request, :length]) * v_scale
        out[rows] = sums.flatten(0, 1).transpose(0, 1)
    return out[None], lse[None]


def assert_attends(got, step, visible=None):
    """`visible` stands in for each request's `visibility`."""
    (out, lse), (*batch, tokens, heads, _) = got, step.q.shape
    assert out.shape == (*step.q.shape[:-1], step.values.shape[3]) and lse.shape == (*batch, heads, tokens)
    visible = visible or [visibility(step, request) for request in range(len(step.requests))]
    assert_accurate(
        {"out": out.flatten(0, -3)[None], "lse": lse.movedim(-2, 0).flatten(1)[None]},
        lambda **tensors: reference(step, **tensors, visible=visible),
        {"q": step.q.flatten(0, -3), "keys": step.keys, "values": step.values},
        None,
    )


def attend(step, **options):
    options = {"cu_seqlens_q": step.boundaries, "backend": step.setup.backend} | step.options | options
    with poisoned_allocations():
        return sw.paged_attention(*step.tensors, **options)


def check(step, **options):
    """`options` are those that leave the true result as it is."""
    got = attend(step, **options)
    assert got[0].dtype == options.get("out_dtype", step.q.dtype)
    assert_attends(got, step)
    return got


def op_arguments(step, sharding=(0, 1, 1), out_dtype=None):
    """For the registered op. It takes a scale that is a number in another form, so the step must have none."""
    get, caches = step.options.get, (x.view(torch.uint8) if x.dtype == E4M3 else x for x in step.tensors[1:3])
    tensors = (step.boundaries, *map(get, ("draft_mask", "sinks", "k_scale", "v_scale")))
    rule = (get("causal", True), get("window"), get("scale", step.q.shape[-1] ** -0.5), get("softcap"), 1.0)
    options = (out_dtype or step.q.dtype, get("batch_invariant", False), *sharding, step.setup.backend)
    return step.q, *caches, step.table, step.lengths, *tensors, *rule, *options, get("alibi_slopes")


def raw_attend(step, sharding=(0, 1, 1), out_dtype=None):
    """The registered op, which checks no value even on the host, and can serve one rank of several."""
    with poisoned_allocations():
        return torch.ops.spanwise.paged_attention(*op_arguments(step, sharding, out_dtype))


def assert_same_bits(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert x.dtype == y.dtype and torch.equal(x.contiguous().view(torch.uint8), y.contiguous().view(torch.uint8))
