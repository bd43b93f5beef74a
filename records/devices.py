"""The device that a command works on, and how it is set to work fast."""

import argparse
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch


@cache
def cuda_works() -> bool:
    """is_available says yes to a card that this build of torch has no kernels for."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # trouble_with_card says it, with the remedy
            return torch.cuda.is_available() and bool(torch.ones(1, device="cuda") + 1 == 2)
    except RuntimeError:
        return False


def trouble_with_card() -> str | None:
    """If the machine has an NVIDIA card that torch cannot use: the cause and the remedy."""
    if cuda_works() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
        if answer.returncode:  # an old driver does not know compute_cap
            query[1] = query[1].removesuffix(",compute_cap")
            answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        name, driver, *rest = answer.stdout.splitlines()[0].split(", ")
        major, capability = int(driver.split(".")[0]), float(rest[0]) if rest else 0.0
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return None
    install = (
        f"{sys.executable} -m pip install uv && {sys.executable} -m uv pip install --reinstall "
        "--torch-backend {} torch torchvision"
    )
    if major >= 580 and capability >= 7.5:
        remedy = "Check that the card is free, and else run: " + install.format("cu130")
    elif major >= 525 and capability < 10:
        remedy = "Install the build for CUDA 12.6: " + install.format("cu126")
    else:
        remedy = "Update the driver to 580 or later, and run this again."
    return f"torch {torch.__version__} cannot run on the {name} with driver {driver}. {remedy}"


def parse_device(text: str) -> torch.device:
    """The type of --device."""
    if text == "cpu":
        return torch.device("cpu")
    present = (
        ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] if cuda_works() else []
    )
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    trouble = trouble_with_card()
    if text == "auto":
        if trouble:
            print(f"warning: using the CPU, since {trouble}", file=sys.stderr)
        return torch.device(present[0])
    if text not in present:
        remedy = trouble or f"Use one of: {', '.join(present)}"
        raise argparse.ArgumentTypeError(f"torch finds no {text}. {remedy}")
    return torch.device(text)


@contextmanager
def switched(switch: Any, name: str, value: object) -> Iterator[None]:
    was = getattr(switch, name)
    setattr(switch, name, value)
    try:
        yield
    finally:
        setattr(switch, name, was)


@contextmanager
def tf32(is_on: bool) -> Iterator[None]:
    """Whether CUDA may round the products of matrices and convolutions to ten bits."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    name, value = "fp32_precision", "tf32" if is_on else "ieee"
    if conv := getattr(cudnn, "conv", None):  # from torch 2.9, which warns of the older switches
        with switched(matmul, name, value), switched(conv, name, value):
            yield
    else:
        with switched(matmul, "allow_tf32", is_on), switched(cudnn, "allow_tf32", is_on):
            yield


@contextmanager
def at_full_speed(device: torch.device) -> Iterator[None]:
    """For training, whose shapes never change. The caller's own switches come back afterwards."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), switched(torch.backends.cudnn, "benchmark", True), tf32(True):
        yield


def half_precision(device: torch.device) -> AbstractContextManager:
    """bf16, on the cards that have it. A CUDA graph cannot hold autocast's cache."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)
    return nullcontext()
