"""Which of a folder's images has which labels: from its tables, or from its subfolders' names."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from . import label_file
from .base import InputError, Reading, listed
from .index import Index, without_suffix
from .label_file import Record, column_name, text_of, tidy

HELD_OUT = ("test", "testing", "validation", "valid", "val", "dev", "eval")
SPLITS = {"train": False, "training": False} | dict.fromkeys(HELD_OUT, True)
SPLIT_NUMBERS = {"0": False, "1": True, "2": True}  # train, validation and test, as CelebA has them
# A folder or table that is named after a split: val/, test_images/, Train2017/, labels_test.csv
KIND = r"(?:images?|imgs?|data|set|split|labels?|metadata|seg|\d+)"
SPLIT_NAME = re.compile(rf"(?:{KIND}[ _-])?({'|'.join(SPLITS)})(?:[ _-]?{KIND})*")
LOOKED_AT = 500  # rows, to find the column that names the images


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # for a message: the table and the row, as a spreadsheet counts
    file: str  # the image's path within the folder
    values: tuple[str, str]  # of x1 and x2
    split: str | None  # the cell, in a table that has that column
    group: str = ""


@dataclass
class Listing:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was understood
    problems: list[str] = field(default_factory=list)  # rows that the user has to mend
    missing: list[str] = field(default_factory=list)  # files, which --skip-unreadable forgives
    left_out: dict[str, int] = field(default_factory=dict)  # how many rows, by the reason

    def leave_out(self, reason: str, n: int = 1) -> None:
        if n:
            self.left_out[reason] = self.left_out.get(reason, 0) + n


def split_named(name: str) -> str | None:
    match = SPLIT_NAME.fullmatch(name.casefold())
    return match[1] if match else None


def has_columns(path: Path, attributes: tuple[str, str]) -> bool:
    with suppress(InputError):
        for _, cells in islice(label_file.records(path, attributes, []), 1):
            return set(attributes) <= {name for name, _ in cells}
    return False


def find_tables(index: Index, attributes: tuple[str, str]) -> list[Path]:
    """One for the folder, or one for each split, or none."""
    suffixes = (*label_file.SUFFIXES, ".xlsx", ".parquet")
    tables = [Path(path) for path in index.paths if path.lower().endswith(suffixes)]
    tables = [path for path in tables if len(path.parts) <= 3]
    named = [path for path in tables if path.stem.lower() == "metadata"]
    named = [path for path in named if len(path.parts) == 1] or named
    # Of the others, those with both columns. Else any but a README, so that its fault is named.
    found = [path for path in named if path.suffix.lower() in (".csv", ".jsonl")]
    found = found or [path for path in tables if has_columns(index.folder / path, attributes)]
    found = found or [path for path in tables if path.suffix.lower() != ".txt"]
    splits = [split_named(path.stem) or split_named(path.parent.name) for path in found]
    if len(found) > 1 and (None in splits or len(set(splits)) < len(found)):
        raise InputError(
            f"{index.folder} holds {len(found)} label files: {', '.join(map(str, found[:5]))}. "
            "Name the one to use with --labels."
        )
    return [index.folder / path for path in found]


def find_file_column(
    table: Path, first: list[Record], index: Index, base: str, attributes: tuple[str, str]
) -> str:
    """file_name, or else the one column whose cells name the folder's images."""
    columns = [name for name, _ in first[0][1]]
    if "file_name" in columns:
        return "file_name"
    readings = {}
    for i, column in enumerate(columns):
        cells = [str(dict(cells).get(column)).strip() for _, cells in first]
        if (
            column not in attributes
            and column not in columns[:i]
            and 2 * len(set(cells)) > len(cells)
        ):
            files = [index.find(c, base) or index.find(without_suffix(c), base) for c in cells]
            readings[column] = [found[0] if found else None for found in files]
    hits = {column: len(set(files) - {None}) for column, files in readings.items()}
    best = [column for column in hits if 2 * hits[column] > max(hits.values())]
    if not best:
        raise InputError(
            f"{table} has no file_name column, and no other names the images in {index.folder}. "
            f"The columns are: {', '.join(columns)}. Name the right one with --file-column."
        )
    if any(readings[column] != readings[best[0]] for column in best):
        raise InputError(
            f"{table}: {' and '.join(best)} name different images. Choose with --file-column."
        )
    return best[0]


class Table:
    """One label table, and what its first rows say of how to read it."""

    def __init__(
        self,
        path: Path,
        index: Index,
        attributes: tuple[str, str],
        how: Reading,
        problems: list[str],
    ) -> None:
        self.path, self.index, self.base = path, index, os.path.relpath(path.parent, index.folder)
        rest = label_file.records(path, attributes, problems)
        if not (first := list(islice(rest, LOOKED_AT))):
            raise InputError(f"{path} lists no images. Add rows.\n{listed(problems)}".strip())
        self.records, columns = chain(first, rest), [name for name, _ in first[0][1]]
        for column in filter(None, (*attributes, how.group, how.file_column)):
            if columns.count(column) != 1:
                raise InputError(
                    f"{path}: {columns.count(column)} columns are called {column!r}, and one must "
                    f"be. The columns are: {', '.join(columns)}."
                )
        self.file_column = how.file_column or find_file_column(
            path, first, index, self.base, attributes
        )
        usual = ("split",) if how.reader == 1 else ("split", "partition")
        self.split_column = next((c for c in usual if c in columns and c not in attributes), None)

        cells = [str(dict(cells).get(self.file_column)) for _, cells in first]
        # Where cells are whole paths, a namesake elsewhere does not stand in for a lost file.
        self.has_paths = 2 * sum(bool(index.at(cell, self.base)) for cell in cells) > len(cells)
        # A set that was converted, as CelebA was to PNG, keeps the table with the old suffixes.
        self.is_converted = not any(index.find(cell, self.base) for cell in cells)

    def split_of(self, record: Record) -> str | None:
        if not self.split_column:
            return None
        split = column_name(text_of(record, self.split_column)).removesuffix(".0")
        if split not in SPLITS | SPLIT_NUMBERS:
            raise ValueError(f"split is {split!r}. Write train, validation or test.")
        return split

    def file_named(self, name: str, split: str | None) -> str | None:
        """None if it is missing. A name that cannot be followed raises ValueError."""
        if not name:
            raise ValueError(f"{self.file_column} is empty. Fill it in, or drop the row.")
        find = self.index.at if self.has_paths else self.index.find
        files = find(without_suffix(name) if self.is_converted else name, self.base)
        if len(files) > 1 and split:  # each split may number its images from 0
            files = [file for file in files if split in map(split_named, file.split("/"))] or files
        if len(files) > 1:
            raise ValueError(
                f"{name} can be {files[0]} or {files[1]}. "
                "Give its path, or name a column of paths with --file-column."
            )
        is_within = not self.base.startswith("..")
        if not files and is_within and os.path.isabs(self.index.relative(name, self.base)):
            raise ValueError(f"{name} is outside the folder. Copy the image into it.")
        return files[0] if files else None


