"""The values of one attribute: cut into ranges, checked, and warned of."""

import math
import re
from bisect import bisect_left

from .base import InputError

MAX_VALUES = 50
PLACEHOLDERS = {
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "nil",
    "none",
    "unknown",
    "unk",
    "missing",
    "unlabeled",
    "unlabelled",
    "undefined",
    "not available",
    "?",
    "-",
    "--",
}


def number(value: str) -> float | None:
    try:
        return float(value) if math.isfinite(float(value)) else None
    except ValueError:
        return None


def in_bins(values: list[str], n: int) -> tuple[list[str], tuple[str, ...]] | None:
    """Each value's quantile, named by its range, and those names in order. Or None, if uncut."""
    if len(set(values)) <= n or any(number(value) is None for value in set(values)):
        return None
    ordered = sorted(values, key=lambda value: (float(value), value))
    edges = [float(ordered[max(len(ordered) * k // n - 1, 0)]) for k in range(1, n)]
    bins: dict[int, list[str]] = {}  # equal numbers stay together, so there can be fewer than n
    for value in ordered:
        bins.setdefault(bisect_left(edges, float(value)), []).append(value)
    names = {k: " to ".join(dict.fromkeys([held[0], held[-1]])) for k, held in bins.items()}
    return [names[bisect_left(edges, float(value))] for value in values], tuple(names.values())


def check(attribute: str, first_at: dict[str, str]) -> None:
    """first_at has each value, with the place where it first stands."""
    (value, where), *others = first_at.items()
    if not others:
        raise InputError(f"{where}: {attribute} is {value!r} in every row. It needs two values.")
    if len(first_at) > MAX_VALUES:
        words = [value for value in first_at if number(value) is None]
        remedy = "Name a column of categories, or cut numbers into ranges with --bins."
        if 0 < len(words) <= 5:
            remedy = f"To cut it into ranges, give --bins and --ignore {' '.join(words)}."
        raise InputError(
            f"{where}: {attribute} has {len(first_at):,} values, and the limit is {MAX_VALUES}. "
            + remedy
        )
    spellings: dict[str, str] = {}
    for value, where in first_at.items():
        if (other := spellings.setdefault(value.casefold(), value)) != value:
            raise InputError(
                f"{where}: {attribute} is {value!r}, and {other!r} in {first_at[other]}. "
                "Spell them alike, or tell them apart by more than case."
            )


def doubts(attribute: str, names: tuple[str, ...]) -> list[str]:
    """Warnings of values that are seldom meant as classes, but can be."""
    numbers = [n for n in map(number, names) if n is not None]
    found, by_core = {}, dict[object, str]()
    for name in sorted(names, key=len):
        n = number(name)
        core = n if n is not None else re.sub(r"[\s.,;:!_'\"-]", "", name.casefold())
        if name.casefold() in PLACEHOLDERS:
            found[name] = "a placeholder"
        elif n is not None and n < 0 and len(names) > 2 and sum(m < 0 for m in numbers) == 1:
            found[name] = "a placeholder among the other numbers"
        elif re.search(r"\S\s*[|;,]\s*\S|^\[.*\]$", name) or set(
            re.split(r"\s*[/+& ]\s*", name)
        ) <= set(names) - {name}:
            found[name] = "a list of values"
        elif (other := by_core.setdefault(core, name)) != name:
            found[name] = f"another spelling of {other!r}"
    return [
        f"warning: {attribute} {name!r} looks like {what}, and is taken as a class of its own. "
        "--ignore leaves its rows out."
        for name, what in found.items()
    ]
