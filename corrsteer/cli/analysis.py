"""The `report` and `study` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corrsteer.cli.output import (
    JsonOption,
    ReferenceArgument,
    format_command,
    print_json,
    print_lines,
    print_table,
)
from corrsteer.project import Project
from corrsteer.study.settings import ExperimentName, StudySettings

if TYPE_CHECKING:
    from corrsteer.registry.studies import ExperimentRecord

DEFAULTS = StudySettings()


def report_pack(
    reference: ReferenceArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", metavar="FILE", help="By default, NAME-VERSION.html, which git ignores."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a pack's report as one self-contained HTML file."""
    from corrsteer.workflows.reporting import write_report

    data, number, path = write_report(reference, output)
    if as_json:
        name, passed = data.manifest.name, data.verdict.passed if data.verdict else None
        print_json({"name": name, "version": number, "passed": passed, "output": str(path)})
    else:
        print_lines(f"Wrote {path}." + " It quotes your examples." * (data.evidence is not None))


def run_study(
    pack: Annotated[str, typer.Argument(metavar="PACK")],
    part: Annotated[
        list[ExperimentName] | None,
        typer.Option(
            "--part", metavar="NAME", help=f"Run only this part: {', '.join(ExperimentName)}."
        ),
    ] = None,
    skip: Annotated[
        list[ExperimentName] | None,
        typer.Option("--skip", metavar="NAME", help="Skip this part."),
    ] = None,
    seeds: Annotated[
        int, typer.Option("--seeds", min=1, help="Seed count, including the pack's seed.")
    ] = DEFAULTS.seeds,
    retune: Annotated[
        bool,
        typer.Option(
            "--retune/--no-retune", help="Refit D and T for other sizes, seeds and controls."
        ),
    ] = DEFAULTS.retune,
    base_model: Annotated[
        str | None, typer.Option("--base-model", help="The base model of the pack's model.")
    ] = None,
    lora_epochs: Annotated[
        int, typer.Option("--lora-epochs", min=1, help="LoRA epochs over the fit split.")
    ] = DEFAULTS.lora_epochs,
    lora_rate: Annotated[
        float, typer.Option("--lora-rate", min=0, max=1, help="LoRA learning rate; decays to zero.")
    ] = DEFAULTS.lora_rate,
    embedding_model: Annotated[
        str, typer.Option("--embedding-model", help="The classifier control's text encoder.")
    ] = DEFAULTS.embedding_model,
    as_json: JsonOption = False,
) -> None:
    """Compare a pack with baselines, ablations and fine-tuning. Promotes nothing."""
    from corrsteer.study.workflow import study_pack

    names = [name for name in dict.fromkeys(part or ExperimentName) if name not in (skip or ())]
    settings = StudySettings(seeds, retune, base_model, lora_epochs, lora_rate, embedding_model)
    on_part = None if as_json else _print_part
    version, parts = study_pack(Project.current(), pack, names, settings, on_part)
    if as_json:
        print_json({"name": version.name, "version": version.number, "parts": parts})
    else:
        print_lines("", f"Next: {format_command(f'corrsteer report {version}')}")


def _print_part(part: ExperimentRecord) -> None:
    from corrsteer.report.tables import build_intervals_table

    print_lines("", part["title"])
    if part["rows"]:
        print_table(build_intervals_table(part["rows"]))
    print_lines(*part["notes"])
