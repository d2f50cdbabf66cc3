"""`corrsteer report`, and the report that is logged with each version."""

import html
import re
import shutil
from pathlib import Path

from mlflow import MlflowClient

from corrsteer.promotion.report_sync import log_report
from corrsteer.registry.references import resolve_version
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.registry.studies import log_experiment
from tests.projects import PACK, ProjectFixture
from tests.registry.helpers import extract_released_project
from tests.report.conftest import ESCAPED_MARKUP, SIGNALS
from tests.synthetic_model import build_synthetic_rows


def read_page_text(path):
    text = re.sub(r"<[^>]*>", "", Path(path).read_text(encoding="utf-8"))
    return " ".join(html.unescape(text).split())


def generate_report_text(workspace, reference):
    return read_page_text(workspace.root / workspace.run_json("report", reference)["output"])


def read_logged_report(store, number):
    run = resolve_version(store, f"{PACK}/{number}").evidence_run
    return read_page_text(store.client.download_artifacts(run, "report.html"))


def test_the_logged_report_is_updated_after_the_gate_and_a_study(workspace, store):
    workspace.write_rows(build_synthetic_rows(300, SIGNALS))
    workspace.update_settings({"variants": ["S"], "calibrate.scales": [0.1]})
    workspace.build()
    assert "Not judged yet" in read_logged_report(store, 3)
    workspace.run_gate()
    assert "Refused by the gate" in read_logged_report(store, 3)
    version = resolve_version(store, f"{PACK}/3")
    log_experiment(
        store, version, "a", {"title": "Ablations", "rows": [], "notes": ["No."], "seconds": 0}
    )
    log_report(workspace.project, store, version)
    assert "Ablations No." in read_logged_report(store, 3)


def test_a_refit_with_nothing_new_does_not_rewrite_the_logged_reports(workspace):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in workspace.root.rglob("report.html")}

    before = get_modification_times()
    workspace.build()
    assert workspace.run_gate()[1].outcome == "refused"
    assert before and get_modification_times() == before


def test_a_report_that_cannot_be_logged_does_not_hide_a_promotion(workspace, monkeypatch):
    def fail_with_full_disk(*_):
        raise OSError("No space left")

    workspace.run_cli("promote", f"{PACK}/2", "--force", "--reason", "to be beaten")
    monkeypatch.setattr(MlflowClient, "log_text", fail_with_full_disk)
    result = workspace.run_cli("promote", f"{PACK}/1")
    assert result.status == 0 and "now the champion" in result.out and "No space left" in result.err


def test_the_report_shows_the_verdict_and_the_difference_from_the_champion(workspace):
    first, second = (workspace.run_json("show", f"{PACK}/{number}") for number in (1, 2))
    text = generate_report_text(workspace, f"{PACK}/2")
    assert second["gate"]["reasons"][0] in text and f"Production pulls {PACK}/1." in text
    assert f"{PACK}/2{first['test']['steered']:.1%}{second['test']['steered']:.1%}" in text
    assert "scale20.5" in text and "settings have changed" not in text
    workspace.update_settings({"gate.min_gain": 0.5})
    assert "settings have changed" in generate_report_text(workspace, f"{PACK}/2")


def test_show_and_the_report_count_the_rows_that_were_set_aside(workspace):
    expected = "Rows set aside: 3 (no prompt: 1; repeats another row: 2)."
    assert (
        expected in generate_report_text(workspace, PACK)
        and expected in workspace.run_cli("show", PACK).out
    )
    assert workspace.run_json("show", PACK)["set_aside"] == {
        "no prompt": 1,
        "repeats another row": 2,
    }


def test_the_report_needs_only_the_registry_and_imports_no_torch(workspace, tmp_path):
    shutil.rmtree(workspace.root / "data")
    result = ProjectFixture(tmp_path).run(
        "corrsteer",
        "report",
        PACK,
        MLFLOW_TRACKING_URI=build_sqlite_uri(workspace.project.store),
        PYTHONPROFILEIMPORTTIME="1",
    )
    imported = {line.split()[-1] for line in result.err.splitlines()}
    assert "matplotlib" in imported and "torch" not in imported
    text = read_page_text(tmp_path / f"{PACK}-1.html")
    assert "Passed the gate" in text and f"most on: {ESCAPED_MARKUP}" in text


def test_the_report_of_a_pack_directory_has_features_and_no_examples(workspace):
    workspace.run_cli("pull", PACK, "pulled")
    text = generate_report_text(workspace, "./pulled")
    assert "No evidence here" in text and "feature 5" in text and "bold" not in text


def test_a_format_1_version_is_reported_without_diagnostics(tmp_path):
    workspace = extract_released_project(tmp_path, format_version=1)
    text = generate_report_text(workspace, PACK)
    assert f"{PACK}/1 was the champion before" in text and "Only the pack's own features" in text
    assert "set aside" not in text and workspace.run_json("show", PACK)["set_aside"] is None


def test_only_an_earlier_report_is_overwritten(workspace):
    user_file = workspace.root / "own.html"
    user_file.write_text("<!doctype html>\n")
    outputs = ["new.html", "new.html", user_file, "data"]
    results = [
        workspace.run_cli("report", workspace.build_directory / "pack", "--output", output)
        for output in outputs
    ]
    assert [result.status for result in results] == [
        0,
        0,
        2,
        2,
    ] and user_file.read_text() == "<!doctype html>\n"
