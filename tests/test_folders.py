"""Folders as they are published, and as they are misread when nobody takes care."""

import io
import json
import unicodedata
from collections import Counter
from pathlib import Path

import data
import gan
import metrics
from support import files, pictures, preview
from support.errors import InputError
from support.own import holdout
from tools import api

import numpy as np
import pytest
import torch
from helpers import PAIRS, N, assert_read_rightly, load, load_set, numbers, picture, table, write
from PIL import Image, ImageCms, ImageEnhance, ImageOps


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
        (
            "pics/{i}.png",
            ",file,shape,ground",
            lambda i, x1, x2, n: f"{(i + 1) % N},lost/pics/{i}.png,{x1},{x2}",
        ),
        (
            "p{i}.png",
            '"file" "shape" "ground"',
            '"{i}" "p{i}.png" "{x1}" "{x2}"',
        ),  # R's write.table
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
    "column, trained, held",
    [
        ("split", "0", "1"),
        ("set", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("is_valid", "False", "True"),
        ("is_training_img", "1", "0"),
        ("purpose", "", "holdout"),
    ],
)
def test_a_split_column_is_known_by_its_values(column, trained, held):
    write()
    table(
        f"file_name,shape,ground,{column}",
        lambda i, x1, x2, n: f"{i}.png,{x1},{x2},{[trained, held][n]}",
    )
    assert_read_rightly(load(), held_out=range(32, N))


@pytest.mark.parametrize("other", ["test", "holdout", "site B"])
@pytest.mark.parametrize("tables", ["set/all.csv", "set/{}/metadata.csv", "set/faces_{}.csv", None])
def test_a_split_is_known_by_its_place(tables, other):
    write("{split}/{i}.png" if tables else "{split}/{x1}/{x2}/{i}.png")
    Path("set/test").rename(f"set/{other}")
    if tables == "set/all.csv":
        table(name=tables)
    elif tables:
        table(name=tables.format("train"), rows=range(32))
        table(name=tables.format(other), rows=range(32, N))
    assert_read_rightly(load(), held_out=range(32, N))


def test_json_lines_whose_first_row_has_no_split():
    write()
    rows = [{"file_name": f"{i}.png", "shape": a, "ground": b} for i, (a, b) in enumerate(PAIRS)]
    rows[32:] = [row | {"split": "test"} for row in rows[32:]]
    Path("set/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_read_rightly(load(), held_out=range(32, N))


def test_what_may_be_a_split_is_refused_with_the_flag_that_decides():
    write()
    table(
        "file_name,shape,ground,vehicle",
        lambda i, x1, x2, n: f"{i}.png,{x1},{x2},{['train', 'bus'][n]}",
    )
    with pytest.raises(InputError, match="'vehicle' has bus, train.*--split none"):
        load()
    assert_read_rightly(load(split="vehicle"), held_out=range(32, N))
    assert sorted(numbers(load(split="none").held_out)) != list(range(32, N))


def test_our_own_output_is_not_taken_for_data(tiny_presets, hasty_oracle, monkeypatch):
    write("{x1}/{x2}/{i}.png")
    flags = ["--dataset", ".", "--attributes", "shape", "ground", "--preset", "demo"]
    with monkeypatch.context() as patch:
        patch.chdir("set")
        run = gan.SCRIPT.main(flags)
        gan.SCRIPT.main(["--sample", str(run), "--balance"])
        data.main(flags)
    assert_read_rightly(load())


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda t: t.encode("utf-16"), "not UTF-8"),
        (
            lambda t: (
                t.replace("3.png,b,v,", '3.png,b,v,"big', 1)
                .replace("5.png,b,v,", '5.png,b,v,12"', 1)
                .encode()
            ),
            "row 5: a quote is not closed",
        ),
    ],
)
def test_a_text_table_that_cannot_be_read_names_the_true_cause(spoil, cause):
    write(), table("file,shape,ground,note", "{i}.png,{x1},{x2},", "set/labels.txt")
    Path("set/labels.txt").write_bytes(spoil(Path("set/labels.txt").read_text()))
    with pytest.raises(InputError, match=cause):
        load()


