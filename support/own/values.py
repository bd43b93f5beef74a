"""The classes of one attribute, from its cells."""

import re
from bisect import bisect_left
from collections import Counter

from support.errors import InputError
from support.flags import as_number, core
from support.settings import Reading

MAX_VALUES = 50
GAP = re.compile(
    r"n[./ ]?a|<na>|nan|nat|null|tb[acd]|to ?do|unlabell?ed|#(n/a|\w+(/0)?[!?])|[-–—?*]*"
)
MAYBE_GAP = re.compile(r"none|nil|unk(nown)?|missing|undefined|unspecified|unsure|not \w+(ed|able)")
LIST = re.compile(r".+\|.+|\[.*\]|\{.*\}")


def in_order(names: set[str]) -> tuple[str, ...]:
    is_numbers = all(as_number(name) is not None for name in names)
    return tuple(sorted(sorted(names), key=float) if is_numbers else sorted(names))


def doubt(attribute: str, cell: str, n: int) -> InputError:
    return InputError(
        f"{attribute} is {cell!r} in {n:,} rows, which may be no class. "
        "Give it to --ignore to leave them out, or to --classes to keep them."
    )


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
    negative = [c for c in known if c.startswith("-") and as_number(c) is not None]
    for cell, c in cores.items():
        parts = set(map(core, re.split(r"\s*[/+&;,]\s*", cell)))
        is_odd_one = negative == [c] and len(known) > 2 and re.fullmatch(r"-(1|9+)\.0", c)
        if MAYBE_GAP.fullmatch(c) or is_odd_one or len(parts) > 1 and parts <= known:
            raise doubt(attribute, cell, counts[cell])
    spelling: dict[str, str] = {}
    for cell in sorted(
        cores, key=lambda v: (0 if as_number(v) is not None else -counts[v], len(v), v)
    ):
        spelling.setdefault(cores[cell], cell)
    return {v: v if v in how.classes else spelling.get(cores.get(v, "")) for v in counts}


def question(attribute: str, cells: list[str], named: dict, how: Reading) -> None:
    """Ask wherever the number of rows speaks against what `classes` has made of a cell."""
    counts, sizes = Counter(cells), Counter(filter(None, map(named.get, cells)))
    if len(sizes) > MAX_VALUES or how.bins and None not in map(as_number, sizes):
        return
    many = max(5, len(cells) / (5 * len(sizes) + 1))  # a fifth of an average class
    for cell, name in named.items():
        is_answered = cell in how.classes or core(cell) in map(core, how.ignore)
        is_odd = sizes[name] <= 2 if name else cell.isalpha() and counts[cell] >= many
        if is_odd and not is_answered:
            raise doubt(attribute, cell, counts[cell])
        if name and cell not in (name, f"{name}.0") and min(counts[cell], counts[name]) >= many:
            raise InputError(
                f"{attribute} is {name!r} in many rows, and {cell!r} in many others. "
                "If they are one class, spell them alike. If not, give both to --classes."
            )


def in_bins(values: list[str], n: int) -> tuple[list[str], tuple[str, ...]] | None:
    """Each value's quantile, named by its range, and those names in order. Or None, if uncut."""
    if len(set(values)) <= n or any(as_number(value) is None for value in set(values)):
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
        words = [name for name in names if as_number(name) is None]
        remedy = "Name a column of categories, or cut numbers into ranges with --bins."
        if 0 < len(words) <= 5:
            remedy = f"To cut it into ranges, give --bins and --ignore {' '.join(words)}."
        raise InputError(
            f"{attribute} has {len(names):,} values, of at most {MAX_VALUES}. {remedy}"
        )
