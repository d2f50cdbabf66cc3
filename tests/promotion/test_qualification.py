"""A champion under settings, data and weights that have changed since its promotion."""

import shutil
from dataclasses import replace

import pytest
import transformers

from corrsteer.errors import ModelNotFoundError, TransientError
from corrsteer.promotion import champion_evaluation, qualification
from corrsteer.refit.result import RefitResult
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.versions import load_manifest
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import (
    HARD_SIGNALS,
    build_synthetic_model,
    build_synthetic_rows,
    write_rows,
)

SIGNALS = ["w0", "w4", "w5", "w6"]
# The signal w6 needs scale 1.5. Only that scale turns the guard's "dark" into a colour.
WEAK, STRONG = 1.0, 1.5
GUARD = {"data": "guard.csv", "prompt": "{text}", "answer": "colour", "chat": False}
GUARD |= {"grader": "exact", "max_new_tokens": 1}


@pytest.fixture(scope="module")
def promoted(tmp_path_factory, synthetic_directory, empty_store):
    """A project whose champion, version 1, has the strong scale and a model of its own."""
    root = tmp_path_factory.mktemp("promoted") / "project"
    project = ProjectFixture.create(
        root, synthetic_directory, build_synthetic_rows(400, SIGNALS), empty_store
    )
    shutil.copytree(synthetic_directory / "model", root / "model")
    write_guard(project, "w6")
    project.update_settings({"variants": ["S"], "model.id": "model"})
    assert refit(project, STRONG).outcome == "promoted"
    return project


@pytest.fixture
def project(promoted, tmp_path):
    return promoted.copy(tmp_path / "project")


def write_guard(project, signal):
    rows = [(f"w9 {text}", "dark") for text, _ in build_synthetic_rows(300, [signal])]
    write_rows(project.root / "guard.csv", rows)


def refit(project, scale):
    project.update_settings({"calibrate.scales": [scale]})
    project.build()
    return project.run_gate()[1]


def find_failed_rules(result):
    return [check.rule for check in result.gate_result.verdict.checks if not check.passed]


def list_gate_results(project):
    return [version["gate"] for version in project.run_json("list")["packs"][0]["versions"]]


def change_weights(directory):
    model = build_synthetic_model()
    model.lm_head.weight.data *= 1.01
    model.save_pretrained(directory)


@pytest.mark.parametrize("anchor", [False, True])
def test_a_champion_that_breaks_an_added_guard_is_replaced(project, anchor):
    project.update_settings({"guards.silence": GUARD | {"anchor": anchor}})
    assert "has not been measured on the guard silence" in project.run_cli("list").out
    result = refit(project, WEAK)
    assert result.outcome == "promoted"
    assert 'colours/1, no longer qualifies: it fails the rule "guard silence"' in result.notes[0]
    assert list_gate_results(project) == ["disqualified", "passed"]
    assert 'no longer qualifies: it fails the rule "guard' in project.run_cli("rollback", PACK).err


def test_a_champion_is_disqualified_only_while_it_breaks_the_guard(project):
    write_guard(project, "w7")  # Neither scale changes these.
    project.update_settings({"guards.silence": GUARD})
    assert find_failed_rules(refit(project, WEAK)) == ["against version 1"]
    assert list_gate_results(project) == ["passed", "refused"]

    write_guard(project, "w6")
    assert "FAIL guard silence: not measured" in project.run_cli("check", f"{PACK}/2").out
    result = refit(project, STRONG)
    assert result.outcome == "champion already" and result.champion_problems
    assert "colours/1 no longer qualifies" in project.run_cli("list").out

    assert project.run_cli("promote", f"{PACK}/1", "--force", "--reason", "accepted").status == 0
    move = project.run_json("history", PACK)["history"][-1]
    assert (move["action"], move["version"], move["reason"]) == ("force", 1, "accepted")
    assert find_failed_rules(refit(project, WEAK)) == ["against version 1"]


def test_a_champion_that_fails_a_tightened_threshold_is_replaced(project):
    project.update_settings({"gate.max_changed": 0.6})
    result = refit(project, WEAK)
    assert result.outcome == "promoted" and "changed answers" in result.champion_problems[0]


def test_a_champion_whose_weights_changed_is_replaced_and_cannot_be_restored(project):
    change_weights(project.root / "model")
    assert "the files of its model, model, have changed" in project.run_cli("list").out
    assert refit(project, WEAK).outcome == "promoted"
    assert "FAIL model:" in project.run_cli("promote", f"{PACK}/1").out
    rollback = project.run_cli("rollback", PACK)
    assert rollback.status == 2 and "cannot load" in rollback.err
    assert project.run_json("show", PACK)["version"] == 2


