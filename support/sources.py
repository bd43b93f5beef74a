"""The public image sets, from their files to plain tensors."""

from pathlib import Path

from support import pictures
from support.errors import InputError
from support.files import digest_of, downloading, locked

import numpy as np
import torch
from torch import Tensor

Labelled = tuple[Tensor, Tensor]  # uint8 images, and the class (N,) of each

BUNDLED_DIGITS = Path(__file__).parent.parent / "assets" / "digits.npz"
MNIST_DIGEST = "1e35582d42a90940"  # of its pixels and labels. torchvision checks CIFAR-10 itself.
CIFAR_CLASSES = ("automobile", "bird", "dog", "horse", "ship")
# Where torchvision, Kaggle and the original download keep each part.
ATTRIBUTES = ("list_attr_celeba.txt", "list_attr_celeba.csv", "Anno/list_attr_celeba.txt")
PARTITION = ("list_eval_partition.txt", "list_eval_partition.csv", "Eval/list_eval_partition.txt")
IMAGES = (
    "img_align_celeba/img_align_celeba",
    "img_align_celeba",
    "Img/img_align_celeba",
    "img_align_celeba_png",
    "Img/img_align_celeba_png",
)


def mnist(data_dir: Path) -> tuple[Labelled, Labelled]:
    """MNIST's training and test digits, (N, 28, 28)."""
    from torchvision.datasets import MNIST  # here, since torchvision takes a second to import

    raw = data_dir / "MNIST" / "raw"
    try:
        with locked(data_dir / "cache" / "mnist.lock"), downloading():  # other runs wait for it
            train, test = (MNIST(data_dir, train=part, download=True) for part in (True, False))
    except Exception as error:  # a failed download and a cut file raise many different types
        names = ", ".join(name.removesuffix(".gz") for name, _ in MNIST.resources)
        raise InputError(
            f"MNIST could not be read or downloaded. Put {names} in {raw}, unpacked and with just "
            "those names, or empty that folder and go online. --preset demo needs no download."
        ) from error
    if digest_of([train.data, train.targets, test.data, test.targets]) != MNIST_DIGEST:
        raise InputError(f"the files in {raw} are not MNIST. Move them away, and go online.")
    return (train.data, train.targets), (test.data, test.targets)


def bundled_digits() -> Labelled:
    """The 5,000 MNIST digits in assets/."""
    if not BUNDLED_DIGITS.exists():
        raise InputError(f"--preset demo needs {BUNDLED_DIGITS}. Copy it there from the project.")
    with np.load(BUNDLED_DIGITS) as file:
        return torch.from_numpy(file["images"]), torch.from_numpy(file["digits"]).long()


def cifar_batches(data_dir: Path, train: bool) -> Labelled:
    from torchvision.datasets import CIFAR10

    try:
        with locked(data_dir / "cache" / "cifar10.lock"), downloading():  # other runs wait for it
            cifar = CIFAR10(data_dir, train=train, download=True)
    except Exception as error:  # a failed download and a cut file raise many different types
        raise InputError(
            f"CIFAR-10 could not be read or downloaded. Put cifar-10-batches-py in {data_dir}, or "
            f"image files in {data_dir / 'cifar10'}/{{train,test}}/CLASS, or go online."
        ) from error
    ours = torch.tensor(
        [CIFAR_CLASSES.index(c) if c in CIFAR_CLASSES else -1 for c in cifar.classes]
    )
    x1 = ours[cifar.targets]
    return torch.from_numpy(cifar.data).permute(0, 3, 1, 2)[x1 >= 0], x1[x1 >= 0]


def cifar_files(folder: Path, cache: Path) -> Labelled:
    files = [pictures.find(folder / name) for name in CIFAR_CLASSES]
    for name, found in zip(CIFAR_CLASSES, files, strict=True):
        if len(found) < 5:
            raise InputError(f"{folder / name} holds {len(found)} images. Put that class there.")
    x1 = torch.repeat_interleave(torch.tensor([len(found) for found in files]))
    return pictures.read_all([path for found in files for path in found], 32, cache), x1


def cifar(data_dir: Path) -> tuple[Labelled, Labelled, str]:
    """Five of CIFAR-10's classes, to train and to test on, and the form that they were found in."""
    folder, cache = data_dir / "cifar10", data_dir / "cache"
    if folder.is_dir() and not (data_dir / "cifar-10-batches-py").is_dir():
        train, test = (cifar_files(folder / part, cache) for part in ("train", "test"))
        return train, test, f"CIFAR-10 as image files {digest_of([*train, *test])[:8]}"
    train, test = (cifar_batches(data_dir, part) for part in (True, False))
    return train, test, "CIFAR-10's original batches"


def find(root: Path, places: tuple[str, ...]) -> Path:
    for place in places:
        if (root / place).exists():
            return root / place
    raise InputError(
        f"{root} holds none of {', '.join(places)}. CelebA may not be passed on: "
        "get it from its authors or from Kaggle, and unpack it there."
    )


def read_table(path: Path) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that has any, from the .txt or the .csv form."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").replace(",", " ").splitlines()
    return [(n, cells) for n, line in enumerate(lines, 1) if (cells := line.split())]


def read_faces(root: Path) -> dict[str, tuple[int, int, bool]]:
    """Whether it is a woman's, whether it is blond and whether it is for training.

    Only faces with just one of black and blond hair are listed.
    """
    path, partition_path = find(root, ATTRIBUTES), find(root, PARTITION)
    partition = {cells[0]: cells[-1] for _, cells in read_table(partition_path)}
    lines = read_table(path)
    table = [(n, cells) for n, cells in lines if len(cells) > 1]  # without the .txt's count line
    header = [name for name in table[0][1] if name != "image_id"] if table else []
    wanted = ("Male", "Black_Hair", "Blond_Hair")
    if not set(wanted) <= set(header):
        raise InputError(f"{path} does not open with CelebA's attribute names. Download it again.")
    count = lines[0][1][0]
    promised = max(
        len(partition) - ("image_id" in partition), int(count) if count.isdecimal() else 0
    )
    if len(table) - 1 < promised:
        raise InputError(f"{path} has {len(table) - 1:,} of {promised:,} rows. Download it again.")
    faces, columns = {}, [header.index(name) for name in wanted]
    for n, (name, *values) in table[1:]:
        if len(values) != len(header) or not set(values) <= {"1", "-1"}:
            raise InputError(
                f"{path}, row {n}: not {len(header)} times 1 or -1. Download it again."
            )
        if partition.get(name) not in ("0", "1", "2"):
            raise InputError(f"{partition_path} has no 0, 1 or 2 for {name}. Download it again.")
        male, black, blond = (values[column] == "1" for column in columns)
        if black != blond:
            faces[name] = (int(not male), int(blond), partition[name] == "0")
    return faces


def celeba(data_dir: Path, size: int) -> tuple[Tensor, Tensor]:
    """The faces, and (N, 3) of what read_faces says of each."""
    root = data_dir / "celeba"
    folder, faces = find(root, IMAGES), read_faces(root)
    facts = torch.tensor(list(faces.values())).view(-1, 3).long()
    if len(facts.unique(dim=0)) < 8:  # four pairs, to train on and to hold out
        raise InputError(f"{root} lacks a pair of gender and hair colour. Unpack all of CelebA.")
    paths = [folder / name for name in faces]
    if not paths[0].exists() and any(folder.glob("*.png")):  # that release keeps the tables' .jpg
        paths = [path.with_suffix(".png") for path in paths]
    return pictures.read_all(paths, size, data_dir / "cache"), facts
