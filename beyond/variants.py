"""Where gan.py and ddpm.py hand over, for --variant plus and the longer ablations."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

import ddpm
import gan
import metrics
import vae
from beyond import ablations, plus
from data import InputError

FAMILIES: dict[str, Any] = {"vae": vae, "gan": gan, "ddpm": ddpm}
OF_THE_PAPERS_STAGE2 = {
    "gan": ("single_stage", *gan.OF_THE_HEADS),
    "ddpm": ("inject", "warm_start"),
}


def recipe(s: Any) -> tuple[Callable[..., Any], Callable[..., None]]:
    """The model that a ProReGen run's settings name, and the function that trains it."""
    if s.model == "gan" and s.variant == "plus":
        return plus.PlusGAN, plus.train_gan
    if s.model == "ddpm" and s.variant == "plus":
        return plus.PlusDM, plus.train_ddpm
    if getattr(s, "single_stage", False):
        train = ablations.train_plainly if s.plain else ablations.train_in_one_stage
        return ablations.SingleStage, train
    if getattr(s, "m_error", 0):
        return ablations.WrongM, gan.train_in_two_stages
    return FAMILIES[s.model].ProReGen, FAMILIES[s.model].train_in_two_stages


def plus_preset(model: str, name: str, dataset: str) -> Any:
    return plus.adapted(FAMILIES[model].preset(name, dataset))


def read(model: str, argv: list[str] | None) -> metrics.Command:
    family = FAMILIES[model]
    command = metrics.read_command(family.flags(), argv, family.preset, family.AFTER_STAGE1)
    if getattr(command.settings, "variant", None) == "plus":  # read again, with its own preset
        preset = partial(plus_preset, model)
        command = metrics.read_command(family.flags(), argv, preset, family.AFTER_STAGE1)
        plain = asdict(family.Settings())
        changed = {key for key, value in command.given.items() if value != plain[key]}
        of_heads = sorted(changed & set(OF_THE_PAPERS_STAGE2[model]))
        command.refuse(of_heads, "it is for the paper's stage II. Leave --variant plus out.")
    else:
        command.refuse(["lr_critic"], "it is for --variant plus.")
    if getattr(command.settings, "single_stage", False):
        if command.stage1:
            raise InputError("--single-stage has no stage I to take. Leave --stage1 out.")
        if not command.settings.plain:
            command.refuse(["lr_res", "ema_res"], "--single-stage trains at stage I's rates.")
        elif command.compile:
            raise InputError("plain batches vary in their minority rows. Leave --compile out.")
    else:
        command.refuse(["plain"], "it is for --single-stage.")
    return command


def main(model: str, argv: list[str] | None) -> None:
    command = read(model, argv)
    s = command.settings
    make, train = recipe(s)
    if command.sample:
        return metrics.write_samples(command, make(command.layout, s))
    dataset = command.load_dataset()
    torch.manual_seed(s.seed)
    net = make(dataset.layout, s)
    with metrics.Run(command, dataset, net) as run:
        train(net, dataset.train, s, run)
        run.score()
