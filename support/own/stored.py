"""The list of own images that a run stores: each file, its labels, its side and its group.

A run is resumed and scored from its list, so a later change to the reader's rules leaves it alone.
"""

import json
from contextlib import suppress
from pathlib import Path

from support import pictures, runs
from support.own import folder
from support.own.index import is_image, walk
from support.settings import Choice, short_hash

import torch

FACTS = "attributes", "names", "has_split", "source", "digest", "tables"


def labelling(how: Choice, tables: list[str]) -> str:
    """A hash of what gave the labels: the tables, or else the names of the images."""
    path = Path(how.dataset)
    if path.is_dir() and not tables:
        return short_hash(list(filter(is_image, walk(path))), 16)
    return pictures.digest_of([path / table for table in tables] or [path])


def as_text(own: folder.Own, how: Choice) -> str:
    sides = dict.fromkeys(own.train.tolist(), "train") | dict.fromkeys(
        own.held.tolist(), "held out"
    )
    rows = zip(own.files, own.x1.tolist(), own.x2.tolist(), own.groups.tolist(), strict=True)
    images = [
        [file, own.names[0][x1], own.names[1][x2], sides.get(i, "left out"), group]
        for i, (file, x1, x2, group) in enumerate(rows)
    ]
    facts = {key: getattr(own, key) for key in FACTS} | {"labelling": labelling(how, own.tables)}
    return json.dumps({"format": runs.FORMAT} | facts | {"images": images}) if own.digest else ""


def read(run: Path, how: Choice, cache: Path) -> folder.Own | None:
    """None if there is no list, or a file has changed. The rules then show whether that matters."""
    with suppress(OSError, ValueError, KeyError):
        found, path = json.loads((run / runs.IMAGES).read_bytes()), Path(how.dataset)
        if found["labelling"] != labelling(how, found["tables"]):
            return None
        files, x1, x2, sides, groups = zip(*found["images"], strict=True)
        source = path.joinpath if path.is_dir() else folder.list_npz(path, 2**31).source
        read = pictures.read(list(map(source, files)), how.size or 32, cache, pictures.WHOLE)
        if read.faults or read.digest != found["digest"]:
            return None
        found["attributes"] = tuple(found["attributes"])
        found["names"] = names = list(map(tuple, found["names"]))
        return folder.Own(
            **{key: found[key] for key in FACTS},
            images=read.images,
            x1=torch.tensor(list(map(names[0].index, x1))),
            x2=torch.tensor(list(map(names[1].index, x2))),
            files=list(files),
            groups=torch.tensor(groups),
            train=torch.tensor([side == "train" for side in sides]).nonzero()[:, 0],
            held=torch.tensor([side == "held out" for side in sides]).nonzero()[:, 0],
            levels=read.levels,
            notes=(f"Labels and split: as {run / runs.IMAGES} lists them",),
        )
    return None
