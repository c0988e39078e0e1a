"""What a launch needs to know of a whole plan. The host may not wait for that, so a small kernel finds it first.

A survey is int32: the counter from which work items are claimed, then whether the launch is due. For a *long* problem,
or one whose waves are to be evened, a record follows for each plane: how many of its heaviest lines to split, a word of
padding, and for each span slot and each *group* of key tiles, the (start, end) of the rows that see some key of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from spanwise._kernels.pdl import pdl_options, pdl_wait
from spanwise._runtime.launcher import Launcher, build_once
from spanwise.attention._problem import NO_PLAN, Problem
from spanwise.attention._sizes import Sizes, sizes_of
from spanwise.masks._plan_reader import TILE, Plane, open_plane, read_line, tile_count, weight_of

LONG = tl.constexpr(32768)
"""A problem with more rows or keys than this is long."""
GROUP = tl.constexpr(32)
MOST_SPLIT_LINES = tl.constexpr(32)
ALWAYS, IF_SPARSE, IF_DENSE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SPARSE_WEIGHT = tl.constexpr(4.0)
"""A plan is sparse if its mean line has fewer live tiles."""
_UNEVEN = tl.constexpr(1.04)
"""Whole waves that take this many times the mean SM's work are worth evening."""
_SAMPLES, _GROUPS_PER_CTA = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _group_count(k_len: tl.tensor) -> tl.tensor:
    return (k_len + (GROUP * TILE - 1)) // (GROUP * TILE)


@triton.jit
def record_of(survey: tl.tensor, sizes: Sizes, plane_index: tl.tensor) -> tl.tensor:
    return survey + 2 * (1 + plane_index.to(tl.int64) * (1 + sizes.span_count * _group_count(sizes.k_len)))


@triton.jit
def is_due(survey: tl.tensor) -> tl.tensor:
    """A launch with no survey always is."""
    return tl.load(survey + 1, survey.to(tl.int64) != 0, 1) != 0


@triton.jit
def skip_key_tiles(
    record: tl.tensor,
    sizes: Sizes,
    slot: tl.tensor,
    first_row: tl.tensor,
    tile: tl.tensor,
    end: tl.tensor,
    lanes: tl.tensor,
) -> tl.tensor:
    """Passes the groups whose spans in one slot miss the 128 rows from `first_row`.

    It returns a key tile from `tile` to `end`. `lanes` is an `arange`, and as many groups are read at once.
    """
    bounds = record.to(tl.pointer_type(tl.int64)) + 1 + slot * _group_count(sizes.k_len)
    group = tile // GROUP
    while group * GROUP < end:
        tiles = (group + lanes) * GROUP
        pairs = tl.load(bounds + group + lanes, tiles < end, 0)
        live = (pairs.to(tl.int32) < first_row + TILE) & ((pairs >> 32).to(tl.int32) > first_row)
        end = tl.min(tl.where(live, tiles, end), 0)
        group += lanes.shape[0]
    return tl.maximum(end, tile)


