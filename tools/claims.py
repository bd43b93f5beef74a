"""Which of the paper's claims hold, by one rule, in a folder of runs or a file of rows.

python -m tools.claims runs
"""

import argparse
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import metrics
from beyond.verdict import welch_margin
from support.errors import InputError
from tools import grid
from tools.rows import FAMILIES, Experiment, Pooled, by_seed, pool, read

ONE_SEED = 0.12  # how far a single seed has been from the others
CLOSE = 0.05  # a difference that "matches" or "costs little" allows
COPIES = 0.1
RULE = f"""Each claim compares two sides, as means over n seeds. The margin is Welch's 95%
interval of their difference, or {ONE_SEED} where a side has one seed. A claim is **reproduced** if
the whole interval agrees with it, **contradicted** if none of it does, and otherwise **within the
noise**. "Matches" and "costs little" allow a loss of {CLOSE}. A side that wins on the minority with
more than {COPIES:.0%} of near copies **rests on copies**, which is no win."""

Side = tuple[str, str]  # a method, and the settings that are not the preset's
IT, NAIVE, REWEIGHTED = (
    ("it", ""),
    ("naive", ""),
    ("reweight", ""),
)  # "it" is the method on trial
SOFTER, HVAE = ("reweight", "evenness=0.5"), ("chvae", "")


@dataclass(frozen=True)
class Claim:
    """The first side scores more than the second, less what is allowed."""

    text: str
    where: str  # the dataset, its strength and the family
    first: Side = IT
    second: Side | float = NAIVE  # or a figure that the paper gives
    score: str = "minority correctness"
    allowed: float = 0.0


VAE, GAN, DM = (f"cmnist 0.99 {model}" for model in FAMILIES)
TABLE_1, VARIETY, MAJORITY = "cmnist 0.95 gan", "minority coverage", "majority correctness"
CLAIMS = [
    Claim("Table 1: the GAN matches the paper's correctness", TABLE_1, IT, 0.9256, allowed=CLOSE),
    Claim("Figure 2: the VAE beats naive", VAE),
    Claim("Figure 2: the GAN beats naive", GAN),
    Claim("Figure 2: the DM beats naive", DM),
    Claim("Figure 2: re-weighting matches the VAE", VAE, REWEIGHTED, IT, allowed=CLOSE),
    Claim("Figure 2: re-weighting matches the GAN", GAN, REWEIGHTED, IT, allowed=CLOSE),
    Claim("Figure 2: re-weighting matches the DM", DM, REWEIGHTED, IT, allowed=CLOSE),
    Claim("Figure 2: re-weighting loses the GAN coverage", GAN, IT, REWEIGHTED, VARIETY),
    Claim("Figure 2: it loses the DM coverage", DM, IT, REWEIGHTED, VARIETY),
    Claim("Figure 2: it gains the VAE coverage", VAE, REWEIGHTED, IT, VARIETY),
    Claim("Figure 2: causal-cHVAE beats naive", VAE, HVAE),
    Claim("Figure 2: it loses on the majority", VAE, NAIVE, HVAE, MAJORITY),
    Claim("Section 5.1: its fine-tuning causes that", VAE, ("chvae", "steps2=0"), HVAE, MAJORITY),
    Claim("Figure 3: the VAE beats naive", "mnistcorr 0.99 vae"),
    Claim("Figure 3: the GAN beats naive", "mnistcorr 0.99 gan"),
    Claim(
        "Figure 3: naive matches CausalGAN",
        "mnistcorr 0.99 gan",
        NAIVE,
        ("causalgan", ""),
        allowed=CLOSE,
    ),
    Claim("Figure 4: the GAN beats naive", "ccifar 0.8 gan"),
    Claim("Figure 4: the DM beats naive", "ccifar 0.99 ddpm"),
    Claim("Figure 5: the DM beats naive", "celeba natural ddpm"),
    Claim("Figure 19: it does at 99% too", "celeba 0.99 ddpm"),
    Claim("Table 1: two stages beat one", TABLE_1, IT, ("it", "single_stage=True")),
    Claim("Table 12: errors in m cost little", TABLE_1, ("it", "m_error=0.5"), IT, allowed=CLOSE),
    Claim("Table 14: two blocks beat one", TABLE_1, IT, ("it", "head_blocks=1")),
    Claim("Appendix F: exchanging x1 and x2 is worse", TABLE_1, IT, ("it", "swap=True")),
]


