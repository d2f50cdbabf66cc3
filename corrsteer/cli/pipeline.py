"""The `refit`, `up` and `stage` commands."""

import os
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from corrsteer.cli.output import (
    JsonOption,
    format_command,
    print_json,
    print_lines,
    print_stderr,
    print_table,
    print_verdict,
)
from corrsteer.errors import CorrSteerError, InputError
from corrsteer.project import Project

if TYPE_CHECKING:
    from corrsteer.config.schema import PackSettings
    from corrsteer.refit.result import RefitResult

PORT_HELP = "Overrides the port in server.yaml."


def refit_packs(
    packs: Annotated[list[str] | None, typer.Argument(help="By default, every pack.")] = None,
    promote: Annotated[
        bool, typer.Option("--promote/--no-promote", help="Promote a pack that passes the gate.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Build and evaluate each pack, and make it the champion if it passes the gate."""
    from corrsteer.refit.workflow import run_refits

    documents, exit_status = [], 0
    for name, settings, result in run_refits(Project.current(), packs, promote=promote):
        if isinstance(result, CorrSteerError):
            print_stderr(f"Error: {result}")
            documents.append({"name": name, "error": str(result)})
            exit_status = max(exit_status, result.exit_status)
        elif as_json:
            documents.append(result.to_json())
        else:
            print_refit_result(result, settings)
    if as_json:
        print_json({"packs": documents})
    raise typer.Exit(exit_status)


def start_services(
    mlflow_port: Annotated[
        int | None, typer.Option("--mlflow-port", min=1, max=65535, help=PORT_HELP)
    ] = None,
    prefect_port: Annotated[
        int | None, typer.Option("--prefect-port", min=1, max=65535, help=PORT_HELP)
    ] = None,
) -> None:
    """Serve the MLflow and Prefect UIs on 127.0.0.1, and run the schedules, until Ctrl-C."""
    from corrsteer.refit.services import run_services

    def print_urls(mlflow_url: str, prefect_url: str) -> None:
        print_lines(f"MLflow:  {mlflow_url}", f"Prefect: {prefect_url}")
        print_lines("Schedules run until you press Ctrl-C.")

    def handle_signal(*_: object) -> None:
        # A second Ctrl-C must not interrupt the cleanup.
        for number in stop_signals:
            signal.signal(number, signal.SIG_IGN)
        raise typer.Exit

    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in stop_signals:
        signal.signal(number, handle_signal)
    run_services(Project.current(), mlflow_port, prefect_port, print_urls)


def run_dvc_stage() -> None:
    """Run the stage that DVC names in DVC_STAGE."""
    from corrsteer.pipeline.runner import run_stage
    from corrsteer.utils.runtime import configure_openmp_wait_policy

    if "DVC_STAGE" not in os.environ:
        raise InputError("DVC runs this command. Use `dvc repro` or `corrsteer refit`.")
    configure_openmp_wait_policy()
    run_stage(Project.current(), os.environ["DVC_STAGE"])


def print_refit_result(result: RefitResult, settings: PackSettings) -> None:
    from corrsteer.refit.result import build_recommendations, build_upgrade_advice
    from corrsteer.report.tables import (
        ARMS_LEGEND,
        build_arms_table,
        build_changes_table,
        list_findings,
    )

    version, promotion = result.version, result.promotion
    print_lines("", f"{version} on {result.evidence.summary.test.n:,} test examples:")
    print_table(build_arms_table(result.evidence.summary))
    print_lines(*ARMS_LEGEND, *list_findings(result.evidence.summary))
    if (changes := build_changes_table(result.evidence)).rows:
        print_table(changes)
    print_lines(*result.format_monitoring_lines(), promotion.format_headline(version))
    print_verdict(promotion.gate_result.verdict, failed_only=True)
    print_lines(*build_recommendations(result.evidence.summary, settings))
    print_lines(*build_upgrade_advice(settings))
    next_command = {
        "refused": f"corrsteer show {version}",
        "paused": f"corrsteer promote {version}",
        "rolled back": f"corrsteer history {version.name}",
        "held": f"corrsteer promote {version}",
    }.get(promotion.outcome, f'corrsteer generate {version.name} "YOUR TEXT" --compare')
    print_lines("", f"Next: {format_command(next_command)}")
