"""The transfers of one pass of ring attention: keys on their way out, and their gradients on the way back.

Two rounds and one crossing are under way while a stage runs. Ranks start their transfers in one order, which the
schedule fixes: NCCL runs a group's transfers one after another, so any other could deadlock.
"""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from spanwise._comm.link import Link, Transfer
from spanwise.attention._problem import Problem, allocate_keys, split_keys
from spanwise.context_parallel import _wire
from spanwise.context_parallel._schedule import Hop, Round, Schedule

UNDER_WAY = 2


class Fetches:
    def __init__(self, link: Link, schedule: Schedule, problem: Problem) -> None:
        """Starts what needs no wait."""
        self._link, self._schedule, self._own = link, schedule, problem
        self._due, self._started = deque(schedule.rounds), deque[Transfer]()
        self._held, self._lap = problem, 0
        self._crossing: Transfer | None = None
        while self._has_room() and self._due[0].lap == 0:
            self._start_round()
        self._start_crossing()

    def is_moving(self) -> bool:
        return any(transfer.waits for transfer in (*self._started, self._crossing) if transfer)

    def top_up(self) -> None:
        """Call it after a stage is launched: a new lap waits for its crossing."""
        while self._has_room():
            if self._crossing and self._due[0].lap != self._lap:
                k, v = split_keys(self._crossing.finish(), self._own.k, self._own.v)
                self._held, self._lap = self._own._replace(k=k, v=v), self._lap + 1
                self._start_round()
                self._start_crossing()
            else:
                self._start_round()

    def take(self) -> tuple[Tensor, Tensor]:
        """The next round's K and V."""
        return split_keys(self._started.popleft().finish(), self._own.k, self._own.v)

    def _has_room(self) -> bool:
        return bool(self._due) and len(self._started) < UNDER_WAY

    def _start(self, source: Problem, hop: Hop) -> Transfer:
        outgoing = _wire.pack(source, hop.slots, sum(hop.sends))
        incoming = allocate_keys(source.k, source.v, sum(hop.receives), source.k.dtype)
        return self._link.start(outgoing, incoming, hop.sends, hop.receives, pairwise=self._schedule.pairwise)

    def _start_round(self) -> None:
        self._started.append(self._start(self._held, self._due.popleft().hop))

    def _start_crossing(self) -> None:
        hop = self._schedule.crossings.get(self._lap + 1)
        self._crossing = hop and self._start(self._own, hop)


class _Return(NamedTuple):
    transfer: Transfer
    slots: Tensor


class Returns:
    """Adds what comes back to `sums`, this rank's own. A gateway first sums a lap's, and returns that."""

    def __init__(self, link: Link, schedule: Schedule, problem: Problem, sums: Tensor) -> None:
        self._link, self._schedule, self._problem, self._sums = link, schedule, problem, sums
        self._rounds = deque[tuple[Round, _Return]]()
        self._crossing: _Return | None = None
        self._held_sums: Tensor | None = None

    def is_moving(self) -> bool:
        in_rounds = (each for _, each in self._rounds)
        return any(each.transfer.waits for each in (*in_rounds, self._crossing) if each)

    def start(self, round: Round, gradients: Tensor) -> None:
        if len(self._rounds) == UNDER_WAY:
            self._finish_round()
        self._rounds.append((round, self._start(round.hop, gradients)))

    def start_last_crossing(self) -> None:
        while self._schedule.crossings and self._rounds:
            self._finish_round()

    def finish(self, grads: tuple[Tensor, Tensor]) -> None:
        """Rounds the totals into dK and dV."""
        while len(self._rounds) > 1:
            self._finish_round()
        self._add(self._crossing or self._rounds[0][1], self._sums, grads)

    def _start(self, hop: Hop, gradients: Tensor) -> _Return:
        incoming = allocate_keys(self._problem.k, self._problem.v, sum(hop.sends), gradients.dtype)
        transfer = self._link.start(gradients, incoming, hop.receives, hop.sends, pairwise=self._schedule.pairwise)
        return _Return(transfer, hop.slots)

    def _add(self, returned: _Return, sums: Tensor, grads: tuple[Tensor, Tensor] | None = None) -> None:
        _wire.add_returned(self._problem, sums, returned.transfer.finish(), returned.slots, grads)

    def _finish_round(self) -> None:
        problem, (round, returned) = self._problem, self._rounds.popleft()
        if round.lap == 0:
            return self._add(returned, self._sums)
        crossing = self._schedule.crossings[round.lap]
        if self._held_sums is None:
            self._held_sums = allocate_keys(problem.k, problem.v, sum(crossing.receives), self._sums.dtype).zero_()
        self._add(returned, self._held_sums)
        if round.ends_lap:
            if self._crossing:
                self._add(self._crossing, self._sums)
            self._crossing, self._held_sums = self._start(crossing, self._held_sums), None
