"""Images in named rows and columns, large enough to see."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from data import Layout
from imagesets.saving import save_picture, to_picture

WIDTH, GAP, TEXT = 560, 4, 16  # in pixels: the least that the images fill, their gap, the letters
LONGEST = 24  # letters of a name


def labelled(cells: Tensor, rows: Sequence[str], columns: Sequence[str], title: str) -> Image.Image:
    """cells is (rows, columns, C, H, W). Each pixel becomes a square of pixels, unblurred."""
    font, size = ImageFont.load_default(TEXT), cells.shape[-1]
    rows, columns = ([name[:LONGEST] for name in names] for names in (rows, columns))
    side = size * -(-WIDTH // (size * max(cells.shape[:2])))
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


def save_grid(path: Path, cells: Tensor, layout: Layout) -> None:
    title = "Rows: {}. Columns: {}.".format(*layout.attributes)
    save_picture(path, labelled(cells, layout.x1_names, layout.x2_names, title))
