"""The report says what its rows say, and no more."""

import csv
import json
import os
from functools import partial
from pathlib import Path

import data
import gan
import metrics
from support import files, runs
from support.errors import InputError
from tools import grid, plots, report, rows, tables

import pytest
from helpers import row
from torchvision.transforms.functional import pil_to_tensor

PUBLISHED = Path(__file__).parent.parent / "docs/results.jsonl"


plus = partial(row, method="plus")


@pytest.fixture
def page(monkeypatch):
    """The report on some rows, without the time that its pictures take."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: None)

    def write(*results, start="", end="\n"):
        Path("rows.jsonl").write_text(start + "".join(json.dumps(r) + end for r in results))
        report.main(["rows.jsonl"])
        return Path("report/report.md").read_text()

    return write


def test_a_second_scoring_is_no_second_seed_and_features_do_not_mix():
    (pooled,) = rows.pool([row(0.8), row(0.8, "inception"), row(0.6, "inception", seed=1)]).values()
    assert rows.by_seed(pooled, "minority", "correctness", "oracle") == [0.8, 0.6]
    assert rows.by_seed(pooled, "minority", "coverage", "oracle") == [0.4]


def test_a_seed_that_was_trained_twice_takes_all_its_scores_from_one_run():
    (pooled,) = rows.pool([row(0.8), row(0.6, "inception")]).values()
    for features, correctness in ("oracle", 0.8), ("inception", 0.6):
        assert rows.by_seed(pooled, "minority", "correctness", features) == [correctness]
        assert rows.by_seed(pooled, "minority", "coverage", features) == [correctness / 2]


def test_a_curve_runs_through_the_means():
    pooled = rows.pool([row(0.8), row(0.9, seed=1), row(0.3, corr=0.95)])
    figure = plots.curves(pooled, grid.lines_of("small", "cmnist"), "coverage", "oracle")
    means = figure.axes[5].lines[0].get_ydata()  # the GAN's row, the minority's column
    assert list(means) == pytest.approx([0.3, 0.85])


def test_rows_as_an_editor_saves_them_give_the_same_report(page):
    assert page(row(), start="\ufeff", end="\r\n\r\n") == page(row())


def test_a_run_folder_adds_its_losses_and_grid(tiny_presets):
    gan.SCRIPT.main(["--preset", "demo", "--corr", "0.95", "--device", "cpu"])
    report.main([])
    pictures = {path.name for path in Path("report").glob("*.png")}
    assert pictures == {"cmnist-demo.png", "run0.png"}
    losses, picture = plots.losses_and_grid(next(Path("runs").iterdir())).axes
    assert [list(line.get_xdata()) for line in losses.lines] == [[2, 4]] * 2 + [[6, 8]] * 2
    assert picture.images
    next(Path("runs").glob("*/log.jsonl")).write_text('{"stage": "I", "st')
    report.main([])  # a damaged log costs its own curves alone


def test_runs_on_different_copies_of_a_set_are_not_averaged():
    found = [
        row(seed=i) | {"source": source} for i, source in enumerate(["JPEG", "JPEG", "batches"])
    ]
    assert {e.changes: len(r) for e, r in rows.pool(found).items()} == {"": 2, "batches": 1}
    larger = row(preset="paper") | {"source": "batches"}  # a preset's rows are never pooled anyway
    assert not list(rows.pool([*found, larger]))[-1].changes.count("batches")


def test_bad_input_is_named_and_loses_nothing(page):
    for bad, cause in ({"format": 1}, "line 2 is not a run's"), ({"format": 9}, "format 9"):
        with pytest.raises(InputError, match=cause):
            page(row(), bad)
    with pytest.raises(InputError, match="no finished run"):
        page()
    Path("report").mkdir()
    Path("report/report.md").write_text("mine")
    with pytest.raises(InputError, match="not a report"):
        page(row())
    assert Path("report/report.md").read_text() == "mine"


def test_the_figure_by_count_puts_each_run_at_its_number_of_images():
    pooled = rows.pool([row(0.8, corr=0.999), row(0.9), row(0.3, method="naive")])
    figure = plots.by_count(pooled, "small")
    naive, ours = (bars.lines[0].get_xydata().tolist() for bars in figure.axes[1].containers)
    assert (naive, ours) == ([[495, 0.3]], [[50, 0.8], [495, 0.9]])
    assert [text.get_text() for text in figure.legends[0].texts] == ["Naive", "ProReGen"]


@pytest.mark.parametrize("correctness, marks", [(1.0, ["98%"]), (0.6, [])])
def test_a_point_that_rests_on_copies_says_so(correctness, marks):
    hard, soft = row(correctness, method="reweight"), row(0.7, method="reweight", evenness=0.5)
    hard["minority"]["memorisation"] = 0.98
    figure = plots.by_count(rows.pool([row(0.9), hard, soft]), "small")
    assert [text.get_text() for text in figure.axes[1].texts] == marks


def test_two_methods_that_copy_at_one_count_each_show_their_mean_and_do_not_overlap():
    found = [row(1.0, method=m, seed=seed) for m in ("reweight", "proregen") for seed in (0, 1)]
    for result, share in zip(found, (0.9, 0.7, 1.0, 1.0), strict=True):
        result["minority"]["memorisation"] = share
    figure = plots.by_count(rows.pool(found), "small")
    figure.draw_without_rendering()
    first, second = figure.axes[1].texts
    assert (first.get_text(), second.get_text()) == ("80%", "100%")
    assert not first.get_window_extent().overlaps(second.get_window_extent())


def test_the_rival_is_the_better_re_weighting_in_each_score():
    hard, soft = row(0.85, method="reweight"), row(0.7, method="reweight")
    soft["settings"] = soft["settings"] | {"evenness": 0.5}
    soft["minority"]["coverage"] = 0.6
    pooled = rows.pool([plus(0.9), hard, soft, plus(0.8, corr=0.999)])
    (line,) = tables.against_reweighting(pooled).splitlines()[2:]
    assert line == "| GAN | 495 | 0.90/0.85 ±0.12 | 0.45/**0.60** ±0.12 |  |"
    correctness, coverage = plots.by_count(pooled, "small").axes[1::3]
    assert list(correctness.containers[0].lines[0].get_ydata()) == [0.85]
    assert list(coverage.containers[0].lines[0].get_ydata()) == [0.6]


def test_a_departure_is_compared_on_the_seeds_that_both_sides_have():
    usual = [plus(0.9), plus(0.2, seed=1)]
    without = [plus(0.7, r1=0.0), plus(0.1, r1=0.0, seed=2), plus(0.1, r1=0.0, corr=0.95)]
    (line,) = tables.departures(rows.pool(usual + without)).splitlines()[2:]
    assert line == "| GAN, `r1=0.0` | cmnist 0.99 | 0 | 0.900→0.700 | 0.450→0.350 |"


def test_a_departure_on_a_shorter_stage_one_is_compared_with_one_as_short():
    found = [plus(0.9), plus(0.6, steps1=10), plus(0.4, steps1=10, r1=0.0)]
    (line,) = tables.departures(rows.pool(found)).splitlines()[2:]
    assert line == "| GAN, `r1=0.0` | cmnist 0.99, `steps1=10` | 0 | 0.600→0.400 | 0.300→0.200 |"


def test_runs_with_another_number_of_samples_stay_out_of_a_table():
    found = [row(0.9, samples=500), row(0.8, samples=5000), row(0.7, samples=500, steps2=7)]
    kept = tables.with_samples(rows.pool(found), 500)
    assert {e.changes: runs[0] for e, runs in kept.items()} == {"": found[0], "steps2=7": found[2]}


def test_photos_have_each_method_in_its_column_at_its_worst_seed():
    found = [row(0.9), row(0.8, seed=1), row(0.2, method="naive"), plus(0.4)]
    pooled = {e._replace(dataset="ccifar"): runs for e, runs in rows.pool(found).items()}
    (line,) = tables.side_by_side(pooled).splitlines()[2:]
    assert line[20:].startswith("| 0.200/0.100 (1) | not run | not run | 0.800/0.400 (2) | 0.4")


def test_a_panel_shows_the_first_samples_of_rare_pairs_of_the_lowest_seed(digits, monkeypatch):
    monkeypatch.setattr(plots, "STRIPS", Path("strips"))
    monkeypatch.setattr(metrics.Task, "dataset_of", lambda *args: digits)
    e = rows.experiment_of(row())
    for seed, samples in (2, digits.held_out), (1, digits.oracle_train), (3, digits.held_out):
        Path(run := f"run{seed}").mkdir()
        runs.save_results(Path(run, "results.json"), row(seed=seed))
        files.save_samples(Path(run, "samples.npz"), samples)
        plots.keep_strip(Path(run), e)
    assert [path.name for path in Path("strips").glob("*seed*")] == [
        "cmnist-gan-proregen-seed1.png"
    ]
    strip = pil_to_tensor(plots.Image.open(plots.strip_of(e))).chunk(10, dim=2)
    samples, columns = digits.oracle_train, Path("strips/cmnist-columns.txt").read_text().split()
    assert columns[0] == "0,blue"
    for cell, (digit, colour) in zip(strip, (name.split(",") for name in columns), strict=True):
        x1, x2 = int(digit), data.COLOURS.index(colour)
        assert x1 != x2 and cell.equal(samples.images[(samples.x1 == x1) & (samples.x2 == x2)][0])
    plots.draw_panel("cmnist", Path())
    assert Path("figure2b-small.png").exists()


def test_seeds_are_pooled_and_only_what_was_run_is_listed(page):
    text = page(row(0.8), row(0.9, seed=1), row(1.0, seed=2), row(0.3, corr=0.95, steps2=7))
    assert "| ProReGen-GAN | 0.99 | oracle | minority | 0.900 ± 0.100 (3) |" in text
    assert "| ProReGen-GAN, steps2=7 | 0.95 | oracle | minority | 0.300 |" in text
    assert "not run" not in text and "ccifar" not in text


def test_a_method_and_a_set_of_ones_own_need_only_their_results(page):
    own = {"script": "mine", "set": "shapes", "changes": []}
    found = [row(score, seed=i) | own for i, score in enumerate((0.5, 0.7))]
    for result in found:
        result["settings"] |= {"method": "=mine", "dataset": "shapes", "knob": 3, "corr": 0.99}
    assert "## shapes" in (text := page(*found)) and "| =mine GAN | 0.99 |" in text
    with open("report/results.csv", encoding="utf-8-sig") as file:
        lines = [line for line in csv.DictReader(file) if line["samples"] == "minority"]
    assert (lines[0]["method"], lines[0]["mean"], lines[0]["seeds"]) == ("'=mine", "0.6", "2")


def test_runs_of_different_code_are_never_averaged_and_the_newest_keeps_its_name():
    for i, code in enumerate(["old", "new", "new"]):
        (path := Path("runs", str(i), "results.json")).parent.mkdir(parents=True)
        path.write_text(json.dumps(row(seed=i) | {"code": code}))
        os.utime(path, (i, i))
    pooled = rows.pool(rows.read(Path("runs")))
    assert {e.changes[:5]: len(found) for e, found in pooled.items()} == {"code=": 1, "": 2}
