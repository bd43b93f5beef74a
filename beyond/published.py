"""ProReGen with its stage II as the paper has it, to show what our departures buy.

    python -m beyond.published --model gan --corr 0.99                  # likewise vae and ddpm
    python -m beyond.published --model gan --stage1 RUN                 # on the backbone of gan.py
    python -m beyond.published --model gan --corr 0.95 --single-stage   # Table 1

The heads are those of Tables 7 to 10, and the GAN's loss is Eq. 5 alone. Diffusion has a second
U-Net of full size, and predicts ε at a uniform t. The backbones, which the paper leaves open, and
the loops are the scripts' own.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

import data
import ddpm
import gan
import metrics
import vae
from data import Labels, Layout, Split
from metrics import II
from support import flags, runs
from support.errors import InputError
from support.settings import Options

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
            self.blocks.append(head_block(conv, c_in + n_c, c_out, table, i == 0))
        self.last = conv(widths[-1], layout.channels)

    def planes(self, gamma: Tensor, x: Labels) -> Tensor:
        x1 = [gan.one_hot(x.x1, self.layout.n1)] if self.table == 10 else []
        return torch.cat([gamma, *x1], dim=1)[:, :, None, None] * self.layout.reach(x)

    def forward(self, h: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        c = self.planes(gamma, x)
        for i, block in enumerate(self.blocks):
            out = block(torch.cat([h, c], dim=1) if i == 0 or self.table == 10 else h)
            h = out + self.skips[i](h) if self.table == 10 else out
        return self.last(h).tanh()  # σ. In the mirror, it keeps to what the frozen network knows.


def widths_of(table: int, blocks: int = 2) -> tuple[int, ...]:
    return (64, 64, 64) if table == 8 else (64, 32)[:blocks]


class Generating(Head):
    """Eq. 4 and 6: it reads the backbone before its last activation."""

    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__(layout, s.head, widths_of(s.head, getattr(s, "head_blocks", 2)))
        self.additive = s.additive
        self.last.weight.detach().mul_(0.1)  # ours: it starts quiet

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        out = super().forward((0.995 * y_mjr).atanh(), gamma, x)
        return gan.within_range(y_mjr + 2 * out) if self.additive else out  # ±2: black to white


# ------------------------------------------------------------------------------------------------
# The VAE (section 4.2)


@dataclass(frozen=True)
class VaeSettings(vae.Settings):
    head: II[Table] = 7  # the table of appendix D that the heads follow


class Vae(vae.ProReGen):
    def __init__(self, layout: Layout, s: VaeSettings) -> None:
        super().__init__(layout, s)
        E_res = Head(layout, s.head, widths_of(s.head)[::-1])
        self.res = nn.ModuleDict({"G": Generating(layout, s), "E": E_res})

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        return self.mjr.encode(self.res["E"](y, vae.residual(self.m, x), x), x)


# ------------------------------------------------------------------------------------------------
# The GAN (section 4.3)


@dataclass(frozen=True)
class GanSettings(gan.Settings):
    head: II[Table] = 7  # the table of appendix D that the heads follow
    single_stage: bool = False  # Table 1's ablation: train the backbone and the heads together


class Discriminating(Head):
    """Eq. 5: the frozen discriminator's verdict is the only one."""

    def __init__(self, layout: Layout, s: GanSettings) -> None:
        super().__init__(layout, s.head, widths_of(s.head, s.head_blocks)[::-1])
        self.last.weight.detach().mul_(0.1)  # ours: D_mjr's scores of noise would swamp it

    def forward(self, y: Tensor, gamma: Tensor, x: Labels, D_mjr: Callable) -> Tensor:  # type: ignore[override]
        return D_mjr(super().forward(y, gamma, x))


class Gan(gan.ProReGen):
    def __init__(self, layout: Layout, s: GanSettings) -> None:
        super().__init__(layout, s)
        self.res = gan.GAN(Generating(layout, s), Discriminating(layout, s))


def train_in_one_stage(model: Gan, images: Split, s: GanSettings, run: metrics.Run) -> None:
    """Batches are as lopsided as the set, and only their minority goes through the heads."""
    model.m.copy_(gan.fit_m(images[model.layout.is_majority(images)], model.layout))
    images, mjr, res, steps = images.to(run.device), model.mjr, model.res, s.steps1 + s.steps2
    opt_g, opt_d = gan.adam(mjr.G), gan.adam(mjr.D)
    for optimiser, head, lr in (opt_g, res.G, s.lr_res), (opt_d, res.D, s.lr_d_res):
        optimiser.add_param_group({"params": head.parameters(), "lr": lr})

    def step(usual: Split, rare: Split, decay: float) -> dict[str, Tensor]:
        """It is never one graph, since the number of minority rows varies."""
        x, n, gamma = usual.join(rare), len(usual), gan.residual(model.m, rare)

        def D(y: Tensor) -> Tensor:
            return mjr.D(torch.cat([y[:n], res.D(y[n:], gamma, rare, nn.Identity())]), mjr.c(x))

        y, y_mjr = data.to_float(x.images), mjr.G(mjr.z(x), mjr.c(x))
        y_hat = torch.cat([y_mjr[:n], res.G(y_mjr[n:], gamma, rare)])
        loss_d = gan.discriminator_loss(D(y), D(y_hat.detach()))
        gan.descend(opt_d, loss_d, s.lr_d * decay)
        loss_g = gan.generator_loss(D(y_hat))
        gan.descend(opt_g, loss_g, s.lr_g * decay)
        mjr.update_average(s.ema)
        res.update_average(s.ema)
        return {"loss_g": loss_g, "loss_d": loss_d}

    for i in run.steps("I", steps, opt_g, opt_d):
        is_majority = model.layout.is_majority(x := images.draw(s.batch1))
        run.log(step(x[is_majority], x[~is_majority], gan.falling(i, steps)))


