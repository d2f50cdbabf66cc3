"""Static import graphs, and hashes of source code that ignore comments and docstrings."""

import ast
import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from corrsteer.utils.io import PACKAGE_DIRECTORY, hash_value

type ModuleFile = tuple[str, Path]  # a module's dotted name and its file

BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")


def compute_code_hash(modules: Iterable[str], excluded: Iterable[str] = ()) -> str:
    """Hash `modules` and all modules of this package that they import, directly or not.

    A module in `excluded` is neither hashed nor searched for imports.
    """
    # The top-level module imports the public API, which no stage calls.
    skipped, hashes = {PACKAGE_DIRECTORY.name, *excluded}, {}

    def list_imported_files(module: str, path: Path) -> list[ModuleFile]:
        if module in skipped:
            return []
        hashes[module], files = _analyze_source(module, path, path.read_bytes())
        return files

    collect_source_files(
        find_module_files(modules, [str(PACKAGE_DIRECTORY.parent)]), list_imported_files
    )
    return hash_value(hashes)


def compute_package_hash() -> str:
    """Hash every module of this package."""
    trees = {path: _parse_code(path.read_bytes()) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    return hash_value(
        {p.relative_to(PACKAGE_DIRECTORY).as_posix(): _hash_tree(t) for p, t in trees.items()}
    )


def list_package_imports(module: str, path: Path) -> list[ModuleFile]:
    """Return the files of this package that `module` imports directly."""
    return _analyze_source(module, path, path.read_bytes())[1]


def collect_source_files(
    roots: Iterable[ModuleFile], list_imported_files: Callable[[str, Path], Iterable[ModuleFile]]
) -> dict[str, Path]:
    """Return the files of `roots` and of the modules that they import, directly or not."""
    files: dict[str, Path] = {}
    pending = list(roots)
    while pending:
        module, path = pending.pop()
        if module not in files:
            files[module] = path
            pending += list_imported_files(module, path)
    return files


def find_module_files(modules: Iterable[str], search_path: list[str]) -> Iterator[ModuleFile]:
    """Yield each module's parent packages, then the module. Executes none of them."""
    for module in modules:
        parts, directories = module.split("."), search_path
        for depth, part in enumerate(parts, start=1):
            if not directories or (spec := PathFinder.find_spec(part, directories)) is None:
                break
            if spec.origin:
                yield ".".join(parts[:depth]), Path(spec.origin)
            directories = list(spec.submodule_search_locations or ())


def find_imports(tree: ast.Module, module: str, path: Path) -> Iterator[str]:
    """Yield the absolute dotted name of each module or attribute that `tree` imports."""
    package = [*module.split("."), *(["__init__"] if path.stem == "__init__" else [])]
    for node in (node for block in _walk_blocks(tree) for node in block):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = [*(package[: -node.level] if node.level else []), node.module]
            yield from (".".join(filter(None, [*origin, alias.name])) for alias in node.names)


@cache
def _analyze_source(module: str, path: Path, source: bytes) -> tuple[str, list[ModuleFile]]:
    """Return the hash of `source`, and the files of this package that it imports."""
    tree = _parse_code(source)
    names = [
        name for name in find_imports(tree, module, path) if name.startswith(PACKAGE_DIRECTORY.name)
    ]
    return _hash_tree(tree), list(set(find_module_files(names, [str(PACKAGE_DIRECTORY.parent)])))


def _parse_code(source: bytes) -> ast.Module:
    """Parse `source`, and remove docstrings and `if TYPE_CHECKING` blocks: neither executes."""
    tree = ast.parse(source)
    for block in _walk_blocks(tree):
        block[:] = filter(_is_executed, block)
    return tree


def _is_executed(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=ast.Constant()) | ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[]):
            return False
    return True


def _walk_blocks(node: ast.AST) -> Iterator[list[ast.AST]]:
    """Yield each list of statements. Unlike `ast.walk`, this does not visit expressions."""
    for field in BLOCK_FIELDS:
        if block := getattr(node, field, None):
            yield block
            for child in block:
                yield from _walk_blocks(child)


def _hash_tree(tree: ast.Module) -> str:
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()
