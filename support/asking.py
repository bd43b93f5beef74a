"""What a user asks a model for, as labels. `layout` is a data.Layout."""

from collections.abc import Iterator
from typing import Any

from support import flags
from support.errors import InputError
from support.settings import MAX_SAMPLES

import torch


def index_of(typed: object, layout: Any, attribute: int) -> int:
    """The value of x1 (0) or x2 (1) that a user means, by its name or its word."""
    names, words = (layout.x1_names, layout.x2_names)[attribute], layout.words(attribute)
    if (name := flags.tidy(str(getattr(typed, "tolist", lambda: typed)()))) in names:
        return names.index(name)
    for known in names, words:
        if (cores := list(map(flags.core, known))).count(flags.core(name)) == 1:
            return cores.index(flags.core(name))
    choices = (a if a == b else f"{a} or {b}" for a, b in zip(names, words, strict=True))
    raise InputError(f"--x{attribute + 1} {name} is out of range. Choose: {', '.join(choices)}.")


def request(layout: Any, x1: object, x2: object, n: int, only_rare: bool = False) -> Any:
    """n labels with the named values. An attribute that is None takes each value in turn."""
    if not 0 < n <= MAX_SAMPLES:
        raise InputError(f"ask for 1 to {MAX_SAMPLES:,} images, not {n}.")
    asked = layout.every_pair(1)
    if x1 is not None:
        asked = asked[asked.x1 == index_of(x1, layout, 0)]
    if x2 is not None:
        asked = asked[asked.x2 == index_of(x2, layout, 1)]
    pairs = layout.pair(asked[~layout.is_majority(asked)] if only_rare else asked)
    if len(pairs) == 0:
        raise InputError(f"--x2 {x2} is what {x1 or 'every x1'} usually has. Name another value.")
    return layout.asking_for(pairs[torch.arange(n) % len(pairs)])


def balance(layout: Any) -> Any:
    """What brings every pair up to the largest one."""
    missing = max(layout.have) - torch.tensor(layout.have)
    if not 0 < missing.sum() <= MAX_SAMPLES:
        raise InputError(
            f"evening the set out takes {int(missing.sum()):,} images, and one command draws 1 to "
            f"{MAX_SAMPLES:,}. Use --x1, --x2 and --samples instead of --balance."
        )
    return layout.asking_for(torch.repeat_interleave(missing))


def cells_of(labels: Any, layout: Any) -> Iterator[dict[str, str]]:
    """Each row's two values, under their attributes' names."""
    first, second = layout.attributes
    for x1, x2 in zip(labels.x1.tolist(), labels.x2.tolist(), strict=True):
        yield {first: layout.x1_names[x1], second: layout.x2_names[x2]}
