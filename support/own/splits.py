"""What the user holds out: by a column, by a table of its own, or by a folder."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from support.errors import InputError

TRAIN = r"train(ing|val)?"
HELD_OUT = r"test(ing)?|val(id|idate|idation)?|dev|eval(uation)?|h[eo]ld.?out|unseen"
SPLIT = r"split|partition|subset|set|phase"  # of a column's name
YES_OR_NO = dict.fromkeys(("true", "yes", "y", "t"), "1")
YES_OR_NO |= dict.fromkeys(("false", "no", "n", "f"), "0")
DECIDE = "Name the column that says what is held out with --split, or give --split none."


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # for a message: the table and the row, as a spreadsheet counts
    file: str  # the image's path within the folder
    values: tuple[str, str]  # of x1 and x2
    cells: dict[str, str]  # of its other columns
    table: str  # the path of its table within the folder


@lru_cache(4096)
def says(words: str, name: str) -> bool:
    """Whether a name has such a word, as val/, labels_test.csv and TrainImages2017 do."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return bool(re.search(rf"(?<![a-z])({words})(set|data|images?|imgs?)?(?![a-z])", apart))


def is_split_name(name: str) -> bool:
    return says(TRAIN, name) or says(HELD_OUT, name)


def split_folders(paths: Sequence[Sequence[str]]) -> dict[tuple[str, ...], bool]:
    """The folders that are splits, and whether each is held out: any beside a train/ is."""
    folders = {tuple(names[: i + 1]) for names in paths for i in range(len(names))}
    has_train = {folder[:-1] for folder in folders if says(TRAIN, folder[-1])}
    return {
        folder: not says(TRAIN, folder[-1])
        for folder in folders
        if folder[:-1] in has_train or says(HELD_OUT, folder[-1])
    }


def by_place(rows: list[Row]) -> list[bool]:
    """By their folders, and by their tables where there are several."""
    labels = {value.casefold() for row in rows for value in row.values}  # a class is no split
    paths = [[n for n in row.file.split("/")[:-1] if n.casefold() not in labels] for row in rows]
    splits, has_several = split_folders(paths), len({row.table for row in rows}) > 1

    def is_held(row: Row, names: list[str]) -> bool:
        in_folder = any(splits.get(tuple(names[: i + 1])) for i in range(len(names)))
        return in_folder or has_several and not says(TRAIN, row.table)

    held = list(map(is_held, rows, paths))
    if all(held):  # the whole set may be somebody's test/
        return [False] * len(rows)
    unnamed = {folder[-1] for folder in splits if not is_split_name(folder[-1])}
    if unnamed and 2 * sum(held) > len(held):
        raise InputError(
            f"most images are in {min(unnamed)}/ and its like, beside train/. {DECIDE}"
        )
    return held


def training_values(column: str, cells: Counter[str], is_named: bool) -> set[str] | None:
    """Those of a split column's values that are trained on. None if it is no split."""
    values, commonest = set(cells) - {""}, cells.most_common(1)[0][0]
    train = {value for value in values if says(TRAIN, value)}
    held = {value for value in values if says(HELD_OUT, value)}
    if len(values) > 6 and not is_named:
        return None
    if train and (held or values == train or says(SPLIT, column) or is_named):
        return train
    has_one_other = len(cells) - len(held) <= 1 and not any(says("invalid", v) for v in values)
    if held and not train and (has_one_other or is_named):
        return set(cells) - held
    if values and values <= {"0", "1", "2"} and (is_split_name(column) or says(SPLIT, column)):
        meant = {"1"} if says(TRAIN, column) else {"0"} if "0" in values else {""}
        if commonest in meant or says(TRAIN, column):
            return meant
    elif not (train or values and says("split|partition", column) or is_named):
        return None
    if is_named:
        return {commonest}
    shown = ", ".join(sorted(values))
    raise InputError(f"{column!r} has {shown}, which may be a split. {DECIDE}")


def stated(rows: list[Row], named: str | None) -> tuple[list[bool] | None, str]:
    """Whether each row is held out, if the user says so at all, and how that was understood."""
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    if named not in (None, "none", *columns):
        raise InputError(f"--split {named}: there is no such column. Choose: {', '.join(columns)}.")
    found = {}
    for column in [name for name in columns if named in (None, name)]:
        cells = [row.cells.get(column, "").removesuffix(".0") for row in rows]
        cells = [YES_OR_NO.get(cell.casefold(), cell) for cell in cells]
        if (train := training_values(column, Counter(cells), bool(named))) is not None:
            found[column] = [cell not in train for cell in cells]
    in_place = [False] * len(rows) if named else by_place(rows)

    if not found:
        if any(in_place):
            return in_place, "Split: by folders or tables. What is not in train is held out"
        return None, "Split: none is given, so a fifth of each pair is held out"
    column, held = max(found.items(), key=lambda pair: sum(pair[1]))
    for other, also in [*found.items(), ("", in_place)]:
        for row, a, b in zip(rows, held, also, strict=True):
            if b and not a:
                by = f"the column {other!r}" if other else "its folder or its table"
                raise InputError(
                    f"{row.file} is held out by {by}, but not by the column {column!r}. {DECIDE}"
                )
    return held, f"Split: by the column {column!r}, which holds {sum(held):,} rows out"
