"""The rows that have `vllm serve` or its parsers as their peer, as one picture."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.figures import Row


def plot(rows: Sequence[Row], path: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot, ticker

    rows = [row for row in rows if row.reference_name.lower().startswith("vllm")][::-1]
    figure, axes = pyplot.subplots(figsize=(10, 0.33 * len(rows) + 1), layout="constrained")
    for place, row in enumerate(rows):
        power = 1 if row.unit.endswith("/s") else -1
        gains = [ratio**power for ratio in row.round_ratios if ratio > 0]
        axes.plot([min(gains), max(gains)], [place, place], color="tab:gray")
        axes.plot(row.ratio**power, place, "o", color="tab:blue")
        if target := row.at_least or row.at_most:
            axes.plot(target**power, place, "|", color="tab:red", markersize=14)
    labels = [row.work + row.reference_name.partition("serve")[2] for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.set_xlabel("Times as fast as vLLM (dot: median, line: rounds, red: target)")
    figure.savefig(path, dpi=100)
