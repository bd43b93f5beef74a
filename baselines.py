"""What ProReGen is compared with (section 5), a section for each method.

    python baselines.py --method naive --model gan --dataset cmnist --corr 0.99     # or reweight
    python baselines.py --method chvae --dataset cmnist --corr 0.99
    python baselines.py --method causalgan --dataset mnistcorr --corr 0.99
    python baselines.py --sample RUN --x1 7 --x2 3 --samples 64 --out sevens/

Each is given x1 and x2, and as many steps as ProReGen's two stages take together. All but chvae
also have ProReGen's backbone, batch size and rates, so a comparison differs in method alone.
"""

import argparse
import math
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

import ddpm
import gan
import vae
from data import InputError, Labels, Layout, Split, to_float

# Each model script has a Backbone, a Stage, Settings and a training loop under the same names.
FAMILIES = {"vae": vae, "gan": gan, "ddpm": ddpm}


def condition(x: Labels, layout: Layout) -> Tensor:
    """All that is known of an image, as one vector: (B, n1 + n2 + n_extra)."""
    return torch.cat([gan.one_hot(x.x1, layout.n1), gan.one_hot(x.x2, layout.n2), x.extra], dim=1)


# ------------------------------------------------------------------------------------------------
# Naive: learn from the training set as it is


class Naive(nn.Module):
    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__()
        self.layout, self.s, self.family = layout, s, FAMILIES[s.model]
        n_c = layout.n1 + layout.n2 + layout.n_extra
        self.mjr = self.family.Backbone(layout, s, lambda x: condition(x, layout), n_c)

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
# What both causal methods rest on: classifiers, which know only the biased training set


class Classifiers(nn.Module):
    """A small network for each attribute."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.x1, self.x2 = nn.Sequential(), nn.Sequential()
        for net, n in (self.x1, layout.n1), (self.x2, layout.n2):
            for c_in, c_out in pairwise([layout.channels, 16, 32, 64]):
                net.extend([nn.Conv2d(c_in, c_out, 4, 2, 1), nn.LeakyReLU(0.2)])
            net.extend([nn.Flatten(), nn.Linear(64 * (layout.size // 8) ** 2, n)])

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.x1(y), self.x2(y)

    def loss(self, y: Tensor, x: Labels) -> Tensor:
        return F.cross_entropy(self.x1(y), x.x1) + F.cross_entropy(self.x2(y), x.x2)


@dataclass(frozen=True)
class Stage:
    """What a family's loop needs of a stage, for a method that brings its own step."""

    name: str
    learners: list[nn.Module]  # each has an optimiser of its own
    learn: Callable[[Split, list[Adam], int], dict[str, Tensor]]  # from a batch, at step i
    draw: Callable[[], Split]
    steps: int
    beta1: float = 0.9

    def begin(self) -> list[Adam]:
        fused = not next(self.learners[0].parameters()).is_meta  # meta has no fused kernel
        betas = (self.beta1, 0.99)
        return [Adam(net.train().parameters(), betas=betas, fused=fused) for net in self.learners]

    def step(self, optimisers: list[Adam], i: int, s: Any) -> dict[str, Tensor]:
        return {k: loss.detach() for k, loss in self.learn(self.draw(), optimisers, i).items()}


# ------------------------------------------------------------------------------------------------
# Causal-cHVAE (Ribeiro et al., 2023): a hierarchical VAE, then tuned so that the classifiers agree
# with its counterfactuals. "Parents", pa, is their word for the condition.

MIN_SIGMA = 0.6  # departure: the original lets a pixel's σ fall to almost zero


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

    def __init__(self, layout: Layout, s: vae.Settings) -> None:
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

    def __init__(self, layout: Layout, s: vae.Settings) -> None:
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
        lr = self.s.lr * min((i + 1) / 100, 1, 2 * (1 - i / self.s.steps1))  # as in vae.py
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

    def stages(self, train: Split) -> list[Stage]:
        s, train = self.s, train.to(self.tuned.epsilon.device)
        first, second = list(self.mjr.values()), [self.tuned, self.lagrange]
        return [
            Stage("I", first, self.pretrain, lambda: train.draw(s.batch1), s.steps1),
            Stage("II", second, self.finetune, lambda: train.draw(s.batch2), s.steps2),
        ]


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
        (*critics, opt_g), decay = optimisers, min(1, 2 * (1 - i / s.steps1))  # as in gan.py
        y, y_hat = to_float(batch.images), nets.generate(batch)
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
        loss_g = loss_g - anti_weight(i, s.steps1) * nets.anti_labeler.loss(y_hat, batch)
        gan.descend(opt_g, loss_g, s.lr_g * decay)
        nets.update_average(i, s.ema)
        return losses | {"loss_g": loss_g}

    def stages(self, train: Split) -> list[Stage]:
        draw, nets = self.batches(train, next(self.parameters()).device), self.mjr
        learners = [nets.D, nets.labeler, nets.anti_labeler, nets.G]
        return [Stage("I", learners, self.learn, draw, self.s.steps1, nets.beta1)]


# ------------------------------------------------------------------------------------------------
# Command line

METHODS = {"naive": Naive, "reweight": Reweighted, "chvae": CausalHVAE, "causalgan": CausalGAN}
OWN_FAMILY = {"chvae": "vae", "causalgan": "gan"}  # whose settings and loop they use


def adapted(s: Any) -> Any:
    """A family's settings, as its baseline takes them."""
    if s.method == "chvae":
        return replace(s, batch1=32, batch2=32)  # the original's
    return replace(s, steps1=s.steps1 + s.steps2, steps2=0)  # one stage, as long as both


def choose_family(argv: list[str] | None) -> str:
    """The family has flags of its own, so it is found before the other flags are read."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--method")
    parser.add_argument("--model", choices=FAMILIES)
    parser.add_argument("--sample", type=Path)
    args, _ = parser.parse_known_args(argv)
    if args.sample:
        return gan.load_checkpoint(args.sample)["settings"]["model"]
    family = OWN_FAMILY.get(args.method, args.model or "gan")
    if args.model not in (None, family):
        raise InputError(f"{args.method} is a {family}, not a {args.model}. Leave --model out.")
    return family


def main(argv: list[str] | None = None) -> None:
    family = FAMILIES[choose_family(argv)]
    about = "Train a baseline, or sample from one."
    parser = argparse.ArgumentParser(description=about, allow_abbrev=False)
    parser.add_argument("--method", choices=METHODS, help="needed for training")
    parser.add_argument("--model", choices=FAMILIES, help="for naive and reweight (default: gan)")
    family.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.sample:
        family.sample(METHODS, args)
    elif args.method:
        s = family.settings_from(args)
        if args.stage1 and args.steps1 is None and args.method != "chvae":
            s = replace(s, steps2=0)  # a finished baseline, to be sampled another way
        args.out = args.out or family.default_folder(s)
        family.experiment(METHODS[args.method], adapted(s), args)
    else:
        parser.error(f"give --method to train ({', '.join(METHODS)}), or --sample RUN")


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes the run.")
