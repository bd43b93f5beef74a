"""What ProReGen is compared with (section 5), a section for each method.

    python baselines.py --method naive --model gan --dataset cmnist --corr 0.99     # or reweight
    python baselines.py --method chvae --dataset cmnist --corr 0.99
    python baselines.py --method causalgan --dataset mnistcorr --corr 0.99
    python baselines.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

Each is given x1 and x2. All but chvae have ProReGen's backbone, batch size and rates, and as many
steps as the two stages of ProReGen+ take together, so a comparison differs in method alone.
"""

import math
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import ddpm
import gan
import metrics
import vae
from data import Labels, Layout, Split, to_float
from metrics import II, Count
from support import commands, flags
from support.errors import InputError
from support.settings import Options, marked

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

FAMILIES: dict[str, Any] = {"vae": vae, "gan": gan, "ddpm": ddpm}


def condition(x: Labels, layout: Layout) -> Tensor:
    """All that is known of an image, as one vector: (B, n1 + n2 + n_extra)."""
    return torch.cat([F.one_hot(x.x1, layout.n1), F.one_hot(x.x2, layout.n2), x.extra], dim=1)


# ------------------------------------------------------------------------------------------------
# Naive: learn from the training set as it is


class Naive(nn.Module):
    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        n_c = layout.n1 + layout.n2 + layout.n_extra
        self.mjr = FAMILIES[s.model].Backbone(layout, s, partial(condition, layout=layout), n_c)

    def sample(self, x: Labels) -> Tensor:
        return self.mjr.sample(x)

    def batches(self, train: Split, device: torch.device) -> Callable[[int], Split]:
        return train.to(device).draw

    def fit(self, train: Split, run: metrics.Run) -> None:
        """The family's stage I, for as long as its two stages take."""
        s, draw = self.s, self.batches(train, run.device)
        FAMILIES[s.model].train_backbone(self.mjr, draw, s.steps1 + s.steps2, s, run)


# ------------------------------------------------------------------------------------------------
# Re-weighted: the same, but an image comes up the more often, the fewer its pair has


class Reweighted(Naive):
    def batches(self, train: Split, device: torch.device) -> Callable[[int], Split]:
        count = self.layout.counts(train)[train.x1, train.x2].double()
        weight = 1 / count**self.s.evenness  # at 1, as in the paper, all pairs are equally likely
        # Each image owns a stretch of [0, 1] as long as its chance. A uniform number picks one,
        # without the pass over all the weights that multinomial makes for every batch.
        edges = (weight.cumsum(0) / weight.sum())[:-1].float().to(device)
        train = train.to(device)
        return lambda n: train[torch.bucketize(torch.rand(n, device=device), edges)]


# ------------------------------------------------------------------------------------------------
# What both causal methods rest on: classifiers, which know only the biased training set


