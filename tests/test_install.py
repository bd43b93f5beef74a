"""The wheel, and the `proregen` command in it."""

import configparser
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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

    entry_points = configparser.ConfigParser()
    entry_points.read(info / "entry_points.txt")
    module, function = entry_points["console_scripts"]["proregen"].split(":")
    Path("imagesets.py").write_text("raise SystemExit('a file of the user was imported')")
    launch = f"import {module} as m; assert 'site' in m.ROOT.parts[-2]; m.{function}()"
    command = [sys.executable, "-c", launch, "data", "--preset", "demo", "--corr", "0.95"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "3820 majority, 180 minority" in result.stdout, result.stderr
    assert Path("preview/train.npz").exists()
