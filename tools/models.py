"""Any method's model, from its settings."""

from collections.abc import Callable
from typing import Any

import baselines
import metrics
from beyond import variants
from data import Layout, Split

Training = Callable[[Split, metrics.Notebook], None]


def settings_of(stored: dict[str, Any]) -> Any:
    return baselines.FAMILIES[stored["model"]].Settings(**stored)


def build(layout: Layout, s: Any) -> tuple[Any, Training]:
    """A new model, and the script's own function that trains it on some images."""
    if s.method in baselines.METHODS:
        model = baselines.METHODS[s.method](layout, s)
        return model, model.fit
    make, train = variants.recipe(s)
    model = make(layout, s)
    return model, lambda images, run: train(model, images, s, run)
