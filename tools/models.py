"""Any method's model, from its settings."""

from collections.abc import Callable
from typing import Any

import baselines
import metrics
from beyond import edit, variants
from data import Layout, Split

Training = Callable[[Split, metrics.Notebook], None]
SCRIPTS: dict[str, Any] = baselines.FAMILIES | {"edit": edit}


def settings_of(stored: dict[str, Any]) -> Any:
    return SCRIPTS[stored["model"]].Settings(**stored)


def build(layout: Layout, s: Any) -> tuple[Any, Training]:
    """A new model, and the script's own function that trains it on some images."""
    if s.method in baselines.METHODS:
        model = baselines.METHODS[s.method](layout, s)
        return model, model.fit
    make, train = (edit.ResidualEditor, edit.train) if s.model == "edit" else variants.recipe(s)
    model = make(layout, s)
    return model, lambda images, run: train(model, images, s, run)
