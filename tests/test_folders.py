"""Folders as they are published, and as they are misread when nobody takes care."""

import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import data
import gan
import metrics
from data import InputError
from imagesets import pictures

N = 40
PAIRS = [("ab"[i % 2], "uv"[(i % 2 + (i % 8 > 5)) % 2]) for i in range(N)]


def picture(i):
    blocks = np.random.default_rng(i).integers(40, 216, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((32, 32), Image.Resampling.BILINEAR)


def write(name="{i}.png", image=picture, folder="set", **options):
    for i, (x1, x2) in enumerate(PAIRS):
        path = Path(folder, name.format(i=i, x1=x1, x2=x2, split="test" if i >= 32 else "train"))
        path.parent.mkdir(parents=True, exist_ok=True)
        image(i).save(path, **options)


def table(
    header="file_name,shape,ground", row="{i}.png,{x1},{x2}", name="set/metadata.csv", rows=range(N)
):
    cells = ({"i": i, "x1": PAIRS[i][0], "x2": PAIRS[i][1], "n": int(i >= 32)} for i in rows)
    lines = [row(**c) if callable(row) else row.format(**c) for c in cells]
    Path(name).write_text("\n".join([header, *lines]), encoding="utf-8")


def load(**flags):
    return data.load("set", attributes=("shape", "ground"), **flags)


def numbers(split):
    """Which picture each image is."""
    every = torch.from_numpy(np.stack([picture(i) for i in range(N)])).permute(0, 3, 1, 2)
    return torch.cdist(split.images.flatten(1).float(), every.flatten(1).float()).argmin(1).tolist()


def assert_read_rightly(dataset, held_out=None):
    everything, layout = dataset.train.join(dataset.held_out), dataset.layout
    assert sorted(numbers(everything)) == list(range(N))
    labels = [
        (layout.x1_names[a], layout.x2_names[b])
        for a, b in zip(everything.x1, everything.x2, strict=True)
    ]
    assert labels == [PAIRS[i] for i in numbers(everything)]
    assert held_out is None or sorted(numbers(dataset.held_out)) == list(held_out)


@pytest.mark.parametrize(
    "name, header, row",
    [
        ("deep/er/{i}.png", "id,path,shape,ground", "9{i}9,deep/er/{i}.png,{x1},{x2}"),
        ("images/{i}.png", "Image ID,shape,ground", "{i}.PNG,{x1},{x2}"),
        ("{x1}/{i:04}.png", "id,shape,ground", "{i},{x1},{x2}"),
        ("{i}.png", "id,shape,ground", "{i}.0,{x1},{x2}"),
        ("{i}.png", "path,shape,ground", "D:\\work\\set\\{i}.png,{x1},{x2}"),
        (unicodedata.normalize("NFD", "é{i}.png"), "file_name,shape,ground", "é{i}.png,{x1},{x2}"),
        ("{i}.png", "40\nshape ground", "{i}.jpg  {x1} {x2}"),  # CelebA's list, and its PNG release
        ("{i}.avif", "file_name,shape,ground", "{i}.avif,{x1},{x2}"),
    ],
)
def test_a_cell_names_an_image_by_path_name_or_stem(name, header, row):
    write(name)
    table(header, row, "set/labels.txt")
    Path("set/README.txt").write_text("My pictures")
    assert_read_rightly(load())


def test_two_readings_are_refused_with_the_flag_that_decides():
    write("images/{i}.png"), write("masks/{i}.png", lambda i: picture(0))
    table("id,shape,ground", "{i},{x1},{x2}")
    with pytest.raises(
        InputError, match="40 faults.*\n.*images/0.png or masks/0.png(.*\n)+and 20 more"
    ):
        load()
    table("image,mask,shape,ground", "images/{i}.png,masks/{i}.png,{x1},{x2}")
    with pytest.raises(InputError, match="image and mask .* --file-column"):
        load()
    Path("set/metadata.csv").rename("outside.csv")
    assert_read_rightly(load(labels="outside.csv", file_column="Image"))


@pytest.mark.parametrize(
    "way", ["numbers", "one table", "a table each", "named tables", "no table"]
)
def test_what_the_user_holds_out_is_never_trained_on(way):
    write(
        {
            "numbers": "{i}.png",
            "named tables": "{i}.png",
            "no table": "{split}/{x1}/{x2}/{i}.png",
        }.get(way, "{split}/{i}.png")
    )
    if way == "numbers":
        table("file_name,shape,ground,split", "{i}.png,{x1},{x2},{n}")
    elif way == "one table":
        table()
    elif way != "no table":
        name = "set/{}/metadata.csv" if way == "a table each" else "set/labels_{}.csv"
        (
            table(name=name.format("train"), rows=range(32)),
            table(name=name.format("test"), rows=range(32, N)),
        )
    assert_read_rightly(load(), held_out=range(32, N))


def test_a_namesake_does_not_stand_in_for_a_lost_file():
    write(), write("thumbnails/{i}.png"), table()
    Path("set/3.png").unlink()
    with pytest.raises(InputError, match="row 5: 3.png is missing"):
        load()


def test_a_class_may_be_called_train():
    write("{x1}/{x2}/{i}.png")
    Path("set/a").rename("set/train")
    assert load().layout.x1_names == ("b", "train")


def test_swap_keeps_each_level_of_subfolders_with_its_attribute():
    write("{x1}/{x2}/{i}.png")
    layout = load(swap=True).layout
    assert (layout.attributes, layout.x1_names) == (("ground", "shape"), ("u", "v"))


def test_copies_and_groups_stay_on_one_side():
    def copy(i):  # the last sixteen are the first, enlarged and compressed
        picture(i % 24).resize((64, 64)).save(
            saved := io.BytesIO(), "JPEG", quality=95, subsampling=0
        )
        return Image.open(saved) if i >= 24 else picture(i)

    write(image=copy), table()
    dataset = load()
    assert len(dataset.held_out) and not set(numbers(dataset.train)) & set(
        numbers(dataset.held_out)
    )
    table("file_name,shape,ground,split", "{i}.png,{x1},{x2},{n}")
    assert len(load().held_out) == 0 and "Left out: 8 rows held out" in data.describe(load())

    (
        write(),
        table("file_name,shape,ground,patient", lambda i, x1, x2, n: f"{i}.png,{x1},{x2},{i // 2}"),
    )
    dataset = load(group="patient")
    held, trained = ({i // 2 for i in numbers(part)} for part in (dataset.held_out, dataset.train))
    assert held and not held & trained


@pytest.mark.parametrize(
    "value, what",
    [
        ("NA", "a placeholder"),
        ("u|v", "a list"),
        ("u.", "another spelling"),
        ("-1", "a placeholder"),
    ],
)
def test_a_doubtful_value_is_warned_of_and_can_be_ignored(value, what):
    (
        write(),
        table(row=lambda i, x1, x2, n: f"{i}.png,{x1},{value if i < 3 else '' if i == 3 else x2}"),
    )
    assert f"{value!r} looks like {what}" in data.describe(load())
    text = data.describe(load(ignore=[value]))
    assert f"3 rows with the label {value!r}" in text and "1 rows with an empty label" in text
    assert "looks like" not in text
    with pytest.raises(InputError, match="no row has that label"):
        load(ignore=["w"])


def test_bins_are_quantiles_named_by_their_ranges():
    write(), table(row="{i}.png,{x1},{i}")
    layout = load(bins=4).layout
    assert layout.x2_names == ("0 to 9", "10 to 19", "20 to 29", "30 to 39") and set(
        layout.have
    ) == {5}
    with pytest.raises(InputError, match="cuts neither"):
        load(bins=40)


def test_a_colour_profile_is_honoured_but_not_for_a_run_of_format_1():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exchanged = (
        profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    )
    write(), table()
    plain = load().train.images.int()
    write(image=lambda i: Image.merge("RGB", picture(i).split()[::-1]), icc_profile=exchanged)
    assert (load().train.images - plain).abs().max() <= 1
    assert torch.equal(load(reader=1).train.images.flip(1), plain)


def test_deep_pixels_get_one_scale_for_the_set():
    write(image=lambda i: Image.fromarray(np.full((32, 32), 30_000 + 10 * i, np.uint16))), table()
    dataset = load()
    grey = dataset.train.join(dataset.held_out).images[:, 0, 0, 0].sort().values
    assert grey.tolist() == [round(255 * i / 39) for i in range(N)]
    assert "30000 is black and 30390 is white" in data.describe(dataset)


def test_one_message_names_every_bad_file_and_they_can_be_skipped():
    write(), table()
    Path("set/1.png").unlink()
    Path("set/2.png").write_bytes(Path("set/2.png").read_bytes()[:99])
    Path("set/3.png").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    with pytest.raises(
        InputError, match="1.png is missing.*\n.*2.png is unreadable.*\n.*HEIC.*\n--skip"
    ):
        load()
    dataset = load(skip_unreadable=True)
    assert sorted(numbers(dataset.train.join(dataset.held_out))) == [0, *range(4, N)]


def test_pixels_are_cached_by_content_and_an_edit_of_the_same_length_shows(monkeypatch, tmp_path):
    monkeypatch.setattr(pictures, "MANY", 10)
    write("{i}.bmp"), table(row="{i}.bmp,{x1},{x2}")
    first, old = load(data_dir=tmp_path), load(reader=1).layout
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "square", None)
        assert torch.equal(load(data_dir=tmp_path).train.images, first.train.images)
    picture(99).save("set/0.bmp")
    assert load(data_dir=tmp_path).layout.source != first.layout.source
    assert load(reader=1).layout == old


def test_a_folder_is_taken_as_it_is_and_unseen_pairs_count_for_balance():
    write(), table()
    assert len(load().train) == 32 and load(unseen=0.5).layout.have == (15, 5, 5, 15)


def test_a_runs_reading_is_stored_and_its_sampled_folder_is_scored(tiny_presets, hasty_oracle):
    write(), table(row=lambda i, x1, x2, n: f"{i}.png,{x1},{x2 if i else '../NA'}")
    flags = ["--dataset", "set", "--attributes", "shape", "ground", "--ignore", "../NA"]
    gan.main([*flags, "--preset", "demo"])
    (run,) = Path("runs").iterdir()
    assert "NA" not in run.name
    gan.main(["--sample", str(run), "--samples", "100"])
    metrics.main([str(run)])
    metrics.main(["samples", *flags, "--out", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["minority"]["n_judged"] == 50
