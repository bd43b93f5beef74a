"""The settings that every run has, and the flags that say what to do with one."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from support.errors import InputError
from support.flags import (
    Count,
    Internal,
    Values,
    column_name,
    flag_of,
    number,
    share,
    tidy,
    type_and_marks,
)

T = TypeVar("T")
# An unmarked setting shapes stage I, so a run that borrows one with --stage1 inherits it.
II = Annotated[T, "stage II"]
Sampling = Annotated[T, "sampling"]  # --sample may change it too

BUILT_IN: dict[str, Any] = {}  # the function that builds each set. It is data.BUILDERS.
READER = 5  # the rules for own images. Since 5 a run stores what it read, so they may change.
MAX_SAMPLES = 1_000_000  # they are held in memory


def dataset_named(given: Any) -> str:
    """Own images become their full path, so that every way to type it names the same run."""
    if given in BUILT_IN:
        return given
    path = Path(given).expanduser()
    if not given or not (path.is_dir() or path.suffix == ".npz" and path.is_file()):
        raise ValueError(f"give a folder or an .npz file, or choose from: {', '.join(BUILT_IN)}.")
    return str(path.resolve())


def strength(given: Any) -> float | str:
    if given in ("balanced", "natural"):
        return given
    if (corr := share(given)) in (0, 1):
        none = "minority" if corr else "majority"
        raise ValueError(f"that leaves no {none} image. Try 0.99, or balanced.")
    return corr


def two_columns(given: Any) -> tuple[str, ...]:
    names = () if isinstance(given, str) else tuple(map(column_name, given))
    if len(names) != 2 or len({*names, "file_name", "split", "image"}) < 5:
        raise ValueError("give two different columns, other than file_name, split and image.")
    return names


def words(given: Any) -> tuple[str, ...]:
    several = given if isinstance(given, list | tuple | set) else [given]
    return tuple(sorted({tidy(str(word)) for word in several}))


def full_path(given: Any) -> str:
    return str(Path(given).expanduser().resolve())


def guidance(given: Any) -> float:
    return number(0, 100, float)(given) or 1.0  # people turn it off with 0 as often as with 1


Column = Annotated[str | None, column_name]
Columns = Annotated[tuple[str, str] | None, two_columns]
Words = Annotated[tuple[str, ...], words]
Strength = Annotated[float | str | None, strength]
SomeOrNone = Annotated[float | None, lambda given: share(given) or None]
Samples = Annotated[int, number(1, MAX_SAMPLES)]
Levels = Annotated[int, number(1, 1000)]
Guidance = Annotated[float, guidance]


@dataclass(frozen=True)
class Reading:
    """How own images are read. docs/datasets.md has more on each."""

    attributes: Columns = None  # own images: the two label columns, x1 and x2
    labels: Annotated[str | None, full_path] = None  # their label table (default: found)
    file_column: Column = None  # the column that names the images (default: found)
    split: Column = None  # the column that says what is held out (default: found), or none
    group: Column = None  # what alone keeps images together (default: all that can), or none
    ignore: Words = ()  # leave out the rows with these labels
    classes: Words = ()  # these labels are classes, though they look like gaps or lists
    bins: Annotated[int | None, number(2, 50)] = None  # cut numbers into so many quantiles
    skip_unreadable: bool = False  # go on without missing and damaged images


@dataclass(frozen=True)
class Choice(Reading):
    """Which images a run has."""

    dataset: Annotated[str, dataset_named] = "cmnist"  # mnistcorr, ccifar, celeba, or your own
    corr: Strength = None  # 0.99 (default), 99% or balanced; celeba and own images: natural
    size: Literal[32, 64, 128] | None = None  # in pixels, for celeba (64) and own images (32)
    swap: bool = False  # exchange x1 and x2 (appendix F), in flags and saved files too
    unseen: SomeOrNone = None  # leave this share of the rare pairs out of training
    preset: Literal["demo", "small", "paper"] = "small"  # sized for a minute, a CPU or a GPU
    seed: Count = 0  # draws the training set, the weights, the batches and the samples
    reader: Internal[int] = READER  # for own images: the release whose rules read them


@dataclass(frozen=True)
class RunSettings(Choice):
    """Which method learns from those images. A script's Settings adds its networks and rates."""

    method: str = "proregen"  # for baselines.py: naive, reweight, chvae or causalgan
    model: str = ""  # for a script with several families: vae, gan or ddpm
    evenness: Annotated[float, number(0, 10, float)] = 1.0  # reweight's power: 0.5 is softer
    samples: Sampling[Samples] = 10_000  # to score; with --sample, to write (default: 100)
    features: Sampling[Literal["oracle", "inception"]] = "oracle"  # for the distances
    save_every: Sampling[int | None] = None  # steps between checkpoints (default: 30 seconds)