def read_table(
    table: Table,
    own_split: str | None,
    attributes: tuple[str, str],
    how: Reading,
    limit: int,
    listing: Listing,
) -> None:
    listing.notes.append(
        f"Labels: {table.path}, whose {table.file_column!r} column names the images"
    )
    for n, record in enumerate(table.records, len(listing.rows)):
        if n >= limit:
            raise InputError(
                f"{table.path} lists more than {limit:,} images, the most that are held in memory "
                "at this size. Drop rows, or lower --size."
            )
        where = f"{table.path}, row {record[0]}"
        try:
            values = [tidy(text_of(record, attribute)) for attribute in attributes]
            if is_left_out(values, how, listing):
                continue
            name, split = text_of(record, table.file_column), table.split_of(record) or own_split
            group = tidy(text_of(record, how.group)) if how.group else ""
            if file := table.file_named(name, split):
                listing.rows.append(Row(where, file, (values[0], values[1]), split, group))
            else:
                listing.missing.append(
                    f"{where}: {name} is missing. Restore it, or correct its name."
                )
        except ValueError as problem:
            listing.problems.append(f"{where}: {problem}")


def is_left_out(values: list[str], how: Reading, listing: Listing) -> bool:
    ignored = [value for value in values if value in how.ignore]
    for value in dict.fromkeys(ignored):
        listing.leave_out(f"with the label {value!r}")
    if not ignored and not all(values):
        listing.leave_out("with an empty label")
    return bool(ignored) or not all(values)


def without_split(names: list[str]) -> list[str]:
    at = next((i for i, name in enumerate(names) if split_named(name)), len(names))
    return names[:at] + names[at + 1 :]


def read_subfolders(index: Index, how: Reading, limit: int, listing: Listing) -> None:
    """Two levels of them, besides those of splits and any that hold the whole set."""
    if how.file_column or how.group:
        raise InputError(f"--file-column and --group need a table, and {index.folder} has none.")
    if len(index.images) > limit:
        raise InputError(
            f"{index.folder} holds more than {limit:,} images. Remove some, or lower --size."
        )
    levels = [[tidy(name) for name in path.split("/")[:-1]] for path in index.images]
    # "train" can be a vehicle. It is a split if two levels are left, or its neighbours are splits.
    if any(len(names) > 2 for names in levels) or all(n and split_named(n[0]) for n in levels):
        levels = [without_split(names) for names in levels]
    shared = len(os.path.commonprefix(levels))
    deep_enough = [names for names in levels if len(names) >= 2]
    if not deep_enough:
        raise InputError(
            f"{index.folder} has no label table, nor images in two levels of subfolders. Add a "
            "metadata.csv with file_name and the two attributes, or name a table with --labels."
        )
    shared = min(shared, min(map(len, deep_enough)) - 2)
    listing.notes.append(
        "Labels: the names of two levels of subfolders, in the order of --attributes"
    )
    for path, names in zip(index.images, levels, strict=True):
        where, values = str(index.folder), names[shared:]
        if len(values) != 2:
            listing.problems.append(
                f"{where}: {path} is not two subfolders deep. Move it, or give --labels."
            )
        elif not is_left_out(values, how, listing):
            listing.rows.append(Row(where, path, (values[0], values[1]), None))


def read(folder: Path, attributes: tuple[str, str], how: Reading, limit: int) -> Listing:
    """The rows, sorted by their files, so that their order in a table changes nothing."""
    index, listing = Index(Path(os.path.abspath(folder))), Listing()
    tables = [Path(how.labels)] if how.labels else find_tables(index, attributes)
    for path in tables:
        own_split = split_named(path.stem) or split_named(path.parent.name)
        table = Table(path, index, attributes, how, listing.problems)
        read_table(table, own_split if len(tables) > 1 else None, attributes, how, limit, listing)
    if not tables:
        read_subfolders(index, how, limit, listing)

    by_file: dict[str, Row] = {}
    for row in listing.rows:
        if (first := by_file.setdefault(row.file, row)) is not row:
            other = first.where.rpartition(", ")[2] if len(tables) == 1 else first.where
            listing.problems.append(f"{row.where}: {row.file} is in {other} too. Keep one of them.")
    listing.rows = [by_file[file] for file in sorted(by_file)]
    for value in how.ignore:
        if f"with the label {value!r}" not in listing.left_out:
            raise InputError(f"--ignore {value}: no row has that label. Check its spelling.")
    return listing
