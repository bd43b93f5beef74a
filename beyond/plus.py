"""--variant plus: our own stage II, for two or three images of a pair. It is not in the paper.

    python gan.py --corr 0.995 --variant plus       # likewise ddpm.py

It keeps γ and the frozen backbone, which draws every shape. docs/method.md gives the reasons.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

import data
import ddpm
import gan
import metrics
from data import Labels, Layout, Split

R1, SHIFT_COST = 3.0, 0.005  # weights in the GAN's losses


def adapted(s: Any) -> Any:
    """A family's preset, with the rate and the batch that this stage II takes."""
    if s.model == "gan":  # and none of the choices that concern the paper's heads
        s = replace(s, additive=False, mismatch=False, keep=0.0, padding="zeros", head=7)
    lr_res = {"gan": 5e-3, "ddpm": 1e-2}[s.model]
    return replace(s, variant="plus", lr_res=lr_res, batch2=16)


def draw(minority: Split, n: int) -> Split:
    """A batch of 16 is half of one of 32, so that a seed gives the images that it always has."""
    return minority.draw(32 if n == 16 else n)[:n]


class ScaledHead(nn.Module):
    """It changes each pixel by an amount that γ scales, so all pairs share what each x2 teaches."""

    def __init__(self, layout: Layout, width: int = 16) -> None:
        super().__init__()
        self.read = nn.Conv2d(layout.channels, width, 1, bias=False)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        self.write.weight.detach().mul_(0.1)
        self.scale = nn.Parameter(torch.randn(layout.n2, width) / 2)
        self.gain = nn.Parameter(torch.zeros(2 * layout.n2, 1))  # a dark image needs a larger step

    def forward(self, y: Tensor, gamma: Tensor) -> Tensor:
        ends = torch.cat([gamma, -gamma], dim=1).relu()  # the x2 asked for, and the usual one
        gain = (ends @ self.gain).exp()  # (B, 1): one for each channel would not carry to new pairs
        scale = gain * (gamma @ self.scale)  # (B, width), and 0 where γ is
        return y + self.write(self.read(y + 1) * scale[:, :, None, None])


# ------------------------------------------------------------------------------------------------
# The GAN


class ShiftingHead(ScaledHead):
    """γ also moves the frozen generator's condition, for an x2 that no head could paint on."""

    def __init__(self, layout: Layout, width: int = 16) -> None:
        super().__init__(layout, width)
        self.shift = nn.Parameter(torch.zeros(layout.n2, layout.n1))


class Critic(nn.Module):
    """Two opinions. One sees shapes, but soon knows a few hundred images by heart. The other sees
    one pixel at a time, so it cannot."""

    def __init__(self, layout: Layout, s: gan.Settings, width: int = 32) -> None:
        super().__init__()
        n_c = layout.n1 + layout.n2
        self.shapes = gan.Discriminator(layout, replace(s, width_d=8), n_c)
        self.pixels = nn.Sequential(nn.Conv2d(layout.channels, width, 1), nn.LeakyReLU(0.2))
        self.pixels.extend([nn.Conv2d(width, width, 1), nn.LeakyReLU(0.2)])
        self.score = nn.Linear(width, 1 + n_c)

    def forward(self, y: Tensor, c: Tensor) -> Tensor:
        some = y[:, :, ::2, ::2] + 1  # not by a stride: with a 1×1 kernel, that crashes some CPUs
        scores = self.score(10 * self.pixels(some).mean((2, 3)))  # a mean varies little
        by_pixels = scores[:, 0] + (scores[:, 1:] * c).sum(1)
        return torch.stack([self.shapes(y, c), by_pixels], dim=1)  # (B, 2) logits of "real"


class PlusGAN(gan.ProReGen):
    def __init__(self, layout: Layout, s: gan.Settings) -> None:
        super().__init__(layout, s)
        self.res = gan.GAN(
            ShiftingHead(layout), Critic(layout, s), s.lr_res, s.lr_critic, beta1=0.0
        )

    def through(self, head: Any, x: Labels) -> Tensor:
        gamma = self.gamma(x)
        c = self.mjr.c(x) + gamma @ head.shift
        return head(self.mjr.G_ema(self.mjr.z(x, self.s.spread), c), gamma)

    def generate(self, x: Labels) -> Tensor:
        return self.through(self.res.G, x)

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        x1, x2 = gan.one_hot(x.x1, self.layout.n1), gan.one_hot(x.x2, self.layout.n2)
        return self.res.D(y, torch.cat([x1, x2], dim=1))

    def sample(self, x: Labels) -> Tensor:
        return self.through(self.res.G_ema, x).clamp(-1, 1)


