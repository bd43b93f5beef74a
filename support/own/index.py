"""A folder's files, by every name that a table's cell may give them."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from support.own.splits import is_split_name
from support.pictures import SUFFIXES

SUFFIXES_FOUND = (*SUFFIXES, ".heic", ".heif")  # HEIC is not read, but a message can then name it
OUR_FILES = ({"checkpoint.pt", "log.jsonl"}, {"train.npz", "train.png"}, {"report.md", "run0.png"})


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES_FOUND)


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def normal(path: str) -> str:
    """One form for the accents of a Mac and the backslashes of Windows."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def is_our_output(folder: Path, files: list[str]) -> bool:
    """A run, a preview, a report or a folder of samples."""
    if "metadata.jsonl" in files and "000000.png" in files and not is_split_name(folder.name):
        with open(folder / "metadata.jsonl", "rb") as table:
            return table.read(28) == b'{"file_name": "000000.png", '
    return any(names <= set(files) for names in OUR_FILES)


def walk(folder: Path) -> list[str]:
    """The paths within a folder, without what systems hide there, and without our own output."""
    paths: list[str] = []
    ours: list[str] = []
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in seen:  # a link to a folder that has been walked
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        folders.sort(key=lambda name: (os.path.islink(f"{root}/{name}"), name))  # noqa: B023
        within = Path(root).relative_to(folder)
        found = ours if within.parts and is_our_output(Path(root), files) else paths
        found += [(within / name).as_posix() for name in files if not name.startswith(".")]
    return sorted(paths if any(map(is_image, paths)) else paths + ours)


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder, walk(folder)
        self.images = [path for path in self.paths if is_image(path)]
        self.by_path = {normal(path): path for path in self.paths}
        self.by_ending: dict[str, list[str]] = defaultdict(list)
        for path in self.images:
            parts = normal(path).casefold().split("/")
            endings = {"/".join(parts[i:]) for i in range(len(parts))}
            endings |= {without_suffix(ending) for ending in endings}
            if (stem := without_suffix(parts[-1])).isdecimal():  # a spreadsheet drops leading zeros
                endings.add(stem.lstrip("0") or "0")
            for ending in endings:
                self.by_ending[ending].append(path)

    def relative(self, cell: str, base: str) -> str:
        """A cell's path from the folder, given the path of the table's folder from there."""
        cell, root = normal(cell), normal(str(self.folder))
        if cell.startswith(root + "/"):
            return cell.removeprefix(root + "/")
        return normal(posixpath.join(root, base, cell)).removeprefix(root + "/")

    def at(self, cell: str, base: str) -> list[str]:
        """The file whose whole path a cell gives, if there is one. Windows takes any case."""
        paths = self.relative(cell, base), normal(cell)
        for path in paths:
            if path in self.by_path:
                return [self.by_path[path]]
        for path in map(str.casefold, paths):
            if found := [f for f in self.by_ending.get(path, ()) if normal(f).casefold() == path]:
                return found
        is_unlisted = not os.path.isabs(paths[0]) and os.path.isfile(self.folder / paths[0])
        return [paths[0]] if is_unlisted else []  # hidden, or behind a second link

    def find(self, cell: str, base: str) -> list[str]:
        """The files that a cell can mean: by its path, or else by the longest end of that."""
        parts = re.sub(r"^(\d+)\.0$", r"\1", normal(cell).casefold()).split("/")  # pandas' floats
        ends = ("/".join(parts[i:]) for i in range(len(parts)))
        keys = self.relative(cell, base).casefold(), *ends
        return self.at(cell, base) or next(filter(None, map(self.by_ending.get, keys)), [])
