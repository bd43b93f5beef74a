"""The frozen numbers. Whoever changes one reruns the rows of docs/results.jsonl that depend on it.

    PYTHONPATH=. python tests/test_numerics.py    # record tests/numerics.json again

Each recipe is the `small` preset's. A few steps from across each stage stand for all of it. They
run in float64, where another CPU or thread count moves a value by far less than the tolerance, and
a changed rate, constant or loss by far more.
"""

import json
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import data
import metrics
from beyond import continuous, slanted
from support import sources
from support.settings import Choice, RunSettings
from tools import scripts
from tools.rehearsal import Rehearsal

import pytest
import torch

RECORDED = Path(__file__).with_name("numerics.json")
SETS = {
    "cmnist": {"corr": 0.99},
    "mnistcorr": {"corr": 0.99},
    "ccifar": {"corr": 0.8},
    "celeba": {"corr": 0.99, "size": 32},
}
OURS = "proregen", "plus"
RUNS = [  # the method, the family, the set, and any setting that is not the preset's
    *(f"{how} {model} {name}" for how in OURS for model in ("gan", "ddpm") for name in SETS),
    *(f"{how} vae {name}" for how in (*OURS, "published") for name in list(SETS)[:2]),
    "proregen gan cmnist few_images=0",  # these sets are tiny, so otherwise R1 is on
    *(f"published gan {name}" for name in SETS),
    *(f"published ddpm {name}" for name in ("cmnist", "ccifar", "celeba")),
    *(f"{how} {model} cmnist" for how in ("naive", "reweight") for model in ("vae", "gan", "ddpm")),
    "reweight vae cmnist evenness=0.5",
    "latent vae cmnist",
    "chvae vae cmnist",
    "causalgan gan mnistcorr",
    "proregen edit cmnist",
    "plus gan cmnist m_error=0.5 head_blocks=1 additive=false",
    "plus gan cmnist frozen_discriminator=false relativistic=false",
    "published gan cmnist m_error=0.5 head_blocks=1 additive=false",
    "published gan cmnist single_stage=true",
    'plus ddpm cmnist predict="epsilon" favour_middle=false extrapolate=false',
    'plus ddpm cmnist predict="v" inject=false',
]


def photos(n, seed):
    blocks = torch.randint(256, (n, 3, 8, 8), generator=torch.Generator().manual_seed(seed))
    return blocks.byte().repeat_interleave(4, 2).repeat_interleave(4, 3)


def with_exact_pixels(split):
    """A set's own pixels come from floats, and another CPU may round one of them otherwise."""
    n, channels, size, _ = split.images.shape
    return replace(split, images=photos(n, n)[:, :channels, :size, :size])


@contextmanager
def stand_ins():
    """For the files of MNIST, CIFAR-10 and CelebA. Only MNIST's size changes how a set is built."""
    grey, digit = sources.bundled_digits()
    mnist = (grey.repeat(12, 1, 1), digit.repeat(12)), (grey[::10], digit[::10])
    cifar = (photos(250, 0), torch.arange(250) % 5), (photos(50, 1), torch.arange(50) % 5), ""
    pairs = torch.tensor([[0, 0]] * 4 + [[0, 1]] + [[1, 0]] * 2 + [[1, 1]] * 5).repeat(20, 1)
    celeba = photos(240, 2), torch.cat([pairs, torch.arange(240)[:, None] < 180], dim=1)
    found = {"mnist": mnist, "cifar": cifar, "celeba": celeba}
    with patch.multiple(sources, **{k: lambda *_, v=v: v for k, v in found.items()}):
        yield


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        with patch.object(torch.Tensor, "float", torch.Tensor.double):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def summary(values):
    """Its mean, its size, and two sums that also depend on where each value stands."""
    values = values.double().flatten()
    place = torch.arange(len(values), dtype=torch.float64)
    moments = values, values.square(), values * place.cos(), values * (place / 777).sin()
    return [float(moment.mean()) for moment in moments] if len(values) else []


@cache
def dataset(name, **changes):
    with stand_ins():
        return data.load(Choice(dataset=name, seed=3, **SETS[name] | changes), Path())


class AcrossEachStage(Rehearsal):
    """Steps from the warm-up, the plateau and the fall of the rates. R1 is due in the first."""

    def steps(self, stage, n, *optimisers):
        for i in 0, 5, n // 4 + 1, 7 * n // 8 + 1:
            torch.manual_seed(i)
            yield i


