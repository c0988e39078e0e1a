"""TMA and wgmma. Each does its work when it is issued; what it reads counts as being read until it is waited for."""

import functools

import numpy as np

from tests.emulator.arithmetic import widen
from tests.emulator.memory import IN_FLIGHT, KernelError, check_alignment, extent


class Groups:
    """One warp's operations on one unit, as the words of shared memory that they read."""

    def __init__(self, warp):
        self.warp, self.open, self.committed = warp, [], []

    def read(self, words):
        self.warp.block.shared.note_read(self.warp, words, is_async=True)
        self.open.append(words)

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def wait(self, left):
        reads = self.warp.block.shared.read[self.warp.index]
        while len(self.committed) > left:
            for words in self.committed.pop(0):
                reads[words] = self.warp.now
        for words in self.pending():
            reads[words] = IN_FLIGHT

    def pending(self):
        return [words for group in (*self.committed, self.open) for words in group]


def _swizzle(addresses, width):
    return addresses ^ (addresses >> 7 & max(width // 16 - 1, 0)) << 4


class TensorMap:
    def __init__(self, descriptor, metadata):
        self.size, self.box, self.swizzle = metadata["elem_size"], metadata["block_size"], metadata["swizzle"]
        self.swizzle = (0, 32, 64, 128)[self.swizzle]
        strides = [self.size * step for step in descriptor.strides]
        check_alignment(np.array([descriptor.base.data_ptr(), *strides[:-1]]), 16)
        self.array = np.ndarray(descriptor.shape, f"u{self.size}", extent(descriptor.base), strides=strides)

    def _places(self, address, coordinates):
        """(the box's addresses in shared memory, the part of the tensor in it, that part's place in the box)."""
        check_alignment(address, max(8 * self.swizzle, 128))
        corner = coordinates[::-1]
        part = self.array[tuple(slice(max(at, 0), max(at + n, 0)) for at, n in zip(corner, self.box, strict=True))]
        addresses = _swizzle(address + self.size * np.arange(np.prod(self.box)), self.swizzle)
        return (
            addresses,
            part,
            tuple(slice(max(-at, 0), max(-at, 0) + n) for at, n in zip(corner, part.shape, strict=True)),
        )

    def load(self, warp, address, coordinates, barrier):
        addresses, part, inside = self._places(address, coordinates)
        box, words, shared = np.zeros(self.box, part.dtype), addresses[:: 4 // self.size] // 4, warp.block.shared
        box[inside] = part
        shared.note_write(warp, words, words, barrier)
        shared.data.view(part.dtype)[addresses // self.size] = box.ravel()
        barrier.update(0, expected_bytes=-box.nbytes)

    def store(self, warp, address, coordinates):
        addresses, part, inside = self._places(address, coordinates)
        warp.copies.read(addresses // 4)
        part[...] = warp.block.shared.data.view(part.dtype)[addresses // self.size].reshape(self.box)[inside]


@functools.lru_cache(2048)
def _matrix(descriptor, first, count, is_transposed):
    """([count, 16] indices of 16-bit elements, their words) for some of the rows of A or the columns of B."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62]
    if not width or descriptor >> 49 & 7:
        raise NotImplementedError
    outer, k = np.arange(first, first + count)[:, None], np.arange(16)
    if is_transposed:
        offsets = 2 * outer // width * leading + 2 * outer % width + k // 8 * stride + k % 8 * width
    else:
        offsets = outer // 8 * stride + outer % 8 * width + 2 * k
    addresses = _swizzle(start + offsets, width)
    return addresses // 2, np.unique(addresses // 4)


def _from_shared(warp, descriptors, kind, *which):
    if (descriptors != descriptors[0]).any():
        raise KernelError("the lanes of a warp differ in a descriptor")
    at, words = _matrix(int(descriptors[0]), *which)
    warp.products.read(words)
    return widen(warp.block.shared.data.view(np.uint16)[at], kind)


def _from_registers(a, kind):
    return widen(np.asarray(a).view(np.uint16), kind).reshape(2, 2, 8, 4, -1).transpose(1, 2, 0, 3, 4).reshape(16, -1)


def _to_registers(sums):
    return sums.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


def small_product(kind, a, b):
    """`mma.sync`: 16 rows of 32 bytes in four registers, times 8 such columns in two."""
    b = widen(np.asarray(b).view(np.uint16), kind).reshape(2, 8, -1).transpose(1, 0, 2).reshape(8, -1)
    return _to_registers(_from_registers(a, kind) @ b.T)


def product(warp, kind, columns, a, b, transposed):
    """A warp's 16 rows of `a @ b`, as [registers, lanes]. `a` is descriptors, or [4 registers, lanes]."""
    if a.ndim == 1:
        a = _from_shared(warp, a, kind, 16 * (warp.index % 4), 16, transposed[0])
    else:
        a = _from_registers(a, kind)
    b = _from_shared(warp, b, kind, 0, columns, transposed[-1])
    return _to_registers(a @ b.T)