def test_a_champion_whose_model_directory_is_gone_is_replaced(project):
    (project.root / "model").rename(project.root / "other")
    assert "is missing here" in project.run_cli("list").out
    change_weights(project.root / "other")
    project.update_settings({"model.id": "other"})
    result = refit(project, WEAK)
    assert result.outcome == "promoted" and "is gone" in result.champion_problems[0]


def test_list_reports_a_deleted_hub_model_until_a_gate_run_finds_it_again(project, monkeypatch):
    def load_hub_manifest(store, version):
        manifest = load_manifest(store, version)
        return replace(manifest, model=replace(manifest.model, revision="c" * 40))

    def raise_not_found(*_):
        raise ModelNotFoundError("The Hub has no such revision.")

    monkeypatch.setattr(champion_evaluation, "load_manifest", load_hub_manifest)
    monkeypatch.setattr(qualification, "find_model", raise_not_found)
    assert "its model is gone" in project.run_gate()[1].champion_problems[0]
    assert list_gate_results(project) == ["disqualified"]

    monkeypatch.setattr(qualification, "find_model", lambda *_: None)
    project.run_gate()
    assert list_gate_results(project) == ["passed"]


@pytest.mark.parametrize("error", [TransientError("The Hub is down."), MemoryError()], ids=repr)
def test_a_transient_failure_promotes_nothing_and_stores_no_verdict(project, monkeypatch, error):
    project.update_settings({"guards.silence": GUARD, "calibrate.scales": [WEAK]})
    project.build()

    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fail)
        with pytest.raises(type(error)):
            project.run_gate()
    assert list_gate_results(project) == ["passed", None]
    result = project.run_gate()[1]
    assert (result.outcome, result.gate_result.attempt) == ("promoted", 2)


@pytest.mark.parametrize(
    "change",
    [{"task.prompt": "w9 {text}"}, {"task.labels": ["red", "green", "blue", "w9"]}],
    ids=["prompt", "labels"],
)
def test_after_a_change_of_task_an_equal_challenger_is_promoted_and_a_worse_one_is_not(
    project, change
):
    project.update_settings(change)
    assert find_failed_rules(refit(project, WEAK))[-1] == "against version 1"
    assert refit(project, STRONG).outcome == "promoted"
    assert project.run_cli("promote", f"{PACK}/1").status == 1


def test_a_pack_that_loses_a_label_is_refused_against_both_baselines(project):
    rows = build_synthetic_rows(900, [*SIGNALS, "w7"])
    # Scale 3 fixes the signal w7, which the champion does not, and so breaks these 45 answers.
    rare = [
        (f"w9 {text.partition(' ')[2]}", "dark") for text, _ in build_synthetic_rows(45, ["w7"])
    ]
    project.write_rows(rows + rare)
    project.update_settings(
        {"task.labels": ["red", "green", "blue", "dark"], "task.max_new_tokens": 1}
    )
    result = refit(project, 3.0)
    assert find_failed_rules(result) == ["each label", "each label against version 1"]
    assert all("dark falls from 100%" in reason for reason in result.gate_result.verdict.reasons)


def test_rescoring_the_champion_uses_no_attempt_and_reports_a_decline(project):
    # The champion fixes none of these, and neither does the unsteered model.
    added = build_synthetic_rows(60, list(HARD_SIGNALS)[1:])
    project.write_rows(build_synthetic_rows(400, SIGNALS) + added)
    project.build()
    monitoring, result = project.run_gate()
    assert (result.outcome, result.gate_result.attempt) == ("champion already", 1)
    assert (monitoring.champion_trend, monitoring.champion_does_harm) == ("declined", False)
    with open_store(project.project) as store:
        version = resolve_version(store, PACK)
    line = RefitResult(version, result, monitoring, {}, None, None).format_monitoring_lines()[1]
    assert "has declined" in line and "0.0% right" in line and "100.0% when it was promoted" in line
    assert refit(project, 2.0).gate_result.attempt == 2


def test_a_purged_run_of_a_refused_version_does_not_stop_the_next_refit(project):
    run = refit(project, WEAK).gate_result.evidence_run
    shutil.rmtree(next(project.project.store.parent.glob(f"artifacts/*/{run}")))
    project.write_rows(build_synthetic_rows(420, SIGNALS))
    assert refit(project, STRONG).outcome == "champion already"
