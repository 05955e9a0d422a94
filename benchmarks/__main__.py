"""Times opdeck beside its peers, and prints the ratios and the floor."""

import argparse
from pathlib import Path

from . import report
from .costs import COSTS
from .families import FAMILIES
from .harness import measure

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    """Run what the command line asks for."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="families, 'costs', kinds of cost, or parts of titles"
    )
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    if arguments.write and arguments.only:
        parser.error("--write needs a whole run")

    def wanted(family: str, title: str = "") -> bool:
        return not arguments.only or any(w == family or w in title for w in arguments.only)

    lines: list[str] = []

    def show(*new: str) -> None:
        lines.extend(new)
        print(*new, sep="\n", flush=True)

    show(report.machine())
    results: report.Results = []
    for family, groups in FAMILIES.items():
        for number, group in enumerate(g for g in groups if wanted(family, g.title)):
            if number == 0:
                show("", report.TIMING_HEADER)
            timings = [measure(case) for case in group.cases()]
            results.append((group, timings))
            show(*report.timing_rows(group, timings))
    costs = [m for kind, some in COSTS.items() for m in some if wanted("costs") or wanted(kind)]
    if costs:
        show("", report.COST_HEADER)
    for measure_costs in costs:
        show(*map(report.cost_row, measure_costs()))
    if arguments.write:
        report.splice(DOCS / "performance.md", "results", lines)
        report.draw_chart(results, DOCS / "performance.png")


if __name__ == "__main__":
    main()
