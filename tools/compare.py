"""Put finished runs side by side: their scores in a table, and their grids in one picture.

python -m tools.compare RUN [RUN ...] --out compare.png
"""

import argparse
from pathlib import Path

import metrics
from support import files
from support.errors import InputError
from support.runs import Record, load_results
from tools.rows import experiment_of

from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

WIDTH, MARGIN, CAPTION = 604, 16, 44  # in pixels; a small grid is enlarged to the first
SIGNATURE = "ProReGen's compare"  # in its pictures, which alone it may replace


def title(results: Record) -> str:
    return experiment_of(results)._replace(changes="").title


def caption(results: Record) -> str:
    """A grid shows the pairs with no training image too, and the minority's score omits them."""
    text, minority, unseen = title(results), results["minority"], results.get("unseen")
    if minority and unseen:
        return f"{text}: {minority['correctness']:.0%} right, {unseen['correctness']:.0%} if unseen"
    if rare := minority or unseen:
        return f"{text}: {rare['correctness']:.0%} of rare pairs right"
    return text


def table(runs: list[Record]) -> str:
    columns = [
        (group, key) for key in ("correctness", "coverage") for group in ("majority", "minority")
    ]
    lines = [
        f"{'':26}" + "".join(f"{word:>13}" for word in words)
        for words in zip(*columns, strict=True)
    ]
    for results in runs:
        scores = ((results[group] or {}).get(key) for group, key in columns)
        cells = "".join(f"{'-':>13}" if score is None else f"{score:13.3f}" for score in scores)
        lines.append(f"{title(results):26}{cells}   {results['features']} features")
    return "\n".join(lines)


def picture(runs: list[Record], grids: list[Image.Image]) -> Image.Image:
    grids = [ImageOps.scale(g, max(1, WIDTH // g.width), Image.Resampling.NEAREST) for g in grids]
    width, height = max(g.width for g in grids), max(g.height for g in grids)
    size = (MARGIN + len(grids) * (width + MARGIN), CAPTION + height + MARGIN)
    canvas = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(22)
    for i, (results, grid) in enumerate(zip(runs, grids, strict=True)):
        left = MARGIN + i * (width + MARGIN)
        pen.text((left, CAPTION / 2), caption(results), fill="black", font=font, anchor="lm")
        canvas.paste(grid, (left, CAPTION))
    return canvas


def require_free(out: Path) -> None:
    if out.suffix.lower() != ".png":
        raise InputError(f"--out {out} is not a picture's name. End it in .png.")
    if out.exists() and not files.is_ours(out, SIGNATURE):
        raise InputError(f"{out} exists, and is no earlier comparison. Give another --out.")


def save(image: Image.Image, out: Path) -> None:
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", SIGNATURE)
    files.save_picture(out, image, pnginfo=info)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Put finished runs side by side.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", default="compare.png", type=Path, help="default: compare.png")
    args = parser.parse_args(argv)
    require_free(args.out)
    runs = [load_results(run) for run in args.runs]
    save(picture(runs, [Image.open(run / "grid.png") for run in args.runs]), args.out)
    print(f"\n{table(runs)}\n\nOpen {args.out} to see them side by side.")


if __name__ == "__main__":
    metrics.exit_on_error(main)
