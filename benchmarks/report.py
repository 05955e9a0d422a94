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
| Op | Workload | opdeck | Floor | Peers | Ratio | Mean ratio | Target |
|---|---|--:|--:|---|--:|--:|---|"""
COST_HEADER = """\
| Cost | Measured | Limit |
|---|--:|--:|"""


def machine() -> str:
    """Describe the hardware and the software."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ("numpy", "torch", "torchvision", "onnxruntime")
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


def timing_rows(group: Group, timings: list[Timing]) -> Iterator[str]:
    """Yield a table row for each of a group's workloads."""
    mean, target = mean_ratio(timings), ""
    if group.target:
        met = mean >= group.target and min(t.ratio for t in timings) >= (group.least or 0)
        each = f", each {group.least:g}x" if group.least else ""
        target = f"{group.target:g}x{each}{'' if met else ': **missed**'}"
    summary = [f"**{_figure(mean)}x**", target]
    for number, timing in enumerate(timings):
        cells = [
            "" if number else group.title,
            timing.workload,
            _figure(1e3 * timing.ours),
            _figure(1e3 * timing.floor) if timing.floor else "",
            ", ".join(f"{name} {_figure(1e3 * time)}" for name, time in timing.peers.items()),
            f"{_figure(timing.ratio)}x",
            *(["", ""] if number else summary),
        ]
        yield f"| {' | '.join(cells)} |"


def cost_row(cost: Cost) -> str:
    """Return a table row for a cost."""
    verdict = "" if cost.value <= cost.limit else ": **missed**"
    limit = f"{cost.limit:.3g} {cost.unit}{verdict}"
    return f"| {cost.what} | {_figure(cost.value)} {cost.unit} | {limit} |"


def draw_chart(results: Results, path: Path) -> None:
    """Draw a bar for each group that has a target."""
    from matplotlib.figure import Figure

    shown = [(group, mean_ratio(timings)) for group, timings in results if group.target]
    figure = Figure(figsize=(8, 1 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    titles, ratios = [group.title for group, _ in shown], [ratio for _, ratio in shown]
    bars = axes.barh(titles, [ratio - 1 for ratio in ratios], left=1, color="#3274a1")
    axes.bar_label(bars, [f"{_figure(ratio)}x" for ratio in ratios], padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(xlim=(0.4, 1.5 * max(ratios)), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel("The fastest peer's time over opdeck's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def splice(page: Path, name: str, lines: Iterable[str]) -> None:
    """Replace what stands between the markers `<!-- name -->` and `<!-- /name -->` in a page."""
    before, _, rest = page.read_text().partition(f"<!-- {name} -->\n")
    _, _, after = rest.partition(f"<!-- /{name} -->")
    body = "".join(f"{line}\n" for line in lines)
    page.write_text(f"{before}<!-- {name} -->\n{body}<!-- /{name} -->{after}")
