"""Drawing images from a model. The labels, and the images that come back, are data.py's types."""

from collections.abc import Callable
from itertools import product
from typing import Any

from support import devices, show
from support.capture import captured
from support.errors import InputError

import torch
from PIL import Image
from torch import Tensor

Sampler = Callable[[Any], Tensor]  # labels to images (N, C, H, W) in [-1, 1], from torch's RNG


@torch.no_grad()
def generate(sampler: Sampler, labels: Any, seed: int, device: torch.device) -> Any:
    """Samples become uint8 here, so what is scored is what is saved."""
    devices.seed(seed, device)
    images = []
    for start in range(0, len(labels), 250):
        y = sampler(labels[start : start + 250].to(device))
        if not y.isfinite().all():
            raise InputError("the model draws non-finite pixels. Train again with another --seed.")
        images.append(show.to_uint8(y).cpu())
    return labels.showing(torch.cat(images))


def as_one_graph(sampler: Sampler, device: torch.device) -> Sampler:
    replay = captured(lambda x: {"y": sampler(x)}, device)
    return lambda x: replay(x)["y"]


def draw_grid(sampler: Sampler, dataset: Any, seed: int, device: torch.device) -> Image.Image:
    """A row for each x1 and a column for each x2. With few pairs, each has a row of its own."""
    layout, labels = dataset.layout, dataset.layout.every_pair(1)
    if len(labels) > 9:  # the columns share a seed, so a row shares its noise
        columns = [labels[labels.x2 == x2] for x2 in range(layout.n2)]
        cells = torch.stack([generate(sampler, x, seed, device).images for x in columns], dim=1)
        title = "Rows: {}. Columns: {}.".format(*show.legible(layout.attributes))
        return show.labelled(cells, layout.words(0), layout.words(1), title)
    drawn = generate(sampler, layout.every_pair(7), seed, device).images
    drawn = drawn.unflatten(0, (len(labels), 7))
    real, pair = torch.full_like(drawn[:, :3], 255), layout.pair(dataset.train)
    rows = (turn := layout.turn(dataset.train)) < 3  # white where a pair has fewer
    real[pair[rows], turn[rows]] = dataset.train.images[rows]
    names = [f"({x1}, {x2})" for x1, x2 in product(layout.words(0), layout.words(1))]
    title = "Rows: ({}, {}).".format(*show.legible(layout.attributes))
    return show.labelled(torch.cat([drawn, real], 1), names, ["drawn"] * 7 + ["real"] * 3, title)
