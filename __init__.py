"""ProReGen, once installed.

run = proregen.train("gan", dataset="photos/", attributes=("species", "background"))
images = proregen.load("runs/photos").sample(x1="fox", x2="forest", n=64)
"""

# In a clone only. An editable install keeps the modules' plain names, such as data and metrics. So
# it puts the clone on the path, and refuses where one of those names is the user's.
import sys
from importlib.util import find_spec
from pathlib import Path

CLONE = Path(__file__).resolve().parent
OURS = "vae gan ddpm baselines data metrics support beyond legacy tools"
sys.path.append(str(CLONE))
for spec in filter(None, map(find_spec, OURS.split())):
    if not Path(spec.origin or "/").resolve().is_relative_to(CLONE):
        raise ImportError(
            f"an editable install of ProReGen would take {spec.origin} for its {spec.name}. "
            f"Install it without --editable: pip install {CLONE}"
        )
for name in OURS.split():  # so that proregen.vae is the module vae, and no second copy of it
    sys.modules[f"{__name__}.{name}"] = globals()[name] = __import__(name)
# The end of what is for a clone only. See tools/wheel.py.

from support.errors import InputError  # noqa: E402
from tools.api import Run, load, train  # noqa: E402

__all__ = ["InputError", "Run", "load", "train"]