@cache
def experiment(claim: Claim, side: Side, preset: str, it: str) -> Experiment:
    """One side of a claim, with the method `it` as the paper's."""
    (dataset, corr, model), (method, changes) = claim.where.split(), side
    method = it if method == "it" else method
    usual = grid.Job(grid.OURS, dataset, model, corr, preset, 0).experiment
    return usual._replace(method=method, changes=changes or usual.changes)


@cache
def experiments(preset: str) -> set[Experiment]:
    """Both sides of every claim, for the published stage II and for ours."""
    return {
        experiment(claim, side, preset, it)
        for claim, it in product(CLAIMS, ("published", "proregen"))
        for side in (claim.first, claim.second)
        if isinstance(side, tuple)
    }


def margin(first: list[float], second: list[float]) -> float:
    """An empty second side is a figure that is known exactly."""
    sides = [side for side in (first, second) if side]
    if min(map(len, sides)) < 2:
        return ONE_SEED
    return welch_margin([(statistics.variance(side) / len(side), len(side) - 1) for side in sides])


def best_of(
    sides: list[Side], pooled: Pooled, where: Experiment, group: str, score: str
) -> list[float]:
    """Each seed's score, on whichever side has the highest mean. Empty if none was run."""
    features = "inception" if where.preset == "paper" else "oracle"
    runs = (pooled.get(where._replace(method=m, changes=changes), []) for m, changes in sides)
    found = [values for rows in runs if (values := by_seed(rows, group, score, features))]
    return max(found, key=statistics.mean, default=[])


def judged(claim: Claim, pooled: Pooled, preset: str, it: str) -> tuple[str, str]:
    """The verdict, and what was found, with the method `it` as the paper's."""
    group, score = claim.score.split()

    def values(side: Side, score: str) -> list[float]:
        e = experiment(claim, side, preset, it)
        return best_of([(e.method, e.changes)], pooled, e, group, score)

    first = values(claim.first, score)
    second = values(claim.second, score) if isinstance(claim.second, tuple) else []
    if not first or (isinstance(claim.second, tuple) and not second):
        return "not run", ""
    a = statistics.mean(first)
    b = claim.second if isinstance(claim.second, float) else statistics.mean(second)
    lead, noise = a - b + claim.allowed, margin(first, second)
    verdict = (
        "reproduced" if lead > noise else "contradicted" if lead < -noise else "within the noise"
    )
    if verdict == "reproduced" and max(values(claim.first, "memorisation"), default=0) > COPIES:
        verdict = "rests on copies"
    seeds = ",".join(str(len(side)) for side in (first, second) if side)
    return verdict, f"{a:.3f}/{b:.3f} ±{noise:.3f} (n={seeds})"


def table(pooled: Pooled, preset: str) -> str:
    """Claims that neither stage II was run for are listed below it."""
    rows, not_run = (
        [["Claim", "As published", "ProReGen, where it differs"], ["---"] * 3],
        [],
    )
    for claim in CLAIMS:
        theirs, ours = (judged(claim, pooled, preset, it) for it in ("published", "proregen"))
        cells = [": ".join(filter(None, found)) for found in (theirs, ours)]
        if theirs[0] == ours[0] == "not run":
            not_run.append(claim.text)
        else:
            rows.append([claim.text, cells[0], "" if theirs[0] == ours[0] else cells[1]])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines += ["", f"Not run: {'; '.join(not_run)}."] * bool(not_run)
    return "\n".join([*lines, "", summary(pooled, preset)])


def summary(pooled: Pooled, preset: str) -> str:
    verdicts = Counter(judged(claim, pooled, preset, "published")[0] for claim in CLAIMS)
    counts = ", ".join(f"{kind} ({n})" for kind, n in sorted(verdicts.items()))
    return f"Of the paper's {len(CLAIMS)} claims, on its own stage II with `{preset}`: {counts}."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Say which of the paper's claims hold.")
    about = "folders of runs, or .jsonl files of rows (default: runs)"
    parser.add_argument("sources", nargs="*", default=[Path("runs")], type=Path, help=about)
    args = parser.parse_args(argv)
    if not (pooled := pool([row for source in args.sources for row in read(source)])):
        raise InputError(f"{args.sources[0]} holds no finished run. Train one first.")
    print(RULE)
    for preset in sorted({experiment.preset for experiment in pooled}):
        print(f"\n{table(pooled, preset)}")


if __name__ == "__main__":
    metrics.exit_on_error(main)
