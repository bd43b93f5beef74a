"""What ProReGen is compared with (section 5): its own backbone, conditioned on both x1 and x2.

    python baselines.py --method naive --model gan --dataset cmnist --corr 0.99     # or reweight
    python baselines.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

The networks, loss, batch size and rates are those of ProReGen's stage I, and the steps are those
of both its stages together, so a comparison differs in method alone.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ddpm
import gan
import vae
from data import InputError, Labels, Layout, Split

# Each model script has a Backbone, a Stage, Settings and a training loop under the same names.
FAMILIES = {"vae": vae, "gan": gan, "ddpm": ddpm}

# ------------------------------------------------------------------------------------------------
# Naive: learn from the training set as it is


class Naive(nn.Module):
    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__()
        self.layout, self.s, self.family = layout, s, FAMILIES[s.model]
        n_c = layout.n1 + layout.n2 + layout.n_extra
        self.mjr = self.family.Backbone(layout, s, self.condition, n_c)

    def condition(self, x: Labels) -> Tensor:
        one_hot, layout = self.family.one_hot, self.layout
        return torch.cat([one_hot(x.x1, layout.n1), one_hot(x.x2, layout.n2), x.extra], dim=1)

    def sample(self, x: Labels) -> Tensor:
        return self.mjr.sample(x)

    def batches(self, train: Split, device: torch.device) -> Callable[[], Split]:
        train = train.to(device)
        return lambda: train.draw(self.s.batch1)

    def stages(self, train: Split) -> list[Any]:
        draw = self.batches(train, next(self.parameters()).device)
        return [self.family.Stage("I", self.mjr, self.mjr, draw, self.s.steps1)]


# ------------------------------------------------------------------------------------------------
# Re-weighted: the same, but every pair comes up equally often, however few images it has


class Reweighted(Naive):
    def batches(self, train: Split, device: torch.device) -> Callable[[], Split]:
        weight = 1 / self.layout.counts(train)[train.x1, train.x2].double()
        # Each image owns a stretch of [0, 1] as long as its chance. A uniform number picks one,
        # without the pass over all the weights that multinomial makes for every batch.
        edges = (weight.cumsum(0) / weight.sum())[:-1].float().to(device)
        train, n = train.to(device), self.s.batch1
        return lambda: train[torch.bucketize(torch.rand(n, device=device), edges)]


# ------------------------------------------------------------------------------------------------
# Command line

METHODS = {"naive": Naive, "reweight": Reweighted}


def choose_family(argv: list[str] | None) -> str:
    """The family has flags of its own, so it is found before the other flags are read."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model", default="gan", choices=FAMILIES)
    parser.add_argument("--sample", type=Path)
    args, _ = parser.parse_known_args(argv)
    return gan.load_checkpoint(args.sample)["settings"]["model"] if args.sample else args.model


def main(argv: list[str] | None = None) -> None:
    family = FAMILIES[choose_family(argv)]
    about = "Train a baseline, or sample from one."
    parser = argparse.ArgumentParser(description=about, allow_abbrev=False)
    parser.add_argument("--method", choices=METHODS, help="needed for training")
    parser.add_argument("--model", choices=FAMILIES, help="default: gan")
    family.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.sample:
        family.sample(METHODS, args)
    elif args.method:
        s = family.settings_from(args)
        if args.stage1 and args.steps1 is None:  # a finished baseline, to be sampled another way
            s = replace(s, steps2=0)
        args.out = args.out or family.default_folder(s)
        one_stage = replace(s, steps1=s.steps1 + s.steps2, steps2=0)
        family.experiment(METHODS[args.method], one_stage, args)
    else:
        parser.error(f"give --method to train ({' or '.join(METHODS)}), or --sample RUN")


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes the run.")
