"""ProReGen, once installed.

run = proregen.train("gan", dataset="photos/", attributes=("species", "background"))
images = proregen.load("runs/photos").sample(x1="fox", x2="forest", n=64)
"""

import sys  # only in a clone

sys.path.append(__path__[0])  # only in a clone, for an editable install. See tools/wheel.py.

from support.errors import InputError  # noqa: E402
from tools.api import Run, load, train  # noqa: E402

__all__ = ["InputError", "Run", "load", "train"]
