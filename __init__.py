"""ProReGen, once installed.

run = proregen.train("gan", dataset="photos/", attributes=("species", "background"))
images = proregen.load("runs/photos").sample(x1="fox", x2="forest", n=64)
"""

from typing import Any

if __package__:
    from .tools import importer  # type: ignore[import-not-found]

    importer.install(__package__)


def __getattr__(name: str) -> Any:
    if name not in ("train", "load", "Run", "InputError"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__package__}.tools.api", fromlist=["_"]), name)
