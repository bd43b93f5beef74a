"""Runs of formats 1 and 2. This reads them, and does nothing else: none of it trains.

A stage I of theirs fits today's backbones. Their stage II, their diffusion sampler and their way
to read a folder of images stand here.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import baselines
import ddpm
import gan
import vae
from beyond import edit, published
from beyond.old_folders import read_folder as read_folder
from data import Labels, Layout
from support.flags import Values
from support.runs import Record, stage_one
from support.settings import choice_of, marked

# What a run had, if it was made before the setting was.
UNRECORDED = {"two_colours": False, "styles": 0, "spread": 1.0, "columns": 0, "padding": "zeros"}
UNRECORDED |= {"variant": "paper", "head_blocks": 2, "additive": False, "evenness": 1.0}

# ------------------------------------------------------------------------------------------------
# Records


def preset_for(s: Values) -> Any:
    """Today's settings for a stored run's script, preset and dataset."""
    if s["method"] != "proregen":
        return baselines.script(s["method"], s["model"]).preset(s["preset"], s["dataset"])
    return (baselines.FAMILIES | {"edit": edit})[s["model"]].preset(s["preset"], s["dataset"])


def has_old_heads(s: Values) -> bool:
    return s["method"] == "proregen" and s["model"] != "edit"


def in_todays_terms(stored: Values) -> Values:
    usual, was = asdict(preset_for(stored)), UNRECORDED | stored | asdict(choice_of(stored))
    return {key: was.get(key, value) for key, value in usual.items()}


def is_outdated(s: Values) -> bool:
    """Whether today's code would train anything else, given these settings."""
    is_plain_gan = s["method"] != "proregen" and s["model"] == "gan" and not s.get("relativistic")
    return not is_plain_gan and s["method"] != "chvae"


def variant_of(s: Values) -> list[str]:
    """What set a run apart then, and has no setting today."""
    return ["plus"] * (s.get("variant") == "plus") + ["single stage"] * s.get("single_stage", False)


def upgraded(state: Record) -> Record:
    as_stored = {key: state[key] for key in ("format", "settings")}
    s, weights = in_todays_terms(state["settings"]), dict(state["weights"])
    for name in [name for name in weights if name.endswith("net.position")]:  # one in each U-Net
        gate = name.replace("position", "gate.0")  # it had none, which is one that stays shut
        weights[f"{gate}.weight"] = torch.zeros(s["fold"] ** 2, s["width"], 1, 1)
        weights[f"{gate}.bias"] = torch.zeros(s["fold"] ** 2)
    return state | {"settings": s, "weights": weights, "as_stored": as_stored}


def resumed(state: Record, given: Values) -> Record:
    """An unfinished run goes on under today's code. ProReGen's begins its stage II again."""
    was, s = state["as_stored"]["settings"], state["settings"]
    state = {key: value for key, value in state.items() if key != "as_stored"}
    if not has_old_heads(s):
        return state
    usual = preset_for(s)
    s = s | {key: given.get(key, getattr(usual, key)) for key in marked(usual, "stage II")}
    step = min(state["step"], s["steps1"])
    state |= {"settings": s, "weights": stage_one(state), "only_stage1": True, "step": step}
    state["log"] = [row for row in state["log"] if row["step"] <= step]
    return state | ({"optimisers": []} if was.get("single_stage") else {})


# ------------------------------------------------------------------------------------------------
# Networks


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
        out = super().forward(y_mjr, gamma, x)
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
        out = net(y_t, t, x)
        out = out if s.guidance == 1 else torch.lerp(net(y_t, t, x, keep=0), out, s.guidance)
        return ddpm.clean_image(out, y_t, t, s).clamp(-1, 1)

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


class OldDiffusion(published.Diffusion):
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


def network(state: Record, todays: Callable[[Layout, Any], nn.Module]) -> tuple[Any, Record]:
    """A model that draws what the run did, and the state without its stage II's critic."""
    layout, was = Layout(**state["layout"]), state["as_stored"]["settings"]
    s: Any = SimpleNamespace(**UNRECORDED | was | state["settings"])
    if not has_old_heads(was):
        return (OldNaiveDiffusion if s.model == "ddpm" else todays)(layout, s), state
    is_plus = s.variant == "plus"
    model: Any
    if s.model == "ddpm":
        model = (PlusDiffusion if is_plus else OldDiffusion)(layout, s)
    elif s.model == "vae":
        model = vae.ProReGen(layout, s)
        model.res = nn.ModuleDict({"G": Head(layout, s)})
    else:
        model = (PlusGan if is_plus else gan.ProReGen)(layout, s)
        head = PlusHead(layout, has_shift=True) if is_plus else Head(layout, s)
        model.res = gan.GAN(head, nn.Identity())
    weights = state["weights"].items()
    kept = {name: w for name, w in weights if not name.startswith(("res.D.", "res.E."))}
    return model, state | {"weights": kept}
