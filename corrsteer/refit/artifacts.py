"""The verdict and the feature table, as artifacts of the Prefect run."""

import os
import re

from prefect.artifacts import create_markdown_artifact

from corrsteer.refit.prefect_server import MLFLOW_UI_VARIABLE
from corrsteer.refit.result import RefitResult
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.versions import Version
from corrsteer.report.data import REPORT_FILE
from corrsteer.report.features import build_features_table
from corrsteer.report.model_card import escape_markdown, render_markdown_table
from corrsteer.report.tables import build_arms_table, list_findings
from corrsteer.utils.privacy import redact_credentials

DEFAULT_MLFLOW_UI = "http://127.0.0.1:5000"


def publish_artifacts(result: RefitResult, store: RegistryClient) -> None:
    version, links = result.version, _format_links(result.version, store)
    rule_rows = [
        [check.rule, "passed", check.found, ""]
        if check.passed
        else [check.rule, "FAILED", check.found, check.advice]
        for check in result.promotion.gate_result.verdict.checks
    ]
    pages = {
        "verdict": [
            f"### {escape_markdown(result.promotion.format_headline(version))}",
            links,
            *map(escape_markdown, result.format_monitoring_lines()),
            render_markdown_table(*build_arms_table(result.evidence.summary)),
            *map(escape_markdown, list_findings(result.evidence.summary)),
            render_markdown_table(["rule", "result", "found", "what would help"], rule_rows),
        ],
        "features": [links, render_markdown_table(*build_features_table(result.features))],
    }
    key = re.sub(r"[^a-z0-9-]", "-", version.name.lower())
    for name, parts in pages.items():
        create_markdown_artifact("\n\n".join(parts), f"{key}-{name}", f"The {name} of {version}")


def _format_links(version: Version, store: RegistryClient) -> str:
    """Return Markdown links to the report, the run and the version in MLflow's UI."""
    local_url = os.environ.get(MLFLOW_UI_VARIABLE, DEFAULT_MLFLOW_UI)
    ui = redact_credentials(store.uri if store.uri.startswith("http") else local_url).rstrip("/")
    run = f"{ui}/#/experiments/{store.get_experiment_id(version.name)}/runs/{version.evidence_run}"
    return (
        f"[report]({run}/artifacts/{REPORT_FILE}) · [MLflow run]({run})"
        f" · [version {version.number}]({ui}/#/models/{version.name}/versions/{version.number})"
    )
