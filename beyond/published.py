"""Stage II with the layers of Tables 7 to 10 to the letter, and the paper's ablations.

    python -m beyond.published --model gan --corr 0.99                  # likewise vae and ddpm
    python -m beyond.published --model gan --stage1 RUN                 # on the backbone of gan.py
    python -m beyond.published --model gan --corr 0.95 --single-stage   # Table 1

The paper's claims are judged on this. Its loops are the scripts' own. Its heads have no gates, its
VAE has Eq. 3's squared error, and a small minority is trained as any other.

Stage I and the sampler are the scripts' own, as they are for every rival. So samples are drawn
with `spread` or `guidance`, and the second U-Net, which has the first one's design, predicts y.
Stage II itself keeps these departures, and no others:

- G_res minimises -log D(ŷ). Eq. 5's log(1 - D(ŷ)) saturates, and whole digits then stay wrong.
- G_res is given the atanh of the backbone's image, since two colours have no one last activation.
- An additive head's sum goes through `vae.within_range`, which keeps it an image.
- x1 is hidden from the frozen U-Net in a tenth of the steps, since guidance needs that.

"Ours" marks what the paper leaves open. That was tuned on seeds from 100.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import ddpm
import gan
import metrics
import vae
from beyond import plus, plus_ddpm, plus_gan, plus_vae
from data import Labels, Layout, Split
from metrics import II, Share, Weight
from support import commands, flags
from support.errors import InputError
from support.settings import Options

import torch
from torch import Tensor, nn
from torch.optim import Adam

Table = Literal[7, 8, 9, 10]

# ------------------------------------------------------------------------------------------------
# Tables 7 to 10


def head_block(conv: Callable, c_in: int, c_out: int, table: int, is_first: bool) -> nn.Sequential:
    block = nn.Sequential(conv(c_in, c_out))
    if table != 8:
        block.extend([nn.GroupNorm(8, c_out), nn.ReLU()])
    if table == 8 and not is_first:
        block.extend([nn.ReLU(), conv(c_out, c_out)])
    if table >= 9:
        block.extend([conv(c_out, c_out), nn.GroupNorm(8, c_out)])
    return block


class Head(nn.Module):
    """An image and γ in, an image of the same size out. The mirror has its widths reversed."""

    def __init__(
        self, layout: Layout, table: int, widths: tuple[int, ...], padding: Any = "zeros"
    ) -> None:
        super().__init__()
        self.layout, self.table = layout, table
        self.blocks, self.skips = nn.ModuleList(), nn.ModuleList()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1, padding_mode=padding)
        for i, (c_in, c_out) in enumerate(pairwise([layout.channels, *widths])):
            n_c = layout.n2 if i == 0 else 0  # a chain, whose first block is given γ
            if table == 10:  # residual blocks, each of which is given γ and x1
                n_c = layout.n2 + layout.n1
                self.skips.append(nn.Conv2d(c_in, c_out, 1))
            block = head_block(conv, c_in + n_c, c_out, table, i == 0)
            # Ours: γ's weights start at zero. Random ones drown the image in the group norm.
            block.get_parameter("0.weight").detach()[:, c_in:] = 0
            self.blocks.append(block)
        self.last = conv(widths[-1], layout.channels)
        # Ours: it starts small, since the frozen networks' gradients are erratic on noise.
        self.last.weight.detach().mul_(0.1)

    def planes(self, gamma: Tensor, x: Labels) -> Tensor:
        x1 = [gan.one_hot(x.x1, self.layout.n1)] if self.table == 10 else []
        return torch.cat([gamma, *x1], dim=1)[:, :, None, None] * self.layout.reach(x)

    def forward(self, h: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        c = self.planes(gamma, x)
        for i, block in enumerate(self.blocks):
            out = block(torch.cat([h, c], dim=1) if i == 0 or self.table == 10 else h)
            h = out + self.skips[i](h) if self.table == 10 else out
        return self.last(h)


def widths_of(table: int, blocks: int = 2) -> tuple[int, ...]:
    return (64, 64, 64) if table == 8 else (64, 32)[:blocks]


def skip_draws(plus: Any, model: Any) -> None:
    """A seed draws the weights of ProReGen+'s heads first, and then these. The rows rest on it."""
    plus.Model.heads(model, model.layout, model.s)


