"""A picture of what the method does, from a finished run of ProReGen.

python -m tools.explain assets/pretrained/vae --out method.png
"""

import argparse
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import data
import gan
import metrics
from data import Labels, Layout, Split
from support import runs, show
from support.errors import InputError
from support.settings import choice_of
from tools import api, compare
from tools.rows import TWO_STAGES

import torch
from PIL import Image
from torch import Tensor

PAIRS = 5  # rows of each panel
SHARES = (0, 0.25, 0.5, 0.75, 1)  # of γ
CPU = torch.device("cpu")


def rare_pairs(layout: Layout) -> Labels:
    """A few, spread evenly over them all, and repeated if there are fewer."""
    every = layout.every_pair(1)
    rare = layout.pair(every[~layout.is_majority(every)])
    # The offset keeps the rows from all asking for the same x2.
    turn = torch.arange(PAIRS)
    return layout.asking_for(rare[(turn * len(rare) // PAIRS + 2 * turn + 5) % len(rare)])


def panel(title: str, columns: dict[str, Tensor], x: Labels, layout: Layout) -> Image.Image:
    """Each column holds an image in [-1, 1] for each row of x."""
    first, second = layout.words(0), layout.words(1)
    rows = [f"{first[x1]}, {second[x2]}" for x1, x2 in zip(x.x1, x.x2, strict=True)]
    cells = data.to_uint8(torch.stack(list(columns.values()), dim=1))
    return show.labelled(cells, rows, list(columns), title, least=5 * 84)


def with_a_head(model: Any, x: Labels) -> list[Image.Image]:
    """The VAE and the GAN, whose stage II changes the backbone's image."""
    head = model.res.G_ema if isinstance(model.res, gan.GAN) else model.res["G"]
    y_mjr, gamma = model.mjr.sample(x), gan.residual(model.m, x)
    sweep = {f"{share:.0%}": head(y_mjr, share * gamma, x).clamp(-1, 1) for share in SHARES}
    y = sweep["100%"]
    parts = {"backbone": y_mjr, "+ residual": (y - y_mjr) / 2, "= result": y}  # ±2 is its range
    return [
        panel("The head adds a residual (grey is 0)", parts, x, model.layout),
        panel("The head, given one z and a growing share of gamma", sweep, x, model.layout),
    ]


def with_one_noise(model: Any, x: Labels, seed: int) -> Image.Image:
    """Diffusion, whose stage II acts at every step of the sampler, and any method of one's own."""
    usual = replace(x, x2=torch.tensor(model.layout.pairing)[x.x1])
    y_mjr, y = (
        data.to_float(metrics.generate(model.sample, asked, seed, CPU).images)
        for asked in (usual, x)
    )
    columns = {"gamma = 0": y_mjr, "difference": (y - y_mjr) / 2, "with gamma": y}
    return panel("The same noise, without and with gamma", columns, x, model.layout)


def real_images(run: api.Run, x: Labels) -> Split:
    """One of each pair in x that has one. The bundled digits spare a download."""
    choice = choice_of(vars(run.settings))
    if choice.dataset in ("cmnist", "mnistcorr"):
        found = data.load(replace(choice, preset="demo", corr="balanced", unseen=None)).held_out
    else:
        found = run.dataset.held_out.join(run.dataset.train)
    wanted, pair = run.layout.pair(x), run.layout.pair(found)
    turns = zip(wanted, data.rank_within(wanted), strict=True)
    return found[torch.cat([(pair == wish).nonzero()[turn : turn + 1, 0] for wish, turn in turns])]


def majority_version(model: Any, real: Split) -> Image.Image:
    """What E_res or D_res hands to the frozen network."""
    y, handed = data.to_float(real.images), []
    is_gan = isinstance(model.res, gan.GAN)
    frozen = model.mjr.D if is_gan else model.mjr.E
    noting = frozen.register_forward_pre_hook(lambda net, inputs: handed.append(inputs[0]))
    with noting, suppress(InputError):  # an export lacks that network, but its input is noted
        if is_gan:
            D_mjr = partial(frozen, c=model.mjr.c(real))
            D_res = partial(model.res.D, y, gan.residual(model.m, real), real)
            D_res(D_mjr) if model.s.method == "plus" else D_mjr(D_res())
        else:
            model.encode(y, real)
    name = "D_res" if is_gan else "E_res"
    columns = {"real": y, f"after {name}": handed[0]}
    return panel('The "majority version" of a real image', columns, real, model.layout)


@torch.no_grad()
def explain(run: api.Run, seed: int) -> Image.Image:
    state, s = runs.load_checkpoint(run.folder), run.settings
    if not hasattr(run.model, "res") or run.is_editor:
        raise InputError(f"{run.folder} is a {s.method} {s.model} run, which has no two stages.")
    stored = state.get("as_stored", state)["settings"]
    if stored.get("variant") == "plus" and s.model == "gan":
        raise InputError(f"{run.folder} is of the variant plus, whose head changes z's labels too.")
    torch.manual_seed(seed)
    x = rare_pairs(run.layout)
    if s.model == "ddpm" or s.method not in TWO_STAGES:
        return with_one_noise(run.model, x, seed)
    panels = with_a_head(run.model, x)
    has_mirror = any(name.startswith(("res.E.", "res.D.")) for name in state["weights"])
    if has_mirror and "as_stored" not in state and len(real := real_images(run, x)):
        panels.append(majority_version(run.model, real))
    else:
        print("The majority version is not drawn: it needs E_res or D_res, and a real image.")
    picture = Image.new("RGB", (sum(p.width for p in panels), panels[0].height), "white")
    for i, part in enumerate(panels):
        picture.paste(part, (sum(p.width for p in panels[:i]), 0))
    return picture


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw what the two stages of a run do.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run")
    parser.add_argument("--out", default="method.png", type=Path, help="default: method.png")
    parser.add_argument("--seed", default=0, type=int, help="default: 0")
    parser.add_argument("--data-dir", type=Path, help="downloads and caches")
    parser.add_argument("--script", type=Path, help="your own script, if that made the run")
    args = parser.parse_args(argv)
    compare.require_free(args.out)
    run = api.load(args.run, "cpu", args.data_dir, args.script)
    compare.save(explain(run, args.seed), args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    metrics.exit_on_error(main)
