"""Rewrites the tables of docs/performance.md and its chart from results.json and gpu.json."""

import json
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import models, ops, training
from benchmarks.peers import PEERS

ROOT = Path(__file__).parents[1]
Rows = dict[str, dict[str, Any]]


def milliseconds(row: dict[str, Any], who: str) -> float:
    return row["timings"][who]["median_ms"]


def spread(row: dict[str, Any], who: str) -> str:
    timing = row["timings"][who]
    return f"{timing['median_ms']:.4g} ({timing['low_ms']:.4g} to {timing['high_ms']:.4g})"


def table(rows: Rows) -> str:
    lines = [
        "| case | Inductor, ms | mylib, ms | speedup | share of limit | others, ms |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, row in rows.items():
        share = f"{row['limit_ms'] / milliseconds(row, 'mylib'):.0%}" if row.get("limit_ms") else ""
        others = [who for who in row["timings"] if who not in ("inductor", "mylib")]
        listed = ", ".join(f"{who} {milliseconds(row, who):.4g}" for who in others)
        if peaks := row.get("peak_mb"):
            listed += ". Peak MB: " + ", ".join(f"{who} {size:.0f}" for who, size in peaks.items())
        times = f"{spread(row, 'inductor')} | {spread(row, 'mylib')}"
        lines.append(f"| {name} | {times} | {row['speedup']:.2f}x | {share} | {listed} |")
    return "\n".join(lines)


def chart(rows: Rows) -> None:
    figure, axes = plt.subplots(figsize=(7.5, 0.38 * len(rows) + 1), layout="constrained")
    for place, row in enumerate(rows.values()):
        ours = axes.barh(place - 0.2, row["speedup"], 0.4, color="#1f6feb")
        axes.bar_label(ours, fmt="%.2fx", padding=2, fontsize=8)
        if peers := [who for who in row["timings"] if who in PEERS]:
            best = min(peers, key=lambda who: milliseconds(row, who))
            ratio = milliseconds(row, "inductor") / milliseconds(row, best)
            theirs = axes.barh(place + 0.2, ratio, 0.4, color="#b0b8c1")
            axes.bar_label(theirs, [f"{ratio:.2f}x {best}"], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(0.5, 2 * max(row["speedup"] for row in rows.values()))
    axes.margins(y=0.02)
    axes.set_xlabel("speed relative to Inductor: mylib (blue) and the fastest peer (grey)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speedups.png", dpi=110)


def main() -> None:
    results = json.loads((ROOT / "benchmarks" / "results.json").read_text())
    page = ROOT / "docs" / "performance.md"
    text = page.read_text()
    gpu = json.loads((ROOT / "benchmarks" / "gpu.json").read_text())["rows"]
    groups = {"ops": ops.CASES, "training": training.CASES, "models": models.CASES}
    tables = {
        marker: {name: results[name] for name in cases if name in results}
        for marker, cases in groups.items()
    }
    tables["gpu"] = {name: row for name, row in gpu.items() if "timings" in row}
    for marker, rows in tables.items():
        text = re.sub(rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)", rf"\1{table(rows)}\n\2", text)
    page.write_text(text)
    chart(tables["models"])


main()