def test_a_namesake_does_not_stand_in_for_a_lost_file():
    write(), write("thumbnails/{i}.png"), table()
    Path("set/3.png").unlink()
    with pytest.raises(InputError, match="row 5: 3.png is missing"):
        load()


@pytest.mark.parametrize("names", [("bus", "train"), ("invalid", "valid")])
def test_a_class_may_have_a_splits_name(names):
    write("{x1}/{x2}/{i}.png")
    for old, new in zip("ab", names, strict=True):
        Path("set", old).rename(f"set/{new}")
    dataset = load()
    assert dataset.layout.x1_names == names and len(dataset.train) == 32
    assert f"shape is the outer folder: {', '.join(names)}" in preview.describe(dataset)


def test_folders_that_only_say_whether_a_pair_is_usual_are_no_labels():
    write("{x1}/{x2}/{i}.png")
    Path("set/a").rename("set/align"), Path("set/b").rename("set/conflict")
    with pytest.raises(InputError, match="align and conflict, are no labels"):
        load()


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
    assert len(load().held_out) == 0 and "Left out: 8 rows held out" in preview.describe(load())


def compressed(image):
    image.save(saved := io.BytesIO(), "JPEG", quality=50)
    return Image.open(saved)


@pytest.mark.parametrize(
    "change",
    [
        ImageOps.mirror,
        compressed,
        lambda image: image.crop((1, 0, 32, 31)).resize((32, 32)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.05),
        lambda image: image.convert("L").convert("RGB"),
    ],
)
def test_a_changed_copy_is_found_and_another_picture_is_not(change):
    both = np.stack([picture(i) if i < 100 else change(picture(i - 100)) for i in range(200)])
    groups = holdout.joined(holdout.copies(torch.from_numpy(both).permute(0, 3, 1, 2)), 200)
    assert groups[:100].equal(groups[100:]) and len(groups.unique()) == 100


