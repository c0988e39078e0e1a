"""Which loader `hopper` gives a prefill, and the edges of the one that copies whole boxes of tokens with TMA."""

import pytest
import torch

from spanwise._runtime.launcher import Launcher, Tiled
from tests.helpers import over
from tests.paged.test_layouts import heads_first, in_a_pool_of_layers, relaid, side_by_side
from tests.paging import HOPPER, assert_attends, attend, make_step, raw_attend, visibility

on_hopper = over(HOPPER)


@pytest.fixture
def loader_of(monkeypatch, untraced):
    """Checks a step's result, and names its loader."""

    def run(step):
        launched, launch = [], Launcher.__call__

        def noted(*arguments, **options):
            launched.extend(arguments)
            launch(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Launcher, "__call__", noted)
            got = attend(step)
        assert_attends(got, step)
        return "TMA" if any(isinstance(argument, Tiled) for argument in launched) else "gather"

    return run


@pytest.mark.slow_except("48-TMA")
@on_hopper
@pytest.mark.parametrize(("page_size", "loader"), [(8, "gather"), (24, "gather"), (48, "TMA"), (256, "TMA")])
def test_page_sizes(setup, loader_of, page_size, loader):
    step = make_step(setup, [(70, 401)], heads=2, kv_heads=1, page_size=page_size, window=300)
    assert loader_of(step) == loader


@pytest.mark.slow
@over(HOPPER._replace(dtype=torch.float16))
@pytest.mark.parametrize(
    ("dim", "v_dim", "loader"), [(64, 64, "TMA"), (192, 128, "TMA"), (256, 256, "TMA"), (8, 72, "gather")]
)
def test_head_dims(setup, loader_of, dim, v_dim, loader):
    step = make_step(setup._replace(dim=dim, v_dim=v_dim), [(70, 333)], window=200)
    assert loader_of(step) == loader


def with_a_gap_between_pages(k, v):
    return [torch.cat((x, x[:, :1] * torch.nan), 1)[:, :-1] for x in (k, v)]


@pytest.mark.slow
@on_hopper
@pytest.mark.parametrize(
    ("lay", "loader"),
    [(side_by_side, "TMA"), (heads_first, "TMA"), (in_a_pool_of_layers, "TMA"), (with_a_gap_between_pages, "gather")],
)
def test_layouts(setup, loader_of, lay, loader):
    assert loader_of(relaid(make_step(setup, [(20, 150)]), lay)) == loader


@pytest.mark.slow
@on_hopper
def test_kv_heads_that_are_one_head_expanded(setup, loader_of):
    step = make_step(setup, [(20, 150)])
    shared = {name: getattr(step, name) for name in ("keys", "values", "k_cache", "v_cache")}
    assert loader_of(step._replace(**{name: x[:, :, :1].expand_as(x) for name, x in shared.items()})) == "gather"


@pytest.mark.slow_except("130-5")
@on_hopper
@pytest.mark.parametrize(("length", "window"), [(9, None), (29, 2), (128, None), (130, 5), (144, 119), (273, 240)])
def test_nan_in_the_slots_of_a_box_that_are_not_the_blocks_own(setup, loader_of, length, window):
    """They lie before the window, after the last key, or both, in one box or in two tiles."""
    assert loader_of(make_step(setup, [(9, length)], heads=2, kv_heads=1, window=window)) == "TMA"


@pytest.mark.slow
@on_hopper
def test_a_missing_page_of_several_boxes_that_spans_two_tiles(setup):
    step = make_step(setup, [(10, 200)], heads=2, kv_heads=1, page_size=48)
    step.table[0, 2], visible = -1, visibility(step, 0)
    visible[:, 96:144] = False
    assert_attends(raw_attend(step), step, [visible])
