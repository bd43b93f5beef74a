"""Which of a folder's images has which labels: from its tables, or from its subfolders' names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from pathlib import Path

from support.errors import InputError, listed
from support.flags import tidy
from support.own import label_file
from support.own.index import Index, without_suffix
from support.own.label_file import Record
from support.own.splits import HELD_OUT, TRAIN, Row, is_split_name, says, split_folders
from support.pictures import Source
from support.settings import Reading

LOOKED_AT = 500  # rows, to find the columns
ROW_NUMBERS = re.compile(r"|unnamed.*|index|row.*|level_0|__index.*")  # as pandas and R name them
NO_ATTRIBUTE = re.compile(r"(bias.?)?(align|conflict)(ed|ing)?|m(aj|in)ority", re.IGNORECASE)


@dataclass
class Listing:
    source: Callable[[str], Source]  # a row's image, from its `file`
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was understood
    problems: list[str] = field(default_factory=list)  # rows that the user has to mend
    missing: list[Row] = field(default_factory=list)  # files, which --skip-unreadable forgives
    left_out: Counter[str] = field(default_factory=Counter)  # how many rows, by the reason


def columns_of(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for _, cells in records for name in cells))


def find_tables(index: Index, attributes: tuple[str, str]) -> list[Path]:
    """Those with both columns: one for the folder, or one for each split."""

    def has_columns(path: Path) -> bool:
        with suppress(InputError):
            first = islice(label_file.records(index.folder / path, attributes, []), LOOKED_AT)
            return set(attributes) <= set(columns_of(list(first)))
        return False

    suffixes = label_file.SUFFIXES + label_file.UNREAD
    tables = [Path(p) for p in index.paths if p.lower().endswith(suffixes) and p.count("/") < 3]
    found = list(filter(has_columns, tables))
    found = [path for path in found if path.with_suffix("") == Path("metadata")] or found
    if len(found) > 1 and not any(says(TRAIN, str(path)) for path in found):
        raise InputError(
            f"{index.folder} holds {len(found)} label files: {', '.join(map(str, found[:5]))}. "
            "Name the one to use with --labels."
        )
    # With none, the likeliest is read, so that its fault is named. A text may be a mere README.
    if any(image.count("/") >= 2 for image in index.images):
        tables = [path for path in tables if path.suffix.lower() != ".txt"]
    largest = sorted(tables, key=lambda path: (index.folder / path).stat().st_size)[-1:]
    return [index.folder / path for path in found or largest]


def find_file_column(
    table: Path, first: list[Record], index: Index, base: str, attributes: tuple[str, str]
) -> str:
    """file_name, or else the one column that names the images. Numbers do if nothing else does."""
    if "file_name" in (columns := columns_of(first)):
        return "file_name"
    by_text, by_number = dict[str, list](), dict[str, list]()
    for column in columns:
        cells = [cells.get(column, "") for _, cells in first]
        is_numbers = all(cell.removesuffix(".0").isdecimal() for cell in cells if cell)
        if column in attributes or is_numbers and ROW_NUMBERS.fullmatch(column):
            continue
        files = [index.find(c, base) or index.find(without_suffix(c), base) for c in cells]
        if 2 * len(set(cells)) > len(cells) and any(files):
            (by_number if is_numbers else by_text)[column] = files
    readings = by_text or by_number
    hits = {column: sum(map(bool, files)) for column, files in readings.items()}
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


def on_its_side(files: list[str], hints: list[str]) -> list[str]:
    """Each split may number its images from 0. Then a row's table or cell names the folder."""
    named = set(re.findall(r"[^\W_]+", " ".join(hints).casefold()))
    return [
        f for f in files if any(is_split_name(p) and p in named for p in f.casefold().split("/"))
    ]


def read_table(path: Path, index: Index, how: Reading, limit: int, found: Listing) -> None:
    assert how.attributes
    base = os.path.relpath(path.parent, index.folder)
    rest = label_file.records(path, how.attributes, found.problems)
    if not (first := list(islice(rest, LOOKED_AT))):
        raise InputError(f"{path} lists no images. Add rows.\n{listed(found.problems)}".strip())
    for name in filter(None, (*how.attributes, how.file_column)):
        if name not in (columns := columns_of(first)):
            raise InputError(f"{path} has no column {name!r}. It has: {', '.join(columns)}.")
    column = how.file_column or find_file_column(path, first, index, base, how.attributes)
    found.notes.append(f"Labels: {path}, whose {column or 'first'!r} column names the images")

    names = [cells.get(column, "") for _, cells in first]
    # Where cells are whole paths, a namesake elsewhere does not stand in for a lost file.
    has_paths = 2 * sum(bool(index.at(name, base)) for name in names) > len(names)
    find = index.at if has_paths else index.find
    # A set that was converted, as CelebA was to PNG, keeps the table with the old suffixes.
    is_converted = not any(index.find(name, base) for name in names)
    table, place = os.path.relpath(path, index.folder), columns_of(first).index(column)

    def add(number: int, cells: dict[str, str]) -> None:
        """A row that cannot be followed raises ValueError."""
        assert how.attributes
        x1, x2 = (tidy(cells.get(name, "")) for name in how.attributes)
        if any(unicodedata.category(c) in ("Cc", "Cs") for c in x1 + x2):
            raise ValueError(f"{x1!r} or {x2!r} holds a control character. Remove it.")
        for line in (line for cell in cells.values() for line in cell.split("\n")[1:]):
            if any(find(cell, base) for cell in re.split("[,;\t]", line)[place : place + 1]):
                raise ValueError("a quote is not closed, so a cell runs on into the next rows.")
        if not (name := cells.get(column, "")):
            raise ValueError(f"{column} is empty. Fill it in, or drop the row.")
        files = find(without_suffix(name) if is_converted else name, base)
        if (
            len(files) > 1
            and len(files := on_its_side(files, [table, *cells.values()]) or files) > 1
        ):
            raise ValueError(
                f"{name} can be {files[0]} or {files[1]}. "
                "Give its path, or name a column of paths with --file-column."
            )
        if not files and not base.startswith("..") and os.path.isabs(index.relative(name, base)):
            raise ValueError(f"{name} is outside the folder. Copy the image into it.")
        others = {k: v for k, v in cells.items() if k not in (column, *how.attributes)}
        row = Row(f"{path}, row {number}", files[0] if files else name, (x1, x2), others, table)
        (found.rows if files else found.missing).append(row)

    for n, (number, cells) in enumerate(chain(first, rest), len(found.rows)):
        if n >= limit:
            raise InputError(
                f"{path} lists more than {limit:,} images, the most that are held in memory "
                "at this size. Drop rows, or lower --size."
            )
        try:
            add(number, cells)
        except ValueError as problem:
            found.problems.append(f"{path}, row {number}: {problem}")


