"""The report's pictures: the curves of Figures 2 to 4, and a run's losses beside its grid."""

import json
import math
import statistics
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from tools.claims import COPIES, FAMILIES, NAIVE, REWEIGHTED, SOFTER, STRENGTHS, Side, best_of
from tools.rows import Experiment, Pooled, by_seed, mean_and_spread

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

# The paper's colours, with orange for its own layers, and brown for ProReGen+.
COLOURS = {"proregen": "C2", "plus": "C5", "naive": "C0", "reweight": "C4", "published": "C1"}
CAUSAL = "C3"
LINES = {
    "Naive": [NAIVE],
    "Re-weighted, at its better setting": [REWEIGHTED, SOFTER],
    "As published": [("published", "")],
    "ProReGen": [("proregen", "")],
    "ProReGen+": [("plus", "")],
}
MARKS: dict[str, Any] = {"marker": "o", "markersize": 4, "capsize": 3}  # a short bar still shows
GROUPS: dict[str, Any] = {"minority": MARKS, "unseen": {"marker": "x", "linestyle": ":"}}


def curves(
    pooled: Pooled, lines: list[list[Experiment]], scores: dict[str, str], features: str
) -> Figure:
    """A row of panels for each family. A line is one method's experiments, by rising strength."""
    models = list(dict.fromkeys(line[0].model for line in lines))
    panels = [(group, score) for score in scores for group in ("majority", "minority")]
    figure = Figure(figsize=(3 * len(panels) + 2, 2.5 * len(models)), layout="constrained")
    rows = figure.subplots(len(models), len(panels), squeeze=False)
    for line in lines:
        first, colour = line[0], COLOURS.get(line[0].method, CAUSAL)
        for ax, (group, score) in zip(rows[models.index(first.model)], panels, strict=True):
            values = [by_seed(pooled.get(e, []), group, score, features) for e in line]
            points = [mean_and_spread(v) if v else (math.nan, 0) for v in values]  # nan is a gap
            means, spreads = zip(*points, strict=True)
            label = first.title if any(values) else f"{first.title}: not run"
            ax.errorbar(range(len(line)), means, spreads, color=colour, label=label, **MARKS)
            ax.set_xticks(range(len(line)), [e.corr for e in line], fontsize="small")
            ax.set(title=f"{scores[score]}, {group}", xlim=(-0.3, len(line) - 0.7))
            if score != "frechet":
                ax.set_ylim(0, 1.03)
    for row in rows:
        row[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel("The strength of the correlation, --corr")
    return figure


def copies_at(sides: list[Side], pooled: Pooled, where: Experiment) -> float:
    """The mean share of near copies, on the side whose correctness is drawn."""
    drawn = best_of(sides, pooled, where, "minority", "correctness")
    side = next(s for s in sides if best_of([s], pooled, where, "minority", "correctness") == drawn)
    return statistics.mean(best_of([side], pooled, where, "minority", "memorisation") or [0])


def mark_copies(ax: Axes, pooled: Pooled, preset: str, model: str) -> None:
    """A copy of a training image is always correct, so a point that rests on them says so."""
    for corr, count in STRENGTHS.items():
        where = Experiment(preset, "cmnist", corr, model, "")
        height = 1.03  # the marks of one count are stacked above the curves
        for sides in LINES.values():
            share = copies_at(sides, pooled, where)
            if share > COPIES:
                ax.text(count, height, f"{share:.0%}", ha="center", size=8, c=COLOURS[sides[0][0]])
                height += 0.07


def by_count(pooled: Pooled, preset: str) -> Figure:
    """On Colored-MNIST, a column for each family. Dotted lines are the pairs with no image."""
    figure = Figure(figsize=(11, 5.5), layout="constrained")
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


def losses_and_grid(run: Path) -> Figure:
    """Whichever of the two the folder still holds."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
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
