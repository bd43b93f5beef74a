"""The lines that run_all.sh lists, read back as the runs that they stand for."""

import re
import shlex
from dataclasses import asdict
from functools import cache
from typing import Any

from beyond import continuous, plus, published
from support import flags, runs
from support.settings import Options, settled
from tools import scripts
from tools.rows import Experiment, experiment_of


@cache
def parser() -> Any:
    kinds = (family.Settings for family in plus.FAMILIES.values())
    return flags.parser_for("", Options, continuous.Settings, *published.SETTINGS, *kinds)


def command_of(line: str) -> str:
    """The command of the run that a line trains or scores, without its source of a stage I."""
    return re.split(r" --stage1 | --where", line.removeprefix("run=$("))[0]


def needed_by(line: str) -> str | None:
    """The command of the first wave whose run this line starts from."""
    found = re.search(r"\$\((.*?) --where\)", line)
    return found[1] if found else None


def settings_of(line: str) -> Any:
    """Those of a new run, whatever runs/ holds."""
    name, *words = (word for word in shlex.split(command_of(line))[1:] if word != "-m")
    values = vars(parser().parse_args(words))
    script = scripts.named(name.removesuffix(".py").removeprefix("beyond."), values)
    _, given = flags.checked(values, script.options, type(script.preset("small", "cmnist")))
    usual = script.preset(given.get("preset", "small"), given.get("dataset", "cmnist"))
    return settled(runs.settings_from(usual, given))


def run_of(line: str) -> tuple[Experiment, int]:
    """A line's experiment and its seed."""
    s = settings_of(line)
    return experiment_of({"format": runs.FORMAT, "settings": asdict(s)}), s.seed
