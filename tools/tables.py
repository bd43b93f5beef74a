"""Write the tables of scores in the README and the docs, from docs/results.jsonl.

python -m tools.tables                # after the rows or this file have changed
python -m tools.tables --add runs     # take in finished runs first, in place of their earlier rows
python -m tools.tables --figures      # draw Figures 2 to 4 again too
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data
import metrics
from imagesets.files import write_whole
from metrics import Scores
from scoring.downstream import TITLES
from tools import claims, rejudge, report
from tools.rows import Experiment, Pooled, by_seed, experiment_of, pool, read, run_folders

ROOT = Path(__file__).resolve().parent.parent
ROWS = ROOT / "docs/results.jsonl"
PAGES = ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/runs.md"
MARKED = re.compile(r"(<!-- table: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SECTIONS = "cmnist", "other sets", "trials", "ablations", "other presets", "editor"


def headline(pooled: Pooled) -> str:
    columns = {
        "Naive": claims.NAIVE,
        "Re-weighted": claims.REWEIGHTED,
        "Softly re-weighted": ("reweight", "evenness=0.5"),
        "**ProReGen**": claims.OURS,
    }
    rows = []
    for score in "correctness", "coverage":
        for model, name in claims.FAMILIES.items():
            runs = (
                pooled.get(Experiment("small", "cmnist", "0.99", model, *side), [])
                for side in columns.values()
            )
            rows.append(
                [f"{name}, {score}", *(report.cell(r, "minority", score, "oracle") for r in runs)]
            )
    return report.table(["Minority samples", *columns], rows)


def section_of(e: Experiment) -> str:
    """The one table of docs/runs.md that lists an experiment."""
    if e.model == "edit":
        return "editor"
    if e.preset != "small":
        return "other presets"
    if not e.changes:
        return "cmnist" if e.dataset == "cmnist" else "other sets"
    return "trials" if e.method == "reweight" else "ablations"


def every_run(pooled: Pooled, datasets: list[str], is_editor: bool) -> str:
    def cell(rows: list[Scores], group: str, score: str) -> str:
        values = by_seed(rows, group, score, "oracle")
        if len(values) < 2:
            return f"{values[0]:.3f}" if values else ""
        return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f} [{min(values):.3f}]"

    scores = [
        (group, score)
        for group in ("majority", "minority")
        for score in ("correctness", "coverage")
    ]
    scores = scores[2:] if is_editor else scores
    lines = []
    for e, rows in sorted(pooled.items()):
        if e.dataset in datasets and (e.model == "edit") == is_editor:
            seeds = ", ".join(map(str, sorted({row["settings"]["seed"] for row in rows})))
            title = e.title + ("" if e.preset == "small" else f" (`{e.preset}`)")
            copies = max(by_seed(rows, "minority", "memorisation", "oracle"), default=None)
            real = f"{rows[0]['minority']['real']['correctness']:.3f}"
            last = real if is_editor else "" if copies is None else f"{copies:.2f}"
            lines.append(
                [f"{e.dataset} {e.corr}", title, seeds, *(cell(rows, *s) for s in scores), last]
            )
    header = [f"{group.capitalize()} {score}" for group, score in scores]
    return report.table(
        ["Set", "Run", "Seeds", *header, "Real images" if is_editor else "Near copies"], lines
    )


def table_1(pooled: Pooled) -> str:
    lines = []
    for _, _, group, theirs in report.PAPER[:2]:
        lines.append([group, "The paper", *map(str, theirs)])
        for preset in "paper", "small":
            rows = pooled.get(Experiment(preset, "cmnist", "0.95", "gan", "proregen"), [])
            runs = [row for row in rows if row["features"] == "inception"]
            cells = (report.cell(runs, group, score, "inception") for score in report.SCORES)
            lines.append([group, f"Ours, `{preset}`", *cells])
        for real in [row[group]["real"] for row in runs[:1]]:
            cells = (f"{real[score]:.{1 if score == 'frechet' else 3}f}" for score in report.SCORES)
            lines.append(
                [group, f"Real images, {real['n_generated']} against {real['n_real']}", *cells]
            )
    return report.table(["Samples", "", "Correctness", "FID", "Coverage", "Density"], lines)


def two_oracles(pooled: Pooled) -> str:
    lines = []
    for e, rows in sorted(pooled.items()):
        # By seed, since a run that was scored twice has two rows.
        if both := {row["settings"]["seed"]: row for row in rows if "second_oracle" in row}:
            first = [row["minority"]["correctness"] for row in both.values()]
            second = [row["second_oracle"]["minority"]["correctness"] for row in both.values()]
            gap = max((b - a for a, b in zip(first, second, strict=True)), key=abs)
            means = (f"{statistics.mean(values):.3f}" for values in (first, second))
            lines.append([f"{e.dataset} {e.corr}", e.title, str(len(both)), *means, f"{gap:+.3f}"])
    return report.table(["Set", "Run", "Seeds", "Oracle", "Second oracle", "Largest gap"], lines)


def downstream(pooled: Pooled) -> str:
    rows = [row for runs in pooled.values() for row in runs if "downstream" in row]
    lines = []
    for way, title in TITLES.items():
        found = [row["downstream"]["accuracy"].get(way) for row in rows]
        lines.append(
            [title, *(f"{f['worst']:.3f} ± {f['margin']:.3f}" if f else "not run" for f in found)]
        )
    lines.append(["Verdict", *(row["downstream"]["verdict"] for row in rows)])
    return report.table(
        ["A classifier's worst pair", *(f"`{row['settings']['dataset']}`" for row in rows)], lines
    )


def written(page: str, pooled: Pooled) -> str:
    """A page with each marked table as the rows give it."""
    tables = {
        "headline": headline(pooled),
        "table 1": table_1(pooled),
        "two oracles": two_oracles(pooled),
        "downstream": downstream(pooled),
        "claims": f"{claims.RULE}\n\n{claims.table(pooled, 'small')}",
        "summary": claims.summary(pooled, "small"),
    }
    for name in SECTIONS:
        own = {e: rows for e, rows in pooled.items() if section_of(e) == name}
        tables[name] = every_run(own, list(data.DATASETS), is_editor=name == "editor")
    return MARKED.sub(lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", page)


def add(source: Path) -> None:
    def key(row: Scores) -> tuple:
        return experiment_of(row), row["settings"]["seed"], row["features"]

    rows = {key(row): row for row in read(ROWS)}
    for run in run_folders(source):
        for row in reversed(read(run)):  # so that a second scoring wins
            row["settings"]["dataset"] = Path(row["settings"]["dataset"]).name  # no machine's path
            if (run / "downstream.json").exists():
                tried = json.loads((run / "downstream.json").read_bytes())
                row["downstream"] = {name: tried[name] for name in tried if name != "settings"}
            if (run / rejudge.FILE).exists():
                second = json.loads((run / rejudge.FILE).read_bytes())
                row["second_oracle"] = {name: second[name] for name in second if name != "settings"}
            rows[key(row)] = row
    write_whole(ROWS, "".join(json.dumps(row) + "\n" for row in rows.values()).encode())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the docs' tables from their rows.")
    parser.add_argument("--add", type=Path, metavar="RUNS", help="a folder of finished runs")
    parser.add_argument("--figures", action="store_true", help="draw docs/figure*.png too")
    args = parser.parse_args(argv)
    if args.add:
        add(args.add)
    pooled = pool(read(ROWS))
    for page in PAGES:
        write_whole(page, written(page.read_text("utf-8"), pooled).encode())
    if args.figures:
        for dataset in report.FIGURES:
            report.draw(pooled, "small", dataset, ROWS.parent)


if __name__ == "__main__":
    metrics.exit_on_error(main)
