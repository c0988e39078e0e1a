"""Global memory, which checks bounds, and shared memory, which checks that accesses are in order."""

import ctypes

import numpy as np

WARPS, _BARRIERS = 20, 52
IN_FLIGHT = 2**31 - 1


class KernelError(AssertionError):
    """The kernel did what a GPU does not define."""


def extent(tensor):
    """The bytes from a tensor's first element to its last."""
    size = tensor.element_size() * (
        1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    )
    return np.frombuffer((ctypes.c_uint8 * size).from_address(tensor.data_ptr()), np.uint8)


def elements(addresses, dtype, count):
    """[addresses, count]: the indices, in an array of `dtype`, of vectors at byte offsets."""
    size = np.dtype(dtype).itemsize
    return (addresses // size)[:, None] + np.arange(count)


def check_alignment(addresses, size):
    if np.any(addresses % size):
        raise KernelError(f"an address is not a multiple of {size}")


class Global:
    def __init__(self, tensors):
        self.regions = [(x.data_ptr(), extent(x)) for x in tensors if x.numel()]

    def find(self, addresses, dtype, count):
        """(an array, indices into it) for `count` elements at each address."""
        low, high = int(addresses.min()), int(addresses.max()) + count * np.dtype(dtype).itemsize
        for start, data in self.regions:
            if start <= low and high <= start + len(data):
                return data[low - start : high - start].view(dtype), elements(addresses - low, dtype, count)
        raise KernelError("an address is outside the kernel's arguments")


def new_clock():
    """Row 0: the last moment of each warp and barrier that is known to be past. Row 1: the same, for TMA and wgmma."""
    return np.zeros((2, WARPS + _BARRIERS), np.int32)


class Barrier:
    """An mbarrier. Its phases are the moments at which the copies that it counts have landed."""

    def __init__(self, actor, arrivals):
        self.actor, self.arrivals, self.missing = actor, arrivals, arrivals
        self.bytes, self.phase, self.arrived, self.completed = 0, 0, new_clock(), new_clock()

    def update(self, clock, arrivals=0, expected_bytes=0):
        np.maximum(self.arrived, clock, out=self.arrived)
        self.missing -= arrivals
        self.bytes += expected_bytes
        if self.missing < 0:
            raise KernelError("a barrier has too many arrivals in one phase")
        if self.missing == self.bytes == 0:
            self.phase, self.missing = self.phase + 1, self.arrivals
            self.arrived[:, self.actor] = self.phase
            self.completed = self.arrived.copy()


class Shared:
    """Remembers who last wrote each word, and when each warp last read it or added to it. It starts full of NaNs."""

    def __init__(self, size, needs_fences):
        words, self.needs_fences = -(-size // 8) * 2, needs_fences
        self.data = np.full(4 * words, 0xFF, np.uint8)
        self.writer, self.written = np.zeros(words, np.intp), np.zeros(words, np.int32)
        self.read, self.added = np.zeros((2, WARPS, words), np.int32)
        self.barriers, self.is_barrier, self.has_atomics = {}, np.zeros(words, bool), False

    def _check_no_barrier(self, words):
        """PTX leaves that undefined. The compiler does it to a barrier that is initialised and never used."""
        if self.is_barrier[words].any():
            raise KernelError("an mbarrier's memory is put to another use")

    def add_barrier(self, address, arrivals):
        words = slice(address // 4, address // 4 + 2)
        self._check_no_barrier(words)
        self.is_barrier[words] = True
        self.barriers[address] = Barrier(WARPS + len(self.barriers), arrivals)

    def _check_no_atomic(self, warp, words):
        if self.has_atomics and (self.added[:, words.ravel()] > warp.clock[0, :WARPS, None]).any():
            raise KernelError("an access races with an atomic")

    def note_read(self, warp, words, is_async=False):
        self._check_no_atomic(warp, words)
        writer, written = self.writer[words], self.written[words]
        if (written > warp.clock[int(is_async and self.needs_fences)][writer]).any():
            is_ordered = (written <= warp.clock[0][writer]).all()
            raise KernelError("a proxy fence is missing" if is_ordered else "a read races with a write")
        row = self.read[warp.index]
        row[words] = IN_FLIGHT if is_async else np.maximum(row[words], warp.now)

    def note_write(self, warp, words, changed, barrier=None):
        """Threads may race to store the value that a word holds already, so only `changed` words are checked."""
        self._check_no_barrier(words)
        self._check_no_atomic(warp, words)
        if (self.written[changed] > warp.clock[0][self.writer[changed]]).any():
            raise KernelError("a write races with a write")
        if (self.read[:, changed] > warp.clock[0, :WARPS, None]).any():
            raise KernelError("a write races with a read")
        self.writer[words], self.written[words] = (
            (barrier.actor, barrier.phase + 1) if barrier else (warp.index, warp.now)
        )

    def add(self, warp, addresses, values):
        """Atomics may race with each other, and with nothing else."""
        words, clock = addresses // 4, warp.clock[0]
        self._check_no_barrier(words)
        if (self.written[words] > clock[self.writer[words]]).any() or (self.read[:, words] > clock[:WARPS, None]).any():
            raise KernelError("an atomic races with an access")
        self.added[warp.index, words], self.has_atomics = warp.now, True
        np.add.at(self.data.view(np.uint32), words, values)

    def load(self, warp, addresses, dtype, count):
        at = elements(addresses, dtype, count)
        self.note_read(warp, at * np.dtype(dtype).itemsize // 4)
        return self.data.view(dtype)[at]

    def store(self, warp, addresses, values):
        at, data = elements(addresses, values.dtype, values.shape[1]), self.data.view(values.dtype)
        words, before = at * values.itemsize // 4, data[at]
        # Where lanes share an address, one of them wins.
        data[at] = values
        self.note_write(warp, words, words[data[at] != before])
