"""Compiles the packaged build's modules into one file: the size of an index, the index, and their code."""

import _imp
import ast
import marshal
from collections.abc import Mapping
from pathlib import Path

# PyInstaller's name for the source of a namespace package, which has none.
NO_SOURCE = "-"
LIGHT_TYPING = Path(__file__).with_name("light_typing.py")
LIGHT_NAMES = {"Any", "BinaryIO", "Callable", "NamedTuple", "NoReturn", "TYPE_CHECKING", "Tuple", "TypeVar"}


def write_archive(path: str, sources: Mapping[str, str]) -> None:
    index, body = {}, bytearray()
    for name, source in sorted({**sources, LIGHT_TYPING.stem: str(LIGHT_TYPING)}.items()):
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
    if name.startswith(("devhook.", "tomllib.")):
        _drop_function_annotations(tree)
        _do_without_typing(tree)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True, optimize=2))


def _drop_function_annotations(tree: ast.Module) -> None:
    """Only type checkers read them, yet Python evaluates them at every start."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None


def _do_without_typing(tree: ast.Module) -> None:
    """Leaves alone a module that needs more of `typing` than light_typing.py has."""
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "typing"]
    if not LIGHT_NAMES.issuperset(alias.name for node in imports for alias in node.names):
        return
    for node in imports:
        node.module = LIGHT_TYPING.stem
        node.names.append(ast.alias("field", "_field"))
    for record in ast.walk(tree):
        if isinstance(record, ast.ClassDef) and list(map(ast.unparse, record.bases)) == ["NamedTuple"]:
            _write_out(record)
    ast.fix_missing_locations(tree)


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
