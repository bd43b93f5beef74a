"""A folder, an .npz and a Dataset give the same pixels and the same classes."""

import json
import random
from pathlib import Path

import data
import metrics
from support import asking, pictures, preview
from support.errors import InputError
from tools import api

import numpy as np
import pytest
import torch
from helpers import PAIRS, N, assert_read_rightly, load, load_set, picture, table, write
from PIL import Image
from torchvision import transforms

ARRAYS = np.stack([picture(i) for i in range(N)])
X1, X2 = np.array(PAIRS).T


class Items:
    def __init__(self, item, n=N):
        self.item, self.n = item, n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return self.item(i)


def from_python(dataset):
    attributes = "shape", "ground"
    return load_set(str(api.stored(dataset, attributes, Path("kept"))), attributes=attributes)


def from_npz(images=ARRAYS, x1=X1, x2=X2):
    np.savez("set.npz", images=images, x1=x1, x2=x2)
    return load_set("set.npz")


def pixels(dataset):
    return dataset.train.join(dataset.held_out).images.unique(dim=0)


def deep(i):
    return Image.fromarray(np.asarray(picture(i).resize((48, 40)))[:, :, 0].astype(np.uint16) * 9)


def transparent(i):
    return Image.merge("RGBA", [*picture(i).split(), picture(i + N).getchannel(0)])


@pytest.mark.parametrize("image", [picture, deep, transparent])
def test_every_source_gives_a_files_pixels(image):
    write(image=image), table()
    arrays = np.stack([image(i) for i in range(N)])
    for other in from_python(Items(lambda i: (image(i), *PAIRS[i]))), from_npz(arrays):
        assert pixels(other).equal(pixels(load())) and pixels(other).float().std() > 20


@pytest.mark.parametrize(
    "item",
    [
        lambda i: (picture(i % N), *PAIRS[i % N]),  # it never raises IndexError
        lambda i: {"image": picture(i), "shape": X1[i], "ground": X2[i], "more": None},
        lambda i: (transforms.ToTensor()(picture(i)) * 1.0000001, X1[i : i + 1], X2[i].encode()),
    ],
)
def test_a_dataset_is_read_to_its_length_in_its_usual_forms(item):
    assert_read_rightly(from_python(Items(item)))
    assert len(pixels(from_python(Items(item, 30)))) == 30


@pytest.mark.parametrize(
    "item, cause",
    [
        (lambda i: (picture(i), *PAIRS[:7][i]), r"dataset\[7\].*IndexError"),
        (lambda i: {"img": picture(i)}, "a dict of image, shape and ground"),
        (lambda i: (ARRAYS[i] / 1.0, *PAIRS[i]), "runs from .* from 0 to 1"),
        (lambda i: (picture(random.randrange(999)), *PAIRS[i]), "differ at each reading"),
    ],
)
def test_a_dataset_that_cannot_be_read_says_why_and_leaves_nothing(item, cause):
    with pytest.raises(InputError, match=cause):
        from_python(Items(item))
    assert not list(Path().glob("kept/*"))


def test_torchs_random_transforms_give_the_same_set_again():
    flip = transforms.RandomHorizontalFlip()
    first, second = (from_python(Items(lambda i: (flip(picture(i)), *PAIRS[i]))) for _ in range(2))
    assert first.layout == second.layout and len(list(Path("kept").glob("[!.]*"))) == 1


def test_an_npz_may_have_columns_of_labels_and_channels_first_but_no_pixels_of_0_and_1():
    assert_read_rightly(from_npz(ARRAYS.transpose(0, 3, 1, 2) / 255, X1[:, None], X2[:, None]))
    with pytest.raises(InputError, match="only reach 1 of 255"):
        from_npz((ARRAYS > 128).astype(np.uint8))


