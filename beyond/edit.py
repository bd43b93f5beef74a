"""The residual editor: ours, and not in the paper. It evens out a lopsided set of real photos.

Whoever wants a balanced set owns its majority already, and needs no stage I to draw it. A small
network, conditioned on γ and learned from the minority, edits real majority images instead.

    python -m beyond.edit --dataset photos/ --attributes species background --out runs/photos
    python -m beyond.edit --sample runs/photos --balance --out more/
    python -m beyond.edit --sample runs/photos --images fox.jpg --x1 fox --x2 forest --out edited/

It changes colour, texture, noise and small marks. It cannot change a pose or a shape.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import data
import gan
import metrics
from beyond import edit_files
from beyond.edit_files import Pool
from data import Labels, Layout, Split
from metrics import II, Count, Share, Weight
from vae import within_range

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True)
class Settings(metrics.RunSettings):
    """One recipe serves every dataset."""

    model: str = "edit"
    width: int = 16  # of the editor at full size; twice that at half size
    width_d: int = 24
    steps1: Count = 0  # there is no stage I
    steps2: II[Count] = 2000
    batch2: int = 16
    lr_res: float = 2e-3
    keep: Weight = 1.0  # the weights of the three terms beside the critic's verdict
    cycle: Weight = 15.0
    r1: Weight = 0.3
    ema: Share = 0.99


SMALL = Settings(samples=4000)  # at most: each held-out majority image is edited once into each x2
PRESETS = {
    "demo": replace(SMALL, preset="demo", steps2=400),
    "small": SMALL,
    "paper": replace(
        SMALL, preset="paper", width=32, width_d=48, steps2=6000, features="inception"
    ),
}


def preset(name: str, dataset: str) -> Settings:
    return replace(PRESETS[name], dataset=dataset)


# ------------------------------------------------------------------------------------------------
# The editor


def conv(c_in: int, c_out: int, stride: int = 1) -> nn.Conv2d:
    """Padding with zeros would draw a frame."""
    return nn.Conv2d(c_in, c_out, 3, stride, 1, padding_mode="replicate")


class Tint(nn.Module):
    """A change of contrast and colour for each x2, the same at every pixel. It starts as none."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(layout.n2, 1))
        self.mix = nn.Parameter(torch.zeros(layout.n2, layout.channels**2))
        self.shift = nn.Parameter(torch.zeros(layout.n2, layout.channels))

    def forward(self, y: Tensor, x2: Tensor) -> Tensor:
        B, C = y.shape[:2]
        mean = y.mean((2, 3), keepdim=True)
        y = torch.lerp(mean, y, (4 * x2 @ self.gain).exp()[:, :, None, None])
        mixed = torch.einsum("bij,bjhw->bihw", (x2 @ self.mix).view(B, C, C), y + 1)
        return y + mixed + (x2 @ self.shift)[:, :, None, None]


class Layer(nn.Module):
    """A convolution whose channels the embedding e scales and shifts."""

    def __init__(self, c_in: int, c_out: int, n_e: int, stride: int = 1) -> None:
        super().__init__()
        self.conv, self.film = conv(c_in, c_out, stride), nn.Linear(n_e, 2 * c_out)

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        scale, shift = self.film(e)[:, :, None, None].chunk(2, dim=1)
        return F.leaky_relu(torch.addcmul(shift, self.conv(h), 1 + scale), 0.2)


