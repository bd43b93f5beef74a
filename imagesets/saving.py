"""Labelled images as files: an .npz, a picture, or a folder with a label table."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .base import InputError, Labels, Layout, Split
from .files import write_whole


def save_npz(path: Path, split: Split) -> None:
    images = split.images.permute(0, 2, 3, 1).numpy()  # (N, H, W, C), as image libraries expect
    buffer = io.BytesIO()
    np.savez_compressed(buffer, images=images, x1=split.x1.numpy(), x2=split.x2.numpy())
    write_whole(Path(path), buffer.getvalue())


def load_npz(path: Path, layout: Layout) -> Split:
    try:
        with np.load(path) as file:
            images, x1, x2 = file["images"], file["x1"], file["x2"]
    except Exception as error:  # missing, cut short, another format, or other names
        raise InputError(
            f"{path} could not be read ({error}). "
            "Write it with numpy.savez(path, images=..., x1=..., x2=...)."
        ) from error
    shape = (layout.size, layout.size, layout.channels)
    if images.dtype != np.uint8 or images.shape[1:] != shape or len(images) == 0:
        raise InputError(
            f"{path}: images is {images.dtype} of shape {images.shape}. "
            f"Save one or more uint8 images, 0 to 255, each of shape {shape}."
        )
    for name, labels, n in ("x1", x1, layout.n1), ("x2", x2, layout.n2):
        if labels.shape != (len(images),) or not np.isin(labels, np.arange(n)).all():
            raise InputError(
                f"{path}: {name} does not fit the images. "
                f"Save an array of shape ({len(images)},) with whole numbers from 0 to {n - 1}."
            )
    x1, x2 = (torch.from_numpy(labels.astype(np.int64)) for labels in (x1, x2))
    return Split(x1, x2, torch.empty(len(x1), 0), torch.from_numpy(images).permute(0, 3, 1, 2))


def to_picture(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


def save_picture(path: Path, picture: Image.Image) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    write_whole(path, buffer.getvalue())


def save_png(path: Path, image: Tensor) -> None:
    to_picture(image).save(path)


def empty_folder(folder: Path) -> Path:
    """A place for save_folder. Made before the images are, so that a bad path costs no work."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Give --out a new folder.")
    return folder


def write_folder(folder: Path, rows: Iterable[tuple[Image.Image, dict[str, str]]]) -> None:
    """Numbered PNGs and a metadata.jsonl: the Hugging Face image-folder convention.

    A write that is cut short takes its files away, so that the command can be repeated.
    """
    empty_folder(folder)
    lines, written = [], []
    try:
        for i, (picture, cells) in enumerate(rows):
            written.append(folder / f"{i:06}.png")
            picture.save(written[-1])
            lines.append(json.dumps({"file_name": written[-1].name, **cells}, ensure_ascii=False))
        write_whole(folder / "metadata.jsonl", "".join(f"{line}\n" for line in lines).encode())
    except BaseException:
        for path in written:
            path.unlink(missing_ok=True)
        raise


def cells_of(labels: Labels, layout: Layout) -> Iterator[dict[str, str]]:
    """Each row's two values, under their attributes' names."""
    first, second = layout.attributes
    for x1, x2 in zip(labels.x1.tolist(), labels.x2.tolist(), strict=True):
        yield {first: layout.x1_names[x1], second: layout.x2_names[x2]}


def save_folder(folder: Path, split: Split, layout: Layout) -> None:
    write_folder(folder, zip(map(to_picture, split.images), cells_of(split, layout), strict=True))
