"""Inside the installed package, `import data` means proregen.data.

The scripts import each other as files of one folder do. Putting that folder on sys.path would
hide a user's own data.py, so each of our modules gets an import statement of its own instead.
"""

import builtins
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

OURS = "vae gan ddpm baselines data metrics beyond imagesets records scoring tools".split()  # noqa: SIM905


def install(package: str) -> None:
    def redirected(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in OURS:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package}.{name}", fromlist=fromlist or ["__name__"])
        return module if fromlist else sys.modules[f"{package}.{top}"]

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected}
            super().exec_module(module)

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name.startswith(f"{package}.") else None
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = Loader(name, spec.loader.path)
            return spec

    sys.meta_path.insert(0, Finder())
