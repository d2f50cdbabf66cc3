"""Promotion and rollback, on real versions in a real store."""

import getpass
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from corrsteer.config.loading import load_pack_settings
from corrsteer.promotion.gate_result import VERDICT_TAG
from corrsteer.promotion.transitions import promote_version
from corrsteer.registry.client import RegistryClient, open_store
from corrsteer.registry.event_log import Event, PromotionEventLog, WriteConflictError
from corrsteer.registry.references import resolve_version
from corrsteer.registry.versions import set_version_tag
from tests.projects import PACK
from tests.synthetic_model import HARD_SIGNALS, build_synthetic_rows

SIGNALS = ["w0", "w4", *HARD_SIGNALS]
# The scale decides how many of the signals a pack fixes.
WORSE, GOOD, BETTER = 1.0, 1.5, 2.0


@pytest.fixture
def workspace(workspace):
    workspace.write_rows(build_synthetic_rows(300, SIGNALS))
    workspace.update_settings({"variants": ["S"]})
    return workspace


def register(workspace, scale):
    workspace.update_settings({"calibrate.scales": [scale]})
    workspace.build()


def refit(workspace, scale):
    register(workspace, scale)
    return workspace.run_gate()[1].outcome


def promote(workspace, number, **options):
    settings = load_pack_settings(workspace.project, PACK)
    with open_store(workspace.project) as store:
        version = resolve_version(store, f"{PACK}/{number}")
        return promote_version(workspace.project, settings, store, version, **options)


def get_champion_number(workspace):
    return workspace.run_json("show", PACK)["version"]


def list_moves(workspace):
    return [
        (move["action"], move["version"]) for move in workspace.run_json("history", PACK)["history"]
    ]


def pull_champion(workspace, directory):
    assert workspace.run_cli("pull", PACK, directory).status == 0
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_promote_refuse_rollback_sequence(workspace, tmp_path):
    assert refit(workspace, GOOD) == "promoted"
    first = pull_champion(workspace, tmp_path / "first")

    assert refit(workspace, GOOD) == "champion already"
    assert len(workspace.run_json("list")["packs"][0]["versions"]) == 1

    assert refit(workspace, WORSE) == "refused"
    (reason,) = workspace.run_json("show", f"{PACK}/2")["gate"]["reasons"]
    assert reason.startswith("against version 1: -") and get_champion_number(workspace) == 1
    assert workspace.run_cli("promote", f"{PACK}/2").status == 1

    assert refit(workspace, BETTER) == "promoted"
    assert pull_champion(workspace, tmp_path / "third") != first

    assert workspace.run_cli("rollback", PACK, "--reason", "complaints").status == 0
    assert pull_champion(workspace, tmp_path / "again") == first
    assert "paused" in workspace.run_cli("list").out

    workspace.write_rows(build_synthetic_rows(340, SIGNALS))
    assert refit(workspace, BETTER) == "paused"
    assert pull_champion(workspace, tmp_path / "later") == first

    assert workspace.run_cli("promote", f"{PACK}/latest").status == 0
    assert "paused" not in workspace.run_cli("list").out
    assert list_moves(workspace)[:3] == [("promote", 1), ("promote", 3), ("rollback", 1)]
    rollback = workspace.run_json("history", PACK)["history"][2]
    assert (rollback["who"], rollback["reason"]) == (getpass.getuser(), "complaints")


def test_rollback_goes_back_through_every_champion(workspace):
    for scale in (WORSE, GOOD, BETTER):
        assert refit(workspace, scale) == "promoted"
    assert [workspace.run_json("rollback", PACK)["version"] for _ in range(2)] == [2, 1]
    assert workspace.run_cli("rollback", PACK).status == 2 and get_champion_number(workspace) == 1


def test_a_refit_does_not_promote_a_rolled_back_version(workspace):
    refit(workspace, GOOD)
    refit(workspace, BETTER)
    workspace.run_cli("rollback", PACK)
    assert "champion already. Refits may promote again." in workspace.run_cli("promote", PACK).out
    assert workspace.run_json("promote", PACK)["outcome"] == "champion already"
    assert (workspace.run_gate()[1].outcome, get_champion_number(workspace)) == ("rolled back", 1)
    assert workspace.run_json("promote", f"{PACK}/2")["outcome"] == "promoted"


def test_rollback_restores_a_former_champion_with_its_passing_verdict(workspace):
    refit(workspace, GOOD)
    refit(workspace, BETTER)
    assert workspace.run_cli("promote", f"{PACK}/1").status == 1
    workspace.run_cli("rollback", PACK)
    assert workspace.run_cli("check", PACK).status == 0
    assert workspace.run_json("show", PACK)["gate"]["passed"]
    assert workspace.run_json("list")["packs"][0]["versions"][0]["gate"] == "passed"


