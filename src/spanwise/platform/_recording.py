"""Repeats a call that only checks, allocates and launches, without working out its launches again.

A model's layers make the same call on other tensors. Choosing the back end, the tiles and the arguments costs several
times what the launch does, so one such call is recorded, and the rest replay it.
"""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from spanwise.platform._direct import EMPTY
from spanwise.platform._target import made_current

_Result = TypeVar("_Result")
_Fetch = Callable[[list[Any]], Any]
"""Makes a value from a list with an entry for each tensor of a replay: its inputs, and then what it allocates."""

_MOST_KEPT = 256
_ALIGNMENT = 512
_IMMUTABLE = (int, float, str, tuple, torch.dtype, type(None))


class Derived(NamedTuple):
    """An argument of a launch that is made from a tensor's address."""

    tensor: Tensor
    make: Callable[[int], Any]


class _Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_cleared: bool


class _Recording:
    def __init__(self, inputs: list[Tensor]) -> None:
        self.inputs, self.allocated = inputs, list[tuple[Tensor, _Buffer]]()
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.is_whole = True


class _Thread(threading.local):
    recording: _Recording | None = None


_thread = _Thread()


def allocate(like: Tensor, *shape: int, dtype: torch.dtype, is_cleared: bool = False) -> Tensor:
    """A new tensor on the device of `like`, which a replay will allocate too."""
    x = like.new_zeros(shape, dtype=dtype) if is_cleared else like.new_empty(shape, dtype=dtype)
    if recording := _thread.recording:
        recording.allocated.append((x, _Buffer(shape, x.stride(), dtype, is_cleared)))
    return x


def is_recording() -> bool:
    return _thread.recording is not None


def note_launch(start: Callable[..., None] | None, arguments: tuple[Any, ...] = ()) -> None:
    """`start(*arguments)`, with addresses for tensors, repeats the launch. It is None if that cannot be done yet."""
    if recording := _thread.recording:
        if start:
            recording.launches.append((start, arguments))
        else:
            recording.is_whole = False


class _ForeignTensorError(Exception):
    """Some other op made a tensor, and a replay would leave that op out."""


def _fetcher(value: Any, tensors: list[Tensor]) -> _Fetch | None:
    """None for a value that every replay shares."""
    if isinstance(value, Tensor):
        for place, known in enumerate(tensors):
            if known is value:
                return operator.itemgetter(place)
        if value.untyped_storage().nbytes():
            raise _ForeignTensorError
    elif type(value) is Derived and (address := _fetcher(value.tensor, tensors)):
        make = value.make
        return lambda entries: make(address(entries))
    elif isinstance(value, tuple):
        fetchers = {place: fetch for place, x in enumerate(value) if (fetch := _fetcher(x, tensors))}
        shared = [None if place in fetchers else x for place, x in enumerate(value)]
        return functools.partial(_fill, shared, list(fetchers.items())) if fetchers else None
    return None


def _fill(shared: list[Any], fetchers: list[tuple[int, _Fetch]], entries: list[Any]) -> tuple[Any, ...]:
    values = shared.copy()
    for place, fetch in fetchers:
        values[place] = fetch(entries)
    return tuple(values)


class _Replay:
    """What only the kernels see of a call's buffers is carved from one allocation."""

    def __init__(self, recording: _Recording, results: Any) -> None:
        returned = {id(x) for x in (results if isinstance(results, tuple) else (results,))}
        self._buffers, self._offsets, self._scratch_bytes = list[_Buffer](), list[int](), 0
        tensors, scratch = recording.inputs.copy(), []
        for x, buffer in recording.allocated:
            if id(x) in returned or buffer.is_cleared:
                tensors.append(x)
                self._buffers.append(buffer)
            else:
                scratch.append(x)
                self._offsets.append(self._scratch_bytes)
                self._scratch_bytes += -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._device, self._kind = tensors[0].device, tensors[0].device.type
        self._launches = [(start, _required(each, tensors + scratch)) for start, each in recording.launches]
        self._results = _required(results, tensors)

    def run(self, tensors: list[Tensor]) -> Any:
        empty = EMPTY[self._kind]
        with made_current(self._device):
            for shape, strides, dtype, is_cleared in self._buffers:
                x = empty(shape, strides, dtype)
                tensors.append(x.zero_() if is_cleared else x)
            addresses = list(map(Tensor.data_ptr, tensors))
            if self._offsets:
                scratch = empty((self._scratch_bytes // 4,), (1,), torch.float32)
                addresses += map(scratch.data_ptr().__add__, self._offsets)
            for start, fetch in self._launches:
                start(*fetch(addresses))
        return self._results(tensors)


def _required(value: Any, tensors: list[Tensor]) -> _Fetch:
    if (fetch := _fetcher(value, tensors)) is None:
        raise _ForeignTensorError
    return fetch


class Replayed(Generic[_Result]):
    """Runs `call(*tensors, *options, *others)`, which returns a tensor or a plain tuple. The tensors are unobserved.

    Its work depends on no tensor's contents, and on nothing in `others` that the rest does not settle. Where it
    launches kernels it gets new tensors from `allocate`, and no op of PyTorch's writes to those or to its inputs. If it
    uses any other tensor, even a view, it is not replayed.
    """

    def __init__(self, call: Callable[..., _Result]) -> None:
        self._call = call
        self._known: dict[tuple[Any, ...], _Replay | int] = {}
        """Or how often a call was seen. Recording has a cost, so it is tried only the second and third time."""

    def __call__(self, tensors: tuple[Tensor | None, ...], options: tuple[Any, ...], *others: Any) -> _Result:
        # True equals 1, which equals 1.0, but a check may take one and refuse another.
        given, facts = [], [options, *map(type, options)]
        for x in tensors:
            if x is not None:
                given.append(x)
            facts.append(x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16))
        try:
            known = self._known.get(key := tuple(facts), 0)
        except TypeError:
            known = -1
        if not isinstance(known, int):
            if _thread.recording is None:
                return known.run(given)
        elif _thread.recording is None and known >= 0 and (known or all(isinstance(x, _IMMUTABLE) for x in options)):
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            if known in (1, 2):
                results, replay = self._record(tensors, (*options, *others))
            else:
                results, replay = self._call(*tensors, *options, *others), None
            self._known[key] = replay or known + 1
            return results
        return self._call(*tensors, *options, *others)

    def _record(self, tensors: tuple[Tensor | None, ...], rest: tuple[Any, ...]) -> tuple[_Result, _Replay | None]:
        # Tensors are told apart by identity, and one may be given twice.
        apart = [x if x is None or id(x) not in map(id, tensors[:i]) else x.detach() for i, x in enumerate(tensors)]
        _thread.recording = recording = _Recording([x for x in apart if x is not None])
        try:
            results = self._call(*apart, *rest)
        finally:
            _thread.recording = None
        try:
            return results, _Replay(recording, results) if recording.launches and recording.is_whole else None
        except _ForeignTensorError:
            return results, None
