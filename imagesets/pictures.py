"""Image files, as a viewer shows them, to squares of 8-bit RGB."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .base import InputError

MAX_PIXELS = 80_000_000  # of one file
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")


def find(folder: Path) -> list[Path]:
    """A folder's image files, without the hidden ones that some systems leave beside them."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes)


@contextmanager
def opened(path: Path, where: str) -> Iterator[Image.Image]:
    """Only the header is read here. `where` opens the message if this or later reading fails."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd metadata, and of sizes that we refuse anyway
            with Image.open(path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except FileNotFoundError:
        raise InputError(f"{where} is missing. Restore it, or correct its name.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{where} has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
    except Exception as error:  # damage shows as many different types
        raise InputError(f"{where} is unreadable ({error}). Save it as PNG or JPEG.") from error


def square(image: Image.Image, size: int) -> np.ndarray:
    """(size, size, 3): upright, over white, and cropped to its centre."""
    image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes far sooner at a smaller scale
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):  # convert would clip 16 bits to white, not scale them
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("its pixels have neither 8 nor 16 bits")
        image = Image.fromarray((levels / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.LANCZOS))


def read_all(files: Mapping[Path, str], size: int) -> Tensor:
    """(N, 3, size, size) uint8, from each path and the words by which a message would name it."""
    for path, where in files.items():  # headers first, so that a bad last file costs no long wait
        with opened(path, where):
            pass
    images = np.empty((len(files), size, size, 3), np.uint8)
    for i, (path, where) in enumerate(files.items(), 1):
        with opened(path, where) as image:
            images[i - 1] = square(image, size)
        if i % 500 == 0 or i == len(files) > 500:
            end = "\n" if i == len(files) else ""
            print(
                f"\rReading images: {i:,} of {len(files):,}", end=end, file=sys.stderr, flush=True
            )
    return torch.from_numpy(images).permute(0, 3, 1, 2)
