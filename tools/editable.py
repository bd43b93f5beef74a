"""In an editable install, the clone's modules keep their plain names, such as data and metrics."""

import sys
from importlib.util import find_spec
from pathlib import Path

OURS = ("vae", "gan", "ddpm", "baselines", "data", "metrics", "support", "beyond", "tools")


def add_to_path(clone: str) -> None:
    """Refuse where one of those names is the user's, rather than run their file as ours."""
    sys.path.append(clone)
    for spec in filter(None, map(find_spec, OURS)):
        if not Path(spec.origin or "").resolve().is_relative_to(Path(clone).resolve()):
            raise ImportError(
                f"an editable install of ProReGen would take {spec.origin} for its {spec.name}. "
                f"Install it without --editable: pip install {clone}"
            )
