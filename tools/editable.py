"""In an editable install, the clone's modules keep their plain names, such as data and metrics.

So __init__.py runs this file, which puts the clone on the path. It refuses where one of those
names is the user's, rather than run their file as ours.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

CLONE = Path(__file__).resolve().parent.parent
OURS = ("vae", "gan", "ddpm", "baselines", "data", "metrics", "support", "beyond", "tools")

sys.path.append(str(CLONE))
for spec in filter(None, map(find_spec, OURS)):
    if not Path(spec.origin or "/").resolve().is_relative_to(CLONE):
        raise ImportError(
            f"an editable install of ProReGen would take {spec.origin} for its {spec.name}. "
            f"Install it without --editable: pip install {CLONE}"
        )
