"""A warp's registers, and what each instruction does to them.

An instruction is turned into a *step* when the warp first reaches it. A step takes the active lanes. If the warp has
to wait, the step returns a function that says whether the wait is over.
"""

import numpy as np

from tests.emulator import units
from tests.emulator.arithmetic import TYPES, meaning
from tests.emulator.memory import KernelError, check_alignment, new_clock
from tests.emulator.ptx import Register

_LANES = np.arange(32)
_ALL = np.ones(32, bool)


def _turned(words, opcode):
    """Matrices of 8 x 8 halves of words, each transposed if the instruction asks for it."""
    return words.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).copy().view(np.uint32) if "trans" in opcode else words


class Warp:
    def __init__(self, kernel, index):
        self.instructions, self.index, self.steps = kernel.instructions, index, [None] * len(kernel.instructions)
        self.files = {size: np.zeros((count, 32), f"u{size}") for size, count in kernel.registers.items()}
        self.special = {f"%{name}.{axis}": np.zeros(32, np.uint32) for name in ("ctaid", "nctaid") for axis in "xyz"}
        self.special["%tid.x"] = (32 * index + _LANES).astype(np.uint32)
        self.special["%dynamic_smem_size"] = np.zeros(32, np.uint32)
        self.special["%laneid"] = _LANES.astype(np.uint32)

    def start(self, block):
        self.block, self.at, self.clock, self.is_done = block, 0, new_clock(), False
        self.products, self.copies = units.Groups(self), units.Groups(self)
        for axis, index, count in zip("xyz", block.index, block.count, strict=True):
            self.special[f"%ctaid.{axis}"][:], self.special[f"%nctaid.{axis}"][:] = index, count
        self.special["%dynamic_smem_size"][:] = block.dynamic_bytes
        self.tick()

    @property
    def now(self):
        return self.clock[0, self.index]

    def tick(self):
        self.clock[0, self.index] += 1

    def learn(self, clock):
        np.maximum(self.clock, clock, out=self.clock)
        return True

    def run(self):
        """Runs until it has to wait, and returns what for."""
        while True:
            at, self.at = self.at, self.at + 1
            try:
                if self.steps[at] is None:
                    self.steps[at] = self._guarded(self.instructions[at])
                if (is_over := self.steps[at](_ALL)) is not None:
                    return is_over
            except Exception as error:
                raise KernelError(f"warp {self.index}: {error!r} at {self.instructions[at].text[:200]}") from error

    def _guarded(self, instruction):
        step = getattr(self, f"_{instruction.opcode[0]}", self._compute)(instruction.opcode, *instruction.operands)
        if instruction.guard is None:
            return step
        guard = self.value(instruction.guard, "pred")

        def guarded(_):
            lanes = guard != instruction.is_negated
            return step(lanes) if lanes.any() else None

        return guarded

    def value(self, operand, kind):
        """[lanes]: a view of a register, or of its low bytes."""
        size = np.dtype(TYPES[kind]).itemsize
        if isinstance(operand, Register):
            return self.files[operand.size][operand.index].view(TYPES[kind])[:: operand.size // size]
        if isinstance(operand, str):
            return self.special[operand].view(TYPES[kind])
        bits = bool(operand) if kind == "pred" else (operand or 0) % 2 ** (8 * size)
        return np.full(32, bits, f"u{size}").view(TYPES[kind])

    def target(self, operand, kind):
        """As `value`, but an integer fills a wider register."""
        return self.value(operand, f"{kind[0]}{8 * operand.size}" if operand and kind[0] in "bus" else kind)

    def address(self, operand):
        """A function of the active lanes."""
        base = self.value(operand.base, f"s{8 * getattr(operand.base, 'size', 4)}")
        return lambda lanes: base[lanes].astype(np.int64) + operand.offset

    def _compute(self, opcode, result, *operands):
        function, kind, kinds = meaning(opcode)
        result, operands = self.target(result, kind), [*map(self.value, operands, kinds)]
        is_direct = isinstance(function, np.ufunc)

        def step(lanes):
            if is_direct and lanes is _ALL:
                function(*operands, out=result)
            else:
                np.copyto(result, function(*operands), "unsafe", lanes)

        return step

    def _mov(self, opcode, result, source):
        if not isinstance(result, list) and not isinstance(source, list):
            return self._compute(opcode, result, source)
        is_packing = isinstance(source, list)
        parts, whole = (source, result) if is_packing else (result, source)
        kind = f"b{int(opcode[-1][1:]) // len(parts)}"
        inside = self.value(whole, opcode[-1]).view(TYPES[kind]).reshape(32, -1).T
        pairs = [(x, self.value(part, kind))[:: 1 if is_packing else -1] for x, part in zip(inside, parts, strict=True)]

        def step(lanes):
            for to, x in pairs:
                np.copyto(to, x, where=lanes)

        return step

    def _shfl(self, opcode, result, source, by, clamp, members):
        assert (opcode[2], clamp) in (("bfly", 31), ("idx", 31), ("up", 0))
        result, flag = result if isinstance(result, list) else (result, None)
        result, source, by = (self.value(x, "b32") for x in (result, source, by))
        if opcode[2] == "up":
            has_source = self.value(flag, "pred")

            def step(lanes):
                np.copyto(has_source, by <= _LANES, where=lanes)
                np.copyto(result, source[_LANES - by * (by <= _LANES)], where=lanes)

            return step
        assert flag is None
        own = _LANES * (opcode[2] == "bfly")
        return lambda lanes: np.copyto(result, source[(own ^ by) & 31], where=lanes)

    def _redux(self, opcode, result, source, members):
        result, source = (self.value(x, opcode[-1]) for x in (result, source))
        return lambda lanes: np.copyto(result, meaning(opcode[2:])[0].reduce(source), "unsafe", lanes)

    def _vote(self, opcode, result, source, members):
        result, source = (self.value(x, "pred") for x in (result, source))
        return lambda lanes: np.copyto(result, {"all": np.all, "any": np.any}[opcode[2]](source))

    def _prefetch(self, opcode, place):
        address = self.address(place)
        return lambda lanes: self.block.memory.find(address(lanes), np.uint8, 1) and None

    def _discard(self, opcode, place, size):
        address = self.address(place)

        def step(lanes):
            # A GPU's allocations start on a line, and the host's need not.
            addresses, regions = address(lanes), self.block.memory.regions
            check_alignment(addresses - max(start for start, _ in regions if start <= addresses[0]), size)
            array, at = self.block.memory.find(addresses, np.uint8, size)
            array[at] = 0xFF

        return step

    def _elect(self, opcode, results, members):
        is_elected = self.value(results[1], "pred")
        return lambda lanes: np.copyto(is_elected, _LANES == 0)

    def _vector(self, opcode, operand, view):
        """(the registers, their dtype). A float is moved as its bits."""
        kind = opcode[-1].replace("f", "b")
        return [view(x, kind) for x in (operand if isinstance(operand, list) else [operand])], np.dtype(TYPES[kind])

    def _ld(self, opcode, results, place):
        (results, dtype), address = self._vector(opcode, results, self.target), self.address(place)

        def step(lanes):
            if "param" in opcode:
                values = np.array([[self.block.parameters[place.base] % 2**64]], np.uint64).astype(dtype)
            else:
                check_alignment(addresses := address(lanes), len(results) * dtype.itemsize)
                if "global" in opcode:
                    array, at = self.block.memory.find(addresses, dtype, len(results))
                    values = array[at]
                else:
                    values = self.block.shared.load(self, addresses, dtype, len(results))
            for result, column in zip(results, values.T, strict=True):
                result[lanes] = column

        return step

    def _st(self, opcode, place, sources):
        (sources, dtype), address = self._vector(opcode, sources, self.value), self.address(place)

        def step(lanes):
            check_alignment(addresses := address(lanes), len(sources) * dtype.itemsize)
            values = np.stack(sources, 1)[lanes]
            if "global" in opcode:
                array, at = self.block.memory.find(addresses, dtype, len(sources))
                array[at] = values
            else:
                self.block.shared.store(self, addresses, values)

        return step

    def _atom(self, opcode, results, place, sources):
        assert {"global", "add"} <= {*opcode}
        (results, bits), (sources, _) = (self._vector(opcode, x, self.value) for x in (results, sources))
        address, dtype = self.address(place), TYPES[opcode[-1]]

        def step(lanes):
            check_alignment(addresses := address(lanes), len(sources) * bits.itemsize)
            array, at = self.block.memory.find(addresses, dtype, len(sources))
            before = array[at].view(bits)
            np.add.at(array, at, np.stack(sources, 1)[lanes].view(dtype))
            for result, column in zip(results, before.T, strict=True):
                result[lanes] = column

        return step

    def _red(self, opcode, place, source):
        assert opcode[1:] == ["shared", "add", "u32"]
        address, source = self.address(place), self.value(source, "u32")
        return lambda lanes: self.block.shared.add(self, address(lanes), source[lanes])

    def _ldmatrix(self, opcode, results, place):
        rows, address = [result.index for result in results], self.address(place)

        def step(lanes):
            check_alignment(addresses := address(lanes)[: 8 * len(rows)], 16)
            self.files[4][rows] = _turned(self.block.shared.load(self, addresses, np.uint32, 4), opcode).reshape(-1, 32)

        return step

    def _stmatrix(self, opcode, place, sources):
        sources, address = [self.value(x, "b32") for x in sources], self.address(place)

        def step(lanes):
            check_alignment(addresses := address(lanes)[: 8 * len(sources)], 16)
            self.block.shared.store(self, addresses, _turned(np.stack(sources), opcode).reshape(-1, 4))

        return step

    def _bra(self, opcode, target):
        def step(lanes):
            # Lanes part only to skip a little arithmetic, as in `log2`. Those that do not skip it catch up here.
            while not lanes.all() and self.at != target:
                _, guard, _, opcode, operands = self.instructions[self.at]
                if guard:
                    raise NotImplementedError("the lanes of a warp part twice")
                self.at = operands[0] if opcode[0] == "bra" else self.at + 1
                if opcode[0] != "bra":
                    self._compute(opcode, *operands)(~lanes)
            self.at = target

        return step

    def _brx(self, opcode, choice, targets):
        choice = self.value(choice, "u32")
        return lambda lanes: setattr(self, "at", targets[choice[0]])

    def _ret(self, opcode):
        def step(lanes):
            if self.products.pending() or self.copies.pending():
                raise KernelError("a warp ends while a product or a copy still reads shared memory")
            self.is_done = True
            return lambda: False

        return step

    def _setmaxnreg(self, opcode, count):
        return lambda lanes: None

    def _griddepcontrol(self, opcode):
        return lambda lanes: None

    def _bar(self, opcode, name, threads=None):
        return lambda lanes: None if "warp" in opcode else self.block.meet(self, name, threads)

    _barrier = _bar

    def _fence(self, opcode):
        if opcode[1:] == ["acq_rel", "gpu"]:
            return lambda lanes: None
        assert opcode[1:3] == ["proxy", "async"]

        def step(lanes):
            self.clock[1] = self.clock[0]
            self.tick()

        return step

    def _mbarrier(self, opcode, *operands):
        if opcode[1] == "inval":
            return lambda lanes: None
        place, number = (*operands, 1)[opcode[1] != "init" :][:2]
        address, number = self.address(place), self.value(number, "s32")

        def initialise(lanes):
            self.block.shared.add_barrier(address(lanes)[0], number[0])

        def arrive(lanes):
            for at, count in zip(address(lanes), number[lanes], strict=True):
                self.block.shared.barriers[at].update(self.clock, *((1, count) if "expect_tx" in opcode else (count,)))
            self.tick()

        def wait(lanes):
            barrier, parity = self.block.shared.barriers[address(lanes)[0]], number[0]
            self.value(operands[0], "pred")[:] = True
            return lambda: barrier.phase % 2 != parity and self.learn(barrier.completed)

        return {"init": initialise, "arrive": arrive, "try_wait": wait}[opcode[1]]

    def _cp(self, opcode, *operands):
        if "bulk" not in opcode:
            return self._copy_by_lane(opcode, *operands)
        if "commit_group" in opcode or "wait_group" in opcode:
            return lambda lanes: self.copies.wait(*operands) if operands else self.copies.commit()
        if "reduce" in opcode:
            return self._add_in_bulk(opcode, *operands)
        is_load = len(operands) == 3
        shared, tensor, *barrier = operands if is_load else operands[::-1]
        places = [self.address(x) for x in (tensor, shared, *barrier)]
        coordinates = [self.value(x, "s32") for x in tensor.coordinates]

        def step(lanes):
            for lane in _LANES[lanes]:
                index, address, *barrier = (int(place(lane)) for place in places)
                tensor, box = self.block.parameters[index], (self, address, [int(x[lane]) for x in coordinates])
                tensor.load(*box, self.block.shared.barriers[barrier[0]]) if is_load else tensor.store(*box)

        return step

    def _copy_by_lane(self, opcode, to=None, source=None, size=None, given=None):
        """`cp.async`, done at once: its waits are Triton's work, and not checked."""
        if "global" not in opcode:
            return lambda lanes: None
        to, source, given = self.address(to), self.address(source), self.value(size if given is None else given, "u32")

        def step(lanes):
            values, is_read = np.zeros((32, size // 4), np.uint32), lanes & (given > 0)
            check_alignment(np.concatenate((to(lanes), source(is_read))), size)
            if is_read.any():
                array, at = self.block.memory.find(source(is_read), np.uint32, size // 4)
                values[is_read] = array[at]
            self.block.shared.store(self, to(lanes), values[lanes])

        return step

    def _mma(self, opcode, results, a, b, added):
        assert opcode[3:6] == ["m16n8k32" if opcode[-2] == "e4m3" else "m16n8k16", "row", "col"]
        a, b = ([self.value(x, "b32") for x in operand] for operand in (a, b))
        results, added = ([self.value(x, "f32") for x in operand] for operand in (results, added))

        def step(lanes):
            for result, x in zip(results, np.stack(added) + units.small_product(opcode[-2], a, b), strict=True):
                result[:] = x

        return step

    def _add_in_bulk(self, opcode, to, source, size):
        assert opcode[-2:] == ["add", "f32"]
        to, source, sizes = self.address(to), self.address(source), self.value(size, "u32")

        def step(lanes):
            (size,) = sizes[lanes].tolist()
            check_alignment(np.concatenate((to(lanes), source(lanes))), 16)
            array, at = self.block.memory.find(to(lanes), np.float32, size // 4)
            words = source(lanes)[:, None] // 4 + np.arange(size // 4)
            self.copies.read(words)
            np.add.at(array, at, self.block.shared.data.view(np.float32)[words])

        return step

    def _wgmma(self, opcode, *operands):
        if opcode[1] == "fence":
            return lambda lanes: None
        if opcode[1] != "mma_async":
            return lambda lanes: self.products.wait(*operands) if operands else self.products.commit()
        results, a, b, is_added, sign_a, sign_b, *transposed = operands
        assert sign_a == sign_b == 1 and opcode[-1] == opcode[-2] in ("f16", "bf16", "e4m3")
        rows, sums = np.array([result.index for result in results]), self.files[4].view(np.float32)
        a = [self.value(x, "b32") for x in a] if isinstance(a, list) else self.value(a, "b64")
        b, is_added = self.value(b, "b64"), self.value(is_added, "pred")

        def step(lanes):
            new = units.product(self, opcode[-1], 2 * len(rows), np.asarray(a), b, transposed or [0])
            sums[rows] = sums[rows] + new if is_added[0] else new

        return step
