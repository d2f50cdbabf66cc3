"""Creates a virtual environment with only some installed libraries and their dependencies."""

import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from corrsteer.utils.io import PACKAGE_DIRECTORY


def list_project_requirements():
    pyproject = tomllib.loads((PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text())
    return pyproject["project"]["dependencies"]


def install_wheel(python):
    """Build CorrSteer's wheel, and install it without its dependencies."""
    with tempfile.TemporaryDirectory() as directory:
        build = ["hatchling", "build", "--target", "wheel", "--directory", directory]
        subprocess.run([sys.executable, "-m", *build], cwd=PACKAGE_DIRECTORY.parent, check=True)
        (wheel,) = Path(directory).glob("*.whl")
        install = ["pip", "--python", python, "install", "--no-deps", "--no-index", wheel]
        subprocess.run([sys.executable, "-m", *install], check=True)


def create_environment(directory, specifiers):
    """Create the environment with symlinks, as installing takes minutes. Return its Python."""
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    pending, visited = list(map(Requirement, specifiers)), set()
    while pending:
        requirement = pending.pop()
        installed = distribution(requirement.name)
        assert requirement.specifier.contains(installed.version, prereleases=True), requirement
        extras = ["", *requirement.extras]
        if (key := (installed.name, *extras)) in visited:
            continue
        visited.add(key)
        for top_level_name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / top_level_name).exists():
                (packages / top_level_name).symlink_to(installed.locate_file(top_level_name))
        pending += [
            dependency
            for dependency in map(Requirement, installed.requires or ())
            if not dependency.marker
            or any(dependency.marker.evaluate({"extra": e}) for e in extras)
        ]
    return directory / "bin/python"
