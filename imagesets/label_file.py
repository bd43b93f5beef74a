"""A folder's metadata.csv or metadata.jsonl, as people save it, to checked rows."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .base import InputError

MAX_IMAGES = 200_000
MAX_VALUES = 50  # of one attribute
MAX_BYTES = 100 * 2**20  # of the label file
HELD_OUT = ("test", "testing", "validation", "valid", "val", "dev", "eval")
SPLITS = {"train": False, "training": False} | dict.fromkeys(HELD_OUT, True)

Record = tuple[int, list[tuple[str, object]]]  # a row's number, and each column's name and cell


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # as a spreadsheet or an editor counts
    name: str  # the image's path within the folder
    values: tuple[str, str]  # of x1 and x2
    held_out: bool | None  # None without a split column


def tidy(text: str) -> str:
    """Text that looks the same is the same: one form of each accent, and no stray spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def column_name(text: str) -> str:
    return tidy(text).casefold().replace(" ", "_")


def find(folder: Path) -> Path:
    names = ("metadata.csv", "metadata.jsonl")
    found = [path for path in folder.iterdir() if path.name.lower() in names]
    if len(found) != 1:
        raise InputError(
            f"{folder} holds {len(found)} label files. Give it one metadata.csv or metadata.jsonl "
            "with a file_name column and a column for each attribute."
        )
    return found[0]


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Drop unused columns.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, row {row}: not UTF-8. Save the file as UTF-8.") from None


def find_header(path: Path, text: str) -> tuple[int, str]:
    """The first line with a file_name cell, and the delimiter that sets that cell apart."""
    for i, line in enumerate(islice(io.StringIO(text), 100)):
        for delimiter in ",;\t":
            if "file_name" in (
                column_name(cell.replace('"', "")) for cell in line.split(delimiter)
            ):
                return i, delimiter
    raise InputError(
        f"{path} has no file_name column. Name the columns in its first row, "
        "with commas, semicolons or tabs between them."
    )


def csv_records(path: Path, text: str) -> Iterator[Record]:
    number, delimiter = find_header(path, text)
    lines = islice(io.StringIO(text), number, None)
    header: list[str] = []
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            number += 1
            if not header:
                header = cells
            elif any(map(tidy, cells[len(header) :])):
                raise InputError(
                    f"{path}, row {number}: more cells than columns. "
                    f"Put quotes around a value that holds {delimiter!r}."
                )
            elif any(map(tidy, cells)):
                yield number, list(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. Check its quotes.") from None


def jsonl_records(path: Path, text: str) -> Iterator[Record]:
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                yield number, list(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{path}, row {number}: not a JSON object. Give one a line.") from None


def to_row(path: Path, record: Record, attributes: tuple[str, str]) -> Row:
    number, pairs = record
    where, columns = f"{path}, row {number}", [column_name(name) for name, _ in pairs]

    def cell(column: str) -> str:
        if columns.count(column) != 1:
            raise InputError(
                f"{where}: {columns.count(column)} columns are called {column!r}, and one must be. "
                f"The columns are: {', '.join(columns)}."
            )
        value = pairs[columns.index(column)][1]
        if isinstance(value, list | dict):
            raise InputError(f"{where}: {column} holds several values. Give one.")
        if value is None or value != value or not tidy(str(value)):  # pandas writes a gap as NaN
            raise InputError(f"{where}: {column} is empty. Fill it in, or drop the row.")
        if any(unicodedata.category(c) in ("Cc", "Cs") for c in tidy(str(value))):
            raise InputError(f"{where}: {column} {value!r} holds a control character. Remove it.")
        return value.strip() if isinstance(value, str) else json.dumps(value)

    split = column_name(cell("split")) if "split" in columns else None
    if split is not None and split not in SPLITS:
        raise InputError(f"{where}: split is {split!r}. Write train, validation or test.")
    values = tidy(cell(attributes[0])), tidy(cell(attributes[1]))
    return Row(number, cell("file_name").replace("\\", "/"), values, SPLITS.get(split or ""))


def check_values(path: Path, attribute: str, first_row: dict[str, int]) -> None:
    """first_row has each value of the attribute, with the row where it first stands."""
    if len(first_row) == 1:
        (value,) = first_row
        raise InputError(f"{path}: {attribute} is {value!r} in every row. It needs two values.")
    if len(first_row) > MAX_VALUES:
        raise InputError(
            f"{path}: {attribute} has {len(first_row):,} values, and the limit of {MAX_VALUES} is "
            f"passed in row {list(first_row.values())[MAX_VALUES]}. Name a column of categories."
        )
    spellings: dict[str, str] = {}
    for value, number in first_row.items():
        if (other := spellings.setdefault(value.casefold(), value)) != value:
            raise InputError(
                f"{path}, row {number}: {attribute} is {value!r}, and {other!r} in row "
                f"{first_row[other]}. Spell them alike, or tell them apart by more than case."
            )


def read(path: Path, attributes: tuple[str, str]) -> dict[Path, Row]:
    """Each image's full path and its row."""
    parse = csv_records if path.suffix.lower() == ".csv" else jsonl_records
    rows = [
        to_row(path, r, attributes) for r in islice(parse(path, read_text(path)), MAX_IMAGES + 1)
    ]
    if not 0 < len(rows) <= MAX_IMAGES:
        raise InputError(f"{path} must list from 1 to {MAX_IMAGES:,} images. Add or drop rows.")
    for i, attribute in enumerate(attributes):
        first_row: dict[str, int] = {}
        for row in rows:
            first_row.setdefault(row.values[i], row.number)
        check_values(path, attribute, first_row)

    folder, by_file = path.parent.resolve(), dict[Path, Row]()
    for row in rows:
        where = f"{path}, row {row.number}"
        if (row.held_out is None) != (rows[0].held_out is None):
            raise InputError(f"{where}: only some rows have a split. Give one to all or to none.")
        if not (file := (folder / row.name).resolve()).is_relative_to(folder):
            raise InputError(f"{where}: {row.name} is outside the folder. Copy the image into it.")
        if (first := by_file.setdefault(file, row)) is not row:
            raise InputError(f"{where}: {row.name} is in row {first.number} too. Keep one of them.")
    return by_file
