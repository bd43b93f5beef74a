"""The device that a command works on."""

import argparse

import torch


def parse_device(text: str) -> torch.device:
    """The type of --device."""
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if torch.cuda.is_available() else ["cpu"]
    if text == "auto":
        return torch.device("cuda" if "cuda" in present else "cpu")
    if text not in present:
        raise argparse.ArgumentTypeError(f"torch finds no {text}. Use one of: {', '.join(present)}")
    return torch.device(text)
