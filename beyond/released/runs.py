"""The first release's functions of flags and run folders, over today's bookkeeping."""

import argparse
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.utils import make_grid

import baselines
import data
import ddpm
import gan
import metrics
import vae
from data import Dataset, InputError, Labels, Layout
from imagesets.asking import wanted
from records.command import SAMPLING, Drawing, stage_one_of, to_sample
from records.flags import add_run_arguments
from records.folders import contradiction, name_of
from records.formats import Checkpoint
from records.run import compile_backbone
from scoring.samples import Sampler, draw_cells


def chosen(args: argparse.Namespace) -> dict[str, Any]:
    named = data.settled(vars(args))
    return {key: named[key] for key in ("dataset", "corr", "attributes", "size", "swap", "unseen")}


def from_arguments(args: argparse.Namespace) -> Dataset:
    return data.from_settings(data.settled(vars(args)), args.data_dir)


def for_training(args: argparse.Namespace) -> Dataset:
    return data.to_train_on(data.settled(vars(args)), args.data_dir)


def requested(layout: Layout, args: argparse.Namespace) -> Labels:
    return wanted(layout, args.x1, args.x2, args.samples, args.balance)


def draw_grid(sampler: Sampler, dataset: Dataset, seed: int, device: torch.device) -> Tensor:
    return make_grid(draw_cells(sampler, dataset, seed, device).flatten(0, 1), dataset.layout.n2)


def adapted(s: Any) -> Any:
    if s.method == "chvae":
        return replace(s, batch1=32, batch2=32)
    return replace(s, steps1=s.steps1 + s.steps2, steps2=0)


def choose_family(argv: list[str] | None) -> str:
    return baselines.choose(argv)[1]


def compile_networks(model: nn.Module) -> None:
    compile_backbone(model.get_submodule("mjr"))


def go_through(stages: list[Any], s: Any, run: metrics.Notebook) -> None:
    for stage in stages:
        optimisers = stage.begin()
        for i in run.steps(stage.name, stage.steps, *optimisers):
            run.log(stage.step(optimisers, i, s))


def train(model: nn.Module, stages: list[Any], s: Any, state: Checkpoint, run: Path) -> None:
    go_through(stages, s, metrics.Notebook(run, state, model, s))


def agreeing(run: Path, s: Any, but: Collection[str]) -> Checkpoint:
    state, defaults = metrics.load_checkpoint(run), asdict(type(s)())
    if getattr(s, "variant", None) == "plus":  # it took no notice of these two
        but = [*but, "lr_res", "batch2"]
    given = {key: value for key, value in asdict(s).items() if key not in [*but, "reader"]}
    if difference := contradiction({"settings": state["settings"]}, given, defaults):
        raise InputError(f"{run} has other settings: {difference}. Match them.")
    return state


def load_matching(run: Path, s: Any, layout: Layout, but: Collection[str] = ()) -> Checkpoint:
    state = agreeing(run, s, but)
    if Layout(**state["layout"]) != layout:
        raise InputError(f"the images or labels have changed since {run}. Name another folder.")
    return state


def load_stage1(run: Path, s: Any, layout: Layout) -> Checkpoint:
    state = load_matching(run, s, layout, but=baselines.FAMILIES[s.model].AFTER_STAGE1)
    state = stage_one_of(run, state, s.steps1)
    return {key: state[key] for key in ("weights", "step", "seconds", "log")}


def experiment(make_model: Callable[..., Any], s: Any, args: argparse.Namespace) -> None:
    folder, start = args.out or Script(baselines.FAMILIES[s.model]).default_folder(s), None
    named = data.settled(vars(args))
    if "reader" in named:  # a folder is read as it was for the run that is built on
        runs = [run for run in (folder, args.stage1) if run and (run / "checkpoint.pt").exists()]
        if runs:
            named["reader"] = metrics.load_checkpoint(runs[0])["settings"].get("reader", 1)
        s = replace(s, reader=named["reader"])
    dataset = data.to_train_on(named, args.data_dir)
    if (folder / "checkpoint.pt").exists():
        start = load_matching(folder, s, dataset.layout)
    elif args.stage1:
        start = load_stage1(args.stage1, s, dataset.layout) | {"layout": asdict(dataset.layout)}
    torch.manual_seed(s.seed)
    model = make_model(dataset.layout, s)
    if getattr(s, "variant", None) == "plus":
        s = getattr(model, "s", s)  # with the rate and the batch that it uses
    command = metrics.Command(s, {}, folder, start, args.device, args.data_dir)
    command = replace(command, compile=getattr(args, "compile", False))
    with metrics.Run(command, dataset, model) as run:
        go_through(model.stages(dataset.train), s, run)
        run.score(getattr(model, "classify", None))


@dataclass(frozen=True)
class Script:
    family: Any

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_run_arguments(parser)
        if self.family is ddpm:
            metrics.add_diffusion_arguments(parser, ddpm.T)

    def settings_from(self, args: argparse.Namespace) -> Any:
        if args.x1 is not None or args.x2 is not None or args.balance:
            raise InputError("--x1, --x2 and --balance choose what --sample draws. Add --sample.")
        usual = self.family.preset(args.preset, args.dataset)
        given = {k: v for k, v in vars(args).items() if v is not None and hasattr(usual, k)}
        if args.stage1:
            given.setdefault("steps1", metrics.load_checkpoint(args.stage1)["settings"]["steps1"])
        return replace(usual, **given | data.settled(vars(args)))

    def default_folder(self, s: Any) -> Path:
        usual, values = self.family.preset(s.preset, s.dataset), asdict(s)
        return name_of(values, [key for key in values if values[key] != getattr(usual, key)])

    def sample(self, models: Mapping[str, Callable[..., Any]], args: argparse.Namespace) -> None:
        method = metrics.load_checkpoint(args.sample)["settings"]["method"]
        given = {key: vars(args)[key] for key in SAMPLING if vars(args).get(key) is not None}
        usual = self.family.Settings()
        given |= {"model": usual.model, "method": method if method in models else None}
        out = args.out or Path("samples")
        asked = Drawing(args.x1, args.x2, args.samples, args.balance, args.seed, out)
        command = metrics.Command(
            usual, given, args.sample, None, args.device, Path(), sample=asked
        )
        command = to_sample(command)
        metrics.write_samples(command, models[method](command.layout, command.settings))


vae_script, gan_script, ddpm_script = Script(vae), Script(gan), Script(ddpm)
