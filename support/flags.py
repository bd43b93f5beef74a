"""Dataclasses as flags. A field's type says what it takes, and its comment is its help.

Text from a shell and values from Python go through the same checks, in `checked`.
"""

import argparse
import inspect
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import Field, fields
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from support.errors import InputError

Values = dict[str, Any]  # by the names of their fields
GROUPS = {  # in the order of --help
    "Choice": "the set",
    "RunSettings": "the model",
    "Options": "what to do with a run",
    "Machine": "the machine",
    "Settings": "networks, rates and steps",
    "Reading": "your own images",
}


def tidy(text: str) -> str:
    """Text that looks the same is the same: one form of each accent, and no stray spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def as_number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) and "_" not in text else None
    except ValueError:
        return None


def core(value: str) -> str:
    """What spellings of one class share: 1 and 1.0, or bar, BAR, bar. and full-width letters."""
    text = unicodedata.normalize("NFKC", value).casefold()
    if (n := as_number(text)) is not None:
        return repr(n + 0.0)
    return re.sub(r"(?<=[^\W\d])[-_ ](?=[^\W\d])", " ", text.strip(".,;: '\""))


def column_name(text: object) -> str:
    return tidy(str(text)).casefold().replace(" ", "_")


def number(low: float, high: float = 2**31 - 1, kind: type = int) -> Callable[[Any], Any]:
    def parse(text: Any) -> Any:
        try:
            value = kind(str(text))
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            what = "a whole number" if kind is int else "a number"
            raise ValueError(f"give {what} from {low:,} to {high:,}.")
        return value

    return parse


def share(given: Any) -> float:
    text = str(given)
    try:  # in decimal, so that 99.9% and 0.999 are the same number and name the same run
        value = float(Decimal(text[:-1]) / 100 if text.endswith("%") else text)
    except (ValueError, ArithmeticError):
        value = -1
    if not 0 <= value <= 1:
        raise ValueError("that is not a share. Write one as in 0.99 or 99%.")
    return value


# A plain int or float is above zero. These may be zero too, and the last may be negative.
Count = Annotated[int, number(0)]
Weight = Annotated[float, number(0, kind=float)]
Share = Annotated[float, share]
Real = Annotated[float, number(-100, 100, float)]

T = TypeVar("T")
Internal = Annotated[T, "internal"]  # a run records it, and no flag sets it


def type_and_marks(field: Field) -> tuple[Any, list[Any]]:
    """Its type without None, and what Annotated adds: functions that parse it, and labels."""
    kind, *marks = get_args(field.type) if get_origin(field.type) is Annotated else [field.type]
    if get_origin(kind) in (Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind, marks


def settable(kind: Any) -> list[Field]:
    return [field for field in fields(kind) if "internal" not in type_and_marks(field)[1]]


def converted(field: Field, value: Any) -> Any:
    kind, marks = type_and_marks(field)
    if parse := next(filter(callable, marks), None):
        return parse(value)
    if kind is bool or get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(kind) or (True, False)}
        if str(value).lower() not in choices:
            raise ValueError(f"choose from {', '.join(choices)}.")
        return choices[str(value).lower()]
    if kind is Path:
        return Path(value).expanduser()
    return {int: number(1), float: number(1e-12, kind=float), str: str}[kind](value)


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def checked(given: Mapping[str, Any], *kinds: Any) -> list[Values]:
    """For each dataclass, those of its fields that were given, with their right types."""
    known = {field.name: field for kind in kinds for field in settable(kind)}
    pairs = [(key, value) for key, value in given.items() if key != "set" and value is not None]
    assignments = given.get("set") or {}
    if isinstance(assignments, Mapping):
        assignments = [f"{key}={value}" for key, value in assignments.items()]
    for assignment in [assignments] if isinstance(assignments, str) else assignments:
        key, has_value, text = assignment.partition("=")
        if not has_value:
            raise InputError(f"--set {assignment}: write KEY=VALUE.")
        is_list = key in known and get_origin(type_and_marks(known[key])[0]) is tuple
        pairs.append((key, text.split(",") if is_list else text))

    values: Values = {}
    for key, value in pairs:
        if key not in known:
            raise InputError(f"there is no setting {key}. Choose from: {', '.join(known)}.")
        try:
            value = converted(known[key], value)
        except (ValueError, TypeError) as error:
            raise InputError(f"{flag_of(key)} {str(value)[:200]}: {error}") from None
        if values.setdefault(key, value) != value:
            raise InputError(f"{key} is given as both {values[key]} and {value}. Give it once.")
    return [{f.name: values[f.name] for f in fields(kind) if f.name in values} for kind in kinds]


def as_words(given: Mapping[str, Any]) -> list[str]:
    """Keywords as the flags that would say the same, for a run's record."""
    words = []
    for key, value in given.items():
        if isinstance(value, Mapping):
            value = [f"{name}={setting}" for name, setting in value.items()]
        if isinstance(value, bool):
            words.append(flag_of(key if value else f"no_{key}"))
        elif value is not None:
            words += [
                flag_of(key),
                *map(str, value if isinstance(value, list | tuple) else [value]),
            ]
    return words


def comments_of(kind: type) -> dict[str, str]:
    source = ""
    for base in reversed(kind.__mro__[:-1]):
        with suppress(OSError, TypeError):  # a class in a notebook has no source
            source += inspect.getsource(base)
    return dict(re.findall(r"^    (\w+): .*?  # (.*)$", source.replace("%", "%%"), re.MULTILINE))


def group_of(kind: type, name: str) -> str:
    """A flag's heading in --help, by the class that first has its field."""
    owner = next(
        c for c in reversed(kind.__mro__) if name in getattr(c, "__dataclass_fields__", ())
    )
    return GROUPS.get(owner.__name__, GROUPS["Settings"])


def parser_for(
    description: str, *kinds: Any, hidden: Collection[str] = ()
) -> argparse.ArgumentParser:
    """It leaves every value as text, and leaves out the flags that are not given."""
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="%(prog)s [flags]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        conflict_handler="resolve",  # two families may have a setting of one name
    )
    groups = {title: parser.add_argument_group(title) for title in GROUPS.values()}
    for kind in kinds:
        comments = comments_of(kind) | dict.fromkeys(hidden, argparse.SUPPRESS)
        for field in settable(kind):
            takes, _ = type_and_marks(field)
            how: Values = {"metavar": "X"}
            if takes is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif get_origin(takes) is tuple:
                how |= (
                    {"nargs": "+", "action": "extend"} if ... in get_args(takes) else {"nargs": 2}
                )
            elif get_origin(takes) is Literal:
                how = {"metavar": "|".join(map(str, get_args(takes)))}
            group = groups[group_of(kind, field.name)]
            group.add_argument(flag_of(field.name), help=comments.get(field.name), **how)
    add = groups[GROUPS["Settings"]].add_argument
    add("--set", nargs="+", action="extend", metavar="KEY=VALUE", help="any of these flags")
    return parser