def test_a_passing_verdict_is_not_reused_against_a_newer_champion(workspace):
    refit(workspace, WORSE)
    register(workspace, GOOD)
    held = promote(workspace, 2, automatic=True, hold=True)
    assert held.outcome == "held" and held.gate_result.champion == 1
    assert refit(workspace, BETTER) == "promoted"
    assert (
        workspace.run_cli("promote", f"{PACK}/2").status == 1
        and get_champion_number(workspace) == 3
    )

    assert workspace.run_cli("promote", f"{PACK}/2", "--force", "--reason", "gentler").status == 0
    assert list_moves(workspace)[-1] == ("force", 2)


def test_a_verdict_is_reused_until_the_thresholds_or_the_evidence_change(workspace):
    workspace.update_settings({"gate.min_gain": 0.9})
    assert refit(workspace, GOOD) == "refused"
    # Running the rules again would discard this marker in the stored verdict.
    with open_store(workspace.project) as store:
        version = resolve_version(store, f"{PACK}/1")
        stored = json.loads(version.tags[VERDICT_TAG])
        stored["checks"][0]["advice"] = "marker"
        set_version_tag(store, version, VERDICT_TAG, json.dumps(stored))
    result = workspace.run_gate()[1]
    assert (result.outcome, result.gate_result.verdict.checks[0].advice) == ("refused", "marker")

    workspace.write_rows(build_synthetic_rows(340, SIGNALS))
    register(workspace, GOOD)
    assert workspace.run_gate()[1].gate_result.attempt == 2
    workspace.update_settings({"gate.min_gain": 0.01})
    result = workspace.run_gate()[1]
    assert (result.outcome, result.gate_result.attempt) == ("promoted", 2)


def test_check_does_not_write_to_the_store(workspace):
    register(workspace, GOOD)
    before = workspace.project.store.read_bytes()
    assert workspace.run_cli("check", f"{PACK}/1").status == 0
    assert workspace.project.store.read_bytes() == before


def test_monitoring_reports_new_rows_and_a_harmful_champion(workspace):
    rows = build_synthetic_rows(300, SIGNALS)
    refit(workspace, GOOD)
    # Distribution shift: on the new rows, the unsteered model's "dark" is correct.
    added = [(f"w8 {text}", "dark") for text, _ in build_synthetic_rows(60, ["w4"])]
    workspace.write_rows(rows + added)
    workspace.build("prepare")
    assert '"dark": 60' in (workspace.build_directory / "examples/new_labels.json").read_text()

    workspace.update_settings(
        {"task.labels": ["red", "green", "blue", "dark"], "task.max_new_tokens": 1}
    )
    workspace.build()
    monitoring, _ = workspace.run_gate()
    assert (monitoring.row_count, monitoring.new_row_count, monitoring.champion_does_harm) == (
        360,
        60,
        True,
    )
    assert monitoring.champion_on_new_rows.broken == monitoring.champion_on_new_rows.n


@pytest.mark.parametrize("one_machine", [True, False], ids=["one machine", "no shared lock"])
def test_concurrent_promotions_leave_one_champion_and_a_consistent_history(
    workspace, monkeypatch, one_machine
):
    for scale in (WORSE, GOOD, BETTER):
        register(workspace, scale)
    if not one_machine:
        monkeypatch.setattr(RegistryClient, "lock", lambda *_: nullcontext())

    numbers = [1, 2, 3, 1, 2, 3, 1, 2]
    with ThreadPoolExecutor(8) as threads:
        outcomes = list(
            threads.map(lambda n: promote(workspace, n, automatic=False).outcome, numbers)
        )
    promoted = sorted(
        n for n, outcome in zip(numbers, outcomes, strict=True) if outcome == "promoted"
    )
    assert list_moves(workspace) == [("promote", number) for number in promoted]
    assert promoted == sorted(set(promoted)) and get_champion_number(workspace) == promoted[-1] == 3


def test_append_raises_write_conflict_on_stale_log(workspace):
    register(workspace, GOOD)
    with open_store(workspace.project) as store:
        first, second = PromotionEventLog(store, PACK), PromotionEventLog(store, PACK)
        first.append(Event("promote", 1))
        with pytest.raises(WriteConflictError):
            second.append(Event("promote", 1))


def test_a_concurrent_promotion_is_not_recorded_as_an_external_alias_change(workspace, monkeypatch):
    register(workspace, GOOD)
    with open_store(workspace.project) as store:
        other, get_run = PromotionEventLog(store, PACK), store.client.get_run

        def promote_first(run):
            monkeypatch.undo()
            other.append(Event("promote", 1))
            return get_run(run)

        monkeypatch.setattr(store.client, "get_run", promote_first)
        PromotionEventLog(store, PACK).reconcile_alias()
    assert (list_moves(workspace), get_champion_number(workspace)) == ([("promote", 1)], 1)


def test_an_external_alias_change_is_recorded_in_the_history(workspace):
    refit(workspace, GOOD)
    register(workspace, WORSE)
    with open_store(workspace.project) as store:
        store.client.set_registered_model_alias(PACK, "champion", "2")
    assert workspace.run_json("rollback", PACK)["version"] == 1
    assert list_moves(workspace) == [("promote", 1), ("outside", 2), ("rollback", 1)]
