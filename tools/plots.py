"""The pictures of results: the curves of Figures 2 to 4, their samples, and a run's losses."""

import json
import statistics
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import cycle, product
from pathlib import Path
from typing import Any

import data
import metrics
from data import Layout, Split
from support import files, runs, show
from support.settings import default_data_dir
from tools import grid
from tools.claims import COPIES, NAIVE, REWEIGHTED, SOFTER, Side, best_of
from tools.rows import (
    FAMILIES,
    ROWS,
    STRENGTHS,
    Experiment,
    Pooled,
    by_seed,
    mean_and_spread,
    score_name,
)

import numpy as np
import torch
from PIL import Image
from torch import Tensor

FIGURES = {"cmnist": (2, "coverage"), "mnistcorr": (3, "frechet"), "ccifar": (4, "coverage")}
# The paper's colours, with orange for its own layers, and brown for ProReGen+.
COLOURS = {"proregen": "C2", "plus": "C5", "naive": "C0", "reweight": "C4", "published": "C1"}
OTHERS = "C3", "C6", "C7", "C8", "C9", "k"
LINES = {
    "Naive": [NAIVE],
    "Re-weighted, at its better setting": [REWEIGHTED, SOFTER],
    "As published": [("published", "")],
    "ProReGen": [("proregen", "")],
    "ProReGen+": [("plus", "")],
}
MARKS: dict[str, Any] = {"marker": "o", "markersize": 4, "capsize": 3}  # a short bar still shows
GROUPS: dict[str, Any] = {"minority": MARKS, "unseen": {"marker": "x", "linestyle": ":"}}


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # here, since only drawing needs it

    return Figure(figsize=(width, height), layout="constrained")


def lines_in(pooled: Pooled) -> list[list[Experiment]]:
    """Each kind of run that there is. Among many, those with changed settings are left out."""
    lines = defaultdict(list)
    for e in sorted(pooled):
        lines[e._replace(corr="")].append(e)
    fewest = min(e.changes.count("=") for e in lines)
    return [line for e, line in lines.items() if len(lines) < 10 or e.changes.count("=") == fewest]


