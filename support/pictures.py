"""Image files, as a viewer shows them, to squares of 8-bit sRGB."""

import hashlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from support.errors import InputError, refuse_all
from support.files import remembered
from support.settings import short_hash

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, ImageStat
from torch import Tensor

MAX_PIXELS = 80_000_000  # of one file
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
MANY = 500  # files, from which progress is shown and the pixels are cached
FULL_RANGE = (0.0, 65535.0)
MISSING = "is missing. Restore it, or correct its name."
TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # EXIF's

Source = Path | np.ndarray  # a file, or an image in memory


@dataclass(frozen=True)
class Pictures:
    images: Tensor  # (N, 3, size, size) uint8, and black where a file could not be read
    faults: dict[int, str]  # of those files, by their place
    levels: tuple[float, ...]  # what black and white stand for in files of more than 8 bits
    digest: str  # of all the files' bytes


def find(folder: Path) -> list[Path]:
    """A folder's image files, without the hidden ones that some systems leave beside them."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)


def from_array(y: np.ndarray) -> Image.Image:
    """Channels may come first or last. Grey whole numbers are read as a file of 16 bits is."""
    if y.ndim == 3 and y.shape[2] > 4:
        y = y.transpose(1, 2, 0)
    y = y[:, :, 0] if y.shape[2:] == (1,) else y
    if y.ndim < 2 or y.shape[2:] not in ((), (3,), (4,)) or y.dtype.kind not in "biuf":
        raise InputError(f"is {y.dtype} of shape {y.shape}. Give 1, 3 or 4 channels of numbers.")
    if y.dtype.kind in "iu" and y.itemsize > 1 and y.ndim == 2:
        return Image.fromarray(y.astype(np.float32))
    white = 1 if y.dtype.kind in "bf" else 255
    if not -white / 4 <= y.min() <= y.max() <= 1.25 * white:  # resizing overshoots a little
        raise InputError(f"runs from {y.min():g} to {y.max():g}. Give {y.dtype} from 0 to {white}.")
    return Image.fromarray(in_8_bits(y.astype(np.float32), (0, white)))


@contextmanager
def opened(path: Source) -> Iterator[Image.Image]:
    """Only the header is read here. A fault, now or later, ends a sentence about the file."""
    if isinstance(path, np.ndarray):
        yield from_array(path)
        return
    try:
        # Given a path, Pillow maps a TIFF into memory, and then turns it wrongly.
        with open(path, "rb") as file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise InputError(MISSING) from None
    except Image.DecompressionBombError:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
    except MemoryError:
        raise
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


def as_shown(image: Image.Image, levels: Sequence[float] | None, ground: str = "") -> Image.Image:
    """Upright, in sRGB and on a ground. With no levels, a deep image keeps its own, as floats."""
    image.load()  # which turns a TIFF
    profile, turn = image.info.get("icc_profile"), TURNS.get(image.getexif().get(0x0112, 1))
    is_negative = getattr(image, "tag_v2", {}).get(262) == 0  # a TIFF whose zero is white
    image = image if turn is None else image.transpose(turn)  # exif_transpose trips on odd tags
    if is_deep(image):  # convert would clip it to white, not scale it
        deep = np.asarray(image, np.float32)
        if not np.isfinite(deep).all():
            raise ValueError("some of its pixels are not numbers")
        image = Image.fromarray(FULL_RANGE[1] - deep if is_negative else deep)
        return (
            Image.fromarray(in_8_bits(np.asarray(image), levels)).convert("RGB")
            if levels
            else image
        )
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    transform = to_srgb(profile, mode) if profile else None
    image = transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    if alpha is None:
        return image
    shape = ImageStat.Stat(image.convert("L"), alpha)
    is_white = shape.count[0] and shape.mean[0] > 225  # which would vanish on white
    return Image.composite(
        image, Image.new("RGB", image.size, ground or ("black" if is_white else "white")), alpha
    )


def whole(image: Image.Image, size: int) -> np.ndarray:
    """All of the picture, as a square: (size, size, 3) uint8, or (size, size) float32 if deep."""
    is_deep_colour = not is_deep(image) and ";16" in str(getattr(image, "tile", ""))
    shown = as_shown(image, None)
    if is_deep_colour and np.asarray(shown).max() < 64:  # Pillow keeps only the top 8 bits of those
        raise ValueError("its colours fill little of their 16 bits, so scale them to 8")
    if is_deep(shown):  # a label that is burnt in at the top of the range would ring, and set it
        deep = np.asarray(shown)
        if (rest := deep[deep < FULL_RANGE[1]]).size > 0:
            shown = Image.fromarray(deep.clip(max=rest.max()))
    return np.asarray(shown.resize((size, size), Image.Resampling.LANCZOS))


def centre(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(ImageOps.fit(as_shown(image, None), (size, size), Image.Resampling.LANCZOS))


def one_scale(deep: list[np.ndarray]) -> tuple[float, ...]:
    """For the whole set, so that a warmer image stays a brighter one. Odd pixels do not set it."""
    pixels = np.stack(deep[:: 1 + len(deep) // 2000])
    low, high = np.quantile(pixels, [0.02, 0.98])
    usual = (
        pixels[(pixels >= 2 * low - high) & (pixels <= 2 * high - low)] if low < high else pixels
    )
    return span(float(usual.min()), float(usual.max()))


def span(low: float, high: float) -> tuple[float, ...]:
    fills_16_bits = 2**15 < high - low < 2**17 and high < 2**17
    return FULL_RANGE if fills_16_bits or low == high else (low, high)


@dataclass(frozen=True)
class Rules:
    name: str  # in the cache
    square: Callable[[Image.Image, int], np.ndarray]
    levels: Callable[[list[np.ndarray]], tuple[float, ...]] = one_scale


WHOLE, CENTRE = Rules("shown", whole), Rules("centre", centre)


def in_parallel(work: Callable[[Source], Any], paths: Sequence[Source]) -> Iterator[Any]:
    """Each file's result, or its InputError. Pillow and hashlib let threads run side by side."""

    def attempt(block: Sequence[Source]) -> list[Any]:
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


