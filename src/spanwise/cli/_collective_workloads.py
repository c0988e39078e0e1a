"""The workloads of the kernels over peer memory. They have no group, so they call the launches themselves."""

import dataclasses
import itertools

import torch

from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._norm import Norm, Results
from spanwise.collectives._product import QUANTIZED, Weights
from spanwise.collectives._staging import _protocol as staging
from spanwise.collectives._workspace import Workspace, new_failures
from spanwise.mla._format import DIM, LATENT
from spanwise.platform._choice import Needs, refusal, target_for
from spanwise.platform._target import Target
from spanwise.testing._streams import local_workspaces

_HOST = torch.device("cpu")
SIZES = (2, 4, 8)


def _target() -> Target:
    target = target_for("triton", _HOST)
    assert target is not None
    return target


def _is_served(dtype: torch.dtype) -> bool:
    return not refusal("triton", Needs("collectives", _HOST, dtype))


def _fifos(size: int) -> Workspace:
    return local_workspaces(size, fifo.row_words(size), _HOST, 1.0)[0]


def exchange_in_a_workspace() -> None:
    from spanwise.collectives._fifo._triton import launch

    # The kernel is specialised on whether a row, or all the ranks' rows, are 1 word or a multiple of 16.
    for size, stats in itertools.product((1, 2, 8, 16), (2, 4)):
        workspace = Workspace(torch.zeros(size, 1, dtype=torch.int64), 0, 1.0, new_failures(size, _HOST))
        launch(_target(), workspace, [torch.zeros(2, size, 128, dtype=torch.float16), torch.zeros(2, size, stats)])


def merge(dtype: torch.dtype, dim: int, has_sinks: bool) -> None:
    from spanwise.collectives._fifo._merge import launch

    for size in SIZES if _is_served(dtype) else ():
        out, lse = torch.zeros(2, 1, size * 16, dim, dtype=dtype), torch.zeros(2, size * 16, 1)
        launch(_target(), _fifos(size), out, lse, torch.zeros(16) if has_sinks else None)


def decode(dtype: torch.dtype, has_sinks: bool) -> None:
    """The queries go to every rank, and float32 partial results come back."""
    from spanwise.collectives._fifo._triton import launch

    if _is_served(dtype):
        launch(_target(), _fifos(2), [torch.zeros(2, 1, 1, 16 * DIM, dtype=dtype).expand(-1, -1, 2, -1)])
    merge(torch.float32, LATENT, has_sinks)


def all_reduce(dtype: torch.dtype, size: int) -> None:
    """The sum, and the norm of 2,049 to 8,192 values a token, with and without FP8. One rank's serves large batches."""
    from spanwise.collectives._staging._reduce import launch

    if not _is_served(dtype):
        return
    workspace = local_workspaces(size, staging.row_words(2**16), _HOST, 1.0)[0] if size > 1 else None
    for width in (4096, 8192):
        x = torch.empty(1, width, dtype=dtype)
        launch(_target(), workspace, x, None, Results(x))
        for results in (Results(x, x), Results(None, x, x.to(torch.float8_e4m3fn), torch.empty(1, 1))):
            launch(_target(), workspace, x, Norm(x, x[0], 1e-6), results)


def matmuls(dtype: torch.dtype) -> None:
    """Every tile, with no bias. int8 and FP8 have both scales and k-major weights; floats have either layout."""
    from spanwise.collectives._staging import _copiers, _gather, _scatter, _tiles

    if not _is_served(dtype):
        return
    workspace, is_quantized = local_workspaces(2, staging.row_words(2**20), _HOST, 1.0)[0], dtype in QUANTIZED
    # One SM takes a problem of one tile's size as that tile.
    target = dataclasses.replace(_target(), sm_count=1)
    for (rows, columns), is_k_major in itertools.product(_tiles.SHAPES, (True, False)[: 2 - is_quantized]):
        x, w = torch.empty(rows, 32, dtype=dtype), torch.empty(32, columns, dtype=dtype)
        x_scale, w_scale = (torch.empty(rows, 1), torch.empty(1, columns)) if is_quantized else (None, None)
        weights = Weights(w.T.contiguous().T if is_k_major else w, w_scale, None)
        out_dtype = torch.bfloat16 if is_quantized else dtype
        _gather.fused_round(target, workspace, x[: rows // 2], x_scale, weights, out_dtype, 0)
        _scatter.launch(target, workspace, x, x_scale, weights, out_dtype)
    if not is_quantized:
        _copiers.gather(target, workspace, x, 0)
