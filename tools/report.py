"""Tables and figures from result rows: report/report.md, and the pictures beside it.

python -m tools.report runs                   # with each run's loss curves and sample grid
python -m tools.report docs/results.jsonl     # the runs that the docs quote
"""

import argparse
import importlib.util
from itertools import product
from pathlib import Path

import gan
import metrics
from support import runs
from support.errors import InputError
from support.settings import BUILT_IN
from support.show import Scores
from tools.rows import (
    Experiment,
    Pooled,
    by_seed,
    experiment_of,
    in_the_grid,
    mean_and_spread,
    pool,
    read,
    run_folders,
)

FIVE, USUAL = "balanced 0.95 0.98 0.99 0.995", "proregen plus published naive reweight"
GRID = [  # run_all.sh's, so that a cell without a run can say so
    ("cmnist", "vae", FIVE, f"{USUAL} chvae"),
    ("cmnist", "gan", FIVE, USUAL),
    ("cmnist", "ddpm", FIVE, USUAL),
    ("mnistcorr", "vae", FIVE, f"{USUAL} chvae"),
    ("mnistcorr", "gan", FIVE, f"{USUAL} causalgan"),
    ("ccifar", "gan", "balanced 0.7 0.8 0.99", USUAL),
    ("ccifar", "ddpm", "balanced 0.9 0.99", USUAL),
    ("celeba", "gan", "natural 0.99", USUAL),
    ("celeba", "ddpm", "natural 0.99", USUAL),
]
FIGURES = {"cmnist": (2, "coverage"), "mnistcorr": (3, "frechet"), "ccifar": (4, "coverage")}
SCORES = ("correctness", "frechet", "coverage", "density")
PAPER = [  # the GAN on Colored-MNIST at 95%: where, what changed, the group, and SCORES
    ("Table 1", "", "majority", (0.9592, 16.9488, 0.9003, 0.7628)),
    ("Table 1", "", "minority", (0.9256, 17.2562, 0.7519, 0.6089)),
    ("Table 1", "single_stage=True", "majority", (0.9289, 29.0843, 0.7636, 0.5585)),
    ("Table 1", "single_stage=True", "minority", (0.3557, 65.0227, 0.0432, 0.0320)),
    ("Table 12", "m_error=0.5", "minority", (0.8909, 13.6764, 0.8341, 0.6292)),
    ("Table 12", "m_error=0.8", "minority", (0.8589, 13.4902, 0.8349, 0.6237)),
    ("Table 14", "head_blocks=1", "minority", (0.6476, 20.6536, 0.6787, 0.4399)),
    ("Appendix F", "swap=True", "minority", (0.0811, None, None, None)),
]
TITLE = "# ProReGen's results"
INTRO = """
A cell is the mean ± standard deviation over its seeds, whose number is in brackets. A cell with one
number has one seed."""


def lines_of(preset: str, dataset: str) -> list[list[Experiment]]:
    """For each method of the grid, its experiment at each strength."""
    return [
        [
            in_the_grid(Experiment(preset, dataset, corr, model, method))
            for corr in strengths.split()
        ]
        for name, model, strengths, methods in GRID
        for method in methods.split()
        if name == dataset
    ]


def is_the_papers(e: Experiment) -> bool:
    """Whether `the_papers` in run_all.sh has it: a point of a figure, or one of the ablations."""
    points = {point for name in BUILT_IN for line in lines_of(e.preset, name) for point in line}
    is_ablation = e.changes in {"steps2=0", "additive=False", *(row[1] for row in PAPER)}
    return e in points or is_ablation and e._replace(changes="") in points


def score_name(score: str, features: str) -> str:
    distance = "FID" if features == "inception" else "Fréchet distance"
    return distance if score == "frechet" else score.capitalize()


def cell(rows: list[Scores], group: str, score: str, features: str) -> str:
    if not (values := by_seed(rows, group, score, features)):
        return "not measured" if rows else "not run"
    (mean, spread), n = mean_and_spread(values), 1 if score == "frechet" else 3
    return f"{mean:.{n}f}" + (f" ± {spread:.{n}f} ({len(values)})" if len(values) > 1 else "")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def grid_tables(pooled: Pooled, lines: list[list[Experiment]], features: str) -> list[str]:
    strengths = list(dict.fromkeys(e.corr for line in lines for e in line))
    tables = []
    for group in "minority", "majority":
        for score in SCORES:
            cells = [
                {e.corr: cell(pooled.get(e, []), group, score, features) for e in line}
                for line in lines
            ]
            rows = [
                [line[0].title, *(known.get(corr, "") for corr in strengths)]
                for line, known in zip(lines, cells, strict=True)
            ]
            tables.append(table([f"{score_name(score, features)}, {group}", *strengths], rows))
    return tables


