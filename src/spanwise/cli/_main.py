"""Parses the command line, and turns a user's mistake into one line and exit status 1."""

import argparse
import codecs
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from spanwise import __version__
from spanwise.cli._corpus import InputError
from spanwise.cli._demo import demo
from spanwise.cli._ranks import MOST_RANKS
from spanwise.cli._show import show
from spanwise.masks._checks import MAX_TOKENS
from spanwise.masks._drawing import SHADES
from spanwise.testing._families import FAMILIES


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:,} to {most:,}, not {text}")
        return int(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spanwise", description="Long-context attention with any span mask.")
    parser.add_argument("--version", action="version", version=f"spanwise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Train a small byte-level transformer on packed documents, and compare with PyTorch's dense mask."
    command = commands.add_parser("demo", help=about, description=about)
    command.add_argument("files", nargs="*", type=Path, metavar="FILE", help="default: Python's standard library")
    command.add_argument("--steps", type=_between(1, 10**6), default=30, help="training steps (default: %(default)s)")
    ranks = _between(1, MOST_RANKS)
    command.add_argument("--ranks", type=ranks, default=1, help="share each row among this many local processes")

    about = "Draw a mask in the terminal, and save it as a picture."
    command = commands.add_parser("show", help=about, description=about)
    command.add_argument("files", nargs="*", type=Path, metavar="FILE", help="draw these, packed as `demo` packs them")
    families = [family.replace("_", "-") for family in FAMILIES]
    command.add_argument(
        "--mask", choices=families, metavar="FAMILY", help=f"{', '.join(families)} (default: causal-documents)"
    )
    command.add_argument("--length", type=_between(16, MAX_TOKENS), default=8192, help="tokens (default: %(default)s)")
    command.add_argument("--seed", type=int, default=0, help="picks the random cuts (default: %(default)s)")
    command.add_argument("--ranks", type=ranks, help="also draw who holds what, with each rank's work and traffic")
    command.add_argument("-o", "--output", type=Path, default=Path("mask.png"), help="(default: %(default)s)")
    return parser


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    stand_ins = dict(zip(SHADES, ".-+*#", strict=True))
    return "".join(stand_ins.get(character, "?") for character in error.object[error.start : error.end]), error.end


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A mask is drawn with block characters, which not every terminal's encoding has.
        codecs.register_error("spanwise", _in_ascii)
        sys.stdout.reconfigure(errors="spanwise")
    try:
        if args.command == "demo":
            demo(args.files, args.steps, args.ranks)
        else:
            show(args.files, args.mask and args.mask.replace("-", "_"), args.length, args.seed, args.ranks, args.output)
    except InputError as error:
        print(f"spanwise {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
