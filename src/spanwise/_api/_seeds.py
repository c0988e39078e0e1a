"""Dropout's seed as the ops take it: for a whole call, or for a part of its batch and heads."""

import torch
from torch import Tensor

from spanwise._core.checks import refuse_dtensor
from spanwise.attention._dropout import MULTIPLIERS, SALT, _mix, _shifted

_INVERSES = tuple((pow(multiplier, -1, 2**32) + 2**31) % 2**32 - 2**31 for multiplier in MULTIPLIERS)
"""As int32."""


def seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    """On the device, so that a captured graph draws a new seed in each replay, and checkpointing the same one."""
    if seed is None:
        return torch.randint(2**62, (), device=device)
    if isinstance(seed, Tensor):
        refuse_dtensor("seed", seed)
        return seed.to(device, torch.int64).reshape(())
    return torch.full((), int(seed) - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)


def seeds_at(seed: Tensor, entries: Tensor, head: int) -> Tensor:
    """For each of the int32 `entries`, a seed whose entry 0 drops what that entry does under `seed`, from `head` on.

    If `head` is 0, the entries that follow match too. Each step of the hash in `survivors` is a bijection, so this
    takes it as far as the sum with the head, and then back to the seed's upper word.
    """
    of_low = _mix(seed.to(torch.int32) ^ SALT)
    of_head = _mix(_mix(of_low + (seed >> 32).to(torch.int32)) + entries) + head
    high = _unmix(_unmix(of_head)) - of_low
    return high.long() * 2**32 + (seed & (2**32 - 1))


def _unmix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 16)) * _INVERSES[1]
    x = (x ^ _shifted(x, 15) ^ _shifted(x, 30)) * _INVERSES[0]
    return x ^ _shifted(x, 16)
