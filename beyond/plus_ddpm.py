"""ProReGen+ for diffusion: an adapter on each frozen block of ddpm.py's backbone.

The paper's second U-Net has enough weights to memorise the minority, so this adapts the first one
instead. Since it works inside the U-Net, it can change a shape too. See beyond/plus.py.
"""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import ddpm
import metrics
from data import Labels, Layout, Split
from metrics import II, Count, Weight
from vae import BOOST

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW

# ------------------------------------------------------------------------------------------------
# Settings

FEW_IMAGES = 500  # with a smaller minority, the adapters' rate is lowered


@dataclass(frozen=True)
class Settings(ddpm.Settings):
    per_pair: II[Count] = 500  # the most images of one rare pair, to balance them
    weight_decay: II[Weight] = 0.3  # it keeps stage II from memorising its few images
    inject: II[bool] = True  # an ablation: stage II is given the frozen blocks' features


def preset(name: str, dataset: str) -> Settings:
    s = Settings(**asdict(ddpm.preset(name, dataset)))
    return replace(s, steps2=s.steps2 * 4 // 3, batch2=32 if name == "paper" else 16, lr_res=4e-3)


# ------------------------------------------------------------------------------------------------
# Networks


class Adapter(nn.Module):
    """A small residual on one frozen block. It changes nothing at first, or where c is zero.

    features = FiLM(block(h, e + shift(c)), c)
    out      = features + change(features, c)
    """

    def __init__(self, width: int, n_e: int, n_c: int, inject: bool, hidden: int = 16) -> None:
        super().__init__()
        self.inject, self.sizes = inject, [n_e, width, width]
        self.block_film = nn.Linear(n_c, sum(self.sizes), bias=False)
        self.film = nn.Linear(n_c, 2 * hidden, bias=False)
        self.read = nn.Conv2d(width, hidden, 3, 1, 1)
        self.write = nn.Conv2d(hidden, width, 1, bias=False)
        nn.init.zeros_(self.block_film.weight)
        nn.init.zeros_(self.write.weight)

    def forward(self, block: nn.Module, c: Tensor, h: Tensor, e: Tensor) -> Tensor:
        e_shift, scale, shift = self.block_film(c).split(self.sizes, dim=1)
        features = block(h, e + e_shift)  # (B, width, H, W)
        if not self.inject:  # the ablation: the minority skips the frozen block
            features = torch.where(c.any(dim=1)[:, None, None, None], h, features)
        features = features * (1 + scale[:, :, None, None]) + shift[:, :, None, None]
        scale, shift = self.film(c)[:, :, None, None].chunk(2, dim=1)  # each (B, hidden, 1, 1)
        return features + self.write(F.silu(self.read(features) * scale + shift))


class Tint(nn.Module):
    """A linear change of each pixel's colour. All pairs share the weights of each x2.

    change = y · gain(old x2) + write(read(y) · gain(old x2) · gain(new x2))
    """

    def __init__(self, layout: Layout, width: int = 12) -> None:
        super().__init__()
        self.old_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.new_film = nn.Parameter(torch.zeros(layout.n2, width))
        self.image_film = nn.Parameter(torch.zeros(layout.n2, layout.channels))
        self.read = nn.Conv2d(layout.channels, width, 1, bias=False)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.write.weight)

    def forward(self, y: Tensor, old: Tensor, new: Tensor) -> Tensor:
        gain = (1 + BOOST * old @ self.old_film) * (1 + BOOST * new @ self.new_film)  # (B, width)
        gain = gain * new.any(dim=1, keepdim=True)  # the majority gets no change
        mixed = self.write(self.read(y + 1) * gain[:, :, None, None])  # in y + 1, black is 0
        return mixed + (y + 1) * (BOOST * old @ self.image_film)[:, :, None, None]


