"""Files that survive a crash, a full disk and a second process."""

import hashlib
import io
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from .base import InputError


def write_whole(path: Path, content: bytes) -> None:
    """Afterwards `path` holds the new content or the old, whatever happens in between."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        partial.replace(path)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"{path} could not be written: {cause}. Mend that, and repeat.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def save_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # on a full disk, torch's own writer fails without naming the cause
    torch.save(content, buffer)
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
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Keep other processes out, and yield whether this file system can.

    The system lets go of the lock when a process is killed, so none is ever stale.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, -1 if wait else 0, fallback_to_soft=False))
            is_locked = True
        except Timeout:
            raise InputError(
                f"another process is using {path.parent}. Wait, or change --out."
            ) from None
        except OSError:  # a read-only folder, or no flock, as on many clusters
            is_locked = False
        yield is_locked


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for block in (block for tensor in tensors for block in tensor.split(1024)):
        digest.update(block.numpy().tobytes())
    return digest.hexdigest()[:16]


def remembered(path: Path, make: Callable[[], Any]) -> Any:
    """What `path` holds, or else make(), which is then kept there."""
    with locked(path.with_suffix(".lock")):  # of runs that start together, one does the work
        if path.exists():
            return load_tensors(path, "Delete it, and it will be made again.")
        made = make()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_tensors(path, made)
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
