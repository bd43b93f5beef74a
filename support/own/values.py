"""The classes of one attribute, from its cells."""

import math
import re
import unicodedata
from bisect import bisect_left
from collections import Counter

from support.errors import InputError
from support.settings import Reading

MAX_VALUES = 50
GAP = re.compile(
    r"n[./ ]?a|<na>|nan|nat|null|tb[acd]|to ?do|unlabell?ed|#(n/a|\w+(/0)?[!?])|[-–—?*]*"
)
MAYBE_GAP = re.compile(r"none|nil|unk(nown)?|missing|undefined|unspecified|unsure|not \w+(ed|able)")
LIST = re.compile(r".+\|.+|\[.*\]|\{.*\}")


def number(value: str) -> float | None:
    try:
        return float(value) if math.isfinite(float(value)) and "_" not in value else None
    except ValueError:
        return None


def core(value: str) -> str:
    """What spellings of one class share: 1 and 1.0, or bar, BAR, bar. and full-width letters."""
    text = unicodedata.normalize("NFKC", value).casefold()
    if (n := number(text)) is not None:
        return repr(n + 0.0)
    return re.sub(r"(?<=[^\W\d])[-_ ](?=[^\W\d])", " ", text.strip(".,;: '\""))


def in_order(names: set[str]) -> tuple[str, ...]:
    is_numbers = all(number(name) is not None for name in names)
    return tuple(sorted(sorted(names), key=float) if is_numbers else sorted(names))


def classes(attribute: str, cells: list[str], how: Reading) -> dict[str, str | None]:
    """Each cell's class, in its commonest spelling, or None if it names no class."""
    counts, ignored = Counter(cells), set(map(core, how.ignore))
    cores = {cell: core(cell) for cell in counts if cell not in how.classes}
    cores = {
        cell: c
        for cell, c in cores.items()
        if c not in ignored and not GAP.fullmatch(c) and not LIST.fullmatch(c)
    }
    known = set(cores.values())
    negative = [c for c in known if c.startswith("-") and number(c) is not None]
    for cell, c in cores.items():
        parts = set(map(core, re.split(r"\s*[/+&;,]\s*", cell)))
        is_odd_one = negative == [c] and len(known) > 2 and re.fullmatch(r"-(1|9+)\.0", c)
        if MAYBE_GAP.fullmatch(c) or is_odd_one or len(parts) > 1 and parts <= known:
            raise InputError(
                f"{attribute} is {cell!r} in {counts[cell]:,} rows, which may be no class. "
                "Give it to --ignore to leave them out, or to --classes to keep them."
            )
    spelling: dict[str, str] = {}
    for cell in sorted(
        cores, key=lambda v: (0 if number(v) is not None else -counts[v], len(v), v)
    ):
        spelling.setdefault(cores[cell], cell)
    return {v: v if v in how.classes else spelling.get(cores.get(v, "")) for v in counts}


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


def check(attribute: str, names: tuple[str, ...]) -> None:
    if len(names) < 2:
        raise InputError(f"{attribute} is {names[0]!r} in every row that is left. It needs two.")
    if len(names) > MAX_VALUES:
        words = [name for name in names if number(name) is None]
        remedy = "Name a column of categories, or cut numbers into ranges with --bins."
        if 0 < len(words) <= 5:
            remedy = f"To cut it into ranges, give --bins and --ignore {' '.join(words)}."
        raise InputError(
            f"{attribute} has {len(names):,} values, of at most {MAX_VALUES}. {remedy}"
        )
