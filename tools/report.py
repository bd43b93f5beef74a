"""Tables and figures of the runs that there are: report/report.md, with results.csv beside it.

python -m tools.report runs                   # with each run's loss curves and sample grid
python -m tools.report docs/results.jsonl     # the runs that the docs quote
"""

import argparse
import csv
import importlib.util
import io
from collections import defaultdict
from itertools import product
from pathlib import Path

import metrics
from support import files
from support.errors import InputError
from support.show import Scores
from tools import plots
from tools.rows import (
    SCORES,
    STRENGTHS,
    TWO_STAGES,
    Experiment,
    Pooled,
    by_seed,
    mean_and_spread,
    pool,
    read,
    run_folders,
    score_name,
)

PAPER = [  # the GAN on Colored-MNIST at 95%: where, what changed, the group, and SCORES
    ("Table 1", "", "majority", (0.9592, 16.9488, 0.9003, 0.7628)),
    ("Table 1", "", "minority", (0.9256, 17.2562, 0.7519, 0.6089)),
    ("Table 1", "single_stage=True", "majority", (0.9289, 29.0843, 0.7636, 0.5585)),
    ("Table 1", "single_stage=True", "minority", (0.3557, 65.0227, 0.0432, 0.0320)),
    ("Table 12", "m_error=0.5", "minority", (0.8909, 13.6764, 0.8341, 0.6292)),
    ("Table 12", "m_error=0.8", "minority", (0.8589, 13.4902, 0.8349, 0.6237)),
    ("Table 14", "head_blocks=1", "minority", (0.6476, 20.6536, 0.6787, 0.4399)),
]
TITLE = "# ProReGen's results"
INTRO = "A cell is the mean ± standard deviation over its seeds, whose number is in brackets."
GROUPS = "majority", "minority", "unseen"


def cell(rows: list[Scores], group: str, score: str, features: str) -> str:
    if not (values := by_seed(rows, group, score, features)):
        return "not measured" if rows else "not run"
    (mean, spread), n = mean_and_spread(values), 1 if score == "frechet" else 3
    return f"{mean:.{n}f}" + (f" ± {spread:.{n}f} ({len(values)})" if len(values) > 1 else "")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def measured(pooled: Pooled) -> list[tuple[Experiment, str, str]]:
    """Each experiment, with each kind of features and each group of samples that it has."""
    return [
        (e, features, group)
        for e, rows in sorted(pooled.items())
        for features, group in product(sorted({row["features"] for row in rows}), GROUPS)
        if any(row.get(group) for row in rows)
    ]


def as_csv(pooled: Pooled) -> bytes:
    writer = csv.writer(text := io.StringIO())
    header = ["features", "samples", "score", "mean", "standard_deviation", "seeds"]
    writer.writerow([*Experiment._fields, *header])
    for (e, features, group), score in product(measured(pooled), (*SCORES, "memorisation")):
        if values := by_seed(pooled[e], group, score, features):
            # A spreadsheet would take a name that opens with one of these for a formula.
            names = ("'" * name.startswith(tuple("=+-@\t\r")) + name for name in e)
            writer.writerow([*names, features, group, score, *mean_and_spread(values), len(values)])
    return text.getvalue().encode("utf-8-sig")


def beside_the_paper(pooled: Pooled, preset: str) -> str:
    """The lines of the paper's tables that have been measured. The ablations are of its layers."""
    lines = []
    for (where, changes, group, theirs), method in product(PAPER, TWO_STAGES):
        rows = pooled.get(e := Experiment(preset, "cmnist", "0.95", "gan", method, changes), [])
        if by_seed(rows, group, "frechet", "inception") and (not changes or method == "published"):
            ours = (cell(rows, group, score, "inception") for score in SCORES)
            cells = (f"{a} [{b}]" for a, b in zip(ours, theirs, strict=True))
            lines.append([where, e.title, group, *cells])
    header = ["Paper", "Run", "Samples", *(score_name(score, "inception") for score in SCORES)]
    return table(header, lines) if lines else ""


def section(own: Pooled, out: Path) -> list[str]:
    """Of one preset and one set."""
    preset, dataset = min(own)[:2]
    name, cells = f"{dataset}-{preset}.png", measured(own)
    features = "oracle" if any(f == "oracle" for _, f, _ in cells) else cells[0][1]
    plots.curves(own, plots.lines_in(own), "coverage", features).savefig(out / name)
    header = ["Run", "Strength", "Features", "Samples", *(score_name(s, "") for s in SCORES)]
    lines = [
        [e.title, e.corr, features, group, *(cell(own[e], group, s, features) for s in SCORES)]
        for e, features, group in cells
    ]
    page = [f"## {dataset}, with `{preset}`", f"![Scores]({name})", table(header, lines)]
    if dataset == "cmnist" and preset != "demo" and len({e.corr for e in own} & {*STRENGTHS}) > 2:
        plots.by_count(own, preset).savefig(out / f"minority-{preset}.png")
        page.append(f"![Scores against the number of minority images](minority-{preset}.png)")
    if beside := beside_the_paper(own, preset):
        page += ["On Inception features, with the paper's figures in square brackets:", beside]
    return page


def write(pooled: Pooled, folders: list[Path], out: Path) -> None:
    sets: dict[tuple, Pooled] = defaultdict(dict)
    for e, rows in sorted(pooled.items()):
        if any(row.get(group) for row, group in product(rows, GROUPS)):
            sets[e.preset, e.dataset][e] = rows
    page = [TITLE, INTRO, *(part for own in sets.values() for part in section(own, out))]
    page += ["## Losses and grids"] if folders else []
    for i, run in enumerate(folders):
        plots.losses_and_grid(run).savefig(out / f"run{i}.png")
        page += [f"`{run.name}`", f"![Losses and samples](run{i}.png)"]
    files.write_whole(out / "results.csv", as_csv(pooled))
    files.write_whole(out / "report.md", ("\n\n".join(page) + "\n").encode())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Make tables and figures from result rows.")
    about = "folders of runs, or .jsonl files of rows (default: runs)"
    parser.add_argument("sources", nargs="*", default=[Path("runs")], type=Path, help=about)
    parser.add_argument("--out", default="report", type=Path, help="default: report/")
    args = parser.parse_args(argv)
    if not importlib.util.find_spec("matplotlib"):
        raise InputError("the report needs matplotlib. Run pip install matplotlib.")
    if not (pooled := pool([row for source in args.sources for row in read(source)])):
        raise InputError(f"{args.sources[0]} holds no finished run. Train one first.")
    page = args.out / "report.md"
    if any(args.out.glob("[!.]*")) and not files.is_ours(page, TITLE):
        raise InputError(f"{args.out} holds files that are not a report. Give --out a new folder.")
    args.out.mkdir(parents=True, exist_ok=True)
    with files.locked(args.out / ".lock", wait=False):
        if not page.exists():
            page.write_text(TITLE)  # so that a report that was cut short is known as one
        write(pooled, [run for source in args.sources for run in run_folders(source)], args.out)
    print(f"Wrote {page}, with results.csv and its pictures")


if __name__ == "__main__":
    metrics.exit_on_error(main)
