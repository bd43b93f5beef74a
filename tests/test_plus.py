"""--variant plus keeps ProReGen's idea, and each of its parts acts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DEMO, changed, run

import data
import ddpm
import gan
import metrics
from beyond import plus
from data import InputError

PLUS = plus.adapted(gan.PRESETS["demo"])


@pytest.mark.parametrize("script", [gan, ddpm])
def test_it_shares_the_papers_stage_one_and_leaves_it_alone(script, tiny_presets, quick_runs):
    paper, own = run(script, "paper"), run(script, "own", "--variant", "plus")
    borrowed = run(script, "borrowed", "--variant", "plus", "--stage1", "paper")
    assert not changed(own, borrowed)
    assert not changed(
        own,
        run(script, "same", "--variant", "plus", "--set", f"lr_res={own['settings']['lr_res']}"),
    )
    assert changed(own, run(script, "other", "--variant", "plus", "--set", "lr_res=1e-3"))
    backbone = {name: w for name, w in own["weights"].items() if name.startswith("mjr.")}
    assert not changed({"weights": backbone}, paper)
    with np.load("paper/samples.npz") as a, np.load("own/samples.npz") as b:
        # The paper's diffusion gives stage I only the majority's rows, and the size of a batch
        # decides how a CPU rounds. So a pixel may be one level off.
        same = abs(a["images"].astype(int) - b["images"]).max((1, 2, 3)) <= 1
        assert np.array_equal(same, a["x1"] == a["x2"])
    script.main(["--sample", "own", "--samples", "2"])
    assert len(list(Path("samples").glob("*.png"))) == 2


def test_the_head_learns_the_colours_of_pairs_that_it_never_met(judge):
    """The backbone's part is played by real majority images, so that only stage II is on trial."""
    dataset = data.load("cmnist", 0.9, demo=True, unseen=0.3)
    layout, train, model = dataset.layout, dataset.train, gan.build(dataset.layout, PLUS)
    majority = train[layout.is_majority(train)]
    bank = data.to_float(torch.stack([majority.images[majority.x1 == i][:99] for i in range(10)]))
    model.mjr.G_ema.forward = lambda z, c: bank[c.argmax(1), torch.randint(99, (len(c),))]
    model.to(memory_format=torch.channels_last)  # as in a run, where other kernels do the work
    stage = replace(model.stages(train)[1], steps=400)
    optimisers = stage.begin()
    for i in range(stage.steps):
        stage.step(optimisers, i, PLUS)
    asked = metrics.every_pair(dataset, 5)
    samples = metrics.generate(model.sample, asked[layout.is_unseen(asked)], 0, "cpu")
    assert judge.correctness(samples)["correctness"] > 0.6  # the backbone alone scores 0


def test_a_shift_can_ask_the_backbone_for_another_x1(digits):
    model = gan.build(digits.layout, PLUS).eval()
    x = model.stages(digits.train)[1].draw()
    model.res.G_ema.shift.detach().copy_(torch.eye(10))
    model.res.G_ema.write.weight.detach().zero_()
    ours = metrics.generate(model.sample, x, 0, "cpu")
    other = metrics.generate(model.mjr.sample, replace(x, x1=x.x2), 0, "cpu")
    assert torch.equal(ours.images, other.images)


def test_only_one_of_the_critics_opinions_sees_where_pixels_are(digits):
    model, x = gan.build(digits.layout, PLUS), digits.train[:4]
    y = data.to_float(x.images)
    same = torch.isclose(model.discriminate(y, x), model.discriminate(y.mT, x), atol=1e-5)
    assert same.tolist() == [[False, True]] * 4


def test_no_kernel_is_smaller_than_its_stride(digits):
    """With channels last, its backward pass corrupts the heap on CPUs that have only AVX2."""
    convs = [m for m in gan.build(digits.layout, PLUS).modules() if hasattr(m, "kernel_size")]
    assert convs and all(conv.kernel_size >= conv.stride for conv in convs)


def test_the_round_trip_teaches_diffusions_head_the_colours(digits, judge):
    """Stage I is played by a denoiser that keeps only its digit's usual colour, and real images."""
    s = replace(ddpm.PRESETS["demo"], variant="plus", steps2=400)
    model, train = ddpm.build(digits.layout, s), digits.train
    majority = train[digits.layout.is_majority(train)]
    bank = data.to_float(torch.stack([majority.images[majority.x1 == i][:99] for i in range(10)]))
    usual = torch.nn.functional.normalize((bank + 1).mean((1, 3, 4)))[:, :, None, None]

    def predict(y_t, t, x, keep):
        y = y_t / ddpm.signal_and_noise(t)[0] + 1
        blurred = torch.nn.functional.avg_pool2d(y, 3, 1, 1)
        return (blurred * usual[x.x1]).sum(1, keepdim=True) * usual[x.x1] - 1

    model.mjr.predict = predict
    model.mjr.sample = lambda x: bank[x.x1, torch.randint(99, (len(x),))]
    stage = model.stages(train)[1]
    optimisers = stage.begin()
    for i in range(stage.steps):
        stage.step(optimisers, i, s)
    samples = metrics.generate(model.sample, metrics.every_pair(digits, 2), 0, "cpu")
    assert judge.correctness(samples)["correctness"] > 0.4  # the backbone alone scores 0.1


@pytest.mark.parametrize(
    "flag", ["--single-stage", "--additive", "--m-error=.5", "--head-blocks=1"]
)
def test_it_refuses_the_papers_ablations(flag):
    with pytest.raises(InputError, match="Leave --variant plus out"):
        gan.main([*DEMO, "--variant", "plus", flag])


def test_it_refuses_diffusions_ablation():
    with pytest.raises(InputError, match="Leave --variant plus out"):
        ddpm.main([*DEMO, "--variant", "plus", "--no-inject"])
