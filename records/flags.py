"""The flags that the scripts share, and the settings that a command line names."""

import argparse
from pathlib import Path

import data
from data import InputError
from records.devices import parse_device
from records.settings import keys_of, parse_value
from scoring.judge import FEATURES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of scoring."""
    add = parser.add_argument
    add("--features", choices=FEATURES, help="for distances (default: oracle; paper: inception)")
    add(
        "--device",
        default="auto",
        type=parse_device,
        help="cpu, cuda or mps (default: a GPU if found)",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_arguments(parser)
    add_arguments(parser)
    add, count = parser.add_argument, data.whole_number
    add("--steps1", type=count(0), help="steps of stage I (default: the preset's)")
    add("--steps2", type=count(0), help="steps of stage II. More of them carry a run on")
    add("--samples", type=count(1, data.MAX_SAMPLES), help="default: the preset's; --sample: 100")
    add("--set", nargs="+", action="extend", metavar="KEY=VALUE", help="any field of Settings")
    add("--stage1", type=Path, metavar="RUN", help="take stage I, and its data, from this run")
    add("--compile", action="store_true", help="CUDA: a step as one graph. CPU: torch.compile")
    add("--out", type=Path, help="default: a folder under runs/; --sample: samples/")
    add("--sample", type=Path, metavar="RUN", help="do not train: draw from this finished run")
    add("--x1", help="with --sample: the value of x1 (default: each in turn)")
    add("--x2", help="with --sample: the value of x2 (default: each in turn)")
    add("--balance", action="store_true", help="with --sample: draw what evens the set out")


def parse_guidance(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) > 100:
        raise argparse.ArgumentTypeError(f"give a number from 0 to 100, not {text}")
    return float(text) or 1.0  # people turn it off with 0 as often as with 1


def add_diffusion_arguments(parser: argparse.ArgumentParser, levels: int) -> None:
    add, count = parser.add_argument, data.whole_number(1, levels)
    add("--sample-steps", type=count, help=f"{levels}: ancestral sampling. Fewer: DDIM")
    add("--guidance", type=parse_guidance, help="classifier-free; try 2 (default: 1, which is off)")


def command_line(description: str) -> argparse.ArgumentParser:
    """The flags that every script has. One that names a setting must default to None."""
    parser = argparse.ArgumentParser(description=description)
    add_run_arguments(parser)
    parser.set_defaults(**dict.fromkeys(data.CHOSEN_BY))
    return parser


def given_settings(parser: argparse.ArgumentParser, args: argparse.Namespace, kind: type) -> dict:
    keys = keys_of(kind)
    given = {key: value for key, value in vars(args).items() if key in keys and value is not None}
    for assignment in args.set or ():
        key, has_value, text = assignment.partition("=")
        if key not in keys or not has_value:
            raise InputError(f"--set {assignment}: write KEY=VALUE, with one of {', '.join(keys)}.")
        if hasattr(args, key) and not isinstance(getattr(kind, key), bool):  # its flag checks it
            flag = "--" + key.replace("_", "-")
            words = (
                [flag, *text.split(",")] if key in ("attributes", "ignore") else [f"{flag}={text}"]
            )
            value = getattr(parser.parse_args(words), key)
        else:
            value = parse_value(kind, key, text)
        if given.setdefault(key, value) != value:
            raise InputError(f"{key} is given as both {given[key]} and {value}. Give it once.")
    return data.tidied(given)
