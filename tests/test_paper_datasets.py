"""MNIST-Correlation, Corrupted-CIFAR10 and CelebA, on stand-ins for their files."""

import colorsys
from types import SimpleNamespace

import data
from support import asking, sources
from support.errors import InputError

import numpy as np
import pytest
import torch
from helpers import load_set
from PIL import Image


def counts(dataset, part="train"):
    return dataset.layout.counts(getattr(dataset, part)).tolist()


@pytest.fixture
def blank_mnist(monkeypatch):
    def part(n):
        return torch.zeros(n, 28, 28, dtype=torch.uint8), torch.arange(n) % 10

    monkeypatch.setattr(sources, "mnist", lambda folder: (part(60_000), part(100)))
    monkeypatch.setattr(data, "cross_out", lambda grey, x1, x2, rng: data.Labels(x1, x2, x1))


@pytest.mark.parametrize(
    "corr, minority", [(0.95, 2104), (0.98, 816), (0.99, 404), (0.995, 200), ("balanced", 40_000)]
)
def test_mnistcorr_has_table_4s_counts(blank_mnist, corr, minority):
    dataset = load_set("mnistcorr", corr)
    assert counts(dataset) == [[20_000, minority // 2], [minority // 2, 20_000]]
    assert counts(dataset, "held_out") == [[25, 25], [25, 25]]


@pytest.mark.parametrize("row, drop, ink, pixels", [(14, 0, 42.7549, 69), (10, 4, 46.3050, 73)])
def test_a_zigzag_equals_mnist_cs(row, drop, ink, pixels):
    zigzag = data.zigzag(row, drop)
    assert zigzag.sum() == pytest.approx(ink, abs=1e-3) and zigzag.count_nonzero() == pixels


def test_a_zigzag_lies_where_its_end_points_say_and_clean_images_have_none():
    layout, x2 = load_set("mnistcorr", preset="demo").layout, torch.arange(600) % 2
    blank = torch.zeros(600, 28, 28, dtype=torch.uint8)
    drawn = data.cross_out(blank, x2, x2, torch.Generator().manual_seed(0))
    clean, marked = drawn[x2 == 0], drawn[x2 == 1]
    assert not clean.images.any() and not clean.extra.any() and layout.reach(clean).all()
    reach = layout.reach(marked)
    assert (marked.images * reach).sum() / marked.images.sum() > 0.99
    assert not layout.line(clean).any() and layout.line(marked).any(1, True).equal(reach == 1)
    assert reach.mean((1, 2, 3)).max() < 0.3
    asked = asking.request(layout, "even", "zigzag", 50)
    assert len(asked.extra.unique(dim=0)) > 25


def fake_cifar(monkeypatch, per_class, side):
    names = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905

    def cifar(root, train, download):
        targets = np.arange(10 * (per_class if train else per_class // 5)) % 10
        pixels = np.tile(20 * targets.astype(np.uint8)[:, None, None, None], (1, side, side, 3))
        return SimpleNamespace(classes=names, targets=targets.tolist(), data=pixels)

    monkeypatch.setattr("torchvision.datasets.CIFAR10", cifar)


@pytest.mark.parametrize("corr, rare", [(0.7, 300), (0.8, 200), (0.99, 10), ("balanced", 800)])
def test_ccifar_has_table_5s_counts(monkeypatch, corr, rare):
    fake_cifar(monkeypatch, 5000, side=1)
    dataset = load_set("ccifar", corr)
    assert counts(dataset) == (rare + (4000 - 5 * rare) * torch.eye(5)).tolist()
    assert counts(dataset, "held_out") == [[200] * 5] * 5


def test_ccifar_is_the_same_from_torchvision_and_from_class_folders(monkeypatch, tmp_path):
    with pytest.raises(InputError, match="cifar-10-batches-py"):
        load_set("ccifar", 0.8, data_dir=tmp_path)
    for part, n in ("train", 25), ("test", 5):
        for name, grey in zip(sources.CIFAR_CLASSES, (20, 40, 100, 140, 160), strict=True):
            (folder := tmp_path / "cifar10" / part / name).mkdir(parents=True)
            (folder / "._0.png").write_text("not an image")
            for i in range(n):
                Image.new("L", (32, 32), grey).save(folder / f"{i}.png")
    files = load_set("ccifar", 0.8, data_dir=tmp_path)
    Image.new("L", (32, 32), 7).save(folder / "0.png")
    assert load_set("ccifar", 0.8, data_dir=tmp_path).layout.source != files.layout.source
    Image.new("L", (32, 32), grey).save(folder / "0.png")
    fake_cifar(monkeypatch, 25, side=32)
    batches = load_set("ccifar", 0.8)
    assert counts(files) == counts(batches) and files.layout.source != batches.layout.source
    for dataset in files, batches:  # contrast leaves a flat image as it is
        flat = dataset.held_out[dataset.held_out.x2 == 3]
        assert flat.images[:, 0, 0, 0].tolist() == pytest.approx([20, 40, 100, 140, 160], abs=1)


def test_the_corruptions_have_severity_five():
    rng, grey = torch.Generator().manual_seed(0), torch.full((40, 3, 32, 32), 0.2)
    assert data.corrupt(grey, "gaussian", rng).std() == pytest.approx(0.1, rel=0.02)
    assert data.corrupt(grey, "shot", rng).var() == pytest.approx(0.2 / 50, rel=0.02)
    hit = data.corrupt(grey, "impulse", rng)
    assert [(hit == v).float().mean() for v in (0, 1)] == pytest.approx([0.035] * 2, abs=0.003)
    y = torch.rand(1, 3, 1, 20) * (torch.arange(20) > 0)  # the first pixel is black
    torch.testing.assert_close(data.corrupt(y, "contrast", rng).std(3), 0.15 * y.std(3))
    hsv = [colorsys.rgb_to_hsv(*rgb) for rgb in y[0, :, 0].T.tolist()]
    brighter = torch.tensor([colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv])
    torch.testing.assert_close(data.corrupt(y, "brightness", rng)[0, :, 0].T, brighter)


def write_celeba(root, layout):
    # Male, black, blond, and how many. The last two kinds have both colours and neither.
    kinds = [(1, 1, 0, 8), (1, 0, 1, 2), (0, 1, 0, 6), (0, 0, 1, 9), (1, 1, 1, 1), (0, 0, 0, 1)]
    faces = [(kind, part) for *kind, n in kinds for part in [0] * n + [1, 2]]
    images, anno, evaluation, suffix = {
        "torchvision": ("img_align_celeba", ".", ".", "txt"),
        "kaggle": ("img_align_celeba/img_align_celeba", ".", ".", "csv"),
        "original": ("Img/img_align_celeba", "Anno", "Eval", "txt"),
    }[layout]
    for folder in images, anno, evaluation:
        (root / folder).mkdir(parents=True, exist_ok=True)
    attributes, partition = [str(len(faces)), "Bald Black_Hair Blond_Hair Male "], []
    if suffix == "csv":
        attributes, partition = ["image_id,Bald,Black_Hair,Blond_Hair,Male"], ["image_id,partition"]
    for i, ((male, black, blond), part) in enumerate(faces):
        name, gap = f"{i + 1:06}.jpg", "," if suffix == "csv" else "  "
        Image.new("RGB", (178, 218), (250 * male, 250 * blond, 0)).save(root / images / name)
        attributes.append(gap.join([name, *(str(2 * v - 1) for v in (0, black, blond, male))]))
        partition.append(f"{name}{gap}{part}")
    (root / anno / f"list_attr_celeba.{suffix}").write_bytes("\r\n".join(attributes).encode())
    (root / evaluation / f"list_eval_partition.{suffix}").write_text("\n".join(partition))


@pytest.mark.parametrize("layout", ["torchvision", "kaggle", "original"])
def test_celeba_in_each_layout(tmp_path, layout):
    write_celeba(tmp_path / "celeba", layout)
    expected = {"natural": [[8, 2], [6, 9]], 0.99: [[8, 2], [2, 9]], "balanced": [[2, 2], [2, 2]]}
    for corr, table in expected.items():
        dataset = load_set("celeba", corr, data_dir=tmp_path)
        assert counts(dataset) == table and counts(dataset, "held_out") == [[2, 2], [2, 2]]
        train = dataset.train
        assert train.images.shape[1:] == (3, 64, 64)
        assert torch.equal(train.images[:, 0, 9, 9] < 128, train.x1 == 1)
        assert torch.equal(train.images[:, 1, 9, 9] > 128, train.x2 == 1)
    assert load_set("celeba", size=32, data_dir=tmp_path).train.images.shape[1:] == (3, 32, 32)


def test_celeba_says_what_is_missing_or_wrong(tmp_path):
    with pytest.raises(InputError, match="img_align_celeba.*Kaggle"):
        load_set("celeba", "natural", data_dir=tmp_path)
    with pytest.raises(InputError, match="natural, 0.99 or balanced"):
        load_set("celeba", 0.95, data_dir=tmp_path)
    write_celeba(tmp_path / "celeba", "torchvision")
    path = tmp_path / "celeba/list_attr_celeba.txt"
    whole = path.read_text()
    cut_short = whole.rpartition("\n")[0], "38 of 39 rows"
    for text, cause in (whole[:-5], "row 41"), cut_short, ("<html>Quota exceeded", "names"):
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            load_set("celeba", "natural", data_dir=tmp_path)
