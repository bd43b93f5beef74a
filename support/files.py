"""Files that survive a crash, a full disk and a second process."""

import hashlib
import io
import json
import os
import socket
import sys
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from itertools import count
from pathlib import Path
from typing import Any

from support.errors import InputError

import numpy as np
import torch
from filelock import FileLock, Timeout
from PIL import Image
from torch import Tensor

MARK = ".being-written"
SILENCE = 25  # seconds. MNIST has two hosts, so a download fails within a minute.


def replace_patiently(new: Path, old: Path) -> None:
    """Windows refuses while a viewer or a virus scanner has the old file open."""
    for seconds in 0.1, 0.5, 2, 10:
        with suppress(PermissionError):
            return os.replace(new, old)
        time.sleep(seconds)
    os.replace(new, old)


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Afterwards `path` holds the new content or the old, whatever happens in between."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(partial, "wb", opener=lambda name, how: os.open(name, how, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        replace_patiently(partial, path)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"{path} could not be written: {cause}. Mend that, and repeat.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def save_tensors(path: Path, content: Any, mode: int = 0o666) -> None:
    buffer = io.BytesIO()  # on a full disk, torch's own writer fails without naming the cause
    torch.save(content, buffer)
    write_whole(path, buffer.getvalue(), mode)


def save_samples(path: Path, split: Any) -> None:
    """Labelled images, as N × H × W × C, which image libraries expect."""
    buffer, images = io.BytesIO(), split.images.permute(0, 2, 3, 1).numpy()
    np.savez_compressed(buffer, images=images, x1=split.x1.numpy(), x2=split.x2.numpy())
    write_whole(path, buffer.getvalue())


def save_picture(path: Path, picture: Image.Image, **options: Any) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", **options)
    write_whole(path, buffer.getvalue())


def load_tensors(path: Path, remedy: str) -> Any:
    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load does not look at the checksums
                raise ValueError("bad checksum")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damage shows as many different types
            raise InputError(f"{path} is damaged. {remedy}") from error


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes out, where the file system can.

    The system lets go of the lock when a process is killed, so none is ever stale.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, -1 if wait else 0, fallback_to_soft=False))
        except Timeout:
            raise InputError(
                f"another process is using {path.parent}. Wait, or change --out."
            ) from None
        except OSError:  # a read-only folder, or no flock, as on many clusters
            pass
        yield


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for block in (block for tensor in tensors for block in tensor.split(1024)):
        digest.update(block.numpy().tobytes())
    return digest.hexdigest()[:16]


def remembered(path: Path, make: Callable[[], Any], keep: Callable = lambda made: True) -> Any:
    """What `path` holds, or else make(), which is then kept there."""
    with locked(path.with_suffix(".lock")):  # of runs that start together, one does the work
        if path.exists():
            return load_tensors(path, "Delete it, and it will be made again.")
        for left in path.parent.glob(f".{path.name}.*.tmp"):  # by a process that was killed
            left.unlink(missing_ok=True)
        made = make()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if keep(made):
                save_tensors(path, made, 0o600)  # it may hold the pixels of a private folder
        except OSError as error:
            print(f"warning: nothing is cached for the next run. {error}", file=sys.stderr)
        return made


def cached(path: Path, sources: list[Tensor], make: Callable[[], Any]) -> Any:
    """make(), stored beside `path` under a hash of the tensors that it depends on."""
    return remembered(path.with_name(f"{path.name}-{digest_of(sources)}.pt"), make)


def refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    """For a folder that is not ours, before files with these names are written in it."""
    paths = [folder / name for name in names]
    if theirs := [path.name for path in paths if path.exists() and path.stat().st_size]:
        raise InputError(
            f"{folder} holds {', '.join(theirs)}, which this command would overwrite. "
            "Give --out a new folder."
        )


def is_ours(path: Path, signature: str) -> bool:
    """Whether a file opens with the words that one of our commands signs it with."""
    return path.is_file() and signature.encode() in path.read_bytes()[:200]


def claim(folder: Path) -> bool:
    """Take a new or empty folder. Of two processes that try at once, only one can make the mark."""
    if folder.is_file() or any(folder.glob("*")):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / MARK).touch(exist_ok=False)
    except FileExistsError:
        return False
    if is_filled := len(os.listdir(folder)) > 1:  # by another process, in the meantime
        (folder / MARK).unlink()
    return not is_filled


@contextmanager
def new_folder(choices: Iterable[Path]) -> Iterator[Path]:
    """The first that is free. It is taken at once, so a bad path costs nothing."""
    for folder in choices:
        was_there = folder.exists()
        if claim(folder):
            try:
                yield folder
            finally:
                (folder / MARK).unlink()
                with suppress(OSError):  # it goes only if it is empty, as after a refusal
                    if not was_there:
                        folder.rmdir()
            return
    raise InputError(f"{folder} is not empty, or is being written. Give --out a new folder.")


@contextmanager
def samples_folder(out: Path | None, seed: int | None) -> Iterator[tuple[Path, int]]:
    """By default samples/, then samples-2/ and so on, each with a seed that draws new images."""
    usual = (Path(f"samples-{i}" if i > 1 else "samples") for i in count(1))
    with new_folder([out] if out else usual) as folder:
        turn = "" if out else folder.name.partition("-")[2]
        own = 2**31 + int(turn) if turn else 0  # beyond any seed that a flag can give
        yield folder, own if seed is None else seed


@contextmanager
def downloading() -> Iterator[None]:
    """A silent host is given up on, and a log file gets no percentages."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE)
    try:
        with redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            yield
    finally:
        socket.setdefaulttimeout(before)


def write_folder(folder: Path, rows: Iterable[tuple[Image.Image, dict[str, Any]]]) -> None:
    """Numbered PNGs and a metadata.jsonl: the Hugging Face image-folder convention.

    A write that is cut short takes its files away, so that the command can be repeated.
    """
    lines, written = [], []
    try:
        for i, (picture, cells) in enumerate(rows):
            written.append(folder / f"{i:06}.{'tif' if picture.mode == 'F' else 'png'}")
            picture.save(written[-1])
            lines.append(json.dumps({"file_name": written[-1].name, **cells}, ensure_ascii=False))
        text = "".join(f"{line}\n" for line in lines)  # a file's name need not be valid Unicode
        write_whole(folder / "metadata.jsonl", text.encode(errors="backslashreplace"))
    except BaseException:
        for path in written:
            path.unlink(missing_ok=True)
        raise
    print(f"Wrote {len(lines)} images and metadata.jsonl in {folder}")
