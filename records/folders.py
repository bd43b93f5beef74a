"""Which folder is a command's own, and whether the run in it agrees with the command."""

import glob
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import data
from records.formats import Checkpoint, load_checkpoint

Values = Mapping[str, Any]  # settings, or some of them

IN_EVERY_NAME = (
    "method",
    "model",
    "dataset",
    "corr",
    "attributes",
    "size",
    "preset",
    "seed",
    "reader",
)


def name_of(s: Values, changed: Collection[str]) -> Path:
    """As in runs/proregen-gan-cmnist-0.99-small-seed0-steps2=300."""
    dataset = data.short_name(s["dataset"], s["attributes"], s["size"])
    parts = [s["method"], s["model"], dataset, str(s["corr"]), s["preset"], f"seed{s['seed']}"]
    for key, value in s.items():
        if key in changed and key not in IN_EVERY_NAME:
            if key in ("labels", "file_column", "ignore", "group"):  # the user's text
                value = hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]
            parts.append(f"{key}={value}")
    return Path("runs", "-".join(parts))


def contradiction(state: Checkpoint, given: Values, defaults: Values) -> str | None:
    """How the given settings differ from a stored run's, if they do."""
    stored, given = {**defaults, **state["settings"]}, dict(given)
    if "summed_from" in state and given.keys() & state["summed_from"].keys():
        total = sum(given.pop(key, usual) for key, usual in state["summed_from"].items())
        if total != stored["steps1"]:
            return f"steps1 + steps2 is {stored['steps1']} there and {total} here"
    for key, value in given.items():
        if (tuple(stored[key]) if isinstance(stored[key], list) else stored[key]) != value:  # JSON
            return f"{key} is {stored[key]} there and {value} here"
    return None


def runs_named_by(s: Values, keys: Collection[str]) -> list[tuple[Path, Checkpoint]]:
    """The runs under runs/ whose names list no settings but these, longest list first.

    A name lists what differed from the preset on the day, so it cannot be worked out again.
    """
    plain, found = name_of(s, ()), []
    for folder in sorted(plain.parent.glob(glob.escape(plain.name) + "*")):
        rest = folder.name.removeprefix(plain.name)
        listed = re.findall(r"-(\w+)=", rest)
        is_named_so = not rest or (listed and rest.startswith(f"-{listed[0]}="))
        if is_named_so and set(listed) <= set(keys) and (folder / "checkpoint.pt").is_file():
            found.append((len(listed), folder))
    found.sort(key=lambda pair: -pair[0])
    return [(folder, load_checkpoint(folder)) for _, folder in found]
