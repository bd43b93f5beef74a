"""A folder of the user's images: its label file, its pictures, and a run from end to end."""

import io
import json
import re
import struct
import unicodedata
from pathlib import Path
from unittest.mock import Mock

import baselines
import data
import gan
import metrics
from support import pictures, preview, runs
from support.errors import InputError
from support.own import folder

import numpy as np
import pytest
import torch
from helpers import load_set
from PIL import Image

# Two species share one usual background, and no owl is on snow.
PAIRS = {
    ("cat", "forêt"): 30,
    ("cat", "snow"): 5,
    ("fox", "forêt"): 2,
    ("fox", "snow"): 25,
    ("owl", "forêt"): 10,
}
FLAGS = ["--dataset", "photos", "--attributes", "species", "background"]
LABELS = Path("photos/metadata.csv")


@pytest.fixture(autouse=True)
def photos(isolated, hasty_oracle):
    Path("photos/img").mkdir(parents=True)
    lines = ["file_name,species,background"]
    for i, pair in enumerate(pair for pair, n in PAIRS.items() for _ in range(n)):
        colour = (100 * "cfo".index(pair[0][0]), 200 * (pair[1] == "snow"), i)
        Image.new("RGB", (8, 6), colour).save(f"photos/img/{i}.png")
        lines.append(",".join([f"img/{i}.png", *pair]))
    LABELS.write_text("\n".join(lines) + "\n", encoding="utf-8")


def load(path="photos", corr="natural", **more):
    return load_set(path, corr, attributes=("species", "background"), **more)


def rewrite(change):
    text = change(LABELS.read_text(encoding="utf-8"))
    LABELS.write_bytes(text if isinstance(text, bytes) else text.encode())


def add_split(text, held):
    header, *rows = text.splitlines()
    rows = [f"{row},{'Test' if i in held else 'train'}" for i, row in enumerate(rows)]
    return "\n".join([f"{header},split", *rows])


def assert_same(a, b):
    assert a.layout == b.layout
    for part in "train", "held_out":
        for name, column in vars(getattr(a, part)).items():
            assert torch.equal(column, getattr(getattr(b, part), name))


def test_names_pairing_and_a_fifth_of_each_pair_held_out():
    dataset = load(size=64)
    layout, train = dataset.layout, dataset.train
    assert (layout.x1_names, layout.x2_names) == (("cat", "fox", "owl"), ("forêt", "snow"))
    assert layout.pairing == (0, 1, 0) and train.images.shape[1:] == (3, 64, 64)
    assert layout.counts(train).tolist() == [[24, 4], [2, 20], [8, 0]]
    assert layout.counts(dataset.held_out).tolist() == [[6, 1], [0, 5], [2, 0]]
    assert torch.equal(train.images[:, :2, 0, 0], torch.stack([100 * train.x1, 200 * train.x2], 1))
    text = preview.describe(dataset)
    assert "no training image shows (owl, snow)" in text and "hardly" not in text


def test_swap_exchanges_a_folders_attributes_and_finds_the_majority_anew():
    layout = load(swap=True).layout
    assert layout.attributes == ("background", "species") and layout.pairing == (0, 1)
    assert layout.have == (30, 2, 10, 5, 25, 0)


def test_counts_can_be_printed_to_an_ascii_log(monkeypatch):
    log = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(log, "ascii", write_through=True))
    data.exit_on_error(lambda: data.main(FLAGS))
    assert rb"for\xeat" in log.getvalue()


def test_a_split_column_is_respected():
    rewrite(lambda text: add_split(text, held={0, 31}))
    assert sorted(load().held_out.images[:, 2, 0, 0].tolist()) == [0, 31]


def test_corr_thins_the_set_and_cannot_weaken_it():
    for corr, table in (0.945, [[24, 2], [1, 20], [8, 0]]), ("balanced", [[2, 2], [2, 2], [2, 0]]):
        dataset = load(corr=corr)
        assert dataset.layout.counts(dataset.train).tolist() == table
    assert "hardly correlated" in preview.describe(dataset)
    with pytest.raises(InputError, match="89.66% of the images already"):
        load(corr=0.8)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: "\ufeff" + t.replace("\n", "\r\n"),
        lambda t: t.replace("\n", "\r"),
        lambda t: "sep=;\n" + t.replace(",", ";"),
        lambda t: t.replace(",", "\t"),
        lambda t: "My photos, 2026\n\n" + t.replace("\n", "\n\n,,\n"),
        lambda t: t.replace(",", " \u00a0, ").replace("\n", " ,\n"),
        lambda t: unicodedata.normalize("NFD", t[:300]) + t[300:],
        lambda t: t.replace("file_name,species", "File Name,SPECIES"),
        lambda t: t.replace("img/", ".\\img\\"),
        lambda t: t.replace("/3.png,cat", "/3.png,CAT").replace("/4.png,cat", "/4.png,cat."),
        lambda t: t.replace("/3.png,cat", "/3.png,ｃａｔ"),
        lambda t: "\n".join('"' + line.replace(",", '", "') + '"' for line in t.splitlines()),
        lambda t: "\n".join([t.splitlines()[0], *t.splitlines()[:0:-1]]),
    ],
)
def test_a_label_file_as_people_save_it_gives_the_same_dataset(change):
    clean = load()
    rewrite(change)
    assert_same(load(), clean)


