"""The `check`, `promote`, `rollback` and `history` commands."""

from typing import Annotated

import typer

from corrsteer.cli.output import (
    JsonOption,
    ReferenceArgument,
    format_command,
    print_json,
    print_lines,
    print_table,
    print_verdict,
)
from corrsteer.project import Project

ReasonOption = Annotated[str, typer.Option("--reason", help="Recorded in the pack's history.")]
PackArgument = Annotated[str, typer.Argument(metavar="PACK")]


def check_version(reference: ReferenceArgument, as_json: JsonOption = False) -> None:
    """Run the gate on a version, and change nothing. Exits with 1 if the gate refuses it."""
    from corrsteer.workflows.promotion import check_reference

    version, result = check_reference(Project.current(), reference)
    passed = result.verdict.passed
    if as_json:
        print_json({"name": version.name, "version": version.number} | result.to_json())
    else:
        print_lines(f"{version} {'passes' if passed else 'does not pass'} the gate.")
        print_verdict(result.verdict)
    raise typer.Exit(0 if passed else 1)


def promote_pack(
    reference: ReferenceArgument,
    force: Annotated[bool, typer.Option("--force", help="Skip the gate. Needs --reason.")] = False,
    reason: ReasonOption = "",
    as_json: JsonOption = False,
) -> None:
    """Make a version the champion if it passes the gate. Exits with 1 if it does not."""
    from corrsteer.workflows.promotion import promote_reference

    version, result, notes = promote_reference(reference, force=force, reason=reason)
    outcome = result.outcome if result else "forced"
    if as_json:
        details = {"outcome": outcome, "gate": result and result.gate_result.to_json()}
        print_json({"name": version.name, "version": version.number, **details, "notes": notes})
    elif result:
        print_lines(result.format_headline(version), *notes)
        print_verdict(result.gate_result.verdict, failed_only=True)
    else:
        print_lines(f"{version} is now the champion, without the gate.", *notes)
    raise typer.Exit(1 if outcome == "refused" else 0)


def roll_back_pack(
    pack: PackArgument, reason: ReasonOption = "", as_json: JsonOption = False
) -> None:
    """Restore the previous champion, and pause automatic promotion."""
    from corrsteer.workflows.promotion import restore_previous_champion

    version = restore_previous_champion(pack, reason)
    if as_json:
        print_json({"name": version.name, "version": version.number, "paused": True})
    else:
        print_lines(f"{version} is the champion again. Refits will promote nothing until you run:")
        print_lines(f"  {format_command(f'corrsteer promote {version}')}")


def show_history(pack: PackArgument, as_json: JsonOption = False) -> None:
    """Show who changed the champion, when and why."""
    from corrsteer.report.tables import Table
    from corrsteer.workflows.registry import describe_history

    history = describe_history(pack)
    if as_json:
        print_json({"name": pack, "history": history})
    elif history:
        print_table(Table(list(history[0]), [list(event.values()) for event in history]))
    else:
        print_lines(f"{pack} has had no champion yet.")