def curves(pooled: Pooled, lines: list[list[Experiment]], second: str, features: str) -> Any:
    """A row of panels for each family. A line is one method's experiments, by rising strength."""
    models = list(dict.fromkeys(line[0].model for line in lines))
    panels = list(product(("correctness", second), ("majority", "minority")))
    figure = new_figure(3 * len(panels) + 2, 2.5 * len(models))
    for model, row in zip(models, figure.subplots(len(models), 4, squeeze=False), strict=True):
        own, others = [line for line in lines if line[0].model == model], cycle(OTHERS)
        found = {e.corr for line in own for e in line}
        strengths = sorted(found, key=lambda corr: (corr[0].isdigit(), corr))
        colours = dict(COLOURS)  # each is used once
        for line in own:
            style = MARKS | {"color": colours.pop(line[0].method, None) or next(others)}
            for ax, (score, group) in zip(row, panels, strict=True):
                values = {e.corr: by_seed(pooled.get(e, []), group, score, features) for e in line}
                points = [
                    (i, *mean_and_spread(values[c]))
                    for i, c in enumerate(strengths)
                    if values.get(c)
                ]
                if points:
                    ax.errorbar(*zip(*points, strict=True), label=line[0].title, **style)
        for ax, (score, group) in zip(row, panels, strict=True):
            ax.set_xticks(range(len(strengths)), strengths, fontsize="small")
            ax.set(
                title=f"{score_name(score, features)}, {group}", xlim=(-0.3, len(strengths) - 0.7)
            )
            ax.set_ylim(0, None if score == "frechet" else 1.03)
        labelled = max(row, key=lambda ax: len(ax.containers)).get_legend_handles_labels()
        row[-1].legend(*labelled, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel("The strength of the correlation, --corr")
    return figure


def copies_at(sides: list[Side], pooled: Pooled, where: Experiment) -> float:
    """The mean share of near copies, on the side whose correctness is drawn."""
    drawn = best_of(sides, pooled, where, "minority", "correctness")
    side = next(s for s in sides if best_of([s], pooled, where, "minority", "correctness") == drawn)
    return statistics.mean(best_of([side], pooled, where, "minority", "memorisation") or [0])


def mark_copies(ax: Any, pooled: Pooled, preset: str, model: str) -> None:
    """A copy of a training image is always correct, so a point that rests on them says so."""
    for corr, count in STRENGTHS.items():
        where = Experiment(preset, "cmnist", corr, model, "")
        height = 1.03  # the marks of one count are stacked above the curves
        for sides in LINES.values():
            share = copies_at(sides, pooled, where)
            if share > COPIES:
                ax.text(count, height, f"{share:.0%}", ha="center", size=8, c=COLOURS[sides[0][0]])
                height += 0.07


def by_count(pooled: Pooled, preset: str) -> Any:
    """On Colored-MNIST, a column for each family. Dotted lines are the pairs with no image."""
    figure = new_figure(11, 5.5)
    rows = figure.subplots(2, len(FAMILIES), sharex=True, sharey=True)
    legend: dict[str, Any] = {}
    for score, row in zip(("correctness", "coverage"), rows, strict=True):
        for model, ax in zip(FAMILIES, row, strict=True):
            for (name, sides), (group, style) in product(LINES.items(), GROUPS.items()):
                points = []
                for corr, count in STRENGTHS.items():
                    where = Experiment(preset, "cmnist", corr, model, "")
                    if values := best_of(sides, pooled, where, group, score):
                        points.append((count, *mean_and_spread(values)))
                if points:
                    colour = COLOURS[sides[0][0]]
                    drawn = ax.errorbar(*zip(*points, strict=True), color=colour, **style)
                    legend.setdefault(name, drawn)
            ax.set(xscale="log", xlim=(14, 3500), ylim=(0, 1.17))
            ax.set_xticks(list(STRENGTHS.values()), list(map(str, STRENGTHS.values())))
            ax.minorticks_off()
        row[0].set_ylabel(f"Minority {score}")
    for (model, title), ax in zip(FAMILIES.items(), rows[0], strict=True):
        ax.set_title(title)
        mark_copies(ax, pooled, preset, model)
    names = [name for name in LINES if name in legend]
    figure.legend(
        [legend[name] for name in names], names, loc="outside upper center", ncols=5, frameon=False
    )
    key = "Crosses: pairs that have none. Percentages: samples that are near copies."
    figure.supxlabel(f"Minority images in the training set. {key}")
    return figure


def losses_and_grid(run: Path) -> Any:
    """Whichever of the two the folder still holds."""
    figure = new_figure(9, 3.6)
    left, right = figure.subplots(1, 2)
    with suppress(OSError, ValueError, KeyError, TypeError):  # it is missing, or damaged
        log = [json.loads(line) for line in (run / "log.jsonl").read_bytes().splitlines()]
        losses = ((row["stage"], name) for row in log for name in list(row)[3:])  # after `seconds`
        for stage, name in dict.fromkeys(losses):
            points = [(row["step"], row[name]) for row in log if row["stage"] == stage]
            left.plot(*zip(*points, strict=True), label=f"stage {stage}: {name}")
            left.legend(frameon=False)
    left.set(xlabel="step", ylabel="loss")
    with suppress(OSError):
        right.imshow(Image.open(run / "grid.png").convert("RGB"), interpolation="nearest")
    right.axis("off")
    return figure


# ------------------------------------------------------------------------------------------------
# Panel B: each method's samples of the rare pairs, below real images. A row outlives its run,
# so `tools.tables --add` keeps a strip of each run's samples in docs/samples/.

STRIPS = ROWS.parent / "samples"
COLUMNS = 10


@cache
def shown(dataset: str) -> list[Experiment]:
    """Each method of a figure, at the strength of that figure's claims."""
    return [
        line[0]._replace(corr="0.8" if (dataset, line[0].model) == ("ccifar", "gan") else "0.99")
        for line in grid.lines_of("small", dataset)
    ]


def is_shown(e: Experiment) -> bool:
    return e.dataset in FIGURES and e in shown(e.dataset)


def strip_of(e: Experiment) -> Path | None:
    """That of its lowest seed."""
    return min(STRIPS.glob(f"{e.dataset}-{e.model}-{e.method}-seed*.png"), default=None)


def rare_pairs(layout: Layout) -> Tensor:
    """Each column's pair. x1 takes its values in turn, and x2 moves on by a different step."""
    column = torch.arange(COLUMNS)
    x1 = column * layout.n1 // COLUMNS
    return x1 * layout.n2 + (x1 + 1 + (column + 5) % (layout.n2 - 1)) % layout.n2


def save_strip(path: Path, images: Split, layout: Layout) -> None:
    """The first images of each column's pair, so that nobody picks them."""
    wanted, pair = rare_pairs(layout), layout.pair(images)
    turns = zip(wanted, data.rank_within(wanted), strict=True)
    cells = [images.images[pair == wish][turn] for wish, turn in turns]
    files.save_picture(path, show.to_picture(torch.cat(cells, dim=2)))


def keep_strip(run: Path, e: Experiment) -> None:
    """In place of an earlier strip, unless that has a lower seed."""
    results = runs.load_results(run)
    path = STRIPS / f"{e.dataset}-{e.model}-{e.method}-seed{results['settings']['seed']}.png"
    if (earlier := strip_of(e)) and earlier < path:
        return
    dataset = metrics.TASK.dataset_of(run, results, default_data_dir())
    STRIPS.mkdir(exist_ok=True)
    save_strip(path, data.load_samples(run / "samples.npz", dataset.layout), dataset.layout)
    save_strip(STRIPS / f"{e.dataset}-real.png", dataset.held_out, dataset.layout)
    words = [dataset.layout.words(i) for i in (0, 1)]
    n2, pairs = dataset.layout.n2, rare_pairs(dataset.layout).tolist()
    names = "".join(f"{words[0][pair // n2]},{words[1][pair % n2]}\n" for pair in pairs)
    files.write_whole(STRIPS / f"{e.dataset}-columns.txt", names.encode())
    if earlier and earlier != path:
        earlier.unlink()


def draw_panel(dataset: str, out: Path) -> None:
    strips = {"Real": STRIPS / f"{dataset}-real.png"}
    strips |= {e.title: path for e in shown(dataset) if (path := strip_of(e))}
    if len(strips) == 1:
        return
    images = (
        torch.from_numpy(np.atleast_3d(np.array(Image.open(path)))).permute(2, 0, 1)
        for path in strips.values()
    )
    cells = torch.stack([torch.stack(strip.chunk(COLUMNS, dim=2)) for strip in images])
    columns = (STRIPS / f"{dataset}-columns.txt").read_text("utf-8").split()
    picture = show.labelled(cells, list(strips), columns, "The rare pair asked for:", least=800)
    files.save_picture(out / f"figure{FIGURES[dataset][0]}b-small.png", picture)
