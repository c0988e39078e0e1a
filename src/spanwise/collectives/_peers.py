"""Which path a call takes, alike on every rank, and the workspaces of the path over peer memory."""

import socket
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from spanwise.collectives import _group
from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import MOST_RANKS, Workspace, check_health, open_rows
from spanwise.context_parallel._link import Link
from spanwise.masks._checks import is_capturing
from spanwise.platform._choice import BackendName, Needs, refusal, serve, target_for
from spanwise.platform._failures import summary
from spanwise.platform._target import Target, made_current

_Result = TypeVar("_Result")
Kind = Literal["fifo", "staging"]

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass
class _Opened:
    workspace: Workspace
    stream: Any = None
    """That of the last call outside a graph."""


_opened: weakref.WeakKeyDictionary[Any, dict[tuple[Kind, torch.device], _Opened | str]] = weakref.WeakKeyDictionary()
"""For each group, its workspaces, or why it has none."""
_mapped: list[Kind] = []


def take_path(
    link: Link,
    kind: Kind,
    needs: Needs,
    requested: str | None,
    objection: str | None,
    with_kernels: Callable[[Target, Workspace | None], _Result],
    with_collectives: Callable[[], _Result],
) -> _Result:
    """Runs one of the two. `objection` is why kernels cannot take these arguments, and is the same on every rank.

    Between ranks a kernel that fails to build raises, since its peers would not follow it to the other path.
    """

    def run(backend: BackendName, workspace: Workspace | None = None) -> _Result:
        if (target := target_for(backend, needs.device)) is None:
            return with_collectives()
        with made_current(needs.device):
            return with_kernels(target, workspace)

    if requested == "torch" or (requested is None and needs.device.type != "cuda"):
        return with_collectives()
    if objection is None and link.world_size == 1:
        return serve(needs, requested, run)
    opened = objection or _find(link, kind, needs.device)
    # The ranks have one kind of GPU by now, and so the same answer.
    if isinstance(opened, _Opened) and not (objection := refusal("triton", needs)):
        check_health(opened.workspace)
        _follow_last_call(opened, needs.device)
        return run("triton", opened.workspace)
    if requested is not None:
        raise ValueError(f"backend={requested!r} cannot serve this call: {objection or opened}")
    return with_collectives()


def _follow_last_call(opened: _Opened, device: torch.device) -> None:
    """Two calls on one workspace must not overlap, though they are on different streams."""
    if device.type == "cuda" and not is_capturing():
        last, opened.stream = opened.stream, torch.cuda.current_stream(device)
        if last is not None and last != opened.stream:
            opened.stream.wait_stream(last)


def _find(link: Link, kind: Kind, device: torch.device) -> _Opened | str:
    known = _opened.setdefault(link.group, {})
    if (kind, device) not in known:
        if is_capturing():
            raise ValueError("a group's workspace cannot be set up in a CUDA graph; make this call once before capture")
        try:
            with torch.inference_mode(False), made_current(device):
                known[kind, device] = _Opened(_open(link, kind, device))
        except ValueError as error:
            known[kind, device] = str(error)
    return known[kind, device]


def _open(link: Link, kind: Kind, device: torch.device) -> Workspace:
    """Collective. After each step that may fail the ranks confer, so all raise `ValueError` or none does."""

    def together(what: str, step: Callable[[], _Result], claim: Callable[[_Result], str] = lambda _: "done") -> _Result:
        try:
            result = step()
        except Exception as error:
            link.agree(what, summary(error))
            raise ValueError(f"{what} failed ({summary(error)})") from None
        link.agree(what, claim(result))
        return result

    if link.world_size > MOST_RANKS:
        raise ValueError(f"the group has {link.world_size} ranks, and peer memory serves at most {MOST_RANKS}")
    words = MOST_RANKS + (fifo.row_words(link.world_size, fifo.GROUP_LANES) if kind == "fifo" else staging.row_words())
    together("finding one host and one kind of GPU", lambda: _whereabouts(device), str)
    own = together("allocating peer memory", lambda: _group.allocate_shared(words, device))
    # PyTorch numbers its rendezvous by process, not by group, and ranks that are at different numbers would hang.
    link.agree("the workspaces that they have mapped; call the largest group first", f"{len(_mapped)} so far")
    _mapped.append(kind)
    rows = together("mapping peer memory", lambda: _group.map_shared(own, link.group))
    return together("clearing peer memory", lambda: open_rows(rows, link.rank, _group.timeout_of(link.group, device)))


def _whereabouts(device: torch.device) -> str:
    """It also shows that this rank can build a kernel."""
    if reason := refusal("triton", Needs(device, operation="collectives")):
        raise ValueError(reason)
    from spanwise.collectives._staging._rounds import begin_round

    begin_round(torch.zeros(staging.SLOTS_AT, dtype=torch.int64, device=device))
    target = target_for("triton", device)
    assert target is not None
    return f"{target.kind} {target.arch} on {socket.gethostname()} {_BOOT_ID.read_text().strip()}"
