"""Compiles the packaged build's modules into one file: the size of an index, the index, and their code."""

import _imp
import ast
import marshal
import re
import string
import sys
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

# PyInstaller's name for the source of a namespace package, which has none.
NO_SOURCE = "-"
LIGHT = Path(__file__).with_name("light.py")
LIGHT_CTYPES = LIGHT.with_name("light_ctypes.py")
_TYPING = {"Any", "BinaryIO", "Callable", "NamedTuple", "NoReturn", "TYPE_CHECKING", "Tuple", "TypeVar"}
# By module: a cheaper one, and which names that has, if not all.
_CHEAPER = {
    "typing": (LIGHT.stem, _TYPING),
    "functools": (LIGHT.stem, {"cache", "cached_property", "lru_cache", "partial"}),
    "contextlib": (LIGHT.stem, {"suppress"}),
    "collections.abc": ("_collections_abc", None),
    "signal": ("_signal", {"SIG_DFL", "SIGPIPE", "SIGXFSZ", "signal"}),
    "datetime": ("_datetime", None),
}
_LAZY = {"re": re, "string": string}
# Those functions of `re` that a pattern has too, and how many arguments each takes before its flags.
_METHODS = {"compile": 1, "findall": 2, "fullmatch": 2, "match": 2, "search": 2, "split": 2}


def write_archive(path: str, sources: Mapping[str, str]) -> None:
    index, body = {}, bytearray()
    for name, source in sorted(
        {**sources, **{each.stem: str(each) for each in (LIGHT, LIGHT_CTYPES)}}.items()
    ):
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
    if name.startswith("devhook.linux."):
        for node in (node for node in tree.body if ast.unparse(node) == "import ctypes"):
            vars(node)["names"] = [ast.alias(LIGHT_CTYPES.stem, "ctypes")]
    if name.startswith(("devhook.", "json.", "tomllib.", LIGHT_CTYPES.stem)):
        _drop_function_annotations(tree)
        _import_cheaply(tree)
        tree = ast.fix_missing_locations(_Precompiler(tree).visit(tree))
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True, optimize=2))


def _drop_function_annotations(tree: ast.Module) -> None:
    """Only type checkers read them, yet Python evaluates them at every start."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None


def _import_cheaply(tree: ast.Module) -> None:
    """Leaves alone an import that needs more than the cheaper module has."""
    for node in [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module in _CHEAPER]:
        cheaper, names = _CHEAPER[original := str(node.module)]
        if names is None or names.issuperset(alias.name for alias in node.names):
            node.module = cheaper
            if original == "typing":
                node.names.append(ast.alias("field", "_field"))
                for record in ast.walk(tree):
                    if isinstance(record, ast.ClassDef) and list(map(ast.unparse, record.bases)) == [
                        "NamedTuple"
                    ]:
                        _write_out(record)


class _Precompiler(ast.NodeTransformer):
    """Compiles each pattern that is a constant, so that `re` is loaded only for the others."""

    def __init__(self, tree: ast.Module) -> None:
        imported = {ast.unparse(node) for node in tree.body if isinstance(node, ast.Import)}
        self._lazy = {name: module for name, module in _LAZY.items() if f"import {name}" in imported}
        self._constants: dict[str, object] = {"__builtins__": {}, **self._lazy}
        for node in tree.body:
            if isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])).isupper():
                self._constants[name] = self._value(node.value)

    def _value(self, node: ast.expr) -> str | bytes | int | None:
        """Returns None for what is not known before it runs."""
        parts = list(ast.walk(node))
        names = (part.id for part in parts if isinstance(part, ast.Name))
        if any(isinstance(part, ast.Call) for part in parts) or None in map(self._constants.get, names):
            return None
        value = eval(ast.unparse(node), self._constants)
        return int(value) if isinstance(value, int) else value if isinstance(value, str | bytes) else None

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        if (name := ast.unparse(node).removeprefix("import ")) not in self._lazy:
            return [node]
        return ast.parse(
            f"from {LIGHT.stem} import Lazy, compiled as _compiled; {name} = Lazy({name!r})"
        ).body

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        value = self._value(node) if ast.unparse(node.value) in self._lazy else None
        return self.generic_visit(node) if value is None else ast.Constant(value)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        module, _, method = ast.unparse(node.func).partition(".")
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        is_plain = method == "compile" or (len(node.args), node.keywords) == (_METHODS.get(method), [])
        if module == "re" and module in self._lazy and is_plain:
            values = [self._value(each) for each in (arguments if method == "compile" else arguments[:1])]
            if None not in values:
                rest = "" if method == "compile" else f".{method}({ast.unparse(self.visit(arguments[1]))})"
                return ast.parse(f"_compiled{_for_the_engine(values)!r}{rest}", mode="eval").body
        return self.generic_visit(node)


def _for_the_engine(arguments: list[str | bytes | int | None]) -> tuple[object, ...]:
    """Returns what `re.compile` would hand to its engine, as constants."""
    with patch("re._compiler._sre", wraps=sys.modules["_sre"]) as engine:
        re.purge()
        re.compile(*arguments)  # type: ignore[arg-type, type-var]
    pattern, flags, code, groups, names, numbers = engine.compile.call_args.args
    return pattern, int(flags), tuple(map(int, code)), groups, tuple(names.items()), numbers


def _write_out(record: ast.ClassDef) -> None:
    """Gives a NamedTuple the members that `typing` would generate at every start."""
    fields = [node for node in record.body if isinstance(node, ast.AnnAssign)]
    names = [ast.unparse(field.target) for field in fields]
    defaults = (f"={ast.unparse(field.value)}" if field.value else "" for field in fields)
    parameters = ", ".join(name + default for name, default in zip(names, defaults, strict=True))
    lines = (
        "__slots__ = ()",
        f"_fields = __match_args__ = {tuple(names)}",
        f"def __new__(_class, {parameters}): return tuple.__new__(_class, ({', '.join(names)},))",
        *(f"{name} = _field({index}, None)" for index, name in enumerate(names)),
    )
    record.body = [*ast.parse("\n".join(lines)).body, *(node for node in record.body if node not in fields)]
