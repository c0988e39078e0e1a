"""`run_ranks` on processes that outlive the call, since starting one takes longer than most tests."""

import json
import os
import queue
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from spanwise._runtime.warn import warn_once
from spanwise.testing import _rank_main, _ranks


class RankPool:
    """Each call gets a new process group, and what it does to the environment, `sys.argv` and warnings is undone.

    A test that patches modules for good, or loses a rank, needs the new processes of `run_ranks` itself.
    """

    def __init__(self):
        self._processes = []
        self._folder = tempfile.TemporaryDirectory(prefix="spanwise-")

    def run(self, fn, world_size, *args, device="cpu", timeout=600):
        if device != "cpu":
            # An idle rank would hold memory on a GPU that other tests share, and NCCL reads its settings only once.
            return _ranks.run_ranks(fn, world_size, *args, device=device, timeout=timeout)
        while len(self._processes) < world_size:
            self._processes.append(_ranks.start_process(_PROGRAM, [], {}))
        # The folder holds the group's store, so it stays until the ranks have left that group.
        folder, processes = Path(tempfile.mkdtemp(dir=self._folder.name)), self._processes[:world_size]
        (folder / "call").write_bytes(_ranks.pickled(fn, args))
        threads = max(torch.get_num_threads() // world_size, 1)
        try:
            for rank, process in enumerate(processes):
                process.stdin.write(json.dumps([str(folder), rank, world_size, threads, timeout]).encode() + b"\n")
                process.stdin.flush()
            return _ranks.collect_results(folder, processes, timeout)
        except BaseException:
            self._end_processes()
            raise
        finally:
            (folder / "call").unlink()

    def close(self):
        self._end_processes()
        self._folder.cleanup()

    def _end_processes(self):
        while self._processes:
            _ranks.end_process(self._processes.pop())


_PROGRAM = "from tests.rank_pool import serve; serve()"


def _read_calls(calls):
    """The pipe closes however the parent dies, and then this rank ends too, even in the middle of a call."""
    with open(os.dup(0), "rb") as pipe:
        for line in pipe:
            calls.put(json.loads(line))
    os.killpg(os.getpid(), signal.SIGKILL)


def _forget_last_call():
    # Not as that call ends, when other ranks may still be reading what this one sent.
    if dist.is_initialized():
        dist.destroy_process_group()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    warn_once.cache_clear()


def serve():
    calls = queue.SimpleQueue()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()
    while True:
        folder, rank, world_size, threads, timeout = calls.get()
        _forget_last_call()
        torch.set_num_threads(threads)
        with (
            mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(rank)),
            mock.patch.object(sys, "argv", sys.argv[:]),
            warnings.catch_warnings(),
        ):
            _rank_main.answer_call(Path(folder), rank, "cpu", timeout)
