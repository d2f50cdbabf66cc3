"""Terminal output, and the parameters that several commands share."""

import json
import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corrsteer.project import get_scripts_directory

if TYPE_CHECKING:
    from corrsteer.gate.rules import Verdict
    from corrsteer.report.tables import Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
ReferenceArgument = Annotated[
    str,
    typer.Argument(
        metavar="REF",
        help="NAME (its champion), NAME@ALIAS, NAME/VERSION, NAME/latest, "
        "a models:/ URI or a directory.",
    ),
]


def print_lines(*lines: object) -> None:
    from corrsteer.utils.console import escape_control_characters

    for line in lines:
        print(escape_control_characters(line), flush=True)


def print_stderr(*lines: str) -> None:
    from corrsteer.utils.console import print_status

    for line in lines:
        print_status(line)


def print_json(document: object) -> None:
    text = json.dumps(document, indent=2, allow_nan=False, default=lambda array: array.tolist())
    print(text, flush=True)


def print_table(table: Table) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    from corrsteer.utils.console import escape_control_characters

    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(table.header):
        is_numeric = all(str(row[index])[:1] in "0123456789+-" for row in table.rows)
        rich_table.add_column(name, justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows:
        cells = (escape_control_characters(" ".join(str(cell).split())) for cell in row)
        rich_table.add_row(*map(Text, cells))  # Rich would parse brackets in a str as markup.
    console = Console()
    if not console.is_terminal:
        console.width = 140
    console.print("", rich_table, "")


def print_verdict(verdict: Verdict, *, failed_only: bool = False) -> None:
    for check in verdict.checks:
        if not (failed_only and check.passed):
            print_lines(f"  {'ok  ' if check.passed else 'FAIL'} {check}")


def format_command(command: str, directory: Path | None = None) -> str:
    """Return `command` so that it runs in `directory`, even if `corrsteer` is not on PATH."""
    if shutil.which("corrsteer"):
        return command
    script, directory = get_scripts_directory() / "corrsteer", directory or Path.cwd()
    path = script.relative_to(directory) if script.is_relative_to(directory) else script
    return shlex.quote(str(path)) + command.removeprefix("corrsteer")
