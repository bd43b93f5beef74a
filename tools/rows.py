"""Result rows as a report needs them: read, named, and pooled over seeds."""

import json
import statistics
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from beyond import old_runs
from support import runs, show
from support.errors import InputError
from support.settings import choice_of, short_name
from support.show import Scores
from tools import scripts

ROWS = Path(__file__).resolve().parent.parent / "docs/results.jsonl"  # those that the docs quote
NAMES = {
    "proregen": "ProReGen-{}",
    "plus": "ProReGen+ {}",
    "published": "Published {}",
    "edit": "Our editor",
    "naive": "Naive {}",
    "reweight": "Re-weighted {}",
    "chvae": "Causal-cHVAE",
    "causalgan": "CausalGAN",
}
FAMILY_NAMES = {"ddpm": "DM", "continuous": "VAE"}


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
        name = NAMES[self.method].format(FAMILY_NAMES.get(self.model, self.model.upper()))
        return f"{name}, {self.changes}" if self.changes else name


Pooled = dict[Experiment, list[Scores]]


def in_the_grid(e: Experiment) -> Experiment:
    """As run_all.sh runs it: faces have no guidance, and 64 pixels only in the `paper` preset."""
    if e.dataset != "celeba":
        return e
    e = e._replace(changes="guidance=1.0") if e.model == "ddpm" else e
    return e if e.preset == "paper" else e._replace(dataset="celeba_32")


def experiment_of(row: Scores) -> Experiment:
    is_old = row["format"] < runs.FORMAT
    stored = old_runs.in_todays_terms(row) if is_old else row["settings"]
    choice, script = choice_of(stored), scripts.of_run(stored)
    usual = script.preset(choice.preset, choice.dataset)
    s = runs.settings_from(usual, stored)
    same = {"features", "save_every", "reader", *script.unused}  # which change no weight or sample
    changes = runs.changes(replace(s, **{key: getattr(usual, key) for key in same}), usual)
    if is_old and old_runs.is_outdated(row):
        changes = [f"format {row['format']}", *old_runs.variant_of(row["settings"]), *changes]
    changes += [runs.code_label(row)] if row.get("is_of_other_code") else []
    method = "edit" if s.model == "edit" else s.method
    return Experiment(
        s.preset, short_name(choice), str(choice.corr), s.model, method, ", ".join(changes)
    )


@cache
def code_of(method: str, model: str) -> str:
    return scripts.of_run({"method": method, "model": model}).code()


def is_of_other_code(row: Scores) -> bool:
    """In either stage. Ours and the published method may lend each other a stage I."""
    method, model = row["settings"]["method"], row["settings"]["model"]
    is_shared = method in runs.TWO_STAGES and model not in ("edit", "continuous")
    lenders = {code_of(m, model) for m in (runs.TWO_STAGES if is_shared else [method])}
    is_same = row.get("code") in (None, code_of(method, model))
    return not is_same or row.get("stage1_code") not in (None, *lenders)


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
            row = runs.require_known_format(json.loads(text), where)
            experiment_of(row), row["settings"]["seed"], show.table(row)  # all that is used
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{where} is not a run's result. Restore or remove it.") from error
        if source.is_dir() and is_of_other_code(row):
            row["is_of_other_code"] = True  # so it is never pooled with the present code's
        rows.append(row)
    return rows


def pool(rows: list[Scores]) -> Pooled:
    """Where a set was read from different files, all but the first kind stand apart."""
    pooled: Pooled = defaultdict(list)
    first: dict[str, str] = {}
    for row in rows:
        e, source = experiment_of(row), row.get("source")
        if source and first.setdefault(e.dataset, source) != source:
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
