"""The stage II networks and the sampler that earlier formats had. They draw, and never train."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import baselines
import ddpm
import gan
import vae
from beyond import plus_ddpm, published
from data import Labels, Layout
from support.runs import Record

import torch
from torch import Tensor, nn

# What a run had, if it was made before the setting was.
UNRECORDED = {"two_colours": False, "styles": 0, "spread": 1.0, "columns": 0, "padding": "zeros"}
UNRECORDED |= {"variant": "paper", "head_blocks": 2, "additive": False, "evenness": 1.0}
UNRECORDED |= {"t_mean": -0.4, "t_std": 1.2, "floor": 0.05}


def has_old_heads(record: Record) -> bool:
    """Whether a stored run's stage II is another than today's."""
    s = record["settings"]
    if record["format"] > 3:
        return False
    if s["method"] != "proregen":
        return s["method"] == "published"
    return s["model"] != "edit" if record["format"] < 3 else s.get("predict", "y") != "y"


# ------------------------------------------------------------------------------------------------
# Format 3


class TanhHead(published.Generating):
    """The published head had a tanh on its residual."""

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        out = published.Head.forward(self, (0.995 * y_mjr).atanh(), gamma, x).tanh()
        return vae.within_range(y_mjr + 2 * out) if self.additive else out


class HiddenGamma(published.Diffusion):
    """Guidance hid γ from the second U-Net, along with x1."""

    def predict(self, y_t: Tensor, t: Tensor, x: Labels, label_mask: Tensor | int = 1) -> Tensor:
        def hide(net: nn.Module, inputs: tuple) -> tuple:
            y_t, t, c, features = inputs
            return y_t, t, c * label_mask, features

        with self.res.register_forward_pre_hook(hide):
            return super().predict(y_t, t, x, label_mask)


class RawOutput(plus_ddpm.Model):
    """The tint and the grain were given the U-Net's ε or v as though it were y."""

    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__(layout, SimpleNamespace(**vars(s) | {"predict": "y"}))  # type: ignore[arg-type]
        self.as_trained = s

    def sample(self, x: Labels) -> Tensor:
        def denoise(y_t: Tensor, t: Tensor, x: Labels, label_mask: int = 1) -> Tensor:
            return ddpm.clean_image(self.predict(y_t, t, x, label_mask), y_t, t, self.as_trained)

        return ddpm.reverse_process(denoise, x, self.layout, self.as_trained)


def of_format_3(layout: Layout, s: Any) -> Any:
    if s.model == "ddpm":
        return (RawOutput if s.method == "plus" else HiddenGamma)(layout, s)
    return with_head(TanhHead(layout, s), layout, s)


def with_head(head: nn.Module, layout: Layout, s: Any) -> Any:
    model: Any = (vae if s.model == "vae" else gan).ProReGen(layout, s)
    model.res = nn.ModuleDict({"G": head}) if s.model == "vae" else gan.GAN(head, nn.Identity())
    return model


# ------------------------------------------------------------------------------------------------
# Formats 1 and 2


class Head(published.Head):
    """It read the backbone's finished image, and along a zigzag's line some learned planes."""

    def __init__(self, layout: Layout, s: Any) -> None:
        widths = published.widths_of(s.head, s.head_blocks)
        wider = replace(layout, x2_names=layout.x2_names + ("",) * s.columns)
        super().__init__(wider, s.head, widths, s.padding)
        self.additive = s.additive
        self.columns = nn.Parameter(torch.zeros(s.columns, 1, layout.size)) if s.columns else None

    def planes(self, gamma: Tensor, x: Labels) -> Tensor:
        along = [] if self.columns is None else [self.columns * (self.layout.across(x).abs() < 1)]
        return torch.cat([super().planes(gamma, x), *along], dim=1)

    def forward(self, y_mjr: Tensor, gamma: Tensor, x: Labels) -> Tensor:
        out = super().forward(y_mjr, gamma, x).tanh()
        return (y_mjr + 2 * out).clamp(-1, 1) if self.additive else out


