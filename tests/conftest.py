import socket
from dataclasses import fields, replace
from functools import lru_cache

import baselines
import data
import metrics
from beyond import edit, plus, published
from support import devices, drawing
from support.settings import Choice

import pytest
import torch
from helpers import load_set

torch.set_num_threads(1)  # two processes of one thread each get through small tensors sooner


@pytest.fixture(autouse=True)
def own_device(request, monkeypatch):
    """A test has the CPU alone, whose results are exact, unless it is marked cuda or mps."""
    present = {"cuda": devices.cards, "mps": torch.backends.mps.is_available}
    if wanted := [name for name in present if request.node.get_closest_marker(name)]:
        if not present[wanted[0]]():
            pytest.skip(f"no {wanted[0]} device")
    else:
        monkeypatch.setattr(devices, "cards", lambda: 0)
        # torch's compiler, when it is first imported, expects this to be a cached function.
        monkeypatch.setattr(torch.backends.mps, "is_available", lru_cache(lambda: False))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for subprocesses


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Shared, so that the oracle is trained once."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session", autouse=True)
def short_oracle():
    """The bundled digits are learnt well enough in a third of the steps."""
    steps = metrics.oracle_steps
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "oracle_steps", lambda dataset: min(steps(dataset), 600))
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
    return load_set("cmnist", 0.95, preset="demo")


@pytest.fixture(scope="session")
def zigzags():
    return load_set("mnistcorr", 0.95, preset="demo")


@pytest.fixture(scope="session")
def judge(digits, data_dir):
    return metrics.Judge(digits, data_dir, torch.device("cpu"))


@pytest.fixture
def tiny_presets(monkeypatch):
    """Demo presets that end in a moment."""
    tiny = {"steps2": 4, "batch2": 4, "samples": 100, "save_every": 2, "sample_steps": 1}
    for script in *baselines.FAMILIES.values(), edit:
        s = script.PRESETS["demo"]
        changes = tiny | ({} if script is edit else {"steps1": 4, "batch1": 4})
        changes = {key: value for key, value in changes.items() if hasattr(s, key)}
        monkeypatch.setitem(script.PRESETS, "demo", replace(s, **changes))
    for module, name in (baselines, "family_preset"), (plus, "preset"), (published, "preset"):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, own=own: replace(own(*a), steps2=4))
    hvae, few = baselines.hvae_preset, {"steps1": 4, "steps2": 4, "batch1": 4, "batch2": 4}
    monkeypatch.setattr(baselines, "hvae_preset", lambda *names: replace(hvae(*names), **few))


@pytest.fixture(params=baselines.FAMILIES)
def family(request, tiny_presets):
    """Each model script in turn."""
    return baselines.FAMILIES[request.param]


@lru_cache(8)
def with_few_held_out(choice, load=data.load):
    dataset = load(choice)
    pair = dataset.layout.pair(dataset.held_out)
    rows = data.rank_within(pair) < 120 // len(pair.unique())
    return replace(dataset, held_out=dataset.held_out[rows])


@pytest.fixture
def quick_runs(monkeypatch, judge):
    """For runs whose scores and pictures are not on trial. Those are two thirds of each."""
    load = data.load

    def quick_load(s, *more):
        choice = Choice(**{field.name: getattr(s, field.name) for field in fields(Choice)})
        return with_few_held_out(choice) if s.dataset in data.BUILDERS else load(s, *more)

    monkeypatch.setattr(data, "load", quick_load)
    monkeypatch.setattr(metrics.Judge, "copied", lambda self, split: {"memorisation": None})
    monkeypatch.setattr(metrics.Judge, "worst_pair", lambda self, worst=judge.worst: worst)
    monkeypatch.setattr(drawing, "draw_grid", lambda *args: data.Image.new("RGB", (8, 8)))


@pytest.fixture
def hasty_oracle(monkeypatch):
    """For a test that needs another dataset's oracle, but not its verdict."""
    monkeypatch.setattr(metrics, "oracle_steps", lambda dataset: 10)
