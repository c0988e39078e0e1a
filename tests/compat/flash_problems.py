"""FlashAttention's rules written out one request at a time, and hostile caches for `flash_attn_with_kvcache`."""

import itertools
import random
from typing import NamedTuple

import torch

from spanwise.testing._reference import dense_attention
from tests.helpers import alibi_bias, assert_accurate

E4M3 = torch.float8_e4m3fn
HEADS, KV_HEADS, DIM = 4, 2, 32
RULES = {
    "full": {},
    "causal": {"causal": True},
    "left": {"window_size": (3, -1)},
    "right": {"window_size": (-1, 2)},
    "both": {"window_size": (4, 1), "softmax_scale": 0.3},
    "causal-window": {"causal": True, "window_size": (2, 5), "softcap": 1.5},
}
CHUNKED = {
    "chunk": {"attention_chunk": 5},
    "causal-chunk": {"attention_chunk": 4, "causal": True},
    "window-chunk": {"attention_chunk": 7, "window_size": (3, 2)},
}


def ints(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def boundaries(counts, device="cpu"):
    return ints(itertools.accumulate(counts, initial=0), device)


def visibility(queries, keys, causal=False, window_size=(-1, -1), attention_chunk=0, **others):
    position, key = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((key >= position - left) | (left < 0)) & ((key <= position + right) | (right < 0))
    return visible & (position // attention_chunk == key // attention_chunk) if attention_chunk else visible


def attend_densely(q, k, v, visible, softmax_scale=None, softcap=None, bias=None, **others):
    bias = None if bias is None else bias.to(q.device)
    return dense_attention(q, k, v, visible.to(q.device)[None, None], scale=softmax_scale, softcap=softcap, bias=bias)


def with_bias(rule, q_counts, k_counts, padding=(0, 0)):
    """For `attend_densely` on one row of all the requests."""
    if "alibi_slopes" not in rule:
        return rule
    blocks = list(map(alibi_bias, rule["alibi_slopes"].cpu().expand(len(q_counts), -1), q_counts, k_counts))
    bias = [torch.block_diag(*(block[head] for block in blocks), torch.zeros(padding)) for head in range(HEADS)]
    return rule | {"bias": torch.stack(bias)}


def from_version_2(lse):
    assert not (lse == -torch.inf).any()
    return lse.masked_fill(lse == torch.inf, -torch.inf)


def descaled(x, descale, counts):
    """[1, tokens, heads, dim] times its request's and its KV head's descale."""
    by_token = descale.repeat_interleave(torch.tensor(counts, device=x.device), 0)
    return (x * by_token.repeat_interleave(x.shape[2] // descale.shape[1], 1)[..., None]).to(x.dtype)


def rotated(x, cos, sin, positions, interleaved):
    """As complex numbers. `x` is [tokens, heads, dim]."""
    pairs, result = cos.shape[1], x.clone()
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double())
    turned *= torch.complex(cos.double(), sin.double())[positions, None]
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


class Case(NamedTuple):
    """An int for `queries` or `new` makes that a batch, and a tuple makes it ragged, with two tokens of padding."""

    queries: int | tuple[int, ...] = 6
    new: int | tuple[int, ...] | None = 6
    cached: tuple[int, ...] = (17, 0, 26)
    page_size: int | None = None
    has_batch_idx: bool = False
    leftpad: tuple[int, ...] | None = None
    rotary_dim: int = 0
    interleaved: bool = True
    rotary_seqlens: tuple[int, ...] | None = None
    heads_first: bool = False
    v_dim: int = DIM
    dtype: torch.dtype = torch.float32


class Step:
    """One call's arguments under FlashAttention 3's names. Unused slots hold NaN, and unused table entries -1."""

    ROOM = 32

    def __init__(self, case, rule, device="cpu"):
        self.case, self.rule, self.device, batch = case, rule, device, len(case.cached)
        self.q_counts, self.new_counts = (x if isinstance(x, tuple) else (x or 0,) * batch for x in case[:2])
        self.leftpad, self.page_size = case.leftpad or (0,) * batch, case.page_size or self.ROOM
        self.rows = random.sample(range(batch + 2), batch) if case.has_batch_idx else range(batch)
        rows, width = batch + 2 * case.has_batch_idx, self.ROOM // self.page_size
        self.table = (torch.randperm if case.page_size else torch.arange)(rows * width).view(rows, width)
        given = {"q": self._tokens(case.queries, HEADS, DIM), "cache_seqlens": ints(case.cached)}
        for name, dim in (("k", DIM), ("v", case.v_dim)):
            cache = torch.full((rows * width, self.page_size, KV_HEADS, dim), torch.nan)
            for request, (start, stop) in enumerate(zip(self.leftpad, case.cached, strict=True)):
                cache[self.places(request, start, stop)] = torch.randn(stop - start, KV_HEADS, dim)
            cache = cache.transpose(1, 2).contiguous().transpose(1, 2) if case.heads_first else cache
            given[f"{name}_cache"] = cache.to(case.dtype)
            given[name] = None if case.new is None else self._tokens(case.new, KV_HEADS, dim)
        if case.page_size:
            given["page_table"] = torch.full_like(self.table, -1).int()
            for request, row in enumerate(self.rows):
                end = case.cached[request] + self.new_counts[request]
                used = torch.arange(self.leftpad[request], end) // self.page_size
                given["page_table"][row, used] = self.table[row, used].int()
        if case.rotary_dim:
            angles = torch.rand(self.ROOM, case.rotary_dim // 2) * 6
            given |= {"rotary_cos": angles.cos().to(case.dtype), "rotary_sin": angles.sin().to(case.dtype)}
        if case.dtype == E4M3:
            given |= {f"{name}_descale": torch.rand(batch, KV_HEADS) + 0.5 for name in "qkv"}
        for name, counts in (("cu_seqlens_q", case.queries), ("cu_seqlens_k_new", case.new)):
            given[name] = boundaries(counts) if isinstance(counts, tuple) else None
        lists = {"cache_leftpad": case.leftpad, "rotary_seqlens": case.rotary_seqlens}
        lists["cache_batch_idx"] = self.rows if case.has_batch_idx else None
        given |= {name: ints(x) for name, x in lists.items() if x}
        self.arguments = {name: x.to(device) for name, x in given.items() if x is not None} | rule
        self.arguments |= {"rotary_interleaved": case.interleaved, "return_softmax_lse": True}
        if isinstance(case.queries, tuple):
            self.arguments["max_seqlen_q"] = max(case.queries)
        self.before = [given[name].clone() for name in ("k_cache", "v_cache")]

    def _tokens(self, counts, heads, dim):
        leading = (sum(counts) + 2,) if isinstance(counts, tuple) else (len(self.case.cached), counts)
        return torch.randn(*leading, heads, dim).to(self.case.dtype)

    def places(self, request, start, stop):
        positions = torch.arange(start, stop)
        return self.table[self.rows[request], positions // self.page_size], positions % self.page_size

    def in_version_2(self):
        return {"block_table" if name == "page_table" else name: x for name, x in self.arguments.items()}

    def caches(self):
        return [self.arguments[name].cpu() for name in ("k_cache", "v_cache")]

    def assert_untouched(self):
        torch.testing.assert_close(self.caches(), self.before, rtol=0, atol=0, equal_nan=True)

    def _rows(self, name, counts, dtype, advances=True):
        """q, k or v as [tokens, heads, dim], rotated where it should be."""
        x = self.arguments[name].cpu().flatten(0, -3)[: sum(counts)].to(dtype)
        if not self.case.rotary_dim or name == "v":
            return x
        firsts = self.case.rotary_seqlens or self.case.cached
        positions = [first + index * advances for first, n in zip(firsts, counts, strict=True) for index in range(n)]
        cos, sin = (self.arguments[f"rotary_{part}"].cpu() for part in ("cos", "sin"))
        return rotated(x, cos, sin, positions, self.case.interleaved)

    def _assert_appended(self):
        for name, cache, before in zip("kv", self.caches(), self.before, strict=True):
            expected, tolerance = before.double(), 0.0
            if self.case.new is not None:
                for request, tokens in enumerate(
                    self._rows(name, self.new_counts, torch.float64).split(self.new_counts)
                ):
                    start = self.case.cached[request]
                    expected[self.places(request, start, start + len(tokens))] = tokens
            if name == "k" and self.case.rotary_dim:
                tolerance = torch.finfo(cache.dtype).eps
            torch.testing.assert_close(cache.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)

    def check(self, out, lse):
        """The caches hold the new tokens and no other change, and the results are attention on what they hold."""
        self._assert_appended()
        dtype, total = torch.bfloat16 if self.case.dtype == E4M3 else self.case.dtype, sum(self.q_counts)
        ends = [cached + new for cached, new in zip(self.case.cached, self.new_counts, strict=True)]
        places = [self.places(request, self.leftpad[request], end) for request, end in enumerate(ends)]
        k_counts = [len(pages) for pages, _ in places]
        k, v = (torch.cat([cache.to(dtype)[each] for each in places])[None] for cache in self.caches())
        advances = any(name in self.rule for name in ("causal", "window_size", "attention_chunk"))
        q = self._rows("q", self.q_counts, dtype, advances)[None]
        visible = torch.block_diag(*(visibility(*n, **self.rule) for n in zip(self.q_counts, k_counts, strict=True)))

        assert out.dtype == dtype and out.shape == (*self.arguments["q"].shape[:-1], self.case.v_dim)
        if out.ndim == 4:
            assert lse.shape == (len(out), HEADS, out.shape[1])
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        assert not out[total:].any() and (lse[:, total:] == -torch.inf).all()
        got = {"out": out[None, :total].cpu(), "lse": lse[None, :, :total].cpu()}
        descales = [self.arguments[f"{name}_descale"].cpu() for name in "qkv" if self.case.dtype == E4M3]
        assert_attends(
            got, q, k, v, visible, with_bias(self.rule, self.q_counts, k_counts), descales, self.q_counts, k_counts
        )


def assert_attends(got, q, k, v, visible, rule, descales, q_counts, k_counts):
    """Of [1, tokens, heads, dim]. Descales round q to 16 bits, so the LSE is held to that of the rounded q."""
    if descales:
        q = descaled(q, descales[0] * descales[1], q_counts)

    def reference(q, k, v):
        return attend_densely(q, k, descaled(v, descales[2], k_counts) if descales else v, visible, **rule)

    assert_accurate(got, reference, {"q": q, "k": k, "v": v}, None)
