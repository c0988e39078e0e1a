"""What the kernels do so that cost follows live tiles: they skip gaps, split long lines, and choose a backward."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.attention import _survey
from spanwise.attention._backends import load
from spanwise.attention._options import Options
from spanwise.attention._problem import Partial, Problem
from spanwise.platform._target import find_target
from spanwise.testing._reference import dense_attention
from tests.helpers import HOPPER, HOPPER_64, HOPPER_OTHERS, TRITON, assert_accurate, check, over
from tests.sharding import replayed

LONG = _survey.LONG.value + 4200
WIDEST = HOPPER._replace(dim=512)


class Survey(NamedTuple):
    is_chosen: bool
    """Whether the mask decides if its launch is due."""
    is_due: bool
    split_lines: int
    """Of the first plane."""


@contextlib.contextmanager
def surveys():
    """Collects those of hopper's launches."""
    taken, found = [], []

    def take(problem, is_needed, by_rows, when, *rest):
        taken.append((when is not _survey.ALWAYS, _survey.take_survey(problem, is_needed, by_rows, when, *rest)))
        return taken[-1][1]

    with mock.patch("spanwise.attention._hopper._schedules.take_survey", take):
        yield found
    found += [Survey(is_chosen, bool(x[1]), int(x[2]) if len(x) > 2 else 0) for is_chosen, x in taken if x.numel()]


def scattered(q_len, k_len, device):
    """[1, 1, q_len, k_len]: a few islands far apart, and two first rows that see more of them, with one at each end."""
    visible = torch.zeros(q_len, k_len, dtype=torch.bool)
    for first in (0, 4000, 4096 * 3 - 5, k_len - 4096, k_len - 70):
        visible[:2, first : first + 300] = True
    visible[5:, 3], visible[130:, 20_000:20_010], visible[7:, -9:] = True, True, True
    return visible[None, None].to(device)


@pytest.mark.slow
@over(TRITON, HOPPER_64, HOPPER, *HOPPER_OTHERS, WIDEST)
@pytest.mark.parametrize("is_long_in", ["keys", "rows"])
def test_gaps_are_skipped_and_a_long_line_is_split(setup, is_long_in, untraced):
    visible = scattered(400, LONG, setup.device)
    visible = visible if is_long_in == "keys" else visible.mT
    inputs, mask = setup.inputs(*visible.shape[2:], heads=1), sw.Mask.from_dense(visible)
    with surveys() if setup.backend == "hopper" else contextlib.nullcontext() as found:
        check(setup, *inputs, mask, visible=visible, lse_loss=True)
    assert found is None or any(each.is_due and each.split_lines for each in found)


@pytest.mark.hardware
@over(HOPPER, HOPPER_64._replace(deterministic=True), WIDEST)
@pytest.mark.parametrize("shape", [(400, LONG), (LONG, 400)])
@pytest.mark.parametrize(("batch", "heads", "kv_heads", "planes"), [(2, 4, 2, 4), (1, 6, 1, 1)])
def test_split_lines_with_every_option(setup, shape, batch, heads, kv_heads, planes, untraced):
    visible = scattered(400, LONG, setup.device).repeat(batch, planes, 1, 1)
    visible[0, 0, 200:202] = visible[-1, -1, 399] = True
    visible = visible if shape[0] == 400 else visible.mT
    inputs = setup.inputs(*shape, batch=batch, heads=heads, kv_heads=kv_heads)
    sinks = torch.linspace(-2, 6, heads, device=setup.device)
    with surveys() as found:
        check(setup, *inputs, sw.Mask.from_dense(visible), visible=visible, sinks=sinks, lse_loss=True)
    assert any(each.is_due and each.split_lines for each in found)


@pytest.mark.hardware
@over(HOPPER, HOPPER._replace(deterministic=True))
def test_split_lines_merge_with_earlier_stages(setup, untraced):
    length = 2 * LONG
    mask = sw.masks.global_window(length, 3, 100, 100, device=setup.device)
    (q, k, v), dout = setup.inputs(length, heads=1), setup.dout(length, heads=1)
    with surveys() as found:
        got = replayed(2, "ring", "contiguous")(setup, q, k, v, mask, dout=dout, dlse=None, sinks=None)
    assert sum(each.split_lines > 0 for each in found) >= 4
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out = sw.attention(*leaves, mask, backend="torch")
    gradients = torch.autograd.grad(out, leaves, dout.double())
    for name, exact in zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True):
        for tokens in (slice(3), slice(3, None)):
            error = (got[name][:, tokens] - exact[:, tokens]).norm() / exact[:, tokens].norm()
            assert error < torch.finfo(setup.dtype).eps, name


@pytest.mark.slow
@over(HOPPER, HOPPER_64)
@pytest.mark.parametrize("kv_heads", [4, 1])
def test_one_call_takes_two_passes_or_one_as_its_mask_is_sparse_or_dense(setup, kv_heads, untraced):
    # Which are due, of the pass that also finds dQ, the pass that does not, and dQ's own.
    cases = [(260, 130, [False, True, True]), (520, 130, [True, False, False]), (130, 260, [])]
    for q_len, k_len, expected in cases:
        with surveys() as found, mock.patch("spanwise.attention._hopper._passes._LEAST_TO_CHOOSE", 0):
            check(setup, *setup.inputs(q_len, k_len, heads=4, kv_heads=kv_heads), lse_loss=True)
        assert [each.is_due for each in found if each.is_chosen] == expected


@pytest.mark.slow
@over(HOPPER_64)
@pytest.mark.parametrize(("tiles", "split_lines"), [(5, 1), (6, 0)])
def test_a_resumed_stage_splits_the_lines_that_overflow_whole_waves(setup, tiles, split_lines):
    """Four heads on eight SMs. The first row tile sees nothing, and the last is not full."""
    length = 128 * tiles + 120
    q, k, v = setup.inputs(length, 600, heads=4)
    visible = (torch.arange(length, device=setup.device) >= 128)[:, None].expand(1, 1, -1, 600).clone()
    visible[..., :60] = True
    options, target = Options(setup.dim**-0.5, None, 0.0, q.dtype, False, None), find_target(q.device)
    result = Partial(torch.empty_like(q, dtype=torch.float32), q.new_empty(1, 4, length, dtype=torch.float32))
    with surveys() as found:
        for keys in (slice(60), slice(60, None)):
            plan = sw.Mask.from_dense(visible[..., keys])._plan
            problem = Problem(q, k[:, keys], v[:, keys], plan, options, target=dataclasses.replace(target, sm_count=8))
            load("hopper").forward(problem, result, None, resume=keys.start is not None)
    assert found[-1].split_lines == split_lines
    reference = functools.partial(dense_attention, visible=visible)
    assert_accurate(result._asdict(), reference, {"q": q, "k": k, "v": v}, torch.zeros_like(q))
