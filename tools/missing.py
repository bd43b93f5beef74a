"""The grid's lines that have no row in docs/results.jsonl. `bash run_all.sh missing` runs this.

Those that the docs need most come first. A line that starts from another run follows that run's
line, which is listed for its stage I even if it has a row. So is a run that a panel B lacks.
"""

import argparse
import sys

import metrics
from support.show import Scores
from tools import claims, grid, panels, report
from tools.rows import ROWS, Experiment, Pooled, pool, read

NEEDS = (
    "seeds of both sides of a claim, and of the README's table",
    "seed 0 of the paper's other runs",
    "seed 0 of the figure against the number of minority images",
    "the rest of the grid",
)
TRIED = {"tools.rejudge": "second_oracle", "tools.downstream": "downstream"}  # and a row's key


def has_row(line: str, rows: list[Scores]) -> bool:
    """`rows` are those of the line's own run."""
    if "--features inception" in line:
        rows = [row for row in rows if row["features"] == "inception"]
    elif not line.startswith("run="):
        on_inception = grid.settings_of(line).features == "inception"
        rows = [row for row in rows if (row["features"] == "inception") == on_inception]
    keys = [key for tool, key in TRIED.items() if tool in line]
    return any(all(key in row for key in keys) for row in rows)


def need_of(line: str, e: Experiment, seed: int) -> int:
    """An index into NEEDS."""
    if any(tool in line for tool in TRIED):
        return 3
    is_plain = (
        (e.method, e.changes) == claims.SOFTER or not e.changes and e.model in claims.FAMILIES
    )
    is_by_count = is_plain and e.dataset == "cmnist" and e.corr in claims.STRENGTHS
    is_headline = is_by_count and e.corr == "0.99"
    if is_headline or e in claims.experiments(e.preset):
        return 0
    if seed == 0 and report.is_the_papers(e):
        return 1
    return 2 if seed == 0 and is_by_count else 3


def missing(lines: list[str], pooled: Pooled) -> dict[str, int]:
    """Each line that is to be run, in order, with its need."""
    lacking = {}
    for line in lines:
        e, seed = grid.run_of(line)
        rows = [row for row in pooled.get(e, []) if row["settings"]["seed"] == seed]
        lacks_panel = seed == 0 and panels.is_shown(e) and not panels.strip_of(e)
        if not has_row(line, rows) or lacks_panel and not line.startswith("run="):
            lacking[line] = need_of(line, e, seed)
    ordered: dict[str, int] = {}
    for line in sorted(lacking, key=lacking.__getitem__):
        for command in filter(None, (grid.needed_by(line), line)):
            ordered.setdefault(command, lacking[line])
    return ordered


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Filter the grid's lines, from standard input.")
    parser.add_argument("--wave", type=int, choices=(1, 2), help="default: both")
    wave = parser.parse_args(argv).wave
    lines = missing(sys.stdin.read().splitlines(), pool(read(ROWS)))
    for i, need in enumerate(NEEDS):
        print(f"{list(lines.values()).count(i):4} lines for {need}", file=sys.stderr)
    for line in lines:
        if wave in (None, 2 if grid.needed_by(line) else 1):
            print(line)


if __name__ == "__main__":
    metrics.exit_on_error(main)
