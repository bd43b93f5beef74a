"""The device that a command works on, and how it is set to work fast."""

import argparse
import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from support.errors import InputError
from support.settings import default_data_dir

import torch
from torch import nn


@cache
def fault_of(card: int) -> str | None:
    """is_available says yes to a card that is full, or that this torch has no kernels for."""
    try:
        torch.ones(1, device=f"cuda:{card}").add(1).item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def cards() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # trouble_with_card says it, with the remedy
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def is_busy(card: int) -> bool:
    return any(word in (fault_of(card) or "") for word in ("out of memory", "busy"))


def nvidia_smi(fields: str) -> str:
    """What the driver says of the first card, or nothing if there is none."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return answer.stdout.partition("\n")[0]


def trouble_with_card() -> str | None:
    """If the machine has an NVIDIA card that torch cannot use: the cause and the remedy."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or any(not fault_of(card) or is_busy(card) for card in range(cards())):
        return None
    if not (card := nvidia_smi("name,driver_version")):
        return None
    pip = f"{sys.executable} -m pip install uv && {sys.executable} -m uv pip install --reinstall"
    return (
        f"torch {torch.__version__} cannot run on this card and driver: {card}. Update the driver, "
        f"or install the build that fits it: {pip} --torch-backend auto torch torchvision"
    )


def device_named(text: str) -> torch.device:
    """By default, the first card that works. A busy card is no reason to spend weeks on a CPU."""
    has_mps = torch.backends.mps.is_available()
    if text == "cpu" or text in ("auto", "mps") and has_mps:
        return torch.device("cpu" if text == "cpu" else "mps")
    named = [card for card in range(cards()) if text in ("auto", "cuda", f"cuda:{card}")]
    for card in named:
        if not fault_of(card):
            return torch.device("cuda", card)
    if busy := list(filter(is_busy, named)):
        raise InputError(f"cuda:{busy[0]}: {fault_of(busy[0])}. Free it, or give --device cpu.")
    trouble = trouble_with_card()
    if text != "auto":
        present = [*(f"cuda:{card}" for card in range(cards())), *["mps"] * has_mps, "cpu"]
        raise InputError(f"torch finds no {text}. {trouble or 'Use one of: ' + ', '.join(present)}")
    if trouble:
        print(f"warning: using the CPU, since {trouble}", file=sys.stderr)
    return torch.device("cpu")


def parse_with_machine(parser: argparse.ArgumentParser, argv: list[str] | None) -> Any:
    """A tool's own flags, with --device and --data-dir."""
    add = parser.add_argument
    add("--device", default="auto", help="default: a GPU if there is one")
    add("--data-dir", type=Path, default=default_data_dir(), help="downloads and caches")
    args = parser.parse_args(argv)
    args.device, args.data_dir = device_named(args.device), args.data_dir.expanduser()
    return args


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return "Apple GPU (MPS)" if device.type == "mps" else cpu


def seed(n: int, device: torch.device | str) -> None:
    """The CPU and this device. torch.manual_seed would reset the caller's other cards too."""
    torch.default_generator.manual_seed(n)
    if (device := torch.device(device)).type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(n)
    elif device.type == "mps":
        torch.mps.manual_seed(n)


def require_usual_modes(to_train: bool = False) -> None:
    """torch's own switches, under which the results would be others, or a traceback."""
    if torch.get_default_dtype() != torch.float32:
        raise InputError("ProReGen works in float32. Call torch.set_default_dtype(torch.float32).")
    if to_train and (torch.is_inference_mode_enabled() or not torch.is_grad_enabled()):
        raise InputError("training needs gradients. Call it outside no_grad and inference_mode.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Afterwards what was frozen is still frozen."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.compiler.set_stance("force_eager"):  # other batch sizes are not worth compiling
        yield
    for module, mode in modes.items():
        module.training = mode


def place(model: nn.Module, device: torch.device) -> None:
    # Channels last is faster on a CPU. On CUDA, GroupNorm would copy it to and fro.
    order = torch.channels_last if device.type == "cpu" else torch.preserve_format
    model.to(device, memory_format=order)  # type: ignore[call-overload]


def compile_networks(model: nn.Module) -> None:
    """Its outermost networks, in place, so that the weights keep their names."""
    for part in model.children():
        if type(part).forward is nn.Module.forward:  # it only holds networks
            compile_networks(part)
        else:
            part.compile(mode="default")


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
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    name, value = "fp32_precision", "tf32" if is_on else "ieee"
    with switched(matmul, name, value), switched(conv, name, value):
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
