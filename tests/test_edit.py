"""The residual editor: what it learns, what it is scored on, and the files that it writes."""

import json
from dataclasses import replace
from pathlib import Path

import data
from beyond import edit, edit_files
from support import runs, show
from support.errors import InputError

import numpy as np
import pytest
import torch
from helpers import InMemory, changed, interrupt, load, picture, run, table, write
from PIL import Image

FOLDER = ["--dataset", "set", "--attributes", "shape", "ground", "--corr", "natural"]
FAST = ["--ema", "0"]  # so that four steps show in the edits


@pytest.fixture
def finished(tiny_presets, hasty_oracle):
    write(image=lambda i: picture(i).resize((96, 64))), table()
    return run(edit, "run", *FOLDER, *FAST)


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metadata.jsonl").read_text().splitlines()]


def test_it_learns_to_recolour_held_out_digits_and_keeps_them(digits, judge):
    s = replace(edit.PRESETS["demo"], steps2=250, width=8, width_d=12, lr_res=4e-3)
    model = InMemory().rehearse(digits.layout, digits.train, s)
    _, edits = edit_files.edits_of(model.edit, digits.held_out, digits.layout, 3, 0, "cpu")
    assert judge.correctness(edits)["correctness"] > 0.3  # the sources score 0


def test_the_judge_gets_held_out_edits_and_the_classifier_training_edits(finished):
    dataset = load()
    for name, part in ("samples.npz", dataset.held_out), ("training-edits.npz", dataset.train):
        edits = data.load_samples(
            Path("run", name), dataset.layout
        )  # after four steps, nearly copies
        sources = part[dataset.layout.is_majority(part)]
        nearest = torch.cdist(
            *(x.images.flatten(1).float() for x in (edits, dataset.train.join(dataset.held_out)))
        )
        assert ((nearest.argmin(1) >= len(dataset.train)) == (part is dataset.held_out)).all()
        assert len(edits) == len(sources) and not dataset.layout.is_majority(edits).any()
    results = runs.load_results(Path("run"))
    assert results["majority"] is None and results["minority"]["oracle_too_weak"]
    assert "unreliable" in show.table(results) and Image.open("run/edits.png").width > 500


def test_balance_names_each_source_and_repeats_the_verdict(finished, capsys):
    capsys.readouterr()
    edit.SCRIPT.main(["--sample", "run", "--balance", "--out", "more"])
    assert "too few held-out images: the rare pairs have 2" in capsys.readouterr().out
    sources = [row["source"] for row in rows("more")]
    assert len(sources) == len(set(sources)) == 20 and set(sources) <= set(load().files)
    for row in rows("more"):
        edited, source = (
            np.asarray(Image.open(p), float)
            for p in (f"more/{row['file_name']}", f"set/{row['source']}")
        )
        assert edited.shape == (64, 96, 3) and 0 < abs(edited - source).mean() < 20


def test_the_verdict_is_on_the_images_that_are_written(tiny_presets, hasty_oracle, monkeypatch):
    def with_stripes(self, y, x):  # so fine that enlarging and shrinking them changes them
        return y + 0.3 * (torch.arange(32) % 2)

    monkeypatch.setattr(edit.ResidualEditor, "edit", with_stripes)
    write(image=lambda i: picture(i).resize((200, 150))), table()
    run(edit, "run", *FOLDER)
    edit.SCRIPT.main(["--sample", "run", "--balance", "--anyway", "--out", "more"])
    written, judged = (
        data.load_samples(Path(name), load().layout).images.flatten(1)
        for name in ("more", "run/training-edits.npz")
    )
    assert len(written) == 20 and (written[:, None] == judged).all(2).any(1).all()


def test_the_users_own_files_are_edited_also_at_full_size(finished):
    Path("mine").mkdir()
    picture(1).resize((150, 90)).save("mine/a.png"), picture(2).save("b.jpg")
    argv = ["--sample", "run", "--images", "mine", "b.jpg", "--x1", "a", "--x2"]
    edit.SCRIPT.main([*argv, "v", "--out", "large"])
    assert [row["source"] for row in rows("large")] == [str(Path("mine/a.png")), "b.jpg"]
    large, source = (np.asarray(Image.open(p), float) for p in ("large/000000.png", "mine/a.png"))
    assert large.shape == source.shape and 0 < abs(large - source).mean() < 20
    edit.SCRIPT.main([*argv, "v", "--no-full-size", "--out", "small"])
    assert Image.open("small/000000.png").size == (32, 32)
    for flags, cause in [
        ([*argv, "u"], "what a usually has"),
        (argv[:5], "takes --x1"),
        (["--images", "b.jpg"], "Add --sample"),
        (["--stage1", "run"], "no stage I"),
        ([*argv[:3], "lost.png", *argv[5:], "v"], "lost.png is missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            edit.SCRIPT.main(flags)


def test_it_resumes_exactly(finished):
    interrupt(edit, "again", 3, *FOLDER, *FAST)
    assert not changed(finished, run(edit, "again", *FOLDER))


def test_sampling_writes_only_edits_and_none_that_lose_their_object(finished, monkeypatch):
    edit.SCRIPT.main(["--sample", "run", "--samples", "4"])
    assert {(row["shape"], row["ground"]) for row in rows("samples")} == {("a", "v"), ("b", "u")}
    monkeypatch.setattr(edit.ResidualEditor, "edit", lambda self, y, x: torch.rand_like(y))
    with pytest.raises(InputError, match="cannot do this job: 100% .* --anyway"):
        edit.SCRIPT.main(["--sample", "run", "--balance", "--out", "more"])
    assert not Path("more").exists()
    edit.SCRIPT.main(["--sample", "run", "--balance", "--out", "more", "--anyway"])
    assert len(rows("more")) == 20