@triton.jit
def _lines_of(plane: Plane, sizes: Sizes, by_rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(a plane's lines, their count). Triton cannot compile a choice between pointers for AMD."""
    lines = plane.row_lines + 4 * tl.where(by_rows, 0, tile_count(sizes.q_len))
    return lines, tile_count(tl.where(by_rows, sizes.q_len, sizes.k_len))


@triton.jit
def _mean_weight(plan: tl.tensor, sizes: Sizes, by_rows: tl.tensor) -> tl.tensor:
    """Of a sample that is spread evenly over the planes, and over the positions in each."""
    samples = tl.arange(0, _SAMPLES)
    index = samples.to(tl.int64) * (sizes.mask_batch * sizes.mask_heads) // _SAMPLES
    lines, count = _lines_of(open_plane(plan, index, sizes.q_len, sizes.k_len, sizes.span_count), sizes, by_rows)
    positions = (2 * (samples * 49 % _SAMPLES) + 1) * count // (2 * _SAMPLES)
    return tl.sum(weight_of(lines, positions).to(tl.float32)) / _SAMPLES


@triton.jit
def _in_last_wave(lines: tl.tensor, count: tl.tensor, mean: tl.tensor, heads: tl.tensor, sms: tl.tensor) -> tl.tensor:
    """How many heavy lines of each head overflow whole waves, if too few light ones are there to fill the last."""
    positions = tl.arange(0, _SAMPLES)
    weights = tl.where(positions < count, weight_of(lines, tl.minimum(positions, count - 1)), 0)
    is_heavy = 2 * weights > tl.max(weights)
    heavy = tl.maximum(tl.sum(is_heavy.to(tl.int32)), 1)
    waves, each = tl.cdiv(heavy * heads, sms), tl.sum(weights * is_heavy).to(tl.float32) / heavy
    is_uneven = (heavy < _SAMPLES) & (each * waves * sms > _UNEVEN * mean * count * heads)
    return tl.where(is_uneven, heavy - (waves - 1) * sms // heads, 0)


@triton.jit
def _count_to_split(
    lines: tl.tensor, count: tl.tensor, mean: tl.tensor, splits: tl.tensor, least: tl.tensor
) -> tl.tensor:
    """A line is split if it holds more than one of `splits` equal shares of a head's work. None gets an empty part."""
    positions = tl.arange(0, MOST_SPLIT_LINES)
    _, first, end = read_line(lines, tl.minimum(positions, count - 1))
    is_heavy = weight_of(lines, tl.minimum(positions, count - 1)).to(tl.float32) * splits > mean * count
    is_heavy |= (positions < least) & (least <= splits // 2)
    is_split = is_heavy & (end - first >= splits * TILE) & (positions < tl.minimum(count, splits // 2))
    return tl.min(tl.where(is_split, MOST_SPLIT_LINES, positions))


@triton.jit(do_not_specialize=[*Sizes._fields, "by_rows", "when", "splits", "ctas", "wave"])
def survey_kernel(
    survey: tl.tensor,
    plan: tl.tensor,
    batch: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    mask_batch: tl.int32,
    mask_heads: tl.int32,
    span_count: tl.int32,
    by_rows: tl.int32,
    when: tl.int32,
    splits: tl.int32,
    ctas: tl.int32,
    wave: tl.int32,
    PDL: tl.constexpr,
) -> None:
    """Each plane has `ctas`, which is 0 if there are no records. `wave` is the SMs to even the waves for, or 0."""
    sizes = Sizes(batch, heads, kv_heads, q_len, k_len, mask_batch, mask_heads, span_count)
    if PDL:
        pdl_wait()
    if tl.program_id(0) == 0:
        kind = ALWAYS
        if when != ALWAYS:
            kind = tl.where(_mean_weight(plan, sizes, False) < _SPARSE_WEIGHT, IF_SPARSE, IF_DENSE)
        tl.store(survey, 0)
        tl.store(survey + 1, (kind == when).to(tl.int32))
    if ctas > 0:
        index, cta = tl.program_id(0) // ctas, tl.program_id(0) % ctas
        plane, record = open_plane(plan, index, q_len, k_len, span_count), record_of(survey, sizes, index)
        if cta == 0:
            lines, count = _lines_of(plane, sizes, by_rows != 0)
            mean, least = _mean_weight(plan, sizes, by_rows != 0), 0
            if wave > 0:
                least = _in_last_wave(lines, count, mean, batch * heads, wave)
            tl.store(record, _count_to_split(lines, count, mean, splits, least))
        groups = cta * _GROUPS_PER_CTA + tl.arange(0, _GROUPS_PER_CTA)
        tiles, exists = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], groups < _group_count(k_len)
        for slot in range(span_count):
            bounds = plane.bounds + 4 * (slot * plane.key_tiles + tiles)
            at = record + 2 * (1 + slot * _group_count(k_len) + groups)
            tl.store(at, tl.min(tl.load(bounds, tiles < plane.key_tiles, q_len), 1), exists)
            tl.store(at + 1, tl.max(tl.load(bounds + 1, tiles < plane.key_tiles, 0), 1), exists)


_launch = Launcher(survey_kernel)


def is_long(problem: Problem) -> bool:
    """With no plan there are no gaps to skip, and no line stands out."""
    plan = problem.plan
    return plan.span_count > 0 and (plan.q_len > LONG.value or plan.k_len > LONG.value)


def take_survey(
    problem: Problem,
    is_needed: bool,
    by_rows: bool = True,
    when: tl.constexpr = ALWAYS,
    splits: int = 0,
    evens_waves: bool = False,
) -> Tensor:
    """Launches one, or if it is not needed only compiles it, and returns a null pointer."""
    assert problem.target is not None
    sizes, pdl = sizes_of(problem), pdl_options(problem.target)
    if not is_needed:
        arguments = (NO_PLAN, NO_PLAN, *sizes, 0, 0, 0, 0, 0, bool(pdl))
        build_once((_launch, problem.q.device), lambda: _launch.build((1,), *arguments, **pdl))
        return NO_PLAN
    has_records, wave = evens_waves or is_long(problem), problem.target.sm_count * evens_waves
    planes, groups = sizes.mask_batch * sizes.mask_heads * has_records, -(-sizes.k_len // (GROUP * TILE).value)
    ctas = -(-groups // _GROUPS_PER_CTA.value) * has_records
    survey = problem.q.new_empty(2 + 2 * planes * (1 + sizes.span_count * groups), dtype=problem.plan.data.dtype)
    grid = (max(planes * ctas, 1),)
    _launch(grid, survey, problem.plan.data, *sizes, int(by_rows), when.value, splits, ctas, wave, bool(pdl), **pdl)
    return survey
