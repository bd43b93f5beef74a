"""Who may import whom, and that a script needs only data.py, metrics.py and support/."""

import ast
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from support import runs

ROOT = Path(__file__).parent.parent
LEVELS = {"support": 0, "data": 1, "metrics": 2, "vae": 3, "gan": 3, "ddpm": 3}
LEVELS |= {"baselines": 4, "beyond": 5, "legacy": 6, "tools": 7}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for name in LEVELS
    for path in (*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/[!_]*.py"))
}


def imports(module):
    """Those of the project, also from inside a function."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found & FILES.keys()


def test_imports_point_down_and_never_in_a_circle():
    graph = {module: imports(module) for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES) > 30
    for module, used in graph.items():
        assert all(LEVELS[u.split(".")[0]] <= LEVELS[module.split(".")[0]] for u in used), module
    assert graph["vae"] == graph["gan"] == graph["ddpm"] == {"data", "metrics"}


def test_a_run_on_a_built_in_set_loads_neither_the_reader_nor_anything_above_it(judge):
    program = """
import os, sys

class Watching:
    def find_spec(self, name, *rest):
        if name == "torch":
            print("spin", os.environ.get("GOMP_SPINCOUNT"))

sys.meta_path.insert(0, Watching())
import gan
gan.metrics.oracle_steps = lambda dataset: 600  # so that the tests' own oracle is found
gan.SCRIPT.main("--preset demo --corr 0.95 --steps1 2 --steps2 2 --samples 100".split())
print(*sys.modules)
"""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GOMP", "OMP_WAIT"))}
    command, env = [sys.executable, "-c", program], env | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    loaded = FILES.keys() & result.stdout.splitlines()[-1].split()
    assert "metrics" in loaded and len(loaded) <= 23
    assert not any(name.startswith(("support.own", "beyond", "legacy", "tools")) for name in loaded)
    assert result.stdout.split()[1].isdecimal()  # the threads' wait is set before torch reads it


def test_a_changed_copy_of_a_script_runs_its_own_code_without_the_rest(judge):
    shutil.copytree(ROOT / "support", "support")
    for name in "data.py", "metrics.py", "assets/digits.npz":
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, name)
    source = (ROOT / "gan.py").read_text("utf-8").replace('{"loss_g"', '{"my_loss"')
    program = """
metrics.oracle_steps = lambda dataset: 600  # so that the tests' own oracle is found
flags = "--preset demo --corr 0.95 --steps1 2 --steps2 2 --samples 100 --lr-res 0.01".split()
SCRIPT.main(["--sample", str(SCRIPT.main(flags))])
"""
    Path("mygan.py").write_text(source.partition("if __name__")[0] + program, "utf-8")
    env = os.environ | {"PYTHONPATH": ""}
    result = subprocess.run([sys.executable, "mygan.py"], env=env, capture_output=True, text=True)
    assert "my_loss" in result.stdout and "Wrote 100 images" in result.stdout, result.stderr
    assert runs.load_results(next(Path("runs").iterdir()))["command"].startswith("python mygan.py")
