"""A method of one's own, in a few lines: ProReGen with a residual inside the frozen VAE as well.

A head on the finished image can change a colour, but it cannot turn one digit into another. The
paper's conclusion proposes a residual in the latent space for that. Here γ is also added, through
a linear layer, to the first layer of the frozen decoder and the last hidden one of the encoder.

    python -m beyond.latent --corr 0.99 --swap      # x1 is the colour, and x2 the digit
    python -m beyond.latent --stage1 RUN            # on the backbone of vae.py

It uses only what docs/usage.md offers to anybody, so a copy of it can live in any folder.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import metrics
import vae
from data import Labels, Layout
from metrics import II

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class Settings(vae.Settings):
    method: str = "latent"  # its name in folders, tables and pictures
    latent_boost: II[float] = 10.0  # the two layers learn this many times as fast as the heads


def preset(name: str, dataset: str) -> Settings:
    return replace(Settings(**asdict(vae.preset(name, dataset))), method=Settings.method)


class Model(vae.ProReGen):
    s: Settings

    def heads(self, layout: Layout, s: Any) -> nn.ModuleDict:
        """Stage II trains all of these, and nothing else."""
        heads = super().heads(layout, s)
        # Each is as wide as the frozen layer that it is added to.
        for name, width in ("into_G", 128), ("into_E", s.hidden):
            heads[name] = shift = nn.Linear(layout.n2, width, bias=False)
            nn.init.zeros_(shift.weight)  # at first the backbone is as it was
        return heads

    def adding(self, name: str, layer: nn.Module, x: Labels) -> RemovableHandle:
        """Within a `with`, the layer's output is shifted. Where γ is 0, so is the shift."""
        shift = self.s.latent_boost * self.res[name](vae.residual(self.m, x))  # (B, width)
        return layer.register_forward_hook(lambda layer, inputs, output: output + shift)

    def decode(self, z: Tensor, x: Labels) -> Tensor:
        with self.adding("into_G", self.mjr.G.layers[0], x):
            return super().decode(z, x)

    def encode(self, y: Tensor, x: Labels) -> Tensor:
        with self.adding("into_E", self.mjr.E.from_y, x):
            return super().encode(y, x)

    def sample(self, x: Labels) -> Tensor:
        with self.adding("into_G", self.mjr.G.layers[0], x):
            return super().sample(x)


SCRIPT = metrics.Script(preset, Model, vae.train)  # the loss and both loops are vae.py's

if __name__ == "__main__":
    metrics.exit_on_error(SCRIPT.main)
