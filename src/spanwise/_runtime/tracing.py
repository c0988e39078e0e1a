"""Turns host code that only checks, allocates and launches into straight-line Python, with lengths as its arguments.

Choosing a back end, tiles and arguments costs several times what a launch does. So once a call has repeated, its code
is run again on stand-ins (`symbolic.py`), and later calls run the function that those wrote. A size or a stride is a
constant of that function until it has been seen to vary, as under `torch.compile`.
"""

import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spanwise._runtime import eager
from spanwise._runtime.device import made_current
from spanwise._runtime.symbolic import MISS, Buffer, Input, Opaque, Source, Symbol
from spanwise._runtime.torch_private import empty_strided

_Result = TypeVar("_Result")

Length = Annotated[int, "length"]
"""Marks a parameter that varies as a tensor's size does."""

REFUSED = object()
"""What a trace returns for a call that must run its host code."""
MISSES_PER_TRACE = 40
"""A trace costs about what this many calls lose without one. So tracing in vain at most doubles the loss."""
_MOST_OPTIONS, _MOST_TRACES = 256, 32
_ALIGNMENT = 512
_IMMUTABLE = (int, float, str, torch.dtype, type(None))


class Trace(Source):
    """A `Source`, with the allocations and launches that follow its last guard."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Buffer] = []
        self.launches: list[Callable[[], str]] = []
        """Each adds its guards, and returns its line. It is called once the host code has returned."""

    def text(self, value: Any) -> str:
        """A tensor stands for its address."""
        if isinstance(value, Input):
            return value.data_ptr().name
        if isinstance(value, Buffer):
            is_empty = any(type(size) is int and size == 0 for size in value.shape)
            return "0" if is_empty else f"{self._variable(value)}_address"
        if isinstance(value, Tensor):
            if isinstance(value, Opaque) or value.untyped_storage().nbytes():
                raise TypeError("a launch takes a tensor that is no argument of the call")
            return "0"
        return super().text(value)

    def body(self, call: str, result: Any, device: torch.device) -> list[str]:
        """Of the function that `call` calls."""
        returned = result if type(result) is tuple else (result,)
        names = ", ".join("None" if x is None else self._variable(x) for x in returned)
        effects = [*self._allocations(returned, device), *(launch() for launch in self.launches)]
        if device.index is not None:
            self.lines[f"if {self.text(torch.accelerator.current_device_index)}() != {device.index}:"] = None
            self.lines[f" with {self.text(made_current)}({self.text(device)}): return {call}"] = None
        return [*self.lines, *effects, f"return {names}{',' * (returned is result)}"]

    def _variable(self, buffer: Buffer) -> str:
        return f"b{[id(each) for each in self.buffers].index(id(buffer))}"

    def _allocations(self, returned: tuple[Any, ...], device: torch.device) -> Iterator[str]:
        """What only the kernels see is carved from one allocation."""
        empty, offsets, end = f"{self.text(empty_strided)}[{device.type!r}]", {}, 0
        for buffer in self.buffers:
            name = self._variable(buffer)
            if buffer.device != device:
                raise TypeError("a call allocates on two devices")
            if buffer.is_zeroed or any(buffer is x for x in returned):
                layout = self.text((buffer.shape, buffer.stride(), buffer.dtype))
                yield f"{name} = {empty}{layout}{'.zero_()' * buffer.is_zeroed}; {name}_address = {name}.data_ptr()"
            else:
                offsets[name] = end
                end += (buffer.itemsize * buffer.numel() + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT
        if offsets:
            yield f"scratch = {empty}{self.text(((end // 4,), (1,), torch.float32))}; start = scratch.data_ptr()"
            yield from (f"{name}_address = start + {self.text(offset)}" for name, offset in offsets.items())


class _Thread(threading.local):
    trace: Trace | None = None
    launches = 0
    """It grows whenever a kernel runs that a trace could launch."""


thread = _Thread()


class _NoOps(TorchFunctionMode):
    """A trace would leave out any op of PyTorch's. Only the description of an empty constant may be read."""

    has_refused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ != "__get__" or isinstance(args[0], Opaque) or args[0].numel():
            self.has_refused = True
            raise RuntimeError(f"{function} cannot be traced")
        return function(*args)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        # The host code may have caught the refusal, and gone on another way.
        if self.has_refused:
            raise RuntimeError("an op cannot be traced")


