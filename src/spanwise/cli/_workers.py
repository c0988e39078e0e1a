"""Worker processes that end with the command, at once and in silence, however it ends."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


@contextlib.contextmanager
def started(
    calls: Sequence[Callable[[], _Result]], jobs: int, setup: Callable[[], None]
) -> Iterator[list[Future[_Result]]]:
    """A future for each call. Leaving the block kills the workers, each of which runs `setup` first."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(min(jobs, len(calls)), multiprocessing.get_context("spawn"), _start, (setup,))
    try:
        # The workers inherit this, so Ctrl-C cannot raise in the middle of their imports.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            futures = [pool.submit(call) for call in calls]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        yield futures
    finally:
        # A shutdown alone would wait for every call that a worker has been handed.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _start(setup: Callable[[], None]) -> None:
    # From here on, Ctrl-C ends a worker and the assembler that it runs, with no traceback.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    setup()


def _exit_with_parent() -> None:
    """A parent that is killed cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
