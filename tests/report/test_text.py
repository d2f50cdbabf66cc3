"""Markup in prompts and replies stays text in the terminal, in MLflow and in Prefect."""

import html
import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

from markdown_it import MarkdownIt

from corrsteer.cli.pipeline import print_refit_result
from corrsteer.config.loading import load_pack_settings
from corrsteer.promotion.report_sync import load_version_report_data
from corrsteer.refit import artifacts
from corrsteer.refit.result import RefitResult
from corrsteer.registry.references import resolve_version
from corrsteer.report.model_card import escape_markdown, render_model_card
from tests.projects import PACK
from tests.report.conftest import ESCAPED_MARKUP, MARKUP


def render_visible_text(markdown):
    """Return the visible text of `markdown`, which lacks any markup that was interpreted."""
    page = MarkdownIt().enable("table").render(markdown)
    return html.unescape(re.sub(r"<[^>]*>", "", page))


def build_refit_result(workspace, store):
    version = resolve_version(store, f"{PACK}/2")
    report = load_version_report_data(None, store, version)
    monitoring, promotion = workspace.run_gate()
    features = report.features.assign(promotes_in_replies=[[MARKUP]] * len(report.features))
    return RefitResult(version, promotion, monitoring, {MARKUP: 1}, report.evidence, features)


def test_the_terminal_escapes_control_characters(workspace, store, capsys):
    print_refit_result(
        build_refit_result(workspace, store), load_pack_settings(workspace.project, PACK)
    )
    after_refit = capsys.readouterr().out
    generated = workspace.run_cli("generate", PACK, "w30 w31 w2 w7", "--compare").out
    for out in (after_refit, generated):
        assert ESCAPED_MARKUP in out and "\x1b" not in out


def test_prefect_artifacts_escape_markup(workspace, store):
    with mock.patch.object(artifacts, "create_markdown_artifact") as create:
        artifacts.publish_artifacts(build_refit_result(workspace, store), store)
    assert [
        ESCAPED_MARKUP in render_visible_text(call.args[0]) for call in create.call_args_list
    ] == [True, True]


def test_the_model_card_and_answers_table_escape_markup(store):
    version = resolve_version(store, PACK)
    report = load_version_report_data(None, store, version)
    manifest = replace(report.manifest, origin=report.manifest.origin | {"data": MARKUP})
    assert ESCAPED_MARKUP in render_visible_text(
        render_model_card(manifest, report.evidence.summary)
    )
    path = store.client.download_artifacts(version.evidence_run, "answers.table.json")
    assert any(ESCAPED_MARKUP in row for row in json.loads(Path(path).read_text())["data"])


def test_only_characters_that_mlflow_unescapes_get_a_backslash():
    escaped = escape_markdown("".join(map(chr, range(32, 127))) + " http://www.a.b")
    assert set(re.findall(r"\\(.)", escaped)) <= set("\\`*_{}[]()#+.!~=|-")
