"""Reads files as bytes, and packs them into rows of a fixed length."""

import random
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path


class InputError(Exception):
    """A mistake on the command line, described in one line."""


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) < 2:
        raise InputError(f"{path} is empty" if not data else f"{path} has one byte, which leaves nothing to predict")
    return data


def read_documents(files: Sequence[Path], most: int) -> list[bytes]:
    """Up to `most` bytes of each file. With no files, the sources at the top of Python's standard library."""
    if not files:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        files = [path for path in sources if path.stat().st_size >= 2]
        if not files:
            raise InputError("this Python has no standard library sources; name some text files")
    return [_read(path, most) for path in files]


def _cut(document: bytes, most: int, rng: random.Random) -> Iterator[bytes]:
    """A short document stays whole. A long one is cut unevenly, as real documents are uneven."""
    at = 0
    while len(document) - at > most:
        size = rng.randint(most // 4, most)
        yield document[at : at + size]
        at += size
    yield document[at:]


def pack(documents: Sequence[bytes], length: int, seed: int = 0) -> Iterator[list[bytes]]:
    """Endless rows, each a list of pieces that total `length` bytes. No piece is over a quarter of a row."""
    rng = random.Random(seed)
    pieces = [piece for document in documents for piece in _cut(document, length // 4, rng)]
    row: list[bytes] = []
    room = length
    while True:
        rng.shuffle(pieces)
        for piece in pieces:
            while len(piece) >= room:
                yield [*row, piece[:room]]
                piece, row, room = piece[room:], [], length
            if piece:
                row.append(piece)
                room -= len(piece)
