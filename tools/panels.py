"""Panel B of Figures 2 to 4: each method's samples of the rare pairs, below real images.

A result row outlives its run. So `tools.tables --add` keeps a strip of each run's samples in
docs/samples/, and the panels are drawn from those strips.
"""

from pathlib import Path

import data
import metrics
from data import Layout, Split
from support import files, runs, show
from support.settings import default_data_dir
from tools import report
from tools.rows import ROWS, Experiment

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

STRIPS = ROWS.parent / "samples"
COLUMNS = 10


def shown(dataset: str) -> list[Experiment]:
    """Each method of a figure, at the strength of that figure's claims."""
    return [
        line[0]._replace(corr="0.8" if (dataset, line[0].model) == ("ccifar", "gan") else "0.99")
        for line in report.lines_of("small", dataset)
    ]


def is_shown(e: Experiment) -> bool:
    return e.dataset in report.FIGURES and e in shown(e.dataset)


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


def keep(run: Path, e: Experiment) -> None:
    """In place of an earlier strip, unless that has a lower seed."""
    results = runs.load_results(run)
    path = STRIPS / f"{e.dataset}-{e.model}-{e.method}-seed{results['settings']['seed']}.png"
    if (earlier := strip_of(e)) and earlier < path:
        return
    dataset = metrics.dataset_of(run, results, default_data_dir())
    STRIPS.mkdir(exist_ok=True)
    save_strip(path, data.load_samples(run / "samples.npz", dataset.layout), dataset.layout)
    save_strip(STRIPS / f"{e.dataset}-real.png", dataset.held_out, dataset.layout)
    words = [dataset.layout.words(i) for i in (0, 1)]
    n2, pairs = dataset.layout.n2, rare_pairs(dataset.layout).tolist()
    names = "".join(f"{words[0][pair // n2]},{words[1][pair % n2]}\n" for pair in pairs)
    files.write_whole(STRIPS / f"{e.dataset}-columns.txt", names.encode())
    if earlier and earlier != path:
        earlier.unlink()


def draw(dataset: str, out: Path) -> None:
    strips = {"Real": STRIPS / f"{dataset}-real.png"}
    strips |= {e.title: path for e in shown(dataset) if (path := strip_of(e))}
    if len(strips) == 1:
        return
    images = (pil_to_tensor(Image.open(path)) for path in strips.values())
    cells = torch.stack([torch.stack(strip.chunk(COLUMNS, dim=2)) for strip in images])
    columns = (STRIPS / f"{dataset}-columns.txt").read_text("utf-8").split()
    picture = show.labelled(cells, list(strips), columns, "The rare pair asked for:", least=800)
    files.save_picture(out / f"figure{report.FIGURES[dataset][0]}b-small.png", picture)
