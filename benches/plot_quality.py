"""Draws docs/quality.svg from the first table of docs/quality.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    table = next(part for part in (DOCS / "quality.md").read_text().split("\n\n") if part.startswith("| Flags"))
    dense, *rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quality"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for flags, text, seconds, _, perplexity, *_ in (row for row in rows if row[2]):
        flag, name = flags.split()
        place = (float(seconds), float(perplexity))
        axes.plot(*place, "o" if flag == "--effort" else "s", color="tab:blue" if flag == "--effort" else "tab:gray")
        axes.annotate(
            f"{name}, {text}",
            place,
            xytext=(5, -13 if text == "C4" and name == "fast" else 5),
            textcoords="offset points",
        )
    axes.axhline(float(dense[4]), color="black", linestyle=":")
    axes.annotate("dense", (1.1, float(dense[4]) * 1.04))
    axes.set(xscale="log", yscale="log", xlim=(1, 1000), ylim=(13, 160), title="SmolLM2-135M at 2:4")
    axes.set(xlabel="seconds on an H100", ylabel="WikiText-2 perplexity")
    for axis, ticks in ((axes.xaxis, [1, 10, 100, 1000]), (axes.yaxis, [15, 20, 30, 50, 100, 150])):
        axis.set_ticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