def of_a_run(name):
    method, model, which, *changes = name.split()
    s = scripts.of_settings({"method": method, "model": model}).preset("small", which)
    s = replace(s, **{key: json.loads(value) for key, value in (c.split("=") for c in changes)})
    shared = {field.name for field in fields(RunSettings)} - {"samples", "evenness", "features"}
    recipe = {key: value for key, value in asdict(s).items() if key not in shared}
    if name != "plus ddpm cmnist":  # its whole batches show how often x1 is hidden
        s = replace(s, **{key: 4 for key in ("batch1", "batch2") if key in recipe})
    layout, train = dataset(which).layout, dataset(which).train
    train = train[data.rank_within(layout.pair(train)) < 1 + 19 * layout.is_majority(train)]
    train = with_exact_pixels(train)
    with in_float64(), torch.random.fork_rng([]):
        train = replace(train, extra=train.extra.double())
        net = (run := AcrossEachStage("cpu", 0)).rehearse(layout, train, s).eval()
        is_majority = layout.is_majority(train)
        with torch.no_grad():
            y = net.sample(train[is_majority][:1].join(train[~is_majority][:2]))
    losses = [float(loss) for step in run.losses for loss in step.values()]
    return {"recipe": recipe, "numbers": losses + summary(y)}


def of_a_set(name):
    which, _, variant = name.partition(" ")
    changes = {"": {}, "balanced": {"corr": "balanced"}, "swapped": {"swap": True}}[variant]
    built = dataset.__wrapped__(which, **changes) if variant else dataset(which)
    parts = built.train, built.oracle_train, built.held_out
    # Every 7th image is enough, and spares the time that 55,000 would take.
    columns = [c for x in parts for c in (x.x1, x.x2, x.extra, x.images[::7] / 255)]
    counts = [built.layout.counts(part).flatten().tolist() for part in parts]
    return {"recipe": {"counts": str(counts)}, "numbers": sum(map(summary, columns), [])}


def of_the_judge(name):
    built = dataset(name)
    parts = {key: part for key, part in vars(built).items() if isinstance(part, data.Split)}
    each = 200 // (built.layout.n1 * built.layout.n2)
    few = {
        key: with_exact_pixels(part[data.rank_within(built.layout.pair(part)) < each])
        for key, part in parts.items()
    }
    with (
        in_float64(),
        torch.random.fork_rng([]),
        patch.object(metrics, "oracle_steps", lambda dataset: 4),
        patch.object(metrics.files, "cached", lambda path, sources, make: make()),
    ):
        judge = metrics.Judge(replace(built, **few), Path(), "cpu")
        scores = judge.score(few["oracle_train"])["minority"]
    keys = "correctness", "frechet", "coverage", "density", "memorisation"
    return {"recipe": {}, "numbers": [scores[key] for key in keys]}


def of_continuous(method):
    """Its set, its training and its scores."""
    s = replace(continuous.script(method).preset("small", ""), batch1=4, batch2=4)
    digits, rng = sources.bundled_digits()[0], torch.Generator().manual_seed(0)
    with in_float64(), torch.random.fork_rng([]):
        train = slanted.painted(digits, slanted.combinations(300, 20, rng), rng)
        net = (run := AcrossEachStage("cpu", 0)).rehearse(slanted.LAYOUT, train, s).eval()
        samples = metrics.generate(net.sample, slanted.to_ask_for(20)["minority"], 0, "cpu")
        scores = slanted.scores_of(samples, train[:20])
    losses = [float(loss) for step in run.losses for loss in step.values()]
    numbers = losses + [scores[key] for key in ("x1_error", "x2_error", "frechet")]
    usual = asdict(continuous.PRESETS["small"])
    return {
        "recipe": {k: v for k, v in usual.items() if isinstance(v, int | float) and k != "reader"},
        "numbers": numbers,
    }


CASES = {name: (of_a_run, name) for name in RUNS}
for name in *SETS, "cmnist balanced", "cmnist swapped", "ccifar balanced", "celeba balanced":
    CASES[f"the set {name}"] = of_a_set, name
for name in "proregen", "naive", "reweight":
    CASES[f"{name} continuous"] = of_continuous, name
for name in "cmnist", "celeba":
    CASES[f"the judge of {name}"] = of_the_judge, name


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_those_that_the_rows_were_made_with(case):
    measure, name = CASES[case]
    now, then = measure(name), json.loads(RECORDED.read_text())[case]
    assert {key: now["recipe"].get(key) for key in then["recipe"]} == then["recipe"]
    # A set is built in float32, so on another CPU a rare pixel is rounded the other way.
    tolerance = {"abs": 1e-6} if measure is of_a_set else {"rel": 1e-5, "abs": 1e-8}
    assert now["numbers"] == pytest.approx(then["numbers"], **tolerance)


if __name__ == "__main__":
    lines = [f"{json.dumps(case)}: {json.dumps(f(name))}" for case, (f, name) in CASES.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
