"""The grader for a user's Python function, specified as `module:function`."""

import ast
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from inspect import Parameter
from pathlib import Path

from corrsteer.errors import InputError
from corrsteer.graders.base import Grader, GradingInput
from corrsteer.pack.manifest import Grading
from corrsteer.utils.io import hash_file, hash_value
from corrsteer.utils.source_hash import collect_source_files, find_imports, find_module_files

# The arguments that a function can receive, and the parameter names that select each.
ARGUMENT_ALIASES = {
    "reply": ("reply", "response", "output", "completion", "prediction"),
    "answer": ("answer", "gold", "expected", "reference", "target"),
    "row": ("row", "example"),
}


def compute_function_hash(name: str, root: Path) -> str:
    """Hash the function's module and the project modules that it imports, without running them."""
    return hash_value(
        {module: hash_file(path) for module, path in _find_source_files(name, root).items()}
    )


def list_project_files(name: str, root: Path) -> list[Path]:
    """List the function's source files under `root`, which excludes installed packages."""
    return [path for _, path in find_module_files(_find_source_files(name, root), [str(root)])]


def _find_source_files(name: str, root: Path) -> dict[str, Path]:
    module = name.partition(":")[0]
    files = list(find_module_files([module], [str(root), *sys.path]))
    if not files or module.rpartition(".")[2] not in (files[-1][1].stem, files[-1][1].parent.name):
        raise InputError(
            f"The grader {name} cannot be found: there is no {module.replace('.', '/')}.py in "
            f"{root}, and no such package is installed."
        )
    return collect_source_files(
        files, lambda *file: find_module_files(_list_imports(*file), [str(root)])
    )


def load_function_grader(name: str, root: Path) -> Callable[[str, str, str], object]:
    """Import the function, and wrap it so that it receives only the arguments that it declares."""
    module, _, attribute = name.partition(":")
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    # Cached bytecode is validated by size and mtime in seconds, which can miss a rapid edit.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        function = getattr(importlib.import_module(module), attribute)
        parameters = list(inspect.signature(function).parameters.values())
    except (Exception, SystemExit) as error:
        raise InputError(f"The grader {name} cannot be loaded: {error!r}") from error
    finally:
        sys.dont_write_bytecode = previous_setting
    bindings = _bind_parameters(name, parameters)

    def grade(reply: str, answer: str, row: str) -> object:
        values = {"reply": reply, "answer": answer, "row": json.loads(row or "{}")}
        args = [values[role] for p, role in bindings if p.kind == p.POSITIONAL_ONLY]
        kwargs = {p.name: values[role] for p, role in bindings if p.kind != p.POSITIONAL_ONLY}
        return function(*args, **kwargs)

    return grade


def _bind_parameters(name: str, parameters: list[Parameter]) -> list[tuple[Parameter, str]]:
    """Assign each parameter an argument by its name or, if it is required, the next unused one."""
    declared = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    role_by_alias = {alias: role for role, names in ARGUMENT_ALIASES.items() for alias in names}
    named = {p.name: role_by_alias[p.name] for p in declared if p.name in role_by_alias}
    if len(declared) == 1:  # A sole parameter receives the reply, whatever its name.
        named = {declared[0].name: "reply"}
    unused = (role for role in ARGUMENT_ALIASES if role not in named.values())
    bound = [p for p in declared if p.name in named or p.default is p.empty]
    roles = [named.get(p.name) or next(unused, "") for p in bound]
    if "reply" not in roles or "" in roles or len(set(roles)) < len(roles):
        raise InputError(f"The grader {name} must take reply, and may take answer and row.")
    return list(zip(bound, roles, strict=True))


def _list_imports(module: str, path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes() if path.suffix == ".py" else "", str(path))
    except SyntaxError as error:
        raise InputError(f"The grader's file {path} is not valid Python: {error}") from error
    return find_imports(tree, module, path)


class FunctionGrader(Grader):
    needs_answers = answers_are_replies = False
    allows_empty_answers = True
    splits_lists = "never"
    batch_size = 1  # A failed batch is retried, which would call the function twice.

    def __init__(self, grading: Grading, root: Path) -> None:
        super().__init__(grading, root)
        self._function = load_function_grader(grading.grader, root)

    def score_batch(self, inputs: Sequence[GradingInput]) -> Sequence[object]:
        with redirect_stdout(sys.stderr):  # Standard output may hold a command's JSON.
            return [self._function(*item) for item in inputs]
