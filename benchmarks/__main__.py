"""Times Spanwise beside its peers, and writes results.json, results.md and results.png."""

import argparse
import json
import platform
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    all_reduce,
    cases,
    collectives,
    decode,
    hadamard,
    indexer,
    model,
    overlap,
    paged,
    peers,
    projection,
    ranks,
    report,
    small_calls,
    sparse,
    sparse_layer,
)

_MODULES = (cases, peers, small_calls, ranks, overlap, projection, paged, decode, sparse, collectives, hadamard, model)
_MODULES += (indexer, sparse_layer, all_reduce)
SUITES = {name: suite for module in _MODULES for name, suite in module.SUITES.items()}
ON_CPU = ["cpu", "paged-cpu", "balance", "traffic", "nodes", "placing-cpu"]


def _machine(on_gpu: bool) -> str:
    if not on_gpu:
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, torch {torch.__version__}"
    cudnn = torch.backends.cudnn.version()
    return (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}, "
        f"cuDNN {cudnn // 10_000}.{cudnn // 100 % 100}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all for the best device")
    parser.add_argument("--only", metavar="CASE", help="run just the case with this name")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write to")
    args = parser.parse_args()
    suites = args.suites or [suite for suite in SUITES if (suite in ON_CPU) != torch.cuda.is_available()]
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    on_gpu = not set(suites) <= set(ON_CPU)
    if on_gpu and not torch.cuda.is_available():
        parser.error(f"only the suites {', '.join(ON_CPU)} run without a CUDA device")
    chosen = [(suite, name) for suite in suites for name in SUITES[suite] if args.only in (None, name)]
    if not chosen or args.rounds < 1:
        parser.error("--rounds must be at least 1" if chosen else f"no case is named {args.only!r}")

    args.out.mkdir(parents=True, exist_ok=True)
    results, failed = {"machine": _machine(on_gpu), "suites": {}}, []
    for suite, name in chosen:
        print(f"{suite}: {name}", file=sys.stderr, flush=True)
        try:
            row = SUITES[suite][name](args.rounds)
        except Exception:
            traceback.print_exc()
            failed.append(f"{suite}: {name}")
            continue
        results["suites"].setdefault(suite, {})[name] = row
        failed += [f"{suite}: {name} ({peer} only)" for peer in row.get("failed", ())]
        # Written after every case, so a run that is cut short keeps what it measured.
        (args.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    tables = report.tables(results)
    (args.out / "results.md").write_text(tables)
    print(tables)
    report.chart(results, args.out / "results.png")
    if failed:
        sys.exit(f"these cases failed, and are not in the results: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
