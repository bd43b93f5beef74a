"""GPUs. Most of this runs without one: a stand-in for the CUDA graph, and for nvidia-smi."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ddpm
import gan
from support import capture, devices, notebook
from support.errors import InputError
from tools import check, grid, scripts
from tools.rehearsal import Rehearsal, made_up

import pytest
import torch
from helpers import run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).parent.parent


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays the same kernels on the same memory, and no Python."""

    def __init__(self, device):
        super().__init__()
        self.kernels, self.is_fresh = [], False

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **kwargs or {})
        if not kernel.is_view and kernel.namespace == "aten":
            self.kernels.append((kernel, args, kwargs or {}, result))
        return result

    def eagerly(self, work):
        return work()

    def record(self, work):
        self.is_fresh = True  # unlike CUDA's, this recording has done the step once already
        with self:
            return work()

    @torch.no_grad()
    def replay(self):
        for kernel, args, kwargs, result in [] if self.is_fresh else self.kernels:
            for old, new in zip(
                tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True
            ):
                if torch.is_tensor(old) and old is not new:
                    old.data.copy_(new)
        self.is_fresh = False


@pytest.mark.parametrize("name", [*grid.FAMILIES, "published"])
def test_a_recorded_step_replays_with_new_batches_rates_and_noise(tiny_presets, monkeypatch, name):
    monkeypatch.setattr(capture, "CudaGraph", Tape)
    monkeypatch.setattr(capture, "WARM_UP", 1)
    s = replace(scripts.named(name, {"model": "gan"}).preset("demo", "cmnist"), batch2=2, steps2=10)
    s = replace(s, steps1=10 * bool(s.steps1))  # so that the rates fall meanwhile
    s = replace(s, lr_res=2e-4, lr_d_res=2e-4) if s.model == "gan" else s  # or rounding snowballs
    eager, graph = (check.losses_of(s, Rehearsal("cpu", 10, capture=on)) for on in (False, True))
    torch.testing.assert_close(graph, eager, rtol=1e-2, atol=1e-3)
    assert len(graph.unique()) > len(graph) / 2


def test_recorded_sampling_draws_what_eager_sampling_does(family, monkeypatch):
    monkeypatch.setattr(capture, "CudaGraph", Tape)
    monkeypatch.setattr(capture, "WARM_UP", 0)
    check.compare_samples(family.PRESETS["demo"], torch.device("cpu"), n=500)
    check.compare_replays(torch.device("cpu"))


def test_the_first_working_card_is_taken_and_a_busy_one_is_no_reason_for_the_cpu(monkeypatch):
    faults = ["CUDA error: out of memory", None]
    monkeypatch.setattr(devices, "cards", lambda: 2)
    monkeypatch.setattr(devices, "fault_of", faults.__getitem__)
    assert devices.device_named("auto") == torch.device("cuda", 1)
    faults[1] = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    with pytest.raises(InputError, match="cuda:0: .*out of memory.*--device cpu"):
        devices.device_named("auto")


def test_adams_moments_follow_their_weights_onto_another_device():
    steps = []
    for order in torch.contiguous_format, torch.channels_last:
        torch.manual_seed(0)
        net, y = torch.nn.Conv2d(3, 2, 3), torch.rand(1, 3, 5, 5)
        gan.descend(before := gan.adam(net), net(y).square().sum(), 0.1)
        notebook.restore(
            after := gan.adam(net.to(memory_format=order)), before.state_dict()["state"]
        )
        gan.descend(after, net(y).square().sum(), 0.1)
        steps.append(net.weight)
    torch.testing.assert_close(*steps)


@pytest.fixture
def card(monkeypatch):
    """A machine whose nvidia-smi prints this, and whose torch cannot use the card."""

    def install(line):
        answer = SimpleNamespace(returncode=0, stdout=f"{line}\n")
        monkeypatch.setattr(devices.subprocess, "run", lambda *args, **kwargs: answer)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.parametrize(
    "preset, cores, gib, jobs", [("small", 16, 78, 16), ("small", 16, 10, 3), ("paper", 16, 8, 1)]
)
def test_the_jobs_fit_the_cores_and_the_card(monkeypatch, preset, cores, gib, jobs):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(check, "host_memory", lambda: 64 * 2**30)
    monkeypatch.setattr(check, "container_limit", lambda name: float("inf"))
    monkeypatch.setattr(devices, "nvidia_smi", lambda fields: "Default")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gib * 2**30, 80 * 2**30))
    assert check.jobs_for(preset, torch.device("cuda", 0)) == jobs
    assert check.jobs_for(preset, torch.device("cpu")) == cores
    for limits in {"cpu.max": 2.5}, {"memory.max": 5 * 2**30}:
        monkeypatch.setattr(check, "container_limit", lambda name, of=limits: of.get(name, 1e99))
        assert check.jobs_for(preset, torch.device("cpu")) == 2
    monkeypatch.setattr(devices, "nvidia_smi", lambda fields: "Exclusive_Process")
    assert check.jobs_for(preset, torch.device("cuda", 0)) == 1


