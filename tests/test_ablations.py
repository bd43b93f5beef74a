"""Each of the paper's ablations changes what it says it does."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import baselines
import data
import gan
import metrics
from beyond import ablations
from data import InputError
from tools.benchmarks.rehearsal import Rehearsal, rehearse

DEMO = ["--preset", "demo", "--corr", "0.95", "--device", "cpu"]


def build(digits, **ablation):
    s = replace(gan.PRESETS["demo"], **ablation)
    model = gan.build(digits.layout, s)
    return model, model.stages(digits.train)[-1]


@pytest.mark.parametrize("single_stage", [False, True])
def test_minority_images_move_the_backbone_only_in_a_single_stage(digits, single_stage):
    """The same majority and seed, with two different minorities."""
    s, backbones = replace(gan.PRESETS["demo"], single_stage=single_stage), []
    is_rare = ~digits.layout.is_majority(digits.train)
    for minority in digits.train.images[is_rare], 255 - digits.train.images[is_rare]:
        images = replace(digits.train, images=digits.train.images.index_put((is_rare,), minority))
        torch.manual_seed(0)
        backbones.append(rehearse(digits.layout, images, s, Rehearsal("cpu", 2)).mjr)
    for net in "G", "D":
        a, b = (next(getattr(backbone, net).parameters()) for backbone in backbones)
        assert torch.equal(a, b) != single_stage


def test_a_single_stage_has_lopsided_batches_and_the_steps_of_both(digits):
    model, stage = build(digits, single_stage=True)
    assert stage.steps == model.s.steps1 + model.s.steps2
    assert digits.layout.is_majority(stage.draw()).tolist() == [False] * 2 + [True] * 30


@pytest.mark.parametrize("recipe", ["cmnist", "mnistcorr"])
@pytest.mark.parametrize("n", [0, 32])
def test_in_a_single_stage_each_row_has_the_losses_of_its_own_stage(digits, recipe, n):
    """A batch of majority rows gives stage I's, with no decoys, and one of minority rows II's."""
    s = replace(gan.preset("demo", recipe), single_stage=True, head=7, columns=0)
    model = gan.build(digits.layout, s)
    model.m.copy_(torch.eye(10))
    model.n, is_majority = n, digits.layout.is_majority(digits.train)
    batch = digits.train[~is_majority if n else is_majority][:32]
    losses = []
    for step, net in (ablations.step, model), (gan.step, model if n else model.mjr):
        torch.manual_seed(0)
        losses.append(step(net, batch, *model.as_one().optimisers(), 0.0, 0.0))
    torch.testing.assert_close(*losses)


def test_in_a_single_stage_keep_costs_the_head_and_not_the_backbone(digits):
    model, stage = build(digits, single_stage=True)
    model.attempt(stage.draw())[1].backward()
    assert model.res.G.last.weight.grad.any()
    assert all(weight.grad is None for weight in model.mjr.parameters())


def test_the_plain_reading_has_batches_as_they_come_and_each_networks_own_adam(digits, monkeypatch):
    s, rare, groups = replace(gan.PRESETS["demo"], single_stage=True, plain=True), [], []

    def note(model, batch, opt_g, opt_d, lr_g, lr_d):
        is_rare = ~digits.layout.is_majority(batch)
        assert is_rare.tolist() == [True] * model.n + [False] * (32 - model.n)
        rare.append(model.n), groups.extend(opt_g.param_groups + opt_d.param_groups)
        return {}

    monkeypatch.setattr(ablations, "step", note)
    rehearse(digits.layout, digits.train, s, Rehearsal("cpu", 100))
    assert 0 in rare and sum(rare) / 3200 == pytest.approx(0.045, abs=0.01)
    assert [group["betas"][0] for group in groups[:4]] == [0, 0.5, 0, 0.5]
    assert groups[1]["lr"] == groups[3]["lr"] == s.lr_res


@pytest.mark.parametrize(
    "script, flags",
    [
        (gan, "--set plain=true"),
        (gan, "--set evenness=0.5"),
        (gan, "--set mismatch=false tint=0.1"),
        (gan, "--set columns=4"),
        (baselines, "--method naive --set evenness=0.5"),
        (baselines, "--method reweight --set plain=true"),
    ],
)
def test_a_setting_of_another_method_is_refused(script, flags):
    with pytest.raises(InputError, match="would change nothing"):
        script.main(flags.split())


@pytest.mark.parametrize("share", [0, 0.5, 0.8, 1])
def test_m_error_changes_the_stated_share_of_gamma(digits, share):
    model, stage = build(digits, m_error=share, batch2=32)
    given = []
    for head in model.res.G, model.res.D, model.res.G_ema:
        head.register_forward_pre_hook(lambda net, inputs: given.append(inputs[1]))
    batch = stage.draw()
    model.discriminate(model.generate(batch), batch)
    model.sample(batch)
    (to_g, to_d, in_sampling), true = given, gan.residual(model.m, batch)
    assert (to_g != true).any(1).sum() == round(share * 32)
    assert torch.equal(to_g, to_d) and torch.equal(in_sampling, true)


def test_m_error_shifts_x1_to_each_other_value_equally_often(digits):
    batches = (digits.train.draw(32) for _ in range(500))
    shifts = torch.cat([(gan.misread(x, 0.5, 10).x1 - x.x1)[:16] % 10 for x in batches])
    assert (shifts.bincount() / len(shifts)).tolist() == pytest.approx([0] + [1 / 9] * 9, abs=0.01)


def test_a_head_of_one_block_is_table_7_without_its_second(digits):
    model, _ = build(digits, head_blocks=1)
    for head in model.res.G, model.res.D:
        convs = [tuple(w.shape[:2]) for w in head.parameters() if w.dim() == 4]
        assert convs == [(64, 13), (3, 64)]


@pytest.mark.parametrize("additive", [False, True])
def test_a_silent_head_leaves_the_backbones_image_only_in_the_additive_form(digits, additive):
    model, stage = build(digits, additive=additive)
    for weight in model.res.G_ema.last.parameters():
        torch.nn.init.zeros_(weight)
    x = stage.draw()
    ours, backbones = (metrics.generate(m.sample, x, 0, "cpu") for m in (model.eval(), model.mjr))
    assert torch.equal(ours.images, backbones.images) == additive


@pytest.mark.parametrize("name", ["cmnist", "mnistcorr"])
def test_swap_exchanges_the_labels_and_keeps_the_images(name):
    plain, swapped = (data.load(name, 0.95, demo=True, swap=swap) for swap in (False, True))
    assert swapped.layout.attributes == plain.layout.attributes[::-1]
    assert swapped.layout.x1_names == plain.layout.x2_names
    for part in "train", "oracle_train", "held_out":
        a, b = getattr(plain, part), getattr(swapped, part)
        assert torch.equal(a.images, b.images) and b.extra.shape == (len(b), 0)
        assert torch.equal(a.x1, b.x2) and torch.equal(a.x2, b.x1)
        assert torch.equal(plain.layout.is_majority(a), swapped.layout.is_majority(b))


def test_swap_reaches_the_flags_the_saved_files_and_a_second_scoring(tiny_presets, hasty_oracle):
    gan.main([*DEMO, "--swap", "--out", "run"])
    gan.main(["--sample", "run", "--x1", "7", "--x2", "3", "--samples", "1"])
    row = json.loads(Path("samples/metadata.jsonl").read_text())
    assert (row["colour"], row["digit"]) == ("7", "3")
    metrics.main(["run", "--device", "cpu"])
    again = json.loads(Path("run/results-oracle.json").read_text())
    assert again["minority"] == metrics.load_results(Path("run"))["minority"]


def test_head_ablations_share_a_stage_one_and_each_gets_its_own_folder(tiny_presets, quick_runs):
    gan.main([*DEMO, "--out", "plain"])
    for flags in "--m-error 50%", "--head-blocks 1", "--no-additive":
        gan.main([*DEMO, *flags.split(), "--stage1", "plain"])
    runs = sorted(Path("runs").iterdir())
    names = [run.name.split("seed0-")[1] for run in runs]
    assert names == ["additive=False", "head_blocks=1", "m_error=0.5"]
    with np.load("plain/samples.npz") as plain:
        for run in runs:
            same = (np.load(run / "samples.npz")["images"] == plain["images"]).all((1, 2, 3))
            assert np.array_equal(same, plain["x1"] == plain["x2"])
    for flag, cause in (
        ("--swap", "swap is False there"),
        ("--single-stage", "single_stage is False"),
    ):
        with pytest.raises(InputError, match=cause):
            gan.main([*DEMO, flag, "--stage1", "plain"])


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        (gan, "--m-error 50", "not a share"),
        (gan, "--head-blocks 3", "invalid choice"),
        (baselines, "--method naive --single-stage", "unrecognized"),
        (baselines, "--method naive --model ddpm --no-inject", "unrecognized"),
    ],
)
def test_an_ablation_that_cannot_act_is_refused(capsys, script, flags, cause):
    with pytest.raises(SystemExit) as stopped:
        script.main(flags.split())
    assert stopped.value.code != 0 and cause in capsys.readouterr().err.splitlines()[-1]
