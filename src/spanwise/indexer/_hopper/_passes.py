"""The `hopper` back end's entry."""

from spanwise.indexer._hopper._reductions import reduce
from spanwise.indexer._hopper._scores import score
from spanwise.indexer._hopper._top_k import top_k
from spanwise.indexer._triton._append import append
from spanwise.indexer._triton._loss import Trainer
from spanwise.indexer._triton._select import Selector

__all__ = ["append", "loss", "loss_backward", "select_keys", "select_slots"]

_selector, _trainer = Selector(score, top_k), Trainer(reduce, 64)
select_keys, select_slots = _selector.select_keys, _selector.select_slots
loss, loss_backward = _trainer.loss, _trainer.loss_backward
