import socket
from dataclasses import replace
from functools import lru_cache

import pytest
import torch

import baselines
import data
import metrics
from imagesets.base import rank_within
from records import devices, results, run
from scoring import oracle
from tools import models


@pytest.fixture(autouse=True)
def own_device(request, monkeypatch):
    """A test has the CPU alone, whose results are exact, unless it is marked cuda or mps."""
    present = {"cuda": devices.cuda_works, "mps": torch.backends.mps.is_available}
    if wanted := [name for name in present if request.node.get_closest_marker(name)]:
        if not present[wanted[0]]():
            pytest.skip(f"no {wanted[0]} device")
    else:
        monkeypatch.setattr(devices, "cuda_works", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for subprocesses


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Shared, so that the oracle is trained once."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session", autouse=True)
def short_oracle():
    """The bundled digits are learnt well enough in a third of the steps."""
    steps = oracle.oracle_steps
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, "oracle_steps", lambda dataset: min(steps(dataset), 600))
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch, data_dir, tmp_path):
    """Every test is seeded and offline, and writes only in its own folder."""

    def no_network(*args, **kwargs):
        raise OSError("the tests are offline")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setenv("PROREGEN_DATA", str(data_dir))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    return data.load("cmnist", 0.95, demo=True)


@pytest.fixture(scope="session")
def zigzags():
    return data.load("mnistcorr", 0.95, demo=True)


@pytest.fixture(scope="session")
def judge(digits, data_dir):
    return metrics.Judge(digits, data_dir, torch.device("cpu"))


@pytest.fixture
def tiny_presets(monkeypatch):
    """Demo presets that end in a moment."""
    for name, script in models.SCRIPTS.items():
        tiny = {"steps2": 4, "batch2": 4, "samples": 100, "save_every": 2}
        if name != "edit":
            tiny |= {"steps1": 4, "batch1": 4}
        if hasattr(script.Settings, "sample_steps"):
            tiny["sample_steps"] = 1
        monkeypatch.setitem(script.PRESETS, "demo", replace(script.PRESETS["demo"], **tiny))


@pytest.fixture(params=baselines.FAMILIES)
def family(request, tiny_presets):
    """Each model script in turn."""
    return baselines.FAMILIES[request.param]


def blank_cells(sampler, dataset, seed, device):
    return torch.zeros(dataset.layout.n1, dataset.layout.n2, 3, 28, 28, dtype=torch.uint8)


@lru_cache(8)
def with_few_held_out(*args, load=data.load, **flags):
    dataset = load(*args, **flags)
    pair = dataset.layout.pair(dataset.held_out)
    return replace(
        dataset, held_out=dataset.held_out[rank_within(pair) < 120 // len(pair.unique())]
    )


@pytest.fixture
def quick_runs(monkeypatch, judge):
    """For runs whose scores and pictures are not on trial. Those are two thirds of each."""
    load = data.load

    def quick_load(name, *args, **flags):
        flags["ignore"] = tuple(flags.get("ignore") or ())  # JSON's list is no key for a cache
        return (with_few_held_out if name in data.GENERATED else load)(name, *args, **flags)

    monkeypatch.setattr(data, "load", quick_load)
    monkeypatch.setattr(metrics.Judge, "copied", lambda self, split: {"memorisation": None})
    monkeypatch.setattr(metrics.Judge, "worst_pair", lambda self: judge.worst)
    for module in run, results:
        monkeypatch.setattr(module, "draw_cells", blank_cells)


@pytest.fixture
def hasty_oracle(monkeypatch):
    """For a test that needs another dataset's oracle, but not its verdict."""
    monkeypatch.setattr(oracle, "oracle_steps", lambda dataset: 20)
