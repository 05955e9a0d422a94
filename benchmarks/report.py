"""Turns timings into Markdown tables and a chart."""

import platform
import re
import statistics
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

import opdeck
from opdeck.cpu.builds import current_build

from .harness import Cost, Group, Timing

Results = list[tuple[Group, list[Timing]]]

TIMING_HEADER = """\
| Op | Workload | opdeck | Floor | Peers | Ratio | Mean ratio |
|---|---|--:|--:|---|--:|--:|"""
COST_HEADER = """\
| Cost | Measured |
|---|--:|"""


def machine() -> str:
    """Describe the hardware and the software."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ("numpy", "torch", "torchvision", "onnxruntime", "openvino", "scipy")
    return (
        f"{model[1] if model else platform.processor()}, {opdeck.get_num_threads()} threads, the "
        f"{current_build()} build; Python {platform.python_version()}, "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}. Times are in ms."
    )


def mean_ratio(timings: Iterable[Timing]) -> float:
    """Return the geometric mean of the ratios."""
    return statistics.geometric_mean(timing.ratio for timing in timings)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:#.2g}"


def row(*cells: str) -> str:
    """Return a row of a table."""
    return f"| {' | '.join(cells)} |"


def cells(timing: Timing, per_second: float) -> list[str]:
    """Return a timing's workload, times and ratio, with `per_second` units of time to a second."""
    peers = ", ".join(
        f"{name}{'†' * (name in timing.stand_ins)} {_figure(per_second * time)}"
        for name, time in timing.peers.items()
    )
    floor = _figure(per_second * timing.floor) if timing.floor else ""
    ours, ratio = _figure(per_second * timing.ours), f"{_figure(timing.ratio)}x"
    return [timing.workload, ours, floor, peers, ratio]


def timing_rows(group: Group, timings: list[Timing]) -> Iterator[str]:
    """Yield a table row for each of a group's workloads."""
    mean = f"**{_figure(mean_ratio(timings))}x**"
    for number, timing in enumerate(timings):
        yield row("" if number else group.title, *cells(timing, 1e3), "" if number else mean)


def cost_row(cost: Cost) -> str:
    """Return a table row for a cost."""
    return f"| {cost.what} | {_figure(cost.value)} {cost.unit} |"


def draw_chart(results: Results, path: Path) -> None:
    """Draw a bar for each group's mean, and a dot for each of its workloads."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    titles, means = [group.title for group, _ in results], [mean_ratio(t) for _, t in results]
    colours = ["#8fb8d8" if mean >= 1 else "#e8a598" for mean in means]
    axes.barh(titles, [mean - 1 for mean in means], left=1, color=colours)
    rows, ratios = zip(
        *((n, t.ratio) for n, (_, some) in enumerate(results) for t in some), strict=True
    )
    axes.scatter(
        ratios, rows, s=9, color=["#1f4e79" if r >= 1 else "#a3200b" for r in ratios], zorder=2
    )
    axes.tick_params(axis="y", labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(xlim=(min(*ratios, 1) / 1.3, 1.3 * max(ratios)), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("The fastest peer's time over opdeck's (dots: workloads; bars: means)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def splice(page: Path, name: str, lines: Iterable[str]) -> None:
    """Replace what stands between the markers `<!-- name -->` and `<!-- /name -->` in a page."""
    before, _, rest = page.read_text().partition(f"<!-- {name} -->\n")
    _, _, after = rest.partition(f"<!-- /{name} -->")
    body = "".join(f"{line}\n" for line in lines)
    page.write_text(f"{before}<!-- {name} -->\n{body}<!-- /{name} -->{after}")
