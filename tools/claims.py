"""Which of the paper's claims hold, by one rule, in a folder of runs or a file of rows.

python -m tools.claims runs
"""

import argparse
import math
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from scipy.stats import t as student

if not __package__:  # started as a file, so the clone is not on the path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import metrics
from data import InputError
from tools.rows import Experiment, Pooled, by_seed, pool, read

ONE_SEED = 0.12  # how far a single seed has been from the others
CLOSE = 0.05  # a difference that "matches" or "costs little" allows
RULE = f"""Each claim compares two sides, as means over their seeds. The margin is Welch's 95%
interval of their difference, or {ONE_SEED} where a side has one seed. A claim is **reproduced** if
the whole interval agrees with it, **contradicted** if none of it does, and otherwise **within the
noise**. "Matches" and "costs little" allow a loss of {CLOSE}."""

Side = tuple[str, str]  # a method, and the settings that are not the preset's
OURS, NAIVE, REWEIGHTED = ("proregen", ""), ("naive", ""), ("reweight", "")


@dataclass(frozen=True)
class Claim:
    """The first side scores more than the second, less what is allowed."""

    text: str
    where: str  # the dataset, its strength and the family
    first: Side
    second: Side | float  # or a figure that the paper gives
    score: str = "minority correctness"
    allowed: float = 0.0


FAMILIES = {"vae": "VAE", "gan": "GAN", "ddpm": "DM"}
TABLE_1 = "cmnist 0.95 gan"
CLAIMS = [
    Claim("Table 1: the GAN matches the paper's correctness", TABLE_1, OURS, 0.9256, allowed=CLOSE),
    *(
        Claim(f"Figure 2: the {name} beats naive", f"cmnist 0.99 {model}", OURS, NAIVE)
        for model, name in FAMILIES.items()
    ),
    *(
        Claim(
            f"Figure 2: re-weighting matches the {name}",
            f"cmnist 0.99 {model}",
            REWEIGHTED,
            OURS,
            allowed=CLOSE,
        )
        for model, name in FAMILIES.items()
    ),
    Claim(
        "Figure 2: re-weighting loses the GAN coverage",
        "cmnist 0.99 gan",
        OURS,
        REWEIGHTED,
        "minority coverage",
    ),
    Claim(
        "Figure 2: it loses the DM coverage",
        "cmnist 0.99 ddpm",
        OURS,
        REWEIGHTED,
        "minority coverage",
    ),
    Claim(
        "Figure 2: it gains the VAE coverage",
        "cmnist 0.99 vae",
        REWEIGHTED,
        OURS,
        "minority coverage",
    ),
    Claim("Figure 2: causal-cHVAE beats naive", "cmnist 0.99 vae", ("chvae", ""), NAIVE),
    Claim(
        "Figure 2: it loses on the majority",
        "cmnist 0.99 vae",
        NAIVE,
        ("chvae", ""),
        "majority correctness",
    ),
    Claim(
        "Section 5.1: its fine-tuning causes that",
        "cmnist 0.99 vae",
        ("chvae", "steps2=0"),
        ("chvae", ""),
        "majority correctness",
    ),
    Claim("Figure 3: the VAE beats naive", "mnistcorr 0.99 vae", OURS, NAIVE),
    Claim("Figure 3: the GAN beats naive", "mnistcorr 0.99 gan", OURS, NAIVE),
    Claim(
        "Figure 3: naive matches CausalGAN",
        "mnistcorr 0.99 gan",
        NAIVE,
        ("causalgan", ""),
        allowed=CLOSE,
    ),
    Claim("Figure 4: the GAN beats naive", "ccifar 0.8 gan", OURS, NAIVE),
    Claim("Figure 4: the DM beats naive", "ccifar 0.99 ddpm", OURS, NAIVE),
    Claim("Figure 5: the DM beats naive", "celeba 0.99 ddpm", OURS, NAIVE),
    Claim(
        "Table 1: two stages beat one, with one Adam",
        TABLE_1,
        OURS,
        ("proregen", "single_stage=True"),
    ),
    Claim(
        "Table 1: they do when the heads keep their own",
        TABLE_1,
        OURS,
        ("proregen", "single_stage=True, plain=True"),
    ),
    Claim(
        "Table 12: errors in m cost little",
        TABLE_1,
        ("proregen", "m_error=0.5"),
        OURS,
        allowed=CLOSE,
    ),
    Claim("Table 14: two blocks beat one", TABLE_1, OURS, ("proregen", "head_blocks=1")),
    Claim(
        "Appendix F: exchanging x1 and x2 is worse",
        TABLE_1,
        OURS,
        ("proregen", "swap=True, keep=0.0, tint=0.0"),  # keep would forbid the new digit
    ),
]


def margin(first: list[float], second: list[float]) -> float:
    """An empty second side is a figure that is known exactly."""
    sides = [side for side in (first, second) if side]
    if min(map(len, sides)) < 2:
        return ONE_SEED
    parts = [(statistics.variance(side) / len(side), len(side) - 1) for side in sides]
    if (variance := sum(part for part, _ in parts)) == 0:
        return 0.0
    freedom = variance**2 / sum(part**2 / n for part, n in parts)
    return student.ppf(0.975, freedom) * math.sqrt(variance)


def judged(claim: Claim, pooled: Pooled, preset: str) -> list[str]:
    """A row of the table: the claim, what was found, and the verdict."""

    def values(side: Side) -> list[float]:
        (dataset, corr, model), (group, score) = claim.where.split(), claim.score.split()
        rows = pooled.get(Experiment(preset, dataset, corr, model, *side), [])
        return by_seed(rows, group, score, "inception" if preset == "paper" else "oracle")

    first, second = (
        values(claim.first),
        values(claim.second) if isinstance(claim.second, tuple) else [],
    )
    if not first or (isinstance(claim.second, tuple) and not second):
        return [claim.text, "", "not run"]
    a, b = (
        statistics.mean(first),
        claim.second if isinstance(claim.second, float) else statistics.mean(second),
    )
    lead, noise = a - b + claim.allowed, margin(first, second)
    verdict = (
        "reproduced" if lead > noise else "contradicted" if lead < -noise else "within the noise"
    )
    seeds = " and ".join(str(len(side)) for side in (first, second) if side)
    return [claim.text, f"{a:.3f} against {b:.3f}, ± {noise:.3f} (seeds: {seeds})", verdict]


def table(pooled: Pooled, preset: str) -> str:
    rows = [judged(claim, pooled, preset) for claim in CLAIMS]
    lines = [
        f"| {' | '.join(row)} |" for row in (["Claim", "Found", "Verdict"], ["---"] * 3, *rows)
    ]
    return "\n".join([*lines, "", summary(pooled, preset)])


def summary(pooled: Pooled, preset: str) -> str:
    verdicts = [judged(claim, pooled, preset)[2] for claim in CLAIMS]
    kinds = ("reproduced", "contradicted", "within the noise", "not run")
    counts = ", ".join(f"{verdicts.count(kind)} {kind}" for kind in kinds)
    return f"Of {len(CLAIMS)} claims of the paper, with the `{preset}` preset: {counts}."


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