def test_json_lines_give_the_same_dataset():
    clean = load()
    header, *rows = (line.split(",") for line in LABELS.read_text(encoding="utf-8").splitlines())
    path = LABELS.with_suffix(".jsonl")
    path.write_text("\n\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows))
    with pytest.raises(InputError, match="2 label files"):
        load()
    LABELS.unlink()
    assert_same(load(), clean)
    path.write_text("\n[1]")
    with pytest.raises(InputError, match="row 2: not a JSON object"):
        load()


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda t: t.replace("img/3.", "img/lost."), "row 5: img/lost.png is missing"),
        (lambda t: t.replace("img/3.png", "metadata.csv"), "row 5: metadata.csv is unreadable"),
        (lambda t: t.replace("/3.png,cat", "/3.png,cat\x1b"), "row 5: .* control character"),
        (lambda t: t.replace("/3.png,cat", "/3.png,cat,wild"), "row 5: more cells"),
        (lambda t: t.replace("/3.png,cat", '/3.png,"cat'), "row 5: .*quotes"),
        (lambda t: t.replace("img/3.", "img/../img/2."), "row 5: .* is in row 4 too"),
        (lambda t: t.replace("img/3.", "../3."), "row 5: ../3.png is outside"),
        (lambda t: t.replace("img/3.", f"{Path.cwd()}/3."), "row 5: .* is outside"),
        (lambda t: t.replace("species", "kind"), "no column 'species'.*kind"),
        (lambda t: t.replace("background", "background,Species"), "several columns are called"),
        (lambda t: t.replace("file_name", "path").replace("img/", "x"), "no file_name column"),
        (lambda t: t.replace("snow", "forêt"), "background is 'forêt' in every row"),
        (lambda t: re.sub(r"(\d+).png,\w+", r"\1.png,\1", t), "72 values.*--bins"),
        (lambda t: t.splitlines()[0], "lists no images"),
        (lambda t: t.encode("cp1252"), "row 2: not UTF-8"),
        (lambda t: add_split(t, {3}).replace("train", "A").replace("Test", "B"), "--split"),
    ],
)
def test_a_broken_label_file_is_refused_with_file_row_and_cause(change, cause):
    rewrite(change)
    with pytest.raises(InputError, match=f"metadata.csv.*{cause}"):
        load()


@pytest.mark.parametrize(
    "module, limit, value, cause",
    [
        (folder, "MAX_MEMORY", 47 * 3 * 32**2, "more than 47 images"),
        (pictures, "MAX_PIXELS", 47, "row 2: .* 47 pixels"),
    ],
)
def test_a_limit_is_enforced_before_any_image_is_decoded(monkeypatch, module, limit, value, cause):
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(pictures, "as_shown", None)
    with pytest.raises(InputError, match=cause):
        load()


def read(image, name, **options):
    image.save(name, **options)
    return (
        pictures.read_all([Path(name)], 32, None, pictures.WHOLE)[0]
        .permute(1, 2, 0)
        .numpy()
        .astype(int)
    )


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16", "I;16B", "I"])
def test_every_image_mode_gives_the_same_pixels(mode):
    ramp = np.tile(np.arange(32, dtype=np.uint8) * 8, (32, 1))
    if mode.startswith("I"):
        wide = (ramp.astype(int) * 257).astype({"I;16": "<u2", "I;16B": ">u2", "I": "i4"}[mode])
        image = Image.frombytes(mode, (32, 32), wide.tobytes())
    else:
        image = Image.fromarray(ramp).convert(mode)
    assert (read(image, "a.tiff") == ramp[:, :, None]).all()


def test_transparency_becomes_white_unless_the_shape_is():
    assert (read(Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "a.png") == 255).all()
    assert (read(Image.new("P", (9, 9)), "a.png", transparency=0) == 255).all()
    shape = Image.new("RGBA", (32, 32), (255, 255, 255, 0))
    shape.paste((255, 255, 255, 255), (0, 0, 32, 16))
    assert read(shape, "a.png")[[0, 31], 0, 0].tolist() == [255, 0]


@pytest.mark.parametrize("name", ["a.jpg", "a.tiff"])
def test_a_photo_is_turned_upright_and_shown_whole(name):
    upright = Image.new("L", (400, 800), 100)
    upright.paste(255, (0, 0, 400, 100))  # at the very top, which a central crop would lose
    exif = Image.Exif()
    exif[0x0112] = 6  # the viewer has to turn it clockwise
    pixels = read(upright.rotate(90, expand=True), name, exif=exif)
    assert pixels[:2].min() > 245 and abs(pixels[8:] - 100).max() < 4


