"""Sets up a group's workspace. After each step that may fail the ranks confer, so all get one or none does."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from spanwise._comm import group
from spanwise._comm.link import Link, timeout_of
from spanwise.collectives import _topology
from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import MOST_RANKS, Workspace, open_rows
from spanwise.platform._choice import Needs, portable_refusal, refusal, register, target_for
from spanwise.platform._failures import summary
from spanwise.platform._target import Target
from spanwise.platform._toolchain import warn_of_untested_triton

_Result = TypeVar("_Result")
Kind = Literal["fifo", "staging"]

PATIENCE = 10.0
"""The seconds that set-up waits for a peer. The ranks have just conferred, so none is merely late."""
_TRIAL_WORDS = 512

_mapped: list[Kind] = []


def _kernel_refusal(target: Target, needs: Needs) -> str | None:
    if reason := portable_refusal(target, needs):
        return reason
    # The interpreter works on copies of a GPU's tensors, which no peer would see.
    if target.kind != "cuda" and (target.kind, needs.device.type) != ("interpreter", "cpu"):
        return f"the kernels over peer memory need an NVIDIA GPU, not {target.kind}"
    if needs.dtype == torch.float8_e4m3fn and target.kind == "cuda" and int(target.arch) < 89:
        return f"sm_{target.arch} cannot multiply {needs.dtype}"
    return None


register("collectives", {"triton": _kernel_refusal})


class NoWorkspaceError(Exception):
    """Alike on every rank. Its message has the cause and the cure."""


class OutOfReachError(NoWorkspaceError):
    """The kernels are not meant for such a group, so there is nothing to cure."""


def _together(link: Link, what: str, step: Callable[[], _Result], cure: str = "") -> _Result:
    result: Any = None
    try:
        result, failure = step(), ""
    except Exception as error:
        failure = summary(error).removeprefix("ValueError: ").rstrip(".")
    for rank, said in enumerate(link.share(failure)):
        if said:
            raise NoWorkspaceError(f"{what} failed on rank {rank}: {said}{cure and '. '}{cure}")
    return result


def find_switch(link: Link) -> str | None:
    """Collective: why the kernels must not serve unless they are named, if a rank has turned off peer access."""
    for rank, switch in enumerate(link.share(_topology.peer_access_switch())):
        if switch:
            return f"rank {rank} has {switch}. Unset it if the GPUs can reach each other, or name backend='triton'"
    return None


def check_reach(link: Link, device: torch.device) -> None:
    """Collective."""
    if link.world_size > MOST_RANKS:
        raise OutOfReachError(f"the group has {link.world_size} ranks, and peer memory serves at most {MOST_RANKS}")
    if torch.version.hip and device.type == "cuda":
        raise OutOfReachError("the kernels over peer memory need an NVIDIA GPU")
    if len(set(link.share(_together(link, "finding the host", _topology.host)))) > 1:
        raise OutOfReachError("the kernels over peer memory need all the ranks on one host")


def open_workspace(link: Link, kind: Kind, device: torch.device) -> Workspace:
    """Collective, for a group within reach."""
    model = _together(link, "building a kernel", lambda: _build(device), "`spanwise doctor` tells more")
    if len(models := set(link.share(model))) > 1:
        raise NoWorkspaceError(f"the ranks have {' and '.join(sorted(models))}. Make groups of one kind of GPU")
    if gpus := _topology.visible_gpus():
        own_gpu = json.dumps([device.index, gpus[device.index or 0]])
        everyones = [json.loads(said) for said in link.share(own_gpu)]
        _together(link, "reaching the other GPUs", lambda: _topology.check_links(link.rank, everyones))

    words = MOST_RANKS + (
        fifo.row_words(link.world_size, fifo.GROUP_CHANNELS) if kind == "fifo" else staging.row_words()
    )
    own = _together(link, "allocating peer memory", lambda: group.allocate_shared(words, device))
    # PyTorch numbers its rendezvous by process, not by group, so ranks that are at different numbers never meet.
    in_step = (
        "PyTorch maps memory only between ranks with a GPU each that have done so equally often, so call the largest "
        "group first, and before any use of symmetric memory that only some of its ranks make"
    )
    if len(set(link.share(str(len(_mapped))))) > 1:
        raise NoWorkspaceError(f"some of the ranks have set up more workspaces than others. {in_step}")
    _mapped.append(kind)
    rows = _together(link, "mapping peer memory", lambda: group.map_shared(own, link.group, PATIENCE), in_step)

    trial = _together(link, "clearing peer memory", lambda: _one_channel(rows, link.rank))
    cure = "Check the GPUs' peer access, which ACS or an IOMMU can block"
    _together(link, "a trial exchange", lambda: _try_exchange(trial), cure)
    timeout = timeout_of(link.group, device).total_seconds()
    return _together(link, "clearing peer memory", lambda: open_rows(rows, link.rank, timeout))


def _one_channel(rows: Sequence[Tensor], rank: int) -> Workspace:
    return open_rows([row[: fifo.row_words(len(rows), 1) + MOST_RANKS] for row in rows], rank, PATIENCE)


def _build(device: torch.device) -> str:
    """The kind of GPU. A rank first exchanges with itself, so that no peer waits for its compiler in the trial."""
    if reason := refusal("triton", Needs("collectives", device)):
        raise ValueError(reason)
    warn_of_untested_triton()
    _try_exchange(_one_channel([torch.empty(fifo.row_words(1, 1) + MOST_RANKS, dtype=torch.int64, device=device)], 0))
    target = target_for("triton", device)
    assert target is not None
    return f"{target.kind} {target.arch}"


def _try_exchange(workspace: Workspace) -> None:
    from spanwise.collectives._fifo._triton import launch

    size, device = workspace.size, workspace.own.device
    target = target_for("triton", device)
    assert target is not None
    words = torch.arange(1, size * size * _TRIAL_WORDS + 1, device=device).view(size, size, _TRIAL_WORDS)
    (arrived,) = launch(target, workspace, [words[workspace.rank]])
    if wrong := (arrived != words[:, workspace.rank]).any(1).nonzero().flatten().tolist():
        raise ValueError(f"what rank(s) {wrong} wrote did not arrive")
