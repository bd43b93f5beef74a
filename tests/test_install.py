"""The wheel, with its `proregen` command, and the README's Python."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import write

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_one_package_whose_command_works_anywhere(tmp_path):
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "runs", "build", "*-info"))
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="clone", check=True, capture_output=True)
    shutil.rmtree("clone")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    package, info = sorted(Path("site").iterdir())
    assert (package.name, info.suffix) == ("proregen", ".dist-info")
    assert len(list(package.glob("assets/oracles/*.pt"))) == 3

    entry_points = configparser.ConfigParser()
    entry_points.read(info / "entry_points.txt")
    module, function = entry_points["console_scripts"]["proregen"].split(":")
    Path("support.py").write_text("raise SystemExit('a file of the user was imported')")
    launch = f"import {module} as m; assert 'site' in m.__file__; m.{function}()"
    command = [sys.executable, "-c", launch, "data", "--preset", "demo", "--corr", "0.95"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "3820 majority, 180 minority" in result.stdout, result.stderr
    assert Path("preview/train.npz").exists()

    write("{x1}/{x2}/{i}.png", folder="photos")
    for name in "data", "metrics":
        Path(f"{name}.py").write_text("MINE = True")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    example = (
        example.replace('"edit", ', '"edit", steps2=2, ').replace("fox", "a").replace("forest", "v")
    )
    program = f"""import sys, data
path = list(sys.path)
{example}
import metrics, pickle
from proregen import gan
assert pickle.loads(pickle.dumps(run)).results["command"].startswith("proregen edit --")
assert data.MINE and metrics.MINE and sys.path == path and gan.Settings and "gan" not in sys.modules
print(next(iter(loader))[0].shape, images.shape)
print(proregen.load(proregen.__path__[0] + "/assets/pretrained/gan").sample(7, 3, n=2).shape)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True
    )
    assert result.stdout.count("3, 32, 32])") == 2 and "[2, 3, 28, 28]" in result.stdout, (
        result.stderr
    )


def test_an_editable_install_refuses_to_take_a_users_module_for_its_own():
    Path("site").mkdir()
    Path("site/proregen").symlink_to(ROOT)
    Path("data").mkdir()  # a plain folder is no module
    Path("metrics.py").write_text("raise SystemExit('a file of the user was imported')")
    command, env = [sys.executable, "-c", "import proregen"], os.environ | {"PYTHONPATH": "site"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "metrics.py for its metrics. Install it without --editable" in result.stderr
