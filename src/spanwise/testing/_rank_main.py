"""One rank of `run_ranks`: the arguments of its process are FOLDER, DEVICE and TIMEOUT."""

import datetime
import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist


def _end_with_parent(pipe: int) -> None:
    """The parent holds the other end of the pipe, which closes however the parent dies."""
    os.read(pipe, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _report(path: Path, content: bytes) -> None:
    """The parent may end this process as soon as the file is there."""
    sys.stdout.flush()
    sys.stderr.flush()
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.rename(path)


def _run(folder: Path, rank: int, device: str, timeout: float) -> bytes:
    fn, args = pickle.loads((folder / "call").read_bytes())
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    world_size, limit = int(os.environ["WORLD_SIZE"]), datetime.timedelta(seconds=timeout)
    # A file store, since a TCP store listens on every interface.
    store = dist.FileStore(str(folder / "store"), world_size)  # type: ignore[attr-defined]
    store.set_timeout(limit)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=limit)
    # No rank may fail, and close its sockets, while another is still connecting.
    dist.all_reduce(torch.zeros(1, device=device))
    result = fn(rank, *args)
    if device == "cuda":
        torch.cuda.synchronize()
    return cloudpickle.dumps(result)


def main() -> None:
    folder, device, timeout = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    rank = int(os.environ["RANK"])
    watcher = threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True)
    watcher.start()
    with (folder / f"stack{rank}.draft").open("w") as stack:
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        Path(stack.name).rename(folder / f"stack{rank}")
        try:
            _report(folder / f"result{rank}", _run(folder, rank, device, timeout))
        except BaseException:
            _report(folder / f"error{rank}", traceback.format_exc().encode(errors="replace"))
            os._exit(1)
        # Other ranks may still be reading what this one sent.
        watcher.join()
