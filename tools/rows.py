"""Result rows as a report needs them: read, named, and pooled over seeds."""

import hashlib
import json
import statistics
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import baselines
import data
import metrics
from beyond import edit, plus
from data import InputError
from metrics import Scores
from records.formats import migrated

NAMES = {
    "proregen": "ProReGen-{}",
    "plus": "Our plus {}",
    "edit": "Our editor",
    "naive": "Naive {}",
    "reweight": "Re-weighted {}",
    "chvae": "Causal-cHVAE",
    "causalgan": "CausalGAN",
}
NOT_A_CHANGE = (
    "dataset",
    "corr",
    "attributes",
    "size",
    "seed",
    "features",
    "reader",
    *data.READ_WITH,
)


class Experiment(NamedTuple):
    """What runs have in common when they differ in seed alone."""

    preset: str
    dataset: str
    corr: str
    model: str
    method: str  # "plus" counts as one
    changes: str = ""  # the settings that are not the preset's

    @property
    def title(self) -> str:
        name = NAMES[self.method].format("DM" if self.model == "ddpm" else self.model.upper())
        return f"{name}, {self.changes}" if self.changes else name


Pooled = dict[Experiment, list[Scores]]


def experiment_of(row: Scores) -> Experiment:
    s = row["settings"]
    method = s["method"]
    if s["model"] == "edit":
        usual, method = edit.preset(s["preset"], s["dataset"]), "edit"
    else:
        usual = baselines.usual_settings(method, s["model"], s["preset"], s["dataset"])
    if s.get("variant") == "plus":
        usual, method = plus.adapted(usual), "plus"
    s = asdict(type(usual)()) | s | row.get("summed_from", {})  # an older row lacks newer settings
    if "summed_from" in row:
        s["steps1"] = row["settings"]["steps1"] - s["steps2"]
    unused = baselines.unused_settings(method, s["model"]) if method in baselines.METHODS else ()
    changed = (
        k for k, v in asdict(usual).items() if s[k] != v and k not in (*NOT_A_CHANGE, *unused)
    )
    changes = ", ".join(f"{k}={s[k]}" for k in changed)
    # A folder's name is the user's text, and short_name keeps only its letters and digits.
    dataset = data.short_name(s["dataset"], s.get("attributes"), s.get("size"))
    if reading := [s[key] for key in data.READ_WITH if s[key]]:  # so are these, which a hash hides
        dataset += "_" + hashlib.sha256(json.dumps(reading).encode()).hexdigest()[:6]
    return Experiment(s["preset"], dataset, str(s["corr"]), s["model"], method, changes)


def run_folders(source: Path) -> list[Path]:
    """The finished runs in a folder, or the folder itself if it is one."""
    return [run for run in (source, *sorted(source.glob("*"))) if (run / "results.json").is_file()]


def read(source: Path) -> list[Scores]:
    """The rows of a .jsonl file, or of every run in a folder, with their second scorings."""
    if source.is_dir():
        files = (file for run in run_folders(source) for file in sorted(run.glob("results*.json")))
        texts = {str(file): file.read_bytes() for file in files}
    elif source.is_file():
        lines = enumerate(source.read_bytes().splitlines(), 1)
        texts = {f"{source}, line {n}": line for n, line in lines if line.strip()}
    else:
        raise InputError(f"{source} does not exist. Give a folder of runs, or a .jsonl file.")
    rows = []
    for where, text in texts.items():
        try:
            row = migrated(json.loads(text), where)
            experiment_of(row), row["settings"]["seed"], metrics.table(row)  # all that is used
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{where} is not a run's result. Restore or remove it.") from error
        rows.append(row)
    return rows


def pool(rows: list[Scores]) -> Pooled:
    pooled: Pooled = defaultdict(list)
    for row in rows:
        pooled[experiment_of(row)].append(row)
    return dict(pooled)


def by_seed(rows: list[Scores], group: str, score: str, features: str) -> list[float]:
    """One value for each seed. Distances in other features are left out: they do not mix."""
    fitting = (r for r in rows if score in metrics.CORRECTNESS or r["features"] == features)
    values = {r["settings"]["seed"]: (r.get(group) or {}).get(score) for r in fitting}
    return [value for value in values.values() if value is not None]


def mean_and_spread(values: list[float]) -> tuple[float, float]:
    """The spread is the sample standard deviation, and 0 for a single seed."""
    return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else 0.0