def classifier(channels: int, size: int, classes: int) -> nn.Sequential:
    net = nn.Sequential()
    for c_in, c_out in pairwise([channels, 16, 32, 64]):
        net.extend([nn.Conv2d(c_in, c_out, 4, 2, 1), nn.LeakyReLU(0.2)])
    return net.extend([nn.Flatten(), nn.Linear(64 * (size // 8) ** 2, classes)])


class Classifiers(nn.Module):
    """A small network for each attribute."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.x1 = classifier(layout.channels, layout.size, layout.n1)
        self.x2 = classifier(layout.channels, layout.size, layout.n2)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.x1(y), self.x2(y)

    def loss(self, y: Tensor, x: Labels) -> Tensor:
        return F.cross_entropy(self.x1(y), x.x1) + F.cross_entropy(self.x2(y), x.x2)


# ------------------------------------------------------------------------------------------------
# Causal-cHVAE (Ribeiro et al., 2023): a hierarchical VAE, then tuned so that the classifiers agree
# with its counterfactuals. "Parents", pa, is their word for the condition.

MIN_SIGMA = 0.6  # departure: the original lets a pixel's σ fall to almost zero


@dataclass(frozen=True)
class HVAESettings(metrics.RunSettings):
    method: str = "chvae"
    model: str = "vae"
    latent: int = 16
    width: int = 32
    steps1: Count = 4000
    batch1: int = 32  # the original's
    lr: float = 2e-3
    steps2: II[Count] = 3000
    batch2: II[int] = 32


def hvae_preset(name: str, dataset: str) -> HVAESettings:
    """The VAE's width and rate, and about as many steps."""
    s = vae.preset(name, dataset)
    steps1, steps2 = {"demo": (1500, 1000), "small": (4000, 3000), "paper": (15_000, 3000)}[name]
    own = HVAESettings(dataset=dataset, width=s.width, steps1=steps1, lr=s.lr, steps2=steps2)
    return replace(own, preset=s.preset, samples=s.samples, features=s.features)


def bottleneck(width: int, c_out: int) -> nn.Sequential:
    sizes = (width, width // 2, 1), (width // 2, width // 2, 3), (width // 2, c_out, 1)
    convs = (nn.Conv2d(a, b, kernel, padding=kernel // 2) for a, b, kernel in sizes)
    return nn.Sequential(*(layer for conv in convs for layer in (nn.GELU(), conv)))


def draw_normal(mu: Tensor, log_var: Tensor) -> Tensor:
    return mu + (log_var / 2).exp() * torch.randn_like(mu)


class Level(nn.Module):
    """The latent z at one resolution. Two maps pass down through it: h, which becomes the image,
    and `free`, which never meets the parents. The prior reads `free`, so it ignores them."""

    def __init__(self, above: int, width: int, grow: int, n_z: int, n_pa: int) -> None:
        super().__init__()  # the maps come with `above` channels, and their side grows `grow` times
        self.grow_h = nn.ConvTranspose2d(above, width, grow, grow)
        self.grow_free = nn.ConvTranspose2d(above, width, grow, grow)
        self.from_pa = nn.Linear(n_pa, width)
        self.prior, self.posterior = bottleneck(width, 2 * n_z), bottleneck(width, 2 * n_z)
        self.into_h, self.into_free = nn.Conv2d(n_z, width, 1), nn.Conv2d(n_z, width, 1)
        self.mix = bottleneck(width, width)

    def enter(self, h: Tensor, pa: Tensor) -> Tensor:
        return self.grow_h(h) + self.from_pa(pa)[:, :, None, None]

    def write(self, h: Tensor, z: Tensor) -> Tensor:
        h = h + self.into_h(z)
        return h + self.mix(h)


class HVAE(nn.Module):
    """Latents at 1 × 1, and at a quarter and a half of the image's side."""

    levels: Any  # of Level
    epsilon: Tensor  # the free energy that stage I reached

    def __init__(self, layout: Layout, s: HVAESettings) -> None:
        super().__init__()
        n_pa, w, quarter = layout.n1 + layout.n2 + layout.n_extra, s.width, layout.size // 4
        levels = (1, 2 * w, 1, s.latent), (2 * w, 2 * w, quarter, 4), (2 * w, w, 2, 2)
        self.levels = nn.ModuleList(Level(*sizes, n_pa) for sizes in levels)
        downs = (layout.channels, w, 4, 2, 1), (w, 2 * w, 4, 2, 1), (2 * w, 2 * w, quarter, 1, 0)
        self.encoder = nn.ModuleList(nn.Conv2d(*sizes) for sizes in downs)
        self.last = nn.Sequential(nn.GELU(), nn.ConvTranspose2d(w, 2 * layout.channels, 4, 2, 1))
        self.register_buffer("epsilon", torch.zeros(()))

    def pixels(self, h: Tensor) -> tuple[Tensor, Tensor]:
        mu, spread = self.last(h).chunk(2, dim=1)
        return mu, MIN_SIGMA + F.softplus(spread)

    def decode(self, zs: list[Tensor], pa: Tensor) -> tuple[Tensor, Tensor]:
        """Each pixel's μ and σ."""
        h = pa.new_zeros(len(pa), 1, 1, 1)
        for level, z in zip(self.levels, zs, strict=True):
            h = level.write(level.enter(h, pa), z)
        return self.pixels(h)

    def from_prior(self, n: int) -> list[Tensor]:
        zs, free = [], self.epsilon.new_zeros(n, 1, 1, 1)
        for level in self.levels:
            free = level.grow_free(free)
            zs.append(draw_normal(*level.prior(free).chunk(2, dim=1)))
            free = free + level.into_free(zs[-1])
        return zs

    def abduct(self, y: Tensor, pa: Tensor, toll: float = 1) -> tuple[list[Tensor], Tensor, Tensor]:
        """All that y holds besides its parents: the latents, and the pixel noise u that they leave
        unexplained. Third comes the free energy: the negative ELBO, over the size of y."""
        seen = [self.encoder[0](y)]
        for conv in self.encoder[1:]:
            seen.append(conv(F.gelu(seen[-1])))
        zs: list[Tensor] = []
        kl, h, free = y.new_zeros(()), y.new_zeros(len(y), 1, 1, 1), y.new_zeros(len(y), 1, 1, 1)
        for level in self.levels:
            h, free = level.enter(h, pa), level.grow_free(free)
            mu, log_var = level.prior(free).chunk(2, dim=1)
            # The posterior is given in the prior's own units, so its KL term is the usual one.
            offset = level.posterior(h + seen.pop()).chunk(2, dim=1)
            kl = kl + vae.kl_divergence(*offset).sum() * (toll if zs else 1)  # 1 for the top level
            zs.append(mu + (log_var / 2).exp() * draw_normal(*offset))
            h, free = level.write(h, zs[-1]), free + level.into_free(zs[-1])
        mu, sigma = self.pixels(h)
        u = (y - mu) / sigma
        return zs, u, (u.square() / 2 + sigma.log()).mean() + kl / y.numel()

    def counterfactual(self, zs: list[Tensor], u: Tensor, pa: Tensor) -> Tensor:
        mu, sigma = self.decode(zs, pa)
        return (mu + sigma * u).clamp(-1, 1)


class CausalHVAE(nn.Module):
    """Stage I learns the HVAE and, apart from it, the classifiers. Stage II tunes a copy."""

    def __init__(self, layout: Layout, s: HVAESettings) -> None:
        super().__init__()
        self.layout, self.s = layout, s
        hvae = HVAE(layout, s)
        # Named as ProReGen's backbone is, since that is what --stage1 takes from a run.
        self.mjr: Any = nn.ModuleDict({"hvae": hvae, "classify": Classifiers(layout)})
        self.tuned = deepcopy(hvae)
        self.lagrange = nn.ParameterList([torch.zeros(())])  # λ

    def classify(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.mjr.classify(y)

    def sample(self, x: Labels) -> Tensor:
        hvae: HVAE = self.tuned if self.s.steps2 else self.mjr.hvae
        return hvae.decode(hvae.from_prior(len(x)), condition(x, self.layout))[0].clamp(-1, 1)

    def pretrain(self, batch: Split, optimisers: list[Adam], i: int) -> dict[str, Tensor]:
        y, hvae = to_float(batch.images), self.mjr.hvae
        # Ours: the lower levels learn faster, and would take over the shapes that their prior
        # cannot draw. So their KL terms weigh more at first, until half-way.
        toll = max(1, 5 - 8 * i / self.s.steps1)
        _, _, energy = hvae.abduct(y, condition(batch, self.layout), toll)
        losses = {"energy": energy, "classifiers": self.mjr.classify.loss(y, batch)}
        lr = self.s.lr * vae.schedule(i, self.s.steps1)
        for optimiser, loss in zip(optimisers, losses.values(), strict=True):
            gan.descend(optimiser, loss, lr)
        hvae.epsilon.lerp_(energy.detach(), max(0.005, 1 / (i + 1)))
        return losses

    def finetune(self, batch: Split, optimisers: list[Adam], i: int) -> dict[str, Tensor]:
        """Make the classifiers find the changed attribute, provided the free energy stays at ε."""
        if i == 0:
            self.tuned.load_state_dict(self.mjr.hvae.state_dict())
        # x1 and x2 take turns to be passed one row along, which shuffles a random batch.
        by1, by2 = i % 2, 1 - i % 2
        changed = Labels(batch.x1.roll(by1), batch.x2.roll(by2), batch.extra.roll(by2, dims=0))
        (opt_hvae, opt_lagrange), (lagrange,) = optimisers, self.lagrange
        zs, u, energy = self.tuned.abduct(to_float(batch.images), condition(batch, self.layout))
        y = self.tuned.counterfactual(zs, u, condition(changed, self.layout))
        error, excess = self.mjr.classify.loss(y, changed), energy - self.tuned.epsilon
        gan.descend(opt_hvae, error + (lagrange + 100 * excess).detach() * excess, lr=1e-4)
        gan.descend(opt_lagrange, -lagrange * excess.detach(), lr=1e-2)  # λ rises with the excess
        lagrange.detach().clamp_(min=0)
        return {"energy": energy, "counterfactual": error, "lambda": lagrange.clone()}

    def fit(self, train: Split, run: metrics.Run) -> None:
        s, train = self.s, train.to(run.device)
        optimisers = [vae.adam(self.mjr.hvae), vae.adam(self.mjr.classify)]
        for i in run.steps("I", s.steps1, *optimisers):
            run.log(self.pretrain(train.draw(s.batch1), optimisers, i))
        optimisers = [vae.adam(self.tuned), vae.adam(self.lagrange)]
        for i in run.steps("II", s.steps2, *optimisers):
            run.log(self.finetune(train.draw(s.batch2), optimisers, i))


# ------------------------------------------------------------------------------------------------
# CausalGAN (Kocaoglu et al., 2018): the discriminator sees no labels, so classifiers enforce them


def anti_weight(i: int, steps: int) -> float:
    """k, which falls as exp(-t / 3000) over the original's 100,000 steps."""
    return math.exp(-i / (0.03 * steps))


class CausalGAN(Naive):
    """Labels are drawn from the training set, in place of the original's causal controller."""

    def __init__(self, layout: Layout, s: gan.Settings) -> None:
        if (layout.n1, layout.n2) != (2, 2):
            raise InputError(
                "causalgan takes binary attributes only, as its labeler's loss is for yes or no, "
                f"and these have {layout.n1} and {layout.n2} values. Use --dataset mnistcorr."
            )
        super().__init__(layout, s)
        self.mjr.D = gan.Discriminator(layout, s, n_c=0)
        self.mjr.labeler, self.mjr.anti_labeler = Classifiers(layout), Classifiers(layout)

    def classify(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.mjr.labeler(y)

    def learn(self, batch: Split, optimisers: list[Adam], i: int) -> dict[str, Tensor]:
        nets, s, no_labels = self.mjr, self.s, batch.extra[:, :0]
        *critics, opt_g = optimisers
        steps = s.steps1 + s.steps2
        decay = gan.falling(i, steps)
        y, y_hat = to_float(batch.images), nets.G(nets.z(batch), nets.c(batch))
        real, fake = nets.D(y, no_labels), nets.D(y_hat.detach(), no_labels)
        losses = {
            "loss_d": gan.discriminator_loss(real, fake),
            "labeler": nets.labeler.loss(y, batch),  # it meets only real images,
            "anti_labeler": nets.anti_labeler.loss(y_hat.detach(), batch),  # and this only fakes
        }
        for optimiser, loss in zip(critics, losses.values(), strict=True):
            gan.descend(optimiser, loss, s.lr_d * decay)
        # Confusing the anti-labeler keeps G from settling on one stereotyped image for each label.
        loss_g = gan.generator_loss(nets.D(y_hat, no_labels)) + nets.labeler.loss(y_hat, batch)
        loss_g = loss_g - anti_weight(i, steps) * nets.anti_labeler.loss(y_hat, batch)
        gan.descend(opt_g, loss_g, s.lr_g * decay)
        nets.update_average(s.ema)
        return losses | {"loss_g": loss_g}

    def fit(self, train: Split, run: metrics.Run) -> None:
        draw, nets = self.batches(train, run.device), self.mjr
        optimisers = list(map(gan.adam, (nets.D, nets.labeler, nets.anti_labeler, nets.G)))
        for i in run.steps("I", self.s.steps1 + self.s.steps2, *optimisers):
            run.log(self.learn(draw(self.s.batch1), optimisers, i))


# ------------------------------------------------------------------------------------------------
# Command line

METHODS = {"naive": Naive, "reweight": Reweighted, "chvae": CausalHVAE, "causalgan": CausalGAN}
OWN_FAMILY = {"chvae": "vae", "causalgan": "gan"}


def train(model: Naive | CausalHVAE, images: Split, s: Any, run: metrics.Run | None = None) -> None:
    model.fit(images, run or metrics.Run(model, s))


def family_preset(method: str, model: str, name: str, dataset: str) -> Any:
    """Its steps2 are those of ProReGen+."""
    s = replace(FAMILIES[model].preset(name, dataset), method=method)
    return replace(s, steps2={"vae": s.steps2, "gan": 1000, "ddpm": s.steps2 * 4 // 3}[model])


def script(method: str | None, model: str | None) -> metrics.Script:
    if method not in METHODS:
        raise InputError(f"give --method to train ({', '.join(METHODS)}), or --sample RUN.")
    if (own := OWN_FAMILY.get(method, model or "gan")) not in FAMILIES or model not in (None, own):
        raise InputError(
            f"{method} has no --model {model}. Use {OWN_FAMILY.get(method, 'vae, gan or ddpm')}."
        )
    if method == "chvae":
        return metrics.Script(hvae_preset, CausalHVAE, train)
    unused = marked(FAMILIES[own].Settings, "stage II") - {"steps2"}
    preset = partial(family_preset, method, own)
    return metrics.Script(preset, METHODS[method], train, unused=unused, has_stage_two=False)


def main(argv: list[str] | None = None) -> None:
    parser = flags.parser_for(__doc__, Options, *(family.Settings for family in FAMILIES.values()))
    words = sys.argv[1:] if argv is None else argv
    values = vars(parser.parse_args(words))
    script(*commands.method_and_model(values, METHODS)).execute(values, words)


if __name__ == "__main__":
    metrics.exit_on_error(main)
