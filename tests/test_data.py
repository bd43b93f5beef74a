import json
import struct

import data
from support import asking, files, flags, show, sources
from support.errors import InputError
from support.settings import Choice, strength

import numpy as np
import pytest
import torch
from helpers import load_set
from PIL import Image


@pytest.fixture
def full_size(monkeypatch):
    """As many digits as MNIST has, each a single pixel. Counting needs no more."""

    def part(n):
        return torch.full((n, 1, 1), 255, dtype=torch.uint8), torch.arange(n) % 10

    monkeypatch.setattr(sources, "mnist", lambda folder: (part(60_000), part(10_000)))


@pytest.mark.parametrize(
    "corr, minority, majority",
    [(0.95, 2450, 52552), (0.98, 986, 54014), (0.99, 492, 54510), (0.995, 249, 54751)],
)
def test_counts_match_table_3(full_size, corr, minority, majority):
    dataset = load_set("cmnist", corr)
    counts = dataset.layout.counts(dataset.train)
    assert counts.trace() == pytest.approx(majority, rel=0.02)
    assert counts.sum() - counts.trace() == pytest.approx(minority, rel=0.02)
    assert counts.min() > 0


def test_balanced_sets_have_every_pair_equally_often(full_size):
    dataset = load_set("cmnist", "balanced")
    for split in dataset.held_out, dataset.oracle_train:
        assert len(dataset.layout.counts(split).unique()) == 1
    counts = dataset.layout.counts(dataset.train)
    assert counts.max() / counts.min() < 1.05


def test_colours_follow_the_palette_with_the_stated_spread(full_size):
    train = load_set("cmnist", 0.95).train
    error = (train.images[:, :, 0, 0] + 0.5) / 255 - torch.tensor(data.PALETTE)[train.x2]
    assert error.mean().abs() < 1e-3
    assert error.std() == pytest.approx(0.005, rel=0.1)


def test_the_background_is_black(digits):
    assert digits.train.images[:, :, 0, 0].max() == 0
    assert digits.train.images.flatten(1).amax(1).min() > 0


def test_the_seed_draws_the_training_set_and_nothing_else(digits):
    same, other = (load_set("cmnist", 0.95, seed, preset="demo") for seed in (0, 1))
    assert torch.equal(same.train.images, digits.train.images)
    assert not torch.equal(other.train.images, digits.train.images)
    assert torch.equal(other.held_out.images, digits.held_out.images)
    assert torch.equal(other.oracle_train.images, digits.oracle_train.images)


def test_no_held_out_digit_is_trained_on():
    train, held = (
        {image.numpy().tobytes() for image in grey}
        for grey, _ in data.digits(Choice(preset="demo"), None)
    )
    assert (len(train), len(held), len(train & held)) == (4000, 1000, 0)


@pytest.mark.parametrize("text, corr", [("0.99", 0.99), ("99%", 0.99), ("99.9%", 0.999)])
def test_corr_as_a_share_or_a_percentage(text, corr):
    assert strength(text) == corr


@pytest.mark.parametrize("text", ["99", "1.0", "100%", "0", "-0.5", "nan", "nan%", "%", "0,99"])
def test_corr_outside_its_range_is_refused(text):
    with pytest.raises(InputError, match="--corr"):
        flags.checked({"corr": text}, Choice)


def test_a_strength_that_rounds_the_minority_away_is_refused():
    with pytest.raises(InputError, match="no minority"):
        load_set("cmnist", 0.99999, preset="demo")


def test_missing_mnist_says_where_the_files_go(tmp_path):
    with pytest.raises(InputError, match="MNIST.raw"):
        load_set("cmnist", data_dir=tmp_path)


def test_every_pixel_value_survives_the_trip_through_floats():
    levels = torch.arange(256).to(torch.uint8)
    assert torch.equal(data.to_uint8(data.to_float(levels)), levels)


def test_the_script_prints_the_counts_and_saves_the_set(digits, tmp_path, capsys):
    data.main(["--preset", "demo", "--corr", "95%"])
    assert "3820 majority, 180 minority" in capsys.readouterr().out
    saved = data.load_samples(tmp_path / "preview/train.npz", digits.layout)
    for column in "images", "x1", "x2":
        assert torch.equal(getattr(saved, column), getattr(digits.train, column))
    assert Image.open(tmp_path / "preview/train.png").size == (902, 302)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"images": np.zeros((2, 28, 28, 3), np.float32)}, "float32"),
        ({"images": np.zeros((2, 3, 28, 28), np.uint8)}, "N × H × W × C"),
        ({"images": np.zeros((2, 32, 32, 3), np.uint8)}, r"\(28, 28, 3\)"),
        ({"x1": np.array([0, 10])}, "x1 does not fit"),
        ({"x2": np.array([0.5, 1])}, "x2 does not fit"),
        ({"x2": np.array([0])}, "x2 does not fit"),
    ],
)
def test_a_wrong_npz_is_refused_with_its_cause(digits, tmp_path, change, cause):
    arrays = {"images": np.zeros((2, 28, 28, 3), np.uint8), "x1": [0, 1], "x2": [0, 1]}
    np.savez(tmp_path / "s.npz", **arrays | change)
    with pytest.raises(InputError, match=cause):
        data.load_samples(tmp_path / "s.npz", digits.layout)


def test_a_saved_folder_holds_the_same_pixels_and_names(digits, tmp_path):
    split = digits.held_out[::400]
    pictures, cells = map(show.to_picture, split.images), asking.cells_of(split, digits.layout)
    with files.new_folder([tmp_path / "out"]) as out:
        files.write_folder(out, zip(pictures, cells, strict=True))
    rows = [json.loads(line) for line in (tmp_path / "out/metadata.jsonl").read_text().splitlines()]
    for row, image, x1, x2 in zip(rows, split.images, split.x1, split.x2, strict=True):
        assert (row["digit"], row["colour"]) == (str(int(x1)), str(int(x2)))
        pixels = np.array(Image.open(tmp_path / "out" / row["file_name"]))
        assert np.array_equal(pixels, image.permute(1, 2, 0))


@pytest.mark.parametrize(
    "counts, enough, kept",
    [((3, 40), 10, [3, 10]), ((20, 40), 10, [20, 20]), ((3, 40), 0, [3, 40]), ((3, 9), 10, [3, 9])],
)
def test_a_plentiful_rare_pair_is_cut_but_never_below_the_rarest(zigzags, counts, enough, kept):
    x1 = torch.arange(2).repeat_interleave(torch.tensor(counts))
    evened = zigzags.layout.evened(data.Labels(x1, 1 - x1, torch.empty(len(x1), 0)), enough)
    assert evened.x1.bincount().tolist() == kept


def test_other_images_under_mnists_names_are_refused(tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for part in "train", "t10k":
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 1, 28, 28) + bytes(784)
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 1) + bytes(1))
    with pytest.raises(InputError, match="are not MNIST"):
        load_set("cmnist", data_dir=tmp_path)
    (raw / "train-images-idx3-ubyte").rename(raw / "train-images.idx3-ubyte")
    with pytest.raises(InputError, match="Put train-images-idx3-ubyte, "):
        load_set("cmnist", data_dir=tmp_path)
