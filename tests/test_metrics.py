import hashlib
import json
from dataclasses import replace
from pathlib import Path

import data
import metrics
from support import drawing, files, inception, show
from support.errors import InputError

import numpy as np
import pytest
import torch
import torchvision
from scipy.spatial.distance import cdist
from scipy.stats import binomtest

CPU = torch.device("cpu")


@pytest.mark.parametrize("n, d", [(500, 16), (10, 300)], ids=["many samples", "few samples"])
def test_frechet_distance_of_a_scaled_and_shifted_set(n, d):
    """For y = a x + b it is |μx - μy|² + (1 - a)² tr Σx, whatever Σx's rank."""
    x = torch.randn(n, d).double() @ torch.randn(d, d).double()
    y = 3 * x + 2
    expected = (x.mean(0) - y.mean(0)).square().sum() + 4 * x.var(0).sum()
    assert metrics.frechet_distance(x, y) == pytest.approx(float(expected), rel=1e-9)
    assert metrics.frechet_distance(x, x) == pytest.approx(0, abs=1e-6)


def test_a_feature_that_never_changes_adds_no_distance():
    x, y = torch.randn(2, 50, 4)
    padded = (torch.cat([torch.ones(50, 1), v], dim=1) for v in (x, y))
    assert metrics.frechet_distance(*padded) == pytest.approx(metrics.frechet_distance(x, y))


def test_frechet_distance_when_the_covariances_do_not_commute():
    """In two dimensions, tr √M = √(tr M + 2 √det M)."""
    x, y = (torch.randn(n, 2).double() @ torch.randn(2, 2).double() for n in (50, 70))
    S1, S2 = x.T.cov(), y.T.cov()
    root = ((S1 @ S2).trace() + 2 * (S1 @ S2).det().sqrt()).sqrt()
    expected = (x.mean(0) - y.mean(0)).square().sum() + S1.trace() + S2.trace() - 2 * root
    assert metrics.frechet_distance(x, y) == pytest.approx(float(expected), rel=1e-9)


def brute_force(real, fake, k):
    real, fake = real.double().numpy(), fake.double().numpy()
    radii = np.sort(cdist(real, real, "sqeuclidean"), axis=1)[:, k]
    inside = cdist(real, fake, "sqeuclidean") < radii[:, None]
    return inside.sum() / (k * len(fake)), inside.any(1).mean()


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: torch.randn(n, 20),
        lambda n: torch.randn(n, 20) + 3000,
        lambda n: torch.randint(5, (n, 5)).float(),
        lambda n: torch.randint(5, (n, 5)).float() + 3000,
        lambda n: torch.ones(n, 5),
    ],
    ids=["plain", "far from zero", "ties", "ties far from zero", "all equal"],
)
@pytest.mark.parametrize("k", [1, 5])
def test_density_and_coverage_equal_brute_force(draw, k):
    real, fake = draw(2100), draw(1300)  # several blocks each
    assert metrics.density_coverage(real, fake, k) == pytest.approx(brute_force(real, fake, k))


def test_too_few_vectors_are_refused():
    with pytest.raises(ValueError, match="more than k"):
        metrics.density_coverage(torch.randn(5, 3), torch.randn(9, 3))
    with pytest.raises(ValueError, match="at least two"):
        metrics.frechet_distance(torch.randn(1, 3), torch.randn(9, 3))


@pytest.mark.parametrize("size", [28, 32, 64, 128])
@pytest.mark.parametrize("design", [metrics.Oracle, metrics.SecondOracle])
def test_an_oracle_sees_every_pixel(digits, design, size):
    y = torch.rand(4, 3, size, size, requires_grad=True)
    design(replace(digits.layout, size=size)).eval().features(y).sum().backward()
    assert y.grad.abs().sum((0, 1)).all()


def test_the_oracle_names_real_images(judge, digits):
    scores = judge.correctness(digits.held_out)
    assert scores["x1_correctness"] > 0.95 and scores["x2_correctness"] > 0.998


def test_an_image_of_the_wrong_colour_is_incorrect(judge, digits):
    scores = judge.correctness(replace(digits.held_out, x2=(digits.held_out.x2 + 1) % 10))
    assert scores["x1_correctness"] > 0.95
    assert scores["x2_correctness"] == scores["correctness"] == 0


def test_copies_of_one_image_are_correct_but_cover_little(judge, digits):
    pair = digits.layout.pair(digits.oracle_train)
    first = digits.oracle_train[data.rank_within(pair) == 0]
    scores = judge.score(first[torch.arange(100).repeat(10)])["minority"]
    assert scores["n_generated"] == scores["n_real"] == 900
    assert scores["correctness"] > 0.95
    assert scores["coverage"] < 0.5 < 0.9 < scores["real"]["coverage"]


def test_what_cannot_be_measured_says_so(judge, digits):
    scores = judge.score(digits.train[digits.layout.is_majority(digits.train)][:3])
    assert scores["minority"] is None and scores["majority"]["coverage"] is None
    assert "not measured" in show.table(scores) and "too few" in show.table(scores)


def test_a_grid_has_x1_down_x2_across_and_one_noise_along_a_row(digits, monkeypatch):
    def sampler(x):
        pixel = torch.stack([data.to_float(x.x1), data.to_float(x.x2), torch.rand(len(x))], dim=1)
        return pixel[:, :, None, None].expand(-1, -1, 28, 28)

    assert min(drawing.draw_grid(sampler, digits, 0, CPU).size) > 560
    monkeypatch.setattr(show, "labelled", lambda cells, *names: cells)
    x1, x2, noise = drawing.draw_grid(sampler, digits, 0, CPU)[..., 0, 0].permute(2, 0, 1)
    assert x1[:, 0].tolist() == x2[0].tolist() == list(range(10))
    assert (noise == noise[:, :1]).all() and len(noise.unique()) > 5


