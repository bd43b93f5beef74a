"""ProReGen, once installed.

run = proregen.train("gan", dataset="photos/", attributes=("species", "background"))
images = proregen.load("runs/photos").sample(x1="fox", x2="forest", n=64)
"""

from pathlib import Path  # only in a clone
from runpy import run_path  # only in a clone

run_path(str(Path(__file__).parent / "tools/editable.py"))  # only in a clone. See tools/wheel.py.

from support.errors import InputError  # noqa: E402
from tools.api import Run, load, train  # noqa: E402

__all__ = ["InputError", "Run", "load", "train"]
