"""Reads files as bytes, and packs them into rows of a fixed length."""

import random
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path


class InputError(Exception):
    """A mistake on the command line, described in one line."""


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_documents(files: Sequence[Path], most: int) -> list[bytes]:
    """Up to `most` bytes of each file. With no files, the sources at the top of Python's standard library.

    A file with nothing to predict is skipped, with a note.
    """
    if not files:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        files = [path for path in sources if path.stat().st_size >= 2]
        if not files:
            raise InputError("this Python has no standard library sources; name some text files")
    documents = [_read(path, most) for path in files]
    skipped = [
        f"{path} has only one byte" if document else f"{path} is empty"
        for path, document in zip(files, documents, strict=True)
        if len(document) < 2
    ]
    if len(skipped) == len(files):
        raise InputError(
            f"{skipped[0]}{', and no other file has two bytes' * (len(files) > 1)}; name a file with some text"
        )
    for reason in skipped:
        print(f"{reason}, and is skipped", file=sys.stderr)
    return [document for document in documents if len(document) >= 2]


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