@pytest.mark.parametrize("tie", ["a column", "a folder", "a file's name"])
def test_a_patients_images_stay_on_one_side_unasked(tie):
    name = {"a folder": "p{0}/{1}.png", "a file's name": "{0}_{1}.png"}.get(tie, "{1}.png").format
    for i in range(N):
        Path("set", name(i // 2, i)).parent.mkdir(parents=True, exist_ok=True)
        picture(i).save(Path("set", name(i // 2, i)))
    cell = lambda i: i // 2 if tie == "a column" else i % 3  # noqa: E731
    table(
        "file_name,shape,ground,who", lambda i, x1, x2, n: f"{name(i // 2, i)},{x1},{x2},{cell(i)}"
    )
    dataset = load()
    held, trained = ({i // 2 for i in numbers(part)} for part in (dataset.held_out, dataset.train))
    assert held and not held & trained and "Kept on one side" in preview.describe(dataset)


@pytest.mark.parametrize("change", [ImageOps.flip, lambda y: y.rotate(90), lambda y: y.rotate(180)])
def test_a_turned_copy_is_found(change):
    test_a_changed_copy_is_found_and_another_picture_is_not(change)


def test_the_users_split_loses_a_trained_patient_and_keeps_a_shared_age():
    write()
    for column, held_out in ("patient_id", 0), ("age", 8):
        table(
            f"file_name,shape,ground,split,{column}",
            lambda i, x1, x2, n: f"{i}.png,{x1},{x2},{n},{i % 20}",
        )
        assert len(load().held_out) == held_out


@pytest.mark.parametrize("value", ["NA", "n.a.", "TBD", "#VALUE!", "?", "u|v", "none", "-1", "u/v"])
def test_a_gap_or_a_list_is_no_class(value):
    (
        write(),
        table(row=lambda i, x1, x2, n: f"{i}.png,{x1},{value if i < 3 else '' if i == 3 else x2}"),
    )
    flags = {}
    if value in ("none", "-1", "u/v"):  # these can be meant
        with pytest.raises(InputError, match="in 3 rows, which may be no class.*--classes"):
            load()
        flags = {"ignore": [value]}
    text = preview.describe(dataset := load(**flags))
    assert f"3 rows with the label {value!r}" in text and "1 rows with an empty label" in text
    assert dataset.layout.x2_names == ("u", "v") and value in load(classes=[value]).layout.x2_names
    with pytest.raises(InputError, match="no row has the label 'w'"):
        load(ignore=["w"])


def test_numbers_are_one_class_however_written_and_sort_as_numbers():
    write(), table(row=lambda i, x1, x2, n: f"{i}.png,{-1 if x1 == 'a' else 1},{i % 13}{'.0' * n}")
    layout = load().layout
    assert layout.x1_names == ("-1", "1") and layout.x2_names == tuple(map(str, range(13)))
    assert "5" not in load(ignore=["5.0"]).layout.x2_names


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
    assert "30000 is black and 30390 is white" in preview.describe(dataset)
    burnt_in = np.full((32, 32), 30_000, np.uint16)
    burnt_in[:4, :8] = 65_535
    Image.fromarray(burnt_in).save("set/0.png")
    assert load().layout.levels == dataset.layout.levels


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
        patch.setattr(pictures, "as_shown", None)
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
    gan.SCRIPT.main([*flags, "--preset", "demo"])
    (run,) = Path("runs").iterdir()
    assert "NA" not in run.name
    gan.SCRIPT.main(["--sample", str(run), "--samples", "100"])
    metrics.main([str(run)])
    metrics.main(["samples", *flags, "--out", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["minority"]["n_judged"] == 50


def test_a_counter_that_starts_again_in_each_folder_ties_nothing():
    counts = Counter()
    for i in range(4 * N):
        folder = Path("set", "test" if i % 40 >= 30 else "train", *PAIRS[i % 8])
        folder.mkdir(parents=True, exist_ok=True)
        counts[folder] += 1
        pixels = np.random.default_rng(i).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"pic_{counts[folder]:03}.png")
    assert len(load().held_out) == 40 and len(load(reader=4).held_out) <= 40
    assert "only 16 rare images are held out" in preview.describe(load())


def test_a_run_keeps_its_list_under_other_rules_and_is_refused_once_a_file_changes(
    tiny_presets, hasty_oracle, monkeypatch
):
    write(), table()
    flags = ["--dataset", "set", "--attributes", "shape", "ground", "--preset", "demo"]
    run, before = gan.SCRIPT.main(flags), load()
    assert len(json.loads((run / "images.json").read_text())["images"]) == N
    with monkeypatch.context() as patch:
        patch.setattr(holdout, "a_fifth", None)
        again = api.load(run).dataset
    assert again.layout == before.layout and again.held_out.images.equal(before.held_out.images)
    for change in lambda: picture(99).save("set/0.png"), lambda: table(row="{i}.png,{x2},{x1}"):
        write(), change()
        with pytest.raises(InputError, match="have changed since"):
            metrics.main([str(run)])


def test_a_second_level_that_repeats_the_first_is_refused():
    write("{x1}/{x1}({x2})/{i}.png")
    with pytest.raises(InputError, match="no ground occurs with more than one shape"):
        load()


def test_samples_may_name_a_colour_as_a_flag_does(digits):
    files.write_folder(Path(), [(picture(0), {"digit": "7", "colour": "beige"})])
    assert data.load_samples(Path(), digits.layout).x2.tolist() == [3]


@pytest.mark.parametrize(
    "inside, cause",
    [("", "names a version of the set"), ("0.5", "test and val, are no labels")],
)
def test_folders_that_name_a_ratio_and_a_split_are_no_attributes(inside, cause):
    """UrbanCars is laid out so."""
    for i in range(24):
        folder = Path("set", ("0.95/train", "0.5/val", "0.5/test")[i % 3], "ab"[i % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(i).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{i}.png")
    with pytest.raises(InputError, match=cause):
        load_set(f"set/{inside}", attributes=("shape", "ground"))