# ------------------------------------------------------------------------------------------------
# Diffusion (section 4.4)


class SecondUNet(nn.Module):
    """Of the backbone's design, with a 1×1 convolution for each feature that it is given."""

    def __init__(self, layout: Layout, s: ddpm.Settings) -> None:
        super().__init__()
        self.net = ddpm.UNet(layout, s, layout.n2 + layout.n_extra)
        widths = self.net.widths[: len(self.net.down)] if s.inject else []  # none on the way up
        self.injections = nn.ModuleList(nn.Conv2d(w, w, 1) for w in widths)
        for weight in self.injections.parameters():
            nn.init.zeros_(weight)  # after ControlNet: at first they disturb nothing

    def forward(self, y_t: Tensor, t: Tensor, gamma: Tensor, features: list[Tensor]) -> Tensor:
        blocks: list[Callable] = list(self.net.blocks())
        for i, conv in enumerate(self.injections):
            blocks[i] = partial(
                lambda block, given, h, e: block(h, e) + given, blocks[i], conv(features[i])
            )
        return self.net(y_t, t, gamma, blocks)


class Diffusion(ddpm.ProReGen):
    res: Any

    def __init__(self, layout: Layout, s: ddpm.Settings) -> None:
        super().__init__(layout, s)
        self.res = SecondUNet(layout, s)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, keep: Tensor | int = 1) -> Tensor:
        """Both see y_t, since the paper does not say where its "majority version" comes from."""
        features: list[Tensor] = []

        def noting(block: nn.Module, h: Tensor, e: Tensor) -> Tensor:
            features.append(block(h, e))
            return features[-1]

        blocks = [partial(noting, block) for block in self.mjr.net.blocks()]
        usual, gamma = self.mjr.net(y_t, t, self.mjr.c(x) * keep, blocks), ddpm.residual(self.m, x)
        rare = self.res(y_t, t, torch.cat([gamma, x.extra], dim=1) * keep, features)
        return torch.where(gamma.any(dim=1)[:, None, None, None], rare, usual)


# ------------------------------------------------------------------------------------------------
# Command line

MODELS = {"vae": (vae, Vae), "gan": (gan, Gan), "ddpm": (ddpm, Diffusion)}


def preset(model: str, name: str, dataset: str) -> Any:
    """The script's own, with the rates and the steps that these larger networks take."""
    s = replace(MODELS[model][0].preset(name, dataset), method="published", per_pair=0)
    if model == "ddpm":
        return replace(
            s,
            predict="epsilon",
            favour_middle=False,
            weight_decay=0.0,
            guidance=1.0,
            lr_res=s.lr,
            batch2=32,
            steps2=2 * s.steps2,
        )
    is_photos = dataset in ("ccifar", "celeba")
    head: Any = 10 if is_photos else {"vae": 8, "gan": 9}[model] if dataset == "mnistcorr" else 7
    s = replace(s, additive=not is_photos, batch2=32 if name == "paper" else 8, steps2=2 * s.steps2)
    if model == "vae":
        return VaeSettings(**asdict(s), head=head)
    return GanSettings(
        **asdict(replace(s, relativistic=False, r1=0.0, lr_res=6e-4, lr_d_res=6e-4)), head=head
    )


def train(model: Any, images: Split, s: Any, run: metrics.Run) -> None:
    is_single = getattr(s, "single_stage", False)
    (train_in_one_stage if is_single else MODELS[s.model][0].train)(model, images, s, run)


def script(method: str | None, model: str | None) -> metrics.Script:
    if model not in MODELS:
        raise InputError(f"give --model ({', '.join(MODELS)}), or --sample RUN.")
    family, make = MODELS[model]
    return metrics.Script(partial(preset, model), make, train, uses=(family,))


def main(argv: list[str] | None = None) -> None:
    parser = flags.parser_for(__doc__, Options, VaeSettings, GanSettings, ddpm.Settings)
    words = sys.argv[1:] if argv is None else argv
    values = vars(parser.parse_args(words))
    script(*runs.method_and_model(values, ["published"])).execute(values, words)


if __name__ == "__main__":
    metrics.exit_on_error(main)
