"""Any script by its name, and the installed command: `proregen gan` is `python gan.py`."""

import argparse
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import metrics
from support import commands, runs
from support.errors import PACKAGE, InputError, exit_on_error
from support.flags import Values

SCRIPTS = {name: name for name in ("vae", "gan", "ddpm", "baselines")}
SCRIPTS |= {n: f"beyond.{n}" for n in ("plus", "published", "latent", "edit", "continuous")}
TOOLS = ("compare", "explain", "downstream", "rejudge", "report", "claims", "export", "bench")
COMMANDS = SCRIPTS | {"data": "data", "metrics": "metrics"} | {n: f"tools.{n}" for n in TOOLS}
BASELINES = ("naive", "reweight", "chvae", "causalgan")

Named = str | os.PathLike | ModuleType | metrics.Script  # ours by its name, or the user's own


def module(name: str) -> Any:
    return importlib.import_module(PACKAGE + COMMANDS[name])


def name_of(settings: Values) -> str:
    """The script of ours that has this method, or else the method's own name."""
    method, model = settings["method"], settings["model"]
    if model == "continuous" or method == "proregen":
        return model
    return "baselines" if method in BASELINES else method


def is_ours(record: runs.Record) -> bool:
    name = name_of(record["settings"])
    return name in SCRIPTS and record.get("script") in (None, SCRIPTS[name])


def of_settings(settings: Values) -> metrics.Script:
    own = module(name := name_of(settings))
    if name == "continuous":
        return own.script(settings["method"])
    return getattr(own, "SCRIPT", None) or own.script(settings["method"], settings["model"])


def of_run(state: runs.Record, script: Named | None = None) -> metrics.Script:
    """A run never decides what code is run: anything but our own scripts has to be named."""
    s = state["settings"]
    if script is None and not is_ours(state):
        raise InputError(
            f"this run is of {state.get('script')!r}, which is no script of ProReGen's. "
            "Name its file, with --script or script=."
        )
    found = of_settings(s) if script is None else named(script, s)
    usual = found.preset("small", "cmnist")
    if (usual.method, usual.model) != (s["method"], s["model"]):
        raise InputError(f"this is a {s['method']} {s['model']} run, and {found.name} is not.")
    return found


def from_file(path: Path) -> ModuleType:
    """Afresh each time, with its folder on the path, as `python` would run it."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    found, before = importlib.util.module_from_spec(spec), sys.modules.get(path.stem)
    sys.modules[path.stem] = found  # where dataclasses and pickle look for it
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(found))
    finally:
        sys.path.remove(folder)
        sys.modules[path.stem] = before or found
    return found


def named(script: Named, values: Values) -> metrics.Script:
    """`values` are its flags, which choose among the methods of a file that has several."""
    if isinstance(script, str) and script in SCRIPTS:
        if hasattr(own := module(script), "SCRIPT"):
            return own.SCRIPT
        if script == "continuous":
            return own.script(values.get("method"))
        methods = BASELINES if script == "baselines" else [script]
        return own.script(*commands.method_and_model(values, methods))
    if isinstance(script, str | os.PathLike):
        if (path := Path(script).expanduser()).suffix != ".py" or not path.is_file():
            raise InputError(f"there is no script {script!r}. Use {', '.join(SCRIPTS)} or a file.")
        script = from_file(path)
    if not isinstance(found := getattr(script, "SCRIPT", script), metrics.Script):
        raise InputError(f"{script} has no SCRIPT. Add SCRIPT = metrics.Script(...) to it.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="proregen", description="Run one of ProReGen's scripts.")
    parser.add_argument("script", choices=COMMANDS, help="each has its own --help")
    name = parser.parse_args(sys.argv[1:2]).script
    sys.argv[:2] = [f"proregen {name}"]
    exit_on_error(getattr(module(name), "SCRIPT", module(name)).main)
