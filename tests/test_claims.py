from tools import claims, rows

import pytest
from helpers import row
from scipy.stats import ttest_ind


def test_the_margin_is_welchs_interval():
    a, b = [0.9, 0.95, 0.97], [0.2, 0.4]
    low, high = ttest_ind(a, b, equal_var=False).confidence_interval()
    assert claims.margin(a, b) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(
    "ours, naive, verdict",
    [
        ([0.9], [0.2], "reproduced"),
        ([0.9], [0.8], "within the noise"),
        ([0.9, 0.91, 0.92], [0.8, 0.81, 0.82], "reproduced"),
        ([0.2], [0.9], "contradicted"),
        ([0.9], [], "not run"),
    ],
)
def test_a_verdict_follows_from_the_rows(ours, naive, verdict):
    found = [row(score, seed=i) for i, score in enumerate(ours)]
    found += [row(score, seed=i, method="naive") for i, score in enumerate(naive)]
    (claim,) = (c for c in claims.CLAIMS if c.text == "Figure 2: the GAN beats naive")
    assert claims.judged(claim, rows.pool(found), "small", "proregen")[0] == verdict
    assert claims.judged(claim, rows.pool(found), "small", "published")[0] == "not run"
    found[0]["minority"]["memorisation"] = 0.46
    with_copies = claims.judged(claim, rows.pool(found), "small", "proregen")[0]
    assert with_copies == verdict.replace("reproduced", "rests on copies")


def test_a_claim_on_faces_is_judged_at_the_size_that_the_preset_runs():
    faces = {"dataset": "celeba", "size": 32, "corr": 0.99}
    pooled = rows.pool([row(0.9, **faces), row(0.2, method="naive", **faces)])
    pooled = {e._replace(changes=""): found for e, found in pooled.items()}
    claim = claims.Claim("The GAN beats naive", "celeba 0.99 gan")
    assert claims.judged(claim, pooled, "small", "proregen")[0] == "reproduced"
