"""The paper's ablations of the GAN that take more than a line or two.

python gan.py --corr 0.95 --m-error 0.5                     # Table 12
python gan.py --corr 0.95 --single-stage                    # Table 1, as one network with one Adam
python gan.py --corr 0.95 --single-stage --set plain=true   # and with the heads' own Adam
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Adam

import data
import gan
import metrics
from data import Labels, Split

# ------------------------------------------------------------------------------------------------
# Errors in m


def misread(x: Labels, share: float, n1: int) -> Labels:
    """Table 12's error in m: a share of a batch has its x1 moved to another value.

    Batches are random, so they decide the shifts themselves. Real and fake then get the same γ.
    """
    row = torch.arange(len(x), device=x.x1.device)
    is_wrong = row < round(share * len(x))
    shift = 1 + (row + x.x2.sum()) % (n1 - 1)
    return replace(x, x1=(x.x1 + is_wrong * shift) % n1)


class WrongM(gan.ProReGen):
    def gamma(self, x: Labels) -> Tensor:
        """γ as training sees it. Sampling uses the true one."""
        return gan.residual(self.m, misread(x, self.s.m_error, self.layout.n1))


# ------------------------------------------------------------------------------------------------
# One stage in place of two


class SingleStage(WrongM):
    """Backbone and heads learn together, from batches as lopsided as the set.

    A batch's first n rows are its minority, and only they go through the heads.
    """

    n: int

    def attempt(self, x: Labels) -> tuple[Tensor, Tensor | float]:
        y, rare = self.mjr.generate(x), x[: self.n]
        if self.n == 0:
            return y, 0.0
        converted = self.convert(self.res.G, y[: self.n], self.gamma(rare), rare)
        # `keep` is G_res's cost alone. If its gradient reaches the backbone, that diverges.
        fixed = y[: self.n].detach()
        again = self.convert(self.res.G, fixed, self.gamma(rare), rare)
        cost = self.s.keep * gan.shape_change(fixed, again)
        return torch.cat([converted, y[self.n :]]), cost * self.n / len(x)

    def discriminate(self, y: Tensor, x: Labels) -> Tensor:
        if self.n == 0:
            return self.mjr.discriminate(y, x)
        rare = x[: self.n]
        converted = self.res.D(y[: self.n], self.gamma(rare), rare)
        return self.mjr.discriminate(torch.cat([converted, y[self.n :]]), x)

    def as_one(self) -> gan.GAN:
        """Both generators as one network, and both discriminators as another."""
        mjr, res = self.mjr, self.res
        G, D = nn.ModuleList([mjr.G, res.G]), nn.ModuleList([mjr.D, res.D])
        both = gan.GAN(G, D, mjr.lr_g, mjr.lr_d, mjr.beta1)
        both.G_ema = nn.ModuleList([mjr.G_ema, res.G_ema])
        return both

    def rare_rows(self, majority: Split, minority: Split) -> int:
        """The minority's share of a batch, rounded up."""
        share = len(minority) / (len(majority) + len(minority))
        return min(math.ceil(share * self.s.batch1), self.s.batch2)

    def draw(self, majority: Split, minority: Split) -> Split:
        rare, usual = minority.draw(self.s.batch2), majority.draw(self.s.batch1)
        return rare[: self.n].join(usual[self.n :])


def step(
    model: SingleStage, batch: Split, opt_g: Adam, opt_d: Adam, lr_g: float, lr_d: float
) -> dict[str, Tensor]:
    """gan.step, but each row has the losses that it has in two stages, so only n have decoys."""
    D, s, n, B = model.discriminate, model.s, model.n, len(batch)
    y, (y_hat, cost) = data.to_float(batch.images), model.attempt(batch)
    parts = [  # rows, their share of the batch, and whether their loss is relativistic
        (slice(n), n / B, s.relativistic or s.relativistic_heads),
        (slice(n, B), 1 - n / B, s.relativistic),
    ]
    parts = [part for part in parts if part[1] > 0]

    real, fake, loss_d = D(y, batch), D(y_hat.detach(), batch), y.new_zeros(())
    for rows, share, is_relativistic in parts:
        loss = gan.relativistic_loss if is_relativistic else gan.discriminator_loss
        loss_d = loss_d + share * loss(real[rows], fake[rows])
    if s.mismatch and n > 0:
        decoy = D(*gan.decoys(y[:n], batch[:n], model.layout, s.tint))
        loss_d = loss_d + n / B * gan.relativistic_loss(real[:n], decoy)
    gan.descend(opt_d, loss_d, lr_d)

    fake, loss_g = D(y_hat, batch), y.new_zeros(())
    for rows, share, is_relativistic in parts:
        if is_relativistic:
            loss_g = loss_g + share * gan.relativistic_loss(fake[rows], real[rows].detach())
        else:
            loss_g = loss_g + share * gan.generator_loss(fake[rows])
    gan.descend(opt_g, loss_g + cost, lr_g)
    return {"loss_g": loss_g, "loss_d": loss_d}


def train_in_one_stage(
    model: SingleStage, images: Split, s: gan.Settings, run: metrics.Notebook
) -> None:
    """Every batch has minority images, and the heads have the backbone's Adam and its rates."""
    is_majority = model.layout.is_majority(images)
    majority = images[is_majority].to(run.device)
    minority = images[~is_majority].to(run.device)
    model.m.copy_(gan.fit_m(images[is_majority], model.layout))  # Eq. 2
    model.n = model.rare_rows(majority, minority)
    both, steps, learn = model.as_one(), s.steps1 + s.steps2, run.compiled(step)
    opt_g, opt_d = both.optimisers()
    for i in run.steps("I", steps, opt_g, opt_d):
        batch, decay = model.draw(majority, minority), gan.falling(i, steps)
        run.log(learn(model, batch, opt_g, opt_d, s.lr_g * decay, s.lr_d * decay))
        both.update_average(i, s.ema)


def train_plainly(
    model: SingleStage, images: Split, s: gan.Settings, run: metrics.Notebook
) -> None:
    """Batches as they come, and each network with the Adam that it has in two stages.

    The number of minority rows varies, so the step is never compiled.
    """
    model.m.copy_(gan.fit_m(images[model.layout.is_majority(images)], model.layout))  # Eq. 2
    images, steps = images.to(run.device), s.steps1 + s.steps2
    opt_g, opt_d = model.mjr.optimisers()
    for optimiser, of_head in zip((opt_g, opt_d), model.res.optimisers(), strict=True):
        optimiser.add_param_group(of_head.param_groups[0])  # whose rate stays lr_res
    for i in run.steps("I", steps, opt_g, opt_d):
        batch, decay = images.draw(s.batch1), gan.falling(i, steps)
        is_rare = gan.residual(model.m, batch).any(dim=1)
        batch, model.n = batch[is_rare].join(batch[~is_rare]), int(is_rare.sum())
        run.log(step(model, batch, opt_g, opt_d, s.lr_g * decay, s.lr_d * decay))
        model.mjr.update_average(i, s.ema)
        model.res.update_average(i, s.ema_res)
