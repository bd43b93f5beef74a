"""The installed command: `proregen gan --preset demo` is `python gan.py --preset demo`."""

import argparse
import importlib
import sys

from support.errors import PACKAGE, exit_on_error

TOOLS = ("compare", "explain", "downstream", "rejudge", "report", "claims", "export", "bench")
MODULES = {name: name for name in ("vae", "gan", "ddpm", "baselines", "data", "metrics")}
MODULES |= {name: f"beyond.{name}" for name in ("edit", "plus", "published", "continuous")}
MODULES |= {name: f"tools.{name}" for name in TOOLS}


def main() -> None:
    parser = argparse.ArgumentParser(prog="proregen", description="Run one of ProReGen's scripts.")
    parser.add_argument("script", choices=MODULES, help="each has its own --help")
    name = parser.parse_args(sys.argv[1:2]).script
    sys.argv[:2] = [f"proregen {name}"]
    module = importlib.import_module(PACKAGE + MODULES[name])
    exit_on_error(getattr(module, "SCRIPT", module).main)