def gan_step(
    model: PlusGAN, batch: Split, opt_g: Adam, opt_d: Adam, decay: float, with_r1: bool
) -> dict[str, Tensor]:
    D, nets = model.discriminate, model.res
    y, y_hat = data.to_float(batch.images), model.generate(batch)
    real = D(y.requires_grad_(with_r1), batch)
    loss_d = gan.discriminator_loss(real, D(y_hat.detach(), batch))
    if with_r1:  # Mescheder et al. (2018): it keeps the critic smooth. One step pays for four.
        (slope,) = torch.autograd.grad(real.sum(), y, create_graph=True)
        loss_d = loss_d + 4 * R1 / 2 * slope.square().sum() / len(y)
    gan.descend(opt_d, loss_d, nets.lr_d * decay)
    # A shift that is not needed only blurs x1. An L1 cost holds that one at zero.
    cost = SHIFT_COST * nets.G.get_parameter("shift").abs().sum()
    loss_g = gan.generator_loss(D(y_hat, batch)) + cost
    gan.descend(opt_g, loss_g, nets.lr_g * decay)
    return {"loss_g": loss_g, "loss_d": loss_d}


def train_gan(model: PlusGAN, images: Split, s: gan.Settings, run: metrics.Notebook) -> None:
    gan.train_in_two_stages(model, images, replace(s, steps2=0), run)  # stage I is the paper's
    minority, learn = (
        images[~model.layout.is_majority(images)].to(run.device),
        run.compiled(gan_step),
    )
    opt_g, opt_d = model.res.optimisers()
    for i in run.steps("II", s.steps2, opt_g, opt_d):
        batch, decay = draw(minority, s.batch2), gan.falling(i, s.steps2)
        run.log(learn(model, batch, opt_g, opt_d, decay, i % 4 == 0))
        model.res.update_average(i, s.ema)


# ------------------------------------------------------------------------------------------------
# Diffusion


class Heads(nn.Module):
    """E makes a minority image's "majority version", and G turns that back."""

    def __init__(self, layout: Layout, lr: float = 1e-2) -> None:
        super().__init__()
        self.G, self.E, self.lr = ScaledHead(layout), ScaledHead(layout), lr


class PlusDM(ddpm.ProReGen):
    """No second U-Net, which would learn a few images by heart: stage I draws every shape."""

    res: Any

    def __init__(self, layout: Layout, s: ddpm.Settings) -> None:
        super().__init__(layout, s)
        self.res = Heads(layout, s.lr_res)

    def sample(self, x: Labels) -> Tensor:
        return self.res.G(self.mjr.sample(x), ddpm.residual(self.m, x)).clamp(-1, 1)


def round_trip_loss(model: PlusDM, batch: Split, s: ddpm.Settings) -> Tensor:
    """Eq. 4's wiring, with adding noise and removing it in the frozen VAE's place."""
    y, gamma = data.to_float(batch.images), ddpm.residual(model.m, batch)
    t = torch.randint(400, (len(y),), device=y.device)  # above that, little of y comes through
    y_mjr = model.res.E(y, gamma)
    y_t, _ = ddpm.forward_process(y_mjr, t)
    out = model.mjr.predict(y_t, t, batch, keep=y.new_ones(len(y), 1))
    y_hat = ddpm.clean_image(out, y_t, t, s)
    # The first term holds E to images that stage I knows, since G will meet no others.
    return F.mse_loss(y_hat, y_mjr) + F.mse_loss(model.res.G(y_hat, gamma), y)


def ddpm_step(model: PlusDM, batch: Split, optimiser: Adam, lr: float) -> dict[str, Tensor]:
    loss = round_trip_loss(model, batch, model.s)
    gan.descend(optimiser, loss, lr)
    return {"loss": loss}


def train_ddpm(model: PlusDM, images: Split, s: ddpm.Settings, run: metrics.Notebook) -> None:
    ddpm.train_in_two_stages(model, images, replace(s, steps2=0), run)  # stage I is the paper's
    minority, learn = (
        images[~model.layout.is_majority(images)].to(run.device),
        run.compiled(ddpm_step),
    )
    optimiser = ddpm.adam(model.res)
    for i in run.steps("II", s.steps2, optimiser):
        batch, lr = draw(minority, s.batch2), s.lr_res * ddpm.schedule(i, s.steps2)
        run.log(learn(model, batch, optimiser, lr))