def default_data_dir() -> Path:
    return Path(os.environ.get("PROREGEN_DATA") or "~/.cache/proregen").expanduser()


@dataclass(frozen=True)
class Machine:
    """Where it runs."""

    device: str = "auto"  # cpu, cuda, cuda:N or mps (default: a GPU if there is one)
    data_dir: Path = field(default_factory=default_data_dir)  # downloads and caches


@dataclass(frozen=True)
class Options(Machine):
    """What a command does with a run. None of it changes the result of training."""

    out: Path | None = None  # default: a folder under runs/; with --sample, samples/
    where: bool = False  # print the run's folder, and do nothing else
    stage1: Path | None = None  # take stage I, and its data, from this run
    compile: bool | None = None  # CUDA graphs (default: on). On a CPU, torch.compile (off)
    sample: Path | None = None  # do not train: draw from this finished run
    x1: str | None = None  # with --sample: the value of x1 (default: each in turn)
    x2: str | None = None  # with --sample: the value of x2 (default: each in turn)
    balance: bool = False  # with --sample: draw what evens the set out
    anyway: bool = False  # with --sample: go on though the images do harm, or the script is another


def marked(kind: Any, mark: str) -> set[str]:
    return {f.name for f in fields(kind) if mark in type_and_marks(f)[1]}


def settled[C: Choice](s: C) -> C:
    """With the defaults that depend on the dataset."""
    is_own = s.dataset not in BUILT_IN
    natural = is_own or s.dataset == "celeba"
    unused = [f.name for f in fields(Reading) if not is_own and getattr(s, f.name)]
    if unused := unused + (["size"] if s.size and not natural else []):
        flags = " and ".join(map(flag_of, unused))
        raise InputError(f"flags such as {flags} are for own images. {s.dataset} sets its own.")
    if s.corr == "natural" and not natural:
        raise InputError(f"{s.dataset} has no natural correlation. Use --corr 0.99 or balanced.")
    size: Any = s.size or (32 if is_own else 64 if natural else None)
    return replace(s, corr=s.corr or ("natural" if natural else 0.99), size=size)


def choice_of(stored: Mapping[str, Any]) -> Choice:
    """The images that a run of any format was trained on."""
    values = {f.name: stored[f.name] for f in fields(Choice) if f.name in stored}
    lists: Values = {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
    first: Values = {"reader": 1}  # format 1 did not record it
    return settled(Choice(**first | values | lists))


def short_hash(value: Any, length: int = 6) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:length]


def short_name(s: Choice) -> str:
    """For a run's folder. Column names are the user's text, so only their hash enters a path."""
    if s.dataset in (*BUILT_IN, "slanted"):  # the last is the set of beyond/continuous.py
        return s.dataset + (f"_{s.size}" if s.size not in (None, 28, 64) else "")
    reading = [getattr(s, f.name) for f in fields(Reading)]
    name = re.findall(r"\w+", Path(s.dataset).name[:40])
    return "_".join([*name, str(s.size), short_hash([s.dataset, *reading])])
