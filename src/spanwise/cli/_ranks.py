"""A placement in words: who holds what, with each rank's work and traffic."""

from typing import NamedTuple

import numpy as np

from spanwise.context_parallel._balance import balance
from spanwise.context_parallel._layout import Ints, Layout, padded_layout
from spanwise.context_parallel._profile import imbalance, profile_of
from spanwise.context_parallel._routes import find_routes
from spanwise.context_parallel._shard import runs_of
from spanwise.masks._mask import Mask

_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+="
MOST_RANKS = len(_SYMBOLS)
_STRIP_CELLS = 72


class Placed(NamedTuple):
    layout: Layout
    pairs_before: Ints
    counts: Ints
    """[W, W]: the keys that each rank sends to each."""

    def owners(self, cells: int) -> Ints:
        """The rank at the middle of each of that many equal stretches."""
        middles = (2 * np.arange(cells) + 1) * self.layout.length // (2 * cells)
        return self.layout.ranks[self.layout.edges.searchsorted(middles, "right") - 1]

    def summary(self) -> str:
        all_gather = max(self.layout.length * (self.layout.world_size - 1), 1)
        return (
            f"the busiest rank has {imbalance(self.pairs_before, self.layout):.2f}x the mean work, "
            f"and {self.counts.sum() / all_gather:.0%} of an all-gather's keys travel"
        )

    def cells(self) -> list[tuple[str, ...]]:
        """A table: its heading, then a row for each rank."""
        pairs, tokens = (self.layout.totals(x) for x in (self.pairs_before, np.arange(self.layout.length + 1)))
        columns = zip(tokens, pairs / max(pairs.sum(), 1), self.counts.sum(1), self.counts.sum(0), strict=True)
        rows = [
            (f"{r}", f"{n:,}", f"{work:.1%}", f"{out:,}", f"{back:,}") for r, (n, work, out, back) in enumerate(columns)
        ]
        return [("rank", "tokens", "work", "keys sent", "received"), *rows]

    def table(self) -> str:
        return "\n".join(f"{rank:>4}{''.join(cell.rjust(13) for cell in others)}" for rank, *others in self.cells())

    def strip(self) -> str:
        return "".join(_SYMBOLS[rank] for rank in self.owners(min(_STRIP_CELLS, self.layout.length)))


def placements(mask: Mask, world_size: int) -> dict[str, Placed]:
    """What `place` gives, and for comparison the two fixed placements."""
    profile = profile_of(mask)
    layouts = {"place": balance([profile], world_size)}
    layouts |= {name: padded_layout(mask.shape[2], world_size, n) for name, n in (("contiguous", 1), ("zigzag", 2))}
    return {
        name: Placed(layout, profile.pairs_before, find_routes(mask, layout, runs_of(layout, mask.device)).counts)
        for name, layout in layouts.items()
    }


def as_text(placed: dict[str, Placed]) -> str:
    summaries = "\n".join(f"{name:<11}{each.summary()}" for name, each in placed.items())
    return (
        f"Who holds each token, first to last:\n{placed['place'].strip()}\n\n{placed['place'].table()}\n\n{summaries}"
    )
