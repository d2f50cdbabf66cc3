"""Writes the HTML report of a version or a pack directory."""

import shutil
import subprocess
from pathlib import Path

from corrsteer.pack.references import resolve_pack_directory
from corrsteer.project import Project, check_name
from corrsteer.promotion.report_sync import load_directory_report_data, load_version_report_data
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.report.data import ReportData
from corrsteer.report.html import write_page


def write_report(reference: str, output_path: Path | None) -> tuple[ReportData, int | None, Path]:
    """Return the report's data, its version number and its path (default: NAME-VERSION.html)."""
    if directory := resolve_pack_directory(reference):
        data, number = load_directory_report_data(directory), None
    else:
        with open_store() as store:
            version = resolve_version(store, reference)
            data = load_version_report_data(Project.find_nearest(), store, version)
        number = version.number
    name = data.manifest.name
    path = output_path or Path(f"{check_name(name)}{f'-{number}' if number else ''}.html")
    write_page(path, data)
    if output_path is None and number:
        _exclude_from_git(f"{name}-[0-9]*.html")
    return data, number, path


def _exclude_from_git(pattern: str) -> None:
    """Add `pattern` to the enclosing repository's `info/exclude`, which changes no tracked file."""
    if not shutil.which("git"):
        return
    command = ["git", "rev-parse", "--git-path", "info/exclude"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:  # The working directory is not in a repository.
        return
    exclude_path = Path(result.stdout.removesuffix("\n"))
    exclude_path.parent.mkdir(exist_ok=True)
    with exclude_path.open("a+b") as file:
        file.seek(0)
        if pattern.encode() not in file.read().splitlines():
            file.write(f"\n# CorrSteer's reports quote examples.\n{pattern}\n".encode())
