"""The settings that every run has, and how text becomes a value of one."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from data import InputError, Reading, settled

# Any other number is positive.
MAY_BE_ZERO = (
    "beta",
    "ema",
    "palette",
    "keep",
    "cycle",
    "r1",
    "styles",
    "columns",
    "tint",
    "ema_res",
)


@dataclass(frozen=True)
class RunSettings:
    """Which method learns from which images. A script's Settings adds its networks and rates.

    A released default never changes, since it stands in for what an older run did not record.
    A new recipe goes into the presets.
    """

    method: str = "proregen"
    model: str = ""
    dataset: str = "cmnist"
    corr: float | str = 0.99
    attributes: tuple[str, str] | None = None  # these two are for a folder of own images
    size: int | None = None
    swap: bool = False  # appendix F's ablation: x1 and x2 change places
    unseen: float | None = None  # the share of rare pairs that training never meets
    preset: str = "small"
    seed: int = 0
    _: KW_ONLY  # how a folder is read, as in imagesets.base.Reading
    labels: str | None = None
    file_column: str | None = None
    ignore: tuple[str, ...] = ()
    group: str | None = None
    bins: int | None = None
    skip_unreadable: bool = False
    reader: int = 1
    evenness: float = 1.0  # for re-weighting: an image's chance is its pair's count to minus this


def new_dataset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that name the images of a new run, from those that were given."""
    usual = asdict(RunSettings()) | {"corr": None, "reader": Reading.reader}
    return settled(usual | dict(given))


def keys_of(kind: type) -> list[str]:
    """The settings that --set takes. The script decides the others."""
    return [field.name for field in fields(kind) if field.name not in ("method", "model", "reader")]


def parse_value(kind: type, key: str, text: str) -> Any:
    hint = get_type_hints(kind)[key]
    if hint is bool or get_origin(hint) is Literal:
        choices = {str(value).lower(): value for value in get_args(hint) or (True, False)}
        if text.lower() not in choices:
            raise InputError(f"--set {key}={text}: choose from {', '.join(choices)}.")
        return choices[text.lower()]
    try:
        value = hint(text)
    except ValueError:
        value = math.nan
    above = 1 if key.startswith("ema") else 2**31
    if not (0 < value < above or (value == 0 and key in MAY_BE_ZERO)):
        what = "a whole number" if hint is int else "a number"
        least = "from 0" if key in MAY_BE_ZERO else "above 0"
        raise InputError(f"--set {key}={text}: give {what} {least} and below {above:,}.")
    return value
