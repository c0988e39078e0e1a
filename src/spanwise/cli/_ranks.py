"""A placement in words: who holds what, with each rank's work and traffic."""

from typing import NamedTuple

import numpy as np

from spanwise.context_parallel._balance import balance
from spanwise.context_parallel._layout import Ints, Layout, padded_layout
from spanwise.context_parallel._profile import imbalance, pairs_before
from spanwise.context_parallel._traffic import between_nodes, traffic_under
from spanwise.masks._mask import Mask

_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+="
MOST_RANKS = len(_SYMBOLS)
_STRIP_CELLS = 72


class Placed(NamedTuple):
    layout: Layout
    pairs: Ints
    """[W]: each rank's."""
    counts: Ints
    """[W, W]: the keys that each rank sends to each."""

    def owners(self, cells: int) -> Ints:
        """The rank at the middle of each of that many equal stretches."""
        middles = (2 * np.arange(cells) + 1) * self.layout.length // (2 * cells)
        return self.layout.ranks[self.layout.edges.searchsorted(middles, "right") - 1]

    def crossing(self) -> Ints:
        return between_nodes(self.counts, self.layout.node_size)

    def summary(self) -> str:
        all_gather = max(self.layout.length * (self.layout.world_size - 1), 1)
        return (
            f"the busiest rank has {imbalance(self.pairs):.2f}x the mean work, "
            f"and {self.counts.sum() / all_gather:.0%} of an all-gather's keys travel"
        ) + f"; {self.crossing().sum():,} cross between nodes" * (self.layout.nodes > 1)

    def cells(self) -> list[tuple[str, ...]]:
        """A table: its heading, then a row for each rank."""
        pairs, tokens = self.pairs, self.layout.totals(np.arange(self.layout.length + 1))
        ranks = np.arange(self.layout.world_size)
        columns = {"rank": ranks, "tokens": tokens, "work": pairs / max(pairs.sum(), 1)}
        columns |= {"keys sent": self.counts.sum(1), "received": self.counts.sum(0)}
        if self.layout.nodes > 1:
            columns |= {"node": ranks // self.layout.node_size, "sent off it": self.crossing().sum(1)}
        texts = [[name, *(f"{x:.1%}" if name == "work" else f"{x:,}" for x in xs)] for name, xs in columns.items()]
        return list(zip(*texts, strict=True))

    def table(self) -> str:
        return "\n".join(f"{rank:>4}{''.join(cell.rjust(13) for cell in others)}" for rank, *others in self.cells())

    def strips(self) -> str:
        ranks = self.owners(min(_STRIP_CELLS, self.layout.length))
        strips = {"Who holds each token, first to last": ranks}
        if self.layout.nodes > 1:
            strips[f"On which node of {self.layout.node_size} ranks"] = ranks // self.layout.node_size
        return "\n".join(f"{title}:\n{''.join(_SYMBOLS[x] for x in strip)}" for title, strip in strips.items())


def placements(mask: Mask, world_size: int, node_size: int) -> dict[str, Placed]:
    """What `place` gives, and for comparison the two fixed placements."""
    pairs = pairs_before(mask).cpu().numpy()
    layouts = {"place": balance([mask], world_size, node_size).layout}
    for name, sweeps in (("contiguous", 1), ("zigzag", 2)):
        layouts[name] = padded_layout(mask.shape[2], world_size, sweeps).on_nodes(node_size)
    return {
        name: Placed(layout, layout.totals(pairs), traffic_under(mask, layout).moved())
        for name, layout in layouts.items()
    }


def as_text(placed: dict[str, Placed]) -> str:
    summaries = "\n".join(f"{name:<11}{each.summary()}" for name, each in placed.items())
    return f"{placed['place'].strips()}\n\n{placed['place'].table()}\n\n{summaries}"