def test_a_grid_of_few_pairs_has_several_of_each_beside_real_ones(zigzags, monkeypatch):
    monkeypatch.setattr(show, "labelled", lambda cells, *names: cells)
    cells = drawing.draw_grid(lambda x: torch.rand(len(x), 1, 28, 28), zigzags, 0, CPU)
    assert len(cells[0, :7].unique(dim=0)) == 7
    for pair, row in enumerate(cells):
        assert row[7:].equal(zigzags.train.images[zigzags.layout.pair(zigzags.train) == pair][:3])


def test_real_images_are_compared_at_the_samples_count_or_not_at_all(judge, digits, monkeypatch):
    monkeypatch.setattr(judge, "dataset", replace(digits, oracle_train=digits.train))
    scores = judge.score(digits.held_out)
    assert scores["majority"]["real"]["n_generated"] == scores["majority"]["n_generated"]
    assert scores["minority"]["real"]["coverage"] is None and scores["minority"]["coverage"] == 1


def test_non_finite_images_are_never_scored(digits):
    with pytest.raises(InputError, match="non-finite"):
        metrics.generate(lambda x: torch.full((len(x), 1), torch.nan), digits.held_out, 0, CPU)


def test_the_script_scores_anyones_samples(judge, digits, tmp_path):
    files.save_samples(tmp_path / "mine.npz", digits.held_out)
    metrics.main(["mine.npz", "--preset", "demo", "--out", "scores.json"])
    scores = json.loads((tmp_path / "scores.json").read_text())["minority"]
    assert scores["coverage"] == 1 and scores["frechet"] == pytest.approx(0, abs=1e-3)


def test_missing_inception_weights_say_where_they_go(tmp_path):
    with pytest.raises(InputError, match=r"inception_v3-\w+.safetensors, or use --features oracle"):
        metrics.load_inception(tmp_path)


def as_safetensors(weights):
    header, numbers = {}, bytearray()
    for name, w in weights.items():
        start = len(numbers)
        numbers += w.numpy().tobytes()
        header[name] = {"shape": list(w.shape), "data_offsets": [start, len(numbers)]}
        header[name]["dtype"] = "F32" if w.is_floating_point() else "I64"
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + numbers


def test_inception_features_equal_torchvisions_at_any_batch_size(digits, tmp_path, monkeypatch):
    """With random weights in the real ones' place, as the tests download nothing."""
    plain = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
    images = digits.held_out.images[:2]
    y = torch.nn.functional.interpolate(data.to_float(images), 299, mode="bilinear")
    with torch.no_grad():
        plain(y)  # moves batch norm's statistics, so that folding them in matters
        (tmp_path / "weights").write_bytes(as_safetensors(plain.state_dict()))
        plain.fc = torch.nn.Identity()
        expected = plain.eval()(y)
    digest = hashlib.sha256((tmp_path / "weights").read_bytes()).hexdigest()
    (tmp_path / "weights").rename(tmp_path / f"inception_v3-{digest[:16]}.safetensors")
    monkeypatch.setattr(inception, "INCEPTION_SHA256", digest)
    net = metrics.load_inception(tmp_path)
    torch.testing.assert_close(metrics.inception_features(net, images, CPU), expected)
    torch.testing.assert_close(metrics.inception_features(net, images[:1], CPU), expected[:1])


@pytest.mark.parametrize("p, n", [(0.0, 10), (0.81, 100), (0.97, 9000), (1.0, 200)])
def test_the_interval_is_scipys_wilson_interval(p, n):
    expected = binomtest(round(p * n), n).proportion_ci(method="wilson")
    assert metrics.wilson_interval(p, n) == pytest.approx(list(expected), abs=1e-4)


def test_uneven_pairs_widen_the_interval(judge, digits):
    """One image weighs as much as the other pair's ten: together they count as 40 / 11."""
    pair = digits.layout.pair(digits.held_out)
    scores = judge.correctness(digits.held_out[pair == 1].join(digits.held_out[pair == 2][:1]))
    expected = metrics.wilson_interval(scores["correctness"], 40 / 11)
    assert scores["interval"] == pytest.approx(expected)


def test_a_sampler_that_returns_training_images_is_found_out(judge, digits):
    minority = digits.train[~digits.layout.is_majority(digits.train)]

    def noisy_copies(x):
        rows = (digits.layout.pair(x)[:, None] == digits.layout.pair(minority)).int().argmax(1)
        y = data.to_float(minority.images[rows])
        return y + 0.05 * torch.randn_like(y)

    results = judge.score(metrics.generate(noisy_copies, minority, 0, CPU))
    assert results["minority"]["memorisation"] == 1
    assert results["minority"]["real"]["memorisation"] < 0.05
    assert "Near copies of a training image: 1.000" in show.table(results)


def test_a_copy_counts_however_often_the_training_set_holds_it(digits):
    images = digits.train.images[:3]
    assert metrics.memorisation(images, images.repeat(6, 1, 1, 1)) == 1
    assert metrics.memorisation(images, images) is None


def test_results_without_an_interval_are_still_shown():
    with open(Path(__file__).parent.parent / "docs/results.jsonl", encoding="utf-8") as rows:
        results = json.loads(next(rows))
    results["minority"].pop("interval", None)
    shown = show.table(results)
    assert f"{results['minority']['correctness']:.3f}" in shown and "interval" not in shown