class Generating(Head):
    """Eq. 4 and 6: it reads the backbone before its last activation."""

    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__(layout, s.head, widths_of(s.head, getattr(s, "head_blocks", 2)))
        self.additive = s.additive

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        out = super().forward((0.995 * y_mjr).atanh(), gamma, x)
        return vae.within_range(y_mjr + out) if self.additive else out.tanh()  # the backbone's σ


# ------------------------------------------------------------------------------------------------
# The VAE (section 4.2)


@dataclass(frozen=True)
class VaeSettings(vae.Settings):
    head: II[Table] = 7  # the table of appendix D that the heads follow
    beta_res: II[Weight] = 0.5  # Eq. 3's β, against a squared error. `beta` is stage I's
    additive: II[bool] = True  # appendix F's ablation: G_res adds to the backbone's image


class Vae(vae.ProReGen):
    def heads(self, layout: Layout, s: Any) -> nn.ModuleDict:
        skip_draws(plus_vae, self)
        E_res = Head(layout, s.head, widths_of(s.head)[::-1])
        return nn.ModuleDict({"G": Generating(layout, s), "E": E_res})


def train_vae_heads(model: Vae, minority: Split, s: VaeSettings, run: metrics.Run) -> None:
    def terms(x: Split) -> tuple[Tensor, Tensor]:
        difference, kl = vae.reconstruct(model, x)
        return difference.square().sum(1).mean(), kl

    vae.train_heads(model, terms, minority.draw, replace(s, beta=s.beta_res), run)


# ------------------------------------------------------------------------------------------------
# The GAN (section 4.3)


@dataclass(frozen=True)
class GanSettings(gan.Settings):
    head: II[Table] = 7  # the table of appendix D that the heads follow
    single_stage: bool = False  # Table 1's ablation: train the backbone and the heads together
    m_error: II[Share] = 0.0  # Table 12's ablation: this share of γ is wrong in training
    head_blocks: II[Literal[1, 2]] = 2  # Table 14's ablation
    additive: II[bool] = True  # appendix F's ablation: G_res adds to the backbone's image


class Gan(gan.ProReGen):
    s: GanSettings

    def heads(self, layout: Layout, s: Any) -> gan.GAN:
        skip_draws(plus_gan, self)
        G_res = Generating(layout, s)
        return gan.GAN(G_res, Head(layout, s.head, widths_of(s.head, s.head_blocks)[::-1]))

    def gamma(self, x: Labels) -> Tensor:
        """In training. Samples have the true one."""
        return super().gamma(plus_gan.misread(x, self.s.m_error, self.layout.n1))


class Together:
    """A head's optimiser and the backbone's, as one that `gan.descend` can step.

    That sets the head's rate, whose group comes first.
    """

    def __init__(self, *optimisers: Adam) -> None:
        self.optimisers = optimisers
        self.param_groups = [optimiser.param_groups[0] for optimiser in optimisers]

    def zero_grad(self) -> None:
        for optimiser in self.optimisers:
            optimiser.zero_grad()

    def step(self) -> None:
        for optimiser in self.optimisers:
            optimiser.step()


