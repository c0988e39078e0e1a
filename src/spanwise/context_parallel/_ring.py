"""Ring attention, as `ring` and `gather`: rows stay put, K and V come to them in rounds, and dK and dV go back.

Two rounds are under way while a stage runs. Ranks start their transfers in one order, which the schedule fixes: NCCL
runs a group's transfers one after another, so any other could deadlock.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._comm.link import Link, Transfer
from spanwise.attention._problem import Backend, Gradients, Origin, Partial, Problem, Stage, allocate_keys, split_keys
from spanwise.context_parallel import _wire
from spanwise.context_parallel._schedule import Keys, Round, Schedule

_UNDER_WAY = 2


class Ring(NamedTuple):
    """Has a back end's `forward` and `backward`, for a problem that holds this rank's tensors."""

    kernels: Backend
    link: Link
    schedule: Schedule
    spare_sms: int

    def _stage(self, whole: Problem, keys: Keys, k: Tensor, v: Tensor, is_overlapped: bool) -> Problem:
        target, origin = whole.target, None
        if target and is_overlapped:
            target = dataclasses.replace(target, sm_count=max(target.sm_count - self.spare_sms, 1))
        if whole.uses_origin:
            heads = torch.arange(whole.q.shape[2], dtype=torch.int32, device=k.device)
            origin = Origin(heads, self.schedule.own.positions.int(), keys.positions.int())
        return whole._replace(k=k, v=v, plan=keys.plan, target=target, origin=origin)

    def _fetch(self, problem: Problem, round: Round) -> Transfer:
        outgoing = _wire.pack(problem, round.slots, sum(round.sends))
        incoming = allocate_keys(problem.k, problem.v, sum(round.receives), problem.k.dtype)
        return self.link.start(outgoing, incoming, round.sends, round.receives, pairwise=self.schedule.pairwise)

    def _first_fetches(self, problem: Problem) -> deque[Transfer]:
        return deque(self._fetch(problem, round) for round in self.schedule.rounds[:_UNDER_WAY])

    def _fetch_ahead(self, problem: Problem, fetches: deque[Transfer], finished: int) -> None:
        if finished + _UNDER_WAY < len(self.schedule.rounds):
            fetches.append(self._fetch(problem, self.schedule.rounds[finished + _UNDER_WAY]))

    def _arrived(self, problem: Problem, round: Round, fetch: Transfer, is_overlapped: bool) -> Problem | None:
        wire = fetch.finish()
        return round.keys and self._stage(problem, round.keys, *split_keys(wire, problem.k, problem.v), is_overlapped)

    def forward(self, problem: Problem, result: Partial, sinks: Tensor | None) -> None:
        rounds, partial = self.schedule.rounds, result
        fetches = self._first_fetches(problem)
        if result.out.dtype != result.lse.dtype and any(round.keys for round in rounds):
            partial = Partial(result.lse.new_empty(result.out.shape), result.lse)
        own = self._stage(problem, self.schedule.own, problem.k, problem.v, _is_moving(fetches))
        self.kernels.forward(own, partial, sinks)
        for index, round in enumerate(rounds):
            if stage := self._arrived(problem, round, fetches.popleft(), _is_moving(fetches)):
                self.kernels.forward(stage, partial, None, resume=True)
            del stage
            self._fetch_ahead(problem, fetches, index)
        if partial is not result:
            result.out.copy_(partial.out)

    def backward(
        self, problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients
    ) -> Tensor:
        if not self.schedule.rounds:
            own = self._stage(problem, self.schedule.own, problem.k, problem.v, is_overlapped=False)
            return self.kernels.backward(own, result, dout, dlse, grads)
        sums = allocate_keys(problem.k, problem.v, problem.k.shape[1], result.lse.dtype)
        returns = deque[tuple[Transfer, Round]]()
        stages = self._backward_stages(problem, self._first_fetches(problem), returns, sums)
        delta = self.kernels.backward_in_stages(stages, result, dout, dlse, grads.q)
        while returns:
            transfer, round = returns.popleft()
            _wire.add_returned(problem, sums, transfer.finish(), round.slots, None if returns else grads[1:])
        return delta

    def _backward_stages(
        self, problem: Problem, fetches: deque[Transfer], returns: deque[tuple[Transfer, Round]], sums: Tensor
    ) -> Iterator[Stage]:
        """Leaves the last returns under way. Keys are fetched again, since saving them would undo the sharding."""
        k, v, rounds = problem.k, problem.v, self.schedule.rounds
        first, *others = self.schedule.parts
        cut = first.plan.k_len
        yield Stage(self._stage(problem, first, k[:, :cut], v[:, :cut], _is_moving(fetches)), sums[:cut])

        # In a long ring, gradients come back before the last of this rank's own keys have had their turn.
        is_long = len(rounds) > _UNDER_WAY
        if is_long:
            sums[cut:].zero_()
        for index, round in enumerate(rounds):
            outgoing = allocate_keys(k, v, sum(round.receives), sums.dtype)
            fetch = fetches.popleft()
            if stage := self._arrived(problem, round, fetch, _is_moving([*fetches, *(each for each, _ in returns)])):
                yield Stage(stage, outgoing)
            del stage, fetch
            if len(returns) == _UNDER_WAY:
                _wire.add_returned(problem, sums, returns[0][0].finish(), returns.popleft()[1].slots)
            incoming = allocate_keys(k, v, sum(round.sends), sums.dtype)
            transfer = self.link.start(outgoing, incoming, round.receives, round.sends, pairwise=self.schedule.pairwise)
            returns.append((transfer, round))
            self._fetch_ahead(problem, fetches, index)

        for last in others:
            own = torch.empty_like(sums[cut:]) if is_long else sums[cut:]
            yield Stage(
                self._stage(problem, last, k[:, cut:], v[:, cut:], _is_moving(each for each, _ in returns)), own
            )
            if is_long:
                sums[cut:] += own


def _is_moving(transfers: Iterable[Transfer]) -> bool:
    return any(transfer.waits for transfer in transfers)