class Editor(nn.Module):
    """It undoes the old x2's tint, adds what a small U-Net makes, and applies the new x2's."""

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        C, w, n_e = layout.channels, s.width, 2 * layout.n2
        self.undo, self.apply_ = Tint(layout), Tint(layout)
        self.first, self.down = Layer(C + 9, w, n_e), Layer(w, 2 * w, n_e, stride=2)
        self.middle = nn.ModuleList(Layer(2 * w, 2 * w, n_e) for _ in range(2))
        self.overall, self.up = nn.Linear(2 * w, 2 * w), nn.Conv2d(2 * w, w, 1)
        self.fine, self.last = Layer(w, w, n_e), conv(w, C)
        self.columns = nn.Parameter(torch.randn(1, 8, 1, layout.size))
        self.grain = nn.Parameter(torch.zeros(layout.n2, 4))  # of the noise
        for weight in self.last.parameters():
            nn.init.zeros_(weight)

    def forward(self, y: Tensor, gamma: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """The edit, and the noise to add to it. reach (B, 1, H, W) says where a mark is to go."""
        old, new = (-gamma).relu(), gamma.relu()  # one-hot, or zero where γ is
        e, y = torch.cat([old, new], dim=1), self.undo(y, old)
        # A mark's line is given, and a learned code for each column gives it a shape along that.
        line = reach * (reach.amin((2, 3), keepdim=True) == 0)
        columns = F.interpolate(self.columns, y.shape[2:])
        skip = self.first(torch.cat([y, line, line * columns], dim=1), e)
        h = self.down(skip, e)
        h = h + self.overall(h.mean((2, 3)))[:, :, None, None]
        for layer in self.middle:
            h = h + layer(h, e)
        # Interpolation, since a transposed convolution leaves a grid on the image.
        h = skip + F.interpolate(self.up(h), skip.shape[2:], mode="bilinear")
        y = self.apply_(y + self.last(self.fine(h, e)), new)
        return y, self.noise(y, new)

    def noise(self, y: Tensor, new: Tensor) -> Tensor:
        """Even noise, noise that grows with the light, and specks, as the new x2 has them."""
        even, with_light, specks, how_rare = (new @ self.grain).T[:, :, None, None, None]
        light = (y.detach() + 1).clamp(0, 2).sqrt()
        n1, n2, n3 = torch.randn(3, *y.shape, device=y.device)
        tails = n3.sign() * (n3.abs() - 2 - 2 * how_rare).relu()  # zero at most pixels
        return even * n1 + with_light * light * n2 + 8 * specks * (10 * tails).tanh()


class Critic(nn.Module):
    """It sees only patches, so it cannot learn the few minority images by heart."""

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        widths = [layout.channels, s.width_d, 2 * s.width_d, 2 * s.width_d]
        self.convs, self.scores = nn.ModuleList(), nn.ModuleList()
        for i, (c_in, c_out) in enumerate(pairwise(widths)):
            self.convs.append(nn.Conv2d(c_in, c_out, 3, 1 if i == 0 else 2, 1))
            self.scores.append(nn.Linear(c_out, 1 + layout.n1 + layout.n2))

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        """(B, 3) logits of "real": one for each size of patch, by projection on the labels c."""
        verdicts = []
        for layer, score in zip(self.convs, self.scores, strict=True):
            h = F.leaky_relu(layer(h), 0.2)
            scores = score(8 * h.mean((2, 3)))  # averages differ little, so they are magnified
            verdicts.append(scores[:, 0] + (scores[:, 1:] * c).sum(1))
        return torch.stack(verdicts, dim=1)


class ResidualEditor(nn.Module):
    """The editor, its average and its critic. Real majority images are its backbone."""

    m: Tensor
    majority: Pool

    def __init__(self, layout: Layout, s: Settings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        self.register_buffer("m", torch.zeros(layout.n1, layout.n2))
        self.res = gan.GAN(Editor(layout, s), Critic(layout, s))

    def edit(self, y: Tensor, x: Labels) -> Tensor:
        """Images (B, C, H, W) of any size, which have x1's usual x2, with the x2 asked for."""
        G, gamma = self.res.G_ema, gan.residual(self.m, x)
        smooth, noise = G(y, gamma, F.interpolate(self.layout.reach(x), y.shape[2:]))
        return torch.where(gamma.any(dim=1)[:, None, None, None], (smooth + noise).clamp(-1, 1), y)

    def sample(self, x: Labels) -> Tensor:
        return self.edit(data.to_float(self.majority.draw(x.x1).images), x)


# ------------------------------------------------------------------------------------------------
# Training


def likeness(a: Tensor, b: Tensor) -> Tensor:
    """The correlation of two batches in grey at half size, which tint and noise hardly change."""
    a, b = (F.avg_pool2d(y.mean(1, keepdim=True), 2).flatten(1) for y in (a, b))
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    return F.cosine_similarity(a, b, eps=1e-3).mean()


def relativistic_loss(favoured: Tensor, other: Tensor) -> Tensor:
    """Jolicoeur-Martineau (2018): in a difference, the critic's offset for each label cancels."""
    return F.softplus(other - favoured).mean()


def train(model: ResidualEditor, images: Split, s: Settings, run: metrics.Run) -> None:
    layout, is_majority = model.layout, model.layout.is_majority(images)
    model.m.copy_(gan.fit_m(images[is_majority], layout))
    majority, minority = images[is_majority].to(run.device), images[~is_majority].to(run.device)
    images, G, D = images.to(run.device), model.res.G, model.res.D
    model.majority, by_x2 = (
        Pool(majority, majority.x1, layout.n1),
        Pool(images, images.x2, layout.n2),
    )
    opt_g, opt_d = gan.adam(G), gan.adam(D)
    # Half of the critic's real images are the minority's. The others are any that have the x2
    # asked for, with x1 hidden: the majority shows what an x2 looks like far more often.
    half = s.batch2 // 2
    shows_x1 = (torch.arange(s.batch2, device=run.device) >= half)[:, None]

    @run.compiled
    def step(source: Split, real: Split, lr: float, with_r1: bool) -> dict[str, Tensor]:
        """Each source is edited to have its real partner's x2, and the critic compares the two."""
        asked = Labels(source.x1, real.x2, real.extra)
        gamma = gan.residual(model.m, asked)
        x1, x2 = gan.one_hot(asked.x1, layout.n1), gan.one_hot(asked.x2, layout.n2)
        c = torch.cat([x1 * shows_x1, x2], dim=1)
        y_source, y = data.to_float(source.images), data.to_float(real.images)
        smooth, noise = G(y_source, gamma, layout.reach(asked))
        y_hat = within_range(smooth + noise)

        of_real = D(y.requires_grad_(with_r1), c)
        loss_d = relativistic_loss(of_real, D(y_hat.detach(), c))
        penalty = gan.R1_EVERY * s.r1 * gan.r1_penalty(of_real, y) if with_r1 else 0
        gan.descend(opt_d, loss_d + penalty, lr)

        loss_g = relativistic_loss(D(y_hat, c), of_real.detach())
        keep = 1 - likeness(smooth, y_source)  # the object stays
        # An edit and its source are a pair to learn the opposite edit from: removing a mark teaches
        # drawing it. No gradient reaches the first edit, so it has no reason to hide the source.
        back, _ = G(y_hat.detach(), -gamma, layout.reach(source))
        cycle = F.mse_loss(within_range(back), y_source)
        gan.descend(opt_g, loss_g + s.keep * keep + s.cycle * cycle, lr)
        model.res.update_average(s.ema)
        return {"loss_g": loss_g, "loss_d": loss_d, "keep": keep, "cycle": cycle}

    for i in run.steps("II", s.steps2, opt_g, opt_d):
        rare = minority.draw(s.batch2)
        source, real = model.majority.draw(rare.x1), by_x2.draw(rare.x2[:half]).join(rare[half:])
        run.log(step(source, real, s.lr_res * gan.falling(i, s.steps2), i % gan.R1_EVERY == 0))


TASK = edit_files.Task(metrics.load, Layout, metrics.Judge)
SCRIPT = metrics.Script(
    preset, ResidualEditor, train, TASK, unused=["steps1"], options=edit_files.Options
)

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
