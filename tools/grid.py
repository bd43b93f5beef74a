"""Every experiment, as one table. The runner, the check and the docs' figures all read it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import metrics
from support import commands, flags, runs
from support.errors import as_typed
from support.settings import settled
from tools import scripts
from tools.rows import Experiment, experiment_of


class Kind(NamedTuple):
    """A kind of run, whatever its set, its strength and its seed."""

    script: str  # a name in tools.scripts, or "family" for vae.py, gan.py or ddpm.py
    flags: tuple[tuple[str, Any], ...] = ()
    on: "Kind | None" = None  # the run whose stage I it takes, or which it scores


def kind(script: str, on: Kind | None = None, **flags: Any) -> Kind:
    return Kind(script, tuple(flags.items()), on)


def with_fid(run: Kind) -> list[Kind]:
    """Tables 1, 12 and 14 are on Inception's features."""
    return [run, kind("metrics", run, features="inception")]


def plus(**flags: Any) -> Kind:
    return kind("plus", OURS, **flags)


def rival(method: str, **flags: Any) -> Kind:
    return kind("baselines", method=method, **flags)


OURS, SWAPPED, SHORTER = kind("family"), kind("family", swap=True), kind("family", steps1=4000)
PUBLISHED, SOFTER = kind("published", OURS), rival("reweight", evenness=0.5)
USUAL = [OURS, plus(), PUBLISHED, rival("naive"), rival("reweight")]
HVAE = [BEFORE_TUNING := rival("chvae", steps2=0), rival("chvae", on=BEFORE_TUNING)]
HEADS: list[dict] = [{"m_error": 0.5}, {"m_error": 0.8}, {"head_blocks": 1}, {"additive": False}]
ABLATIONS = [
    *(part for run in (OURS, plus(), PUBLISHED) for part in with_fid(run)),
    *with_fid(kind("published", single_stage=True)),
    *(part for flag in HEADS for part in with_fid(kind("published", OURS, **flag))),
    SWAPPED,
    kind("published", SWAPPED, swap=True),
]
SAMPLING: list[dict] = [{"inject": False}, {"extrapolate": False}, {"guidance": 1}]
LOSSES: list[dict] = [{"predict": "epsilon"}, {"favour_middle": False}]
SOONER = [SHORTER, *(kind("plus", SHORTER, steps1=4000, **flag) for flag in [{}, *SAMPLING])]
SOONER += [kind("plus", steps1=4000, **flag) for flag in LOSSES]  # in a sixth of stage I's time
LATENT = [kind("latent", OURS), SWAPPED, kind("latent", SWAPPED, swap=True)]
SLANTED: list[dict] = [{}, {"method": "naive"}, {"method": "reweight"}]
SLANTED += [{"method": "reweight", "evenness": 1}]
SLANTED += [flag | {"strays": 30} for flag in SLANTED]
CONTINUOUS = [kind("continuous", **flag) for flag in SLANTED]
CONTINUOUS += [kind("continuous", degree=1)]

FIVE, ALL = "balanced 0.95 0.98 0.99 0.995", "vae gan ddpm"
# fmt: off
THE_PAPERS = [
    # The set     Families   Strengths                What runs at each
    ("cmnist",    "vae",     FIVE,                    [*USUAL, *HVAE]),              # Figure 2
    ("cmnist",    "gan ddpm", FIVE,                   USUAL),
    ("cmnist",    "gan",     "0.95",                  ABLATIONS),  # Tables 1, 12 and 14
    ("mnistcorr", "vae",     FIVE,                    [*USUAL, *HVAE]),              # Figure 3
    ("mnistcorr", "gan",     FIVE,                    [*USUAL, rival("causalgan")]),
    ("ccifar",    "gan",     "balanced 0.7 0.8 0.99", USUAL),                        # Figure 4
    ("ccifar",    "ddpm",    "balanced 0.9 0.99",     USUAL),
    ("celeba",    "gan ddpm", "natural 0.99",         USUAL),                        # Figures 5, 19
]
OUR_OWN = [
    # Against the number of minority images
    ("cmnist",    ALL,       "0.999 0.9996",          USUAL),
    ("cmnist",    ALL,       "0.95 0.99 0.995 0.999 0.9996", [SOFTER, kind("rejudge", plus())]),
    # Changing a shape
    ("cmnist",    "vae",     "0.99",                  [*LATENT, rival("reweight", swap=True)]),
    ("cmnist",    "gan ddpm", "0.95",                 [SWAPPED, kind("plus", SWAPPED, swap=True)]),
    # What each departure of ProReGen+ buys
    ("cmnist",    "gan",     "0.95",                  [plus(**flag) for flag in HEADS]),
    ("cmnist",    "vae gan", "0.99 0.999",            [plus(spread=1)]),
    ("cmnist",    "gan",     "0.99 0.999",            [plus(r1=0), plus(relativistic=False)]),
    ("cmnist",    "ddpm",    "0.99 0.999",            [plus(**flag) for flag in SAMPLING]),
    ("cmnist",    "ddpm",    "0.99 0.999",            [kind("plus", **flag) for flag in LOSSES]),
    ("cmnist",    "gan",     "0.99",                  [plus(frozen_discriminator=False)]),
    ("celeba",    "gan",     "0.99",                  [plus(frozen_discriminator=False)]),
    ("celeba",    "gan ddpm", "natural",              [plus(per_pair=0)]),
    ("ccifar",    "ddpm",    "0.99",                  SOONER),
    # Beyond generators
    ("cmnist",    "gan",     "0.995",                 [kind("downstream", plus())]),
    ("cmnist",    "edit",    "0.995",                 [OURS]),
    ("mnistcorr", "edit",    "0.99",                  [OURS]),
    ("ccifar",    "edit",    "0.8 0.99",              [OURS]),
    ("cmnist",    "vae",     "none",                  CONTINUOUS),
]
# fmt: on
DATASETS, FAMILIES = ("cmnist", "mnistcorr", "ccifar", "celeba"), ("vae", "gan", "ddpm", "edit")
SCORINGS = {  # the tools that score a finished run, with the file that each leaves in it
    "metrics": "results-inception.json",
    "rejudge": "second-oracle.json",
    "downstream": "downstream.json",
}


