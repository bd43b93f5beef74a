"""From a model's sampling function to images."""

from collections.abc import Callable

import torch
from torch import Tensor

import data
from data import Dataset, InputError, Labels, Split

Sampler = Callable[[Labels], Tensor]  # labels to images (N, C, H, W) in [-1, 1], from torch's RNG


@torch.no_grad()
def generate(sampler: Sampler, labels: Labels, seed: int, device: torch.device) -> Split:
    """Samples become uint8 here, so what is scored is what is saved."""
    torch.manual_seed(seed)
    images = []
    for start in range(0, len(labels), 250):
        y = sampler(labels[start : start + 250].to(device))
        if not y.isfinite().all():
            raise InputError("the model draws non-finite pixels. Train again with another --seed.")
        images.append(data.to_uint8(y).cpu())
    return Split(labels.x1, labels.x2, labels.extra, torch.cat(images))


def every_pair(dataset: Dataset, times: int) -> Labels:
    layout = dataset.layout
    return data.asking_for(layout, torch.arange(layout.n1 * layout.n2).repeat_interleave(times))


def draw_cells(sampler: Sampler, dataset: Dataset, seed: int, device: torch.device) -> Tensor:
    """(n1, n2, C, H, W): an image of each pair. Columns share a seed, so a row shares noise."""
    labels, n2 = every_pair(dataset, 1), dataset.layout.n2
    columns = [generate(sampler, labels[labels.x2 == x2], seed, device).images for x2 in range(n2)]
    return torch.stack(columns, dim=1)
