"""Rewrites the tables of docs/performance.md and its chart from the suite's JSON files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import experts_and_state, models, ops, tokens, training
from benchmarks.gguf_models import KINDS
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


def token_rates(rows: Rows) -> Iterator[tuple[str, str, float, str, float]]:
    """The workload, our weights and their rate, and llama.cpp's and theirs."""
    for name, work in tokens.WORKLOADS.items():
        for who in work.weights if name in rows else ():
            rates, kind = rows[name]["tokens_a_second"], tokens.peer_of(who)
            yield name, who, rates[who], kind, rates[kind]


def token_table(rows: Rows) -> str:
    lines = [
        "| workload | weights | mylib | llama.cpp | ratio | share of the read ceiling |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, who, ours, kind, theirs in token_rates(rows):
        share, ceiling = rows[name]["shares"].get(who), rows[name]["ceilings"]["gbytes"]
        limit = f"{share:.0%} of {ceiling:.0f} GB/s" if share else ""
        rates = f"{ours:.1f} | {theirs:.1f} ({kind}) | {ours / theirs:.2f}x"
        lines.append(f"| {name} | {who} | {rates} | {limit} |")
    return "\n".join(lines)


def job_table(rows: Rows) -> str:
    lines = [
        "| job | mylib, ms | peer, ms | ratio | tokens as eager's: mylib, peer | read ceiling |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, row in rows.items():
        peer, agreeing = row["peer"], row["agreeing"]
        times = f"{spread(row, 'mylib')} | {peer} {spread(row, peer)}"
        ratio = milliseconds(row, peer) / milliseconds(row, "mylib")
        rest = f"{agreeing['mylib']}, {agreeing[peer]} | {row['ceilings']['gbytes']:.0f} GB/s"
        lines.append(f"| {name} | {times} | {ratio:.2f}x | {rest} |")
    return "\n".join(lines)


def gguf_table(rows: Rows) -> str:
    lines = [
        "| type | memory, after and at the peak | perplexity | with int8 activations | llama.cpp |",
        "| --- | --- | --- | --- | --- |",
    ]
    for kind in KINDS:
        memory, scores = rows[f"memory {kind}"], rows[f"perplexity {kind}"]
        growth = f"{memory['after']:.2f}x, {memory['peak']:.2f}x of {memory['file_mb']:.0f} MB"
        perplexities = " | ".join(f"{scores[who]:.2f}" for who in ("float", "int8", "peer"))
        lines.append(f"| {kind} | {growth} | {perplexities} |")
    return "\n".join(lines)


def rules_table(rows: Rows) -> str:
    lines = ["| case | `rules` over Inductor | `auto` over Inductor |", "| --- | --- | --- |"]
    ratios = {name: row["ms"]["inductor"] / row["ms"]["mylib"] for name, row in rows.items()}
    models = {name: row["ms"] for name, row in rows.items() if "auto" in row["ms"]}
    for is_taken, kind in ((True, "take"), (False, "decline")):
        names = [x for x, row in rows.items() if x not in models and row["is_taken"] == is_taken]
        low, high = (pick(ratios[name] for name in names) for pick in (min, max))
        lines.append(f"| {len(names)} shapes that the rules {kind} | {low:.2f}x to {high:.2f}x | |")
    for name, times in models.items():
        lines.append(f"| {name} | {ratios[name]:.2f}x | {times['inductor'] / times['auto']:.2f}x |")
    return "\n".join(lines)


def balance_table(rows: Rows) -> str:
    lines = [
        "| case | 8 threads | 32 threads | 64 threads | ms at 32 threads: in tasks, outside |",
        "| --- | --- | --- | --- | --- |",
    ]
    for name, row in rows.items():
        cells = [f"{x['in_full_steps']:.0%}, {x['longest_share']:.2f}x" for x in row.values()]
        times = f"{row['32']['longest_ms']:.1f}, {row['32']['outside_ms']:.1f}"
        lines.append(f"| {name} | {' | '.join(cells)} | {times} |")
    return "\n".join(lines)


def arm_table(cores: Rows) -> str:
    lines = [f"| loop | {' | '.join(cores)} |", "| --- " * (1 + len(cores)) + "|"]
    for name in next(iter(cores.values())):
        loops = [core[name] for core in cores.values()]
        cells = [
            f"{x['rate']:.2f} `{x['instruction']}`, {x['rate'] / x['peak']:.0%}" for x in loops
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def recorded(name: str) -> Rows:
    return json.loads((ROOT / "benchmarks" / f"{name}.json").read_text())


def chart(rows: Rows, token_rows: Rows) -> None:
    rates = list(token_rates(token_rows))
    heights = [0.38 * len(rows), 0.24 * len(rates)]
    figure, (upper, lower) = plt.subplots(
        2, figsize=(7.5, sum(heights) + 1.5), layout="constrained", height_ratios=heights
    )
    _beside_inductor(upper, rows)
    _beside_llama_cpp(lower, rates)
    for axes in (upper, lower):
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.margins(y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speedups.png", dpi=110)


def _beside_llama_cpp(axes: Any, rates: list[tuple[str, str, float, str, float]]) -> None:
    ratios = [ours / theirs for _, _, ours, _, theirs in rates]
    bars = axes.barh([f"{name}, {who}" for name, who, *_ in rates], ratios, 0.7, color="#1f6feb")
    labels = [f"{ours:.0f} against {theirs:.0f} ({kind})" for *_, ours, kind, theirs in rates]
    axes.bar_label(bars, labels, padding=6, fontsize=8, backgroundcolor="white")
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlim(0, 1.45 * max(1, *ratios))
    axes.set_xlabel("tokens a second, relative to llama.cpp")


def _beside_inductor(axes: Any, rows: Rows) -> None:
    for place, row in enumerate(rows.values()):
        ours = axes.barh(place - 0.2, row["speedup"], 0.4, color="#1f6feb")
        axes.bar_label(ours, fmt="%.2fx", padding=2, fontsize=8)
        if peers := [who for who in row["timings"] if who in PEERS and "mylib" not in who]:
            best = min(peers, key=lambda who: milliseconds(row, who))
            ratio = milliseconds(row, "inductor") / milliseconds(row, best)
            theirs = axes.barh(place + 0.2, ratio, 0.4, color="#b0b8c1")
            axes.bar_label(theirs, [f"{ratio:.2f}x {best}"], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(0.5, 2 * max(row["speedup"] for row in rows.values()))
    axes.set_xlabel("speed over Inductor: mylib (blue), the fastest peer (grey)")


def main() -> None:
    results = recorded("results")
    page = ROOT / "docs" / "performance.md"
    text = page.read_text()
    gpu = recorded("gpu")["rows"]
    groups = {"ops": ops.CASES, "training": training.CASES, "models": models.CASES}
    groups["experts-and-state"] = experts_and_state.CASES
    tables = {
        marker: {name: results[name] for name in cases if name in results}
        for marker, cases in groups.items()
    }
    tables["avx512"] = recorded("avx512")
    tables["zen5"] = recorded("zen5")
    tables["gpu"] = {name: row for name, row in gpu.items() if "timings" in row}
    token_rows = recorded("tokens")
    written = {marker: table(rows) for marker, rows in tables.items()}
    jobs = recorded("jobs")
    from_files = {name: jobs.pop(name) for name in sorted(jobs) if "-Q" in name}
    written |= {"jobs": job_table(jobs), "gguf": job_table(from_files)}
    written["gguf-costs"] = gguf_table(recorded("gguf"))
    written["rules"] = rules_table(recorded("rules"))
    written |= {"balance": balance_table(recorded("balance")), "arm": arm_table(recorded("arm"))}
    for marker, lines in (written | {"tokens": token_table(token_rows)}).items():
        text = re.sub(rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)", rf"\1{lines}\n\2", text)
    page.write_text(text)
    chart(tables["models"], token_rows)


main()