def train_in_one_stage(
    model: Gan, majority: Split, minority: Split, s: GanSettings, run: metrics.Run
) -> None:
    """Table 1: the steps of both stages, evenly mixed, with nothing frozen.

    The batches, losses and rates are the same, so only the order and the freezing differ.
    """
    mjr, steps = model.mjr, s.steps1 + s.steps2
    opt_g, opt_d = gan.adam(mjr.G), gan.adam(mjr.D)
    res_g, res_d = gan.adam(model.res.G, momentum=0.5), gan.adam(model.res.D, momentum=0.5)
    for i in run.steps("I", steps, opt_g, res_g, opt_d, res_d):
        decay, done = gan.falling(i, steps), i * s.steps2 // steps  # of the heads' steps
        if (i + 1) * s.steps2 // steps == done:
            run.log(gan.backbone_step(mjr, opt_g, opt_d, majority.draw(s.batch1), decay))
            continue
        opt_g.param_groups[0]["lr"], opt_d.param_groups[0]["lr"] = s.lr_g * decay, s.lr_d * decay
        both: Any = Together(res_g, opt_g), Together(res_d, opt_d)
        x, ema = minority.draw(s.batch2), done / (done + 3)
        run.log(gan.heads_step(model, mjr.G, both[0], both[1], x, decay, ema))


# ------------------------------------------------------------------------------------------------
# Diffusion (section 4.4). ddpm.py has the paper's second U-Net already.


@dataclass(frozen=True)
class DdpmSettings(ddpm.Settings):
    inject: II[bool] = True  # the paper's ablation: stage II is given the frozen U-Net's features


class Diffusion(ddpm.ProReGen):
    def heads(self, layout: Layout, s: Any) -> ddpm.SecondUNet:
        skip_draws(plus_ddpm, self)
        second = super().heads(layout, s)
        if not s.inject:
            second.injections = nn.ModuleList()
        return second


# ------------------------------------------------------------------------------------------------
# Command line

MODELS = {"vae": (vae, Vae), "gan": (gan, Gan), "ddpm": (ddpm, Diffusion)}
SETTINGS = VaeSettings, GanSettings, DdpmSettings
HEADS: dict[str, Callable] = {
    "vae": train_vae_heads,
    "gan": gan.train_heads,
    "ddpm": ddpm.train_heads,
}


def preset(model: str, name: str, dataset: str) -> Any:
    """The script's own, with the rates that these larger networks take."""
    s = replace(MODELS[model][0].preset(name, dataset), method="published")
    if model == "ddpm":
        return DdpmSettings(**asdict(replace(s, few_images=0, keep_labels=False)))
    is_photos = dataset in ("ccifar", "celeba")
    head: Any = 10 if is_photos else {"vae": 8, "gan": 9}[model] if dataset == "mnistcorr" else 7
    if model == "vae":
        return VaeSettings(**asdict(s), head=head, additive=not is_photos)
    steps2, batch2 = (4500, 16) if name == "paper" else (1500, s.batch1)
    s = replace(s, lr_res=6e-4, lr_d_res=6e-4, few_images=0, steps2=steps2, batch2=batch2)
    return GanSettings(**asdict(s), head=head, additive=not is_photos)


def train(model: Any, images: Split, s: Any, run: metrics.Run) -> None:
    """As the scripts' own `train`, unless it has a single stage."""
    is_majority = model.layout.is_majority(images)
    majority, minority = images[is_majority].to(run.device), images[~is_majority].to(run.device)
    model.m.copy_(gan.fit_m(images[is_majority], model.layout))  # Eq. 2
    if getattr(s, "single_stage", False):
        return train_in_one_stage(model, majority, minority, s, run)
    MODELS[s.model][0].train_backbone(model.mjr, majority.draw, s.steps1, s, run)
    model.mjr.eval().requires_grad_(False)
    HEADS[s.model](model, minority, s, run)


def script(method: str | None, model: str | None) -> metrics.Script:
    if model not in MODELS:
        raise InputError(f"give --model ({', '.join(MODELS)}), or --sample RUN.")
    family, make = MODELS[model]
    unused = plus.UNUSED & asdict(family.Settings()).keys()
    return metrics.Script(partial(preset, model), make, train, unused=unused)


def main(argv: list[str] | None = None) -> None:
    parser = flags.parser_for(__doc__, Options, *SETTINGS, hidden=plus.UNUSED)
    words = sys.argv[1:] if argv is None else argv
    values = vars(parser.parse_args(words))
    script(*commands.method_and_model(values, ["published"])).execute(values, words)


if __name__ == "__main__":
    metrics.exit_on_error(main)
