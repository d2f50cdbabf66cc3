"""Renders the report as one self-contained HTML file."""

import base64
import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from corrsteer.errors import InputError
from corrsteer.methods.base import load_methods
from corrsteer.report import charts, sections
from corrsteer.report.data import ReportData
from corrsteer.report.tables import (
    build_intervals_table,
    build_labels_table,
    describe_set_aside,
    list_findings,
)
from corrsteer.utils.console import escape_control_characters
from corrsteer.utils.io import write_atomically

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
# The prefix of every report, which identifies a file that may be overwritten.
REPORT_PREFIX = "<!doctype html>\n<!-- A CorrSteer report -->\n"


def write_page(path: Path, report: ReportData) -> None:
    if path.exists() and not _is_report(path):
        raise InputError(f"{path} exists and is not an earlier report. Name another file.")
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_bytes(render_page(report).encode())


def render_page(report: ReportData) -> str:
    script = (TEMPLATE_DIRECTORY / "page.js").read_text(encoding="utf-8")
    baseline = report.baseline_version
    template = _create_environment().get_template("page.html")
    return REPORT_PREFIX + template.render(
        _build_evidence_context(report),
        title=report.title,
        manifest=report.manifest,
        evidence=report.evidence,
        diagnostics=report.diagnostics,
        verdict=report.verdict,
        thresholds_changed=report.thresholds_changed,
        is_champion=report.is_champion,
        baseline=baseline,
        study=report.study,
        descriptions={name: method.description for name, method in load_methods().items()},
        features=sections.build_feature_rows(report),
        variants=sections.list_variant_features(report),
        difference=baseline and sections.compute_difference(report, baseline),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        now=datetime.now(UTC),
    )


def _build_evidence_context(report: ReportData) -> dict[str, Any]:
    if (evidence := report.evidence) is None:
        return {}
    return {
        "arms": sections.build_arm_rows(evidence),
        "guards": sections.build_guard_rows(evidence),
        "scales": sections.build_scale_rows(evidence),
        "labels": build_labels_table(evidence.summary),
        "set_aside": describe_set_aside(evidence.summary),
        "findings": list_findings(evidence.summary),
        "changes": sections.list_changed_answers(evidence),
    }


def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: (
            value if isinstance(value, Markup) else escape_control_characters(value)
        ),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters |= {
        "percent": "{:.1%}".format,
        "points": lambda fraction: f"{100 * fraction:+.1f}",
        "count": lambda count: f"{round(count, 1):,g}",
    }
    environment.globals |= {"charts": charts, "build_intervals_table": build_intervals_table}
    return environment


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(REPORT_PREFIX)) == REPORT_PREFIX.encode()
