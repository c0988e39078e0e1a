"""The loss on a GPU, a chunk of queries at a time. Every step walks the rows' lists, dense or not."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from spanwise._selections.chunks import Chunk, chunks
from spanwise._selections.lists import Lists, make_lists, rows_with_lists
from spanwise._selections.records import rows_with_records
from spanwise.indexer._denominators import log_denominators
from spanwise.indexer._problem import Gradients, Loss
from spanwise.indexer._triton._divergence import diverge
from spanwise.indexer._triton._gradients import differentiate
from spanwise.indexer._triton._reductions import Reduction
from spanwise.platform._target import Target

_CHUNK_BYTES = 2**30


class _Keys(NamedTuple):
    """[B * Sk, heads, dim]."""

    indexed: Tensor
    attended: Tensor


def _keys(problem: Loss, attends: bool = True) -> _Keys:
    """Each is a copy if no one stride leads through its keys."""
    return _Keys(problem.index_k.flatten(0, 1)[:, None], problem.k[: None if attends else 0].flatten(0, 1))


class Trainer(NamedTuple):
    reduce: Callable[[Target, Reduction, Tensor, Tensor, Lists, Tensor | None, float], Tensor]
    """The one step that a back end may have its own kernel for."""
    fewest_heads: int
    """Of its blocks."""

    def loss(self, problem: Loss, losses: Tensor, dscores: Tensor | None) -> None:
        keys, selection = _keys(problem), problem.selection
        for chunk in chunks(problem.q, self._most_rows(problem)):
            lists, saved = make_lists(selection, chunk), None if dscores is None else chunk.of(dscores)
            self._diverge(problem, keys, chunk, lists, chunk.of(losses), saved)

    def loss_backward(self, problem: Loss, dscores: Tensor | None, dlosses: Tensor, grads: Gradients) -> None:
        assert problem.target is not None
        keys, most_rows = _keys(problem, dscores is None), self._most_rows(problem)
        selection, adds = problem.selection, not problem.options.deterministic
        if not adds:
            most_rows = min(most_rows, rows_with_records(selection, 1, problem.index_k.shape[2]))
        for chunk in chunks(problem.q, most_rows):
            lists = make_lists(selection, chunk)
            if dscores is None:
                slopes = dlosses.new_empty(lists.slots.shape)
                self._diverge(problem, keys, chunk, lists, dlosses.new_empty(len(slopes)), slopes)
            else:
                slopes = chunk.of(dscores)
            inputs = (chunk.of(problem.weights), slopes, chunk.of(dlosses))
            own = Gradients(chunk.of(grads.q), grads.k, chunk.of(grads.weights))
            differentiate(problem.target, chunk.of(problem.index_q), keys.indexed, lists, inputs, own, adds)

    def _most_rows(self, problem: Loss) -> int:
        """A row has a sum for each block of heads. Its q is copied if no one stride leads through a chunk's rows."""
        (heads, dim), kv_heads, selection = problem.q.shape[2:], problem.k.shape[2], problem.selection
        blocks = kv_heads + (heads + problem.index_q.shape[2]) // self.fewest_heads + 2
        row = 4 * blocks * selection.width + problem.q.itemsize * heads * dim
        return min(_CHUNK_BYTES // row, rows_with_lists(selection))

    def _diverge(
        self, problem: Loss, keys: _Keys, chunk: Chunk, lists: Lists, losses: Tensor, dscores: Tensor | None
    ) -> None:
        target, q, scale = problem.target, chunk.of(problem.q), problem.options.scale
        assert target is not None
        if problem.lse is None:
            lse = self.reduce(target, "lse", q, keys.attended, lists, None, scale)
        else:
            lse = chunk.of(problem.lse.mT)
        lse = log_denominators(lse, None if problem.other_lse is None else chunk.of(problem.other_lse.mT))
        targets = self.reduce(target, "target", q, keys.attended, lists, lse.contiguous(), scale)
        weights = chunk.of(problem.weights).contiguous()
        scores = self.reduce(target, "score", chunk.of(problem.index_q), keys.indexed, lists, weights, 1.0)
        diverge(targets, scores, lists.counts, losses, dscores)
