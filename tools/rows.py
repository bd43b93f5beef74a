"""Result rows as a report needs them: read, named, and pooled over seeds."""

import json
import os
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from support import commands, runs, show
from support.errors import InputError
from support.settings import choice_of, short_name
from support.show import Scores
from tools import scripts

ROWS = Path(__file__).resolve().parent.parent / "docs/results.jsonl"  # those that the docs quote
NAMES = {
    "proregen": "ProReGen-{}",
    "plus": "ProReGen+ {}",
    "latent": "Latent {}",
    "published": "Published {}",
    "edit": "Our editor",
    "naive": "Naive {}",
    "reweight": "Re-weighted {}",
    "chvae": "Causal-cHVAE",
    "causalgan": "CausalGAN",
}
FAMILIES = {"vae": "VAE", "gan": "GAN", "ddpm": "DM"}
TWO_STAGES = "published", "proregen", "plus"  # the methods that share a backbone
NO_EFFECT = "features=", "save_every=", "reader="  # on any weight or sample
SCORES = "correctness", "frechet", "coverage", "density"
STRENGTHS = {"0.9996": 20, "0.999": 50, "0.995": 248, "0.99": 495, "0.95": 2475}  # minority images


class Experiment(NamedTuple):
    """What runs have in common when they differ in seed alone."""

    preset: str
    dataset: str
    corr: str
    model: str
    method: str  # the editor counts as one
    changes: str = ""  # the settings that are not the preset's

    @property
    def title(self) -> str:
        family = FAMILIES.get(self.model, "VAE" if self.model == "continuous" else self.model)
        name = (
            NAMES[self.method].format(family) if self.method in NAMES else f"{self.method} {family}"
        )
        return f"{name}, {self.changes}" if self.changes else name


Pooled = dict[Experiment, list[Scores]]


def experiment_of(row: Scores) -> Experiment:
    """It goes by the row's settings, and never by the code that is here today."""
    is_old = row["format"] < runs.FORMAT
    stored = runs.older().in_todays_terms(row) if is_old else row["settings"]
    method = "edit" if stored["model"] == "edit" else stored["method"]
    name, changes = row.get("set") or short_name(choice_of(stored)), row.get("changes", [])
    if scripts.is_ours(row | {"settings": stored}):
        script = scripts.of_settings(stored)
        usual = script.preset(stored["preset"], stored["dataset"])
        s = commands.settings_from(usual, stored)
        changes = commands.changes(
            replace(s, **{k: getattr(usual, k) for k in script.unused}), usual
        )
    elif method in NAMES:  # a copy of one of our scripts, with no method of its own
        method = row["script"]
    changes = [change for change in changes if not change.startswith(NO_EFFECT)]
    if is_old and runs.older().is_outdated(row):
        changes = [f"format {row['format']}", *runs.older().variant_of(row["settings"]), *changes]
    changes += [commands.code_label(row)] if row.get("is_of_other_code") else []
    where = stored["preset"], name, str(stored["corr"] or choice_of(stored).corr)
    return Experiment(*where, stored["model"], method, ", ".join(changes))


def score_name(score: str, features: str) -> str:
    distance = "FID" if features == "inception" else "Fréchet distance"
    return distance if score == "frechet" else score.capitalize()


def run_folders(source: Path) -> list[Path]:
    """The finished runs in a folder, or the folder itself if it is one."""
    return [run for run in (source, *sorted(source.glob("*"))) if (run / "results.json").is_file()]


def read(source: Path) -> list[Scores]:
    """The rows of a .jsonl file, or of every run in a folder, with their second scorings."""
    if source.is_dir():
        files = (file for run in run_folders(source) for file in sorted(run.glob("results*.json")))
        texts = {str(file): file.read_bytes() for file in sorted(files, key=os.path.getmtime)}
    elif source.is_file():
        lines = enumerate(source.read_bytes().splitlines(), 1)
        texts = {f"{source}, line {n}": line for n, line in lines if line.strip()}
    else:
        raise InputError(f"{source} does not exist. Give a folder of runs, or a .jsonl file.")
    rows = []
    for where, text in texts.items():
        try:
            row = runs.require_known_format(json.loads(text), where)
            experiment_of(row), row["settings"]["seed"], show.table(row)  # all that is used
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{where} is not a run's result. Restore or remove it.") from error
        rows.append(row)
    if source.is_dir():  # where code differs, all but an experiment's newest stands apart
        newest = {experiment_of(row): commands.code_label(row) for row in rows}
        for row in rows:
            if commands.code_label(row) != newest[experiment_of(row)]:
                row["is_of_other_code"] = True
    return rows


def pool(rows: list[Scores]) -> Pooled:
    """Where one preset's rows read a set from different files, all but the first stand apart."""
    pooled: Pooled = defaultdict(list)
    first: dict[tuple[str, str], str] = {}
    for row in rows:
        e, source = experiment_of(row), row.get("source")
        if source and first.setdefault((e.preset, e.dataset), source) != source:
            e = e._replace(changes=", ".join(filter(None, [e.changes, source])))
        pooled[e].append(row)
    return dict(pooled)


def by_seed(rows: list[Scores], group: str, score: str, features: str) -> list[float]:
    """One value for each seed. Distances in other features are left out: they do not mix.

    Correctness needs no features, so another row gives it where a seed has none in these.
    """
    own = [r for r in rows if r["features"] == features]
    fitting = rows + own if score in show.CORRECTNESS else own  # a seed's last row wins
    values = {r["settings"]["seed"]: (r.get(group) or {}).get(score) for r in fitting}
    return [value for value in values.values() if value is not None]


def mean_and_spread(values: list[float]) -> tuple[float, float]:
    """The spread is the sample standard deviation, and 0 for a single seed."""
    return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else 0.0