def test_mps_is_the_default_where_it_is_and_refuses_compile(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.device_named("auto").type == devices.device_named("mps").type == "mps"
    with pytest.raises(InputError, match="Leave it out on MPS"):
        gan.SCRIPT.main(["--compile"])


def test_tf32_is_switched_without_a_warning_and_back():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with devices.tf32(True):
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == before


def test_help_is_printed_in_a_windows_code_page():
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(
        [sys.executable, ROOT / "gan.py", "--help"], env=env, capture_output=True
    )
    assert result.returncode == 0 and b"--lr-res" in result.stdout


@pytest.mark.parametrize("name", ["vae", "gan", "ddpm"])
def test_for_the_comparison_another_device_gets_every_draw_from_the_cpu(tiny_presets, name):
    s, states = scripts.named(name, {}).preset("demo", "cmnist"), []
    for device in "cpu", "meta":
        with check.DrawnOnTheCpu():
            Rehearsal(device, 1).rehearse(*made_up("cmnist"), s)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


GPUS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "mps")]


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_gives_the_cpus_losses_and_resumes(device, data_dir):
    check.compare_with_cpu("demo", torch.device(device))
    check.resume_and_score("demo", torch.device(device), data_dir, device == "cuda")


@pytest.mark.parametrize("device", GPUS)
def test_a_gpus_run_is_sampled_on_a_cpu(family, device):
    run(family, "run", "--device", device)
    family.SCRIPT.main(["--sample", "run", "--samples", "2", "--device", "cpu"])
    assert len(list(Path("samples").glob("*.png"))) == 2


@pytest.mark.cuda
def test_captured_steps_match_eager_ones():
    check.compare_with_eager("demo", torch.device("cuda"))


class SameNoise(Tape):
    def replay(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(99)
            super().replay()


@pytest.mark.parametrize("fault", ["noise", "labels", "grey"])
def test_the_check_fails_on_a_broken_graph(tiny_presets, monkeypatch, fault):
    monkeypatch.setattr(capture, "CudaGraph", SameNoise if fault == "noise" else Tape)
    monkeypatch.setattr(capture, "WARM_UP", 0)
    if fault == "labels":
        monkeypatch.setattr(capture, "fill", lambda slot, argument: None)
    if fault == "grey":
        monkeypatch.setattr(
            ddpm.ProReGen, "sample", lambda model, x: torch.zeros(len(x), 3, 28, 28)
        )
    else:
        with pytest.raises(InputError, match="does not get the"):
            check.compare_replays(torch.device("cpu"))
    with pytest.raises(InputError, match="samples differ"):
        check.compare_samples((ddpm if fault == "grey" else gan).PRESETS["demo"], "cpu", n=500)


def test_a_failed_capture_names_the_flag_that_does_without(monkeypatch):
    monkeypatch.setattr(capture, "CudaGraph", Tape)
    monkeypatch.setattr(capture, "WARM_UP", 0)
    with pytest.raises(InputError, match="--no-compile"):
        capture.captured(lambda y: {"y": y @ torch.ones(3)}, "cpu")(torch.ones(2))


def test_a_card_that_torch_cannot_use_stops_the_grid_with_its_remedy(card, capsys, monkeypatch):
    card("Tesla V100, 470.57")
    monkeypatch.delenv("PRESET", raising=False)
    with pytest.raises(InputError, match="V100, 470.57.*--torch-backend auto.*\nPRESET=small"):
        check.main(["--find-jobs"])
    assert devices.device_named("auto").type == "cpu" and "driver" in capsys.readouterr().err


def test_the_estimate_is_steps_and_samples_at_their_measured_rates(monkeypatch, capsys):
    rates = check.cache(lambda s, is_captured, device: ({"I": 1.0, "II": 2.0}, 0.5, 0))
    monkeypatch.setattr(check, "rates", rates)
    monkeypatch.setattr(check, "scoring_rates", lambda *args: (1800.0, 0.0))
    own = grid.kind("family", steps1=3600, steps2=1800, samples=3600)
    kinds = (own, 0), (own, 1), (own._replace(on=own), 1)
    jobs = [grid.Job(kind, "cmnist", "gan", "0.99", "small", seed) for kind, seed in kinds]
    check.estimate(jobs, torch.device("cpu"), Path(), False)
    assert "4.0 hours a seed, and 8.0 hours for all 2, of which 3.0 is" in capsys.readouterr().out


def test_the_check_passes_on_a_cpu(tiny_presets, quick_runs, monkeypatch, capsys):
    for name, value in {"PRESET": "demo", "DATASET": "ccifar", "FAMILY": "edit"}.items():
        monkeypatch.setenv(name, value)
    check.main([])
    assert "ok: 1 kinds of run" in capsys.readouterr().out
    with pytest.raises(InputError, match="differ"):
        check.require_alike("these", torch.tensor([1.0]), torch.tensor([1.1]))
