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


def find_device(name: str) -> tuple[torch.device, str]:
    """The device with its distributed back end, if this process can run a rank on it. It initialises neither."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(
            f"device is '{name}', which PyTorch does not know here; "
            "if its plug-in does not load with `import torch`, give run_ranks a setup= that loads it"
        ) from None
    module = getattr(torch, device.type, None)
    if not (hasattr(module, "is_available") and torch.get_device_module(device).is_available()):
        raise ValueError(f"device is '{name}', and must be 'cpu' or an accelerator that this machine has")
    backend = dist.Backend.default_device_backend_map.get(device.type, "")
    if device.type not in dist.Backend.backend_capability.get(backend, ()):
        raise ValueError(f"device is '{name}', but no back end of torch.distributed is registered to move its tensors")
    return device, backend


def _make_current(device: torch.device, rank: int) -> None:
    module = torch.get_device_module(device)
    count = module.device_count()
    index = rank % count if device.index is None else device.index
    if index >= count:
        raise ValueError(f"device is '{device}', but this machine has only {count} of them")
    os.environ["LOCAL_RANK"] = str(index)
    # A plug-in for a single device need not have it.
    if count > 1 or hasattr(module, "set_device"):
        module.set_device(index)


def _run(folder: Path, rank: int, name: str, timeout: float) -> bytes:
    # Before the call is unpickled, since that may hold the device or its tensors.
    if (folder / "setup").exists():
        setup, _ = pickle.loads((folder / "setup").read_bytes())
        setup()
    device, backend = find_device(name)
    fn, args = pickle.loads((folder / "call").read_bytes())
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif device.type != "cpu":
        _make_current(device, rank)
    world_size, limit = int(os.environ["WORLD_SIZE"]), datetime.timedelta(seconds=timeout)
    # A file store, since a TCP store listens on every interface.
    store = dist.FileStore(str(folder / "store"), world_size)  # type: ignore[attr-defined]
    store.set_timeout(limit)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=limit)
    # No rank may fail, and close its sockets, while another is still connecting.
    dist.all_reduce(torch.zeros(1, device=device.type))
    result = fn(rank, *args)
    if synchronize := getattr(torch.get_device_module(device), "synchronize", None):
        synchronize()
    return cloudpickle.dumps(result)


def answer_call(folder: Path, rank: int, device: str, timeout: float) -> None:
    """Leaves the call's result in `folder`, or leaves its traceback there and exits."""
    with (folder / f"stack{rank}.draft").open("w") as stack:
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        Path(stack.name).rename(folder / f"stack{rank}")
        try:
            _report(folder / f"result{rank}", _run(folder, rank, device, timeout))
        except BaseException:
            _report(folder / f"error{rank}", traceback.format_exc().encode(errors="replace"))
            os._exit(1)
        faulthandler.unregister(signal.SIGUSR1)
        faulthandler.disable()


def main() -> None:
    watcher = threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True)
    watcher.start()
    answer_call(Path(sys.argv[1]), int(os.environ["RANK"]), sys.argv[2], float(sys.argv[3]))
    # Other ranks may still be reading what this one sent.
    watcher.join()