def decode(paths: Sequence[Source], size: int, rules: Rules) -> dict[str, Any]:
    def read(path: Source) -> np.ndarray:
        with opened(path) as image:
            image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes far sooner when smaller
            return rules.square(image, size)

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
            print(f"\rReading images: {i + 1:,} of {len(paths):,}", end=end, file=sys.stderr)
    levels = rules.levels(list(deep.values())) if deep else ()
    for i, image in deep.items():
        images[i] = in_8_bits(image, levels)[:, :, None]
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
    return {"images": pixels, "faults": faults, "levels": levels}


def digest_of(paths: Sequence[Source]) -> str:
    def content(path: Source) -> str:
        try:
            stored = path.read_bytes() if isinstance(path, Path) else path.tobytes()
            return hashlib.sha256(stored).hexdigest()
        except OSError as error:
            return str(error.errno)

    return short_hash(list(in_parallel(content, paths)), 16)


def read(paths: Sequence[Source], size: int, cache: Path | None, rules: Rules) -> Pictures:
    digest, make = digest_of(paths), partial(decode, paths, size, rules)
    if cache is None or len(paths) < MANY:
        return Pictures(**make(), digest=digest)
    path = cache / f"pictures-{rules.name}-{size}-{digest}.pt"
    # A fault may be the machine's, as when memory runs out, so none is kept.
    return Pictures(**remembered(path, make, lambda made: not made["faults"]), digest=digest)


def read_all(
    paths: Sequence[Source], size: int, cache: Path | None, rules: Rules = CENTRE
) -> Tensor:
    pictures = read(paths, size, cache, rules)
    refuse_all([f"{paths[i]} {fault}" for i, fault in pictures.faults.items()])
    return pictures.images
