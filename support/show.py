"""What a user is shown: scores as text, and images in named rows and columns."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Scores = dict[str, Any]

CORRECTNESS = ("correctness", "x1_correctness", "x2_correctness")
MIN_JUDGED = 5  # held-out images, below which the oracle's accuracy is not measured
TRUSTED = 0.8  # of a group's real images, which it must name for that group's scores to count
WEAK = 0.7  # an oracle that names less of some pair's real images is too weak to judge
WIDTH, GAP, TEXT = 560, 4, 16  # in pixels: the least that the images fill, their gap, the letters
LONGEST = 24  # letters of a name


def describe_oracle(worst: Scores) -> str:
    if worst["correctness"] is None:
        return (
            f"warning: the oracle's accuracy is not measured, since no pair has {MIN_JUDGED} "
            "held-out images. Trust grid.png over the scores."
        )
    text = "The oracle's worst pair is {pair}: {correctness:.3f} of {n_judged} held-out images."
    if worst["pairs_not_measured"]:
        text += " Pairs with too few of them are not measured: {pairs_not_measured}."
    if worst["correctness"] < WEAK:
        text += "\nwarning: that is too weak to judge. Trust grid.png over the scores."
    return text.format(**worst)


def table(results: Scores) -> str:
    distance = "FID" if results["features"] == "inception" else "Fréchet"
    keys = (*CORRECTNESS, "frechet", "coverage", "density")
    titles = ("correct", "x1", "x2", distance, "coverage", "density", "judged", "compared")
    lines = [f"{results['features'] + ' features':18}" + "".join(f"{t:>10}" for t in titles)]
    groups = [group for group in ("majority", "minority", "unseen") if group in results]
    for group in groups:
        if results[group] is None:
            lines.append(f"{group:18}not measured: no samples")
            continue
        for name, row in (group, results[group]), ("  real images", results[group]["real"]):
            cells = ["-" if row[key] is None else f"{row[key]:.3f}" for key in keys]
            cells += [str(row["n_judged"]), f"{row['n_generated']}:{row['n_real']}"]
            note = "  (- is not measured: too few images)" if row["frechet"] is None else ""
            if row.get("oracle_too_weak"):
                note += "  (unreliable: the oracle is too weak on real images)"
            lines.append(f"{name:18}" + "".join(f" {cell:>9}" for cell in cells) + note)
    for group in groups[1:]:
        if (row := results[group]) and "interval" in row:  # older results have neither figure
            low, high = row["interval"]
            rates = row["memorisation"], row["real"]["memorisation"]
            ours, real = ("not measured" if rate is None else f"{rate:.3f}" for rate in rates)
            lines.append(f"The 95% interval of {group} correctness is {low:.3f} to {high:.3f}")
            lines.append(f"Near copies of a training image: {ours} (held-out real images: {real})")
    for group, row in results.get("classifiers", {}).items():
        x1, x2 = ("-" if row[key] is None else f"{row[key]:.3f}" for key in ("x1", "x2"))
        lines.append(f"The method's own classifiers on real {group} images: x1 {x1}, x2 {x2}")
    return "\n".join(lines)


def to_uint8(y: Tensor) -> Tensor:
    return ((y + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def to_picture(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


def legible(names: Sequence[str]) -> tuple[str, ...]:
    """Pillow's font has ASCII alone. So accents go, and a name in another script is numbered."""
    letters = (unicodedata.normalize("NFKD", name) for name in names)
    plain = ("".join(c for c in name if not unicodedata.combining(c)) for name in letters)
    return tuple(name if name.isascii() else f"#{i + 1}" for i, name in enumerate(plain))


def labelled(
    cells: Tensor, rows: Sequence[str], columns: Sequence[str], title: str, least: int = WIDTH
) -> Image.Image:
    """cells is (rows, columns, C, H, W). Each pixel becomes a square of pixels, unblurred."""
    font, size = ImageFont.load_default(TEXT), cells.shape[-1]
    rows, columns = ([name[:LONGEST] for name in names] for names in (rows, columns))
    side = size * -(-least // (size * max(cells.shape[:2])))
    across = max(side, *(int(font.getlength(name)) + GAP for name in columns)) + GAP
    left, top = int(max(map(font.getlength, rows))) + 4 * GAP, 3 * TEXT + 2 * GAP
    width = max(left + across * len(columns), int(font.getlength(title)) + 2 * GAP)
    picture = Image.new("RGB", (width + GAP, top + (side + GAP) * len(rows) + GAP), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((2 * GAP, GAP), title, "black", font)
    for j, name in enumerate(columns):
        pen.text((left + j * across + side / 2, top - GAP), name, "black", font, "md")
    for i, name in enumerate(rows):
        y = top + i * (side + GAP)
        pen.text((left - 2 * GAP, y + side / 2), name, "black", font, "rm")
        for j, cell in enumerate(cells[i]):
            enlarged = to_picture(cell).resize((side, side), Image.Resampling.NEAREST)
            picture.paste(enlarged, (left + j * across, y))
    return picture
