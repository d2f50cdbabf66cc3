"""The Prefect flow for one pack: each stage as a task, then the gate."""

import time
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed

from corrsteer.config.loading import load_pack_settings
from corrsteer.errors import TransientError
from corrsteer.pack.schemas import read_features
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.dvc_runner import acquire_project_lock, reproduce_stage
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.project import Project
from corrsteer.promotion.monitoring import detect_changes
from corrsteer.promotion.transitions import promote_version
from corrsteer.refit.artifacts import publish_artifacts
from corrsteer.refit.result import RefitResult
from corrsteer.registry.client import open_store
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.preflight import check_registry_before_refit
from corrsteer.registry.references import resolve_version
from corrsteer.utils.console import forward_output_line
from corrsteer.utils.io import read_json

STATE_NAMES = {
    "promoted": "Promoted",
    "refused": "Refused",
    "paused": "Held",
    "rolled back": "Held",
    "held": "Held",
    "champion already": "Unchanged",
}


def _is_retryable(_task: Any, _run: Any, state: State[Any]) -> bool:
    """Retry only transient errors: invalid input and crashes would fail again."""
    return isinstance(state.result(raise_on_failure=False), TransientError)


TASK_OPTIONS: dict[str, Any] = {
    "retries": 2,
    "retry_delay_seconds": [3, 10],
    "retry_condition_fn": _is_retryable,
    "cache_policy": NO_CACHE,
}


@task(task_run_name="{stage}", **TASK_OPTIONS)
def run_stage(project: Project, pack: str, stage: str) -> None:
    logger, start = get_run_logger(), time.monotonic()

    def log(line: str) -> None:
        logger.info("%s", line)
        forward_output_line(line)

    if reproduce_stage(project, stage, pack, log):
        log(f"{pack}: {stage} took {time.monotonic() - start:.0f} s")
    else:
        log(f"{pack}: {stage} is up to date")


@task(task_run_name="gate", **TASK_OPTIONS)
def run_gate(project: Project, pack: str, promote: bool) -> RefitResult:
    build, settings = BuildArtifacts(project, pack), load_pack_settings(project, pack)
    with open_store(project) as store:
        version = resolve_version(store, build.read_version_reference())
        monitoring = detect_changes(project, settings, store, version)
        promotion = promote_version(
            project, settings, store, version, automatic=True, hold=not promote
        )
        new_labels = read_json(build / "examples/new_labels.json")
        evidence = load_evidence(store, version.evidence_run)
        features = read_features(build / "pack")
        result = RefitResult(version, promotion, monitoring, new_labels, evidence, features)
        publish_artifacts(result, store)
    logger = get_run_logger()
    for line in result.format_monitoring_lines():
        (logger.warning if result.needs_attention else logger.info)("%s", line)
    for line in (promotion.format_headline(version), *promotion.gate_result.verdict.reasons):
        logger.info("%s", line)
    return result


@flow(name="refit", flow_run_name="refit {pack}")
def refit(pack: str, promote: bool = True) -> State[RefitResult]:
    """Rebuild a steering pack from its data, evaluate it, and promote it if it passes the gate.

    Args:
        pack: The pack's name in params.yaml.
        promote: If false, build and evaluate the pack without changing the champion.
    """
    project = Project.current()
    load_pack_settings(project, pack)
    with acquire_project_lock(project):
        check_registry_before_refit(project, pack)
        for stage in STAGES:
            run_stage(project, pack, stage)
        result = run_gate(project, pack, promote)
    lines = [result.promotion.format_headline(result.version), *result.format_monitoring_lines()]
    state_name = STATE_NAMES[result.promotion.outcome]
    return Completed(name=state_name, message=" ".join(lines), data=result)