@cache
def script_and_code(name: str, method: str | None, model: str | None) -> tuple[metrics.Script, str]:
    script = scripts.named(name, {"method": method, "model": model})
    return script, script.code()


@dataclass(frozen=True)
class Job:
    """A kind of run at one point of the table."""

    kind: Kind
    dataset: str
    family: str
    corr: str
    preset: str
    seed: int

    @cached_property
    def needs(self) -> "Job | None":
        return replace(self, kind=self.kind.on) if self.kind.on else None

    @property
    def name(self) -> str:
        return self.family if self.kind.script == "family" else self.kind.script

    @property
    def scores_only(self) -> bool:
        return self.name in SCORINGS

    @cached_property
    def flags(self) -> flags.Values:
        own, values = dict(self.kind.flags), {"preset": self.preset, "seed": self.seed}
        if self.name == "continuous":  # it has a set of its own, which is made from the digits
            return values | own
        values = {"dataset": self.dataset, "corr": self.corr} | values
        if self.name in ("plus", "published", "baselines"):
            values = {"model": self.family} | values
        if self.dataset == "celeba" and self.preset != "paper":
            values["size"] = 32  # all that a CPU has time for
        if (self.dataset, self.family) == ("celeba", "ddpm"):
            values["guidance"] = 1  # with more, naive faces are more correct than real ones
        return values | own

    @property
    def script_and_code(self) -> tuple[metrics.Script, str]:
        return script_and_code(self.name, self.flags.get("method"), self.flags.get("model"))

    @cached_property
    def settings(self) -> Any:
        """Those of the run that it trains or scores."""
        if self.scores_only and self.needs:
            return self.needs.settings
        usual = self.script_and_code[0].preset(self.preset, self.dataset)
        (given,) = flags.checked(self.flags, type(usual))
        return settled(commands.settings_from(usual, given))

    @cached_property
    def experiment(self) -> Experiment:
        return experiment_of({"format": runs.FORMAT, "settings": asdict(self.settings)})

    @cached_property
    def folder(self) -> Path:
        if self.scores_only and self.needs:
            return self.needs.folder
        script, code = self.script_and_code
        made_of = {"code": code, "stage1_code": (self.needs or self).script_and_code[1]}
        usual = script.preset(self.preset, self.dataset)
        return commands.default_folder(self.settings, usual, made_of)

    def is_finished(self) -> bool:
        if self.scores_only:
            return (self.folder / SCORINGS[self.name]).exists()
        return runs.is_scored(self.folder, scoring_code(self.script_and_code[0].task))

    def command(self, more: tuple[str, ...] = ()) -> str:
        """As a person would type it. `more` are further flags for a job that trains."""
        module = scripts.COMMANDS[self.name]
        if self.scores_only:
            return as_typed(module, self.folder, *flags.as_words(dict(self.kind.flags)))
        lent = {"stage1": self.needs.folder} if self.needs else {}
        return as_typed(module, *flags.as_words(self.flags | lent), *more)


@cache
def scoring_code(task: Any) -> str:
    return task.code()


def jobs_of(table: list, preset: str, seeds: list[int]) -> Iterator[Job]:
    for seed, (dataset, families, strengths, kinds) in product(seeds, table):
        for family, corr, own in product(families.split(), strengths.split(), kinds):
            if own.script != "metrics" or preset != "paper":  # that is on Inception already
                yield Job(own, dataset, family, corr, preset, seed)


def jobs(
    preset: str, seeds: list[int], datasets: Any = DATASETS, families: Any = FAMILIES
) -> list[Job]:
    """The paper's first, seed by seed, so that whoever stops early has whole figures."""
    found = (job for table in (THE_PAPERS, OUR_OWN) for job in jobs_of(table, preset, seeds))
    return [
        job for job in dict.fromkeys(found) if job.dataset in datasets and job.family in families
    ]


def lines_of(preset: str, dataset: str) -> list[list[Experiment]]:
    """For each method in a set's figure, its experiment at each strength."""
    return [
        [Job(own, name, family, corr, preset, 0).experiment for corr in strengths.split()]
        for name, families, strengths, kinds in THE_PAPERS
        for family, own in product(families.split(), kinds)
        if name == dataset and kinds is not ABLATIONS and own != BEFORE_TUNING
    ]
