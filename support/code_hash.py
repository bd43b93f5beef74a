"""A hash of what code computes, so that a run knows when it is out of date."""

import ast
import inspect
from functools import cache
from pathlib import Path
from typing import Any

from support.settings import short_hash

IGNORED = {"annotation", "returns", "ctx", "kind", "type_comment", "msg"}  # fields of a node


def is_message(node: ast.AST) -> bool:
    """A docstring, a `raise`, a `print`, or any text with a space, other than einsum's."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return getattr(node.value.func, "id", None) == "print"
    if isinstance(node, ast.JoinedStr):
        return any(map(is_message, node.values))
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and " " in node.value and "->" not in node.value
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Raise)


def outline(node: Any) -> Any:
    """A syntax tree as plain lists. Empty fields are left out, since each Python adds some."""
    if isinstance(node, list):
        return [part for part in map(outline, node) if part is not None]
    if not isinstance(node, ast.AST):
        return None if node is None else repr(node)
    if isinstance(node, ast.Import | ast.ImportFrom) or is_message(node):
        return None
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Constant):
        return repr(node.value.value) if node.attr == "split" else node.attr  # a list of values
    fields = {name: outline(value) for name, value in ast.iter_fields(node) if name not in IGNORED}
    return [type(node).__name__, sorted([name, part] for name, part in fields.items() if part)]


def imports(tree: ast.AST) -> list[list[str]]:
    """What each imported name that is used stands for, in a clone and once installed alike."""
    used, found = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                found.append([alias.asname or alias.name, path.removeprefix("proregen.")])
    return sorted(pair for pair in found if pair[0].partition(".")[0] in used)


@cache
def of_source(source: str | bytes) -> str:
    tree = ast.parse(source)
    return short_hash([outline(tree), imports(tree)])


def of_files(*parts: Any) -> str:
    """That of the files which hold these modules or functions."""
    paths = dict.fromkeys(map(inspect.getfile, parts))
    return short_hash([of_source(Path(path).read_bytes()) for path in paths])


def of_definitions(*parts: Any) -> str:
    """That of these classes and functions alone."""
    return short_hash([of_source(inspect.getsource(part)) for part in parts])
