"""Write the tables of scores in the README and the docs, from docs/results.jsonl.

python -m tools.tables                # after the rows or this file have changed
python -m tools.tables --add runs     # take in finished runs first, in place of their earlier rows
python -m tools.tables --figures      # draw the figures again too
"""

import argparse
import json
import re
import statistics
from itertools import compress, product
from pathlib import Path

import metrics
from beyond.verdict import TITLES
from support.files import write_whole
from support.show import Scores
from tools import claims, export, grid, plots, rejudge, report
from tools.rows import (
    FAMILIES,
    ROWS,
    STRENGTHS,
    Experiment,
    Pooled,
    by_seed,
    experiment_of,
    pool,
    read,
    run_folders,
)

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "README.md", ROOT / "docs/method.md", ROOT / "docs/results.md"
BOTH = "correctness", "coverage"
ORACLES = {  # the paper's Table 2
    "cmnist": {"digit": "0.958", "colour": "1.0"},
    "mnistcorr": {"parity": "0.965", "zigzag": "1.0"},
    "ccifar": {"object": "0.849", "corruption": "0.99"},
    "celeba_32": {"gender": "", "hair": ""},
}
CONTINUOUS = (min, "correctness"), (min, "coverage"), (max, "x1_error"), (max, "x2_error")
MARKED = re.compile(r"(<!-- table: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def seeds_of(rows: list[Scores]) -> set[int]:
    return {row["settings"]["seed"] for row in rows}


def set_of(e: Experiment) -> str:
    return f"{e.dataset} {e.corr}" + ("" if e.preset == "small" else f" `{e.preset}`")


def headline(pooled: Pooled) -> str:
    columns = {
        "Naive": claims.NAIVE,
        "Re-weighted": claims.REWEIGHTED,
        "**ProReGen**": ("proregen", ""),
        "ProReGen+": ("plus", ""),
    }
    rows = []
    for score in BOTH:
        for model, name in FAMILIES.items():
            runs = (
                pooled.get(Experiment("small", "cmnist", "0.99", model, *side), [])
                for side in columns.values()
            )
            rows.append(
                [f"{name}, {score}", *(report.cell(r, "minority", score, "oracle") for r in runs)]
            )
    return report.table(["Minority samples", *columns], rows)


def worst(rows: list[Scores], group: str, score: str) -> str:
    pick = max if score == "memorisation" else min
    values = by_seed(rows, group, score, "oracle")
    return f"{pick(values):.3f}" if values else ""


def real_images(rows: list[Scores]) -> str:
    real = next(row for row in rows if row["features"] == "oracle")["minority"]["real"]
    return "/".join(f"{real[score]:.2f}" for score in BOTH if real[score])


def worst_seeds(pooled: Pooled) -> str:
    """Each experiment at its worst seed, in each score."""
    lines = []
    for e, rows in sorted(pooled.items()):
        second = [row | row["second_oracle"] for row in rows if "second_oracle" in row]
        lines.append(
            [
                set_of(e),
                e.title,
                str(len(seeds_of(rows))),
                worst(rows, "minority", "correctness"),
                worst(second, "minority", "correctness"),
                worst(rows, "minority", "coverage"),
                worst(rows, "minority", "memorisation"),
                worst(rows, "unseen", "correctness"),
                worst(rows, "majority", "correctness"),
                real_images(rows),
            ]
        )
    scores = ["Correct", "By a second oracle", "Coverage", "Copies", "Unseen", "Majority", "Real"]
    header = ["Set", "Run", "Seeds", *scores]
    filled = [any(line[i] for line in lines) for i in range(len(header))]
    header, *lines = (list(compress(line, filled)) for line in (header, *lines))
    return report.table(header, lines) if lines else "Not run."


def side_by_side(pooled: Pooled) -> str:
    """A line for each set and family, with a column for each method, at its worst seed."""
    methods = {"naive": "Naive", "reweight": "Re-weighted", "published": "As published"}
    methods |= {"proregen": "ProReGen", "plus": "ProReGen+"}
    lines = []
    for e in sorted({e._replace(method="") for e in pooled if e.method == "plus"}):
        cells = []
        for method in methods:
            rows = pooled.get(e._replace(method=method), [])
            scores = "/".join(worst(rows, "minority", score) for score in BOTH)
            cells.append(f"{scores} ({len(seeds_of(rows))})" if rows else "not run")
        family = FAMILIES[e.model] + (", unguided" if e.changes else "")
        lines.append([set_of(e), family, *cells, real_images(pooled[e._replace(method="plus")])])
    return report.table(["Set", "Family", *methods.values(), "Real"], lines)


def against_reweighting(pooled: Pooled) -> str:
    """ProReGen+ beside the better re-weighting in each score, wherever both were run."""
    sides, lines = ([("plus", "")], [claims.REWEIGHTED, claims.SOFTER]), []
    columns = {
        "Correctness": ("minority", "correctness"),
        "Coverage": ("minority", "coverage"),
        "Unseen pairs' correctness": ("unseen", "correctness"),
    }
    for (model, name), (corr, count) in product(FAMILIES.items(), STRENGTHS.items()):
        where, cells = Experiment("small", "cmnist", corr, model, ""), []
        for group, score in columns.values():
            ours, theirs = (claims.best_of(side, pooled, where, group, score) for side in sides)
            cells.append(lead(ours, theirs) if ours and theirs else "")
        if any(cells):
            lines.append([name, f"{count:,}", *cells])
    return report.table(["Family", "Images", *columns], lines)


def lead(ours: list[float], theirs: list[float]) -> str:
    """Both means and their margin. One that is ahead by more than that is bold."""
    a, b, noise = statistics.mean(ours), statistics.mean(theirs), claims.margin(ours, theirs)
    cells = (f"**{x:.2f}**" if x - y > noise else f"{x:.2f}" for x, y in ((a, b), (b, a)))
    return f"{'/'.join(cells)} ±{noise:#.2g}"


def departures(pooled: Pooled) -> str:
    """ProReGen+, without and with a setting changed, as means over the seeds that both have."""
    lines = []
    for e in sorted(pooled, key=lambda e: (e.model, e.changes, e)):
        changes = e.changes.split(", ")
        shorter = "".join(c for c in changes if c.startswith("steps1="))  # on both sides
        taken_out = ", ".join(c for c in changes if c != shorter)
        if e.method != "plus" or taken_out in ("", "swap=True"):  # that is in `shapes`
            continue
        sides = pooled.get(e._replace(changes=shorter), []), pooled[e]
        if not (shared := seeds_of(sides[0]) & seeds_of(sides[1])):
            continue
        paired = [[row for row in rows if row["settings"]["seed"] in shared] for rows in sides]
        cells = []
        for score in BOTH:
            means = (statistics.mean(by_seed(rows, "minority", score, "oracle")) for rows in paired)
            cells.append("{:.3f}→{:.3f}".format(*means))
        name = f"{FAMILIES[e.model]}, `{taken_out}`"
        where = set_of(e) + (f", `{shorter}`" if shorter else "")
        lines.append([name, where, ", ".join(map(str, sorted(shared))), *cells])
    return report.table(["Change", "Set", "Seeds", "Correctness", "Coverage"], lines)


def shapes(pooled: Pooled) -> str:
    """Each method that was asked to change a digit, and beside that to change a colour."""
    lines = []
    for e in sorted(e for e in pooled if e.changes == "swap=True"):
        cells = []
        for rows in pooled[e], pooled.get(e._replace(changes=""), []):
            scores = "/".join(worst(rows, "minority", score) for score in BOTH)
            cells.append(f"{scores} ({len(seeds_of(rows))})" if rows else "not run")
        copies = worst(pooled[e], "minority", "memorisation")
        lines.append([e._replace(changes="").title, e.corr, cells[0], copies, cells[1]])
    return report.table(["Run", "Strength", "Changing the digit", "Copies", "The colour"], lines)


def continuous(pooled: Pooled) -> str:
    """Each run of beyond/continuous.py at its worst seed, in each score."""
    lines = []
    for e in sorted(pooled, key=lambda e: ("strays" in e.changes, e.method, len(e.changes))):
        if e.model == "continuous":
            rows = pooled[e]
            s = rows[0]["settings"]
            name = {"proregen": "Ours", "naive": "Naive"}.get(e.method)
            name = name or f"Re-weighted, power {s['evenness']:g}"
            name += f", m off by {rows[0]['m_error']:.2f}" if "degree" in e.changes else ""
            cells = [
                f"{pick(row[group][score] for row in rows):.3f}"
                for group in ("minority", "majority")
                for pick, score in CONTINUOUS[: 4 if group == "minority" else 2]
            ]
            lines.append([str(s["strays"]), name, str(len(seeds_of(rows))), *cells])
    scores = ["Rare: right", "Coverage", "Slant's error", "Hue's error", "Usual: right", "Coverage"]
    return report.table(["Strays", "Run", "Seeds", *scores], lines)


def oracles(pooled: Pooled) -> str:
    """Table 2: each oracle's accuracy on held-out images, of the usual and the rare pairs."""
    lines = []
    for dataset, attributes in ORACLES.items():
        rows = [rows[0] for e, rows in pooled.items() if (e.dataset, e.corr) == (dataset, "0.99")]
        for x, (name, theirs) in zip(("x1", "x2"), attributes.items(), strict=True):
            groups = (row[group] for row in rows[:1] for group in ("majority", "minority"))
            cells = [f"{group['real'][f'{x}_correctness']:.3f}" for group in groups]
            lines.append([dataset, name, *(cells or ["not run"] * 2), theirs])
    return report.table(["Set", "Attribute", "Majority", "Minority", "The paper's"], lines)


def downstream(pooled: Pooled) -> str:
    """A column for each classifier of each run that has a verdict."""
    columns = {}
    for row in (row for runs in pooled.values() for row in runs if "downstream" in row):
        name, record = row["settings"]["dataset"], row["downstream"]
        columns[f"`{name}`, from scratch"] = record
        if "probe" in record:
            columns[f"`{name}`, linear probe"] = record["probe"]
    lines = []
    for way, title in TITLES.items():
        found = [record["accuracy"].get(way) for record in columns.values()]
        if any(found):
            lines.append([title, *(f"{f['rare']:.3f}" if f else "" for f in found)])
    lines.append(["Verdict", *(record["verdict"] for record in columns.values())])
    return report.table(["Accuracy on the rare pairs", *columns], lines)


def with_samples(pooled: Pooled, n: int) -> Pooled:
    """The experiments that were given `--samples n`, named as if that were their preset's."""
    given = f"samples={n}"
    return {
        e._replace(changes=", ".join(c for c in e.changes.split(", ") if c != given)): rows
        for e, rows in pooled.items()
        if given in e.changes.split(", ")
    }


def written(page: str, pooled: Pooled) -> str:
    """A page with each marked table as the rows give it."""
    usual = {e: rows for e, rows in pooled.items() if not e.changes and e.preset == "small"}
    photos = {e: r for e, r in usual.items() if e.dataset == "ccifar"}
    photos |= {e: r for e, r in usual.items() if (e.dataset, e.model) == ("celeba_32", "gan")}
    faces = {e: r for e, r in pooled.items() if e.dataset == "celeba_32"}
    photos |= {e: r for e, r in faces.items() if e.changes == "guidance=1.0"}
    zigzags = {e: r for e, r in usual.items() if (e.dataset, e.corr) == ("mnistcorr", "0.99")}
    ours = {e: r for e, r in usual.items() if e.dataset == "cmnist" and e.corr in ("0.99", "0.999")}
    tables = {
        "headline": headline(pooled),
        "ours": worst_seeds({e: r for e, r in ours.items() if e.method in ("proregen", "plus")}),
        "zigzags": side_by_side(zigzags),
        "photos": side_by_side(photos),
        "rival": against_reweighting(pooled),
        "continuous": continuous(pooled),
        "oracles": oracles({e: rows for e, rows in usual.items() if e.model == "gan"}),
        "inception": report.beside_the_paper(pooled, "small"),
        "inception paper": report.beside_the_paper(with_samples(pooled, 10_000), "paper"),
        "shapes": shapes(pooled),
        "departures": departures(pooled),
        "editor": worst_seeds({e: rows for e, rows in pooled.items() if e.method == "edit"}),
        "downstream": downstream(pooled),
        "claims": f"{claims.RULE}\n\n{claims.table(pooled, 'small')}",
    }
    return MARKED.sub(lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", page)


def add(source: Path) -> None:
    def key(row: Scores) -> tuple:
        return experiment_of(row), row["settings"]["seed"], row["features"]

    rows = {key(row): row for row in read(ROWS)}
    for run in run_folders(source):
        for row in reversed(read(run)):  # so that a second scoring wins
            row = export.without_paths(row)
            if (run / "downstream.json").exists():
                tried = export.without_paths(json.loads((run / "downstream.json").read_bytes()))
                row["downstream"] = {name: tried[name] for name in tried if name != "settings"}
            if (run / rejudge.FILE).exists():
                second = export.without_paths(json.loads((run / rejudge.FILE).read_bytes()))
                row["second_oracle"] = {name: second[name] for name in second if name != "settings"}
            rows[key(row)] = row
        if plots.is_shown(e := experiment_of(row)):
            plots.keep_strip(run, e)
    write_whole(ROWS, "".join(json.dumps(row) + "\n" for row in rows.values()).encode())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the docs' tables from their rows.")
    parser.add_argument("--add", type=Path, metavar="RUNS", help="a folder of finished runs")
    parser.add_argument("--figures", action="store_true", help="draw the figures too")
    args = parser.parse_args(argv)
    if args.add:
        add(args.add)
    pooled = pool(read(ROWS))
    for page in PAGES:
        write_whole(page, written(page.read_text("utf-8"), pooled).encode())
    if args.figures:
        plots.by_count(pooled, "small").savefig(ROWS.parent / "minority-small.png")
        for dataset, (number, score) in plots.FIGURES.items():
            figure = plots.curves(pooled, grid.lines_of("small", dataset), score, "oracle")
            figure.savefig(ROWS.parent / f"figure{number}-small.png")
            plots.draw_panel(dataset, ROWS.parent)


if __name__ == "__main__":
    metrics.exit_on_error(main)
