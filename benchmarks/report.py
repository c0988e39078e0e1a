"""Measured rows as Markdown tables and as a chart."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]
"""{"machine": text, "suites": {suite: {case: row}}}."""

_OURS = ("hopper", "triton", "torch")
_COLOURS = {"hopper": "#1f5fbf", "triton": "#8db4ea", "torch": "#1f5fbf"}
_EXTRAS = {
    "plan_ms": "Mask, ms",
    "plan_mib": "Plan, MiB",
    "build_peak_mib": "Peak while building it, MiB",
    "process_peak_mib": "Peak of the process, MiB",
}


def _rate(row: dict[str, Any], name: str, *phases: str) -> float:
    """TFLOP/s over visible pairs. The backward counts 2.5 times the forward."""
    flop = row["forward_flop"] * sum({"forward": 1, "backward": 2.5}[phase] for phase in phases)
    return flop / sum(row["ms"][name][phase] for phase in phases) / 1e9


def _speedups(row: dict[str, Any]) -> dict[str, float]:
    """Forward plus backward, for each of our back ends over each peer."""
    total = {name: sum(phases.values()) for name, phases in row["ms"].items()}
    peers = [name for name in total if name not in _OURS]
    return {f"{name} / {peer}": total[peer] / total[name] for name in total if name in _OURS for peer in peers}


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 or isinstance(x, int) else f"{x:#.3g}"


def _table(suite: str, rows: dict[str, Any]) -> str:
    lines = []
    for case, row in rows.items():
        cells = {name: " / ".join(_number(_rate(row, name, phase)) for phase in ms) for name, ms in row["ms"].items()}
        cells |= {name: f"{ratio:.2f}x" for name, ratio in _speedups(row).items()}
        cells |= {name: _number(x) for name, x in row.get("figures", {}).items()}
        cells |= {"Back end": row["backend"]} if "backend" in row else {}
        lines.append(
            {"Case": case.replace("_", " ")} | cells | {t: _number(row[k]) for k, t in _EXTRAS.items() if k in row}
        )
    if suite == "families":
        ratios = [_speedups(row) for row in rows.values()]
        means = {name: f"**{statistics.geometric_mean(r[name] for r in ratios):.2f}x**" for name in ratios[0]}
        lines.append({"Case": "**geometric mean**"} | means)
    columns = list(dict.fromkeys(column for line in lines for column in line))
    body = [columns, ["---"] * len(columns), *([line.get(column, "") for column in columns] for line in lines)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in body)


def tables(results: Results) -> str:
    parts = [f"{results['machine']}. Rates are TFLOP/s, forward / backward; ratios are of both together."]
    return (
        "\n\n".join(parts + [f"## {suite}\n\n{_table(suite, rows)}" for suite, rows in results["suites"].items()])
        + "\n"
    )


def chart(results: Results, path: Path) -> None:
    """Draws the cases that have a peer, if there are any."""
    rows = {
        case.replace("_", " "): row
        for suite in results["suites"].values()
        for case, row in suite.items()
        if _speedups(row)
    }
    if not rows:
        return
    figure = Figure(figsize=(9, 1.6 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for place, row in enumerate(rows.values()):
        for i, name in enumerate(row["ms"]):
            rate = _rate(row, name, "forward", "backward")
            colour = _COLOURS.get(name, "#d9822b" if name == "cuDNN" else "#999999")
            bar = axes.barh(place + 0.27 * (i - (len(row["ms"]) - 1) / 2), rate, 0.27, color=colour)
            axes.bar_label(bar, [_number(rate)], padding=2, fontsize=7)
            bars[f"Spanwise {name}" if name in _OURS else name] = bar
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("TFLOP/s over visible pairs, forward plus backward")
    axes.set_title(results["machine"], fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=len(bars), frameon=False)
    figure.savefig(path, dpi=110)
