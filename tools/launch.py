"""The installed command: `proregen gan --preset demo` is `python gan.py --preset demo`."""

import argparse
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent  # the clone, or the installed proregen package
SCRIPTS = {n: ROOT / f"{n}.py" for n in ("vae", "gan", "ddpm", "baselines", "data", "metrics")}
SCRIPTS |= {"edit": ROOT / "beyond" / "edit.py"}
SCRIPTS |= {
    n: ROOT / "tools" / f"{n}.py"
    for n in ("compare", "downstream", "report", "bench", "claims", "rejudge")
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="proregen", description="Run one of ProReGen's scripts.")
    parser.add_argument("script", choices=SCRIPTS, help="each has its own --help")
    script = SCRIPTS[parser.parse_args(sys.argv[1:2]).script]
    del sys.argv[1]
    # For this process only, so that `import data` finds ours and nobody else's program does.
    sys.path.insert(0, str(ROOT))
    runpy.run_path(str(script), run_name="__main__")
