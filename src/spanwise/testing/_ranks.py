"""Runs a function on several ranks of one machine. Parent and children talk through files in a temporary folder."""

import contextlib
import functools
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch

from spanwise._core.checks import count
from spanwise.platform._devices import private_device_type
from spanwise.testing._rank_main import find_device

_Result = TypeVar("_Result")
_Process = subprocess.Popen[bytes]

_PROGRAM = "from spanwise.testing._rank_main import main; main()"
_GRACE_SECONDS = 5
"""After one rank fails, the others have this long to fail by themselves, and so to say why."""


def run_ranks(
    fn: Callable[..., _Result],
    world_size: int,
    *args: Any,
    device: str | torch.device = "cpu",
    timeout: float = 120,
    setup: Callable[[], object] | None = None,
) -> list[_Result]:
    """`[fn(rank, *args) for each rank]`, each in a new process in which the default process group is set up.

    gloo and NCCL use only the loopback interface, and no process outlives the call.

    Args:
        fn: any function. It, `args` and the results travel by cloudpickle.
        device: "cpu" for gloo, "cuda" for NCCL, or another device for the distributed back end that it registered.
            With fewer devices than ranks, or with an index, ranks share them, and take turns.
        timeout: seconds for the whole run. It is the group's time-out too.
        setup: called first in each rank, to register a device that `import torch` does not. This process then need
            not know the device.

    Raises:
        RuntimeError: a rank raised or died. The message has each such rank's traceback, the earliest first.
        TimeoutError: the time ran out. The message shows where each rank stood.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    if count("world_size", world_size) == 0:
        raise ValueError("world_size is 0, and must be at least 1")
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function or None, not {type(setup).__name__}")
    device = str(device if isinstance(device, str) else torch.device(device))
    if setup is None or _is_cuda(device):
        find_device(device)
    if not 0 < timeout < 10**9:
        raise ValueError(f"timeout is {timeout}, and must be a positive and finite number of seconds")

    # This leaves its name in the environment, for `supports` in the ranks.
    private_device_type()
    with tempfile.TemporaryDirectory(prefix="spanwise-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "call").write_bytes(pickled(fn, args))
        if setup is not None:
            (folder / "setup").write_bytes(pickled(setup, ()))
        processes = []
        for rank in range(world_size):
            processes.append(_start(folder, rank, world_size, device, timeout))
            stack.callback(end_process, processes[-1])
        return collect_results(folder, processes, timeout)


def _is_cuda(device: str) -> bool:
    return device.partition(":")[0] == "cuda"


def pickled(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """By value if `fn`'s module is not on the path, as a test's may not be: the ranks could not import it."""
    module = inspect.getmodule(fn.func if isinstance(fn, functools.partial) else fn)
    with contextlib.ExitStack() as stack:
        if module and hasattr(module, "__file__") and not PathFinder.find_spec(module.__name__.partition(".")[0]):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps((fn, args))


def start_process(program: str, arguments: list[str], environment: dict[str, str]) -> _Process:
    """Runs `program` with this process's path and environment, plus `environment`, and keeps it on loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, **environment}
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "GLOO_SOCKET_IFNAME": loopback}
    environment |= {"NCCL_SOCKET_IFNAME": f"={loopback}", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    # Python would put the current folder first on the path.
    command = [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {program}", *arguments]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _start(folder: Path, rank: int, world_size: int, device: str, timeout: float) -> _Process:
    threads = os.environ.get("OMP_NUM_THREADS", str(max(torch.get_num_threads() // world_size, 1)))
    environment = {"OMP_NUM_THREADS": threads, "RANK": str(rank), "WORLD_SIZE": str(world_size)}
    environment["LOCAL_RANK"] = str(rank)
    if _is_cuda(device):
        index = torch.device(device).index
        gpus = list(range(torch.cuda.device_count())) if index is None else [index]
        environment["LOCAL_RANK"] = str(gpus[rank % len(gpus)])
        if len(gpus) < world_size:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            environment["NCCL_HOSTID"] = f"{folder.name}-{rank}"
    return start_process(_PROGRAM, [str(folder), device, str(timeout)], environment)


def collect_results(folder: Path, processes: list[_Process], timeout: float) -> list[Any]:
    deadline, has_failed = time.monotonic() + timeout, False
    while True:
        failures, running = [], []
        for rank, process in enumerate(processes):
            status, error = process.poll(), folder / f"error{rank}"
            if error.exists():
                failures.append((error.stat().st_mtime_ns, f"rank {rank} raised:\n{error.read_text(encoding='utf-8')}"))
            elif (folder / f"result{rank}").exists():
                continue
            elif status is None:
                running.append(rank)
            else:
                cause = f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
                failures.append((0, f"rank {rank} died with {cause}\n{_stack_of(folder, rank)}"))
        if failures and not has_failed:
            deadline, has_failed = min(deadline, time.monotonic() + _GRACE_SECONDS), True
        if not running or time.monotonic() >= deadline:
            break
        time.sleep(0.02)

    if failures:
        others = f"\nrank(s) {running} were still running, and were ended" if running else ""
        raise RuntimeError("\n".join(text for _, text in sorted(failures)) + others)
    if running:
        for rank in running:
            if (folder / f"stack{rank}").exists():
                processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        stacks = "".join(f"\nrank {rank}:\n{_stack_of(folder, rank) or 'still starting'}" for rank in running)
        raise TimeoutError(f"rank(s) {running} timed out: they did not finish in {timeout} seconds{stacks}")
    return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(len(processes))]


def _stack_of(folder: Path, rank: int) -> str:
    path = folder / f"stack{rank}"
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def end_process(process: _Process) -> None:
    """Ends a rank with whatever it started, since each leads a process group of its own."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
