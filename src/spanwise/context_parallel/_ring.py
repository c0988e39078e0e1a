"""Ring attention, as `ring` and `gather`: rows stay put, K and V come to them in rounds, and dK and dV go back."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanwise._comm.link import Link
from spanwise.attention._problem import Backend, Gradients, Origin, Partial, Problem, Stage, allocate_keys
from spanwise.context_parallel._schedule import Keys, Schedule
from spanwise.context_parallel._transfers import UNDER_WAY, Fetches, Returns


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

    def forward(self, problem: Problem, result: Partial, sinks: Tensor | None) -> None:
        rounds, partial = self.schedule.rounds, result
        fetches = Fetches(self.link, self.schedule, problem)
        if result.out.dtype != result.lse.dtype and any(round.keys for round in rounds):
            partial = Partial(result.lse.new_empty(result.out.shape), result.lse)
        own = self._stage(problem, self.schedule.own, problem.k, problem.v, fetches.is_moving())
        self.kernels.forward(own, partial, sinks)
        for round in rounds:
            fetches.top_up()
            arrived = fetches.take()
            if round.keys:
                self.kernels.forward(
                    self._stage(problem, round.keys, *arrived, fetches.is_moving()), partial, None, resume=True
                )
            del arrived
        if partial is not result:
            result.out.copy_(partial.out)

    def backward(
        self, problem: Problem, result: Partial, dout: Tensor, dlse: Tensor | None, grads: Gradients
    ) -> Tensor:
        if not self.schedule.rounds:
            own = self._stage(problem, self.schedule.own, problem.k, problem.v, is_overlapped=False)
            return self.kernels.backward(own, result, dout, dlse, grads)
        sums = allocate_keys(problem.k, problem.v, problem.k.shape[1], result.lse.dtype)
        # Keys are fetched again, since saving them would undo the sharding.
        fetches, returns = Fetches(self.link, self.schedule, problem), Returns(self.link, self.schedule, problem, sums)
        stages = self._backward_stages(problem, fetches, returns, sums)
        delta = self.kernels.backward_in_stages(stages, result, dout, dlse, grads.q)
        returns.finish(grads[1:])
        return delta

    def _backward_stages(self, problem: Problem, fetches: Fetches, returns: Returns, sums: Tensor) -> Iterator[Stage]:
        """Leaves the last returns under way."""
        k, v, (first, *others) = problem.k, problem.v, self.schedule.parts
        # Gradients may come back before the last of this rank's own keys have had their turn.
        is_late = len(self.schedule.rounds) > UNDER_WAY or bool(self.schedule.crossings)

        def own_stage(keys: Keys, start: int, adds: bool) -> Iterator[Stage]:
            part = slice(start, start + keys.plan.k_len)
            stage = self._stage(problem, keys, k[:, part], v[:, part], fetches.is_moving() or returns.is_moving())
            own = torch.empty_like(sums[part]) if adds else sums[part]
            yield Stage(stage, own)
            if adds:
                sums[part] += own

        cut = first.plan.k_len
        yield from own_stage(first, 0, adds=False)
        if is_late:
            sums[cut:].zero_()
        for round in self.schedule.rounds:
            fetches.top_up()
            arrived, gradients = fetches.take(), allocate_keys(k, v, sum(round.hop.receives), sums.dtype)
            if round.keys:
                is_overlapped = fetches.is_moving() or returns.is_moving()
                yield Stage(self._stage(problem, round.keys, *arrived, is_overlapped), gradients)
            del arrived
            returns.start(round, gradients)

        for keys in others[:1]:
            yield from own_stage(keys, cut, is_late)
        returns.start_last_crossing()
        for keys in others[1:]:
            yield from own_stage(keys, len(sums) - keys.plan.k_len, is_late)
