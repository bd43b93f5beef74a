"""The oracles in assets/oracles, which give everybody the same judge. tools.oracles makes them."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support import files

import torch
from torch import nn

FOLDER = Path(__file__).parent.parent / "assets" / "oracles"
TRIED = 1000  # held-out images, on which an oracle shows that it suits a set
SLACK = 0.05  # the accuracy that it may lose on them, as it does on a JPEG copy
WARM_UP, TIMED = 5, 20  # steps of training, of which the second lot says how long all will take


def purpose(dataset: Any, recipe: str) -> dict[str, Any]:
    """What an oracle was made for. The number of images tells the demo's digits from MNIST."""
    layout = dataset.layout
    values = dict(zip(layout.attributes, (layout.x1_names, layout.x2_names), strict=True))
    return {"recipe": recipe, "values": values, "shape": tuple(dataset.oracle_train.images.shape)}


@torch.no_grad()
def accuracy(oracle: nn.Module, dataset: Any) -> float:
    layout, held_out = dataset.layout, dataset.held_out
    x = held_out[layout.turn(held_out) < TRIED // (layout.n1 * layout.n2)]
    logits1, logits2 = oracle.eval()(x.images / 127.5 - 1)
    return float(((logits1.argmax(1) == x.x1) & (logits2.argmax(1) == x.x2)).double().mean())


def load_bundled(oracle: nn.Module, dataset: Any, recipe: str) -> bool:
    """Whether one suits this set. It is tried on it, since data.py may have been edited."""
    for path in sorted(FOLDER.glob("*.pt")):
        stored = files.load_tensors(path, "Copy it there from the project.")
        if stored["purpose"] != purpose(dataset, recipe):
            continue
        weights = stored["weights"]
        if stored["x1"] != dataset.layout.attributes[0]:  # --swap exchanges the two heads
            other = {"x1": "x2", "x2": "x1"}
            weights = {other.get(name[:2], name[:2]) + name[2:]: w for name, w in weights.items()}
        oracle.load_state_dict(weights)
        return accuracy(oracle, dataset) >= stored["accuracy"] - SLACK
    return False


def name_of(oracle: Any) -> str:
    """For a row, as in "bundled 1a2b3c4d". Rows of one name had the very same judge."""
    digest = files.digest_of(w.detach().cpu() for w in oracle.features.parameters())
    return f"{'bundled' if oracle.is_bundled else 'trained'} {digest[:8]}"


def announced(steps: int) -> Iterator[int]:
    """The steps of an oracle's training. Early on, a line says how long they will take."""
    print("Training the oracle, once for this dataset", flush=True)
    for i in range(1, steps + 1):
        yield i
        if i == WARM_UP:
            began = time.perf_counter()
        if i == WARM_UP + TIMED:
            left = (time.perf_counter() - began) / TIMED * (steps - i)
            wait = f"{left:.0f} s" if left < 90 else f"{left / 60:.0f} minutes"
            print(f"That will take about {wait}", flush=True)
        if i % 250 == 0 or i == steps:
            print(f"oracle {i}/{steps}", flush=True)
