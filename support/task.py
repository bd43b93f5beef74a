"""What a command does with a set and its judge: load it, score a model on it, and draw samples.

It is handed data.py's loader and metrics.py's judge. A script with another kind of set, or with
other things to score, overrides a few methods.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from support import asking, code_hash, drawing, files, preview, runs, show
from support.commands import Command
from support.errors import InputError, imported
from support.notebook import Notebook
from support.settings import BUILT_IN, choice_of
from support.show import Scores

import torch
from PIL import Image
from torch import Tensor

PART = 2500  # samples, after which they are saved, so that a stopped run need not draw them again


def verdict() -> ModuleType:
    """It is imported here, so that a run on a built-in set never loads it."""
    return imported("beyond.verdict", "the verdict on a run's images")


@dataclass(frozen=True)
class Task:
    load: Callable[..., Any]  # a dataset, from the settings, the data folder and a stored run
    Layout: Any
    Judge: Any

    # What a run writes once it is trained, or gains later.
    FILES: ClassVar = ["results.json", "results-oracle.json", "results-inception.json"]
    FILES += ["second-oracle.json", "downstream.json", "samples.npz", runs.IMAGES]

    def code(self) -> str:
        """Once this hash changes, a finished run's command scores it again."""
        return code_hash.of(self.Judge)

    def dataset(self, s: Any, data_dir: Path, run: Path | None) -> Any:
        """To train on, with what a user should know of it first."""
        dataset = self.load(s, data_dir, run)
        is_drawn_on = s.dataset in BUILT_IN and s.dataset != "celeba"  # so no label can be wrong
        for text in preview.gaps(dataset) if is_drawn_on else [preview.describe(dataset)]:
            print(text, flush=True)
        if dataset.layout.is_majority(dataset.train).all():
            raise InputError(f"{s.dataset} has no minority image to learn from. Add some.")
        return dataset

    def dataset_of(self, run: Path, record: runs.Record, data_dir: Path) -> Any:
        """The set that a finished run was trained on."""
        runs.require_discrete(record["settings"])
        dataset = self.load(choice_of(record["settings"]), data_dir, run)
        if not runs.is_same_source(record.get("source"), dataset.layout.source):
            raise InputError(f"the images or labels have changed since {run}. Restore them.")
        return dataset

    def note_images(self, dataset: Any, run: Path) -> None:
        """A run on own images stores what it read, so that no later rule changes its split."""
        if dataset.listed:
            files.write_whole(run / runs.IMAGES, dataset.listed.encode())

    def judge(self, dataset: Any, s: Any, data_dir: Path, device: torch.device) -> Any:
        return self.Judge(dataset, data_dir, device, s.features, s.preset)

    def picture(self, model: Any, dataset: Any, seed: int, device: torch.device) -> Image.Image:
        return drawing.draw_grid(model.sample, dataset, seed, device)

    def draw(self, run: Notebook, dataset: Any) -> tuple[Any, Any]:
        """The samples to score, equally many of every pair, and those for a classifier to learn."""
        layout, sampler = dataset.layout, run.model.sample
        sampler = drawing.as_one_graph(sampler, run.device) if run.capture else sampler
        labels = layout.every_pair(math.ceil(run.s.samples / (layout.n1 * layout.n2)))

        def images_from(start: int) -> Tensor:
            print(f"Drawing samples: {start:,} of {len(labels):,} done", flush=True)
            part, seed = labels[start : start + PART], hash((run.s.seed, start))
            return drawing.generate(sampler, part, seed, run.device).images

        parts = [
            files.remembered(run.folder / f".drawn-{start}.pt", partial(images_from, start))
            for start in range(0, len(labels), PART)
        ]
        return (labels.showing(torch.cat(parts)),) * 2

    def score(self, run: Notebook, dataset: Any, judge: Any, record: runs.Record) -> Scores:
        """It also writes samples.npz, and for own images the verdict."""
        samples, to_learn_from = self.draw(run, dataset)
        files.save_samples(run.folder / "samples.npz", samples)
        if run.s.dataset not in BUILT_IN:  # its oracle is as biased as it is
            tried = verdict().try_downstream(
                dataset, to_learn_from, run.s.seed, run.device, judge.data_dir
            )
            verdict().save(run.folder, record | tried)
        scores = {"drawn": len(samples)} | judge.score(samples)
        if hasattr(run.model, "classify"):  # a causal baseline
            scores["classifiers"] = judge.accuracy(run.model.classify)
        return scores

    def summary(self, run: Path) -> str:
        has_verdict = (run / "downstream.json").exists()
        return show.table(runs.load_results(run)) + (
            f"\n{verdict().recorded(run)}" if has_verdict else ""
        )

    def wanted(self, command: Command, layout: Any, only_rare: bool = False) -> Any:
        """The labels that --x1, --x2, --samples and --balance ask for together."""
        x1, x2, n = command.options.x1, command.options.x2, command.given.get("samples")
        if not command.options.balance:
            return asking.request(layout, x1, x2, n or 100, only_rare)
        if (x1, x2, n) != (None, None, None):
            raise InputError(
                "--balance chooses the pairs and counts. Drop --x1, --x2 and --samples."
            )
        verdict().refuse_harm(command.folder, command.options.anyway)
        if not command.options.anyway:
            print(verdict().recorded(command.folder))
        labels = asking.balance(layout)
        if only_rare and len(labels := labels[~layout.is_majority(labels)]) == 0:
            raise InputError("no rare pair lacks images, and the editor makes no others.")
        return labels

    def write_samples(self, command: Command, model: Any, device: torch.device) -> None:
        layout, options = self.Layout(**command.start["layout"]), command.options
        labels = self.wanted(command, layout)
        is_captured = device.type == "cuda" and options.compile is not False
        sampler = drawing.as_one_graph(model.sample, device) if is_captured else model.sample
        with files.samples_folder(options.out, command.given.get("seed")) as (out, seed):
            pictures = map(show.to_picture, drawing.generate(sampler, labels, seed, device).images)
            files.write_folder(out, zip(pictures, asking.cells_of(labels, layout), strict=True))
