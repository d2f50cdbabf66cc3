"""Editable copies of the package's source, for tests of the code hash."""

import shutil
from contextlib import contextmanager
from unittest import mock

from corrsteer.utils import source_hash
from corrsteer.utils.io import PACKAGE_DIRECTORY


@contextmanager
def copy_package(directory):
    """Copy the package into `directory`, and compute code hashes from the copy."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(PACKAGE_DIRECTORY, directory / PACKAGE_DIRECTORY.name, ignore=ignored)
    with mock.patch.object(source_hash, "PACKAGE_DIRECTORY", package):
        yield package


@contextmanager
def edit_module(package, module, edit=lambda source: source + "EDITED = True\n"):
    """Apply `edit` to the source of `module` in the copy `package`, and restore it on exit."""
    path = package.parent.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text()
    assert edit(source) != source
    path.write_text(edit(source))
    try:
        yield
    finally:
        path.write_text(source)
