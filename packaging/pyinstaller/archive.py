"""Compiles the packaged build's modules into one file: the size of an index, the index, and their code."""

import _imp
import ast
import marshal
from collections.abc import Mapping
from pathlib import Path

# PyInstaller's name for the source of a namespace package, which has none.
NO_SOURCE = "-"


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
    tree = ast.parse(source, file)
    if name.startswith("devhook."):
        _drop_function_annotations(tree)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True, optimize=2))


def _drop_function_annotations(tree: ast.Module) -> None:
    """Only type checkers read them, yet Python evaluates them at every start."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
