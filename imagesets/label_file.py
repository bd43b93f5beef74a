"""A label table, as people save it, to numbered records."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .base import InputError

MAX_BYTES = 512 * 2**20
SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")

Record = tuple[int, list[tuple[str, object]]]  # a row's number, and each column's name and cell


def tidy(text: str) -> str:
    """Text that looks the same is the same: one form of each accent, and no stray spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def column_name(text: str) -> str:
    return tidy(text).casefold().replace(" ", "_")


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Drop unused columns.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, row {row}: not UTF-8. Save the file as UTF-8.") from None


def find_header(text: str, attributes: tuple[str, str]) -> tuple[int, str | None]:
    """The line that names the columns, and its delimiter, which is None for spaces."""

    def fit(line: str, delimiter: str | None) -> tuple[int, int]:
        names = {column_name(cell.replace('"', "")) for cell in line.split(delimiter)}
        return len(names & {*attributes, "file_name"}), len(names) if delimiter else 0

    lines = enumerate(islice(io.StringIO(text), 100))
    fits = {(i, d): fit(line, d) for i, line in lines for d in (",", ";", "\t", None)}
    return max(fits, key=fits.__getitem__, default=(0, ","))


def delimited_records(
    path: Path, text: str, attributes: tuple[str, str], problems: list[str]
) -> Iterator[Record]:
    number, delimiter = find_header(text, attributes)
    lines = islice(io.StringIO(text), number, None)
    rows: Iterator[list[str]] = map(str.split, lines)
    if delimiter:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for i, cells in enumerate(rows):
            number += 1
            if i == 0:
                header = [column_name(cell) for cell in cells]
                continue
            if i == 1 and not delimiter and len(cells) == len(header) + 1:
                header.insert(0, "file_name")  # CelebA's list does not name its first column
            if any(map(tidy, cells[len(header) :])):
                remedy = f"Put quotes around a value that holds {delimiter!r}."
                remedy = remedy if delimiter else "Save the table with commas."
                problems.append(f"{path}, row {number}: more cells than columns. {remedy}")
            elif any(map(tidy, cells)):
                yield number, list(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. Check its quotes.") from None


def jsonl_records(path: Path, text: str, problems: list[str]) -> Iterator[Record]:
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                yield number, [(column_name(name), cell) for name, cell in json.loads(line).items()]
        except (ValueError, AttributeError, RecursionError):
            problems.append(f"{path}, row {number}: not a JSON object. Give one a line.")


def records(path: Path, attributes: tuple[str, str], problems: list[str]) -> Iterator[Record]:
    """A row that is no record is added to `problems`."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".json"):
        raise InputError(f"{path}: {path.suffix} tables are not read. Save it as CSV.")
    if path.suffix.lower() == ".jsonl":
        return jsonl_records(path, read_text(path), problems)
    return delimited_records(path, read_text(path), attributes, problems)


def text_of(record: Record, column: str) -> str:
    """A cell, or "" if it is empty or the row lacks it. A bad one raises ValueError."""
    value = next((cell for name, cell in record[1] if name == column), None)
    if isinstance(value, list | dict):
        raise ValueError(f"{column} holds several values. Give one.")
    if value is None or value != value:  # pandas writes a gap as NaN
        return ""
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    if not text.isprintable() and any(unicodedata.category(c) in ("Cc", "Cs") for c in tidy(text)):
        raise ValueError(f"{column} {value!r} holds a control character. Remove it.")
    return text
