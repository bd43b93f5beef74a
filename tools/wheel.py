"""A step in building the wheel. In a clone the scripts say `import data`. Installed, they say
`from proregen import data`, so that they never take a user's data.py for ours."""

import re
from pathlib import Path

from setuptools.command.build_py import build_py

OURS = "vae|gan|ddpm|baselines|data|metrics|support|beyond|legacy|tools"


def as_a_package(source: str) -> str:
    source = re.sub(r"^# In a clone only.*?^# The end of.*?\n", "", source, flags=re.S | re.M)
    source = re.sub(rf"^( *)from ({OURS})\b", r"\1from proregen.\2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)(import (?:{OURS}))$", r"\1from proregen \2", source, flags=re.MULTILINE)


class Build(build_py):
    def run(self) -> None:
        super().run()
        for path in Path(self.build_lib).rglob("*.py"):
            path.write_text(as_a_package(path.read_text("utf-8")), "utf-8")