class _Traces:
    """Those of the calls with one set of options."""

    def __init__(self) -> None:
        self.functions: tuple[Callable[..., Any], ...] = ()
        """The one that served last comes first."""
        self.misses = 0
        self._first: dict[str, int] = {}
        self._varying: set[str] = set()

    def varies(self, size: str, value: int) -> bool:
        if self._first.setdefault(size, value) != value and size not in self._varying:
            self._varying.add(size)
            # They took it for a constant, and will be traced again in the wider form.
            self.functions = ()
        return size in self._varying


class Traced(Generic[_Result]):
    """Calls `function`, or a trace of it. It takes tensors or None, lengths, then options, and returns new tensors.

    Its work depends on nothing but its arguments, and changes nothing but through a `Launcher`. If it runs an op of
    PyTorch's or uses a view, other than an argument's `transpose`, calls that take that branch are not traced.
    Nor are those that pass a tensor as an option. Call it inside a registered op, or where
    `eager.is_unobserved`.
    """

    def __init__(self, function: Callable[..., _Result]) -> None:
        self.function = function
        kinds = (each.annotation for each in inspect.signature(function).parameters.values())
        self._varying = list(itertools.takewhile(lambda kind: kind in (Tensor, Tensor | None, Length), kinds))
        self._options = slice(len(self._varying), None)
        self._known: dict[tuple[Any, ...], _Traces] = {}

    def __call__(self, *arguments: Any) -> _Result:
        if thread.trace:
            return self.function(*arguments)
        try:
            traces = self._known.get(arguments[self._options])
        except TypeError:
            return self.function(*arguments)
        if traces is not None and eager.is_on:
            functions = traces.functions
            for function in functions:
                if (result := function(*arguments)) is not MISS:
                    if function is not functions[0]:
                        traces.functions = (function, *(each for each in functions if each is not function))
                    if result is REFUSED:
                        return self.function(*arguments)
                    thread.launches += 1
                    return result
        launches = thread.launches
        result = self.function(*arguments)
        if thread.launches > launches and _is_immutable(options := arguments[self._options]):
            if traces is None:
                if len(self._known) >= _MOST_OPTIONS:
                    self._known.clear()
                traces = self._known[options] = _Traces()
            traces.misses += 1
            if traces.misses >= MISSES_PER_TRACE:
                traces.misses, function = 0, self._trace(arguments, traces)
                traces.functions = (function, *traces.functions[: _MOST_TRACES - 1])
        return result

    def _trace(self, arguments: tuple[Any, ...], traces: _Traces) -> Callable[..., Any]:
        trace, names, stand_ins = Trace(), [f"a{i}" for i in range(len(arguments))], []
        for name, x, kind in itertools.zip_longest(names, arguments, self._varying):
            if isinstance(x, Tensor):
                x = Input(trace, name, x, trace.buffers, traces.varies)
            elif kind == Length:
                x = Symbol(trace, name, x) if traces.varies(name, x) else int(Symbol(trace, name, x))
            else:
                # True equals 1, which equals 1.0, but a check may take one and refuse another.
                trace.guard(f"{name} is None" if x is None else f"type({name}) is {trace.text(type(x))}")
            stand_ins.append(x)
        call = f"traced({', '.join(names)})"
        try:
            thread.trace = trace
            with _NoOps():
                result = self.function(*stand_ins)
            body = trace.body(call, result, arguments[0].device)
        except Exception:
            # The real call has just succeeded, so this is something that a stand-in cannot do.
            body = [*trace.lines, f"return {trace.text(REFUSED)}"]
        finally:
            thread.trace = None
            # They close a cycle, which would keep the call's tensors until the garbage collector ran.
            trace.launches.clear()
        source = "\n ".join([f"def {call}:", *body])
        exec(compile(source, f"<trace of {self.function.__qualname__}>", "exec"), trace.globals)
        return trace.globals["traced"]


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else isinstance(value, _IMMUTABLE)
