"""`spanwise show`: draws a mask in the terminal and as a picture."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageColor, ImageDraw

import spanwise as sw
from spanwise.cli import _ranks
from spanwise.cli._corpus import InputError, pack, read_documents
from spanwise.masks._drawing import coverage
from spanwise.testing._families import sample

_SIDE, _MARGIN = 512, 32
_HIDDEN, _VISIBLE = (236, 239, 244), (31, 95, 191)
_COLUMNS = (22, 85, 135, 210, 280, 325, 395)
"""Where each of the ranks' table ends."""


def _colour(rank: int) -> tuple[int, ...]:
    """Steps of the golden angle keep any number of hues apart."""
    return ImageColor.getrgb(f"hsv({(216 + 137.5 * rank) % 360}, 80%, 78%)")


def _with_ranks(picture: Image.Image, placed: _ranks.Placed) -> Image.Image:
    """Adds a bar of the rows' owners, and a table. Several nodes get a bar of their own, and a frame each there."""
    layout, table = placed.layout, placed.cells()
    panel = _COLUMNS[len(table[0]) - 1] + 20
    wider = Image.new(
        "RGB", (picture.width + panel, max(picture.height, 3 * _MARGIN + 14 * layout.world_size)), "white"
    )
    wider.paste(picture)
    draw = ImageDraw.Draw(wider)
    for y, rank in enumerate(placed.owners(_SIDE), _MARGIN):
        draw.line((_MARGIN - 14, y, _MARGIN - 4, y), _colour(rank))
        if layout.nodes > 1:
            draw.line((_MARGIN - 28, y, _MARGIN - 18, y), _colour(rank // layout.node_size))
    for row, cells in enumerate(table):
        y = _MARGIN + 14 * row
        if row:
            draw.rectangle((picture.width - 16, y + 1, picture.width - 6, y + 11), _colour(row - 1))
        for right, cell in zip(_COLUMNS, cells, strict=False):
            draw.text((picture.width + right, y), cell, "black", font_size=12, anchor="ra")
    for node in range(layout.nodes if layout.nodes > 1 else 0):
        top, bottom = (_MARGIN + 14 + 14 * min(n * layout.node_size, layout.world_size) for n in (node, node + 1))
        draw.rectangle((picture.width - 20, top, wider.width - 12, bottom - 1), outline=_colour(node))
    return wider


def _picture(mask: sw.Mask, title: str, placed: _ranks.Placed | None) -> Image.Image:
    fraction = coverage(mask._plan, _SIDE)[..., None]
    colours = [_VISIBLE] if placed is None else [_colour(rank) for rank in placed.owners(len(fraction))]
    # A cell with any visible pair gets a clear tint, or a few global tokens would vanish.
    tint = torch.where(fraction > 0, 0.25 + 0.75 * fraction, 0)
    pixels = torch.tensor(_HIDDEN) * (1 - tint) + torch.tensor(colours)[:, None] * tint
    grid = Image.fromarray(pixels.round().byte().numpy()).resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
    picture = Image.new("RGB", (_SIDE + 2 * _MARGIN,) * 2, "white")
    picture.paste(grid, (_MARGIN, _MARGIN))
    draw = ImageDraw.Draw(picture)
    draw.text((_MARGIN, _MARGIN - 22), title, "black", font_size=14)
    legend = f"{mask.shape[2]:,} queries down, {mask.shape[3]:,} keys across; "
    legend += "blue is visible" if placed is None else "a visible pair has the colour of its row's rank"
    draw.text((_MARGIN, _MARGIN + _SIDE + 6), legend, "dimgray", font_size=12)
    return picture if placed is None else _with_ranks(picture, placed)


def show(
    files: Sequence[Path], family: str | None, length: int, seed: int, ranks: int | None, node_size: int, output: Path
) -> None:
    if files and family:
        raise InputError("give files or --mask, not both")
    if output.resolve() in [path.resolve() for path in files]:
        raise InputError(f"{output} is one of the files to draw; choose another --output")
    if files:
        row = next(pack(read_documents(files, length), length, seed))
        mask, title = sw.masks.documents([len(piece) for piece in row]), f"{len(row)} packed documents"
    else:
        family = family or "causal_documents"
        mask, title = sample(family, length, seed=seed).mask(), family.replace("_", " ")
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise InputError(f"cannot write {output}: its name must end in a picture format, such as .png")
    placed = _ranks.placements(mask, ranks, node_size) if ranks else {}
    try:
        _picture(mask, title, placed.get("place")).save(output)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from None
    print(f"{mask}\n\n{_ranks.as_text(placed)}" if placed else mask)
    print(f"Saved {output}")
