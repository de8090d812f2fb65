"""Time everything beside the fastest peer and the floor, and write the tables and the plot.

python examples/benchmarks/sweep.py OUT_DIR [--only Miners Epochs]    # needs the `peers` extra
"""

import argparse
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import header, keep_freed_memory, machine, row

# These come before any library starts. JAX would otherwise leave PyTorch a quarter of a GPU.
keep_freed_memory()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import loss_cases  # noqa: E402
import matplotlib.pyplot as plt  # noqa: E402
import workflow_cases  # noqa: E402
from measuring import measure  # noqa: E402

GROUPS = loss_cases.GROUPS | workflow_cases.GROUPS
COLUMNS = "", "ms", "times faster", "fastest peer", "its ms", "floor, ms", "eager, ms"
COLUMNS += "MB", "its MB", "compile, s"
TOP = (
    "# Speed tables",
    "[Benchmarks](benchmarks.md) has the method. A bold figure is a case that the peer wins.",
    machine("torch", "pytorch-metric-learning", "calibrax", "faiss-cpu"),
    "![Every case against its fastest peer](speed.png)",
)


def shown(value, scale=1):
    """To three digits, or whole."""
    if value is None:
        return ""
    return f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:#.3g}"


def line(r):
    ratio = r.theirs and r.theirs / r.ours
    faster = f"**{shown(ratio)}**" if ratio and ratio < 1 else shown(ratio)
    times = (shown(x, 1e3) for x in (r.theirs, r.floor, r.eager))
    memory = (shown(x, 1e-6) for x in (r.memory, r.their_memory))
    compiling = f"{r.compiling:.1f}" if r.compiling else ""
    return row(r.name, shown(r.ours, 1e3), faster, r.peer or "", *times, *memory, compiling)


def plot(tables, path):
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.35 * len(tables)), layout="constrained")
    for place, table in enumerate(tables.values()):
        cells = (line.split("|")[3].strip(" *") for line in table.splitlines()[2:])
        ratios = [float(cell.replace(",", "")) for cell in cells if cell]
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.scatter(ratios, [place] * len(ratios), c=colours, alpha=0.6, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times faster than the fastest peer, one dot for each case")
    axes.set_yticks(range(len(tables)), list(tables))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=110)


def run(title, seconds):
    return "\n".join([header(*COLUMNS), *map(line, measure(list(GROUPS[title]()), seconds))])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="renew only the tables so titled")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing, for each call")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    page = args.out / "speed.md"
    earlier = page.read_text("utf-8") if page.exists() else ""
    tables = dict(re.findall(r"^## (.*)\n\n((?:\|.*\n)*\|.*)", earlier, re.MULTILINE))
    for title in [title for title in GROUPS if title.startswith(tuple(args.only))]:
        # A process for each group, since none gives memory back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tables[title] = process.submit(run, title, args.seconds).result()
        print(f"## {title}", tables[title], sep="\n\n", end="\n\n", flush=True)
        tables = {title: tables[title] for title in GROUPS if title in tables}
        sections = (f"## {title}\n\n{table}" for title, table in tables.items())
        page.write_text("\n\n".join([*TOP, *sections]) + "\n", "utf-8")
        plot(tables, args.out / "speed.png")


if __name__ == "__main__":
    main()
