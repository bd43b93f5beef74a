"""ProReGen with its stage II as the paper has it, to show what our departures buy.

    python -m beyond.published --model gan --corr 0.99                  # likewise vae and ddpm
    python -m beyond.published --model gan --stage1 RUN                 # on the backbone of gan.py
    python -m beyond.published --model gan --corr 0.95 --single-stage   # Table 1

The heads are those of Tables 7 to 10, the losses are Eq. 3 and Eq. 5 alone, and diffusion has a
second U-Net of full size. All of the minority is used, and z comes from the whole prior.

Stage I and the sampler are the scripts' own, as they are for every rival. So samples are drawn
with `spread` or `guidance`, and the second U-Net, which has the first one's design, predicts y.
Stage II itself keeps these departures, and no others:

- G_res minimises -log D(ŷ). Eq. 5's log(1 - D(ŷ)) saturates, and whole digits then stay wrong.
- G_res is given the atanh of the backbone's image, since two colours have no one last activation.
- An additive head's sum goes through `gan.within_range`, which keeps it an image.
- x1 is hidden from the frozen U-Net in a tenth of the steps, since guidance needs that.

"Ours" marks what the paper leaves open. That was tuned on seeds from 100.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import data
import ddpm
import gan
import metrics
import vae
from data import Labels, Layout, Split
from metrics import II, Weight
from support import flags, runs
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


class Generating(Head):
    """Eq. 4 and 6: it reads the backbone before its last activation."""

    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__(layout, s.head, widths_of(s.head, getattr(s, "head_blocks", 2)))
        self.additive = s.additive

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        out = super().forward((0.995 * y_mjr).atanh(), gamma, x)
        return gan.within_range(y_mjr + out) if self.additive else out.tanh()  # the backbone's σ


# ------------------------------------------------------------------------------------------------
# The VAE (section 4.2)


@dataclass(frozen=True)
class VaeSettings(vae.Settings):
    head: II[Table] = 7  # the table of appendix D that the heads follow
    beta_res: II[Weight] = 0.5  # Eq. 3's β, against a squared error. `beta` is stage I's


class Vae(vae.ProReGen):
    def __init__(self, layout: Layout, s: VaeSettings) -> None:
        super().__init__(layout, s)
        E_res = Head(layout, s.head, widths_of(s.head)[::-1])
        self.res = nn.ModuleDict({"G": Generating(layout, s), "E": E_res})

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        return self.mjr.encode(self.res["E"](y, vae.residual(self.m, x), x), x)


def train_vae_heads(model: Vae, minority: Split, s: VaeSettings, run: metrics.Run) -> None:
    optimiser = vae.adam(model.res)

    @run.compiled
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        y = data.to_float(x.images)
        mu, log_var = model.encode(y, x).chunk(2, dim=1)
        z = mu + (log_var / 2).exp() * torch.randn_like(mu)
        error = (y - model.decode(z, x)).square().sum((1, 2, 3)).mean()
        kl = vae.kl_divergence(mu, log_var).mean()
        vae.descend(optimiser, error + s.beta_res * kl, lr)  # Eq. 3
        return {"error": error, "kl": kl}

    for i in run.steps("II", s.steps2, optimiser):
        run.log(step(minority.draw(s.batch2), s.lr_res * vae.schedule(i, s.steps2)))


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

    def forward(self, y: Tensor, gamma: Tensor, x: Labels, D_mjr: Callable) -> Tensor:  # type: ignore[override]
        return D_mjr(super().forward(y, gamma, x))


class Gan(gan.ProReGen):
    def __init__(self, layout: Layout, s: GanSettings) -> None:
        super().__init__(layout, s)
        self.res = gan.GAN(Generating(layout, s), Discriminating(layout, s))


Player = list[tuple[Adam, float]]  # the optimisers that learn from one loss, each with its rate


def heads_as_players(model: Gan, s: GanSettings) -> tuple[Player, Player]:
    """G_res and D_res. Ours: DCGAN's momentum steadies them."""
    nets = model.res.G, model.res.D
    opt_g, opt_d = (Adam(net.parameters(), betas=(0.5, 0.99), fused=True) for net in nets)
    return [(opt_g, s.lr_res)], [(opt_d, s.lr_d_res)]


def descend(player: Player, loss: Tensor, decay: float) -> None:
    weights = []
    for optimiser, lr in player:
        optimiser.param_groups[0]["lr"] = lr * decay
        optimiser.zero_grad()
        weights += optimiser.param_groups[0]["params"]
    loss.backward(inputs=weights)
    for optimiser, _ in player:
        optimiser.step()


def minority_step(
    model: Gan, G_mjr: nn.Module, G: Player, D: Player, x: Split, decay: float, ema: float
) -> gan.Losses:
    """Eq. 5 and 6. G and D say which weights learn."""
    mjr, res, s = model.mjr, model.res, model.s
    gamma = gan.residual(model.m, gan.misread(x, s.m_error, model.layout.n1))

    def logit(y: Tensor) -> Tensor:
        return res.D(y, gamma, x, lambda y_mjr: mjr.D(y_mjr, mjr.c(x)))

    y, y_hat = data.to_float(x.images), res.G(G_mjr(mjr.z(x), mjr.c(x)), gamma, x)
    loss_d = gan.discriminator_loss(logit(y), logit(y_hat.detach()))
    descend(D, loss_d, decay)
    loss_g = gan.generator_loss(logit(y_hat))
    descend(G, loss_g, decay)
    res.update_average(ema)
    return {"loss_g": loss_g, "loss_d": loss_d}


