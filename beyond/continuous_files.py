"""The bookkeeping of beyond/continuous.py: its command, its run's files and its two pictures."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import data
import metrics
from beyond import slanted
from data import Dataset, Labels, Layout
from support import commands, devices, files, flags, runs, settings, show
from support.commands import Command
from support.errors import InputError

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

UNUSED = {field.name for field in fields(settings.Choice)} - {"preset", "seed"}
UNUSED |= {"features", "width_res", "groups", "gate_boost", "for_photos"}
CELLS = 9  # a side of grid.png
SIDE, MARGIN = 480, 56  # of set.png's plot, in pixels


@dataclass(frozen=True)
class Options(settings.Options):
    x1: str | None = None  # with --sample: the slant, from -1 to 1 (default: any)
    x2: str | None = None  # with --sample: the hue, from -1 (red) to 1 (blue) (default: any)


# ------------------------------------------------------------------------------------------------
# Pictures


def draw_set(train: Labels, m: Tensor) -> Image.Image:
    """Each training image as a point of its own hue, and the fitted m as a line."""
    picture = Image.new("RGB", (SIDE + 2 * MARGIN,) * 2, "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(show.TEXT)

    def at(x1: float, x2: float) -> tuple[float, float]:
        return MARGIN + SIDE * (1 + x1) / 2, MARGIN + SIDE * (1 - x2) / 2

    is_stray = (train.x2 - slanted.curve(train.x1)).abs() > 5 * slanted.NOISE
    colours = (255 * slanted.colour_of(train.x2)).int().tolist()
    for x1, x2, colour, stray in zip(train.x1, train.x2, colours, is_stray, strict=True):
        radius, outline = (4, "black") if stray else (1, None)
        pen.circle(at(float(x1), float(x2)), radius, tuple(colour), outline)
    slants = torch.linspace(-1, 1, 100)
    hues = torch.vander(slants, len(m), increasing=True) @ m
    pen.line(list(map(at, slants.tolist(), hues.tolist())), "black", 3)
    pen.rectangle([at(-1, 1), at(1, -1)], outline="grey")
    for tick in -1, 0, 1:
        pen.text(at(tick, -1.02), str(tick), "black", font, "ma")
        pen.text(at(-1.03, tick), str(tick), "black", font, "rm")
    pen.text(at(0, -1.11), "slant, x1", "black", font, "ma")
    pen.text(at(-1.03, 0.5), "hue,\nx2", "black", font, "rm")
    title = f"{len(train):,} training images. The line is m(x1), and the rings are strays."
    pen.text(at(0, 1.08), title, "black", font, "md")
    return picture


# ------------------------------------------------------------------------------------------------
# A run


class Task(metrics.Task):
    """Its set and its scores are others. Its flags and its folder are found as any script's are."""

    FILES = [*metrics.Task.FILES, "set.png"]

    def dataset(self, s: Any, data_dir: Path, run: Path | None) -> Dataset:
        return self.load(s, data_dir)

    def judge(self, dataset: Any, s: Any, data_dir: Path, device: torch.device) -> Any:
        """In place of an oracle, the grey digits that real images are made from."""
        return [grey for grey, _ in data.digits(s, data_dir)]

    def picture(self, model: Any, dataset: Any, seed: int, device: torch.device) -> Image.Image:
        """The whole plane, laid out as in set.png. A column shares its z."""
        ticks = torch.linspace(-1, 1, CELLS)
        rows = (slanted.labels(ticks, hue.expand(CELLS)) for hue in ticks.flip(0))
        cells = torch.stack([metrics.generate(model.sample, x, seed, device).images for x in rows])
        names = [f"{tick:g}" for tick in ticks.tolist()]
        return show.labelled(cells, names[::-1], names, "Rows: hue. Columns: slant.")

    def score(self, run: Any, dataset: Any, judge: Any, record: runs.Record) -> show.Scores:
        """It also writes samples.npz and set.png."""
        model, s, train = run.model, run.s, dataset.train
        asked = slanted.to_ask_for(max(s.samples // 2, 2 * metrics.K))
        drawn = {
            name: metrics.generate(model.sample, x, s.seed, run.device) for name, x in asked.items()
        }
        files.save_samples(run.folder / "samples.npz", drawn["majority"].join(drawn["minority"]))
        files.save_picture(run.folder / "set.png", draw_set(train, model.m.cpu()))
        slants = torch.linspace(-1, 1, 201)
        m = torch.vander(slants, len(model.m), increasing=True) @ model.m.cpu()
        results = {"features": "shape", "m_error": float((m - slanted.curve(slants)).abs().max())}
        return results | {name: slanted.score(x, train, *judge) for name, x in drawn.items()}

    def summary(self, run: Path) -> str:
        results = runs.load_results(run)
        lines = ["The majority is the usual combinations, and the minority the rare ones."]
        lines.append(show.table(results))
        for group in "majority", "minority":
            ours, real = results[group], results[group]["real"]
            both = (f"{ours[key]:.3f} (real: {real[key]:.3f})" for key in ("x1_error", "x2_error"))
            lines.append(
                "Mean error in the {}'s slant: {}, and in its hue: {}".format(group, *both)
            )
        return "\n".join([*lines, f"m is at most {results['m_error']:.3f} from the true curve"])

    def write_samples(self, command: Command, model: Any, device: torch.device) -> None:
        options, n, given = command.options, command.given.get("samples", 100), {}
        if options.balance:
            raise InputError("--balance is for discrete pairs. Give --x1, --x2 and --samples.")
        for i, typed in enumerate((options.x1, options.x2)):
            if typed is not None:
                if (value := flags.as_number(typed)) is None or abs(value) > 1:
                    raise InputError(f"--x{i + 1} {typed} is outside the training range, -1 to 1.")
                given[i] = value
        with files.samples_folder(options.out, command.given.get("seed")) as (out, seed):
            devices.seed(seed, "cpu")
            asked = 2 * torch.rand(2, n) - 1
            for i, value in given.items():
                asked[i] = value
            images = metrics.generate(model.sample, slanted.labels(*asked), seed, device).images
            cells = ({"slant": round(x1, 4), "hue": round(x2, 4)} for x1, x2 in asked.T.tolist())
            files.write_folder(out, zip(map(show.to_picture, images), cells, strict=True))


def load(s: Any, data_dir: Path) -> Dataset:
    if not s.strays <= s.images or not 100 <= s.images <= 200_000:
        raise InputError("give --images from 100 to 200,000, and no more --strays than that.")
    (digits, _), _ = data.digits(s, data_dir)
    rng = torch.Generator().manual_seed(s.seed)
    train = slanted.painted(digits, slanted.combinations(s.images, s.strays, rng), rng)
    return Dataset(slanted.LAYOUT, train, oracle_train=train[:0], held_out=train[:0])


TASK = Task(load, Layout, slanted.score)


def main(script: Callable[[str | None], metrics.Script], argv: list[str] | None = None) -> Path:
    ours, words = script(None), sys.argv[1:] if argv is None else argv
    about = inspect.getdoc(inspect.getmodule(ours.train)) or ""
    hidden = UNUSED | {"model", "balance", "anyway"}
    parser = flags.parser_for(about, Options, type(ours.preset("small", "")), hidden=hidden)
    values = vars(parser.parse_args(words))
    method, _ = commands.method_and_model(values, ["proregen", "naive", "reweight"])
    return script(method).execute(values, words)
