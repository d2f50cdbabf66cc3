"""The `list`, `show`, `backup`, `restore` and `adopt-registry` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corrsteer.cli.output import (
    JsonOption,
    ReferenceArgument,
    print_json,
    print_lines,
    print_table,
    print_verdict,
)
from corrsteer.project import Project
from corrsteer.utils.privacy import redact_credentials

if TYPE_CHECKING:
    from corrsteer.registry.recovery import RecoveryResult

BackupArgument = Annotated[Path, typer.Argument(metavar="FILE")]


def list_packs(as_json: JsonOption = False) -> None:
    """List the packs, their versions and their aliases."""
    from corrsteer.report.tables import Table
    from corrsteer.workflows.registry import describe_registered_packs

    packs, notes = describe_registered_packs()
    if as_json:
        print_json({"packs": packs})
        return
    if not packs:
        print_lines("No pack is registered yet. Run `corrsteer refit`.")
        return
    rows = [
        [
            f"{pack['name']}/{version['version']}",
            version["variant"],
            *(
                "-" if version[key] is None else f"{version[key]:.1%}"
                for key in ("unsteered", "steered")
            ),
            version["gate"] or "not judged",
            ", ".join(version["aliases"]),
            version["experiment"] or "",
        ]
        for pack in packs
        for version in pack["versions"]
    ]
    header = ["version", "variant", "unsteered", "steered", "gate", "aliases", "experiment"]
    if not any(row[-1] for row in rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    print_table(Table(header, rows))
    print_lines(*notes)
    for pack in packs:
        if pack["paused"]:
            print_lines(
                f"{pack['name']}: a rollback has paused promotion, until `corrsteer promote`."
            )


def show_pack(
    reference: ReferenceArgument,
    show_all: Annotated[bool, typer.Option("--all", help="List every feature.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a pack's score, its controls, its features and the gate's verdict."""
    from corrsteer.pack.schemas import LEADING_FEATURE_COUNT
    from corrsteer.report.features import FEATURES_LEGEND, build_features_table, has_analysis
    from corrsteer.report.tables import (
        ARMS_LEGEND,
        build_arms_table,
        build_labels_table,
        describe_score,
        describe_set_aside,
        list_findings,
    )
    from corrsteer.workflows.inspection import describe_pack

    description = describe_pack(reference)
    if as_json:
        print_json(description.to_json())
        return
    manifest, features, version = description.manifest, description.features, description.version
    aliases = f" ({', '.join(version.aliases)})" if version and version.aliases else ""
    title, summary = f"{version or manifest.name}{aliases}", description.summary
    if summary:
        print_lines(f"{title}: {describe_score(summary)}")
    print_lines(
        ("Variant" if summary else f"{title}: variant")
        + f" {manifest.variant} at scale {manifest.scale:g}, {len(features)} features, "
        f"for {manifest.model.id}, trigger {manifest.trigger_name}"
        + (", for its task only" * manifest.task_only)
    )
    if summary:
        print_table(build_arms_table(summary))
        print_lines(*ARMS_LEGEND, *list_findings(summary))
        if set_aside := describe_set_aside(summary):
            print_lines(set_aside)
        if summary.labels:
            print_table(build_labels_table(summary))
    max_rows = None if show_all else LEADING_FEATURE_COUNT
    print_table(table := build_features_table(features, max_rows, description.example_texts))
    if has_analysis(features):
        print_lines(*FEATURES_LEGEND)
    if len(table.rows) < len(features):
        print_lines(f"These are the leading {len(table.rows)} features; --all lists the rest.")
    if gate_result := description.gate_result:
        print_lines(f"Gate: {'passed' if gate_result.verdict.passed else 'refused'}")
        print_verdict(gate_result.verdict)
    print_lines(*description.notices)


def back_up_registry(file: BackupArgument, as_json: JsonOption = False) -> None:
    """Write every pack's versions, evidence and history to one file."""
    from corrsteer.workflows.registry import create_backup

    names = create_backup(file)
    size = file.stat().st_size
    if as_json:
        print_json({"file": str(file), "bytes": size, "packs": names})
    else:
        print_lines(
            f"Backed up {', '.join(names)} to {file} ({size / 1e6:.1f} MB). It has your examples."
        )


def restore_registry(
    file: BackupArgument,
    force: Annotated[
        bool, typer.Option("--force", help="Accept a backup of another registry.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Restore a backup into the registry. A store that it replaces is kept."""
    from corrsteer.registry.recovery import restore_backup

    result = restore_backup(Project.find_nearest(), file, force=force)
    summary = f"Restored {', '.join(result.packs)} into {redact_credentials(result.registry_uri)}."
    _print_recovery_result(result, summary, as_json)


def adopt_registry(as_json: JsonOption = False) -> None:
    """Use the current registry as it is, even if it is empty or is not the one used so far."""
    from corrsteer.workflows.registry import adopt_current_registry

    result = adopt_current_registry(Project.current())
    summary = (
        f"This project now uses the registry at {redact_credentials(result.registry_uri)}, which "
        f"has {', '.join(result.packs) or 'none of its packs'}. Commit mlflow/registry.json."
    )
    _print_recovery_result(result, summary, as_json)


def _print_recovery_result(result: RecoveryResult, summary: str, as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "registry": redact_credentials(result.registry_uri),
                "packs": result.packs,
                "previous_store": result.previous_store and str(result.previous_store),
                "outdated_packs": result.outdated_packs,
            }
        )
        return
    print_lines(summary)
    if result.previous_store:
        print_lines(f"The previous store is kept in {result.previous_store}.")
    for name in result.outdated_packs:
        print_lines(
            f"{name}: this registry lacks part of the history that the project had recorded. "
            "Check its champion with `corrsteer list`."
        )
