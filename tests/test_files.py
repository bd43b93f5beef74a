"""Caches and locks on the disks that people really have."""

import errno
import os
from pathlib import Path

import pytest
import torch

import data
from data import InputError
from imagesets import files

fcntl = pytest.importorskip("fcntl")


def test_a_cache_with_a_hole_in_it_is_refused():
    files.cached(Path("cache/x"), [], lambda: torch.randn(100_000))
    (path,) = Path("cache").glob("*.pt")
    with open(path, "r+b") as file:
        file.seek(100_000)
        file.write(bytes(2**16))
    with pytest.raises(InputError, match="damaged. Delete it"):
        files.cached(Path("cache/x"), [], list)


def test_a_read_only_folder_serves_what_is_cached_and_warns_of_the_rest(monkeypatch, capsys):
    files.cached(Path("cache/x"), [], lambda: 1)

    def read_only(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "open", read_only)  # locks
    monkeypatch.setattr(os, "fsync", read_only)
    assert files.cached(Path("cache/x"), [], lambda: 2) == 1 and not capsys.readouterr().err
    assert files.cached(Path("cache/y"), [], lambda: 2) == 2
    assert "nothing is cached" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_nothing_is_locked_and_nothing_goes_stale(monkeypatch, code):
    def no_flock(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", no_flock)
    with files.locked(Path("lock")) as first, files.locked(Path("lock"), wait=False) as second:
        assert not first and not second


def test_a_preview_replaces_its_own_files_and_nobody_elses():
    for corr in "0.9", "0.95":
        data.main(["--preset", "demo", "--corr", corr])
    Path("preview/train.npz").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        data.main(["--preset", "demo"])
    assert Path("preview/train.npz").read_text() == "mine"
