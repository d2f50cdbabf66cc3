"""The study workflow: updates a pack's build, then runs and logs each experiment."""

from collections.abc import Callable, Sequence

from corrsteer.config.loading import load_pack_settings
from corrsteer.errors import InputError
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.dvc_runner import acquire_project_lock, reproduce_stage
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.project import Project
from corrsteer.promotion.report_sync import log_report
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.studies import ExperimentRecord, load_study, log_experiment
from corrsteer.registry.versions import Version
from corrsteer.study.settings import ExperimentName, StudySettings
from corrsteer.utils.console import forward_output_line
from corrsteer.utils.runtime import configure_openmp_wait_policy


def study_pack(
    project: Project,
    pack_name: str,
    experiment_names: Sequence[ExperimentName],
    settings: StudySettings,
    on_record: Callable[[ExperimentRecord], None] | None = None,
) -> tuple[Version, dict[str, ExperimentRecord]]:
    """Return the studied version and its records. `on_record` gets each once it is logged."""
    load_pack_settings(project, pack_name)
    if not experiment_names:
        raise InputError("--skip leaves no part to run.")
    build, records = BuildArtifacts(project, pack_name), {}
    with acquire_project_lock(project):
        for stage in STAGES:
            reproduce_stage(project, stage, pack_name, forward_output_line)
        configure_openmp_wait_policy()  # Takes effect only before torch is imported.
        from corrsteer.study.runner import run_study

        for name, record in run_study(build, experiment_names, settings):
            with open_store(project) as store:
                version = resolve_version(store, build.read_version_reference())
                # An experiment with no rows must not overwrite an earlier result.
                if record["rows"] or name not in load_study(store, version):
                    log_experiment(store, version, name, record)
                log_report(project, store, version)
            records[name] = record
            if on_record:
                on_record(record)
    return version, records
