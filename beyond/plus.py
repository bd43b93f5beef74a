"""ProReGen+: the scripts' stage I, with a stage II of our own in place of the paper's.

    python -m beyond.plus --model gan --corr 0.999      # likewise vae and ddpm
    python -m beyond.plus --model gan --stage1 RUN      # on the backbone of gan.py

Its heads were fitted to coloured digits. They are the best there, above all from 50 images or
fewer. On Corrupted-CIFAR10 its GAN loses to gan.py. docs/method.md lists its departures.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import metrics
from beyond import plus_ddpm, plus_gan, plus_vae
from data import Split
from support import commands, flags
from support.errors import InputError
from support.settings import Options

FAMILIES: dict[str, Any] = {"vae": plus_vae, "gan": plus_gan, "ddpm": plus_ddpm}
# The settings of the scripts' own stage II.
UNUSED = {"width_res", "groups", "gate_boost", "for_photos", "few_images", "keep_labels"}


def train(model: Any, images: Split, s: Any, run: metrics.Run) -> None:
    """As the scripts' own, except that no rare pair may crowd the others out of stage II."""
    family, is_majority = baselines.FAMILIES[s.model], model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = model.layout.evened(images[~is_majority], s.per_pair).to(run.device)
    model.m.copy_(family.fit_m(images[is_majority], model.layout))  # Eq. 2
    family.train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)
    FAMILIES[s.model].train_heads(model, minority, s, run)


def preset(model: str, name: str, dataset: str) -> Any:
    return replace(FAMILIES[model].preset(name, dataset), method="plus")


def script(method: str | None, model: str | None) -> metrics.Script:
    if model not in FAMILIES:
        raise InputError(f"give --model ({', '.join(FAMILIES)}), or --sample RUN.")
    own, family = FAMILIES[model], baselines.FAMILIES[model]
    unused = UNUSED & vars(family.Settings()).keys()
    return metrics.Script(partial(preset, model), own.Model, train, unused=unused)


def main(argv: list[str] | None = None) -> Path:
    kinds = (family.Settings for family in FAMILIES.values())
    parser = flags.parser_for(__doc__, Options, *kinds, hidden=UNUSED)
    words = sys.argv[1:] if argv is None else argv
    values = vars(parser.parse_args(words))
    return script(*commands.method_and_model(values, ["plus"])).execute(values, words)


if __name__ == "__main__":
    metrics.exit_on_error(main)