def long_average(i: int) -> float:
    """Ours: G_res oscillates, so it is averaged over the whole stage, with weights of about i²."""
    return i / (i + 3)


def train_gan_heads(model: Gan, minority: Split, s: GanSettings, run: metrics.Run) -> None:
    G, D = heads_as_players(model, s)
    step = run.compiled(partial(minority_step, model, model.mjr.G_ema, G, D))
    for i in run.steps("II", s.steps2, *(optimiser for optimiser, _ in G + D)):
        run.log(step(minority.draw(s.batch2), gan.falling(i, s.steps2), long_average(i)))


def train_in_one_stage(
    model: Gan, majority: Split, minority: Split, s: GanSettings, run: metrics.Run
) -> None:
    """Table 1: the steps of both stages, evenly mixed, with nothing frozen.

    The batches, losses and rates are the same, so only the order and the freezing differ.
    """
    mjr, steps = model.mjr, s.steps1 + s.steps2
    opt_g, opt_d = gan.adam(mjr.G), gan.adam(mjr.D)
    G_res, D_res = heads_as_players(model, s)
    G, D = [(opt_g, s.lr_g), *G_res], [(opt_d, s.lr_d), *D_res]
    for i in run.steps("I", steps, *(optimiser for optimiser, _ in G + D)):
        decay, done = gan.falling(i, steps), i * s.steps2 // steps  # of the heads' steps
        if (i + 1) * s.steps2 // steps > done:
            x = minority.draw(s.batch2)
            run.log(minority_step(model, mjr.G, G, D, x, decay, long_average(done)))
        else:
            run.log(gan.backbone_step(mjr, opt_g, opt_d, majority.draw(s.batch1), decay))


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

    def condition(self, x: Labels, label_mask: Tensor | int) -> Tensor:
        """Eq. 8's c in stage II: γ, and a zigzag's end points. Guidance does not hide them."""
        return torch.cat([ddpm.residual(self.m, x), x.extra], dim=1)

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, label_mask: Tensor | int = 1) -> Tensor:
        """Both see y_t, since the paper does not say where its "majority version" comes from."""
        features: list[Tensor] = []

        def noting(block: nn.Module, h: Tensor, e: Tensor) -> Tensor:
            features.append(block(h, e))
            return features[-1]

        blocks = [partial(noting, block) for block in self.mjr.net.blocks()]
        usual = self.mjr.net(y_t, t, self.mjr.c(x) * label_mask, blocks)
        rare = self.res(y_t, t, self.condition(x, label_mask), features)
        is_minority = ddpm.residual(self.m, x).any(dim=1)[:, None, None, None]
        return ddpm.clean_image(torch.where(is_minority, rare, usual), y_t, t, self.s)


def train_second_unet(
    model: Diffusion, minority: Split, s: ddpm.Settings, run: metrics.Run
) -> None:
    """Eq. 8 with c = γ, at stage I's noise levels."""
    optimiser = ddpm.adam([{"params": model.res.parameters()}], s.weight_decay)

    @run.compiled
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        loss = ddpm.denoising_loss(model.predict, x, s)
        ddpm.descend(optimiser, loss, lr)
        return {"loss": loss}

    for i in run.steps("II", s.steps2, optimiser):
        if i == 0:  # ours, after ControlNet: it starts as a copy of the first, which it then adapts
            first = model.mjr.net.state_dict()
            del first["from_c.weight"]  # that reads x1
            model.res.net.load_state_dict(first, strict=False)
        run.log(step(minority.draw(s.batch2), s.lr_res * ddpm.schedule(i, s.steps2)))


# ------------------------------------------------------------------------------------------------
# Command line

MODELS = {"vae": (vae, Vae), "gan": (gan, Gan), "ddpm": (ddpm, Diffusion)}
SETTINGS = VaeSettings, GanSettings
HEADS: dict[str, Callable] = {
    "vae": train_vae_heads,
    "gan": train_gan_heads,
    "ddpm": train_second_unet,
}
OURS_ALONE = {"per_pair", "relativistic", "r1", "frozen_discriminator"}  # of the scripts' settings


def preset(model: str, name: str, dataset: str) -> Any:
    """The script's own, with the rates and the steps that these larger networks take."""
    s = replace(MODELS[model][0].preset(name, dataset), method="published")
    if model == "ddpm":
        return replace(s, weight_decay=0.0, lr_res=s.lr / 2, batch2=32, steps2=s.steps2 * 3 // 4)
    is_photos = dataset in ("ccifar", "celeba")
    head: Any = 10 if is_photos else {"vae": 8, "gan": 9}[model] if dataset == "mnistcorr" else 7
    s = replace(s, additive=not is_photos)
    if model == "vae":
        return VaeSettings(**asdict(s), head=head)
    s = replace(s, lr_res=6e-4, lr_d_res=6e-4, steps2=s.steps2 * 3 // 2)
    return GanSettings(**asdict(replace(s, batch2=s.batch1)), head=head)  # the paper's batch of 32


def train(model: Any, images: Split, s: Any, run: metrics.Run) -> None:
    """As the scripts' own `train`, but on all of the minority."""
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
    unused = OURS_ALONE & asdict(family.Settings()).keys()
    return metrics.Script(partial(preset, model), make, train, (family, gan), unused)


def main(argv: list[str] | None = None) -> None:
    parser = flags.parser_for(__doc__, Options, *SETTINGS, ddpm.Settings)
    words = sys.argv[1:] if argv is None else argv
    values = vars(parser.parse_args(words))
    script(*runs.method_and_model(values, ["published"])).execute(values, words)


if __name__ == "__main__":
    metrics.exit_on_error(main)
