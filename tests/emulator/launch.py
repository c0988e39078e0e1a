"""Takes Triton's launches, and runs their blocks one after another, and their warps, in shuffled orders."""

import dataclasses
import functools
import math
import random

import numpy as np
import torch
from triton.runtime.jit import JITFunction

from spanwise._runtime.triton_private import TensorDescriptor
from spanwise.platform._absent import compile_instead_of_launching
from spanwise.platform._target import pretend
from tests.emulator.memory import Global, KernelError, Shared, new_clock
from tests.emulator.ptx import parse
from tests.emulator.units import TensorMap
from tests.emulator.warp import Warp

_SM_COUNT = 2
"""Few, so that small inputs give a persistent program many items."""


class _Meeting:
    def __init__(self, warps):
        self.missing, self.clock = warps, new_clock()


class Block:
    def __init__(self, index, count, warps, parameters, memory, shared, dynamic_bytes):
        self.index, self.count, self.warps, self.parameters, self.memory = index, count, warps, parameters, memory
        self.shared, self.dynamic_bytes, self.meetings = shared, dynamic_bytes, {}

    def meet(self, warp, name, threads):
        """`bar.sync`."""
        if name not in self.meetings or not self.meetings[name].missing:
            self.meetings[name] = _Meeting(threads // 32 if threads else len(self.warps))
        meeting = self.meetings[name]
        meeting.missing -= 1
        np.maximum(meeting.clock, warp.clock, out=meeting.clock)
        warp.tick()
        return lambda: not meeting.missing and warp.learn(meeting.clock)

    def run(self):
        for warp in self.warps:
            warp.start(self)
        waits = dict.fromkeys(self.warps, lambda: True)
        while warp := next((warp for warp in random.sample(self.warps, len(waits)) if waits[warp]()), None):
            waits[warp] = warp.run()
        if stuck := {warp.index: warp.instructions[warp.at - 1].text for warp in self.warps if not warp.is_done}:
            raise KernelError(f"deadlock: {stuck}")


@functools.lru_cache(8)
def load(ptx):
    kernel = parse(ptx)
    return kernel, [Warp(kernel, index) for index in range(kernel.threads // 32)]


def _flatten(kinds, values):
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value)
        elif kind != "constexpr":
            yield kind, value


def launch(compiled, grid, arguments):
    kernel, warps = load(compiled.asm["ptx"])
    signature, maps = compiled.src.signature, iter(compiled.metadata.tensordesc_meta or ())
    parameters, tensors = [], []
    for kind, value in _flatten(signature.values(), map(arguments.get, signature)):
        if isinstance(value, TensorDescriptor):
            parameters += [TensorMap(value, next(maps)), *value.shape, *value.strides]
        elif isinstance(value, torch.Tensor):
            parameters.append(value.data_ptr())
            tensors.append(value)
        else:
            parameters.append(int(np.float32(value).view(np.uint32)) if kind == "fp32" else value)
    # Triton adds two pointers to scratch memory.
    assert len(parameters) + 2 == kernel.parameters
    memory, dynamic_bytes = Global(tensors), compiled.metadata.shared
    # In plain Triton the fences are the compiler's work, and it puts none between `cp.async` and wgmma.
    new_shared = functools.partial(Shared, kernel.dynamic_shared + dynamic_bytes, compiled.src.fn.is_gluon())
    with np.errstate(all="ignore"):
        for index in random.sample(list(np.ndindex(grid)), math.prod(grid)):
            Block(index, grid, warps, parameters, memory, new_shared(), dynamic_bytes).run()


def emulate_instead_of_launching():
    """From now on, in this process, host tensors count as being on an sm_90 GPU."""
    compiled = []
    pretend(dataclasses.replace(compile_instead_of_launching(90, compiled.append), sm_count=_SM_COUNT))
    compile_only = JITFunction.run

    def run(self, *arguments, grid, warmup, **keywords):
        compile_only(self, *arguments, grid=grid, warmup=warmup, **keywords)
        if not warmup:
            launch(compiled.pop(), (*grid, 1, 1)[:3], dict(zip(self.arg_names, arguments, strict=False)) | keywords)

    JITFunction.run = run