class PlusHead(nn.Module):
    def __init__(self, layout: Layout, has_shift: bool, width: int = 16) -> None:
        super().__init__()
        self.read = nn.Conv2d(layout.channels, width, 1, bias=False)
        self.write = nn.Conv2d(width, layout.channels, 1, bias=False)
        self.scale = nn.Parameter(torch.zeros(layout.n2, width))
        self.gain = nn.Parameter(torch.zeros(2 * layout.n2, 1))
        self.shift = nn.Parameter(torch.zeros(layout.n2, layout.n1)) if has_shift else None

    def forward(self, y: Tensor, gamma: Tensor) -> Tensor:
        gain = (torch.cat([gamma, -gamma], dim=1).relu() @ self.gain).exp()
        scale = (gain * (gamma @ self.scale))[:, :, None, None]
        return (y + self.write(self.read(y + 1) * scale)).clamp(-1, 1)


PLAIN = ddpm.Settings(predict="y", guidance=1.0, sample_steps=ddpm.T, extrapolate=False)


def ddim(net: Callable[..., Tensor], x: Labels, layout: Layout, s: Any) -> Tensor:
    def denoise(y_t: Tensor, t: Tensor) -> Tensor:
        y = net(y_t, t, x)
        y = y if s.guidance == 1 else torch.lerp(net(y_t, t, x, label_mask=0), y, s.guidance)
        return y.clamp(-1, 1)

    if s.sample_steps == ddpm.T:  # ancestral, as today, but with every guess clamped
        return ddpm.reverse_process(lambda y_t, t, x: denoise(y_t, t), x, layout, PLAIN)
    y_t = torch.randn(len(x), layout.channels, layout.size, layout.size, device=x.x1.device)
    u = torch.linspace(1, 1 / s.sample_steps, s.sample_steps, device=y_t.device)[:, None]
    levels = ((ddpm.T - 1) * u**2).long()
    for t, below in pairwise(levels):
        (signal, noise), (signal_b, noise_b) = map(ddpm.signal_and_noise, (t, below))
        y = denoise(y_t, t)
        y_t = signal_b * y + noise_b * (y_t - signal * y) / noise
    return denoise(y_t, levels[-1])


class OldDiffusion(HiddenGamma):
    def sample(self, x: Labels) -> Tensor:
        return ddim(self.predict, x, self.layout, self.s)


class OldNaiveDiffusion(baselines.Naive):
    def sample(self, x: Labels) -> Tensor:
        return ddim(self.mjr.predict, x, self.layout, self.s)


class PlusDiffusion(ddpm.ProReGen):
    res: Any

    def __init__(self, layout: Layout, s: Any) -> None:
        super().__init__(layout, s)
        self.res = nn.ModuleDict({"G": PlusHead(layout, has_shift=False)})

    def sample(self, x: Labels) -> Tensor:
        return self.res.G(ddim(self.mjr.predict, x, self.layout, self.s), ddpm.residual(self.m, x))


class PlusGan(gan.ProReGen):
    def sample(self, x: Labels) -> Tensor:
        gamma, head = gan.residual(self.m, x), self.res.G_ema
        c = self.mjr.c(x) + gamma @ head.get_parameter("shift")
        return head(self.mjr.G_ema(self.mjr.z(x, self.s.spread), c), gamma)


def of_formats_1_and_2(layout: Layout, s: Any) -> Any:
    is_plus = s.variant == "plus"
    if s.model == "ddpm":
        return (PlusDiffusion if is_plus else OldDiffusion)(layout, s)
    if not is_plus:
        return with_head(Head(layout, s), layout, s)
    model = PlusGan(layout, s)
    model.res = gan.GAN(PlusHead(layout, has_shift=True), nn.Identity())
    return model


# ------------------------------------------------------------------------------------------------
# Any of them


def network(state: Record, todays: Callable[[Layout, Any], nn.Module]) -> tuple[Any, Record]:
    """A model that draws what the run did, and the state without its stage II's critic."""
    layout, was = Layout(**state["layout"]), state["as_stored"]
    s: Any = SimpleNamespace(**UNRECORDED | was["settings"] | state["settings"])
    if not has_old_heads(was):
        return (OldNaiveDiffusion if s.model == "ddpm" else todays)(layout, s), state
    model = (of_format_3 if was["format"] == 3 else of_formats_1_and_2)(layout, s)
    weights = state["weights"].items()
    kept = {name: w for name, w in weights if not name.startswith(("res.D.", "res.E."))}
    return model, state | {"weights": kept}
