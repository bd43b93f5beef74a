"""Caches and locks on the disks that people really have."""

import errno
import json
import os
import socket
import sys
from pathlib import Path
from unittest.mock import patch

import data
import gan
from support import files
from support.errors import InputError, exit_on_error
from support.notebook import Notebook

import pytest
import torch
from helpers import run
from PIL import Image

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


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_one_of_two_jobs_is_refused(tiny_presets, quick_runs, monkeypatch, code):
    def no_flock(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", no_flock)
    save, jobs = Notebook.save, iter([lambda: run(gan, "a", "--steps2", "6")])

    def save_and_meet_another_job(notebook):
        save(notebook)
        next(jobs, lambda: None)()

    monkeypatch.setattr(Notebook, "save", save_and_meet_another_job)
    with pytest.raises(InputError, match="another process has taken a over"):
        run(gan, "a", "--steps2", "4")
    assert run(gan, "a")["step"] == 10


def test_a_file_that_a_viewer_holds_is_replaced_once_it_lets_go(monkeypatch):
    refusals, replace = iter([True, True]), os.replace

    def as_on_windows(new, old):
        if next(refusals, False):
            raise PermissionError
        replace(new, old)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    files.write_whole(Path("grid.png"), b"new")
    assert Path("grid.png").read_bytes() == b"new"


def test_a_preview_replaces_its_own_files_and_nobody_elses():
    for corr in "0.9", "0.95":
        data.main(["--preset", "demo", "--corr", corr])
    Path("preview/train.npz").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        data.main(["--preset", "demo"])
    assert Path("preview/train.npz").read_text() == "mine"


def test_a_folder_that_a_killed_sampling_left_is_passed_over():
    Path("samples").mkdir()
    Path("samples/000000.png").write_text("half")
    with files.samples_folder(None, None) as (folder, _):
        assert folder == Path("samples-2")


def test_a_name_that_is_not_unicode_is_written_and_read_back():
    files.write_folder(Path(), [(Image.new("L", (1, 1)), {"source": "caf\udce9.png"})])
    assert json.loads(Path("metadata.jsonl").read_bytes())["source"] == "caf\udce9.png"


def test_torchs_failed_allocation_is_one_line_and_another_fault_is_not_hidden():
    with pytest.raises(SystemExit, match="memory ran out"):
        exit_on_error(lambda: torch.empty(2**50))
    with pytest.raises(RuntimeError):
        exit_on_error(lambda: torch.ones(2) @ torch.ones(3))


def test_a_run_clears_a_killed_write_and_outlives_a_preview_that_fails(tiny_presets, quick_runs):
    Path("run").mkdir()
    Path("run/.checkpoint.pt.123.tmp").write_text("half")
    with patch.object(files, "save_picture", side_effect=OSError("a viewer has it open")):
        run(gan, "run")
    assert Path("run/results.json").exists() and not list(Path("run").glob("*.tmp"))


def test_many_flags_make_a_name_that_a_file_system_takes():
    keys = "lr_g", "lr_d", "lr_res", "lr_d_res", "spread", "ema", "corr", "unseen"
    names = [
        gan.SCRIPT.main(["--where", "--set", *(f"{key}={value}" for key in keys)]).name
        for value in (1e-3 / 3, 1e-3 / 7)
    ]
    assert len(names[0]) < 100 and names[0] != names[1]


def test_two_commands_at_once_never_share_a_folder_or_a_seed():
    with files.samples_folder(None, None) as first, files.samples_folder(None, None) as second:
        assert (first, second[0]) == ((Path("samples"), 0), Path("samples-2")) and second[1] != 0
        with pytest.raises(InputError, match="being written"), files.new_folder([first[0]]):
            pass
    assert not os.path.exists("samples")  # it was left empty


def test_a_cache_is_its_owners_alone():
    files.cached(Path("cache/x"), [], lambda: 1)
    assert next(Path("cache").glob("*.pt")).stat().st_mode & 0o077 == 0


def test_a_download_gives_up_on_silence_and_writes_no_percentages_to_a_file(capsys):
    with files.downloading():
        print("50%", file=sys.stderr)
        with socket.socket() as connection:
            assert connection.gettimeout() < 30
    assert socket.getdefaulttimeout() is None and not capsys.readouterr().err