class Grain(nn.Module):
    """Stage I takes a grainy x2 for noise and removes it. This puts some of it back.

    change = signal · noise · network(ε, y, c, t), where ε is the noise that the guess y implies
    """

    def __init__(self, layout: Layout, n_c: int, width: int = 16) -> None:
        super().__init__()
        self.film = nn.Linear(n_c + 1, 2 * width)
        self.read = nn.Conv2d(2 * layout.channels, width, 3, 1, 1)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        nn.init.zeros_(self.write.weight)

    def forward(self, y: Tensor, y_t: Tensor, t: Tensor, c: Tensor) -> Tensor:
        signal, noise = ddpm.signal_and_noise(t.expand(len(y)))
        epsilon = (y_t - signal * y) / noise  # Eq. 7, solved for ε
        e = torch.cat([BOOST * c, noise.log().flatten(1)], dim=1)  # (B, n_c + 1)
        scale, shift = self.film(e)[:, :, None, None].chunk(2, dim=1)
        h = F.silu(self.read(torch.cat([epsilon, y], dim=1)) * (1 + scale) + shift)
        # signal · noise is small at high levels, where noise hides the grain, and at the lowest
        # ones, where y_t is nearly y already.
        return signal * noise * self.write(h) * c.any(dim=1)[:, None, None, None]


class Model(ddpm.ProReGen):
    """The backbone with an adapter on each block, and two small changes to its guess at y."""

    res: Any

    def heads(self, layout: Layout, s: Any) -> Any:
        n_c = 2 * layout.n2 + layout.n_extra
        adapters = [Adapter(width, 4 * s.width, n_c, s.inject) for width in self.mjr.net.widths]
        parts = {"tint": Tint(layout), "grain": Grain(layout, n_c)}
        return nn.ModuleDict(parts | {"adapters": nn.ModuleList(adapters)})

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, label_mask: Tensor | int = 1) -> Tensor:
        """Stage I is given y_t, as the data holds no "majority version" of an image."""
        tint, grain, adapters = self.res.values()
        gamma = ddpm.residual(self.m, x)  # where it is 0, stage II adds nothing
        old, new = (-gamma).relu(), gamma.relu()  # γ = new - old, and both are one-hot: (B, n2)
        ends = x.extra * gamma.any(dim=1, keepdim=True)  # a zigzag's end points, if any
        # The old x2 is m(x1), so the adapters could read x1 from it. It is hidden along with x1.
        c = torch.cat([new, old * label_mask, ends], dim=1)
        pairs = zip(adapters.children(), self.mjr.net.blocks(), strict=True)
        blocks = [partial(adapter, block, c) for adapter, block in pairs]
        out = self.mjr.net(y_t, t, self.mjr.c(x) * label_mask, blocks)
        y = ddpm.clean_image(out, y_t, t, self.s)
        # The tint is always given the old x2, since that is the colour which it has to take out.
        # It changes each pixel alone, so it cannot draw the hidden x1's shape.
        y = y + tint(y, old, new)
        return y + grain(y, y_t, t, c)


# ------------------------------------------------------------------------------------------------
# Training


def train_heads(model: Model, minority: Split, s: Settings, run: metrics.Run) -> None:
    """Stage II: the same loss, on the minority, through the adapters on the frozen backbone."""
    groups = [{"params": part.parameters()} for part in model.res.children()]
    optimiser = AdamW(groups, betas=(0.9, 0.99), weight_decay=s.weight_decay, fused=True)
    # Only the adapters could memorise an image, so only their rate falls on a small minority.
    share = min(1, len(minority) / FEW_IMAGES)
    # x2 lies in colour and grain more than in shape, so stage II trains at finer levels.
    finer = replace(s, t_mean=-1.0, floor=min(s.floor, 0.01))

    @run.compiled
    def step(x: Split, lr: float) -> dict[str, Tensor]:
        loss = ddpm.denoising_loss(model.predict, x, finer)
        _, grain, adapters = optimiser.param_groups  # not before, since resuming replaces them
        grain["lr"], adapters["lr"] = lr, lr * share
        ddpm.descend(optimiser, loss, lr)  # which sets the first group's rate, the tint's
        return {"loss": loss}

    for i in run.steps("II", s.steps2, optimiser):
        run.log(step(minority.draw(s.batch2), s.lr_res * ddpm.schedule(i, s.steps2)))
