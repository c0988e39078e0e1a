"""`spanwise show`: draws a mask in the terminal and as a picture."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw

import spanwise as sw
from spanwise.cli._corpus import InputError, pack, read_documents
from spanwise.masks._drawing import coverage
from spanwise.testing._families import sample

_SIDE, _MARGIN = 512, 32
_HIDDEN, _VISIBLE = (236, 239, 244), (31, 95, 191)


def _picture(mask: sw.Mask, title: str) -> Image.Image:
    share = coverage(mask._plan, _SIDE)[..., None]
    # A cell with any visible pair gets a clear tint, or a few global tokens would vanish.
    tint = torch.where(share > 0, 0.25 + 0.75 * share, 0)
    pixels = torch.tensor(_HIDDEN) * (1 - tint) + torch.tensor(_VISIBLE) * tint
    grid = Image.fromarray(pixels.round().byte().numpy()).resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
    picture = Image.new("RGB", (_SIDE + 2 * _MARGIN,) * 2, "white")
    picture.paste(grid, (_MARGIN, _MARGIN))
    draw = ImageDraw.Draw(picture)
    draw.text((_MARGIN, _MARGIN - 22), title, "black", font_size=14)
    legend = f"{mask.shape[2]:,} queries down, {mask.shape[3]:,} keys across; blue is visible"
    draw.text((_MARGIN, _MARGIN + _SIDE + 6), legend, "dimgray", font_size=12)
    return picture


def show(files: Sequence[Path], family: str | None, length: int, seed: int, output: Path) -> None:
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
    try:
        _picture(mask, title).save(output)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from None
    print(f"{mask}\nSaved {output}")
