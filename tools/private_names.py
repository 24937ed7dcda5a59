"""Fails if the source names something private of vLLM's outside of `upstream/`, or
patches anything without the hijack registry.

A private name is ours if its module both defines and uses it. So this also finds an
override of a private method, and a private attribute that a class inherits.
"""

import ast
import re
import sys
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "vllm_plugin_zero"
NOT_VLLMS = {
    *("_asdict", "_fields", "_make", "_replace"),  # Named tuples'.
    "_clamp",  # An argument of `ZeroConfig`.
    "_option_string_actions",  # argparse's.
    *("_cache", "_cache_file", "_load_overload"),  # Numba's.
    *("_C", "_buffers", "_parameters", "_schema", "_should_skip_dynamo"),  # torch's.
    *("_foreach_copy_", "_to_copy", "_unsafe_view", "_OpNamespace"),
}
_PRIVATE = re.compile(r"_(?!zero_)[A-Za-z]\w*")


def foreign_names(code: str) -> Iterator[tuple[int, str]]:
    """Each with its line."""
    defined: dict[str, int] = {}
    used: dict[str, int] = {}
    for node in ast.walk(ast.parse(code)):
        for name, role in _mentions(node):
            if _PRIVATE.fullmatch(name) and name not in NOT_VLLMS:
                line = getattr(node, "lineno", 0)
                if role == "foreign":
                    yield line, name
                else:
                    (defined if role == "defined" else used).setdefault(name, line)
    for name in defined.keys() ^ used.keys():
        yield (defined | used)[name], name


def _mentions(node: ast.AST) -> Iterator[tuple[str, str]]:
    match node:
        case ast.Attribute(ast.Call(ast.Name("super")), name):
            yield name, "foreign"
        case ast.AugAssign(ast.Attribute(_, name)):
            yield name, "used"
        case ast.Attribute(_, name, ast.Store()):
            yield name, "defined"
        case ast.Attribute(_, name):
            yield name, "used"
        case ast.ClassDef(body=body):
            for member in body:
                match member:
                    case (
                        ast.FunctionDef(name)
                        | ast.Assign([ast.Name(name)])
                        | ast.AnnAssign(ast.Name(name), value=ast.expr())
                    ):
                        yield name, "defined"
        case ast.ImportFrom(str(module), names) if module.split(".")[0] == "vllm":
            for name in (*module.split("."), *(alias.name for alias in names)):
                yield name, "foreign"
        case ast.Call(args=values) | ast.Tuple(values) | ast.List(values):
            for value in values:  # As given to `getattr`, or to a patch.
                if isinstance(value, ast.Constant) and isinstance(value.value, str):
                    yield value.value.rpartition(".")[2], "foreign"


def bare_patches(code: str) -> Iterator[tuple[int, str]]:
    """Writes to an imported module or class, and of a function to another object.

    Writing data to an object, such as a field of a request, is no patch.
    """
    nodes = list(ast.walk(ast.parse(code)))
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    imported = {
        alias.asname or alias.name.split(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if not (getattr(node, "module", None) or alias.name).startswith(PACKAGE.name)
    }
    for node in nodes:
        for target, value in _writes(node):
            root = "(" not in target and target.partition(".")[0]
            own = re.fullmatch(r"self\.\w+", target)
            if root in imported or (not own and _is_function(value, functions)):
                yield getattr(node, "lineno", 0), target


def _writes(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """The attributes and modules that a statement writes, each with its value."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _assignments(target, value)
        case ast.AnnAssign(target, value=ast.expr() as value):
            yield from _assignments(target, value)
        case ast.Call(ast.Name("setattr"), [owner, _, value]):
            yield f"{ast.unparse(owner)}.attribute", value
        case ast.Call(ast.Attribute(owner, "setdefault" | "update" | "pop")):
            if ast.unparse(owner) == "sys.modules":
                yield "sys.modules", None


def _assignments(
    target: ast.expr, value: ast.expr | None
) -> Iterator[tuple[str, ast.expr | None]]:
    match target:
        case ast.Tuple(parts):
            values = value.elts if isinstance(value, ast.Tuple) else ()
            for part, its in zip_longest(parts, values[: len(parts)]):
                yield from _assignments(part, its)
        case ast.Attribute():
            yield ast.unparse(target), value
        case ast.Subscript(owner) if ast.unparse(owner) == "sys.modules":
            yield "sys.modules", value


def _is_function(value: ast.expr | None, functions: set[str]) -> bool:
    match value:
        case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
            return name in functions
        case ast.Lambda() | ast.Call(ast.Name("partial")):
            return True
    return False


def main() -> int:
    problems = []
    for path in sorted(PACKAGE.rglob("*.py")):
        for check, exempt, advice in (
            (foreign_names, "upstream", "belongs in upstream/"),
            (bare_patches, "hijack.py", "must be patched through the hijack registry"),
        ):
            if not path.is_relative_to(PACKAGE / exempt):
                problems += [
                    f"{path.relative_to(PACKAGE.parent)}:{line}: {name} {advice}"
                    for line, name in sorted(check(path.read_text("utf-8")))
                ]
    print("\n".join(problems) or "No stray private name of vLLM's, and no bare patch.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