def read_subfolders(index: Index, attributes: tuple[str, str], limit: int, found: Listing) -> None:
    """Two levels of them, besides those of splits and any that hold the whole set."""
    if len(index.images) > limit:
        raise InputError(f"{index.folder} has more than {limit:,} images. Lower --size.")
    paths = [[tidy(name) for name in path.split("/")[:-1]] for path in index.images]
    is_shared = [len(set(level)) == 1 for level in zip(*paths, strict=False)][:-2]
    shared, splits = sum(takewhile(bool, is_shared)), split_folders(paths)
    for file, names in zip(index.images, paths, strict=True):
        at = next((i for i in range(shared, len(names)) if tuple(names[: i + 1]) in splits), None)
        labels = names[shared:]
        if at is not None and len(labels) > 2:  # with only two levels, "train" is a vehicle
            del labels[at - shared]
        if len(labels) == 2:
            found.rows.append(Row(str(index.folder), file, (labels[0], labels[1]), {}, ""))
        else:
            found.problems.append(f"{file} is not two subfolders deep. Move it, or give --labels.")

    remedy = "Add a metadata.csv with file_name and the two attributes, or give --labels."
    if not found.rows:
        example = f", as {index.images[0]} shows" if index.images else ""
        raise InputError(
            f"{index.folder} has no label table, nor two levels of folders for the two attributes"
            f"{example}. {remedy}"
        )
    for i, level in enumerate(("outer", "inner")):
        names = sorted({row.values[i] for row in found.rows})
        is_split = all(any(says(words, name) for name in names) for words in (TRAIN, HELD_OUT))
        if is_split or all(NO_ATTRIBUTE.fullmatch(n) or is_split_name(n) for n in names):
            folders = f"its {level} folders, such as {' and '.join(names[:3])},"
            raise InputError(f"{index.folder}: {folders} are no labels. {remedy}")
        found.notes.append(f"Labels: {attributes[i]} is the {level} folder: {', '.join(names[:6])}")


def note_side_lists(index: Index, found: Listing) -> None:
    """A table such as val.csv, which gives no labels, still holds out the images that it names."""
    used, names = {row.table for row in found.rows}, set()
    for path in set(index.paths) - used:
        if path.lower().endswith(label_file.SUFFIXES) and says(HELD_OUT, path):
            text = label_file.read_text(index.folder / path)
            cells = re.findall(r'^"?([^,;\t\n"]+)|([^\s,;"]+\.[a-zA-Z]{3,4})\b', text, re.MULTILINE)
            names |= {file for cell in cells for file in index.find(max(cell), "")}
    names = {file for file in names if not says(TRAIN, os.path.dirname(file))}
    if len(used) == 1 and any(row.file in names for row in found.rows):
        for row in found.rows:
            row.cells["in a table of held-out images"] = "test" if row.file in names else "train"


def read(folder: Path, how: Reading, limit: int) -> Listing:
    """The rows, sorted by their files, so that their order in a table changes nothing."""
    assert how.attributes
    index, found = Index(Path(os.path.abspath(folder))), Listing(folder.joinpath)
    tables = [Path(how.labels)] if how.labels else find_tables(index, how.attributes)
    for path in tables:
        read_table(path, index, how, limit, found)
    if not tables:
        if how.file_column:
            raise InputError(f"--file-column needs a table, and {index.folder} has none.")
        read_subfolders(index, how.attributes, limit, found)

    by_file: dict[str, Row] = {}
    for row in found.rows:
        if (first := by_file.setdefault(row.file, row)) is not row:
            other = first.where.rpartition(", ")[2] if len(tables) == 1 else first.where
            found.problems.append(f"{row.where}: {row.file} is in {other} too. Keep one of them.")
    found.rows = [by_file[file] for file in sorted(by_file)]
    if getattr(how, "reader", 0) > 3:  # an older run keeps its split
        note_side_lists(index, found)
    return found
