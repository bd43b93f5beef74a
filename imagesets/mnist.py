"""The grey digits that Colored-MNIST and MNIST-Correlation are drawn on."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import MNIST

from .base import Choice, InputError, rank_within
from .files import locked

BUNDLED_DIGITS = Path(__file__).parent.parent / "assets" / "digits.npz"

Digits = tuple[Tensor, Tensor]  # grey images (N, 28, 28) uint8, and their classes (N,)


def mnist(data_dir: Path) -> tuple[Digits, Digits]:
    """MNIST's training and test digits."""
    try:
        with locked(data_dir / "cache" / "mnist.lock"):  # runs that start together wait
            train, test = (MNIST(data_dir, train=part, download=True) for part in (True, False))
    except Exception as error:  # a failed download and a cut file raise many different types
        raise InputError(
            f"MNIST could not be read or downloaded. Put its four unpacked *-ubyte files in "
            f"{data_dir / 'MNIST' / 'raw'}, or empty that folder and go online. "
            "--preset demo needs no download."
        ) from error
    return (train.data, train.targets), (test.data, test.targets)


def bundled_digits() -> tuple[Digits, Digits]:
    """The 5,000 MNIST digits in assets/: 4,000 to train on, and 100 of each class held out."""
    with np.load(BUNDLED_DIGITS) as file:
        grey, digit = torch.from_numpy(file["images"]), torch.from_numpy(file["digits"]).long()
    held = rank_within(digit) < 100
    return (grey[~held], digit[~held]), (grey[held], digit[held])


def digits(choice: Choice) -> tuple[Digits, Digits]:
    return bundled_digits() if choice.demo else mnist(choice.data_dir)
