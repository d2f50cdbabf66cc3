"""Parses a list or an object in a cell: JSON, or the `repr` that pandas writes into a CSV."""

import ast
import json
import re
import warnings
from typing import Any

QUOTED_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
SCALAR = rf"(?>{QUOTED_STRING}|[-+]?\d[\d.]*(?:e[-+]?\d+)?|None|True|False)"
# NumPy prints an array without commas. Python would concatenate its strings into one.
NUMPY_ARRAY = re.compile(rf"\[\s*+{SCALAR}(?:\s++{SCALAR})++\s*+\]")
# `np.str_('a')`, `np.int64(1)`, and `array([...], dtype=object)` inside a list or a dict
NUMPY_CONSTRUCTOR = re.compile(r"np\.\w+|array")
SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: str) -> list[Any]:
    """Return the value of `text` in a list, since null is a value; `[]` if it is not JSON."""
    try:
        # Python's parser accepts NaN and Infinity, which JSON does not have. `int` rejects them.
        return [json.loads(text, parse_constant=int)]
    except ValueError, RecursionError:
        return []


def parse_container(cell: str) -> list[Any] | dict[str, Any] | None:
    """Return the list or the object in `cell` as JSON values, or None if it holds neither."""
    if not cell.startswith(("[", "{")):
        return None
    values = parse_json(cell) or _parse_python_literal(cell)
    return values[0] if values and isinstance(values[0], list | dict) else None


def format_item(item: object) -> str:
    """Return the text of a list's item, as it would be read from a cell of its own."""
    if isinstance(item, str):
        return item.strip()
    if isinstance(item, float) and item.is_integer():
        return str(int(item))
    return "" if item is None else json.dumps(item, ensure_ascii=False)


def has_string_item(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, str) for item in value)


def _parse_python_literal(cell: str) -> list[Any]:
    """Return the value in a list, like `parse_json`; `[]` if it has no JSON equivalent."""
    if NUMPY_ARRAY.fullmatch(cell):
        cell = f"[{', '.join(re.findall(SCALAR, cell))}]"
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = _NumpyUnwrapper().visit(ast.parse(cell, mode="eval"))
        return parse_json(json.dumps(ast.literal_eval(tree)))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return []


class _NumpyUnwrapper(ast.NodeTransformer):
    """Replaces NumPy's constructors with their argument, and `nan` with None."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_numpy = node.args and NUMPY_CONSTRUCTOR.fullmatch(ast.unparse(node.func))
        return self.visit(node.args[0]) if is_numpy else node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(None) if node.id == "nan" else node
