"""Parses the command line, and turns a user's mistake into one line and exit status 1."""

import argparse
import codecs
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from spanwise import __version__
from spanwise._core.checks import MAX_DIM, MAX_TOKENS
from spanwise.cli._corpus import InputError
from spanwise.cli._demo import demo
from spanwise.cli._doctor import doctor
from spanwise.cli._precompile import precompile
from spanwise.cli._ranks import MOST_RANKS
from spanwise.cli._show import show
from spanwise.cli._workloads import OPTIONS, PARTS, workloads
from spanwise.hadamard._widths import order_of
from spanwise.masks._drawing import SHADES
from spanwise.testing._families import FAMILIES


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:,} to {most:,}, not {text}")
        return int(text)

    return number


def _some_of(*choices: str) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        given = list(dict.fromkeys(name.strip() for name in text.split(",")))
        if unknown := [name for name in given if name not in choices]:
            raise argparse.ArgumentTypeError(f"takes {', '.join(choices)}, not {unknown[0]!r}")
        return given

    return names


def _head_dims(text: str) -> list[tuple[int, int]]:
    pairs = [word.split("/") for word in text.split(",")]
    if not all(len(pair) <= 2 and all(part.strip().isdecimal() for part in pair) for pair in pairs):
        raise argparse.ArgumentTypeError(f"takes a list such as 64,128 or 192/128, not {text!r}")
    dim = _between(1, MAX_DIM)
    return [(dim(pair[0]), dim(pair[-1])) for pair in pairs]


def _sizes(most: int) -> Callable[[str], list[int]]:
    def sizes(text: str) -> list[int]:
        if not all(word.strip().isdecimal() for word in text.split(",")):
            raise argparse.ArgumentTypeError(f"takes a list such as 8,16, not {text!r}")
        return list(map(_between(1, most), text.split(",")))

    return sizes


def _widths(text: str) -> list[int]:
    words = text.split(",")
    if bad := [word for word in words if not (word.strip().isdecimal() and order_of(int(word)))]:
        raise argparse.ArgumentTypeError(f"takes widths that have a Hadamard matrix, such as 128,14336, not {bad[0]!r}")
    return [int(word) for word in words]


def _add_precompile(command: argparse.ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    add("--arch", help="such as 80,90,100 (default: the GPUs that are here)")
    add("--only", type=_some_of(*PARTS), default=",".join(PARTS), help="the parts to build" + default)
    dtypes = ("bfloat16", "float16", "float32")
    add("--dtype", type=_some_of(*dtypes), default="bfloat16,float16", help="of " + ", ".join(dtypes) + default)
    add("--head-dim", type=_head_dims, default="64,128", help="of a head; 192/128 gives v its own" + default)
    add("--group", type=_sizes(1024), default="8,16", help="heads for each KV head in sparse attention" + default)
    add("--block", type=_sizes(MAX_TOKENS), default="1,128", help="keys for each index in sparse attention" + default)
    add("--index-heads", type=_sizes(128), default="32,64", help="of an indexer" + default)
    add("--width", type=_widths, default="128", help="of the Hadamard transform" + default)
    about = f"also every combination of these: {', '.join(OPTIONS)}"
    add("--with", dest="options", type=_some_of(*OPTIONS), default=[], help=about)
    add("--jobs", type=_between(1, 1024), default=min(os.cpu_count() or 1, 8), help="compiler processes" + default)
    add("--strict", action="store_true", help="exit with 1 if the assembler lacks an architecture")
    add("--dry-run", action="store_true", help="print what would be built and skipped, and build nothing")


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
    command.add_argument("--node-size", type=ranks, default=8, help="ranks on a host (default: %(default)s)")
    command.add_argument("-o", "--output", type=Path, default=Path("mask.png"), help="(default: %(default)s)")

    about = "Show the versions, the devices and each operation's back end, and check their numbers."
    command = commands.add_parser("doctor", help=about, description=about)
    command.add_argument("--json", action="store_true", help="print one JSON object")

    about = "Fill Triton's kernel cache, with or without a GPU, so that a first call compiles no kernel."
    _add_precompile(commands.add_parser("precompile", help=about, description=about))
    return parser


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    stand_ins = dict(zip(SHADES, ".-+*#", strict=True))
    return "".join(stand_ins.get(character, "?") for character in error.object[error.start : error.end]), error.end


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(_parser().parse_args(argv))
        finally:
            # Left to Python's exit, a failure to write could not be caught.
            print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # A reader that has seen enough, such as `head`, is no fault.
        if not (has_no_reader := isinstance(error, BrokenPipeError)):
            print(f"spanwise: {error}", file=sys.stderr)
        _drop_unwritten_output()
        return 141 if has_no_reader else 1


def _drop_unwritten_output() -> None:
    """Python would try again as it exits, and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A mask is drawn with block characters, which not every terminal's encoding has.
        codecs.register_error("spanwise", _in_ascii)
        sys.stdout.reconfigure(errors="spanwise")
    try:
        if args.command == "doctor":
            return doctor(args.json)
        if args.command == "precompile":
            dtypes = [getattr(torch, name) for name in args.dtype]
            sizes = (args.width, args.group, args.block, args.index_heads)
            work = workloads(args.only, dtypes, args.head_dim, args.options, *sizes)
            return precompile(args.arch, list(work), args.jobs, strict=args.strict, dry_run=args.dry_run)
        if args.command == "demo":
            demo(args.files, args.steps, args.ranks)
        else:
            family = args.mask and args.mask.replace("-", "_")
            show(args.files, family, args.length, args.seed, args.ranks, args.node_size, args.output)
    except InputError as error:
        print(f"spanwise {args.command}: {error}", file=sys.stderr)
        return 1
    return 0
