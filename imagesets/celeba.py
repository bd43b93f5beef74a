"""CelebA (section 5.4): of black and blond hair, men mostly have the first and women the second."""

from pathlib import Path

import torch

from . import pictures
from .base import Choice, Dataset, InputError, Labels, Layout, Split, at_most, fixed_rng

LAYOUT = Layout(("gender", "hair"), ("male", "female"), ("black", "blond"), (0, 1), 3, size=64)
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
    """x1, x2 and whether it is for training, for each face with just one of the two colours."""
    path, partition_path = find(root, ATTRIBUTES), find(root, PARTITION)
    partition = {cells[0]: cells[-1] for _, cells in read_table(partition_path)}
    table = [(n, cells) for n, cells in read_table(path) if len(cells) > 1]  # drops the count line
    header = [name for name in table[0][1] if name != "image_id"] if table else []
    wanted = ("Male", "Black_Hair", "Blond_Hair")
    if not set(wanted) <= set(header):
        raise InputError(f"{path} does not open with CelebA's attribute names. Download it again.")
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


def build(choice: Choice) -> Dataset:
    if choice.corr not in ("natural", "balanced", 0.99):
        raise InputError(f"celeba has no --corr {choice.corr}. Use natural, 0.99 or balanced.")
    root = choice.data_dir / "celeba"
    folder, faces = find(root, IMAGES), read_faces(root)
    x1, x2, is_train = torch.tensor(list(faces.values())).view(-1, 3).long().T
    labels, is_train = Labels(x1, x2, torch.empty(len(x1), 0)), is_train.bool()
    counts, held_counts = LAYOUT.counts(labels[is_train]), LAYOUT.counts(labels[~is_train])
    if counts.min() == 0:
        raise InputError(f"{root} lacks a pair of gender and hair colour. Unpack all of CelebA.")
    paths = [folder / name for name in faces]
    if not paths[0].exists() and any(folder.glob("*.png")):  # that release keeps the tables' .jpg
        paths = [path.with_suffix(".png") for path in paths]
    images = pictures.read_all({p: str(p) for p in paths}, LAYOUT.size, choice.data_dir / "cache")
    everything = Split(x1, x2, labels.extra, images)
    train, rest = everything[is_train], everything[~is_train]

    limits = counts.min().expand(2, 2) if choice.corr == "balanced" else counts.clone()
    if choice.corr == 0.99:  # Table 6 cuts black-haired women to blond men's number: really 94%
        limits[1, 0] = counts[0, 1]
    return Dataset(
        LAYOUT,
        train=train[at_most(limits, train, torch.Generator().manual_seed(choice.seed))],
        oracle_train=train,
        held_out=rest[at_most(held_counts.min().expand(2, 2), rest, fixed_rng())],
    )