def test_an_exif_tag_of_an_odd_type_is_no_obstacle():
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 3, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert read(Image.linear_gradient("L"), "a.jpg", exif=exif)[0].min() > 240


def test_a_fault_of_the_machine_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(pictures, "MANY", 10)
    for fault, raised in (MemoryError, MemoryError), (OSError("out of memory"), InputError):
        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(pictures, "as_shown", Mock(side_effect=fault))
            load(data_dir=tmp_path)
    assert len(load(data_dir=tmp_path).train) == 58


def test_the_npz_of_a_preview_is_a_dataset():
    data.main(FLAGS)
    again, first = load_set("preview/train.npz", size=128), load()
    assert again.layout.attributes == ("x1", "x2") and again.train.images.shape[1:] == (3, 128, 128)
    whole = again.train.join(again.held_out)
    assert again.layout.counts(whole).equal(first.layout.counts(first.train))
    assert whole.images[:, 0, 0, 0].equal(100 * whole.x1.byte())


def test_a_run_is_scored_where_it_can_be_and_balance_evens_the_set_out(family, capsys):
    family.SCRIPT.main([*FLAGS, "--preset", "demo", "--device", "cpu"])
    (run,) = Path("runs").iterdir()
    results, shown = runs.load_results(run), capsys.readouterr().out
    assert shown.index("m(x1)") < shown.index("worst pair") < shown.index("stage I ")
    assert results["majority"]["frechet"] > 0 and results["oracle_worst"]["pairs_not_measured"] == 4
    assert results["minority"]["frechet"] is results["minority"]["real"]["correctness"] is None
    metrics.main([str(run), "--device", "cpu"])
    assert json.loads((run / "results-oracle.json").read_text())["minority"] == results["minority"]

    family.SCRIPT.main(["--sample", str(run), "--balance", "--out", "more"])
    more = load("more")
    added = more.layout.counts(more.train) + more.layout.counts(more.held_out)
    assert added.tolist() == [[0, 25], [28, 5], [20, 30]]  # with PAIRS, 30 of each
    with pytest.raises(InputError, match="Drop --x1"):
        family.SCRIPT.main(["--sample", str(run), "--balance", "--x1", "cat"])

    rewrite(lambda text: text.replace("/3.png,cat", "/3.png,fox"))
    for main, argv in (
        (family.SCRIPT.main, [*FLAGS, "--preset", "demo"]),
        (metrics.main, [str(run)]),
    ):
        with pytest.raises(InputError, match="labels have changed"):
            main(argv)


def test_with_nothing_held_out_nothing_is_invented_and_labels_stay_out_of_paths(capsys):
    rewrite(lambda t: add_split(t, ()).replace("fox", "../fox").replace("species", "../a"))
    flags = ["--dataset", "photos", "--attributes", "../a", "background", "--preset", "demo"]
    baselines.main([*flags, "--method", "reweight", "--steps1", "1", "--steps2", "0"])
    (run,) = Path("runs").iterdir()
    assert "accuracy is not measured" in capsys.readouterr().out
    assert runs.load_results(run)["majority"]["coverage"] is None
    baselines.main(["--sample", str(run), "--x1", "../fox", "--x2", "snow", "--samples", "1"])
    assert {path.name for path in Path().iterdir()} == {"photos", "runs", "samples"}
    row = json.loads(Path("samples/metadata.jsonl").read_text())
    assert row == {"file_name": "000000.png", "../a": "../fox", "background": "snow"}


def test_the_oracle_meets_every_pair_equally_often_and_owns_up_when_it_is_weak(monkeypatch, capsys):
    dataset, seen, to_float = load(), [], data.to_float
    monkeypatch.setattr(data, "to_float", lambda images: seen.append(images) or to_float(images))
    metrics.train_oracle(dataset, torch.device("cpu"))
    _, counts = torch.cat(seen)[:, :2, 0, 0].unique(dim=0, return_counts=True)
    assert (counts / counts.sum()).tolist() == pytest.approx([0.2] * 5, abs=0.04)
    monkeypatch.setattr(metrics, "load_oracle", lambda *args: metrics.Oracle(dataset.layout))
    metrics.Judge(dataset, Path(), torch.device("cpu"))
    assert "too weak to judge" in capsys.readouterr().out


def test_flags_that_do_not_fit_the_dataset_are_refused():
    rewrite(lambda text: text.replace("cat,snow", "cat,forêt").replace("fox,forêt", "fox,snow"))
    for flags, cause in [
        (FLAGS, "no minority image"),
        (FLAGS[:2], "needs --attributes"),
        ([*FLAGS[:4], "Species"], "two different columns"),
        (["--size", "64"], "are for own images"),
        (["--dataset", "mnistcorr", "--corr", "natural"], "no natural correlation"),
    ]:
        with pytest.raises(InputError, match=cause):
            gan.SCRIPT.main(flags)
    assert not Path("runs").exists()
