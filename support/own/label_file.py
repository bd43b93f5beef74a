"""A label table, as people save it, to numbered records."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from support.errors import InputError
from support.flags import column_name, tidy

MAX_BYTES = 512 * 2**20
SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")
UNREAD = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
csv.field_size_limit(MAX_BYTES)  # a cell may hold a whole mask

Record = tuple[int, dict[str, str]]  # a row's number, and each column's cell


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
    spaced = lines if delimiter else (line.replace("\t", " ").strip() for line in lines)
    rows = csv.reader(spaced, delimiter=delimiter or " ", skipinitialspace=True, strict=True)
    read = number  # rows so far, to name the one that cannot be read
    try:
        header, read = [column_name(cell) for cell in next(rows, [])], read + 1
        if twice := [name for name in (*attributes, "file_name") if header.count(name) > 1]:
            raise InputError(f"{path}: several columns are called {twice[0]!r}. Rename one.")
        first: list[list[str]] = []
        for cells in islice(rows, 20):
            first, read = [*first, cells], read + 1
        if all(len(cells) == len(header) + 1 and cells[-1].strip() for cells in first if cells):
            header.insert(0, "")  # R and CelebA do not name the first column
        for at, cells in enumerate(chain(first, rows), number + 2):
            read = at
            if any(map(tidy, cells[len(header) :])):
                remedy = f"Put quotes around a value that holds {delimiter or ' '!r}."
                problems.append(f"{path}, row {at}: more cells than columns. {remedy}")
            elif any(map(tidy, cells)):
                cells += [""] * len(header)
                yield at, {name: cells[header.index(name)].strip() for name in header}
    except csv.Error as error:
        raise InputError(f"{path}, row {read + 1}: {error}. Check its quotes.") from None


def jsonl_records(path: Path, text: str, problems: list[str]) -> Iterator[Record]:
    def as_text(cell: object) -> str:
        if cell is None or cell != cell:  # pandas writes a gap as NaN
            return ""
        return cell.strip() if isinstance(cell, str) else json.dumps(cell)

    for number, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                yield number, {column_name(k): as_text(v) for k, v in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            problems.append(f"{path}, row {number}: not a JSON object. Give one a line.")


def records(path: Path, attributes: tuple[str, str], problems: list[str]) -> Iterator[Record]:
    """A row that is no record is added to `problems`."""
    if path.suffix.lower() in (*UNREAD, ".json"):
        raise InputError(f"{path}: {path.suffix} tables are not read. Save it as CSV.")
    if path.suffix.lower() == ".jsonl":
        return jsonl_records(path, read_text(path), problems)
    return delimited_records(path, read_text(path), attributes, problems)
