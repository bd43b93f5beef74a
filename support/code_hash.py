"""A hash of the code in memory that some functions and classes can reach, with its constants.

It reads no file, so it sees a function that a notebook has replaced, and not a file that was edited
after its import. Comments, docstrings and line numbers do not count. When in doubt, it changes.
"""

import dis
import hashlib
import importlib
import os
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_origin

from torch import Tensor

LIBRARIES = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "scipy", "PIL", "support"}


def operations(code: CodeType, doc: str | None = None) -> Iterator[tuple[str, Any]]:
    for op in dis.get_instructions(code):
        if isinstance(op.argval, CodeType):
            yield from operations(op.argval)
        elif op.opname != "NOP" and not (doc and op.argval == doc):
            yield op.opname, op.argval


def parts_of(thing: Any, libraries: set[str]) -> list:
    """All that decides what it does. Each part is text, or has parts in turn."""
    home = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    home = thing.__globals__.get("__name__") if isinstance(thing, FunctionType) else home
    package = str(home).removeprefix("proregen.").partition(".")[0]
    file = package != "__main__" and getattr(sys.modules.get(package), "__file__", None)
    is_installed = bool(file and "-packages" in file)
    if isinstance(thing, ModuleType | FunctionType | type) and (
        package in libraries or is_installed
    ):
        version = file and package not in libraries and os.path.getmtime(file)
        name = getattr(thing, "__qualname__", thing.__name__).removeprefix("proregen.")
        return [name, version, vars(thing).get("__wrapped__")]
    if isinstance(thing, FunctionType):
        parts: list = [thing.__defaults__, thing.__kwdefaults__]
        for name, value in operations(thing.__code__, thing.__doc__):
            if name == "IMPORT_NAME":
                value = importlib.import_module(value) if is_the_users(value, libraries) else None
            parts += [name, thing.__globals__.get(value, value) if name == "LOAD_GLOBAL" else value]
        return parts + [cell.cell_contents for cell in thing.__closure__ or ()]
    if isinstance(thing, Tensor):
        return [thing.tolist()]
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, set | frozenset | list | tuple):
        return sorted(thing, key=repr) if isinstance(thing, set | frozenset) else list(thing)
    if isinstance(thing, partial | MethodType):
        return (
            [thing.func, thing.args, thing.keywords]
            if isinstance(thing, partial)
            else [thing.__func__, thing.__self__]
        )
    if isinstance(thing, property | staticmethod | classmethod):
        return [getattr(thing, "fget", None), getattr(thing, "__func__", None)]
    if not hasattr(thing, "__dict__"):
        return [thing.tobytes() if hasattr(thing, "tobytes") else repr(thing)]
    members = [
        (name, value)
        for name, value in vars(thing).items()
        if not name.startswith(("__", "_abc")) or isinstance(value, FunctionType)
        if not name.startswith("__annotate")  # it reaches the class's docstring and line number
    ]
    return [getattr(thing, "__bases__", type(thing)), *members]


def is_the_users(module: str, libraries: set[str]) -> bool:
    return module.removeprefix("proregen.").partition(".")[0] not in {"", *libraries}


def of(*roots: Any, but: tuple[str, ...] = ()) -> str:
    """`but` names further modules that count as libraries, of which only the names are taken."""
    digest, todo, seen = hashlib.sha256(), list(roots), dict[int, tuple]()
    while todo:
        thing = todo.pop()
        if isinstance(thing, str | bytes | int | float | None):
            digest.update(repr(thing).encode() + b",")
        elif id(thing) in seen and not isinstance(thing, tuple | frozenset):
            digest.update(b"seen %d," % seen[id(thing)][0])
        elif not get_origin(thing):  # a type's alias computes nothing
            if not isinstance(thing, tuple | frozenset):  # which Python may share or copy
                seen[id(thing)] = len(seen), thing
            parts = parts_of(thing, LIBRARIES | set(but))
            todo += [*parts, len(parts)]
    return digest.hexdigest()[:10]
