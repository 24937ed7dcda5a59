"""Fails if the source names something private of vLLM's outside of `upstream/`.

A private name is ours if its module both defines and uses it. So this also finds an
override of a private method, and a private attribute that a class inherits.
"""

import ast
import re
import sys
from collections.abc import Iterator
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


def main() -> int:
    problems = [
        f"{path.relative_to(PACKAGE.parent)}:{line}: {name} belongs in upstream/"
        for path in sorted(PACKAGE.rglob("*.py"))
        if PACKAGE / "upstream" not in path.parents
        for line, name in sorted(foreign_names(path.read_text("utf-8")))
    ]
    print("\n".join(problems) or "vLLM's private names are all in upstream/.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
