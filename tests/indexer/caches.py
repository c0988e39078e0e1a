"""Paged caches of an indexer's keys, laid out here with no code of the library's."""

from typing import NamedTuple

import torch

import spanwise as sw
from tests.helpers import poisoned_allocations
from tests.indexer.searches import E4M3, Search, assert_same_bits, best_keys

UNUSED = 0xFF
"""NaN, both as e4m3 and as the bytes of a float32."""
WILD = (-1, -(2**31), 2**31 - 1, 10**6)


def new_cache(pages, page_size, dim, device, padding=0):
    """`padding` bytes follow each page."""
    memory = torch.full((pages, page_size * (dim + 4) + padding), UNUSED, dtype=torch.uint8, device=device)
    return memory[:, : page_size * (dim + 4)].unflatten(1, (page_size, 1, dim + 4))


def store(cache, slots, k, k_scale):
    """Of [n] slots, e4m3 [n, dim] and float32 [n]."""
    page_size, dim = cache.shape[1], k.shape[1]
    flat, pages, offsets = cache.flatten(1), slots[:, None] // page_size, slots[:, None] % page_size
    channels = torch.arange(dim, device=cache.device)
    flat[pages, offsets * dim + channels] = k.view(torch.uint8)
    flat[pages, page_size * dim + offsets * 4 + channels[:4]] = k_scale.contiguous().view(torch.uint8).view(-1, 4)


def random_table(batch, width, device):
    """The first page and the last are in no sequence, since a kernel that clamps a wild entry would read those."""
    return (torch.randperm(batch * width, device=device) + 1).view(batch, width).int()


def slots_of(table, page_size, keys):
    """Of [B, ...] keys. A negative one stays -1."""
    flat = keys.flatten(1).long().clamp(min=0)
    slots = table.gather(1, flat // page_size) * page_size + flat % page_size
    return slots.view_as(keys).masked_fill(keys < 0, -1)


class Paged(NamedTuple):
    """One call's arguments, and the same keys without pages."""

    search: Search
    cache: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor

    @property
    def visible(self):
        counts, tokens = self.lengths, self.search.q.shape[1]
        if counts.ndim == 1:
            counts = counts[:, None] - tokens + 1 + torch.arange(tokens, device=counts.device)
        return torch.arange(self.search.k.shape[1], device=counts.device) < counts[..., None]

    def as_slots(self, keys):
        return slots_of(self.table, self.cache.shape[1], keys).int()

    def run(self):
        indexer, q, _, weights, _, topk, _ = self.search
        with poisoned_allocations(integers=-7):
            return sw.select_slots(q, self.cache, weights, self.table, self.lengths, topk, backend=indexer.backend)

    def judge(self, got):
        assert_same_bits(got, self.as_slots(best_keys(self.search.scores, self.visible, self.search.topk)))
        return got

    def check(self):
        return self.judge(self.run())


def paged(search, lengths, page_size=64, padding=0):
    """Every slot past a sequence's length holds NaN, and every entry of the table past it is wild."""
    (batch, k_len, dim), device = search.k.shape, search.k.device
    search, lengths = search._replace(k=search.k.to(E4M3)), torch.as_tensor(lengths, dtype=torch.int32, device=device)
    longest = lengths[:, None] if lengths.ndim == 1 else lengths.amax(1, keepdim=True)
    table = random_table(batch, k_len // page_size + 2, device)
    cache, keys = new_cache(table.numel() + 2, page_size, dim, device, padding), torch.arange(k_len, device=device)
    is_held = keys < longest
    held = search.k.view(torch.uint8)[is_held]
    store(cache, slots_of(table, page_size, keys.expand(batch, -1))[is_held], held, search.k_scale[is_held])
    is_used = torch.arange(table.shape[1], device=device) * page_size < longest
    wild = table.new_tensor(WILD)[torch.randint(len(WILD), table.shape)]
    return Paged(search, cache, torch.where(is_used, table, wild), lengths)


def draw_paged(indexer, tokens, lengths, topk, page_size=64, padding=0):
    most = max(int(torch.as_tensor(lengths).max()), 1)
    return paged(indexer.draw(tokens, most, topk, batch=len(lengths)), lengths, page_size, padding)
