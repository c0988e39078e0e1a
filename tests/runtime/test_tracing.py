"""A trace does what its host code would have done, or leaves the call to that code."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import Tensor

from spanwise._runtime import eager, tracing
from spanwise._runtime.tracing import Length, Traced, thread

launches = []
STATE = torch.ones(1)


@pytest.fixture(autouse=True)
def no_launches():
    launches.clear()


def launch(*arguments):
    """As a `Launcher` does, for a kernel that only notes its arguments."""
    if trace := thread.trace:
        trace.launches.append(lambda: f"{trace.text(launches.append)}({trace.text(arguments)})")
    else:
        thread.launches += 1
        launches.append(tuple(x.data_ptr() if isinstance(x, Tensor) else x for x in arguments))


def traced(function):
    """With a count of the calls that ran the host code on real tensors."""
    call, call.runs = Traced(function), 0

    def counted(*arguments):
        call.runs += thread.trace is None
        return function(*arguments)

    call.function = counted
    return call


def test_a_trace_launches_on_its_own_tensors_and_buffers():
    @traced
    def work(x: Tensor, y: Tensor, size: int):
        out, first, second = (x.new_empty(size) for _ in range(3))
        launch(x, y, out, first, second, counter := x.new_zeros(size))
        return out, counter

    x, y = torch.zeros(4), torch.zeros(4)
    for _ in range(2):
        work(x, x, 200)
    out, counter = work(x, y, 200)
    *given, first, second, _ = launches[-1]
    assert work.runs == 2 and given == [x.data_ptr(), y.data_ptr(), out.data_ptr()]
    assert first not in given and second - first >= 800 and torch.equal(counter, torch.zeros(200))


def test_a_new_length_is_only_an_argument():
    @traced
    def work(x: Tensor, keys: Length):
        rows = x.shape[0]
        launch(-(-rows // 4), min(keys, 100), x.stride()[0] * 2 | 1, 7 % rows - keys)
        return x.new_empty(rows + 1, 3)

    def check(rows, keys):
        assert work(torch.zeros(rows, keys), keys).shape == (rows + 1, 3)
        assert launches[-1] == (-(-rows // 4), min(keys, 100), keys * 2 | 1, 7 % rows - keys)

    for rows, keys in ((1, 2), (2, 3), (3, 4), (3, 4), (4, 101), (4, 101)):
        check(rows, keys)
    runs = work.runs
    for rows in range(1, 30):
        for keys in (5, 99, 100, 101, 1000):
            check(rows, keys)
    assert work.runs == runs


def test_a_size_that_the_host_code_needs_as_a_number_is_held_to_it():
    @traced
    def work(x: Tensor):
        launch(sum(range(x.shape[0])))

    for rows in (2, 3, 4, 5, 4, 3, 6, 5, 5, 3, 6):
        work(torch.zeros(rows))
        assert launches[-1] == (sum(range(rows)),)


def test_a_trace_follows_a_transposed_argument():
    @traced
    def work(x: Tensor):
        launch(y := x.transpose(0, -1), *y.shape, *y.stride())

    for rows in range(2, 12):
        work(x := torch.zeros(3, 4, rows))
        assert launches[-1] == (x.data_ptr(), rows, 4, 3, 1, rows, 4 * rows)
    assert work.runs == 4


def shrugs(x, out):
    with contextlib.suppress(Exception):
        x.add_(0)


FAULTS = {
    "an op whose error is caught": shrugs,
    "an op on its result": lambda x, out: out.fill_(1).mul_(2),
    "an op on an input": lambda x, out: x.add_(1),
    "an op on another tensor": lambda x, out: STATE.add_(1),
    "an assignment": lambda x, out: x.__setitem__(0, 3.0),
    "an op on a view": lambda x, out: x[1:].add_(1),
    "a value read": lambda x, out: x.tolist(),
    "a branch on a value": lambda x, out: 1 if x[0] else 0,
    "a branch on a comparison": lambda x, out: 1 if x[0] == 1 else 0,
    "a view's shape": lambda x, out: launch(x[1:].shape[0]),
    "a launch on a view": lambda x, out: launch(x[1:]),
    "an op on a transposed input": lambda x, out: x.transpose(0, 0).neg_(),
    "a launch on a transposed copy": lambda x, out: launch(x.transpose(0, 0).contiguous()),
    "a launch on a copy": lambda x, out: launch(x.to(torch.float64)),
    "a launch on another tensor": lambda x, out: launch(STATE),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_call_that_does_more_than_launch_runs_whole_every_time_and_is_tried_once(fault):
    @traced
    def work(x: Tensor):
        launch(out := x.new_empty(1))
        FAULTS[fault](x, out)
        return out

    x, before = torch.zeros(4), STATE.item()
    with mock.patch.object(work, "_trace", wraps=work._trace) as trace:
        outs = [work(x) for _ in range(5)]
    assert (work.runs, trace.call_count) == (5, 1)
    assert STATE.item() - before == 5 * (fault == "an op on another tensor")
    assert fault != "an op on its result" or [out.item() for out in outs] == [2] * 5
    assert fault != "an op on an input" or x.tolist() == [5] * 4


def test_only_the_branch_that_cannot_be_traced_is_refused():
    @traced
    def work(x: Tensor):
        launch(x.contiguous())

    for x in 2 * [torch.zeros(2, 2).T] + 2 * [torch.zeros(2, 2)]:
        work(x)
    runs = work.runs
    work(x)
    assert work.runs == runs and launches[-1] == (x.data_ptr(),)
    work(x.T)
    assert work.runs == runs + 1 and launches[-1] != (x.data_ptr(),)


def test_a_call_that_differs_in_anything_that_was_read_runs_the_host_code():
    def host_code(x: Tensor, y: Tensor | None, option):
        launch(x.ndim, x.stride()[0], x.data_ptr() % 16 == 0)

    x = torch.zeros(2, 2)
    changed = [(y, None) for y in (x[None], x.T, x.int(), x.to("meta"), torch.zeros(5)[1:].view(2, 2))] + [(x, x)]
    for tensors, option in [*((each, 1) for each in changed), *(((x, None), each) for each in (2, True, 1.0, [1]))]:
        work = traced(host_code)
        for _ in range(3):
            work(x, None, 1)
        work(*tensors, option)
        assert work.runs == 3


def test_an_option_that_can_change_is_not_traced():
    @traced
    def work(x: Tensor, option):
        launch(option.pop())

    class Countdown:
        pop = [1, 2, 3, 4].pop

    for _ in range(4):
        work(STATE, Countdown)
    assert launches == [(4,), (3,), (2,), (1,)]


def test_a_trace_gives_an_inference_tensor_only_in_inference_mode():
    @traced
    def work(x: Tensor):
        launch(out := x.new_empty(1))
        return out

    for is_on in (True, True, True, False, True):
        with torch.inference_mode(is_on):
            assert work(STATE).is_inference() == is_on
    assert work.runs == 2


def test_no_trace_runs_with_the_fast_path_off():
    @traced
    def work(x: Tensor):
        launch(x)

    for _ in range(3):
        work(STATE)
    with mock.patch.object(eager, "is_on", False):
        work(STATE)
    assert work.runs == 3


def test_a_call_that_becomes_common_takes_the_place_of_the_stalest_trace():
    @traced
    def work(x: Tensor):
        launch(int(x.shape[0]))

    for rows in range(1, 200):
        work(torch.zeros(rows))
    runs = work.runs
    for _ in range(10):
        work(torch.zeros(500))
    assert work.runs <= runs + 2 and len(work._known[()].functions) == tracing._MOST_TRACES


def test_tracing_keeps_no_tensor_alive():
    @traced
    def work(x: Tensor):
        launch(x)

    gc.disable()
    try:
        for _ in range(3):
            work(x := torch.zeros(4))
            alive = weakref.ref(x)
            del x
            assert alive() is None
    finally:
        gc.enable()
    assert work.runs == 2
