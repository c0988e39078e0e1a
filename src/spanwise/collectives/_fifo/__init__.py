"""The all-to-all of small messages, and its op for a workspace that the caller provides: `spanwise::fifo_exchange`."""

import torch
from torch import Tensor

from spanwise._runtime.device import made_current
from spanwise.collectives._fifo import _host
from spanwise.collectives._fifo._protocol import row_words
from spanwise.collectives._workspace import Workspace, check_health, new_failures
from spanwise.platform._choice import BackendName, Needs, decide, portable_refusal, register, serve, target_for

_opened: dict[tuple[torch.device, int, int], tuple[int, float, Tensor]] = {}
"""By address, since a tensor from another framework is a new object in each call. It keeps no workspace alive."""


register("workspace_exchange", {"triton": portable_refusal})


def open_fifos(rows: Tensor, rank: int, timeout: float) -> None:
    """Clears this rank's row. No rank may send until all have done so."""
    key = rows.device, rows.data_ptr(), rank
    rows[rank, : row_words(len(rows))].zero_()
    if rows.device.type != "cpu":
        torch.accelerator.current_stream(rows.device).synchronize()
    # A graph that was captured before still writes to the old flags.
    is_known = key in _opened and _opened[key][0] == len(rows)
    _opened[key] = len(rows), timeout, _opened[key][2].zero_() if is_known else new_failures(len(rows), rows.device)


def find_fifos(rows: Tensor, rank: int) -> Workspace:
    size, timeout, failures = _opened.get((rows.device, rows.data_ptr(), rank), (0, 0.0, rows))
    if size != len(rows):
        raise RuntimeError(f"workspace has not been initialised for rank {rank} of {len(rows)} in this process")
    return Workspace(rows, rank, timeout, failures)


# The rows are not declared as changed. Peers write to them, so a compiler must never work on a copy.
@torch.library.custom_op("spanwise::fifo_exchange", mutates_args=())
def fifo_exchange_op(tensors: list[Tensor], rows: Tensor, rank: int) -> list[Tensor]:
    workspace, needs = find_fifos(rows, rank), Needs("workspace_exchange", rows.device)
    check_health(workspace)

    def run(backend: BackendName) -> list[Tensor]:
        if target := target_for(backend, rows.device):
            from spanwise.collectives._fifo._triton import launch

            with made_current(rows.device):
                return launch(target, workspace, tensors)
        if rows.device.type != "cpu":
            reason = decide(needs)[1]["triton"]
            raise RuntimeError(f"a workspace on {rows.device} needs a kernel, but {reason}. Use spanwise.exchange")
        results = _host.exchange(workspace, tensors)
        check_health(workspace)
        return results

    return serve(needs, None, run) if any(x.numel() for x in tensors) else _allocate(tensors, rows, rank)


@fifo_exchange_op.register_fake
def _allocate(tensors: list[Tensor], rows: Tensor, rank: int) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]
