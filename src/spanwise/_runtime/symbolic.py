"""Stand-ins for sizes and tensors, which write down what host code does with them as the source of a function.

A stand-in has no memory, and gives away no value without adding a *guard*: a line that leaves the function unless the
value is the same. So the function does what the host code would have done, or nothing.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MISS = object()
"""What the function returns when a guard fails."""


class Expression:
    """Python source that stands for a value."""

    def __init__(self, name: str) -> None:
        self.name = name


class Source:
    """The lines of a function that read its arguments, compute and guard. They change nothing."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.globals: dict[str, Any] = {"MISS": MISS}
        self._names: dict[str, str] = {}

    def name(self, expression: str) -> str:
        """A variable that holds its value."""
        if expression not in self._names:
            self._names[expression] = f"x{len(self._names)}"
            self.lines[f"{self._names[expression]} = {expression}"] = None
        return self._names[expression]

    def guard(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return MISS"] = None

    def text(self, value: Any) -> str:
        """An expression for an `Expression`, a tuple or a constant."""
        if isinstance(value, Expression):
            return value.name
        if isinstance(value, tuple):
            return f"({''.join(self.text(each) + ', ' for each in value)})"
        if value is None or type(value) in (int, bool):
            return repr(value)
        self.globals[name := f"c{id(value)}"] = value
        return name


def _arithmetic(sign: str, apply: Callable[[int, int], int], is_reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, (int, Symbol)):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        name = self.source.name(f"{self.source.text(left)} {sign} {self.source.text(right)}")
        return Symbol(self.source, name, apply(example(left), example(right)))

    return method


def _comparison(sign: str, opposite: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, (int, float, Symbol)):
            return NotImplemented
        holds = apply(self.value, example(other))
        self.source.guard(f"{self.name} {sign if holds else opposite} {self.source.text(other)}")
        return holds

    return method


class Symbol(Expression):
    """An integer that may differ in the next call. A comparison guards its outcome, and `int` its value.

    It has no hash, so it cannot get into a cache.
    """

    def __init__(self, source: Source, name: str, value: int) -> None:
        self.source, self.name, self.value = source, name, value

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __or__, __ror__ = _arithmetic("|", operator.or_), _arithmetic("|", operator.or_, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv), _arithmetic("//", operator.floordiv, True)
    __eq__, __ne__ = _comparison("==", "!=", operator.eq), _comparison("!=", "==", operator.ne)
    __lt__, __ge__ = _comparison("<", ">=", operator.lt), _comparison(">=", "<", operator.ge)
    __gt__, __le__ = _comparison(">", "<=", operator.gt), _comparison("<=", ">", operator.le)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.source.guard(f"{self.name} == {self.value}")
        return self.value


def example(value: Any) -> Any:
    """What a `Symbol` was in the call that is being traced. It adds no guard."""
    return value.value if isinstance(value, Symbol) else value


class Opaque(Tensor):
    """A view or a copy of a stand-in. Making it changes nothing, and any use of it ends the trace."""

    def __new__(cls, *arguments: Any) -> Any:
        return Tensor.__new__(cls)


class StandIn(Opaque):
    """A tensor's description. It answers the questions below, and any other ends a trace."""

    dtype: Any = None
    device: Any = None
    shape: Any = None
    is_meta = requires_grad = False
    made: list["Buffer"]
    """The call's buffers so far."""

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return self.dtype.itemsize

    def numel(self) -> Any:
        return math.prod(self.shape)

    def stride(self) -> Any:  # type: ignore[override]
        """Those of a contiguous tensor."""
        return tuple(itertools.accumulate(reversed(self.shape), operator.mul, initial=1))[-2::-1]

    def contiguous(self) -> "StandIn":  # type: ignore[override]
        return self

    def to(self, dtype: torch.dtype) -> Any:  # type: ignore[override]
        return self if self.dtype == dtype else Opaque()

    def float(self) -> Any:
        return self.to(torch.float32)

    def __getitem__(self, index: Any) -> Any:
        return Opaque()

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "Buffer":  # type: ignore[override]
        return Buffer(self, shape, dtype, False)

    def new_zeros(self, *shape: Any, dtype: torch.dtype | None = None) -> "Buffer":  # type: ignore[override]
        return Buffer(self, shape, dtype, True)


class Buffer(StandIn):
    """A tensor that the call allocates."""

    def __init__(self, like: StandIn, shape: Sequence[Any], dtype: torch.dtype | None, is_zeroed: bool) -> None:
        self.shape = tuple(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape)
        self.dtype, self.device, self.made, self.is_zeroed = dtype or like.dtype, like.device, like.made, is_zeroed
        self.made.append(self)


class Input(StandIn):
    """An argument. Its shape, strides and address are read only if the host code asks for them."""

    def __init__(
        self, source: Source, name: str, real: Tensor, made: list[Buffer], varies: Callable[[str, int], bool]
    ) -> None:
        self.source, self.variable, self.given, self.made, self._varies = source, name, real, made, varies
        self.dtype, self.device = real.dtype, real.device
        self._facts: dict[str, tuple[Any, ...]] = {"shape": tuple(real.shape), "stride()": real.stride()}
        self._read: dict[str, tuple[Any, ...]] = {}
        self._address, self._is_contiguous = real.data_ptr(), real.is_contiguous()
        source.guard(f"{name} is not None and {name}.dtype is {source.text(real.dtype)}")
        source.guard(f"{name}.device == {source.text(real.device)}")

    @property
    def shape(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self._integers("shape")

    def stride(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self._integers("stride()")

    def data_ptr(self) -> Any:
        return Symbol(self.source, self.source.name(f"{self.variable}.data_ptr()"), self._address)

    def is_contiguous(self) -> bool:  # type: ignore[override]
        self.source.guard(f"{self.variable}.is_contiguous() is {self._is_contiguous}")
        return self._is_contiguous

    def contiguous(self) -> Any:  # type: ignore[override]
        return self if self.is_contiguous() else Opaque()

    def transpose(self, first: int, second: int) -> "Input":
        return Transposed(self, first, second)

    def _integers(self, what: str) -> tuple[Any, ...]:
        """Symbols for those that have been seen to vary. The rest are guarded to stay as they are."""
        if what not in self._read:
            source, values, whole = self.source, self._facts[what], f"{self.variable}.{what}"
            varying = [self._varies(f"{whole}[{axis}]", value) for axis, value in enumerate(values)]
            if any(varying):
                whole = source.name(whole)
                names = [f"{whole}_{axis}" for axis in range(len(values))]
                source.guard(f"len({whole}) == {len(values)}")
                source.lines[f"{', '.join(names)}, = {whole}"] = None
                symbols = [Symbol(source, *each) for each in zip(names, values, strict=True)]
                values = tuple(x if varies else int(x) for x, varies in zip(symbols, varying, strict=True))
            else:
                source.guard(f"{whole} == {values}")
            self._read[what] = values
        return self._read[what]


class Transposed(Input):
    """The one view that a trace can follow: an argument with two axes swapped."""

    def __init__(self, base: Input, first: int, second: int) -> None:
        vars(self).update(vars(base))
        self._of, self._axes = base, (first, second)

    def is_contiguous(self) -> bool:  # type: ignore[override]
        raise TypeError("a trace does not know whether a transpose is contiguous")

    def contiguous(self) -> Any:  # type: ignore[override]
        return Opaque()

    def _integers(self, what: str) -> tuple[Any, ...]:
        values, (first, second) = list(self._of._integers(what)), self._axes
        values[first], values[second] = values[second], values[first]
        return tuple(values)
