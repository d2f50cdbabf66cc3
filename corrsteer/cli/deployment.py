"""The `pull`, `verify`, `serve` and `export` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from corrsteer.cli.output import (
    JsonOption,
    ReferenceArgument,
    print_json,
    print_lines,
    print_stderr,
    print_table,
    print_verdict,
)
from corrsteer.errors import InputError


class Format(StrEnum):
    GGUF = "gguf"


def pull_version(
    reference: ReferenceArgument,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="New, empty, or an earlier pull.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Download a pack into a directory, and verify its hashes."""
    from corrsteer.registry.downloads import pull_pack

    manifest = pull_pack(reference, directory)
    if as_json:
        print_json({"name": manifest.name, "hash": manifest.hash, "folder": str(directory)})
    else:
        print_lines(f"Pulled {reference} ({manifest.hash[:12]}) into {directory}.")


def verify_pack(
    directory: Annotated[Path, typer.Argument(metavar="DIR")], as_json: JsonOption = False
) -> None:
    """Verify a pack's files against their hashes. Exits with 1 if they do not match."""
    from corrsteer.workflows.verification import verify_pack_directory

    result = verify_pack_directory(directory)
    if isinstance(result, InputError):
        print_json({"ok": False, "reason": str(result)}) if as_json else print_lines(result)
        raise typer.Exit(1)
    if as_json:
        print_json({"ok": True, "name": result.name, "hash": result.hash})
    else:
        print_lines(f"{directory} holds {result.name} ({result.hash[:12]}), and its hashes match.")


def serve_pack(
    reference: ReferenceArgument,
    host: Annotated[str, typer.Option("--host", help="There is no authentication.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, help="0 selects a free port.")
    ] = 8000,
) -> None:
    """Serve a pack over HTTP. An alias is followed through promotions and rollbacks."""
    from corrsteer.serving.request_bodies import EXAMPLE_REQUEST
    from corrsteer.workflows.serving import run_pack_server

    def print_url(bound_port: int) -> None:
        url = f"http://{host}:{bound_port}/invocations"
        print_lines(f"Serving {reference} at {url}")
        print_stderr(f"Try: curl {url} -H 'Content-Type: application/json' -d '{EXAMPLE_REQUEST}'")

    run_pack_server(reference, host, port, print_url)


def export_version(
    reference: ReferenceArgument,
    output: Annotated[Path, typer.Option("--output", help="The file to write.")],
    _format: Annotated[Format, typer.Option("--format", help="For llama.cpp.")] = Format.GGUF,
    force: Annotated[bool, typer.Option("--force", help="Even if the gate refuses.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a pack as llama.cpp applies it, and write it if it passes. Exits with 1 if not."""
    from corrsteer.export.workflow import export_pack
    from corrsteer.report.tables import build_export_table

    result = export_pack(reference, output, force)
    if (evaluation := result.evaluation) and not as_json:
        print_table(build_export_table(evaluation.results, evaluation.pack.manifest.variant))
        if dropped := evaluation.omitted_site_count:
            print_lines(
                f"Sites left out, as llama.cpp cannot steer before block 1's output: {dropped}."
            )
        verb = "passes" if evaluation.verdict.passed else "fails"
        print_lines(f"In that form, {evaluation.version} {verb} the gate.")
        print_verdict(evaluation.verdict, failed_only=True)
    if as_json:
        print_json(result.to_json())
    elif result.output_path:
        print_lines(f"Wrote {output}. Give it to llama.cpp with --control-vector.")
    else:
        print_lines(
            "Nothing was written. Set positions: all to fit a pack for llama.cpp, or pass --force."
        )
    raise typer.Exit(0 if result.output_path else 1)
