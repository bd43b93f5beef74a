"""Whatever could tie images together keeps them on one side of the split."""

from support.errors import InputError
from support.own import holdout
from support.own.splits import Row

import pytest
import torch

N = 240
IMAGES = torch.randint(256, (N, 3, 12, 12), generator=torch.Generator().manual_seed(0)).byte()


def split(name, each=4, cells=lambda p, k: {}, named=None, held=None):
    """Image i is the k-th of patient p, who has a random x1. It gives each patient's sides."""
    patient, rng = torch.arange(N) // each, torch.Generator().manual_seed(1)
    x1 = torch.randperm(N // each, generator=rng)[patient] % 2
    pair = 2 * x1 + (x1 ^ (torch.rand(N, generator=rng) < 0.2))
    rows = [
        Row(
            "",
            name.format(p=i // each, k=i % each, i=i),
            ("a", "u"),
            cells(i // each, i % each),
            "",
        )
        for i in range(N)
    ]
    groups, _ = holdout.groups_of(rows, IMAGES, x1, pair, named, held)
    is_held = holdout.a_fifth(pair, groups) if held is None else held
    is_scored = is_held & ~torch.isin(groups, groups[~is_held])
    return set(patient[is_scored].tolist()), set(patient[~is_held].tolist()), groups


@pytest.mark.parametrize("each", [4, 6, 24])
@pytest.mark.parametrize(
    "name",
    [
        "p{p:03}_visit{k}_left.png",
        "{i:05}_patient{p:03}.png",
        "P{p}V{k}.jpg",
        "site1/sub-{p:02}/ses-{k}/scan.png",
        "a/u/{p} ({k}).jpg",
        "2026-01-05.{p}.{i}.png",
        "IMG_{i}_cow-{p}_barn.png",
    ],
)
def test_a_part_of_a_name_ties_a_patients_images(name, each):
    scored, trained, _ = split(name, each)
    assert not scored & trained and 0.1 <= len(scored) / (N // each) <= 0.3


def test_a_column_with_ten_animals_ties_them_whatever_other_columns_there_are():
    def cells(p, k):
        return {"light": str(k % 2), "width": str(max(24 * p + k, 30)), "beast": f"n{p}"}

    scored, trained, _ = split("{i}.png", 24, cells)
    assert len(scored) == 2 and not scored & trained


def test_where_two_ties_cross_and_the_lesser_gives_x1_away_the_user_chooses():
    def cells(p, k):
        return {"slice": str(k), "who": str(p)}

    with pytest.raises(InputError, match="--group who"):
        split("{i}.png", 24, cells)
    scored, trained, _ = split("{i}.png", 24, cells, named="who")
    assert scored and not scored & trained


def test_the_users_own_split_is_no_tie_and_its_patients_are():
    held = torch.arange(N) >= 190  # patient 47 is on both sides
    scored, _, groups = split(
        "p{p}_{k}.png", cells=lambda p, k: {"part": str(4 * p + k >= 190)}, held=held
    )
    assert scored == set(range(48, 60)) and len(groups.unique()) == 60
