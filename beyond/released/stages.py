"""The first release's Stage objects, over today's steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam

import baselines
import ddpm
import gan
import vae
from beyond import ablations, plus, variants
from data import Layout, Split

HEAD_ABLATIONS = ("m_error", "head_blocks", "additive")
Losses = dict[str, Tensor]


def adams(nets: list[nn.Module], beta1: float) -> list[Adam]:
    fused = not next(nets[0].parameters()).is_meta
    nets = [net.train().requires_grad_(True) for net in nets]
    return [Adam(net.parameters(), betas=(beta1, 0.99), fused=fused) for net in nets]


def detached(losses: Losses) -> Losses:
    return {name: loss.detach() for name, loss in losses.items()}


@dataclass(frozen=True)
class VAEStage:
    name: str
    model: Any  # what the loss runs through
    learner: Any  # the part of it that is not frozen
    draw: Callable[[], Split]
    steps: int

    def begin(self) -> list[Adam]:
        self.model.eval().requires_grad_(False)
        return adams([self.learner], 0.9)

    def step(self, optimisers: list[Adam], i: int, s: Any) -> Losses:
        lr = self.learner.lr * vae.schedule(i, self.steps)
        return detached(vae.step(self.model, self.draw(), optimisers[0], lr, s))


@dataclass(frozen=True)
class DMStage(VAEStage):
    loss: Callable[..., Tensor] = ddpm.denoising_loss

    def step(self, optimisers: list[Adam], i: int, s: Any) -> Losses:
        if i == 0 and s.warm_start and type(self.model) is ddpm.ProReGen:
            self.model.copy_backbone()
        loss = self.loss(self.model, self.draw(), s)
        gan.descend(optimisers[0], loss, self.learner.lr * ddpm.schedule(i, self.steps))
        return {"loss": loss.detach()}


class GANStage(VAEStage):
    def begin(self) -> list[Adam]:
        self.model.eval().requires_grad_(False)
        return adams([self.learner.G, self.learner.D], self.learner.beta1)

    def step(self, optimisers: list[Adam], i: int, s: Any) -> Losses:
        (opt_g, opt_d), nets = optimisers, self.learner
        decay = gan.falling(i, self.steps) if self.name == "I" else 1
        rates = nets.lr_g * decay, nets.lr_d * decay
        step: Any = ablations.step if isinstance(self.model, ablations.SingleStage) else gan.step
        losses = step(self.model, self.draw(), opt_g, opt_d, *rates)
        nets.update_average(i, s.ema)
        return detached(losses)


class PlusStage(GANStage):
    R1, SHIFT_COST = plus.R1, plus.SHIFT_COST

    def step(self, optimisers: list[Adam], i: int, s: Any) -> Losses:
        (opt_g, opt_d), decay = optimisers, gan.falling(i, self.steps)
        losses = plus.gan_step(self.model, self.draw(), opt_g, opt_d, decay, i % 4 == 0)
        self.learner.update_average(i, s.ema)
        return detached(losses)


@dataclass(frozen=True)
class BaselineStage:
    name: str
    learners: list[nn.Module]
    learn: Callable[[Split, list[Adam], int], Losses]
    draw: Callable[[], Split]
    steps: int
    beta1: float = 0.9

    def begin(self) -> list[Adam]:
        return adams(self.learners, self.beta1)

    def step(self, optimisers: list[Adam], i: int, s: Any) -> Losses:
        return detached(self.learn(self.draw(), optimisers, i))


def with_own_rate(s: Any) -> Any:
    """plus had its own rate, whatever the settings said, and a batch of at most 16."""
    return replace(s, variant="plus", lr_res=plus.adapted(s).lr_res, batch2=min(s.batch2, 16))


class PlusGAN(plus.PlusGAN):
    def __init__(self, layout: Layout, s: gan.Settings) -> None:
        super().__init__(layout, with_own_rate(s))


class PlusDM(plus.PlusDM):
    def __init__(self, layout: Layout, s: ddpm.Settings) -> None:
        super().__init__(layout, with_own_rate(s))


def build(layout: Layout, s: Any) -> Any:
    if s.variant == "plus":
        return {"gan": PlusGAN, "ddpm": PlusDM}[s.model](layout, s)
    return variants.recipe(s)[0](layout, s)


def stages(model: Any, train: Split) -> list[Any]:
    """What model.stages(train) returns."""
    s, mjr, device = model.s, model.mjr, next(model.parameters()).device
    stage = {"vae": VAEStage, "gan": GANStage, "ddpm": DMStage}[s.model]
    if isinstance(model, baselines.CausalHVAE):
        draw, tuned = train.to(device).draw, [model.tuned, model.lagrange]
        return [
            BaselineStage("I", [*mjr.values()], model.pretrain, partial(draw, s.batch1), s.steps1),
            BaselineStage("II", tuned, model.finetune, partial(draw, s.batch2), s.steps2),
        ]
    if isinstance(model, baselines.CausalGAN):
        nets, batches = [mjr.D, mjr.labeler, mjr.anti_labeler, mjr.G], model.batches(train, device)
        return [BaselineStage("I", nets, model.learn, batches, s.steps1, mjr.beta1)]
    if isinstance(model, baselines.Naive):
        return [stage("I", mjr, mjr, model.batches(train, device), s.steps1)]

    is_majority = model.layout.is_majority(train)
    model.m.copy_(gan.fit_m(train[is_majority], model.layout))
    majority, minority = train[is_majority].to(device), train[~is_majority].to(device)
    if getattr(s, "m_error", 0):  # gan.ProReGen itself made this error
        model.gamma = partial(ablations.WrongM.gamma, model)
    if isinstance(model, ablations.SingleStage):
        model.n = model.rare_rows(majority, minority)
        mixed = partial(model.draw, majority, minority)
        return [GANStage("I", model, model.as_one(), mixed, s.steps1 + s.steps2)]
    one = stage("I", mjr, mjr, partial(majority.draw, s.batch1), s.steps1)
    few = partial(plus.draw, minority, s.batch2)
    if isinstance(model, plus.PlusGAN):
        return [one, PlusStage("II", model, model.res, few, s.steps2)]
    if isinstance(model, plus.PlusDM):
        return [one, DMStage("II", model, model.res, few, s.steps2, plus.round_trip_loss)]
    return [one, stage("II", model, model.res, partial(minority.draw, s.batch2), s.steps2)]
