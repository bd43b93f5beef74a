"""The classifier that says what an image shows. It only judges: no model ever learns from it."""

from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from data import Dataset, Layout
from imagesets.files import cached

DIGIT_SIZE = 28  # anything larger is taken for photos, which need a deeper oracle for longer
ORACLE_VERSION = 1  # part of the cache's name: raise it when the network or its training changes


class Oracle(nn.Module):
    """Names both attributes. It meets each pair equally often, so neither gives away the other."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        convs = [(32, 5, 2), (64, 3, 2), (128, 3, 2)]  # channels, kernel and stride: to 4 × 4
        if layout.size > DIGIT_SIZE:  # at 32 pixels the first keeps them all, to tell noises apart
            convs = [(32, 3, layout.size // 32), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 2)]
        c_in = layout.channels
        for c_out, kernel, stride in convs:
            conv = nn.Conv2d(c_in, c_out, kernel, stride, padding=kernel // 2, bias=False)
            layers, c_in = [*layers, conv, nn.BatchNorm2d(c_out), nn.ReLU()], c_out
        self.features = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 16, 128), nn.ReLU())
        self.x1, self.x2 = nn.Linear(128, layout.n1), nn.Linear(128, layout.n2)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(y)  # (B, 128)
        return self.x1(features), self.x2(features)


class SecondOracle(Oracle):
    """Another design, to show how far a score depends on its judge: it pools where the first
    strides, and averages its last map where the first reads every place of it."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.features = nn.Sequential()
        for c_in, c_out in pairwise([layout.channels, 16, 32, 64, 128]):
            conv = nn.Conv2d(c_in, c_out, 3, padding=1, bias=False)
            pool = nn.MaxPool2d(2, ceil_mode=True) if c_out < 128 else nn.AdaptiveAvgPool2d(1)
            self.features.extend([conv, nn.BatchNorm2d(c_out), nn.SiLU(), pool])
        self.features.append(nn.Flatten())


def oracle_steps(dataset: Dataset) -> int:
    steps = len(dataset.oracle_train) // 5 + 50  # about a dozen passes
    return min(steps, 6000 if dataset.layout.size > DIGIT_SIZE else 2000)


def train_oracle(dataset: Dataset, device: torch.device, second: bool = False) -> dict[str, Tensor]:
    print("Training the oracle, once for this dataset", flush=True)
    torch.manual_seed(int(second))
    oracle = (SecondOracle if second else Oracle)(dataset.layout).to(device)
    train = dataset.oracle_train.to(device)
    steps, chance = oracle_steps(dataset), 1 / dataset.layout.counts(train)[train.x1, train.x2]
    is_even = bool(chance.min() == chance.max())
    optimiser = torch.optim.AdamW(oracle.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for i in range(1, steps + 1):
        batch = train.draw(64) if is_even else train[chance.multinomial(64, replacement=True)]
        shifted = batch.images.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(2, 3))
        logits1, logits2 = oracle(data.to_float(shifted))
        optimiser.zero_grad()
        (F.cross_entropy(logits1, batch.x1) + F.cross_entropy(logits2, batch.x2)).backward()
        optimiser.step()
        schedule.step()
        if i % 250 == 0 or i == steps:
            print(f"oracle {i}/{steps}", flush=True)
    return oracle.cpu().state_dict()


def load_oracle(
    dataset: Dataset, data_dir: Path, device: torch.device, second: bool = False
) -> Oracle:
    train, oracle = dataset.oracle_train, (SecondOracle if second else Oracle)(dataset.layout)
    name = "second-oracle" if second else "oracle"
    path = data_dir / "cache" / f"{name}{ORACLE_VERSION}-{oracle_steps(dataset)}"
    sources = [train.images, train.x1, train.x2]
    oracle.load_state_dict(cached(path, sources, lambda: train_oracle(dataset, device, second)))
    return oracle.to(device).eval()