def beside_the_paper(pooled: Pooled, preset: str) -> str:
    rows = []
    for (where, changes, group, theirs), method in product(PAPER, runs.TWO_STAGES):
        e = Experiment(preset, "cmnist", "0.95", "gan", method, changes)
        if changes and method != "published":  # the ablations are of the paper's own layers
            continue
        ours = (cell(pooled.get(e, []), group, score, "inception") for score in SCORES)
        cells = (a if b is None else f"{a} [{b}]" for a, b in zip(ours, theirs, strict=True))
        rows.append([where, e.title, group, *cells])
    return table(["Paper", "Run", "Samples", *(score_name(s, "inception") for s in SCORES)], rows)


def other_runs(pooled: Pooled, experiments: list[Experiment]) -> str:
    rows = [
        [e.dataset, e.corr, e.title, features, group]
        + [cell(pooled[e], group, score, features) for score in SCORES]
        for e in experiments
        for features in sorted({row["features"] for row in pooled[e]})
        for group in ("majority", "minority", "unseen")
        if group in pooled[e][0]
    ]
    header = ["Dataset", "Strength", "Run", "Features", "Samples"]
    return table(header + [score_name(score, "oracle") for score in SCORES], rows)


def draw(pooled: Pooled, preset: str, dataset: str, out: Path) -> str:
    """Save a dataset's figure, and return the Markdown that shows it."""
    from tools import plots

    (number, score), features = FIGURES[dataset], gan.PRESETS[preset].features
    scores = {s: score_name(s, features) for s in ("correctness", score)}
    name = f"figure{number}-{preset}.png"
    plots.curves(pooled, lines_of(preset, dataset), scores, features).savefig(out / name)
    return f"![The curves of Figure {number}]({name})"


def draw_by_count(pooled: Pooled, preset: str, out: Path) -> str:
    from tools import plots

    name = f"minority-{preset}.png"
    plots.by_count(pooled, preset).savefig(out / name)
    return f"![Scores against the number of minority images]({name})"


def write(pooled: Pooled, folders: list[Path], out: Path) -> None:
    from tools import plots  # here, so that main can first say that matplotlib is missing

    page = [TITLE + "\n" + INTRO]
    for preset in sorted({e.preset for e in pooled}):
        features = gan.PRESETS[preset].features
        others = {e for e in pooled if e.preset == preset}
        page += [f"## The `{preset}` preset", f"Distances are on {features} features."]
        for dataset in BUILT_IN:
            lines = lines_of(preset, dataset)
            done = others & {e for line in lines for e in line}
            others -= done
            page.append(f"### {dataset}")
            if not done:
                page.append("The grid is not run.")
                continue
            if dataset in FIGURES:
                page.append(draw(pooled, preset, dataset, out))
            page += grid_tables(pooled, lines, features)
        page += ["### Against the number of minority images", draw_by_count(pooled, preset, out)]
        page.append("### Beside the paper")
        page.append("The GAN on cmnist at 95%, on Inception features. The paper's are in [ ].")
        page += [beside_the_paper(pooled, preset), "### Other runs"]
        page.append(other_runs(pooled, sorted(others)))
    page += ["## Losses and grids"] if folders else []
    for i, run in enumerate(folders):
        e, seed = experiment_of(row := read(run)[-1]), row["settings"]["seed"]
        plots.losses_and_grid(run).savefig(out / f"run{i}.png")
        page.append(f"{e.title}: {e.dataset}, {e.corr}, {e.preset}, seed {seed}")
        page.append(f"![Losses and samples](run{i}.png)")
    (out / "report.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")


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
    is_ours = page.is_file() and page.read_bytes().startswith(TITLE.encode())
    if any(args.out.glob("*")) and not is_ours:
        raise InputError(f"{args.out} holds files that are not a report. Give --out a new folder.")
    args.out.mkdir(parents=True, exist_ok=True)
    page.write_text(TITLE)  # so that a report that was cut short is known as one
    write(pooled, [run for source in args.sources for run in run_folders(source)], args.out)
    print(f"Wrote {page} and its pictures")


if __name__ == "__main__":
    metrics.exit_on_error(main)
