"""Image files, as a viewer shows them, to squares of 8-bit sRGB."""

import hashlib
import io
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from .base import InputError, refuse_all
from .files import remembered
from .index import SUFFIXES

MAX_PIXELS = 80_000_000  # of one file
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
MANY = 500  # files, from which progress is shown and the pixels are cached
FULL_RANGE = (0.0, 65535.0)


@dataclass(frozen=True)
class Pictures:
    images: Tensor  # (N, 3, size, size) uint8, and black where a file could not be read
    faults: dict[int, str]  # of those files, by their place
    levels: tuple[float, ...]  # what black and white stand for in files of more than 8 bits
    digest: str  # of all the files' bytes


def find(folder: Path) -> list[Path]:
    """A folder's image files, without the hidden ones that some systems leave beside them."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Only the header is read here. A fault, now or later, ends a sentence about the file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise InputError("is missing. Restore it, or correct its name.") from None
    except Image.DecompressionBombError:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
    except Exception as error:  # damage shows as many different types
        cause = "it is HEIC, which is not read" if is_heic(path) else error
        raise InputError(f"is unreadable ({cause}). Save it as PNG or JPEG.") from error


def is_heic(path: Path) -> bool:
    try:
        with open(path, "rb") as file:  # phones' exports often keep it under the name .jpg
            is_branded = file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1")
    except OSError:
        return False
    return is_branded or path.suffix.lower() in (".heic", ".heif")


@lru_cache(64)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # threads share it
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError):  # a viewer ignores a broken profile too
        return None


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def in_8_bits(deep: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    black, white = levels
    return ((deep - black) / (white - black) * 255).round().clip(0, 255).astype(np.uint8)


def as_shown(
    image: Image.Image, levels: Sequence[float] | None, use_profile: bool = True
) -> Image.Image:
    """Upright, in sRGB and over white. With no levels, a deep image keeps its own, as floats."""
    profile = image.info.get("icc_profile") if use_profile else None
    image = ImageOps.exif_transpose(image) or image
    if is_deep(image):  # convert would clip it to white, not scale it
        deep = np.asarray(image, np.float32)
        if not np.isfinite(deep).all():
            raise ValueError("some of its pixels are not numbers")
        return (
            Image.fromarray(in_8_bits(deep, levels)).convert("RGB")
            if levels
            else Image.fromarray(deep)
        )
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    transform = to_srgb(profile, mode) if profile else None
    image = transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    if alpha:
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image


def square(image: Image.Image, size: int, as_released: bool) -> np.ndarray:
    """Cropped to its centre: (size, size, 3) uint8, or (size, size) float32 if it is deep."""
    image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes far sooner at a smaller scale
    image = as_shown(image, FULL_RANGE if as_released else None, use_profile=not as_released)
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS))


def in_parallel(work: Callable[[Path], Any], paths: Sequence[Path]) -> Iterator[Any]:
    """Each file's result, or its InputError. Pillow and hashlib let threads run side by side."""

    def attempt(block: Sequence[Path]) -> list[Any]:
        results = []
        for path in block:
            try:
                results.append(work(path))
            except InputError as fault:
                results.append(fault)
        return results

    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        warnings.simplefilter("ignore")  # of odd metadata, and of sizes that we refuse anyway
        for results in pool.map(attempt, (paths[i : i + 50] for i in range(0, len(paths), 50))):
            yield from results


def decode(
    paths: Sequence[Path], size: int, as_released: bool, levels: tuple[float, ...] = ()
) -> dict[str, Any]:
    def read(path: Path) -> np.ndarray:
        with opened(path) as image:
            return square(image, size, as_released)

    images, deep, faults = np.zeros((len(paths), size, size, 3), np.uint8), {}, {}
    for i, result in enumerate(in_parallel(read, paths)):
        if isinstance(result, InputError):
            faults[i] = str(result)
        elif result.ndim == 2:
            deep[i] = result
        else:
            images[i] = result
        if (i + 1) % MANY == 0 or i + 1 == len(paths) > MANY:
            end = "\n" if i + 1 == len(paths) else ""
            print(
                f"\rReading images: {i + 1:,} of {len(paths):,}",
                end=end,
                file=sys.stderr,
                flush=True,
            )
    if deep and not levels:  # one scale for the set, so that a warmer image stays a brighter one
        low, high = min(map(np.min, deep.values())), max(map(np.max, deep.values()))
        fills_16_bits = 2**15 < high - low < 2**17 and high < 2**17
        levels = FULL_RANGE if fills_16_bits or low == high else (float(low), float(high))
    for i, image in deep.items():
        images[i] = in_8_bits(image, levels)[:, :, None]
    return {
        "images": torch.from_numpy(images).permute(0, 3, 1, 2),
        "faults": faults,
        "levels": levels,
    }


def read(
    paths: Sequence[Path],
    size: int,
    cache: Path | None = None,
    as_released: bool = False,
    levels: tuple[float, ...] = (),
) -> Pictures:
    """`as_released` ignores profiles and takes 16 bits as full, as runs of format 1 did."""

    def content(path: Path) -> str:
        try:
            return hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as error:
            return str(error.errno)

    digest = hashlib.sha256(json.dumps(list(in_parallel(content, paths))).encode()).hexdigest()[:16]
    if cache is None or levels or len(paths) < MANY:
        return Pictures(**decode(paths, size, as_released, levels), digest=digest)
    path = cache / f"pictures{1 if as_released else 2}-{size}-{digest}.pt"
    return Pictures(**remembered(path, lambda: decode(paths, size, as_released)), digest=digest)


def read_all(files: Mapping[Path, str], size: int, cache: Path | None = None) -> Tensor:
    """(N, 3, size, size) uint8, from each path and the words by which a message would name it."""
    pictures, names = read(list(files), size, cache), list(files.values())
    refuse_all([f"{names[i]} {fault}" for i, fault in pictures.faults.items()])
    return pictures.images
