"""Compiles the packaged build's modules into one file: the size of an index, the index, and their code."""

import _imp
import ast
import marshal
from collections.abc import Mapping
from pathlib import Path

# PyInstaller's name for the source of a namespace package, which has none.
NO_SOURCE = "-"
# Python 3.11's datetime.py defines each class in Python, and then replaces it like this. From 3.12 it only
# does this. tomllib imports it.
DATETIME = b"from _datetime import *"


def write_archive(path: str, sources: Mapping[str, str]) -> None:
    index, body = {}, bytearray()
    for name, source in sorted(sources.items()):
        if not _imp.is_frozen(name):
            is_package = source == NO_SOURCE or Path(source).stem == "__init__"
            code = _compiled(name, b"" if source == NO_SOURCE else Path(source).read_bytes(), is_package)
            index[name] = len(body), len(code), is_package
            body += code
    head = marshal.dumps(index)
    Path(path).write_bytes(len(head).to_bytes(4) + head + body)


def _compiled(name: str, source: bytes, is_package: bool) -> bytes:
    file = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
    tree = ast.parse(DATETIME if name == "datetime" else source, file)
    if name.startswith(("devhook.", "tomllib.")):
        _drop_function_annotations(tree)
    if name.startswith("tomllib."):
        # This import turns a NamedTuple's annotations into strings, which it compiles, and a process's first
        # compile() creates every class of the ast module. That was a third of the cost of a policy.
        tree.body = [node for node in tree.body if getattr(node, "module", "") != "__future__"]
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True, optimize=2))


def _drop_function_annotations(tree: ast.Module) -> None:
    """Only type checkers read them, yet Python evaluates them at every start."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