@pytest.mark.parametrize("names", [(1, 2), (1.0, 2.0), ("flat", "upright")])
def test_a_samples_label_means_what_the_sets_does(names):
    x1, x2 = (np.array(names)[(x == x.max().item()).astype(int)] for x in (X1 == "b", X2 == "v"))
    layout = from_npz(x1=x1, x2=x2).layout
    for typed in names[0], layout.x1_names[0], np.array(names)[0]:
        assert asking.request(layout, typed, None, 1).x1.item() == 0
    np.savez("samples.npz", images=ARRAYS[:3], x1=[names[0]] * 3, x2=[names[0]] * 3)
    samples = data.load_samples(Path("samples.npz"), layout, is_indexed=False)
    assert samples.x1.tolist() == samples.x2.tolist() == [0] * 3


def test_a_runs_own_samples_stay_indices_and_a_tensor_names_a_class(hasty_oracle, tiny_presets):
    x1, x2 = ((x == x[1]) + 1.0 for x in (X1, X2))
    run = api.train("gan", dataset=(ARRAYS, x1, x2), preset="demo")
    assert run.sample(x1=torch.tensor(1), x2=2, n=1).equal(run.sample("1.0", "2.0", 1))
    metrics.main([str(run.folder)])
    again = json.loads((run.folder / "results-oracle.json").read_text())
    assert again["minority"] == run.results["minority"]


@pytest.mark.parametrize(
    "cell, cause, answer",
    [
        (lambda i, x2: "(blank)" if i == 9 else x2, "'.blank.' in 1 rows", {"ignore": ["(blank)"]}),
        (lambda i, x2: {"u": "K", "v": "Na"}[x2], "'Na' in 20 rows", {"classes": ["Na"]}),
        (lambda i, x2: {"u": "R", "v": "r"}[x2], "spell them alike", {"classes": ["R", "r"]}),
        (lambda i, x2: {"u": 1.1, "v": "1.10"}[x2], "spell them alike", {"classes": [1.1, "1.10"]}),
    ],
)
def test_a_class_in_doubt_is_asked_about(cell, cause, answer):
    write(), table(row=lambda i, x1, x2, n: f"{i}.png,{x1},{cell(i, x2)}")
    with pytest.raises(InputError, match=cause):
        load()
    assert load(**answer).layout.n2 == 2


def test_a_merge_is_printed_and_a_name_that_the_font_lacks_gets_a_key():
    words = {"u": "forêt", "v": "снег"}
    write(), table(row=lambda i, x1, x2, n: f"{i}.png,{x1 if i else 'A'},{words[x2]}")
    text = preview.describe(dataset := load())
    assert "shape reads 'A' as 'a'" in text and "#2 is снег" in text
    assert dataset.layout.words(1) == ("foret", "#2")


@pytest.mark.parametrize("name, row", [("val.csv", "{i}.png,{x1},{x2}"), ("test.txt", "{i}")])
def test_a_table_beside_the_labels_holds_its_images_out(name, row):
    write(), table(), table(row=row, name=f"set/{name}", rows=range(32, N))
    assert_read_rightly(load(), held_out=range(32, N))
    assert load(split="none").layout.source == load(reader=3).layout.source


def test_a_cell_may_be_very_long():
    write(), table("file_name,shape,ground,mask", "{i}.png,{x1},{x2},{i}" + "0" * 140_000)
    assert_read_rightly(load())


def test_a_deep_tiff_whose_zero_is_white_is_shown_so():
    ramp = np.tile(np.arange(32, dtype=np.uint16) * 2100 + 9, (32, 1))
    Image.fromarray(ramp).save("a.tif")
    content = Path("a.tif").read_bytes()
    tag = b"\x06\x01\x03\x00\x01\x00\x00\x00"  # PhotometricInterpretation
    Path("b.tif").write_bytes(content.replace(tag + b"\x01", tag + b"\x00"))
    a, b = pictures.read_all([Path("a.tif"), Path("b.tif")], 32, None, pictures.WHOLE).int()
    assert a[0, 0, 0] < 5 and (a + b - 255).abs().max() <= 5


def test_the_strength_of_the_correlation_decides_the_warning():
    assert preview.cramers_v(torch.tensor([[110, 90], [100, 0]])) == pytest.approx(0.46, abs=0.01)
    assert preview.cramers_v(torch.tensor([[52, 48], [48, 52]])) == 0
