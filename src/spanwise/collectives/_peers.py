"""Which path a call takes, alike on every rank, and the workspaces of the path over peer memory."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, get_args

import torch

from spanwise._comm.link import Link, timeout_of
from spanwise._runtime.device import is_capturing, made_current
from spanwise._runtime.warn import warn_once
from spanwise.collectives import _setup
from spanwise.collectives._setup import Kind
from spanwise.collectives._workspace import Workspace, check_health
from spanwise.platform._choice import BackendName, Needs, refusal, serve, target_for
from spanwise.platform._target import Target

_Result = TypeVar("_Result")


@dataclass
class _Opened:
    workspace: Workspace
    switch: str | None = None
    """Why it serves only the calls that name the kernels."""
    stream: Any = None
    """That of the last call outside a graph."""


class _Closed(NamedTuple):
    reason: str
    has_cure: bool = True
    is_by_choice: bool = False
    """Nothing was tried, as the user has turned off peer access. A call that names the kernels overrules that."""


_opened: weakref.WeakKeyDictionary[Any, dict[tuple[Kind, torch.device], _Opened | _Closed]] = (
    weakref.WeakKeyDictionary()
)
"""For each group, its workspaces, or why it has none."""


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

    if requested == "torch" or (requested is None and not _has_kernels_by_default(needs.device)):
        return with_collectives()
    if objection is None and link.world_size == 1:
        return serve(needs, requested, run)
    found = _Closed(objection, has_cure=False) if objection else _find(link, kind, needs.device, requested is not None)
    if isinstance(found, _Opened):
        # The ranks have one kind of GPU by now, and so the same answer.
        if not (objection := refusal("triton", needs)):
            check_health(found.workspace)
            _follow_timeout(found, link, needs.device)
            _follow_last_call(found, needs.device)
            return run("triton", found.workspace)
        found = _Closed(objection, has_cure=False)
    if requested is not None:
        raise ValueError(f"backend={requested!r} cannot serve this call: {found.reason}")
    if found.has_cure:
        warn_once(
            f"spanwise is using torch.distributed, not its faster kernels over peer memory, as {found.reason}. "
            "A collective with backend='torch' takes this path without a warning"
        )
    return with_collectives()


def _has_kernels_by_default(device: torch.device) -> bool:
    return device.type == "cuda"


def _follow_timeout(opened: _Opened, link: Link, device: torch.device) -> None:
    if (timeout := timeout_of(link.group, device).total_seconds()) != opened.workspace.timeout:
        opened.workspace = opened.workspace._replace(timeout=timeout)


def _follow_last_call(opened: _Opened, device: torch.device) -> None:
    """Two calls on one workspace must not overlap, though they are on different streams."""
    if device.type == "cuda" and not is_capturing():
        last, opened.stream = opened.stream, torch.cuda.current_stream(device)
        if last is not None and last != opened.stream:
            opened.stream.wait_stream(last)


def _find(link: Link, kind: Kind, device: torch.device, is_named: bool) -> _Opened | _Closed:
    known = _opened.setdefault(link.group, {})
    found = known.get((kind, device))
    if found is None or (is_named and isinstance(found, _Closed) and found.is_by_choice):
        if is_capturing():
            raise ValueError("a group's workspace cannot be set up in a CUDA graph; make this call once before capture")
        with torch.inference_mode(False), made_current(device):
            found = known[kind, device] = _open(link, kind, device, is_named)
        if isinstance(found, _Closed):
            # The other kind would fail likewise, and might read what a failed rendezvous has left in the store.
            for other in get_args(Kind):
                known.setdefault((other, device), found)
    if isinstance(found, _Opened) and found.switch and not is_named:
        return _Closed(found.switch)
    return found


def _open(link: Link, kind: Kind, device: torch.device, is_named: bool) -> _Opened | _Closed:
    try:
        _setup.check_reach(link, device)
        if (switch := _setup.find_switch(link)) and not is_named:
            return _Closed(switch, is_by_choice=True)
        return _Opened(_setup.open_workspace(link, kind, device), switch)
    except _setup.NoWorkspaceError as error:
        return _Closed(str(error), has_cure=not isinstance(error, _setup.OutOfReachError))
